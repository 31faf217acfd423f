//! What is behind the ports: a real master, or the simulator's. Only `main` and tests name these.

#![allow(clippy::disallowed_methods)]

mod clients;
#[cfg(test)]
mod contracts;
pub mod linux;
#[cfg(test)]
pub mod sim;

use self::clients::RealClients;
use self::linux::Linux;
use crate::ports::Env;

/// The ports of the machine that this process runs on.
pub const ENV: Env = Env {
    clock: &Linux,
    fs: &Linux,
    processes: &Linux,
    units: &Linux,
    net: &Linux,
    clients: &RealClients,
    exec: &Linux,
    terminal: &Linux,
};
