//! Tests a changed copy of a component as the leader. A master with an unchanged copy stops it if
//! it is the leader. A master with a changed copy watches whether it wins the election and stays
//! up.

use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::{RolloutWorker, TICK};
use crate::change::Component;
use crate::host::logs;
use crate::observe::election::Evidence;
use crate::observe::leader;
use crate::observe::local::Node;
use crate::plan::mask;
use crate::protocol::rollout::{NodeStatus, Report};
use crate::protocol::run::baseline::Identity;
use crate::protocol::run::event::{Cause, Fault};
use crate::protocol::run::goal::{Goal, Work};

/// A process that is being watched.
#[derive(Clone, Copy)]
struct Candidate {
    process: Identity,
    started: Timestamp,
    /// A scheduler releases its lease as it exits, which leaves no other sign that it was leader.
    seen_leading: bool,
}

impl RolloutWorker {
    pub(super) async fn elect(&self, component: Component) -> Result<Report, Fault> {
        match self.rollout.is_unchanged(&self.status(), component) {
            true => self.await_own_lead(component).await,
            false => self.prove_as_leader(component).await,
        }
    }

    pub(super) fn hand_over(&self, component: Component) -> Goal {
        let (name, attempt) = ("leader-hand-over".into(), self.rollout.id.clone());
        Goal::Job { name, attempt, work: Work::HandOver { component } }
    }

    pub(super) async fn leader_to_go_first(&self) -> Option<String> {
        if !self.rollout.follows_leaders() {
            return None;
        }
        let (node, mut hosts) = (self.master.node().await, Vec::new());
        for &component in self.status().review.elects.difference(&self.rollout.led) {
            hosts.push(node.lease(component).await?.ok()??.host().to_owned());
        }
        self.rollout.leader_to_go_first(self.node(), &hosts)
    }

    fn evidence(&self) -> Evidence {
        let host = self.master.env.processes.hostname();
        let has_same_host_name = |status: &NodeStatus| {
            status.node != self.node() && status.review.host.eq_ignore_ascii_case(&host)
        };
        match self.rollout.nodes.iter().any(has_same_host_name) {
            true => Evidence::Metrics,
            false => Evidence::MetricsOrHostName,
        }
    }

    /// Asks for a turn to hand over once the unchanged copy here is the leader. The timeout is
    /// measured on the unchanged masters, which have no assignment while another master hands over.
    async fn await_own_lead(&self, component: Component) -> Result<Report, Fault> {
        let (mut began, limit) = (Instant::now(), self.master.settings.timeouts.verify);
        while began.elapsed() < limit {
            if self.master.node().await.leadership(component, self.evidence()).await.is_some() {
                return Ok(self.await_admission().await);
            }
            if self.another_is_held_back() {
                began = Instant::now();
            }
            sleep(TICK).await;
        }
        let waited = humantime::format_duration(limit);
        let hint = match self.evidence() {
            Evidence::Metrics => {
                "\nMasters share a host name, so only the component's metrics can identify the leader."
            }
            Evidence::MetricsOrHostName => "",
        };
        let message =
            format!("no changed {component} became leader and stayed leader within {waited}{hint}");
        Err(Fault::new(Cause::Refused, message))
    }

    fn another_is_held_back(&self) -> bool {
        let waits = |status: &NodeStatus| status.node != self.node() && status.note.is_some();
        self.latest().is_some_and(|rollout| rollout.nodes.iter().any(waits))
    }

    async fn prove_as_leader(&self, component: Component) -> Result<Report, Fault> {
        let (settle, mut watched) = (self.master.settings.timeouts.settle, None::<Candidate>);
        loop {
            let (node, now) = (self.master.node().await, self.master.env.now());
            if let Some(candidate) = watched
                && let Some(fault) = self.died_leading(&node, component, candidate).await
            {
                self.share(&fault, Some(component)).await;
                return Err(fault);
            }
            let own = node.processes.iter().find(|process| process.component == component);
            let leadership = node.leadership(component, self.evidence()).await;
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
                && leader::has_held(&own.lease, settle)
                && node.sight(component).await.sound().is_ok()
            {
                return Ok(Report::Led);
            }
            sleep(TICK / 2).await;
        }
    }

    async fn died_leading(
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
            || leader::was_won_on(&lease, &self.master.env.processes.hostname(), was.started);
        if !led || !node.sight(Component::Apiserver).await.works() {
            return None;
        }
        let words = async {
            let (pod, container) = node.live.find(component)?;
            let (words, log) =
                logs::why_it_ended(self.master.env, pod, container, was.started, |_| true).await?;
            Some(format!(": {words}\nIts log is {}.", log.display()))
        };
        let message =
            format!("{component} exited after it became leader{}", words.await.unwrap_or_default());
        let runs = self.master.store.changes().unwrap_or_default();
        let expects = runs.iter().flat_map(|run| &run.state.planned).flat_map(|plan| &plan.expects);
        Some(Fault::new(Cause::Broke, mask::hide(&message, expects)))
    }
}
