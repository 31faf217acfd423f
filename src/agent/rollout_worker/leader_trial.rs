//! Tests a changed copy of a component as the leader. A master with an unchanged copy stops it if
//! it is the leader. A master with a changed copy watches whether it wins the election and stays
//! up.

use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::{POLL_INTERVAL, RolloutWorker};
use crate::change::Component;
use crate::host::logs;
use crate::observe::election::LeaderEvidence;
use crate::observe::leader;
use crate::observe::local::Node;
use crate::plan::mask;
use crate::protocol::rollout::{NodeStatus, Report};
use crate::protocol::run::baseline::ProcessIdentity;
use crate::protocol::run::event::{Cause, Fault};
use crate::protocol::run::goal::{Goal, JobAction};

/// A process that is being watched.
#[derive(Clone, Copy)]
struct Candidate {
    process: ProcessIdentity,
    started: Timestamp,
    /// A scheduler releases its lease as it exits, which leaves no other sign that it was leader.
    seen_leading: bool,
}

impl RolloutWorker {
    pub(super) async fn test_leadership(&self, component: Component) -> Result<Report, Fault> {
        match self.rollout.is_unchanged(&self.node_status(), component) {
            true => self.await_local_leadership(component).await,
            false => self.verify_as_leader(component).await,
        }
    }

    pub(super) fn hand_over_goal(&self, component: Component) -> Goal {
        let (name, attempt) = ("leader-hand-over".into(), self.rollout.id.clone());
        Goal::Job { name, attempt, job_action: JobAction::HandOver { component } }
    }

    pub(super) async fn leader_to_go_first(&self) -> Option<String> {
        if !self.rollout.is_changing_leaders_first() {
            return None;
        }
        let (node, mut hosts) = (self.master.node().await, Vec::new());
        for &component in
            self.node_status().review.leader_elected.difference(&self.rollout.proven_leaders)
        {
            hosts.push(node.lease(component).await?.ok()??.host().to_owned());
        }
        self.rollout.leader_to_go_first(self.node(), &hosts)
    }

    fn leader_evidence(&self) -> LeaderEvidence {
        let host = self.master.env.processes.hostname();
        let has_same_host_name = |status: &NodeStatus| {
            status.node != self.node() && status.review.host.eq_ignore_ascii_case(&host)
        };
        match self.rollout.nodes.iter().any(has_same_host_name) {
            true => LeaderEvidence::Metrics,
            false => LeaderEvidence::MetricsOrHostName,
        }
    }

    /// Asks for a turn to hand over once the unchanged copy here is the leader. The timeout is
    /// measured on the unchanged masters, which have no assignment while another master hands over.
    async fn await_local_leadership(&self, component: Component) -> Result<Report, Fault> {
        let (mut began, limit) = (Instant::now(), self.master.settings.timeouts.verify);
        while began.elapsed() < limit {
            if self
                .master
                .node()
                .await
                .leadership(component, self.leader_evidence())
                .await
                .is_some()
            {
                return Ok(self.await_admission().await);
            }
            if self.is_another_master_waiting() {
                began = Instant::now();
            }
            sleep(POLL_INTERVAL).await;
        }
        let waited = humantime::format_duration(limit);
        let hint = match self.leader_evidence() {
            LeaderEvidence::Metrics => {
                "\nMasters share a host name, so only the component's metrics can identify the leader."
            }
            LeaderEvidence::MetricsOrHostName => "",
        };
        let message =
            format!("no changed {component} became leader and stayed leader within {waited}{hint}");
        Err(Fault::refusal(message))
    }

    fn is_another_master_waiting(&self) -> bool {
        let waits = |status: &NodeStatus| status.node != self.node() && status.note.is_some();
        self.latest_rollout().is_some_and(|rollout| rollout.nodes.iter().any(waits))
    }

    async fn verify_as_leader(&self, component: Component) -> Result<Report, Fault> {
        let (settle, mut watched) = (self.master.settings.timeouts.settle, None::<Candidate>);
        loop {
            let (node, now) = (self.master.node().await, self.master.env.now());
            if let Some(candidate) = watched
                && let Some(fault) = self.crash_as_leader(&node, component, candidate).await
            {
                self.share_failure(&fault, Some(component)).await;
                return Err(fault);
            }
            let own = node.processes.iter().find(|process| process.component == component);
            let leadership = node.leadership(component, self.leader_evidence()).await;
            watched = own.map(|own| Candidate {
                process: own.identity,
                started: now - own.age,
                seen_leading: leadership.is_some()
                    || watched.is_some_and(|was| was.process == own.identity && was.seen_leading),
            });
            if let Some(Candidate { started, .. }) = watched
                && let Some(own) = leadership
                // The lease was read first, so it may still be the previous leader's.
                && own.lease.acquire_time.is_none_or(|won| won >= started - settle)
                && leader::has_held_long_enough(&own.lease, settle)
                && node.component_status(component).await.check_running_as_intended().is_ok()
            {
                return Ok(Report::LeaderProven);
            }
            sleep(POLL_INTERVAL / 2).await;
        }
    }

    async fn crash_as_leader(
        &self,
        node: &Node,
        component: Component,
        was: Candidate,
    ) -> Option<Fault> {
        let runs = node.processes.iter().any(|process| process.identity == was.process);
        // Another run may have restarted it, and a leader exits if its apiserver goes.
        if runs || self.master.store.is_busy() {
            return None;
        }
        let lease = node.lease(component).await?.ok()??;
        let led = was.seen_leading
            || leader::was_acquired_by(&lease, &self.master.env.processes.hostname(), was.started);
        if !led || !node.component_status(Component::Apiserver).await.is_healthy() {
            return None;
        }
        let words = async {
            let (pod, container) = node.live_manifests.find(component)?;
            let (words, log) =
                logs::exit_reason(self.master.env, pod, container, was.started, |_| true).await?;
            Some(format!(": {words}\nIts log is {}.", log.display()))
        };
        let message =
            format!("{component} exited after it became leader{}", words.await.unwrap_or_default());
        let runs = self.master.store.changes().unwrap_or_default();
        let expects = runs.iter().flat_map(|run| &run.state.planned).flat_map(|plan| &plan.expects);
        Some(Fault::new(Cause::Unhealthy, mask::hide(&message, expects)))
    }
}
