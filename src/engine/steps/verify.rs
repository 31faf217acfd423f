//! Verifying from the running processes that the node runs as intended.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::startup_watch::StartupWatch;
use super::verify_api_access::ClientVerifier;
use super::verify_etcd_member::MemberVerifier;
use super::{Executor, POLL_INTERVAL, format_duration, planned, unhealthy_fault};
use crate::change::{Component, Flags};
use crate::checks::preflight::{health_gates, refusal};
use crate::host::manifests::Manifests;
use crate::host::process::{self, Process};
use crate::journal::run::Run;
use crate::observe::leader::LeaderWatch;
use crate::observe::local::Node;
use crate::observe::open_requests;
use crate::observe::peers::Adoption;
use crate::observe::startup::Progress;
use crate::ports::Env;
use crate::protocol::run::event::{Cause, Culprit, Direction, Event, Fault, Planned, Step};
use crate::targets::{self, Proof, unmet_setting};

fn shutdown_delay(env: Env, planned: &Planned) -> Duration {
    let outgoing = process::components(env)
        .into_iter()
        .filter(|process| planned.restarts.contains(&process.component));
    outgoing
        .map(|process| open_requests::shutdown_delay(&Flags::parse(&process.args)))
        .max()
        .unwrap_or_default()
}

impl Executor<'_> {
    pub async fn verify(&mut self, run: &mut Run) -> Result<(), Fault> {
        let planned = planned(run)?;
        self.await_reloads(run, &planned).await?;
        let (began, timeouts) = (Instant::now(), self.timeouts());
        let mut watch = StartupWatch::new(self, run, &planned, planned.restarts.iter().copied());
        let (mut terms, delay) = (BTreeMap::new(), shutdown_delay(self.master.env, &planned));
        let mut member = MemberVerifier::new(run, &planned);
        let mut clients = ClientVerifier::new(self, run, &planned);
        loop {
            self.require_manifest(run, &planned)?;
            let (node, mut waiting) = watch.poll().await?;
            let up = waiting.is_empty();
            waiting.extend(member.poll(&node).await?);
            // Until both are back, the old processes would be the ones that answer.
            let is_back =
                |c: &Component| !planned.restarts.contains(c) || watch.serving.contains(c);
            if [Component::Etcd, Component::Apiserver].iter().all(is_back) {
                waiting.extend(clients.poll(&node).await?);
            }
            for &component in &watch.serving {
                let term = terms.entry(component).or_insert_with(|| {
                    LeaderWatch::in_run(timeouts.settle, run.start.rollout_position.is_some())
                });
                waiting.extend(
                    self.follow_leader(run, &planned, &node, component, term, began).await?,
                );
            }
            if up && waiting.is_empty() {
                waiting = self.unproven(run, &planned, &node, began).await?;
            }
            if up && waiting.is_empty() {
                waiting = self.unsettled_components(&planned, &node).await;
            }
            if waiting.is_empty() {
                waiting = self.operation.pending_checks(self, run, &node, began.elapsed()).await?;
            }
            let Some(reason) = waiting.first() else {
                (self.verified_processes, self.has_verified) = (watch.processes, true);
                return Ok(());
            };
            self.log.detail(reason);

            if began.elapsed() >= timeouts.verify + delay {
                let waited = format_duration(timeouts.verify + delay);
                let headline = match watch.first_not_started() {
                    Some(component) => format!(
                        "the kubelet did not start the new {component} in {waited}; see \
                         `journalctl -u {}`",
                        self.profile().kubelet
                    ),
                    None => format!("the node was not healthy after {waited}"),
                };
                let lines = [vec![headline], waiting, watch.exit_messages().await];
                return Err(unhealthy_fault(lines.concat().join("\n")));
            }
            // With nothing written or stopped, or on a second try, the kubelet has had its time.
            let overdue = began.elapsed() >= timeouts.kubelet + delay
                || run.state.is_manual_retry
                || planned.files.is_empty() && run.state.old_instances.processes.is_empty();
            if overdue
                && self.profile().restart.is_none()
                && !run.state.kubelet_restarted
                && watch.first_not_started().is_some()
            {
                self.restart_kubelet(run).await?;
                watch = StartupWatch::new(self, run, &planned, planned.restarts.iter().copied());
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// What the restarted components' targets still wait for.
    async fn unproven(
        &self,
        run: &Run,
        planned: &Planned,
        node: &Node,
        began: Instant,
    ) -> Result<Vec<String>, Fault> {
        let (mut waiting, direction) = (Vec::new(), run.state.direction);
        let is_new = |it: &&Process| !run.state.old_instances.processes.contains(&it.identity);
        for process in node
            .processes
            .iter()
            .filter(is_new)
            .filter(|it| planned.restarts.contains(&it.component))
        {
            let component = process.component;
            let target =
                targets::of(self.profile(), component, planned.services.contains_key(&component));
            let is_first_try = direction == Direction::Forward
                && !run.state.rebooted
                && run.state.attempt == 1
                && run.state.restarting().contains(&component);
            let is_unlocked = run.state.unlocked;
            let proof = Proof { node, process, planned, direction, is_first_try, is_unlocked };
            match target.prove(&proof).await {
                Progress::Done => {}
                Progress::Waiting(reason)
                    if direction == Direction::Undo
                        || began.elapsed() < self.timeouts().kubelet =>
                {
                    waiting.push(format!("{component}: {reason}"));
                }
                Progress::Waiting(how) => {
                    return Err(unhealthy_fault(format!("{component}: {how}")));
                }
                Progress::Failed(how) => return Err(unhealthy_fault(format!("{component} {how}"))),
            }
        }
        Ok(waiting)
    }

    /// The only escalation. It clears a stuck pod worker and any crash back-off, and stops no
    /// container.
    async fn restart_kubelet(&mut self, run: &mut Run) -> Result<(), Fault> {
        self.confirm_lock(run, Step::Verify, false).await?;
        let kubelet = &self.profile().kubelet;
        self.log.note(&format!("the kubelet has not started the pod; restarting {kubelet} once"));
        run.record(Event::RestartingKubelet)?;
        Ok(self.master.env.units.restart(kubelet, self.timeouts().agents).await?)
    }

    fn require_manifest(&self, run: &Run, planned: &Planned) -> Result<(), Fault> {
        let profile = self.profile();
        let Some(reason) = unmet_setting(
            profile,
            planned,
            run.state.direction,
            &Manifests::live(self.master.env.fs, profile),
        ) else {
            return Ok(());
        };
        Err(unhealthy_fault(match profile.template {
            Some(_) => format!("the restart did not render the template as intended: {reason}"),
            None => format!("something else changed the manifest during this run: {reason}"),
        }))
    }

    /// What the component's election is waiting for, if anything.
    async fn follow_leader(
        &self,
        run: &Run,
        planned: &Planned,
        node: &Node,
        component: Component,
        term: &mut LeaderWatch,
        began: Instant,
    ) -> Result<Option<String>, Fault> {
        let Some(lease) = node.lease(component).await else { return Ok(None) };
        let undoing = run.state.direction == Direction::Undo;
        let progress = match lease {
            Ok(lease) => term.observe(lease.as_ref()),
            // An API that was down before, or is down during a rollback, cannot be waited for.
            Err(_) if undoing || !planned.required.contains(&Component::Apiserver) => {
                Progress::Done
            }
            Err(reason) => Progress::Waiting(reason),
        };
        // A rollback can do no more than restore the old files. If other masters keep the election
        // from settling, holding the lock would only keep them from being repaired.
        let excused = undoing || run.state.unlocked || run.start.goal.is_revert();
        match progress {
            Progress::Done => Ok(None),
            Progress::Failed(_) if excused => Ok(None),
            Progress::Waiting(_) if excused && began.elapsed() >= self.timeouts().verify / 2 => {
                Ok(None)
            }
            Progress::Waiting(reason) => Ok(Some(format!("{component}: {reason}"))),
            // If this master's copy had stopped as leader, its exit would have failed the run.
            Progress::Failed(how) if self.is_only_here(run).await => {
                self.log.note(&format!("{component} {how} on masters that lack this change"));
                Ok(None)
            }
            Progress::Failed(how) => {
                Err(unhealthy_fault(format!("{component} {how}"))
                    .blaming(Culprit::Leader(component)))
            }
        }
    }

    /// Whether every other master is seen to run with none of the run's changes.
    async fn is_only_here(&self, run: &Run) -> bool {
        let ask = async {
            let state_store = self.master.state_store().await.ok()?;
            self.adoption(run, &state_store, &state_store.read().await.ok()?).await
        };
        let peers = ask.await.unwrap_or_default();
        !peers.is_empty() && peers.iter().all(|(_, adoption)| *adoption == Adoption::Lacks)
    }

    /// Why each other required component is not yet steady. A restart can take its neighbours down.
    async fn unsettled_components(&self, planned: &Planned, node: &Node) -> Vec<String> {
        let mut reasons = Vec::new();
        for &component in planned.required.difference(&planned.restarts) {
            reasons.extend(node.unsettled_reason(component, self.timeouts().settle).await);
        }
        reasons
    }

    /// Waits for the health gates. A run that was exempt from them before is exempt afterwards too.
    async fn await_health_gates(&self, run: &Run) -> Result<(), Fault> {
        let began = Instant::now();
        let gated = run.policy().must_pass_gates_afterwards();
        while gated && let Some(fault) = refusal(&health_gates::after(self.master).await) {
            if began.elapsed() >= self.timeouts().cluster {
                return Err(Fault::new(Cause::GateFailed, fault.message));
            }
            self.log.detail(fault.message.lines().next().unwrap_or_default());
            sleep(POLL_INTERVAL * 4).await;
        }
        Ok(())
    }

    /// The last check before the lock is released. The local etcd member's health check is a
    /// linearizable read, so it proves quorum too. If anything has changed since `verify`, that
    /// runs again.
    pub(super) async fn verify_node(&mut self, run: &mut Run) -> Result<(), Fault> {
        if !run.state.disrupted {
            return Ok(());
        }
        self.recheck_endpoints(run).await?;
        self.await_health_gates(run).await?;
        let (planned, excused_probes) = (planned(run)?, run.state.ignored_probes());
        let node = Node { skipped_probes: excused_probes, ..self.master.node().await };
        self.require_manifest(run, &planned)?;
        // A reboot voids the proof of a run that restarted no component, too.
        let mut steady = (self.has_verified || !run.state.rebooted)
            && self.unsettled_components(&planned, &node).await.is_empty();
        for &component in &planned.restarts {
            let status = node.component_status(component).await;
            let same = status
                .process
                .as_ref()
                .is_some_and(|p| self.verified_processes.get(&component) == Some(&p.identity));
            steady &= same && status.check_running_as_intended().is_ok();
        }
        if steady { Ok(()) } else { self.verify(run).await }
    }
}
