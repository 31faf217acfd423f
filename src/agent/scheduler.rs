//! Firing the jobs. It decides from the diaries and the board as last seen, and never waits for etcd.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use super::notifications::Notice;
use super::{Agent, scheduled_run};
use crate::cause;
use crate::host::{self, files};
use crate::journal::id::new_id;
use crate::journal::store::Turn;
use crate::operations::jobs::attempt::carry_on;
use crate::operations::jobs::publish::{is_owed, publish};
use crate::operations::jobs::status::{Standing, View};
use crate::operations::jobs::store::Book;
use crate::operations::jobs::{self, Job};
use crate::protocol::job_record::{Ending, Outcome};
use crate::protocol::records::PREFIX;
use crate::protocol::run::event::Cause;

/// How soon an edit of a job file, or a step of the clock, is noticed.
const PERIOD: Duration = Duration::from_secs(5);
const USER: &str = "agent:schedule";

#[derive(Default)]
struct Keeper {
    /// When this process first saw each job.
    since: BTreeMap<String, Timestamp>,
    publishers: BTreeMap<String, JoinHandle<()>>,
    /// No job has a file, an open attempt or anything to publish.
    idle: bool,
}

pub(super) async fn keep(agent: &Rc<Agent>) {
    let mut keeper = Keeper::default();
    loop {
        let none = files::list(agent.env.fs, &jobs::folder(&agent.config_dir))
            .is_ok_and(|files| files.is_empty());
        let next = if none && keeper.idle { None } else { keeper.look(agent) };
        let until =
            next.map(|next| next.duration_since(agent.env.now()).try_into().unwrap_or_default());
        let _ = timeout(until.unwrap_or(PERIOD).min(PERIOD), etcd_is_back(agent)).await;
    }
}

/// An outcome that etcd has not heard of keeps the job from every other master, so a restarted agent
/// tells it at once.
async fn etcd_is_back(agent: &Agent) {
    let answers = || agent.picture.borrow().board.is_some();
    if answers() {
        return std::future::pending().await;
    }
    while !answers() {
        sleep(Duration::from_millis(100)).await;
    }
}

impl Keeper {
    /// Returns the next firing of any job.
    fn look(&mut self, agent: &Rc<Agent>) -> Option<Timestamp> {
        let (master, loaded) = (agent.master().ok()?, jobs::load(agent.env, &agent.config_dir));
        let (mut standings, mut invalid) = (Vec::new(), loaded.invalid);
        self.since.retain(|name, _| loaded.jobs.iter().any(|job| job.name == *name));
        self.idle = loaded.jobs.is_empty() && invalid.is_empty();
        let mut books = Book::all(&master);
        books.retain(|book| loaded.jobs.iter().all(|job| job.name != book.name));
        let current = loaded.jobs.iter().map(|job| (Book::new(&master, &job.name), Some(job)));
        for (book, job) in current.chain(books.into_iter().map(|book| (book, None))) {
            match self.tend(agent, &master.settings.node, &book, job) {
                Ok(standing) => standings.extend(standing),
                Err(error) => invalid.push((book.directory, cause::chain(&error))),
            }
        }
        let next = standings.iter().filter_map(|standing| standing.next).min();
        let known =
            std::mem::replace(&mut agent.picture.borrow_mut().invalid_jobs, invalid.clone());
        agent.picture.borrow_mut().jobs = standings;
        for (_, reason) in invalid.iter().filter(|new| !known.contains(new)) {
            Notice::warning("JobInvalid", "", reason).send(agent);
        }
        next
    }

    /// With no job, its file has gone, and only what was left open is seen to.
    fn tend(
        &mut self,
        agent: &Rc<Agent>,
        node: &str,
        book: &Book,
        job: Option<&Job>,
    ) -> Result<Option<Standing>, host::Error> {
        let (now, turn) = (agent.env.now(), book.try_turn()?);
        let shared = agent.picture.borrow().board.as_ref().and_then(|board| {
            board.require_current(&format!("{PREFIX}job/{}", book.name)).ok()?;
            Some(board.jobs.get(&book.name).cloned())
        });
        let (informed, shared) = (shared.is_some(), shared.flatten());
        let id = new_id(agent.env.clock, now);
        let diary = book.update(|diary| {
            if let Some(job) = job {
                let since = self.since.entry(job.name.clone()).or_insert(now);
                *since = now.min(*since);
                diary.follow(job, shared.as_ref(), now);
                if let Some(firing) = turn.as_ref().and_then(|_| diary.look(job, *since, now)) {
                    diary.begin(job, id, USER, Some(firing), agent.env.processes.boot_id(), now);
                }
            }
            diary.clone()
        })?;
        if let Some(turn) = turn.filter(|_| diary.attempt.is_some()) {
            spawn_local(attempt(agent.clone(), book.clone(), turn));
        }
        let owed = is_owed(&diary, node, shared.as_ref())
            && (job.is_some() || shared.is_some() || !informed);
        self.idle &= diary.attempt.is_none() && !owed;
        if owed && informed && self.publishers.get(&book.name).is_none_or(JoinHandle::is_finished) {
            let (agent, book, job) = (agent.clone(), book.clone(), job.cloned());
            // If it fails, the next look finds it still owed.
            self.publishers.insert(
                book.name.clone(),
                spawn_local(async move {
                    let _ = async { publish(&agent.master()?, &book, job.as_ref()).await }.await;
                }),
            );
        }
        Ok(job.map(|job| View::new(job, node, diary, shared.as_ref(), now).standing()))
    }
}

async fn attempt(agent: Rc<Agent>, book: Book, turn: Turn) {
    let Ok(master) = agent.master() else { return };
    let job = book.read().ok().and_then(|diary| Job::parse(&diary.attempt?.job).ok());
    let ended =
        carry_on(&master, &book, &scheduled_run::Scheduled { agent: &agent, master: &master })
            .await;
    drop(turn);
    match ended {
        Ok(outcome) => {
            announce(&agent, &book.name, job.map(|job| job.max_failures), &outcome);
            let _ = publish(&master, &book, None).await;
        }
        Err(fault) if fault.cause == Cause::LockBusy => {}
        Err(fault) => {
            tracing::warn!(job = book.name, "cannot run the job {}: {}", book.name, fault.message)
        }
    }
}

fn announce(agent: &Agent, name: &str, max_failures: Option<u32>, outcome: &Outcome) {
    let message = format!("the job {name}: {}: {}", crate::word(outcome.result), outcome.detail);
    let reason = match outcome.result {
        Ending::Succeeded if outcome.run.is_some() => {
            return Notice::normal("JobSucceeded", name, &message).send(agent);
        }
        Ending::Succeeded | Ending::NotDue => return tracing::info!(job = name, "{message}"),
        Ending::Attention => "JobNeedsAttention",
        Ending::Skipped => "JobSkipped",
        Ending::Failed => "JobFailed",
    };
    Notice::warning(reason, name, &message).send(agent);
    if outcome.result == Ending::Failed && max_failures.is_some_and(|most| outcome.failures >= most)
    {
        let message = format!(
            "the job {name} has failed {} times in a row, and is suspended until \
             `quorate jobs resume {name}`",
            outcome.failures
        );
        Notice::warning("JobSuspended", name, &message).send(agent);
    }
}
