//! Shell completions and man pages, generated from the command-line definition.

use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

use super::args::Cli;
use super::failure::Failure;
use super::output::Report;
use crate::host;

pub fn completions(shell: Shell) -> Report {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "quorate", &mut script);
    let script = String::from_utf8_lossy(&script).into_owned();
    Report::new("Completions", json!({"script": script}), script).verbatim()
}

pub fn pages(directory: &Path) -> Result<Report, Failure> {
    clap_mangen::generate_to(Cli::command(), directory)
        .map_err(host::Error::io("write in", directory))?;
    Ok(Report::new("Manual", json!({}), String::new()))
}
