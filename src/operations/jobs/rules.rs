//! Decides whether a job is suspended or is backing off after failures.

use std::time::Duration;

use jiff::Timestamp;

use super::Job;
use crate::protocol::job_record::{JobOutcome, Suspension};

const MAX_BACKOFF: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, PartialEq)]
pub enum JobBlock {
    Suspended(String),
    BackingOff { until: Timestamp },
}

pub fn failures(switch: &Suspension, last: Option<&JobOutcome>) -> u32 {
    last.filter(|last| last.suspension_id == switch.id).map_or(0, |last| last.consecutive_failures)
}

pub fn blocked_by(
    job: &Job,
    switch: &Suspension,
    last: Option<&JobOutcome>,
    now: Timestamp,
) -> Option<JobBlock> {
    let failures = failures(switch, last);
    if let Some(user) = &switch.suspended_by {
        return Some(JobBlock::Suspended(format!("by {user}")));
    } else if failures >= job.max_failures {
        return Some(JobBlock::Suspended(format!("after {failures} failures in a row")));
    }
    let pause = job.backoff.saturating_mul(4_u32.saturating_pow(failures.checked_sub(1)?));
    let since = last?.finished;
    let until = since.checked_add(pause.min(MAX_BACKOFF.max(job.backoff))).ok()?;
    // A failure that lies far in the future was dated by a wrong clock.
    (now < until && since.duration_since(now).as_secs() < 60)
        .then_some(JobBlock::BackingOff { until })
}
