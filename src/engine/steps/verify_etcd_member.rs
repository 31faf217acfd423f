//! Verifying a restarted etcd member's peer connections, and detecting a loss of quorum.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::{Executor, unhealthy_fault};
use crate::cause;
use crate::change::{Component, Guard};
use crate::checks::Check;
use crate::cluster::etcd::{Etcd, Member};
use crate::host::process::Process;
use crate::journal::run::Run;
use crate::observe::local::Node;
use crate::protocol::run::baseline::{PeerConnections, ProcessIdentity};
use crate::protocol::run::event::{Direction, Fault, Planned};

/// How long peers get to reconnect. They retry every 100 ms.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Long enough for several elections.
const QUORUM_LOSS_TIMEOUT: Duration = Duration::from_secs(10);

impl Executor<'_> {
    /// Records the member's peer connections before it restarts.
    pub(super) async fn baseline_etcd_links(
        &self,
        run: &Run,
        node: &Node,
    ) -> Result<PeerConnections, Fault> {
        if run.start.options.accepts(Guard::EtcdPeers) {
            return Ok(PeerConnections::default());
        }
        let urls = async { node.etcd.clone()?.peer_urls().await.map_err(|e| cause::chain(&e)) };
        match urls.await {
            Ok(urls) => Ok(PeerConnections::observe(self.master.env.net, &urls).await),
            Err(reason) => {
                let summary =
                    "cannot list etcd's members, so this one could not be verified afterwards";
                let check = Check::guard(Guard::EtcdPeers, summary).evidence([reason]);
                self.refuse_unverifiable(run, check.next("Try again."))
                    .map(|()| PeerConnections::default())
            }
        }
    }
}

/// The etcd checks of one verification attempt. A rollback restores the old state, and skips them.
pub(super) struct MemberVerifier {
    before: PeerConnections,
    watches_quorum: bool,
    links_lost_since: Option<Instant>,
    no_quorum_since: Option<Instant>,
    verified_process: Option<ProcessIdentity>,
}

impl MemberVerifier {
    pub fn new(run: &Run, planned: &Planned) -> Self {
        let applies = run.state.direction == Direction::Forward
            && planned.disrupts.contains(&Component::Etcd);
        Self {
            before: if applies {
                planned.etcd_peer_connections.clone()
            } else {
                PeerConnections::default()
            },
            watches_quorum: applies
                && planned.healthy_before.contains(&Component::Etcd)
                && !run.state.unlocked,
            links_lost_since: None,
            no_quorum_since: None,
            verified_process: None,
        }
    }

    /// Returns what is still pending.
    pub async fn poll(&mut self, node: &Node) -> Result<Option<String>, Fault> {
        let (Ok(etcd), true) = (&node.etcd, self.watches_quorum || !self.before.is_empty()) else {
            return Ok(None);
        };
        let status = node.component_status(Component::Etcd).await;
        // Until the new process runs, a rollback would be no quicker than waiting.
        let Some(process) = &status.process else { return Ok(None) };
        if status.is_healthy() {
            self.no_quorum_since = None;
            self.check_links(etcd, process).await
        } else {
            self.check_quorum(etcd).await.map(|()| None)
        }
    }

    async fn check_links(
        &mut self,
        etcd: &Etcd,
        process: &Process,
    ) -> Result<Option<String>, Fault> {
        if self.before.is_empty() || self.verified_process == Some(process.identity) {
            return Ok(None);
        }
        let Ok(urls) = etcd.peer_urls().await else {
            return Ok(Some("etcd: its members cannot be listed".into()));
        };
        let (now, others) =
            tokio::join!(PeerConnections::observe(etcd.env.net, &urls), others_serving(etcd));
        // Members that were already down are not among the old links either.
        let down =
            self.before.outbound.len().saturating_sub(others.iter().filter(|up| **up).count());
        let Some(lost) = now.lost_since(&self.before, down) else {
            self.verified_process = Some(process.identity);
            return Ok(None);
        };
        if self.links_lost_since.get_or_insert_with(Instant::now).elapsed() >= RECONNECT_TIMEOUT {
            return Err(unhealthy_fault(format!("etcd serves its own clients, but {lost}")));
        }
        Ok(Some(format!("etcd: {lost}")))
    }

    /// Fails if no other voter serves for too long. With one or two voters every restart causes an
    /// outage, so nothing is checked.
    async fn check_quorum(&mut self, etcd: &Etcd) -> Result<(), Fault> {
        let others = if self.watches_quorum { others_serving(etcd).await } else { Vec::new() };
        if others.len() < 2 || others.contains(&true) {
            self.no_quorum_since = None;
        } else if self.no_quorum_since.get_or_insert_with(Instant::now).elapsed()
            >= QUORUM_LOSS_TIMEOUT
        {
            return Err(unhealthy_fault(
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
