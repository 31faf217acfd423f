//! This master's turn in a rollout: an ordinary run, whose journal says what to report.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::{POLL_INTERVAL, RolloutWorker};
use crate::agent::start_conditions;
use crate::checks::preflight::cluster;
use crate::engine::progress_log::Silent;
use crate::journal::run::Run;
use crate::operations::request::{ExecutionRequest, RunError, Task, await_local_lock};
use crate::plan::mask::mask;
use crate::protocol::rollout::{self, Report};
use crate::protocol::run::event::{Fault, RolloutPosition};
use crate::protocol::run::state::{Outcome, Phase, State};

const ADMISSION_RETRY_INTERVAL: Duration = Duration::from_secs(5);

impl RolloutWorker {
    /// Waits until this master may begin its turn. A rollback never waits.
    pub(super) async fn await_turn(&self) -> Report {
        let rollout = &self.rollout;
        if let Some(leader) = self.leader_to_go_first().await {
            return Report::Yielded(leader);
        }
        if !rollout.rolling_back && rollout.has_touched() && !rollout.options.between.is_zero() {
            let pause = humantime::format_duration(rollout.options.between);
            self.send_report(Report::Waiting(format!("pausing for {pause} between masters"))).await;
            sleep(rollout.options.between).await;
        }
        self.await_admission().await
    }

    pub(super) async fn await_admission(&self) -> Report {
        let mut reported = String::new();
        loop {
            let Err(reason) = self.admit().await else { return Report::Ready };
            if reason != reported {
                self.send_report(Report::Waiting(reason.clone())).await;
                reported = reason;
            }
            sleep(ADMISSION_RETRY_INTERVAL).await;
        }
    }

    async fn admit(&self) -> Result<(), String> {
        let rollout = &self.rollout;
        if rollout.rolling_back {
            return Ok(());
        }
        let admitted =
            start_conditions::check(&self.agent, &rollout.options.windows, &rollout.change).await;
        match self.latest_rollout().and_then(|now| now.pause) {
            Some(_) => Err(crate::protocol::rollout::PAUSED.into()),
            None => admitted,
        }
    }

    pub(super) async fn take_turn(&self) -> Result<Report, Fault> {
        let mut reported = None;
        loop {
            let stamp = self.master.store.fingerprint();
            // While a journal cannot be read, nobody knows whether this master has been touched.
            let report = match self.own_run() {
                Ok(Some(run)) => report(&run.start.run, &run.state),
                Ok(None) => self.begin_run().await?,
                Err(fault) => Some(Report::Stuck(fault.message)),
            };
            match report {
                Some(Report::Stuck(_)) if report == reported => {}
                Some(stuck @ Report::Stuck(_)) => {
                    self.send_report(stuck.clone()).await;
                    reported = Some(stuck);
                }
                Some(report) => return Ok(report),
                None => {}
            }
            sleep(POLL_INTERVAL / 4).await;
            if reported.is_some() {
                // Poll slowly, since a person may take days. The timeout is there because an
                // unreadable journal may become readable without changing.
                let changed = async {
                    while self.master.store.fingerprint() == stamp {
                        sleep(POLL_INTERVAL).await;
                    }
                };
                let _ = timeout(POLL_INTERVAL * 60, changed).await;
            }
        }
    }

    fn own_run(&self) -> Result<Option<Run>, Fault> {
        let is_ours = |part: &RolloutPosition| {
            part.rollout == self.rollout.id && part.round == self.assignment.round
        };
        Ok(self
            .master
            .store
            .newest(|run| run.start.rollout_position.as_ref().is_some_and(is_ours))?)
    }

    /// Refuses if a source file has changed since the review, which may be days old. Returns the
    /// keyed hash of the plan that a person confirmed, if one was asked to.
    async fn require_unchanged_since_review(&self) -> Result<Option<String>, Fault> {
        let (state_store, status) = (self.master.state_store().await?, self.node_status());
        let stale = |what: String| {
            Err(Fault::refusal(format!("{what} has changed since every master planned")))
        };
        let sources = self.source_hashes(&state_store.key).await?;
        if let Some(path) =
            sources.keys().find(|path| sources.get(*path) != status.review.sources.get(*path))
        {
            return stale(path.display().to_string());
        }
        // A restart that was cut short may have rewritten the template.
        if self.rollout.options.expect.is_empty()
            || self.rollout.procedure.is_some()
            || self.rollout.retried
            || status.interruptions > 0
        {
            return Ok(None);
        }
        Ok(Some(status.review.plan.unwrap_or_default()))
    }

    /// `None` tells the caller to read the journals again.
    async fn begin_run(&self) -> Result<Option<Report>, Fault> {
        let (master, rollout) = (&self.master, &self.rollout);
        let goal = match rollout.phase {
            rollout::Phase::Lead(component) => Some(self.hand_over_goal(component)),
            _ => self.goal().await?,
        };
        let Some(goal) = goal else { return Ok(Some(Report::Done)) };
        let local_lock =
            await_local_lock(master, rollout.options.lock_wait, &Silent, &self.cancelled).await?;
        match master.store.open_run()? {
            Some(run) if run.state.is_stuck() => {
                return Err(Fault::refusal(format!("run {} needs a person", run.start.run)));
            }
            Some(_) => return Ok(None),
            None => {}
        }
        let cluster_state =
            self.retry_while_unavailable(async || master.cluster_state().await).await?;
        if cluster_state.rollouts.get(&rollout.id).and_then(|now| now.assignment(self.node()))
            != Some(self.assignment)
        {
            return Ok(Some(Report::Interrupted { touched: false }));
        }
        let mut options = self.options();
        if !rollout.rolling_back && (goal.set().is_some() || goal.is_procedure()) {
            options.expect_keyed = self.require_unchanged_since_review().await?;
        }
        if self.ignores_shared_failure() {
            options.retry = cluster::failed_run(master, &goal).await;
        }
        let irreversible = goal.applies() && rollout.irreversible_passes > rollout.pass;
        let part = Some(RolloutPosition {
            rollout: rollout.id.clone(),
            round: self.assignment.round,
            pass: self.pass(),
            irreversible,
        });
        let task = Task::Begin { goal: goal.into(), options, stuck: None, part };
        let request = ExecutionRequest::new(task, &rollout.by, rollout.options.lock_wait);
        let (admit, cancelled) = (async || self.admit().await, self.cancelled.clone());
        match self
            .agent
            .execute_if_admitted(admit, master, request, local_lock, Rc::default(), cancelled)
            .await
        {
            Err(RunError::Other(fault)) => Err(fault),
            Err(RunError::JournalUnwritable(reason)) => Ok(Some(Report::Stuck(reason))),
            // Report now instead of at the next poll, because the next master is waiting.
            Ok(ending) => Ok(master
                .store
                .run(&ending.run)
                .ok()
                .and_then(|run| report(&ending.run, &run.state))),
        }
    }
}

/// `None` while the run is still open, waiting for recovery or for a person.
pub fn report(run: &str, state: &State) -> Option<Report> {
    let faults = [&state.fault, &state.cleanup_fault].into_iter().flatten();
    let reason = mask(&faults.map(|fault| fault.message.as_str()).collect::<Vec<_>>().join("\n"));
    Some(match state.phase {
        _ if state.is_stuck() => Report::Stuck(format!("run {run} needs a person: {reason}")),
        // Reporting a failure halts the rollback, which could otherwise take every master out of
        // the load balancer.
        Phase::Ended(Outcome::Applied) if state.left_out_of_balancer => Report::Failed {
            reason: format!(
                "it has its old configuration again, but is still out of the balancer; put it \
                 back by hand, and see `quorate history {run}` there"
            ),
            touched: true,
        },
        Phase::Ended(Outcome::Applied) => Report::Changed,
        Phase::Ended(Outcome::Unchanged) => Report::Done,
        Phase::Ended(Outcome::Undone) => Report::Interrupted { touched: state.touched },
        Phase::Ended(Outcome::Cancelled) => Report::Deferred(reason),
        Phase::Ended(Outcome::LockBusy) => Report::LockTimedOut(reason),
        Phase::Ended(Outcome::Superseded) => Report::Superseded(reason),
        Phase::Ended(_) => Report::Failed { reason, touched: state.touched },
        Phase::At(_) | Phase::NeedsPerson => return None,
    })
}
