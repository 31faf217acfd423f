//! The controls of the CIS Kubernetes Benchmark 1.12 for a control plane, etcd and the kubelet,
//! judged from running processes and real files. The numbers are the benchmark's, and the words are
//! ours.

mod apiserver;
mod checklist;
mod components;
mod files;
mod fix;
mod host;
mod kubelet;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use super::questions;
use crate::change::Component;
use crate::change::file::EditFile;
use crate::observe::master::Master;
use crate::protocol::run::event::Fault;
pub use fix::Fix;
use host::Host;

pub const BENCHMARK: &str = "1.12";
/// What agents are asked for. It includes the version of the answer's format.
pub const TOPIC: &str = "cis-1";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    /// The host has nothing that the control is about.
    NotApplicable,
    Pass,
    Unknown,
    Fail,
}

/// One control on one host.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Control {
    pub id: String,
    pub component: Component,
    /// What holds if it passes.
    pub title: String,
    pub status: Status,
    /// Why it fails, or is not known.
    pub detail: Option<String>,
    /// If it fails, the edits that fix it, or why none is safe.
    pub remedy: Option<Result<Vec<EditFile>, String>>,
}

pub type Reports = questions::Reports<Vec<Control>>;

pub async fn inspect(master: &Master) -> Result<Vec<Control>, Fault> {
    let host = Host::read(master).await?;
    Ok(master.env.exec.off_thread(move || assess(&host)).await)
}

fn assess(host: &Host) -> Vec<Control> {
    let sections = [files::controls, apiserver::controls, components::controls, kubelet::controls];
    let mut controls = Vec::from_iter(sections.iter().flat_map(|section| section(host)));
    controls.retain(|control| !host.facts.elsewhere.contains(&control.component));
    for control in &mut controls {
        control.remedy =
            control.remedy.take().map(|remedy| remedy.and_then(|edits| host.try_out(edits)));
    }
    controls
}

/// Inspects this master, and asks the agents for the others. A master with no agent has an error.
pub async fn collect(master: &Master) -> Result<Reports, Fault> {
    let own = inspect(master).await?;
    let mut reports = questions::ask_others(master, TOPIC).await?;
    reports.insert(master.settings.node.clone(), Ok(own));
    Ok(reports)
}
