//! One attempt at a job, from its claim to its outcome. Whichever process holds the job's local
//! lock continues from the stage in the job state, so nothing is lost when a process exits.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout};

use super::file::Task;
use super::state::{Attempt, GRACE, Report, Stage, claim};
use super::store::JobStore;
use super::{Job, builtin, publish};
use crate::engine::command::forget;
use crate::host::command::Command;
use crate::journal::run::Run;
use crate::observe::master::Master;
use crate::operations::certificates;
use crate::protocol::job_record::{Ending, Outcome};
use crate::protocol::run::event::{Cause, Fault};
use crate::protocol::run::goal::{Goal, Script, Work};
use crate::protocol::run::state::{self, Phase};

const TICK: Duration = Duration::from_secs(1);

/// Runs a job's disruptive part: either the agent, or an interactive command.
pub trait JobExecutor {
    /// Whether a run that is left open will be recovered without a person.
    const RECOVERS: bool;

    async fn run(&self, job: &Job, attempt: &Attempt, goal: Goal) -> Result<(), Fault>;

    /// Returns when the operator cancels the attempt before its work begins.
    async fn called_off(&self) {
        std::future::pending().await
    }
}

struct Going<'a> {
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
pub async fn carry_on(
    master: &Master,
    job_store: &JobStore,
    executor: &impl JobExecutor,
) -> Result<Outcome, Fault> {
    let gone = || Fault::new(Cause::Error, "the job has no attempt in progress");
    let attempt = job_store.read()?.attempt.ok_or_else(gone)?;
    let command = Command::named(master.env, &attempt.id, "command", &job_store.directory);
    let stale = attempt.boot != master.env.processes.boot_id()
        || master.env.now().duration_since(attempt.started).unsigned_abs() > GRACE;
    let (report, max_failures) = match Job::parse(&attempt.job) {
        Ok(job) => (
            Going { master, job_store, job: &job, attempt, stale }.go(executor, &command).await?,
            job.max_failures,
        ),
        Err(error) => (Report::new(Ending::Failed, error.to_string()), u32::MAX),
    };
    let node = &master.settings.node;
    let outcome = job_store
        .update(|job_state| job_state.finish(node, max_failures, report, master.env.now()))?;
    forget(&command).await;
    outcome.ok_or_else(gone)
}

/// The goal of the run for a job's disruptive part, if it has one.
pub fn goal(master: &Master, job: &Job, attempt: &str, firing: Option<Timestamp>) -> Option<Goal> {
    let script = |argv: &Vec<String>| script(master, job, firing, argv);
    let work = match &job.task {
        Task::Command { argv, disruptive: true, reboot, .. } => {
            Work::Command { script: script(argv), reboot: reboot.as_ref().map(script) }
        }
        Task::Certificates { days } => Work::Certificates { days: *days },
        _ => return None,
    };
    Some(Goal::Job { name: job.name.clone(), attempt: attempt.into(), work })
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

impl Going<'_> {
    async fn go(&self, executor: &impl JobExecutor, command: &Command) -> Result<Report, Fault> {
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
                () = executor.called_off() => Err(Report::new(Ending::Skipped, "it was cancelled before its work began")),
                due = self.guard(&guard) => due,
            };
            if let Err(report) = due {
                forget(&guard).await;
                return Ok(report);
            }
            self.job_store.update(|job_state| {
                job_state.attempt.iter_mut().for_each(|open| open.stage = Stage::Work)
            })?;
        }
        if let Some(goal) = goal(master, job, &attempt.id, attempt.firing) {
            return self.disrupt(executor, goal).await;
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
                    Report::new(
                        Ending::Succeeded,
                        format!("its output is in {}", command.output.display()),
                    )
                })
            }
            _ if self.stale => Ok(too_late()),
            task => {
                timeout(job.timeout, builtin::perform(master, task)).await.unwrap_or_else(|_| {
                    Err(format!(
                        "it did not end within {}",
                        humantime::format_duration(job.timeout)
                    ))
                })
            }
        };
        Ok(done.unwrap_or_else(|reason| Report::new(Ending::Failed, reason)))
    }

    async fn claim(&self) -> Result<(), Fault> {
        let Self { master, job_store, job, attempt, .. } = self;
        let claim_timeout = if attempt.firing.is_some() { GRACE } else { Duration::ZERO };
        if self.stale {
            return Err(Fault::new(Cause::LockBusy, "it is too late to start this firing"));
        }
        let began = Instant::now();
        loop {
            let claimed =
                publish::amend(master, job_store, None, |job_state, shared, cluster_state| {
                    let (node, schedule) = (&master.settings.node, job_state.schedule(job));
                    claim(
                        (job, schedule.as_ref()),
                        node,
                        attempt,
                        shared,
                        |node| cluster_state.has_agent(node),
                        self.master.env.now(),
                    )
                });
            match claimed.await {
                Ok((shared, Ok(()))) => {
                    return Ok(job_store.update(|job_state| job_state.claimed(&shared))?);
                }
                Ok((_, Err(reason))) => return Err(Fault::new(Cause::LockBusy, reason)),
                Err(fault) if began.elapsed() >= claim_timeout => return Err(fault),
                Err(_) => sleep(TICK).await,
            }
        }
    }

    /// Checks whether the job is due. `Err` is the report of an attempt that ends without any work.
    async fn guard(&self, command: &Command) -> Result<(), Report> {
        let Self { master, job, attempt, .. } = self;
        match &job.task {
            _ if self.stale => Err(too_late()),
            Task::Command { guard: Some(argv), .. } => {
                match script(master, job, attempt.firing, argv).ask(command).await {
                    Ok(true) => Ok(()),
                    Ok(false) => Err(Report::new(
                        Ending::NotDue,
                        "the guard says that there is nothing to do",
                    )),
                    Err(reason) => Err(Report::new(Ending::Failed, format!("the guard: {reason}"))),
                }
            }
            Task::Certificates { days } => builtin::certificates_due(master, *days).await.map(drop),
            _ => Ok(()),
        }
    }

    async fn disrupt<E: JobExecutor>(&self, executor: &E, goal: Goal) -> Result<Report, Fault> {
        let store = &self.master.store;
        let is_ours = |run: &Run| matches!(&run.start.goal, Goal::Job { attempt, .. } if *attempt == self.attempt.id);
        let own_run = || store.newest(is_ours);
        // The attempt must end even if its journal is damaged, or the job would never run again.
        if let Some(run) = store.damaged()?.iter().find(|run| run.goal() == Some(&goal)) {
            return Ok(Report::new(Ending::Failed, run.to_string()));
        }
        let mut refusal = None;
        if own_run()?.is_none() && !self.stale {
            refusal = executor.run(self.job, &self.attempt, goal).await.err();
        }
        loop {
            let stamp = store.stamp();
            // A cancelled run is followed by another wait, and the error from that wait is the more
            // useful one to report.
            let was_cancelled = |run: &Run| {
                refusal.is_some() && run.state.phase == Phase::Ended(state::Outcome::Cancelled)
            };
            let Some(run) = own_run()?.filter(|run| !was_cancelled(run)) else {
                return Ok(refusal.map_or_else(too_late, |fault| of_fault(&fault)));
            };
            if let Some(mut report) = of_run(&run) {
                if let (Task::Certificates { days }, Ending::Succeeded) =
                    (&self.job.task, report.result)
                    && let Err(reason) =
                        certificates::require_all_renewed(self.master, &run, *days).await
                {
                    report = Report::new(Ending::Failed, reason);
                }
                return Ok(Report { run: Some(run.start.run), ..report });
            } else if !E::RECOVERS {
                let open = format!("run {} has not ended; see `quorate status`", run.start.run);
                return Err(refusal.unwrap_or(Fault::new(Cause::LockBusy, open)));
            }
            while store.stamp() == stamp {
                sleep(TICK).await;
            }
        }
    }
}

fn too_late() -> Report {
    Report::new(Ending::Skipped, "it was interrupted, and is left for the next firing")
}

fn interrupted() -> Report {
    Report::new(Ending::Failed, "it was interrupted, and is not run a second time")
}

fn of_fault(fault: &Fault) -> Report {
    let result = match fault.cause {
        Cause::Moot => Ending::NotDue,
        Cause::LockBusy | Cause::Cancelled => Ending::Skipped,
        _ => Ending::Failed,
    };
    Report::new(result, &fault.message)
}

/// `None` while the run goes on.
fn of_run(run: &Run) -> Option<Report> {
    let state = &run.state;
    Some(match (state.phase, &state.fault) {
        _ if state.is_stuck() => {
            Report::new(Ending::Failed, format!("run {} needs a person", run.start.run))
        }
        (Phase::Ended(state::Outcome::Applied), _) => Report::new(
            Ending::Succeeded,
            if state.rebooted {
                "the master has rebooted, and is healthy"
            } else {
                "the master is healthy"
            },
        ),
        (Phase::Ended(_), Some(fault)) if state.touched => {
            Report::new(Ending::Failed, &fault.message)
        }
        (Phase::Ended(_), Some(fault)) => of_fault(fault),
        (Phase::Ended(_), None) if state.touched => interrupted(),
        (Phase::Ended(_), None) => too_late(),
        _ => return None,
    })
}
