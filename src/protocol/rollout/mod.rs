//! A rollout is a record in etcd that every agent follows. These types are a stored format
//! (`docs/formats.md`): a field may be added if it has a default, and none may change.

mod election;
mod next_master;
mod record;
#[cfg(test)]
mod tests;
mod transitions;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::change::{Component, Guard};
use crate::plan::footprint::Footprint;
use crate::profile::window::Window;

pub use record::{Effect, RecordEntry, Rollouts};
pub use transitions::{Assignment, Report, Task};

/// The name of the paper with the `ChangeSet`, which a revert lacks. Each master's diffs are under `plans/NODE`.
pub const CHANGE: &str = "change";
pub const LARGEST_CHANGE: usize = 1 << 20;
/// The note of a master that a pause holds back.
pub const PAUSED: &str = "the rollout is paused";

pub fn plans_of(node: &str) -> String {
    format!("plans/{node}")
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    pub id: String,
    pub change: String,
    /// It reverts the change, last pass first.
    pub reverts: bool,
    pub by: String,
    pub at: Timestamp,
    #[serde(rename = "terms")]
    pub options: RolloutOptions,
    pub passes: Vec<PassHead>,
    /// In the order of this pass.
    #[serde(rename = "seats")]
    pub nodes: Vec<NodeStatus>,
    pub phase: Phase,
    pub pass: usize,
    /// Rises with each phase and each turn, so that a late report fits no duty.
    pub round: u32,
    /// It has turned round, and is undoing what it did.
    #[serde(rename = "backing")]
    pub rolling_back: bool,
    pub pause: Option<Pause>,
    /// A person has resumed it after a failure, which is as good as `--retry`.
    pub retried: bool,
    /// How many passes are never to be undone.
    pub pinned: usize,
    pub aborted_by: Option<String>,
    /// A master did not get the lock in time.
    pub locked_out: bool,
    pub fault: Option<String>,
    /// Why it could not undo everything.
    pub later_fault: Option<String>,
    /// The components of which a changed copy has led and held, in this pass.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub led: BTreeSet<Component>,
    /// How many leaders have been ended for a changed copy to win.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hand_overs: usize,
    /// 0.2.0 wrote none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub effect: Option<Effect>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: Option<String>,
}

/// What the operator asked for.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutOptions {
    pub dry_run: bool,
    /// By master, the pseudonym of the plans that were reviewed.
    pub expect: BTreeMap<String, String>,
    pub retry: bool,
    pub allow_outage: bool,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub accept: BTreeSet<Guard>,
    pub only_halt: bool,
    /// Pause once this many masters have been changed.
    pub canary: Option<usize>,
    #[serde(with = "humantime_serde")]
    pub between: Duration,
    pub windows: Vec<Window>,
    #[serde(with = "humantime_serde")]
    pub lock_wait: Duration,
    #[serde(with = "humantime_serde")]
    pub verify_wait: Option<Duration>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PassHead {
    pub name: String,
    pub irreversible: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    pub node: String,
    /// Where it stands in this phase.
    pub mark: NodePhase,
    /// What it waits for, or why it failed.
    pub note: Option<String>,
    pub review: Review,
    /// What worked before the first pass.
    pub worked: BTreeSet<Component>,
    /// The passes that it has, from this rollout.
    pub changed: BTreeSet<usize>,
    pub touched: bool,
    pub interruptions: u32,
    pub outcomes: Vec<OutcomeReport>,
}

/// What a master made of a pass before anything was touched.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Review {
    /// The pseudonym of its plans, if this pass has something to do there.
    pub plan: Option<String>,
    /// How much of what goes down it leads. Lower goes first.
    pub leads: usize,
    pub works: BTreeSet<Component>,
    /// The pseudonym of each file that the change reads there.
    pub sources: BTreeMap<PathBuf, String>,
    /// A `reencrypt` pass found something to do.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reencrypted: bool,
    /// The components that the pass changes there, and that elect a leader.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub elects: BTreeSet<Component>,
    /// The edits that a condition leaves out there, each by its component and its index.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub exempt: BTreeSet<(Component, usize)>,
    /// It leads one of `elects`, and its restart passes the lease to its own new process.
    #[serde(default, rename = "keepsLead", skip_serializing_if = "is_default")]
    pub keeps_lead: bool,
    /// Its host name, which is all that a lease says of its holder.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub host: String,
    /// kubeadm's ConfigMap is not as the rollout wants it.
    #[serde(default, rename = "writesConfig", skip_serializing_if = "is_default")]
    pub writes_config: bool,
    /// A later pass has something to do there.
    #[serde(default, rename = "hasLaterWork", skip_serializing_if = "is_default")]
    pub has_later_work: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// One item of a change's `verify` list.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OutcomeReport {
    pub outcome: String,
    pub result: String,
    pub detail: String,
}

/// A master's diffs and warnings, with secrets masked.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Plans {
    /// One for each pass.
    pub diffs: Vec<String>,
    pub warnings: Vec<String>,
    /// By change, one for each of its passes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub footprints: BTreeMap<String, Vec<Footprint>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NodePhase {
    #[default]
    Due,
    Running,
    /// Its run needs a person.
    Stuck,
    Done,
    Failed,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    #[default]
    Review,
    Change,
    /// Between two turns, until a changed copy of this component has led and held.
    Lead(Component),
    Verify,
    /// Every master has the change, and another rollout may start.
    Outcomes,
    Ended(End),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum End {
    Done,
    Unchanged,
    /// A dry run passed.
    Planned,
    /// Nothing was touched.
    Refused,
    RolledBack,
    /// A person ended it where it stood.
    Abandoned,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pause {
    By(String),
    Canary,
    Failure,
}

/// How a rollout stands, in a word. It is derived, and never stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Planning,
    Changing,
    Paused,
    Verifying,
    AwaitingOutcomes,
    RollingBack,
    Halted,
    Done,
    Unchanged,
    Planned,
    Refused,
    RolledBack,
    Aborted,
    Abandoned,
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&crate::word(self))
    }
}

impl Rollout {
    pub fn is_active(&self) -> bool {
        !matches!(self.phase, Phase::Outcomes | Phase::Ended(_))
    }

    pub fn title(&self) -> String {
        if self.reverts { format!("the revert of {}", self.change) } else { self.change.clone() }
    }

    /// Nothing more happens until a person acts.
    pub fn needs_person(&self) -> bool {
        self.is_active()
            && (self.pause == Some(Pause::Failure)
                || self.nodes.iter().any(|status| status.mark == NodePhase::Stuck))
    }

    /// One word for scripts and metrics.
    pub fn state(&self) -> State {
        match self.phase {
            _ if self.needs_person() => State::Halted,
            Phase::Ended(End::Done) => State::Done,
            Phase::Ended(End::Unchanged) => State::Unchanged,
            Phase::Ended(End::Planned) => State::Planned,
            Phase::Ended(End::Refused | End::RolledBack) if self.aborted_by.is_some() => {
                State::Aborted
            }
            Phase::Ended(End::Refused) => State::Refused,
            Phase::Ended(End::RolledBack) => State::RolledBack,
            Phase::Ended(End::Abandoned) => State::Abandoned,
            Phase::Outcomes => State::AwaitingOutcomes,
            Phase::Review if self.holds_rewrite() => State::Paused,
            Phase::Review => State::Planning,
            Phase::Verify => State::Verifying,
            Phase::Change | Phase::Lead(_) if self.pause.is_some() && !self.is_busy() => {
                State::Paused
            }
            Phase::Change if self.rolling_back => State::RollingBack,
            Phase::Change | Phase::Lead(_) => State::Changing,
        }
    }

    /// A rewrite is done in its review. It has paused once every master that is not done says so.
    fn holds_rewrite(&self) -> bool {
        let mut due = self.nodes.iter().filter(|status| status.mark == NodePhase::Due);
        self.pause.is_some() && due.all(|status| status.note.as_deref() == Some(PAUSED))
    }

    /// Whether a master is in the middle of its turn.
    pub fn is_busy(&self) -> bool {
        self.nodes.iter().any(|status| matches!(status.mark, NodePhase::Running | NodePhase::Stuck))
    }
}
