//! Every effect that quorate has on the world, as a trait. `adapters` implements each twice: for a
//! real master, and for the simulator.
//!
//! The ports are cut low, so that the order of syncs, failover and compare-and-swap are the same
//! code in both.

mod clients;
mod clock;
pub mod etcd;
mod exec;
pub mod fs;
pub mod http;
mod network;
mod processes;
pub mod sandbox;
mod terminal;
pub mod units;

pub use clients::{ApiClients, Clients, OidcClient, S3Access, SetupError, StoreAccess};
pub use clock::Clock;
pub use exec::Exec;
pub use fs::Fs;
pub use network::{Connection, Listener, Network, Stream};
pub use processes::{ProcessStatus, Processes, Signal};
pub use terminal::Terminal;
pub use units::Units;

/// The ports of one process.
#[derive(Clone, Copy)]
pub struct Env {
    pub clock: &'static dyn Clock,
    pub fs: &'static dyn Fs,
    pub processes: &'static dyn Processes,
    pub units: &'static dyn Units,
    pub net: &'static dyn Network,
    pub clients: &'static dyn Clients,
    pub exec: &'static dyn Exec,
    pub terminal: &'static dyn Terminal,
}

impl Env {
    pub fn now(self) -> jiff::Timestamp {
        self.clock.now()
    }
}

impl std::fmt::Debug for Env {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Env")
    }
}
