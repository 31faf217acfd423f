//! The record of one job that the masters share. These types are a stored format
//! (`docs/developers/formats.md`), in etcd and in each master's job state: a field may be added if
//! it has a default, and none may change.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

const MAX_SPANS: usize = 16;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    #[serde(rename = "switch")]
    pub suspension: Suspension,
    pub masters: BTreeMap<String, MasterJobRecord>,
    // The remaining fields are only for a job that runs once for the whole cluster.
    #[serde(rename = "tally")]
    pub firings: FiringHistory,
    pub claim: Option<JobClaim>,
    pub last: Option<JobOutcome>,
}

/// The last `suspend` or `resume`. Failures from before it no longer count.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Suspension {
    pub id: String,
    pub suspended_by: Option<String>,
}

/// One master's schedule for the job, and its last result.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct MasterJobRecord {
    pub expression: String,
    /// The expression with each `R` replaced by its randomly chosen value.
    pub resolved: Option<String>,
    pub last: Option<JobOutcome>,
}

/// The attempt that is under way.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobClaim {
    pub node: String,
    pub attempt: String,
    pub at: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobOutcome {
    pub attempt: String,
    pub node: String,
    pub started: Timestamp,
    pub finished: Timestamp,
    pub result: JobResult,
    pub detail: String,
    /// The run that did the disruptive part.
    pub run: Option<String>,
    /// Consecutive failures since the `suspend` or `resume` whose id is stored with this outcome.
    #[serde(rename = "failures")]
    pub consecutive_failures: u32,
    #[serde(rename = "switch")]
    pub suspension_id: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum JobResult {
    Succeeded,
    NotDue,
    /// The job succeeded, and found something that a person should look into.
    Attention,
    /// A maintenance window, the blocker, a rollout or the lock delayed the job for too long.
    Skipped,
    Failed,
}

/// Which of the schedule's firing times have already been handled.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct FiringHistory {
    /// Firings after this time are still to come. It moves back if the clock is set back.
    pub cursor: Option<Timestamp>,
    pub missed: u64,
    /// Sorted spans of handled firings, as (first, last). A single high-water mark would stop the
    /// schedule for years after one run under a wrong clock.
    #[serde(rename = "taken")]
    handled: Vec<(Timestamp, Timestamp)>,
}

impl FiringHistory {
    /// The end of the span that contains `firing`, if any. Such a firing may already have run.
    pub fn handled_until(&self, firing: Timestamp) -> Option<Timestamp> {
        self.handled
            .iter()
            .find(|(first, last)| (first..=last).contains(&&firing))
            .map(|span| span.1)
    }

    pub fn is_handled(&self, firing: Timestamp) -> bool {
        self.handled_until(firing).is_some()
    }

    /// Marks a firing as handled. When there are too many spans, the two closest are merged, so a
    /// firing that has run is never forgotten.
    pub fn mark_handled(&mut self, firing: Timestamp) {
        if self.is_handled(firing) {
            return;
        }
        let spans = &mut self.handled;
        spans.insert(spans.partition_point(|(first, _)| *first < firing), (firing, firing));
        if spans.len() > MAX_SPANS
            && let Some(at) =
                (1..spans.len()).min_by_key(|&at| spans[at].0.duration_since(spans[at - 1].1))
        {
            spans[at - 1].1 = spans.remove(at).1;
        }
    }
}

impl JobRecord {
    /// The random values that any master has already chosen for this schedule expression.
    pub fn resolved_expression(&self, expression: &str) -> Option<&String> {
        self.masters
            .values()
            .filter(|master| master.expression == expression)
            .find_map(|master| master.resolved.as_ref())
    }
}
