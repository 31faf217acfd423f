//! After a pass: each master proves itself and the elections, all at the same time. After the last,
//! each reports the change's outcomes.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::{RolloutWorker, TICK};
use crate::change::{Component, Outcome};
use crate::checks::preflight::{health_gates, refusal};
use crate::engine::outcomes::await_outcome;
use crate::engine::progress_log::{ProgressLog, Silent};
use crate::observe::leader::Term;
use crate::observe::startup::Progress;
use crate::protocol::rollout::{OutcomeReport, Report};
use crate::protocol::run::event::{Cause, Fault};

impl RolloutWorker {
    pub(super) async fn verify(&self) -> Result<Report, Fault> {
        let mut options = BTreeMap::new();
        let verified = match self.prove(&mut options).await {
            Ok(report) => self.write_config().await.map(|()| report),
            failed => failed,
        };
        match &verified {
            Ok(_) => self.take_back_failure().await,
            Err(fault) if fault.is_shared() => {
                let leaderless = options.iter().find(|(_, term)| term.has_failed());
                self.share(fault, leaderless.map(|(component, _)| *component)).await;
            }
            Err(_) => {}
        }
        verified
    }

    async fn prove(&self, options: &mut BTreeMap<Component, Term>) -> Result<Report, Fault> {
        let (began, limit) = (Instant::now(), self.master.settings.timeouts.verify);
        let (worked, mut checked) = (self.status().worked, self.rollout.rolling_back);
        loop {
            // The leaders' next renewals are on their way while the rest is checked.
            let (mut doubts, elections) = self.doubts(&worked, options).await?;
            if doubts.is_empty() && !checked {
                let plans = self.plans().await?;
                let lost = plans.first().is_some_and(|plan| {
                    plan.files.len() + plan.side.len() > 0 || !plan.restarts.is_subset(&plan.renews)
                });
                if lost {
                    return Err(Fault::new(Cause::Broke, "it is no longer as the rollout left it"));
                } else if !self.rollout.reverts {
                    doubts.extend(
                        refusal(&health_gates::after(&self.master).await).map(|it| it.message),
                    );
                }
                checked = doubts.is_empty();
            }
            doubts.extend(elections);
            if doubts.is_empty() {
                return Ok(Report::Done);
            } else if began.elapsed() >= limit {
                let waited = humantime::format_duration(limit);
                return Err(Fault::new(
                    Cause::Broke,
                    format!("it was not healthy after {waited}\n{}", doubts.join("\n")),
                ));
            }
            sleep(TICK / 4).await;
        }
    }

    /// Whatever worked before the rollout must have settled, and have a leader that holds.
    async fn doubts(
        &self,
        worked: &BTreeSet<Component>,
        options: &mut BTreeMap<Component, Term>,
    ) -> Result<(Vec<String>, Vec<String>), Fault> {
        let (node, settle) = (self.master.node().await, self.master.settings.timeouts.settle);
        let (mut doubts, mut elections) = (Vec::new(), Vec::new());
        for &component in worked {
            doubts.extend(node.unsettled(component, settle).await);
            let Some(lease) = node.lease(component).await else { continue };
            let term = options.entry(component).or_insert_with(|| Term::since_won(settle));
            match lease.map_or_else(Progress::Waiting, |lease| term.observe(lease.as_ref())) {
                Progress::Done => {}
                Progress::Waiting(reason) => elections.push(format!("{component}: {reason}")),
                Progress::Failed(how) => {
                    return Err(Fault::new(Cause::Broke, format!("{component} {how}")));
                }
            }
        }
        Ok((doubts, elections))
    }

    /// These never fail a rollout.
    pub(super) async fn outcomes(&self) -> Result<Report, Fault> {
        let set = self.set().await.unwrap_or_default();
        let log = ProgressLog::new(&Silent);
        let runs = self.master.store.changes().unwrap_or_default();
        let own: Vec<_> = runs.iter().filter(|run| run.is_part_of(&self.rollout.id)).collect();
        let sight = async |outcome: &Outcome| {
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
        Ok(Report::Outcomes(join_all(set.outcomes().map(sight)).await))
    }
}
