//! Starts jobs on schedule. It decides from each job's local state and the last known cluster
//! state, and never waits for etcd.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use super::notifications::Notification;
use super::{Agent, scheduled_run};
use crate::cause;
use crate::host::{self, files};
use crate::journal::id::new_id;
use crate::journal::store::LocalLock;
use crate::operations::jobs::attempt::run_to_end;
use crate::operations::jobs::publish::{has_unpublished_state, publish};
use crate::operations::jobs::status::{JobStatus, JobView};
use crate::operations::jobs::store::JobStore;
use crate::operations::jobs::{self, Job};
use crate::protocol::job_record::{JobOutcome, JobResult};
use crate::protocol::records::PREFIX;
use crate::protocol::run::event::Cause;

/// How soon an edit of a job file, or a step of the clock, is noticed.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
const USER: &str = "agent:schedule";

#[derive(Default)]
struct Scheduler {
    /// When this process first saw each job.
    first_seen: BTreeMap<String, Timestamp>,
    publishers: BTreeMap<String, JoinHandle<()>>,
    /// No job has a file, an open attempt or anything to publish.
    idle: bool,
}

pub(super) async fn run_loop(agent: &Rc<Agent>) {
    let mut scheduler = Scheduler::default();
    loop {
        let none = files::list(agent.env.fs, &jobs::directory(&agent.config_dir))
            .is_ok_and(|files| files.is_empty());
        let next = if none && scheduler.idle { None } else { scheduler.tick(agent) };
        let until =
            next.map(|next| next.duration_since(agent.env.now()).try_into().unwrap_or_default());
        let _ =
            timeout(until.unwrap_or(POLL_INTERVAL).min(POLL_INTERVAL), await_etcd_reconnect(agent))
                .await;
    }
}

/// Returns when etcd becomes reachable again. An unpublished outcome blocks the job on every other
/// master, so a restarted agent publishes it at once.
async fn await_etcd_reconnect(agent: &Agent) {
    let answers = || agent.status.borrow().cluster_state.is_some();
    if answers() {
        return std::future::pending().await;
    }
    while !answers() {
        sleep(Duration::from_millis(100)).await;
    }
}

impl Scheduler {
    /// Returns the next firing of any job.
    fn tick(&mut self, agent: &Rc<Agent>) -> Option<Timestamp> {
        let (master, loaded) = (agent.master().ok()?, jobs::load(agent.env, &agent.config_dir));
        let (mut statuses, mut invalid) = (Vec::new(), loaded.invalid);
        self.first_seen.retain(|name, _| loaded.jobs.iter().any(|job| job.name == *name));
        self.idle = loaded.jobs.is_empty() && invalid.is_empty();
        let mut job_stores = JobStore::all(&master);
        job_stores.retain(|job_store| loaded.jobs.iter().all(|job| job.name != job_store.name));
        let current = loaded.jobs.iter().map(|job| (JobStore::new(&master, &job.name), Some(job)));
        for (job_store, job) in
            current.chain(job_stores.into_iter().map(|job_store| (job_store, None)))
        {
            match self.tick_job(agent, &master.settings.node, &job_store, job) {
                Ok(status) => statuses.extend(status),
                Err(error) => invalid.push((job_store.directory, cause::chain(&error))),
            }
        }
        let next = statuses.iter().filter_map(|status| status.next).min();
        let known = std::mem::replace(&mut agent.status.borrow_mut().invalid_jobs, invalid.clone());
        agent.status.borrow_mut().jobs = statuses;
        for (_, reason) in invalid.iter().filter(|new| !known.contains(new)) {
            Notification::warning("JobInvalid", "", reason).send(agent);
        }
        next
    }

    /// `job` is `None` if the job's file was removed. Then this only finishes an open attempt and
    /// publishes its outcome.
    fn tick_job(
        &mut self,
        agent: &Rc<Agent>,
        node: &str,
        job_store: &JobStore,
        job: Option<&Job>,
    ) -> Result<Option<JobStatus>, host::Error> {
        let (now, local_lock) = (agent.env.now(), job_store.try_local_lock()?);
        let shared = agent.status.borrow().cluster_state.as_ref().and_then(|cluster_state| {
            cluster_state.require_current(&format!("{PREFIX}job/{}", job_store.name)).ok()?;
            Some(cluster_state.jobs.get(&job_store.name).cloned())
        });
        let (has_cluster_state, shared) = (shared.is_some(), shared.flatten());
        let id = new_id(agent.env.clock, now);
        let job_state = job_store.update(|job_state| {
            if let Some(job) = job {
                let since = self.first_seen.entry(job.name.clone()).or_insert(now);
                *since = now.min(*since);
                job_state.update_from(job, shared.as_ref(), now);
                if let Some(firing) =
                    local_lock.as_ref().and_then(|_| job_state.take_due_firing(job, *since, now))
                {
                    job_state.begin(
                        job,
                        id,
                        USER,
                        Some(firing),
                        agent.env.processes.boot_id(),
                        now,
                    );
                }
            }
            job_state.clone()
        })?;
        if let Some(local_lock) = local_lock.filter(|_| job_state.attempt.is_some()) {
            spawn_local(run_attempt(agent.clone(), job_store.clone(), local_lock));
        }
        let needs_publishing = has_unpublished_state(&job_state, node, shared.as_ref())
            && (job.is_some() || shared.is_some() || !has_cluster_state);
        self.idle &= job_state.attempt.is_none() && !needs_publishing;
        if needs_publishing
            && has_cluster_state
            && self.publishers.get(&job_store.name).is_none_or(JoinHandle::is_finished)
        {
            let (agent, job_store, job) = (agent.clone(), job_store.clone(), job.cloned());
            // If publishing fails, the next tick tries again.
            self.publishers.insert(
                job_store.name.clone(),
                spawn_local(async move {
                    let _ =
                        async { publish(&agent.master()?, &job_store, job.as_ref()).await }.await;
                }),
            );
        }
        Ok(job.map(|job| JobView::new(job, node, job_state, shared.as_ref(), now).status()))
    }
}

async fn run_attempt(agent: Rc<Agent>, job_store: JobStore, local_lock: LocalLock) {
    let Ok(master) = agent.master() else { return };
    let job = job_store.read().ok().and_then(|job_state| Job::parse(&job_state.attempt?.job).ok());
    let ended = run_to_end(
        &master,
        &job_store,
        &scheduled_run::ScheduledExecutor { agent: &agent, master: &master },
    )
    .await;
    drop(local_lock);
    match ended {
        Ok(outcome) => {
            notify_outcome(&agent, &job_store.name, job.map(|job| job.max_failures), &outcome);
            let _ = publish(&master, &job_store, None).await;
        }
        Err(fault) if fault.cause == Cause::LockBusy => {}
        Err(fault) => {
            tracing::warn!(
                job = job_store.name,
                "cannot run the job {}: {}",
                job_store.name,
                fault.message
            )
        }
    }
}

fn notify_outcome(agent: &Agent, name: &str, max_failures: Option<u32>, outcome: &JobOutcome) {
    let message = format!("the job {name}: {}: {}", crate::word(outcome.result), outcome.detail);
    let reason = match outcome.result {
        JobResult::Succeeded if outcome.run.is_some() => {
            return Notification::normal("JobSucceeded", name, &message).send(agent);
        }
        JobResult::Succeeded | JobResult::NotDue => return tracing::info!(job = name, "{message}"),
        JobResult::Attention => "JobNeedsAttention",
        JobResult::Skipped => "JobSkipped",
        JobResult::Failed => "JobFailed",
    };
    Notification::warning(reason, name, &message).send(agent);
    if outcome.result == JobResult::Failed
        && max_failures.is_some_and(|most| outcome.consecutive_failures >= most)
    {
        let message = format!(
            "the job {name} has failed {} times in a row, and is suspended until \
             `quorate jobs resume {name}`",
            outcome.consecutive_failures
        );
        Notification::warning("JobSuspended", name, &message).send(agent);
    }
}
