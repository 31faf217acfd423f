//! A rollout is a record in etcd that every agent follows. These types are a stored format
//! (`docs/developers/formats.md`): a field may be added if it has a default, and none may change.

mod changes_in_force;
mod leader_trial;
mod next_master;
mod procedure;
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

pub use changes_in_force::{RecordEntry, RecordUpdate, Rollouts};
pub use procedure::Procedure;
pub use transitions::{Assignment, Report, Task};

/// The name of the payload that holds the `ChangeSet`. A revert has none. Each master's diffs are
/// under `plans/NODE`.
pub const CHANGE_PAYLOAD: &str = "change";
pub const MAX_CHANGE_BYTES: usize = 1 << 20;
/// The note that a master reports while a pause keeps it waiting.
pub const PAUSED: &str = "the rollout is paused";

pub fn plans_payload(node: &str) -> String {
    format!("plans/{node}")
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    pub id: String,
    pub change: String,
    /// The rollout reverts the change, last pass first.
    pub reverts: bool,
    pub by: String,
    pub at: Timestamp,
    #[serde(rename = "terms")]
    pub options: RolloutOptions,
    pub passes: Vec<PassSummary>,
    /// The masters, in the order in which this pass changes them.
    #[serde(rename = "seats")]
    pub nodes: Vec<NodeStatus>,
    pub phase: Phase,
    pub pass: usize,
    /// Increases with each phase and each turn, so that a late report matches no assignment.
    pub round: u32,
    /// The rollout has failed or been aborted, and is undoing what it did.
    #[serde(rename = "backing")]
    pub rolling_back: bool,
    pub pause: Option<Pause>,
    /// An operator resumed it after a failure, which has the effect of `--retry`.
    pub retried: bool,
    /// How many passes, counting from the first, must never be undone.
    #[serde(rename = "pinned")]
    pub irreversible_passes: usize,
    pub aborted_by: Option<String>,
    /// A master did not get the lock in time.
    #[serde(rename = "lockedOut")]
    pub lock_timed_out: bool,
    pub fault: Option<String>,
    /// Why the rollback could not undo everything.
    #[serde(rename = "laterFault")]
    pub rollback_fault: Option<String>,
    /// The components for which a changed copy has held leadership steadily in this pass.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[serde(rename = "led")]
    pub proven_leaders: BTreeSet<Component>,
    /// How many times a leader has been restarted so that a changed copy could win the election.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hand_overs: usize,
    /// Absent in rollouts written by 0.2.0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub effect: Option<RecordUpdate>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub procedure: Option<Procedure>,
    /// When a procedure had reached every master.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ended_at: Option<Timestamp>,
}

/// What the operator asked for.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutOptions {
    pub dry_run: bool,
    /// For each master, the keyed hash of the plans that were reviewed.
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
pub struct PassSummary {
    pub name: String,
    pub irreversible: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    pub node: String,
    /// The host runs an etcd member, and is no master.
    #[serde(default, skip_serializing_if = "is_default")]
    pub etcd_only: bool,
    /// The master's progress in the current phase.
    #[serde(rename = "mark")]
    pub phase: NodePhase,
    /// What it waits for, or why it failed.
    pub note: Option<String>,
    pub review: Review,
    /// The components that were healthy before the first pass.
    #[serde(rename = "worked")]
    pub healthy_before: BTreeSet<Component>,
    /// The passes that this rollout has applied on the master.
    #[serde(rename = "changed")]
    pub applied_passes: BTreeSet<usize>,
    pub touched: bool,
    pub interruptions: u32,
    pub outcomes: Vec<OutcomeReport>,
}

/// A master's assessment of a pass, made before anything is changed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Review {
    /// The keyed hash of the master's plans, if this pass has something to do there.
    pub plan: Option<String>,
    /// The keyed hash of what the operator is shown, where the plans have a key that is made anew
    /// after a dry run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shown: Option<String>,
    /// How many of the components to be disrupted this master leads. Lower goes first.
    #[serde(rename = "leads")]
    pub leader_count: usize,
    #[serde(rename = "works")]
    pub healthy: BTreeSet<Component>,
    /// The keyed hash of each source file that the change reads on the master.
    pub sources: BTreeMap<PathBuf, String>,
    /// A pass that rewrites objects or records found something to do.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reencrypted: bool,
    /// The etcd prefixes under which a `reencrypt` pass has left every value encrypted.
    #[serde(default, rename = "encryptedPrefixes", skip_serializing_if = "is_default")]
    pub encrypted_prefixes: Vec<String>,
    /// The components that the pass changes there, and that elect a leader.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[serde(rename = "elects")]
    pub leader_elected: BTreeSet<Component>,
    /// The edits that a condition skips on the master, as (component, edit index).
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub exempt: BTreeSet<(Component, usize)>,
    /// The master leads a changed component, and its new process will inherit the lease.
    #[serde(default, rename = "keepsLead", skip_serializing_if = "is_default")]
    pub keeps_leadership: bool,
    /// The master's host name, which is all that a lease records about its holder.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub host: String,
    /// kubeadm's ConfigMap needs to be updated.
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
    /// For each change by name, one footprint per pass.
    #[serde(default, skip_serializing_if = "is_default")]
    pub footprints: BTreeMap<String, Vec<Footprint>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NodePhase {
    #[default]
    #[serde(rename = "due")]
    Pending,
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
    /// Waiting between two turns, until a changed copy of this component has led steadily.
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
    /// The rollout ended part of the way through, and what it had changed was not all undone.
    Abandoned,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pause {
    By(String),
    Canary,
    Failure,
}

/// A one-word summary of a rollout. It is derived, and never stored.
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

    /// Without the hosts that run only etcd.
    pub fn masters(&self) -> impl Iterator<Item = &NodeStatus> {
        self.nodes.iter().filter(|status| !status.etcd_only)
    }

    pub fn title(&self) -> String {
        if self.reverts { format!("the revert of {}", self.change) } else { self.change.clone() }
    }

    /// Nothing more happens until a person acts.
    pub fn needs_person(&self) -> bool {
        self.is_active()
            && (self.pause == Some(Pause::Failure)
                || self.nodes.iter().any(|status| status.phase == NodePhase::Stuck))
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
            Phase::Review if self.is_reencryption_paused() => State::Paused,
            Phase::Review => State::Planning,
            Phase::Verify => State::Verifying,
            Phase::Change | Phase::Lead(_) if self.pause.is_some() && !self.is_busy() => {
                State::Paused
            }
            Phase::Change if self.rolling_back => State::RollingBack,
            Phase::Change | Phase::Lead(_) => State::Changing,
        }
    }

    /// A `reencrypt` pass does its work during the review phase. It counts as paused only once
    /// every unfinished master reports that it has paused.
    fn is_reencryption_paused(&self) -> bool {
        let mut due = self.masters().filter(|status| status.phase == NodePhase::Pending);
        self.pause.is_some() && due.all(|status| status.note.as_deref() == Some(PAUSED))
    }

    /// Whether a master is in the middle of its turn.
    pub fn is_busy(&self) -> bool {
        self.nodes
            .iter()
            .any(|status| matches!(status.phase, NodePhase::Running | NodePhase::Stuck))
    }
}

impl Review {
    /// What a rollout must find again, once the operator has confirmed its dry run.
    pub fn confirmed(&self) -> String {
        self.shown.clone().or(self.plan.clone()).unwrap_or_default()
    }
}

impl OutcomeReport {
    /// Stands for all the outcomes that a master could not check.
    pub fn unchecked(detail: String) -> Self {
        Self { outcome: "the change's `verify` list".into(), result: "not-seen".into(), detail }
    }
}
