//! Verifying a restarted etcd member's peer connections, and detecting a loss of quorum.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::{Executor, broke};
use crate::cause;
use crate::change::{Component, Guard};
use crate::checks::Check;
use crate::cluster::etcd::{Etcd, Member};
use crate::host::process::Process;
use crate::journal::run::Run;
use crate::observe::local::Node;
use crate::protocol::run::baseline::{Identity, Links};
use crate::protocol::run::event::{Direction, Fault, Planned};

/// How long peers get to reconnect. They retry every 100 ms.
const RECONNECT: Duration = Duration::from_secs(10);
/// Long enough for several elections.
const WITHOUT_QUORUM: Duration = Duration::from_secs(10);

impl Executor<'_> {
    /// Records the member's peer connections before it restarts.
    pub(super) async fn note_links(&self, run: &Run, node: &Node) -> Result<Links, Fault> {
        if run.start.options.accepts(Guard::EtcdPeers) {
            return Ok(Links::default());
        }
        let urls = async { node.etcd.clone()?.peer_urls().await.map_err(|e| cause::chain(&e)) };
        match urls.await {
            Ok(urls) => Ok(Links::observe(self.master.env.net, &urls).await),
            Err(reason) => {
                let summary =
                    "cannot list etcd's members, so this one could not be verified afterwards";
                let check = Check::guard(Guard::EtcdPeers, summary).evidence([reason]);
                self.refuse_unprovable(run, check.next("Try again.")).map(|()| Links::default())
            }
        }
    }
}

/// The etcd checks of one verification attempt. A rollback restores the old state, and skips them.
pub(super) struct MemberProof {
    before: Links,
    watches_quorum: bool,
    unreached_since: Option<Instant>,
    no_quorum_since: Option<Instant>,
    shown_for: Option<Identity>,
}

impl MemberProof {
    pub fn new(run: &Run, planned: &Planned) -> Self {
        let applies = run.state.direction == Direction::Forward
            && planned.disrupts.contains(&Component::Etcd);
        Self {
            before: if applies { planned.etcd_links.clone() } else { Links::default() },
            watches_quorum: applies
                && planned.sound.contains(&Component::Etcd)
                && !run.state.unlocked,
            unreached_since: None,
            no_quorum_since: None,
            shown_for: None,
        }
    }

    /// Returns what is still pending.
    pub async fn look(&mut self, node: &Node) -> Result<Option<String>, Fault> {
        let (Ok(etcd), true) = (&node.etcd, self.watches_quorum || !self.before.is_empty()) else {
            return Ok(None);
        };
        let status = node.sight(Component::Etcd).await;
        // Until the new process runs, a rollback would be no quicker than waiting.
        let Some(process) = &status.process else { return Ok(None) };
        if status.works() {
            self.no_quorum_since = None;
            self.links(etcd, process).await
        } else {
            self.quorum(etcd).await.map(|()| None)
        }
    }

    async fn links(&mut self, etcd: &Etcd, process: &Process) -> Result<Option<String>, Fault> {
        if self.before.is_empty() || self.shown_for == Some(process.identity) {
            return Ok(None);
        }
        let Ok(urls) = etcd.peer_urls().await else {
            return Ok(Some("etcd: its members cannot be listed".into()));
        };
        let (now, others) = tokio::join!(Links::observe(etcd.env.net, &urls), others_serving(etcd));
        // Members that were already down are not among the old links either.
        let down =
            self.before.outbound.len().saturating_sub(others.iter().filter(|up| **up).count());
        let Some(lost) = now.lost_since(&self.before, down) else {
            self.shown_for = Some(process.identity);
            return Ok(None);
        };
        if self.unreached_since.get_or_insert_with(Instant::now).elapsed() >= RECONNECT {
            return Err(broke(format!("etcd serves its own clients, but {lost}")));
        }
        Ok(Some(format!("etcd: {lost}")))
    }

    /// Fails if no other voter serves for too long. With one or two voters every restart causes an
    /// outage, so nothing is checked.
    async fn quorum(&mut self, etcd: &Etcd) -> Result<(), Fault> {
        let others = if self.watches_quorum { others_serving(etcd).await } else { Vec::new() };
        if others.len() < 2 || others.contains(&true) {
            self.no_quorum_since = None;
        } else if self.no_quorum_since.get_or_insert_with(Instant::now).elapsed() >= WITHOUT_QUORUM
        {
            return Err(broke(
                "etcd has lost its quorum with this restart, and the new member has not restored it",
            ));
        }
        Ok(())
    }
}

/// For each other voter, whether it serves.
async fn others_serving(etcd: &Etcd) -> Vec<bool> {
    let others =
        etcd.members().into_iter().filter(|member| member.voter && !member.is_local(etcd.env.net));
    join_all(others.map(async |member: Member| etcd.health(&member).await.is_ok())).await
}
