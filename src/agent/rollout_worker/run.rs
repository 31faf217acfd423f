//! This master's turn in a rollout: an ordinary run, whose journal says what to report.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::{RolloutWorker, TICK};
use crate::agent::admission;
use crate::checks::preflight::cluster;
use crate::engine::progress_log::Silent;
use crate::journal::run::Run;
use crate::operations::request::{ExecutionRequest, RunError, Task, await_local_lock};
use crate::plan::mask::mask;
use crate::protocol::rollout::{self, Report};
use crate::protocol::run::event::{Cause, Fault, Part};
use crate::protocol::run::state::{Outcome, Phase, State};

const RESTRAINED_FOR: Duration = Duration::from_secs(5);

impl RolloutWorker {
    /// Waits until this master may begin its turn. A rollback never waits.
    pub(super) async fn await_leave(&self) -> Report {
        let rollout = &self.rollout;
        if let Some(leader) = self.leader_to_go_first().await {
            return Report::Yielded(leader);
        }
        if !rollout.rolling_back && rollout.has_touched() && !rollout.options.between.is_zero() {
            let pause = humantime::format_duration(rollout.options.between);
            self.tell(Report::Waiting(format!("pausing for {pause} between masters"))).await;
            sleep(rollout.options.between).await;
        }
        self.await_admission().await
    }

    pub(super) async fn await_admission(&self) -> Report {
        let mut reported = String::new();
        loop {
            let Err(reason) = self.admit().await else { return Report::Ready };
            if reason != reported {
                self.tell(Report::Waiting(reason.clone())).await;
                reported = reason;
            }
            sleep(RESTRAINED_FOR).await;
        }
    }

    async fn admit(&self) -> Result<(), String> {
        let rollout = &self.rollout;
        if rollout.rolling_back {
            return Ok(());
        }
        let admitted =
            admission::check(&self.agent, &rollout.options.windows, &rollout.change).await;
        match self.latest().and_then(|now| now.pause) {
            Some(_) => Err(crate::protocol::rollout::PAUSED.into()),
            None => admitted,
        }
    }

    pub(super) async fn take_turn(&self) -> Result<Report, Fault> {
        let mut reported = None;
        loop {
            let stamp = self.master.store.stamp();
            // While a journal cannot be read, nobody knows whether this master has been touched.
            let report = match self.own_run() {
                Ok(Some(run)) => report(&run.start.run, &run.state),
                Ok(None) => self.begin().await?,
                Err(fault) => Some(Report::Stuck(fault.message)),
            };
            match report {
                Some(Report::Stuck(_)) if report == reported => {}
                Some(stuck @ Report::Stuck(_)) => {
                    self.tell(stuck.clone()).await;
                    reported = Some(stuck);
                }
                Some(report) => return Ok(report),
                None => {}
            }
            sleep(TICK / 4).await;
            if reported.is_some() {
                // Poll slowly, since a person may take days. The timeout is there because an
                // unreadable journal may become readable without changing.
                let changed = async {
                    while self.master.store.stamp() == stamp {
                        sleep(TICK).await;
                    }
                };
                let _ = timeout(TICK * 60, changed).await;
            }
        }
    }

    fn own_run(&self) -> Result<Option<Run>, Fault> {
        let is_ours =
            |part: &Part| part.rollout == self.rollout.id && part.round == self.assignment.round;
        Ok(self.master.store.newest(|run| run.start.part.as_ref().is_some_and(is_ours))?)
    }

    /// Refuses if a source file has changed since the review, which may be days old. Returns the
    /// keyed hash of the plan that a person confirmed, if one was asked to.
    async fn as_reviewed(&self) -> Result<Option<String>, Fault> {
        let (state_store, status) = (self.master.state_store().await?, self.status());
        let stale = |what: String| {
            Err(Fault::new(
                Cause::Refused,
                format!("{what} has changed since every master planned"),
            ))
        };
        let sources = self.sources(&state_store.key).await?;
        if let Some(path) =
            sources.keys().find(|path| sources.get(*path) != status.review.sources.get(*path))
        {
            return stale(path.display().to_string());
        }
        // A restart that was cut short may have rewritten the template.
        if self.rollout.options.expect.is_empty()
            || self.rollout.retried
            || status.interruptions > 0
        {
            return Ok(None);
        }
        Ok(Some(status.review.plan.unwrap_or_default()))
    }

    /// `None` tells the caller to read the journals again.
    async fn begin(&self) -> Result<Option<Report>, Fault> {
        let (master, rollout) = (&self.master, &self.rollout);
        let goal = match rollout.phase {
            rollout::Phase::Lead(component) => Some(self.hand_over(component)),
            _ => self.goal().await?,
        };
        let Some(goal) = goal else { return Ok(Some(Report::Done)) };
        let local_lock =
            await_local_lock(master, rollout.options.lock_wait, &Silent, &self.cancelled).await?;
        match master.store.open_run()? {
            Some(run) if run.state.is_stuck() => {
                return Err(Fault::new(
                    Cause::Refused,
                    format!("run {} needs a person", run.start.run),
                ));
            }
            Some(_) => return Ok(None),
            None => {}
        }
        let cluster_state = self.patiently(async || master.cluster_state().await).await?;
        if cluster_state.rollouts.get(&rollout.id).and_then(|now| now.assignment(self.node()))
            != Some(self.assignment)
        {
            return Ok(Some(Report::Interrupted));
        }
        let mut options = self.options();
        if !rollout.rolling_back && goal.set().is_some() {
            options.expect_keyed = self.as_reviewed().await?;
        }
        if self.retries() {
            options.retry = cluster::failed_run(master, &goal).await;
        }
        let irreversible = goal.applies() && rollout.pinned > rollout.pass;
        let part = Some(Part {
            rollout: rollout.id.clone(),
            round: self.assignment.round,
            pass: self.pass(),
            irreversible,
        });
        let task = Task::Begin { goal: goal.into(), options, stuck: None, part };
        let request = ExecutionRequest::new(task, &rollout.by, rollout.options.lock_wait);
        let (admit, cancelled) = (async || self.admit().await, self.cancelled.clone());
        match self.agent.work_if(admit, master, request, local_lock, Rc::default(), cancelled).await
        {
            Err(RunError::Untouched(fault)) => Err(fault),
            Err(RunError::Stranded(reason)) => Ok(Some(Report::Stuck(reason))),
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
    let faults = [&state.fault, &state.later_fault].into_iter().flatten();
    let reason = mask(&faults.map(|fault| fault.message.as_str()).collect::<Vec<_>>().join("\n"));
    Some(match state.phase {
        _ if state.is_stuck() => Report::Stuck(format!("run {run} needs a person: {reason}")),
        // Reporting a failure halts the rollback, which could otherwise take every master out of
        // the load balancer.
        Phase::Ended(Outcome::Applied) if state.left_out => Report::Failed {
            reason: format!(
                "it has its old configuration again, but is still out of the balancer; put it \
                 back by hand, and see `quorate history {run}` there"
            ),
            touched: true,
        },
        Phase::Ended(Outcome::Applied) => Report::Changed,
        Phase::Ended(Outcome::Unchanged) => Report::Done,
        Phase::Ended(Outcome::Undone) => Report::Interrupted,
        Phase::Ended(Outcome::Cancelled) => Report::HeldBack(reason),
        Phase::Ended(Outcome::LockBusy) => Report::LockedOut(reason),
        Phase::Ended(Outcome::Superseded) => Report::Overtaken(reason),
        Phase::Ended(_) => Report::Failed { reason, touched: state.touched },
        Phase::At(_) | Phase::NeedsPerson => return None,
    })
}
