//! quorate changes a Kubernetes control plane one master at a time. Its interface is the command
//! line; `docs/architecture.md` is the map of these modules.

mod adapters;
mod agent;
mod cause;
mod change;
mod cli;
mod cluster;
mod health;
mod host;
mod jobs;
mod manifest;
mod operations;
mod plan;
mod ports;
mod profile;
mod run;
#[cfg(test)]
mod simulation;
mod spelling;
#[cfg(test)]
mod stored_formats;
mod text;
mod yaml;

use text::{alike, list, pattern, sha256, word};

/// Runs the `quorate` command with this process's arguments.
pub fn main() -> std::process::ExitCode {
    adapters::linux::resolver::pin();
    cli::main(adapters::ENV, adapters::linux::sandbox::enter)
}
