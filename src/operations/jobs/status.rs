//! A job's status, for `jobs list` and the metrics.

use jiff::Timestamp;
use serde::Serialize;

use super::Job;
use super::file::Scope;
use super::rules::{self, JobBlock};
use super::state::{JobState, Stage};
use crate::protocol::job_record::{JobOutcome, JobRecord, JobResult};

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct JobStatus {
    pub name: String,
    description: Option<String>,
    pub schedule: String,
    pub resolved_schedule: Option<String>,
    pub time_zone: String,
    pub run_on: Scope,
    disruptive: bool,
    pub state: &'static str,
    /// Why it is suspended or backing off, or where it is running.
    pub reason: Option<String>,
    pub next: Option<Timestamp>,
    pub missed: u64,
    pub failures: u32,
    pub last_start: Option<Timestamp>,
    pub last: Option<LastAttempt>,
    /// The last attempt on each master, as recorded in etcd.
    pub masters: Vec<LastAttempt>,
}

#[derive(Debug, Clone, Serialize)]
pub struct LastAttempt {
    pub node: String,
    pub started: Timestamp,
    pub finished: Timestamp,
    pub result: JobResult,
    pub detail: String,
    pub run: Option<String>,
}

impl From<&JobOutcome> for LastAttempt {
    fn from(outcome: &JobOutcome) -> Self {
        let JobOutcome { node, started, finished, result, detail, run, .. } = outcome.clone();
        Self { node, started, finished, result, detail, run }
    }
}

/// A job with its local state and its record in etcd, each updated from the other.
pub struct JobView<'a> {
    job: &'a Job,
    job_state: JobState,
    shared: JobRecord,
    /// Whether etcd's record is known. Without it, only this master's attempts at a one-master job
    /// are.
    has_etcd_record: bool,
    now: Timestamp,
}

impl<'a> JobView<'a> {
    pub fn new(
        job: &'a Job,
        node: &str,
        mut job_state: JobState,
        shared: Option<&JobRecord>,
        now: Timestamp,
    ) -> Self {
        job_state.update_from(job, shared, now);
        let (informed, mut shared) = (shared.is_some(), shared.cloned().unwrap_or_default());
        job_state.merge_into(node, &mut shared);
        Self { job, job_state, shared, has_etcd_record: informed, now }
    }

    fn is_shared(&self) -> bool {
        self.job.scope == Scope::OneMaster && self.has_etcd_record
    }

    fn last(&self) -> Option<&JobOutcome> {
        if self.is_shared() { self.shared.last.as_ref() } else { self.job_state.last.as_ref() }
    }

    fn blocked_by(&self) -> Option<JobBlock> {
        rules::blocked_by(self.job, &self.job_state.switch, self.last(), self.now)
    }

    /// The firings that will run, unless the job is suspended or fails.
    pub fn upcoming(&self, count: usize) -> Vec<Timestamp> {
        let (Some(schedule), mut firings) = (self.job_state.schedule(self.job), Vec::new()) else {
            return Vec::new();
        };
        let mut after = match self.blocked_by() {
            Some(JobBlock::BackingOff { until }) => until,
            _ => self.now,
        };
        let tally = if self.is_shared() { &self.shared.firings } else { &self.job_state.tally };
        while let Some(firing) = schedule.next(after).filter(|_| firings.len() < count) {
            firings.extend(Some(firing).filter(|firing| !tally.is_handled(*firing)));
            after = tally.handled_until(firing).unwrap_or(firing);
        }
        firings
    }

    pub fn status(&self) -> JobStatus {
        let Self { job, job_state, shared, .. } = self;
        let here = job_state.attempt.as_ref().filter(|attempt| attempt.stage != Stage::Claim);
        let running =
            shared.claim.as_ref().map(|claim| claim.at).or(here.map(|attempt| attempt.started));
        let (state, reason) = match self.blocked_by() {
            Some(JobBlock::Suspended(reason)) => ("suspended", Some(reason)),
            _ if running.is_some() => {
                ("running", shared.claim.as_ref().map(|claim| format!("on {}", claim.node)))
            }
            Some(JobBlock::BackingOff { until }) => {
                ("backing-off", Some(format!("until {until:.0}")))
            }
            None if job_state.resolved.is_none() => (
                "waiting",
                Some("for an agent to pick the values for R and store them in etcd".into()),
            ),
            None => ("scheduled", None),
        };
        JobStatus {
            name: job.name.clone(),
            description: job.description.clone(),
            schedule: job.expression.clone(),
            resolved_schedule: job_state.resolved.clone(),
            time_zone: job.zone.iana_name().unwrap_or("UTC").into(),
            run_on: job.scope,
            disruptive: job.is_disruptive(),
            state,
            reason,
            next: self.upcoming(1).pop().filter(|_| state != "suspended"),
            missed: if job.scope == Scope::OneMaster {
                shared.firings.missed
            } else {
                job_state.tally.missed
            },
            failures: rules::failures(&job_state.switch, self.last()),
            last_start: running.or(self.last().map(|last| last.started)),
            last: self.last().map(Into::into),
            masters: shared
                .masters
                .values()
                .filter_map(|word| word.last.as_ref())
                .map(Into::into)
                .collect(),
        }
    }
}
