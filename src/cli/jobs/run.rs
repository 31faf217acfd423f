//! `jobs run`: runs a job from the command line. If the command dies, the agent resumes the job.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use super::list::result_word;
use crate::cli::args::SessionArgs;
use crate::cli::failure::Failure;
use crate::cli::output::{Exit, Report, check_lines};
use crate::cli::session::CliSession;
use crate::journal::id::new_id;
use crate::observe::master::Master;
use crate::operations::jobs::attempt::{self, JobExecutor};
use crate::operations::jobs::file::Task as JobTask;
use crate::operations::jobs::publish::publish;
use crate::operations::jobs::state::Attempt;
use crate::operations::jobs::status::LastAttempt;
use crate::operations::jobs::store::JobStore;
use crate::operations::jobs::{Job, builtin};
use crate::operations::request::{OutcomeWait, Task};
use crate::operations::review::Review;
use crate::protocol::job_record::{JobOutcome, JobResult};
use crate::protocol::run::event::{Cause, Fault};
use crate::protocol::run::goal::Goal;
use crate::protocol::run::state::{self, Phase};

pub async fn preview(master: &Master, job: &Job) -> Result<Report, Failure> {
    let steps = builtin::preview(master, &job.task)
        .await
        .map_err(|reason| Failure::new(Exit::Error, reason))?;
    let mut text = format!("the job {} on {}\n", job.name, master.settings.node);
    text.extend(steps.iter().flat_map(|step| step.lines()).map(|line| format!("  {line}\n")));
    if steps.is_empty() {
        text += "  nothing to do\n";
    }
    let reports_only = matches!(job.task, JobTask::Certificates { .. })
        && master.profile().renew_command.is_none();
    let (mut checks, mut refusal) = (Vec::new(), None);
    if let Some(goal) = attempt::goal(master, job, "", None).filter(|_| !reports_only) {
        let review =
            Review::new(master, goal, job.options(), false, master.store.open_run()?.as_ref())
                .await?;
        (refusal, checks) = (review.refusal(), review.checks);
    }
    if !checks.is_empty() {
        text += &format!(
            "It takes the lock, and must pass these checks:\n{}",
            checks.iter().map(check_lines).collect::<String>()
        );
    }
    let report = Report::new(
        "JobPlan",
        json!({"name": job.name, "node": master.settings.node, "steps": steps, "checks": checks}),
        text,
    );
    Ok(match refusal {
        Some(fault) => report.with_error(Exit::Refused, fault.message),
        None => report,
    })
}

pub async fn run(master: &Master, job: &Job, yes: bool) -> Result<Report, Failure> {
    let (job_store, node) = (JobStore::new(master, &job.name), &master.settings.node);
    let session = CliSession::new(master, &SessionArgs { yes, lock_wait: job.lock_wait })?;
    let reboots = matches!(job.task, JobTask::Command { reboot: Some(_), .. });
    session
        .operator
        .confirm(&format!(
            "Run {} on {node}{}?",
            job.name,
            if reboots { ", and reboot if the job requires it" } else { "" }
        ))
        .await?;

    // Retry, because the agent briefly holds the job's local lock each time it checks the job.
    let mut local_lock = None;
    for _ in 0..10 {
        local_lock = job_store.try_local_lock()?;
        if local_lock.is_some() {
            break;
        }
        sleep(Duration::from_millis(100)).await;
    }
    let _local_lock = local_lock.ok_or_else(|| {
        Failure::new(
            Exit::LockBusy,
            format!("{} is running on {node}; see `quorate jobs list`", job.name),
        )
    })?;
    let now = master.env.now();
    let id = new_id(master.env.clock, now);
    job_store.update(|job_state| {
        job_state.update_from(job, None, now);
        match &job_state.attempt {
            Some(open) => master
                .env
                .terminal
                .tell(&format!("resuming the attempt that began at {:.0}\n", open.started)),
            None => job_state.begin(
                job,
                id,
                &master.env.terminal.user(),
                None,
                master.env.processes.boot_id(),
                now,
            ),
        }
    })?;
    let outcome =
        attempt::run_to_end(master, &job_store, &CliJobExecutor { master, session: &session })
            .await?;
    tracing::info!(
        job = job.name,
        "the job {}: {}: {}",
        job.name,
        crate::word(outcome.result),
        outcome.detail
    );
    if publish(master, &job_store, Some(job)).await.is_err() {
        master
            .env
            .terminal
            .tell("note: the result is not recorded in etcd yet; the agent will record it\n");
    }
    let mut json = json!(LastAttempt::from(&outcome));
    json["name"] = job.name.clone().into();
    Ok(match exit_code(master, &outcome) {
        Exit::Done => Report::new(
            "JobRun",
            json,
            format!("{}: {}: {}\n", job.name, result_word(outcome.result), outcome.detail),
        ),
        exit => {
            let report =
                Report::new("JobRun", json, String::new()).with_error(exit, outcome.detail);
            if outcome.result == JobResult::Attention {
                report.with_error_prefix("attention")
            } else {
                report
            }
        }
    })
}

fn exit_code(master: &Master, outcome: &JobOutcome) -> Exit {
    let state = outcome.run.as_ref().and_then(|id| master.store.run(id).ok()).map(|run| run.state);
    match (outcome.result, state.map(|state| state.phase)) {
        (JobResult::Succeeded | JobResult::NotDue, _) => Exit::Done,
        (JobResult::Attention, _)
        | (_, Some(Phase::Ended(state::Outcome::Refused | state::Outcome::Cancelled))) => {
            Exit::Refused
        }
        (JobResult::Skipped, _) => Exit::LockBusy,
        (_, Some(Phase::Ended(state::Outcome::RolledBack))) => Exit::RolledBack,
        (_, None | Some(Phase::Ended(_))) => Exit::Error,
        (_, Some(_)) => Exit::NeedsPerson,
    }
}

struct CliJobExecutor<'a> {
    master: &'a Master,
    session: &'a CliSession<'a>,
}

impl JobExecutor for CliJobExecutor<'_> {
    const RECOVERS: bool = false;

    async fn cancelled(&self) {
        let _ = self.session.operator.cancelled.clone().wait_for(|cancelled| *cancelled).await;
    }

    async fn run(&self, job: &Job, _: &Attempt, goal: Goal) -> Result<(), Fault> {
        let busy = |message| Fault::new(Cause::LockBusy, message);
        let local_lock =
            self.session.await_local_lock().await.map_err(|failure| busy(failure.message))?;
        if let Some(run) = self.master.store.open_run()? {
            return Err(busy(format!("run {} has not ended; see `quorate status`", run.start.run)));
        }
        let task = Task::begin(goal, job.options());
        let ended = self.session.submit(task, local_lock, OutcomeWait::Skip).await;
        ended.map(drop).map_err(|failure| Fault::new(Cause::Error, failure.message))
    }
}
