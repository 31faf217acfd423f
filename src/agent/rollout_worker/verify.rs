//! After a pass, all masters verify their own components and the leader elections in parallel.
//! After the last pass, each reports the change's outcomes.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::{POLL_INTERVAL, RolloutWorker};
use crate::change::{Component, Outcome};
use crate::checks::preflight::{health_gates, refusal};
use crate::engine::progress_log::{ProgressLog, Silent};
use crate::engine::verify_list::await_outcome;
use crate::observe::leader::LeaderWatch;
use crate::observe::startup::Progress;
use crate::protocol::rollout::{OutcomeReport, Report};
use crate::protocol::run::event::{Cause, Fault};

impl RolloutWorker {
    pub(super) async fn verify(&self) -> Result<Report, Fault> {
        let mut terms = BTreeMap::new();
        let verified = match self.await_healthy(&mut terms).await {
            Ok(report) => self.write_kubeadm_config().await.map(|()| report),
            failed => failed,
        };
        match &verified {
            Ok(_) => self.clear_shared_failure().await,
            Err(fault) if fault.is_shared() => {
                let leaderless = terms.iter().find(|(_, term)| term.has_failed());
                self.share_failure(fault, leaderless.map(|(component, _)| *component)).await;
            }
            Err(_) => {}
        }
        verified
    }

    async fn await_healthy(
        &self,
        terms: &mut BTreeMap<Component, LeaderWatch>,
    ) -> Result<Report, Fault> {
        let (began, limit) = (Instant::now(), self.master.settings.timeouts.verify);
        let (worked, mut checked) = (self.node_status().healthy_before, self.rollout.rolling_back);
        loop {
            // Read the leases first, so that the wait for their next renewal overlaps the other
            // checks.
            let (mut pending, elections) = match self.pending_checks(&worked, terms).await {
                // Masters that got the same change from `apply` may still be reverting it, and their copies
                // go on dying as leaders until they have.
                Err(fault) if self.rollout.rolling_back && self.is_any_run_alive().await => {
                    terms.clear();
                    (vec![fault.message], Vec::new())
                }
                other => other?,
            };
            if pending.is_empty() && !checked {
                pending.extend(self.unproven_procedure().await);
                let is_change = self.rollout.procedure.is_none();
                let plans = if is_change { self.plans().await? } else { Vec::new() };
                let lost = plans.first().is_some_and(|plan| {
                    plan.files.len() + plan.side_files.len() + plan.permissions.len() > 0
                        || !plan.restarts.is_subset(&plan.forced_restarts)
                });
                if lost {
                    return Err(Fault::new(
                        Cause::Unhealthy,
                        "its configuration changed after the rollout updated it",
                    ));
                } else if !self.rollout.reverts {
                    pending.extend(
                        refusal(&health_gates::after(&self.master).await).map(|it| it.message),
                    );
                }
                checked = pending.is_empty();
            }
            pending.extend(elections);
            if pending.is_empty() {
                return Ok(Report::Done);
            } else if began.elapsed() >= limit {
                let waited = humantime::format_duration(limit);
                return Err(Fault::new(
                    Cause::Unhealthy,
                    format!("it was not healthy after {waited}\n{}", pending.join("\n")),
                ));
            }
            sleep(POLL_INTERVAL / 4).await;
        }
    }

    /// Each component that worked before the rollout must be stable and have a steady leader.
    /// Returns what is still missing: first for the components, then for their elections.
    async fn pending_checks(
        &self,
        worked: &BTreeSet<Component>,
        terms: &mut BTreeMap<Component, LeaderWatch>,
    ) -> Result<(Vec<String>, Vec<String>), Fault> {
        let (node, settle) = (self.master.node().await, self.master.settings.timeouts.settle);
        let (mut pending, mut elections) = (Vec::new(), Vec::new());
        for &component in worked {
            pending.extend(node.unsettled_reason(component, settle).await);
            let Some(lease) = node.lease(component).await else { continue };
            let term =
                terms.entry(component).or_insert_with(|| LeaderWatch::since_acquired(settle));
            match lease.map_or_else(Progress::Waiting, |lease| term.observe(lease.as_ref())) {
                Progress::Done => {}
                Progress::Waiting(reason) => elections.push(format!("{component}: {reason}")),
                Progress::Failed(how) => {
                    return Err(Fault::new(Cause::Unhealthy, format!("{component} {how}")));
                }
            }
        }
        Ok((pending, elections))
    }

    async fn is_any_run_alive(&self) -> bool {
        self.master.cluster_state().await.is_ok_and(|state| !state.live_runs.is_empty())
    }

    /// An outcome that is not seen never fails a rollout.
    pub(super) async fn outcomes(&self) -> Result<Report, Fault> {
        let set = match self.set().await {
            _ if self.master.profile().etcd_only => return Ok(Report::Outcomes(Vec::new())),
            _ if self.rollout.procedure.is_some() => {
                return Ok(Report::Outcomes(self.procedure_outcomes().await));
            }
            Ok(set) => set,
            Err(fault) => {
                return Ok(Report::Outcomes(vec![OutcomeReport::unchecked(fault.message)]));
            }
        };
        let log = ProgressLog::new(&Silent);
        let runs = self.master.store.changes().unwrap_or_default();
        let own: Vec<_> = runs.iter().filter(|run| run.is_part_of(&self.rollout.id)).collect();
        let check_outcome = async |outcome: &Outcome| {
            let since = match (outcome, own.first().zip(own.last())) {
                (Outcome::FileAppears(_), Some((first, _))) => first.start.at,
                // This master had the change already.
                (Outcome::FileAppears(_), None) => Timestamp::UNIX_EPOCH,
                (_, runs) => runs.map_or(self.rollout.at, |(_, last)| last.state.written_at),
            };
            let finding =
                await_outcome(&self.master, &log, outcome, since, self.rollout.options.verify_wait)
                    .await;
            let result = crate::word(finding.result);
            OutcomeReport { outcome: finding.outcome, result, detail: finding.detail }
        };
        Ok(Report::Outcomes(join_all(set.outcomes().map(check_outcome)).await))
    }
}
