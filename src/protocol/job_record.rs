//! The record of one job that the masters share. These types are a stored format
//! (`docs/developers/formats.md`), in etcd and in each master's job state: a field may be added if
//! it has a default, and none may change.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

const MOST_SPANS: usize = 16;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Shared {
    pub switch: Switch,
    pub masters: BTreeMap<String, Word>,
    // The remaining fields are only for a job that runs once for the whole cluster.
    pub tally: Tally,
    pub claim: Option<Claim>,
    pub last: Option<Outcome>,
}

/// The last `suspend` or `resume`. Failures from before it no longer count.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Switch {
    pub id: String,
    pub suspended_by: Option<String>,
}

/// One master's schedule for the job, and its last result.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Word {
    pub expression: String,
    /// The expression with each `R` replaced by its randomly chosen value.
    pub resolved: Option<String>,
    pub last: Option<Outcome>,
}

/// The attempt that is under way.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub node: String,
    pub attempt: String,
    pub at: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub attempt: String,
    pub node: String,
    pub started: Timestamp,
    pub finished: Timestamp,
    pub result: Ending,
    pub detail: String,
    /// The run that did the disruptive part.
    pub run: Option<String>,
    /// Consecutive failures since the `suspend` or `resume` whose id is stored with this outcome.
    pub failures: u32,
    pub switch: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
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
pub struct Tally {
    /// Firings after this time are still to come. It moves back if the clock is set back.
    pub cursor: Option<Timestamp>,
    pub missed: u64,
    /// Sorted spans of handled firings, as (first, last). A single high-water mark would stop the
    /// schedule for years after one run under a wrong clock.
    taken: Vec<(Timestamp, Timestamp)>,
}

impl Tally {
    /// The end of the span that contains `firing`, if any. Such a firing may already have run.
    pub fn taken_until(&self, firing: Timestamp) -> Option<Timestamp> {
        self.taken.iter().find(|(first, last)| (first..=last).contains(&&firing)).map(|span| span.1)
    }

    pub fn has_taken(&self, firing: Timestamp) -> bool {
        self.taken_until(firing).is_some()
    }

    /// Marks a firing as handled. When there are too many spans, the two closest are merged, so a
    /// firing that has run is never forgotten.
    pub fn take(&mut self, firing: Timestamp) {
        if self.has_taken(firing) {
            return;
        }
        let spans = &mut self.taken;
        spans.insert(spans.partition_point(|(first, _)| *first < firing), (firing, firing));
        if spans.len() > MOST_SPANS
            && let Some(at) =
                (1..spans.len()).min_by_key(|&at| spans[at].0.duration_since(spans[at - 1].1))
        {
            spans[at - 1].1 = spans.remove(at).1;
        }
    }
}

impl Shared {
    /// The random values that any master has already chosen for this schedule expression.
    pub fn drawn(&self, expression: &str) -> Option<&String> {
        self.masters
            .values()
            .filter(|master| master.expression == expression)
            .find_map(|master| master.resolved.as_ref())
    }
}
