//! Verifying that clients can do through a restarted apiserver all that they could do before.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::SignedDuration;
use tokio::time::{Instant, sleep};

use super::{Executor, POLL_INTERVAL, unhealthy_fault};
use crate::change::{Component, Guard};
use crate::checks::Check;
use crate::host::process;
use crate::journal::run::Run;
use crate::observe::clients::{self, Apiserver, CapabilityWatch};
use crate::observe::local::Node;
use crate::observe::masters;
use crate::observe::startup::Progress;
use crate::plan::Plan;
use crate::profile::config::Timeouts;
use crate::protocol::run::baseline::{self, Capability};
use crate::protocol::run::event::{Direction, Fault, Planned};
use crate::protocol::run::goal::JobAction;

const APISERVER: Component = Component::Apiserver;
/// A request may fail because of an etcd election or brief load.
const TRIES: u32 = 3;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// A token must not expire between two polls.
const EXPIRY_MARGIN: SignedDuration = SignedDuration::from_mins(10);

impl Executor<'_> {
    pub(super) async fn baseline_clients(
        &self,
        run: &Run,
        node: &Node,
        plan: &Plan,
    ) -> Result<Vec<Capability>, Fault> {
        let (options, goal) = (&run.start.options, &run.start.goal);
        // No baseline is needed after a takeover, whose starting state is broken, or for a job's
        // command, which cannot be rolled back.
        let skips_baseline = !run.start.inherits.is_empty()
            || matches!(goal.job_action(), Some(JobAction::Command { .. }))
            || options.accepts(Guard::Clients);
        let Some(api) = node.api.as_ref().ok().filter(|_| !skips_baseline) else {
            return Ok(Vec::new());
        };
        let is_ready = is_ready(node).await;
        let skip_checks = || {
            self.log.note("the apiserver is not serving, so the client checks are skipped");
            Ok(Vec::new())
        };
        // An apiserver that is not ready may still serve clients, and the new one must do as much.
        if !is_ready && !plan.restarts.contains(&APISERVER) {
            return skip_checks();
        }
        self.log.detail("recording what clients can do through the apiserver");
        let server = Apiserver { api, address: node.apiserver() };
        let masters = masters::find(node).await.unwrap_or_default();
        let peers: Vec<_> = masters.peers.iter().map(|peer| peer.address).collect();
        let kubeconfig =
            process::kubelet_flag(self.master.env.processes, "kubeconfig").map(Into::into);
        let (name, mut tries) = (node.live_manifests.node_name(self.master.env), 1);
        let reason = loop {
            match clients::record_baseline(
                server,
                &peers,
                kubeconfig.clone(),
                (&name, node.address()),
            )
            .await
            {
                Ok(mut abilities) => {
                    abilities.retain(|ability| !ability.guards().any(|g| options.accepts(g)));
                    let reverts = goal.is_revert();
                    abilities.retain(|ability| !reverts || !ability.may_be_reverted());
                    return Ok(abilities);
                }
                Err(_) if !is_ready => return skip_checks(),
                Err(reason) if tries == TRIES => break reason,
                Err(_) => tries += 1,
            }
            sleep(POLL_INTERVAL * 4).await;
        };
        let summary =
            "cannot record what the apiserver's clients can do now, to verify it afterwards";

        let check = Check::guard(Guard::Clients, summary)
            .evidence([reason])
            .next("If quorate has an account of its own, apply its rbac.yaml again.");
        self.refuse_unverifiable(run, check).map(|()| Vec::new())
    }
}

/// Retries, since one failure may be an etcd election and must not cause the client checks to be
/// skipped.
async fn is_ready(node: &Node) -> bool {
    for _ in 0..TRIES {
        let status = node.component_status(APISERVER).await;
        if status.is_healthy() || status.process.is_none() && !status.has_only_old_process {
            return status.is_healthy();
        }
        sleep(POLL_INTERVAL * 8).await;
    }
    false
}

/// How long an ability may go without an answer.
fn answer_timeout(
    timeouts: Timeouts,
    direction: Direction,
    restarts: &BTreeSet<Component>,
    drained: bool,
) -> Duration {
    // After etcd restarts, the apiserver is ready again before it serves every resource. Each
    // resource has its own connection to etcd, which backs off for up to two minutes.
    let reconnects = restarts.contains(&Component::Etcd) && !restarts.contains(&APISERVER);
    match direction {
        // A rollback has no fallback, so it gets the full time.
        Direction::Undo => timeouts.verify,
        Direction::Forward if reconnects => timeouts.verify,
        // The drain may have evicted a pod that serves a webhook.
        Direction::Forward if drained => timeouts.cluster,
        Direction::Forward => timeouts.cluster.min(ANSWER_TIMEOUT),
    }
}

/// The client checks of one verification attempt.
pub(super) struct ClientVerifier {
    abilities: Vec<Capability>,
    proof: CapabilityWatch,
    timeout: Duration,
    /// The apiserver process under test. `passed` says whether it has passed every check.
    process: Option<baseline::ProcessIdentity>,
    passed: bool,
}

impl ClientVerifier {
    pub fn new(executor: &Executor, run: &Run, planned: &Planned) -> Self {
        let mut abilities = planned.clients.clone();
        let state = &run.state;
        // If the apiserver restarts in a later stage, the old one need not work with the new etcd.
        let comes_later = !planned.restarts.contains(&APISERVER)
            && state.planned.as_ref().is_some_and(|whole| whole.restarts.contains(&APISERVER));
        abilities.retain(|ability| match (state.direction, ability) {
            _ if !planned.disrupts.contains(&APISERVER) && planned.reloads.is_empty() => false,
            (_, Capability::OldToken { expires, .. })
                if *expires < run.env.now() + EXPIRY_MARGIN =>
            {
                false
            }
            (Direction::Forward, _) => !comes_later,
            // A person has intervened, and the token's service account may have been recreated.
            (Direction::Undo, Capability::OldToken { .. }) => !state.is_manual_retry,
            (Direction::Undo, _) => ability.is_local(),
        });
        let drained = executor.profile().restart.is_some() || state.rebooted;
        let timeout =
            answer_timeout(executor.timeouts(), state.direction, &planned.restarts, drained);
        Self {
            abilities,
            proof: CapabilityWatch::new(timeout),
            timeout,
            process: None,
            passed: false,
        }
    }

    /// Returns what is still pending. The checks start as soon as the apiserver serves, so that
    /// broken clients do not have to wait out the settle time.
    pub async fn poll(&mut self, node: &Node) -> Result<Option<String>, Fault> {
        let Some(api) = node.api.as_ref().ok().filter(|_| !self.abilities.is_empty()) else {
            return Ok(None);
        };
        let status = node.component_status(APISERVER).await;
        let process = status.process.as_ref().map(|process| process.identity);
        if process != self.process || !status.is_healthy() {
            (self.proof, self.process, self.passed) =
                (CapabilityWatch::new(self.timeout), process, false);
        }
        if let Err(reason) = status.health {
            return Ok(Some(format!("{APISERVER}: {reason}")));
        } else if self.passed {
            return Ok(None);
        }
        let losses =
            Apiserver { api, address: node.apiserver() }.lost_capabilities(&self.abilities).await;
        match self.proof.observe(Instant::now(), &losses) {
            Progress::Done => {
                self.passed = true;
                Ok(None)
            }
            Progress::Waiting(reason) => Ok(Some(format!("{APISERVER}: {reason}"))),
            Progress::Failed(reasons) => Err(unhealthy_fault(format!(
                "{APISERVER} is running, but fails its clients: {reasons}"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::built_in;
    use crate::profile::config::Fragment;

    #[test]
    fn the_short_answer_timeout_applies_only_to_an_apiserver_restarted_going_forward() {
        let settings = Fragment::default().into_settings(built_in("kubeadm"), "m1", "/".as_ref());
        let timeouts = settings.unwrap().timeouts;
        let timeout =
            |direction, restarted| answer_timeout(timeouts, direction, &[restarted].into(), false);
        let longest_back_off = Duration::from_secs(144);
        assert_eq!(timeout(Direction::Forward, APISERVER), ANSWER_TIMEOUT);
        assert!(timeout(Direction::Forward, Component::Etcd) > longest_back_off);
        assert!(timeout(Direction::Undo, APISERVER) > longest_back_off);
    }
}
