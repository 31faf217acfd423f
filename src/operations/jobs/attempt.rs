//! One attempt at a job, from its claim to its outcome. Whichever process holds the job's local
//! lock continues from the stage in the job state, so nothing is lost when a process exits.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout};

use super::file::Task;
use super::state::{Attempt, AttemptReport, FIRING_TIMEOUT, Stage, claim};
use super::store::JobStore;
use super::{Job, builtin, publish};
use crate::engine::command::clean_up;
use crate::host::command::Command;
use crate::journal::run::Run;
use crate::observe::master::Master;
use crate::operations::certificates;
use crate::protocol::job_record::{JobOutcome, JobResult};
use crate::protocol::run::event::{Cause, Direction, Event, Fault};
use crate::protocol::run::goal::{Goal, JobAction, Script};
use crate::protocol::run::state::{self, Phase};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Runs a job's disruptive part: either the agent, or an interactive command.
pub trait JobExecutor {
    /// Whether a run that is left open will be recovered without a person.
    const RECOVERS: bool;

    async fn run(&self, job: &Job, attempt: &Attempt, goal: Goal) -> Result<(), Fault>;

    /// Returns when the operator cancels the attempt before its work begins.
    async fn cancelled(&self) {
        std::future::pending().await
    }
}

struct AttemptRunner<'a> {
    master: &'a Master,
    job_store: &'a JobStore,
    job: &'a Job,
    attempt: Attempt,
    /// The attempt is from an earlier boot or is too old, so its work must not begin now: jobs do
    /// not run at start-up.
    stale: bool,
}

/// Runs the open attempt to its end. An error means that there is no outcome: the attempt lost its
/// claim, or is still open.
pub async fn run_to_end(
    master: &Master,
    job_store: &JobStore,
    executor: &impl JobExecutor,
) -> Result<JobOutcome, Fault> {
    let gone = || Fault::new(Cause::Error, "the job has no attempt in progress");
    let attempt = job_store.read()?.attempt.ok_or_else(gone)?;
    let command = Command::named(master.env, &attempt.id, "command", &job_store.directory);
    let stale = attempt.boot != master.env.processes.boot_id()
        || master.env.now().duration_since(attempt.started).unsigned_abs() > FIRING_TIMEOUT;
    let (report, max_failures) = match Job::parse(&attempt.job) {
        Ok(job) => (
            AttemptRunner { master, job_store, job: &job, attempt, stale }
                .run(executor, &command)
                .await?,
            job.max_failures,
        ),
        Err(error) => (AttemptReport::new(JobResult::Failed, error.to_string()), u32::MAX),
    };
    let node = &master.settings.node;
    let outcome = job_store
        .update(|job_state| job_state.finish(node, max_failures, report, master.env.now()))?;
    clean_up(&command).await;
    outcome.ok_or_else(gone)
}

/// The goal of the run for a job's disruptive part, if it has one.
pub fn goal(master: &Master, job: &Job, attempt: &str, firing: Option<Timestamp>) -> Option<Goal> {
    let script = |argv: &Vec<String>| script(master, job, firing, argv);
    let work = match &job.task {
        Task::Command { argv, disruptive: true, reboot, .. } => {
            JobAction::Command { script: script(argv), reboot: reboot.as_ref().map(script) }
        }
        Task::Certificates { days } => JobAction::Certificates { days: *days },
        Task::Defragment(threshold) => {
            JobAction::Defragment { compact: false, threshold: Some(*threshold) }
        }
        _ => return None,
    };
    Some(Goal::Job { name: job.name.clone(), attempt: attempt.into(), job_action: work })
}

fn script(master: &Master, job: &Job, firing: Option<Timestamp>, argv: &[String]) -> Script {
    let mut environment = job.parameters.clone();
    environment.insert("QUORATE_JOB".into(), job.name.clone());
    environment.insert("QUORATE_NODE".into(), master.settings.node.clone());
    let may_reboot = matches!(job.task, Task::Command { reboot: Some(_), .. });
    environment.insert("QUORATE_MAY_REBOOT".into(), may_reboot.to_string());
    environment.extend(firing.map(|firing| ("QUORATE_FIRING".into(), firing.to_string())));
    Script { argv: argv.into(), environment, timeout: job.timeout }
}

impl AttemptRunner<'_> {
    async fn run(
        &self,
        executor: &impl JobExecutor,
        command: &Command,
    ) -> Result<AttemptReport, Fault> {
        let Self { master, job, attempt, .. } = self;
        if attempt.stage == Stage::Claim
            && let Err(fault) = self.claim().await
        {
            self.job_store.update(|job_state| job_state.attempt = None)?;
            return Err(fault);
        }
        if attempt.stage != Stage::Work {
            let guard =
                Command::named(self.master.env, &attempt.id, "guard", &self.job_store.directory);
            let due = tokio::select! {
                biased;
                () = executor.cancelled() => Err(AttemptReport::new(JobResult::Skipped, "it was cancelled before its work began")),
                due = self.guard(&guard) => due,
            };
            if let Err(report) = due {
                clean_up(&guard).await;
                return Ok(report);
            }
            self.job_store.update(|job_state| {
                job_state.attempt.iter_mut().for_each(|open| open.stage = Stage::Work)
            })?;
        }
        if let Some(goal) = goal(master, job, &attempt.id, attempt.firing) {
            return self.run_disruptive(executor, goal).await;
        }
        let done = match &job.task {
            Task::Command { argv, .. } => {
                let script = script(master, job, attempt.firing, argv);
                let started = if self.stale { Ok(()) } else { script.start(command).await };
                let ended = async {
                    started?;
                    script.finish(command).await
                };
                ended.await.map(|()| {
                    AttemptReport::new(
                        JobResult::Succeeded,
                        format!("its output is in {}", command.output.display()),
                    )
                })
            }
            _ if self.stale => Ok(skipped_as_stale()),
            task => timeout(job.timeout, Box::pin(builtin::run(master, task)))
                .await
                .unwrap_or_else(|_| {
                    Err(format!(
                        "it did not end within {}",
                        humantime::format_duration(job.timeout)
                    ))
                }),
        };
        Ok(done.unwrap_or_else(|reason| AttemptReport::new(JobResult::Failed, reason)))
    }

    async fn claim(&self) -> Result<(), Fault> {
        let Self { master, job_store, job, attempt, .. } = self;
        let claim_timeout = if attempt.firing.is_some() { FIRING_TIMEOUT } else { Duration::ZERO };
        if self.stale {
            return Err(Fault::new(Cause::LockBusy, "it is too late to start this firing"));
        }
        let began = Instant::now();
        loop {
            let claimed = publish::publish_and_update(
                master,
                job_store,
                None,
                |job_state, shared, cluster_state| {
                    let (node, schedule) = (&master.settings.node, job_state.schedule(job));
                    claim(
                        (job, schedule.as_ref()),
                        node,
                        attempt,
                        shared,
                        |node| cluster_state.has_agent(node),
                        self.master.env.now(),
                    )
                },
            );
            match claimed.await {
                Ok((shared, Ok(()))) => {
                    return Ok(job_store.update(|job_state| job_state.claimed(&shared))?);
                }
                Ok((_, Err(reason))) => return Err(Fault::new(Cause::LockBusy, reason)),
                Err(fault) if began.elapsed() >= claim_timeout => return Err(fault),
                Err(_) => sleep(POLL_INTERVAL).await,
            }
        }
    }

    /// Checks whether the job is due. `Err` is the report of an attempt that ends without any work.
    async fn guard(&self, command: &Command) -> Result<(), AttemptReport> {
        let Self { master, job, attempt, .. } = self;
        match &job.task {
            _ if self.stale => Err(skipped_as_stale()),
            Task::Command { guard: Some(argv), .. } => {
                match script(master, job, attempt.firing, argv).ask(command).await {
                    Ok(true) => Ok(()),
                    Ok(false) => Err(AttemptReport::new(
                        JobResult::NotDue,
                        "the guard says that there is nothing to do",
                    )),
                    Err(reason) => {
                        Err(AttemptReport::new(JobResult::Failed, format!("the guard: {reason}")))
                    }
                }
            }
            Task::Certificates { days } => builtin::certificates_due(master, *days).await.map(drop),
            Task::Defragment(threshold) => {
                builtin::defragmentation_due(master, *threshold, job.options().allow_outage)
                    .await
                    .map(drop)
            }
            _ => Ok(()),
        }
    }

    async fn run_disruptive<E: JobExecutor>(
        &self,
        executor: &E,
        goal: Goal,
    ) -> Result<AttemptReport, Fault> {
        let store = &self.master.store;
        let is_ours = |run: &Run| matches!(&run.start.goal, Goal::Job { attempt, .. } if *attempt == self.attempt.id);
        let own_run = || store.newest(is_ours);
        // The attempt must end even if its journal is damaged, or the job would never run again.
        if let Some(run) = store.damaged()?.iter().find(|run| run.goal() == Some(&goal)) {
            return Ok(AttemptReport::new(JobResult::Failed, run.to_string()));
        }
        let mut refusal = None;
        if own_run()?.is_none() && !self.stale {
            refusal = executor.run(self.job, &self.attempt, goal).await.err();
        }
        loop {
            let stamp = store.fingerprint();
            // A cancelled run is followed by another wait, and the error from that wait is the more
            // useful one to report.
            let was_cancelled = |run: &Run| {
                refusal.is_some() && run.state.phase == Phase::Ended(state::Outcome::Cancelled)
            };
            let Some(run) = own_run()?.filter(|run| !was_cancelled(run)) else {
                return Ok(refusal.map_or_else(skipped_as_stale, |fault| report_of_fault(&fault)));
            };
            if let Some(mut report) = report_of_run(&run) {
                if let (Task::Certificates { days }, JobResult::Succeeded) =
                    (&self.job.task, report.result)
                    && let Err(reason) =
                        certificates::require_all_renewed(self.master, &run, *days).await
                {
                    report = AttemptReport::new(JobResult::Failed, reason);
                }
                return Ok(AttemptReport { run: Some(run.start.run), ..report });
            } else if !E::RECOVERS {
                let open = format!("run {} has not ended; see `quorate status`", run.start.run);
                return Err(refusal.unwrap_or(Fault::new(Cause::LockBusy, open)));
            }
            while store.fingerprint() == stamp {
                sleep(POLL_INTERVAL).await;
            }
        }
    }
}

fn skipped_as_stale() -> AttemptReport {
    AttemptReport::new(JobResult::Skipped, "it was interrupted, and is left for the next firing")
}

fn interrupted() -> AttemptReport {
    AttemptReport::new(JobResult::Failed, "it was interrupted, and is not run a second time")
}

fn report_of_fault(fault: &Fault) -> AttemptReport {
    let result = match fault.cause {
        Cause::NothingToDo => JobResult::NotDue,
        Cause::LockBusy | Cause::Cancelled => JobResult::Skipped,
        _ => JobResult::Failed,
    };
    AttemptReport::new(result, &fault.message)
}

/// The members, if the run has defragmented all that were due.
fn defragmented(run: &Run) -> Option<String> {
    let members = run.records.iter().filter_map(|record| match &record.event {
        Event::Defragmented { member, .. } => Some(member),
        _ => None,
    });
    Some(crate::list(members))
        .filter(|it| !it.is_empty() && run.state.direction == Direction::Forward)
}

/// `None` while the run goes on.
fn report_of_run(run: &Run) -> Option<AttemptReport> {
    let state = &run.state;
    Some(match (state.phase, &state.fault) {
        _ if state.is_stuck() => {
            AttemptReport::new(JobResult::Failed, format!("run {} needs a person", run.start.run))
        }
        (Phase::Ended(_), None) if let Some(members) = defragmented(run) => {
            AttemptReport::new(JobResult::Succeeded, format!("defragmented {members}"))
        }
        (Phase::Ended(state::Outcome::Applied), _) => AttemptReport::new(
            JobResult::Succeeded,
            if state.rebooted {
                "the master has rebooted, and all that worked before works"
            } else {
                "all that worked before on the master works"
            },
        ),
        (Phase::Ended(_), Some(fault)) if state.touched => {
            AttemptReport::new(JobResult::Failed, &fault.message)
        }
        (Phase::Ended(_), Some(fault)) => report_of_fault(fault),
        (Phase::Ended(_), None) if state.touched => interrupted(),
        (Phase::Ended(_), None) => skipped_as_stale(),
        _ => return None,
    })
}
