//! The wall clock and chance. Time-outs use tokio's timers, which the simulator pauses.

pub trait Clock: Send + Sync {
    /// It can jump either way, and differs from master to master.
    fn now(&self) -> jiff::Timestamp;
    /// For ids and schedules. Keys and nonces come from the kernel directly.
    fn random(&self) -> u32;
}
