//! A request to begin or resume a run, executed by the command itself or by the agent.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch::Receiver;
use tokio::time::Instant;

use crate::engine::driver::{Steps, drive};
use crate::engine::progress_log::{ProgressLog, Reporter};
use crate::engine::steps::Executor;
use crate::engine::{recovery, verify_list};
use crate::journal::etcd::recovery::Recovery;
use crate::journal::reserve;
use crate::journal::run::Run;
use crate::journal::store::LocalLock;
use crate::observe::master::Master;
use crate::protocol::run::event::{
    Cause, Direction, Event, Fault, Observed, OutcomeResult, RolloutPosition, RunOptions, Step,
};
use crate::protocol::run::goal::Goal;
use crate::protocol::run::state::{Outcome, Phase};
use crate::{cause, host};

#[derive(Debug, Serialize, Deserialize)]
pub struct ExecutionRequest {
    pub task: Task,
    pub user: String,
    pub lock_wait: Duration,
    pub outcomes: OutcomeWait,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Task {
    /// `stuck` is the open run that the new one was planned to take over.
    Begin {
        goal: Box<Goal>,

        options: RunOptions,
        stuck: Option<String>,
        part: Option<RolloutPosition>,
    },
    Resume {
        run: String,
        direction: Direction,
        allow_outage: bool,
    },
}

/// Whether the last master to take a change waits for its `verify` list.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum OutcomeWait {
    Skip,
    Await { limit: Option<Duration> },
}

/// The result of a request. The details are in the run's journal.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ExecutionResult {
    pub run: String,
    /// The other masters that still lack the change, if that is known.
    pub masters_without_change: Option<Vec<String>>,
}

/// Why a request ended without a result.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum RunError {
    /// The master was not touched, or its run had already ended.
    Other(Fault),
    /// The journal could not be written in the middle of a run.
    JournalUnwritable(String),
}

impl From<host::Error> for RunError {
    fn from(error: host::Error) -> Self {
        Self::Other(error.into())
    }
}

impl RunError {
    pub fn message(&self) -> &str {
        let (Self::Other(Fault { message, .. }) | Self::JournalUnwritable(message)) = self;
        message
    }
}

pub async fn await_local_lock(
    master: &Master,
    limit: Duration,
    reporter: &dyn Reporter,
    cancelled: &Receiver<bool>,
) -> Result<LocalLock, Fault> {
    let (began, mut told) = (Instant::now(), false);
    loop {
        if let Some(local_lock) = master.try_local_lock()? {
            return Ok(local_lock);
        }
        let busy = format!("another quorate command is at work on {}", master.settings.node);
        if began.elapsed() >= limit || *cancelled.borrow() {
            return Err(Fault::new(Cause::LockBusy, format!("{busy}; see `quorate status`")));
        }
        if !told && began.elapsed() > Duration::from_millis(500) {
            reporter.note(&format!("waiting: {busy}"));
            told = true;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

impl ExecutionRequest {
    /// A request that does not wait for outcomes.
    pub fn new(task: Task, user: &str, lock_wait: Duration) -> Self {
        Self { task, user: user.into(), lock_wait, outcomes: OutcomeWait::Skip }
    }

    /// Every run begins or resumes here. If `admit` fails once the run has the lock, the run is
    /// cancelled with the master untouched.
    pub async fn execute(
        self,
        admit: impl AsyncFn() -> Result<(), String>,
        master: &Master,
        local_lock: LocalLock,
        reporter: &dyn Reporter,
        cancelled: Receiver<bool>,
    ) -> Result<ExecutionResult, RunError> {
        let mut run = self.task.open(master, &self.user)?;
        let log = ProgressLog::new(reporter);
        let operation = super::for_goal(&run.start.goal);
        let executor =
            Executor::new(master, &log, &*operation, &run, self.lock_wait, cancelled.clone());
        let mut admitted = StepsWithAdmission { steps: executor, admit };
        let (driven, executor) = (drive(&mut run, &mut admitted, &log).await, admitted.steps);
        match driven {
            Ok(()) => {}
            Err(error) if run.state.touched => {
                return Err(RunError::JournalUnwritable(cause::chain(&error)));
            }
            Err(error) => return Err(error.into()),
        }
        recovery::clean_up_journals(master, &local_lock).await;
        // An outcome may be a day away, and the next run need not wait for it.
        drop(local_lock);
        if let OutcomeWait::Await { limit } = self.outcomes
            && run.start.rollout_position.is_none()
            && run.state.phase == Phase::Ended(Outcome::Applied)
            && executor.lacking.as_ref().map_or(!run.state.unlocked, Vec::is_empty)
        {
            check_outcomes(master, &run, &log, limit, cancelled).await.map_err(|error| {
let (id, cause) = (&run.start.run, cause::chain(&error));
RunError::Other(Fault::new(Cause::Error, format!("run {id} applied the change, but its outcomes could not be recorded: {cause}")))
})?;
        }
        Ok(ExecutionResult { run: run.start.run, masters_without_change: executor.lacking })
    }
}

struct StepsWithAdmission<S, F> {
    steps: S,
    admit: F,
}

impl<S: Steps, F: AsyncFn() -> Result<(), String>> Steps for StepsWithAdmission<S, F> {
    fn label(&self, step: Step, run: &Run) -> Option<String> {
        self.steps.label(step, run)
    }

    /// Calls `admit` after the wait for the lock, which may take hours, and again before the first
    /// step that touches the master, since checks, image pulls and a snapshot take minutes more.
    async fn perform(&mut self, step: Step, run: &mut Run) -> Result<(), Fault> {
        if matches!(step, Step::Check | Step::StopAgents) && !run.state.touched {
            (self.admit)().await.map_err(|reason| Fault::new(Cause::Cancelled, reason))?;
        }
        self.steps.perform(step, run).await
    }
}

impl Task {
    /// A run that does not take over another run, and is not part of a rollout.
    pub fn begin(goal: Goal, options: RunOptions) -> Self {
        Self::Begin { goal: goal.into(), options, stuck: None, part: None }
    }

    /// Rechecks the open run: the local lock may have been released since the task was chosen.
    fn open(self, master: &Master, user: &str) -> Result<Run, RunError> {
        if let Some(recovery) = Recovery::unfinished(master.env.fs, &master.settings.state_dir) {
            return Err(RunError::Other(Fault::refusal(recovery.to_string())));
        }
        let open = master.store.open_run()?;
        let id = open.as_ref().map(|run| run.start.run.clone());
        match (self, open) {
            (Self::Begin { goal, mut options, stuck, part }, open) if stuck == id => {
                options.add_accepted_guards(&goal);
                let node = &master.settings.node;
                let begun = master.store.begin(node, user, *goal, options, open.as_ref(), part);
                begun.map_err(|error| RunError::Other(reserve::refuse_if_disk_full(error)))
            }
            (Self::Resume { run, direction, allow_outage }, Some(mut open))
                if run == open.start.run =>
            {
                let (boot, user) = (master.env.processes.boot_id(), user.into());
                open.record(Event::Resumed { direction, boot, user, allow_outage })?;
                // Refill the reserved disk space if possible. A full disk must not block recovery.
                let _ = open.reserve(master.profile());
                Ok(open)
            }
            _ => Err(RunError::Other(Fault::refusal(
                "another run began or ended on this master meanwhile; see `quorate status`",
            ))),
        }
    }
}

async fn check_outcomes(
    master: &Master,
    run: &Run,
    log: &ProgressLog<'_>,
    limit: Option<Duration>,
    mut cancelled: Receiver<bool>,
) -> Result<(), host::Error> {
    let mut findings = Vec::new();
    for outcome in run.start.goal.outcomes() {
        let title = verify_list::title(outcome);
        log.begin(&run.start.run, "outcome", Some(format!("see that {title}")));
        // An earlier stage may have written the file.
        let is_file = matches!(outcome, crate::change::Outcome::FileAppears(_));
        let since = if is_file { run.start.at } else { run.state.written_at };
        let wait = verify_list::await_outcome(master, log, outcome, since, limit);
        let finding = tokio::select! {
            biased;
            finding = wait => finding,
            Ok(_) = cancelled.wait_for(|cancelled| *cancelled) => {
                let detail = "the wait was interrupted".into();
                OutcomeResult { outcome: title, result: Observed::NotSeen, detail }
            }
        };
        log.end((finding.result == Observed::NotSeen).then_some(&finding.detail));
        findings.push(finding);
    }
    if findings.is_empty() {
        return Ok(());
    }
    // Another command may have added to the journal meanwhile.
    master.store.run(&run.start.run)?.record(Event::Outcomes { outcomes: findings })
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::adapters::ENV;
    use crate::change::tests::recipe;
    use crate::engine::progress_log::Silent;
    use crate::journal::store::RunStore;

    /// Stopping the agents is the first step that touches a master.
    struct Host<'a>(&'a Cell<Option<Step>>);

    impl Steps for Host<'_> {
        fn label(&self, _: Step, _: &Run) -> Option<String> {
            None
        }

        async fn perform(&mut self, step: Step, run: &mut Run) -> Result<(), Fault> {
            self.0.set(Some(step));
            if step == Step::StopAgents {
                run.record(Event::Agents { units: Vec::new() })?;
            }
            Ok(())
        }
    }

    async fn with_a_freeze_during(step: Step) -> (Phase, bool) {
        let (folder, reached) = (tempfile::tempdir().unwrap(), Cell::new(None));
        let goal = Goal::Apply(recipe("cronjob-controller-v2").into());
        let store = RunStore::new(ENV, folder.path().into());
        let mut run = store.begin("m1", "root", goal, RunOptions::default(), None, None).unwrap();
        let admit =
            async || if reached.get() >= Some(step) { Err("frozen".into()) } else { Ok(()) };
        let mut steps = StepsWithAdmission { steps: Host(&reached), admit };
        drive(&mut run, &mut steps, &ProgressLog::new(&Silent)).await.unwrap();
        assert_eq!(reached.get(), Some(Step::Release));
        (run.state.phase, run.state.touched)
    }

    #[tokio::test]
    async fn a_freeze_cancels_a_run_only_before_it_has_touched_the_master() {
        for step in [Step::Lock, Step::BackUp] {
            assert_eq!(with_a_freeze_during(step).await, (Phase::Ended(Outcome::Cancelled), false));
        }
        assert_eq!(
            with_a_freeze_during(Step::StopAgents).await,
            (Phase::Ended(Outcome::Applied), true)
        );
    }
}
