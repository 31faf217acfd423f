//! One master's state for one job. It is a stored format (`docs/developers/formats.md`), and this
//! module does no I/O. Everything is recorded here first, and published to etcd when possible.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::file::Scope;
use super::schedule::{self, Schedule};
use super::{Job, rules};
use crate::protocol::job_record::{
    FiringHistory, JobClaim, JobOutcome, JobRecord, JobResult, MasterJobRecord, Suspension,
};

/// A firing that is noticed later than this has been missed.
pub const FIRING_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct JobState {
    pub expression: String,
    /// The schedule with a value for each `R`. `None` until etcd has those values, so that all
    /// masters use the same ones.
    pub resolved: Option<String>,
    pub tally: FiringHistory,
    pub switch: Suspension,
    /// The job was suspended or resumed here, and etcd does not have that yet.
    pub unpublished: bool,
    pub attempt: Option<Attempt>,
    pub last: Option<JobOutcome>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub id: String,
    /// The text of the job's file.
    pub job: String,
    pub user: String,
    /// `None` for `jobs run`.
    pub firing: Option<Timestamp>,
    pub started: Timestamp,
    pub boot: String,
    pub stage: Stage,
    /// Consecutive failures before this attempt, since the suspend or resume whose id is `switch`.
    pub failures: u32,
    pub switch: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    Claim,
    Guard,
    Work,
}

impl JobState {
    /// Updates this state from the job's file, and from the record in etcd if that is known.
    pub fn update_from(&mut self, job: &Job, shared: Option<&JobRecord>, now: Timestamp) {
        let mut resolved = self.resolved.clone().filter(|_| self.expression == job.expression);
        self.expression.clone_from(&job.expression);
        if !schedule::is_random(&job.expression) {
            resolved = Some(job.expression.clone());
        }
        if let Some(shared) = shared {
            resolved = shared.resolved_expression(&job.expression).cloned().or(resolved);
            self.unpublished &= shared.suspension != self.switch;
            if !self.unpublished && !shared.suspension.id.is_empty() {
                self.switch = shared.suspension.clone();
            }
        }
        // The past firings of a new schedule do not count as missed.
        if resolved != self.resolved || self.tally.cursor.is_none_or(|cursor| cursor > now) {
            (self.resolved, self.tally.cursor) = (resolved, Some(now));
        }
    }

    pub fn schedule(&self, job: &Job) -> Option<Schedule> {
        Schedule::new(self.resolved.as_ref()?, job.zone.clone()).ok()
    }

    /// The firing to run now, if there is one. `since` is when this process began to watch the job.
    pub fn take_due_firing(
        &mut self,
        job: &Job,
        since: Timestamp,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let schedule = self.schedule(job).filter(|_| self.attempt.is_none())?;
        let firing = schedule.latest(self.tally.cursor?, now)?;
        let late = now.duration_since(firing).unsigned_abs();
        let overlapped = self.last.as_ref().is_some_and(|last| {
            (last.started..last.finished).contains(&firing) && last.finished <= now
        });
        let timely = firing > since && !overlapped && late <= FIRING_TIMEOUT
            || job.catch_up.is_some_and(|limit| late <= limit);
        // For a one-master job, etcd's record says what has run or failed, when the job is claimed.
        let is_local = job.scope == Scope::EachMaster;
        let last = self.last.as_ref().filter(|_| is_local);
        let runs = timely
            && !(is_local && self.tally.is_handled(firing))
            && rules::blocked_by(job, &self.switch, last, now).is_none();
        schedule.advance_tally(&mut self.tally, firing, runs);
        runs.then_some(firing)
    }

    pub fn begin(
        &mut self,
        job: &Job,
        id: String,
        user: &str,
        firing: Option<Timestamp>,
        boot: String,
        now: Timestamp,
    ) {
        self.attempt = Some(Attempt {
            id,
            job: job.text.clone(),
            user: user.into(),
            firing,
            started: now,
            boot,
            stage: if job.scope == Scope::OneMaster { Stage::Claim } else { Stage::Guard },
            failures: rules::failures(&self.switch, self.last.as_ref()),
            switch: self.switch.id.clone(),
        });
    }

    pub fn claimed(&mut self, shared: &JobRecord) {
        if let Some(attempt) = &mut self.attempt {
            attempt.stage = Stage::Guard;
            attempt.failures = rules::failures(&shared.suspension, shared.last.as_ref());
            attempt.switch.clone_from(&shared.suspension.id);
        }
    }

    pub fn finish(
        &mut self,
        node: &str,
        max_failures: u32,
        report: AttemptReport,
        now: Timestamp,
    ) -> Option<JobOutcome> {
        let Attempt { id, started, failures, switch, .. } = self.attempt.take()?;
        let AttemptReport { result, detail, run } = report;
        let failures = match result {
            JobResult::Failed => failures + 1,
            // Only `resume` ends a suspension.
            _ if result == JobResult::Skipped || failures >= max_failures => failures,
            _ => 0,
        };
        self.last = Some(JobOutcome {
            attempt: id,
            node: node.into(),
            started,
            finished: now,
            result,
            detail,
            run,
            consecutive_failures: failures,
            suspension_id: switch,
        });
        self.last.clone()
    }

    /// Brings etcd's record up to date with this master. Doing so twice changes nothing.
    pub fn merge_into(&self, node: &str, shared: &mut JobRecord) {
        if self.unpublished || shared.suspension.id.is_empty() {
            shared.suspension = self.switch.clone();
        }
        let resolved =
            shared.resolved_expression(&self.expression).or(self.resolved.as_ref()).cloned();
        let word = MasterJobRecord {
            expression: self.expression.clone(),
            resolved,
            last: self.last.clone(),
        };
        if shared
            .masters
            .insert(node.into(), word)
            .is_some_and(|old| old.expression != self.expression)
        {
            shared.firings.cursor = None;
        }
        let open = self.attempt.as_ref().map(|attempt| &attempt.id);
        if let Some(claim) =
            shared.claim.take_if(|claim| claim.node == node && Some(&claim.attempt) != open)
            && let Some(last) = self.last.as_ref().filter(|last| last.attempt == claim.attempt)
        {
            shared.last = Some(last.clone());
        }
    }
}

/// How an attempt went.
pub struct AttemptReport {
    pub result: JobResult,
    pub detail: String,
    pub run: Option<String>,
}

impl AttemptReport {
    pub fn new(result: JobResult, detail: impl AsRef<str>) -> Self {
        // Masked and truncated, because it is stored in etcd.
        let detail = crate::plan::mask::mask(detail.as_ref()).chars().take(2000).collect();
        Self { result, detail, run: None }
    }
}

/// Claims a one-master job for an attempt, or says why it cannot. Claiming twice succeeds, since
/// the first reply may have been lost. Another attempt's claim expires only once its agent is gone
/// and its command must have been killed.
pub fn claim(
    (job, schedule): (&Job, Option<&Schedule>),
    node: &str,
    attempt: &Attempt,
    shared: &mut JobRecord,
    has_agent: impl Fn(&str) -> bool,
    now: Timestamp,
) -> Result<(), String> {
    match &shared.claim {
        Some(claim) if claim.attempt == attempt.id => return Ok(()),
        Some(claim)
            if has_agent(&claim.node)
                || now.duration_since(claim.at).unsigned_abs() < job.max_attempt_duration() =>
        {
            return Err(format!("{} is running on {}", job.name, claim.node));
        }
        _ => {}
    }
    if let Some((firing, schedule)) = attempt.firing.zip(schedule) {
        if shared.firings.is_handled(firing)
            || rules::blocked_by(job, &shared.suspension, shared.last.as_ref(), now).is_some()
        {
            return Err(
                "this firing has already run, or the job is suspended or backing off".into()
            );
        }
        schedule.advance_tally(&mut shared.firings, firing, true);
    }
    shared.claim = Some(JobClaim { node: node.into(), attempt: attempt.id.clone(), at: now });
    Ok(())
}
