//! What masters tell each other of one job. These types are a stored format (`docs/formats.md`),
//! in etcd and in each master's diary: a field may be added if it has a default, and none may change.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

const MOST_SPANS: usize = 16;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Shared {
    pub switch: Switch,
    pub masters: BTreeMap<String, Word>,
    // The rest is for a job that runs once for the cluster.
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

/// What one master says of the job.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Word {
    pub expression: String,
    /// With a value for each `R`.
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
    /// In a row, since the switch with this id.
    pub failures: u32,
    pub switch: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    Succeeded,
    NotDue,
    /// It worked, and found something that a person should see to.
    Attention,
    /// A window, the blocker, a rollout or the lock held it back for too long.
    Skipped,
    Failed,
}

/// Which firings have been dealt with.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    /// Later firings are still to come. It follows a clock that is set back.
    pub cursor: Option<Timestamp>,
    pub missed: u64,
    /// In order, first and last. A single high-water mark would stop the schedule for years after
    /// one run under a wrong clock.
    taken: Vec<(Timestamp, Timestamp)>,
}

impl Tally {
    /// The end of the span that holds a firing, if it may have been run.
    pub fn taken_until(&self, firing: Timestamp) -> Option<Timestamp> {
        self.taken.iter().find(|(first, last)| (first..=last).contains(&&firing)).map(|span| span.1)
    }

    pub fn has_taken(&self, firing: Timestamp) -> bool {
        self.taken_until(firing).is_some()
    }

    /// To stay small it closes the narrowest gap, so it forgets no firing that was run.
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
    /// What any master has drawn for this expression.
    pub fn drawn(&self, expression: &str) -> Option<&String> {
        self.masters
            .values()
            .filter(|word| word.expression == expression)
            .find_map(|word| word.resolved.as_ref())
    }
}
