//! Runs started from the command line: one at a time, after confirmation, with progress shown.
//! The agent executes them if it is running; otherwise this process does.

use std::time::Duration;

use super::args::SessionArgs;
use super::failure::Failure;
use super::operator::Operator;
use super::output::{Exit, Report};
use super::progress::Progress;
use super::run_result;
use crate::agent::client::{Client, FollowResult};
use crate::journal::run::Run;
use crate::journal::store::LocalLock;
use crate::observe::master::Master;
use crate::operations::request::{self, ExecutionRequest, ExecutionResult, OutcomeWait, Task};
use crate::protocol::run::event::Direction;

pub struct CliSession<'a> {
    master: &'a Master,
    pub operator: Operator,
    lock_wait: Duration,
    progress: Progress,
}

impl<'a> CliSession<'a> {
    pub fn new(
        master: &'a Master,
        &SessionArgs { yes, lock_wait }: &SessionArgs,
    ) -> Result<Self, Failure> {
        Ok(Self {
            master,
            operator: Operator::new(master.env, yes)?,
            lock_wait,
            progress: Progress::new(master.env),
        })
    }

    pub async fn await_local_lock(&self) -> Result<LocalLock, Failure> {
        Ok(request::await_local_lock(
            self.master,
            self.lock_wait,
            &self.progress,
            &self.operator.cancelled,
        )
        .await?)
    }

    pub async fn confirm_resume(
        &self,
        run: &Run,
        direction: Direction,
        allow_outage: bool,
    ) -> Result<Task, Failure> {
        self.master.env.terminal.tell(&format!(
            "run {} ({}): {}\n",
            run.start.run,
            run.start.goal.title(),
            run_result::outcome_with_step(run, false)
        ));
        self.operator.confirm(direction.pick("Undo it?", "Finish it?")).await?;
        Ok(Task::Resume { run: run.start.run.clone(), direction, allow_outage })
    }

    pub async fn submit(
        &self,
        task: Task,
        local_lock: LocalLock,
        outcomes: OutcomeWait,
    ) -> Result<ExecutionResult, Failure> {
        let execution = ExecutionRequest {
            task,
            user: self.master.env.terminal.user(),
            lock_wait: self.lock_wait,
            outcomes,
        };
        let cancelled = self.operator.cancelled.clone();
        let Some(agent) = Client::connect(self.master.env.net).await else {
            return Ok(execution
                .execute(async || Ok(()), self.master, local_lock, &self.progress, cancelled)
                .await?);
        };
        drop(local_lock);
        self.operator.mark_delegated_to_agent();
        match agent
            .execute(&self.master.settings.config_dir, execution, &self.progress, cancelled)
            .await
        {
            FollowResult::Finished(result) => Ok(result?),
            FollowResult::NoRun | FollowResult::Disconnected => Err(agent_disconnected()),
        }
    }

    pub async fn submit_and_report(
        &self,
        task: Task,
        local_lock: LocalLock,
        aim: Direction,
        limit: Option<Duration>,
    ) -> Result<Report, Failure> {
        let ending = self.submit(task, local_lock, OutcomeWait::Await { limit }).await?;
        run_result::report_ended(self.master, ending, aim).await
    }
}

pub fn agent_disconnected() -> Failure {
    let advice = "It recovers the run when it starts again; see `quorate status \
        --follow`. If the agent stays down, run `quorate recover`.";
    Failure::new(Exit::Error, format!("the agent ended before the run did\n{advice}"))
}
