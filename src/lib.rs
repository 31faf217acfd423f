//! quorate changes a Kubernetes control plane one master at a time. Its interface is the command
//! line; `docs/architecture.md` is the map of these modules.

mod agent;
mod cause;
mod change;
mod cli;
mod cluster;
mod health;
mod host;
mod jobs;
mod manifest;
mod plan;
mod profile;
mod run;
mod spelling;
#[cfg(test)]
mod stored_formats;
mod text;
mod yaml;

pub use cli::main;
use text::{alike, list, pattern, sha256, word};
