//! quorate changes a Kubernetes control plane one master at a time. Its interface is the command
//! line; `docs/developers/architecture.md` describes these modules.

#![cfg_attr(test, allow(clippy::disallowed_methods))]

mod adapters;
mod agent;
mod cause;
mod change;
mod checks;
mod cli;
mod cluster;
mod engine;
mod host;
mod journal;
mod manifest;
mod observe;
mod operations;
mod plan;
mod ports;
mod profile;
mod protocol;
#[cfg(test)]
mod simulation;
mod spelling;
#[cfg(test)]
mod stored_formats;
mod targets;
mod text;
mod yaml;

use text::{group_by_text, list, pattern, sha256, word};

/// Runs the `quorate` command with this process's arguments.
pub fn main() -> std::process::ExitCode {
    adapters::linux::resolver::pin();
    cli::main(adapters::ENV, adapters::linux::sandbox::enter)
}
