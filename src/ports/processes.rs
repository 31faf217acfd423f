//! This host's processes. Each answer is empty for a process that has ended.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

pub use nix::sys::signal::Signal;

#[derive(Debug, Clone, Copy)]
pub struct ProcessStatus {
    /// In clock ticks since the boot. It tells apart two processes that have had the same pid.
    pub started: u64,
    pub age: Duration,
    /// In user and kernel mode together.
    pub cpu_time: Duration,
}

pub trait Processes: Send + Sync {
    /// The pid and the arguments of each process that `is_wanted` picks by its arguments. One in a
    /// network of its own belongs to a workload, and is left out. So is a fork of one that is found.
    fn find(&self, is_wanted: &dyn Fn(&[String]) -> bool) -> Vec<(u32, Vec<String>)>;
    fn status(&self, pid: u32) -> Option<ProcessStatus>;
    fn environment(&self, pid: u32) -> BTreeMap<String, String>;
    fn uid(&self, pid: u32) -> Option<u32>;
    /// The uid of the pod that it runs in.
    fn pod(&self, pid: u32) -> Option<String>;
    /// From files, mapped or not, and from sockets.
    fn bytes_read(&self, pid: u32) -> Option<u64>;
    /// Whether a connection to this address and port would reach it.
    fn listens_on(&self, pid: u32, target: SocketAddr) -> bool;
    fn signal(&self, pid: u32, signal: Signal);
    /// It changes at every boot.
    fn boot_id(&self) -> String;
    fn hostname(&self) -> String;
    /// Gives the memory that this process has freed back to the kernel.
    fn trim_memory(&self);
}
