//! Asking every host's agent for a report.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use crate::cluster::presence::Presence;
use crate::journal::id::new_id;
use crate::observe::master::Master;
use crate::observe::masters;
use crate::protocol::records::{Question, Write};
use crate::protocol::run::event::Fault;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// Each host's report, or why it has given none.
pub type Reports<T> = BTreeMap<String, Result<T, String>>;

/// The reports of the other hosts. A master with no agent has an error.
pub async fn ask_others<T: DeserializeOwned>(
    master: &Master,
    topic: &str,
) -> Result<Reports<T>, Fault> {
    let (store, own) = (master.state_store().await?, &master.settings.node);
    let question = Question { id: new_id(master.env.clock, master.env.now()), topic: topic.into() };
    let (id, mut agents) = (question.id.clone(), store.read().await?.agents);
    agents.retain(|agent| agent.node != *own);
    let mut reports = Reports::new();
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
