//! Runs the disruptive part of a scheduled job, once no suspension, rollout, window or other run
//! prevents it.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::{Agent, start_conditions};
use crate::journal::store::LocalLock;
use crate::observe::master::Master;
use crate::operations::jobs::Job;
use crate::operations::jobs::attempt::JobExecutor;
use crate::operations::jobs::state::Attempt;
use crate::operations::jobs::store::JobStore;
use crate::operations::request::{ExecutionRequest, Task};
use crate::protocol::rollout::State;
use crate::protocol::run::event::{Cause, Fault};
use crate::protocol::run::goal::Goal;
use crate::protocol::run::state::{Outcome, Phase};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct ScheduledExecutor<'a> {
    pub agent: &'a Agent,
    pub master: &'a Master,
}

impl ScheduledExecutor<'_> {
    /// The inner error delays the job, and the outer error cancels this firing.
    async fn check_admission(&self, job: &Job) -> Result<Result<(), String>, Fault> {
        if let Some(user) = JobStore::new(self.master, &job.name).read()?.switch.suspended_by {
            return Err(Fault::new(Cause::Cancelled, format!("{user} has suspended it")));
        }
        let cluster_state = self.agent.status.borrow().cluster_state.clone().unwrap_or_default();
        let rollouts = match cluster_state.readable_rollouts() {
            Ok(rollouts) => rollouts,
            Err(error) => return Ok(Err(error.to_string())),
        };
        if rollouts.active().is_some_and(|rollout| rollout.state() != State::Paused) {
            return Ok(Err("a rollout is under way".into()));
        }
        Ok(start_conditions::check(self.agent, &[], &job.name).await)
    }

    async fn try_admit_and_lock(&self, job: &Job) -> Result<Result<LocalLock, String>, Fault> {
        if let Err(reason) = self.check_admission(job).await? {
            return Ok(Err(reason));
        }
        let local_lock = self.master.try_local_lock()?;
        Ok(match self.master.store.open_run()? {
            Some(run) if run.state.is_stuck() => {
                return Err(Fault::refusal(format!("run {} needs a person", run.start.run)));
            }
            Some(run) => Err(format!("run {} has not ended", run.start.run)),
            None => local_lock.ok_or("another quorate command is running".into()),
        })
    }

    /// Cancels the run if it loses admission before it touches the master. The wait for the lock
    /// may take hours, during which a window can close.
    async fn cancel_if_blocked(&self, job: &Job, cancel: watch::Sender<bool>) -> ! {
        while !self
            .master
            .store
            .open_run()
            .is_ok_and(|run| run.is_some_and(|run| run.state.touched))
        {
            sleep(POLL_INTERVAL).await;
            if !matches!(self.check_admission(job).await, Ok(Ok(()))) {
                cancel.send_replace(true);
            }
        }
        loop {
            std::future::pending::<()>().await;
        }
    }
}

impl JobExecutor for ScheduledExecutor<'_> {
    const RECOVERS: bool = true;

    async fn run(&self, job: &Job, attempt: &Attempt, goal: Goal) -> Result<(), Fault> {
        let began = Instant::now();
        loop {
            let lock_wait = job.lock_wait.saturating_sub(began.elapsed());
            let local_lock = match self.try_admit_and_lock(job).await? {
                Ok(local_lock) => local_lock,
                Err(reason) if lock_wait.is_zero() => {
                    return Err(Fault::new(Cause::LockBusy, reason));
                }
                Err(_) => {
                    sleep(POLL_INTERVAL).await;
                    continue;
                }
            };
            let task = Task::begin(goal.clone(), job.options());
            let request = ExecutionRequest::new(task, &attempt.user, lock_wait);
            let (cancel, cancelled) = watch::channel(false);
            let admit = async || self.check_admission(job).await.map_err(|fault| fault.message)?;
            let work = self.agent.execute_if_admitted(
                admit,
                self.master,
                request,
                local_lock,
                Rc::default(),
                cancelled,
            );
            let ended = tokio::select! {
                biased;
                ended = work => ended,
                never = self.cancel_if_blocked(job, cancel) => never,
            };
            let run = ended.map_err(|run_error| Fault::new(Cause::Error, run_error.message()))?.run;
            if self.master.store.run(&run)?.state.phase != Phase::Ended(Outcome::Cancelled) {
                return Ok(());
            }
        }
    }
}
