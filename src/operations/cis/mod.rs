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

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::change::Component;
use crate::change::file::EditFile;
use crate::cluster::presence::Presence;
use crate::journal::id::new_id;
use crate::observe::master::Master;
use crate::observe::masters;
use crate::protocol::records::{Question, Write};
use crate::protocol::run::event::Fault;
pub use fix::Fix;
use host::Host;

pub const BENCHMARK: &str = "1.12";
/// What agents are asked for. It includes the version of the answer's format.
pub const TOPIC: &str = "cis-1";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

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

/// Each host's controls, or why it has not reported them.
pub type Reports = BTreeMap<String, Result<Vec<Control>, String>>;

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
    let (store, own) = (master.state_store().await?, &master.settings.node);
    let question = Question { id: new_id(master.env.clock, master.env.now()), topic: TOPIC.into() };
    let (id, agents) = (question.id.clone(), store.read().await?.agents);
    let mut reports = Reports::new();
    reports.insert(own.clone(), Ok(inspect(master).await?));
    let ask = move |lease| Write::Ask { question: question.clone(), lease };
    let (asking, began) = (Presence::announce(store.clone(), ask).await?, Instant::now());
    while began.elapsed() < ANSWER_TIMEOUT
        && agents.iter().any(|it| !reports.contains_key(&it.node))
    {
        sleep(Duration::from_millis(200)).await;
        reports
            .extend(store.payloads(&id).await?.all("").into_iter().filter(|(node, _)| node != own));
    }
    asking.withdraw().await;
    for agent in &agents {
        reports.entry(agent.node.clone()).or_insert(Err("its agent has not answered".into()));
    }
    match masters::find(&master.node().await).await {
        Ok(found) => {
            let has_agent = |peer: &masters::Peer| {
                agents.iter().any(|it| it.node == peer.name || it.address == Some(peer.address))
            };
            let without = found.peers.into_iter().filter(|peer| !has_agent(peer));
            reports.extend(without.map(|peer| (peer.name, Err("it has no live agent".into()))));
        }
        Err(_) if master.profile().etcd_only => {}
        Err(reason) => {
            _ = reports
                .insert("other masters".into(), Err(format!("they cannot be listed: {reason}")))
        }
    }
    Ok(reports)
}
