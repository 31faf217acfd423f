//! Draining this master's Node through the Eviction API, and uncordoning it afterwards.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{Executor, POLL_INTERVAL, format_duration, planned, unhealthy_fault};
use crate::cause;
use crate::change::Guard;
use crate::checks::Check;
use crate::checks::preflight::drain::{check_pod_losses, try_evict};
use crate::checks::preflight::refusal;
use crate::cluster::api::{Api, NodeView};
use crate::journal::run::Run;
use crate::protocol::run::event::{Cordon, Event, Fault, Step};
use crate::protocol::run::state::Phase;

/// How long to wait for a PodDisruptionBudget when the run will go ahead regardless.
const SHORT_DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

/// Why a drain has not finished.
enum Obstacle {
    /// Evicting a pod would lose something, and waiting does not help.
    Loss(Fault),
    ApiUnavailable(String),
    DisruptionBudget(Check),
    Terminating(String),
}

impl Executor<'_> {
    pub(super) async fn drain(&mut self, run: &mut Run) -> Result<(), Fault> {
        // Only the run that cordoned the Node knows whether it was cordoned before.
        let inherited = self.inherited_states(run)?.into_iter().find_map(|state| state.cordon);
        if let Some(cordon) = inherited.filter(|_| run.state.cordon.is_none()) {
            run.record(Event::Cordoning(cordon))?;
        }
        if run.policy().skips_external_waits() {
            let drained = self.evict_all(run, SHORT_DRAIN_TIMEOUT, Duration::ZERO).await;
            return self.warn_if_must_proceed(run, drained);
        }
        self.check_and_drain(run, Step::Drain).await
    }

    /// In a repair, a pod that would be lost does not stop the drain. The restart command deletes
    /// whatever is left anyway, and this way the other pods leave within their budgets.
    fn is_repair_drain(&self, run: &Run) -> bool {
        run.state.phase == Phase::At(Step::Drain)
            && run.policy().skips_external_waits()
            && run.state.planned.as_ref().is_some_and(|planned| planned.drains)
            && run.start.goal.is_reversible()
            && self.profile().restart.is_some()
    }

    /// Checks quorum first, so that no pod is evicted for a restart that would be refused.
    pub async fn check_and_drain(&mut self, run: &mut Run, step: Step) -> Result<(), Fault> {
        self.await_safe_to_disrupt(run, step).await?;
        self.evict_all(run, self.timeouts().drain, self.timeouts().cluster).await
    }

    async fn evict_all(
        &self,
        run: &mut Run,
        limit: Duration,
        api_limit: Duration,
    ) -> Result<(), Fault> {
        let (began, options) = (Instant::now(), run.start.options.clone());
        let (mut answered, mut leaving) = (began, None);
        while let Some(obstacle) = self.evict_once(run, &mut leaving).await? {
            if !matches!(obstacle, Obstacle::ApiUnavailable(_)) {
                answered = Instant::now();
            }
            let refuse = |message| Err(Fault::refusal(message));
            let waited = began.elapsed();
            let reason = match obstacle {
                Obstacle::Loss(fault) => return Err(fault),
                Obstacle::ApiUnavailable(reason) if answered.elapsed() >= api_limit => {
                    return refuse(format!("the node cannot be drained: {reason}"));
                }
                Obstacle::DisruptionBudget(check)
                    if options.accepts(Guard::DisruptionBudget)
                        && waited >= SHORT_DRAIN_TIMEOUT.min(limit) =>
                {
                    self.log.note(&format!("{} (accepted)", check.summary));
                    return Ok(());
                }
                Obstacle::DisruptionBudget(check) if waited >= limit => {
                    return refusal([&options.apply_accepted_guards(check)]).map_or(Ok(()), Err);
                }
                Obstacle::Terminating(reason) if waited >= limit => {
                    return refuse(format!(
                        "the node was not drained in {}: {reason}",
                        format_duration(limit)
                    ));
                }
                Obstacle::DisruptionBudget(check) => check.summary,
                Obstacle::ApiUnavailable(reason) | Obstacle::Terminating(reason) => reason,
            };
            self.log.detail(&reason);
            sleep(POLL_INTERVAL * 4).await;
        }
        Ok(())
    }

    /// `None` once the Node is cordoned and the pods that it had then are gone. Pods that tolerate
    /// the cordon may come straight back, so only the uids in `leaving` count.
    async fn evict_once(
        &self,
        run: &mut Run,
        leaving: &mut Option<BTreeSet<String>>,
    ) -> Result<Option<Obstacle>, Fault> {
        let no_answer = |reason| Ok(Some(Obstacle::ApiUnavailable(reason)));
        let (api, node) = match self.master.node().await.own_node().await {
            Ok(found) => found,
            Err(reason) => return no_answer(reason),
        };
        let mut pods = match api.workloads(&node.name).await {
            Ok(pods) => pods,
            Err(error) => return no_answer(cause::chain(&error)),
        };
        pods.retain(|pod| leaving.as_ref().is_none_or(|uids| uids.contains(&pod.uid)));
        let losses: Vec<_> = check_pod_losses(&pods)
            .map(|check| run.start.options.apply_accepted_guards(check))
            .collect();
        let is_first_poll = run.state.cordon.is_none();
        match refusal(losses.iter().filter(|check| check.blocks())) {
            Some(fault) if !self.is_repair_drain(run) => return Ok(Some(Obstacle::Loss(fault))),
            Some(fault) if is_first_poll => self.log.note(&fault.message),
            _ => {}
        }
        if is_first_poll {
            // A job's command has already run, so the Node's readiness in the baseline counts too.
            let was_ready = node.not_ready_reason.is_none() || planned(run)?.node_ready;
            run.record(Event::Cordoning(Cordon { was_cordoned: node.cordoned, was_ready }))?;
        }
        if is_first_poll || !node.cordoned {
            let keep = run.state.cordon.is_some_and(|cordon| cordon.was_cordoned);
            // List the pods again, since one may have been scheduled before the cordon.
            return match self.set_cordon(&api, &node, true, keep).await {
                Ok(()) if is_first_poll => Box::pin(self.evict_once(run, leaving)).await,
                Ok(()) => no_answer("the Node does not stay cordoned".into()),
                Err(reason) => no_answer(reason),
            };
        }
        leaving.get_or_insert_with(|| pods.iter().map(|pod| pod.uid.clone()).collect());
        Ok(match try_evict(&api, &pods, false).await {
            Err(reason) => Some(Obstacle::ApiUnavailable(reason)),
            Ok(Some(check)) => Some(Obstacle::DisruptionBudget(check)),
            // Without its kubelet, nothing ever reports that a pod has ended.
            Ok(None) if node.not_ready_reason.is_some() => None,
            Ok(None) => {
                pods.first().map(|pod| Obstacle::Terminating(format!("{pod} has not terminated")))
            }
        })
    }

    /// Leaves the cordon as the run found it, once the Node is Ready in this boot.
    pub(super) async fn uncordon(&self, run: &Run) -> Result<(), Fault> {
        let Some(Cordon { was_cordoned, was_ready }) = run.state.cordon else { return Ok(()) };
        let (began, limit) = (Instant::now(), self.timeouts().verify);
        let restore = async || {
            let (api, node) = self.master.node().await.own_node().await?;
            let unready = match node.not_ready_reason.clone() {
                _ if !was_ready || !run.state.disrupted => None,
                // A quick reboot is over before anybody has noticed that the Node was gone.
                None if node.boot_id != self.master.env.processes.boot_id() => {
                    Some("it has not reported since the boot".into())
                }
                trouble => trouble,
            };
            if node.cordoned != was_cordoned && (was_cordoned || unready.is_none()) {
                self.set_cordon(&api, &node, was_cordoned, was_cordoned).await?;
            }
            unready.map_or(Ok(()), |why| Err(format!("{} is not Ready: {why}", node.name)))
        };
        while let Err(reason) = restore().await {
            if began.elapsed() >= limit {
                return Err(unhealthy_fault(format!(
                    "the node is still cordoned after {}: {reason}",
                    format_duration(limit)
                )));
            }
            self.log.detail(&reason);
            sleep(POLL_INTERVAL * 2).await;
        }
        if was_cordoned {
            self.log.note("the node stays cordoned, as this run found it");
        }
        Ok(())
    }

    /// With `keep`, an annotation tells the restart command not to uncordon the Node.
    async fn set_cordon(
        &self,
        api: &Api,
        node: &NodeView,
        on: bool,
        keep: bool,
    ) -> Result<(), String> {
        let mut patch = json!({"spec": {"unschedulable": on.then_some(true)}});
        let annotation =
            self.profile().restart.as_ref().and_then(|it| it.cordon_annotation.as_ref());
        if let Some(name) = annotation.filter(|_| keep) {
            patch["metadata"]["annotations"][name] = "true".into();
        }
        api.patch_node(&node.name, &patch).await.map_err(|error| cause::chain(&error))
    }
}
