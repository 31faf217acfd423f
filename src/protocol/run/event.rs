//! What a journal holds. These types are a stored format (`docs/developers/formats.md`): a field
//! may be added if it has a default, and none may change.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::baseline::{Capability, Endpoint, OldInstances, PeerConnections, ProcessIdentity};
use super::goal::Goal;
use crate::change::{Component, Guard};
use crate::plan::footprint::Footprint;
use crate::plan::service::ServiceRestart;
use crate::plan::{Expectation, PermissionEdit, Reload, Stage, StoredEntry};
use crate::protocol::records::RecordError;

pub const FORMAT: u32 = 1;

/// A journal's first line.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Start {
    pub format: u32,
    pub run: String,
    /// Orders this node's runs, whatever its clock does.
    pub sequence: u64,
    pub at: Timestamp,
    pub node: String,
    pub user: String,
    pub boot: String,
    pub goal: Goal,
    #[serde(rename = "consent")]
    pub options: RunOptions,
    /// Runs that needed a person, whose lock and stopped agents this run takes over; newest first.
    pub inherits: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "part")]
    pub rollout_position: Option<RolloutPosition>,
}

/// A run's place in a rollout.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RolloutPosition {
    pub rollout: String,
    pub round: u32,
    /// The pass of the change that the run applies or reverts.
    pub pass: usize,
    pub irreversible: bool,
}

/// What the operator agreed to.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RunOptions {
    /// The digest of the plan that was reviewed.
    pub expect: Option<String>,
    /// As `expect`, for a rollout, whose record has only the keyed hash of that digest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expect_keyed: Option<String>,
    /// The failed run that `--retry` overrides. A failure recorded while this run waits still
    /// counts.
    pub retry: Option<String>,
    pub allow_outage: bool,
    /// The reason given with `--break-glass`.
    pub break_glass: Option<String>,
    /// A rollout is undoing a failed change, which may be crashing every other copy too.
    pub after_failure: bool,
    /// From `--accept`, and from the change's own `accept`.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub accept: BTreeSet<Guard>,
    /// The run is part of a rollout's rollback.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rolling_back: bool,
    /// From `--reason`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

/// Each journal line after the first.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub at: Timestamp,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub enum Event {
    Began {
        step: Step,
    },
    Done {
        step: Step,
    },
    Failed {
        step: Step,
        fault: Fault,
    },
    /// etcd could not give a lock, and the run continues under `--break-glass`.
    Unlocked,
    /// The run gave up, and found that its lock had been released by force.
    LockLost,
    /// The backups are on disk.
    Planned(Box<Planned>),
    /// The host agents as found, before the first is stopped.
    Agents {
        units: Vec<Unit>,
    },
    /// The files are about to be written. `outgoing` has the log directory of each pod that is to
    /// be replaced, whose crashes are not the new pod's.
    Writing {
        outgoing: BTreeMap<Component, String>,
    },
    /// For the rest of this attempt, none of these counts as evidence of the new configuration.
    #[serde(rename = "retiring")]
    ReplacingInstances(OldInstances),
    /// The run is about to stop processes.
    Disrupting,
    RestartingKubelet,
    #[serde(rename_all = "camelCase")]
    Resumed {
        direction: Direction,
        boot: String,
        user: String,
        allow_outage: bool,
    },
    /// The results of the change's `verify` list, recorded after the run ended.
    Outcomes {
        outcomes: Vec<OutcomeResult>,
    },
    /// The run's change is gone already, so it is no longer watched for drift.
    Withdrawn {
        user: String,
    },
    /// The master had nothing to change. The run only records what should be in force, and ends.
    Recorded {
        footprints: BTreeMap<String, Footprint>,
    },
    /// A verified snapshot of etcd is on disk.
    Snapshot {
        path: PathBuf,
    },
    /// A job's command is about to be launched. It is never launched twice.
    #[serde(rename = "working")]
    CommandStarting,
    /// The job's command has ended, and the backups hold what it wrote.
    #[serde(rename = "worked")]
    CommandEnded {
        failure: Option<String>,
    },
    Rebooting,
    /// The Node is about to be cordoned.
    Cordoning(Cordon),
    /// The master is about to be taken out of its load balancer.
    #[serde(rename = "taking-out")]
    LeavingBalancer,
    /// A rollout's rollback could not put the master back into its load balancer, and continued.
    #[serde(rename = "left-out")]
    LeftOutOfBalancer,
    /// An etcd member was defragmented. The database sizes are in bytes.
    Defragmented {
        member: String,
        before: i64,
        after: i64,
    },
}

/// The Node as a run found it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cordon {
    pub was_cordoned: bool,
    pub was_ready: bool,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Step {
    Lock,
    Check,
    BackUp,
    StopAgents,
    Drain,
    TakeOut,
    Write,
    Restart,
    Verify,
    Uncordon,
    RestoreAgents,
    PutBack,
    VerifyNode,
    /// Leaves the node safe for a person: agents stopped, the lock kept and marked.
    Hold,
    Release,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Direction {
    Forward,
    Undo,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub cause: Cause,
    pub message: String,
    /// Not stored in the journal, so only the process that found the fault has it.
    #[serde(skip)]
    pub culprit: Option<Culprit>,
}

/// The restarted component that a fault is about.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Culprit {
    /// Its new process has exited, or does not work.
    Process(Component),
    /// Each copy that wins its election stops.
    Leader(Component),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    /// A check refused the run.
    Refused,
    LockBusy,
    Cancelled,
    /// Under the lock there was nothing left to do.
    #[serde(rename = "moot")]
    NothingToDo,
    /// The node did not come up as intended.
    #[serde(rename = "broke")]
    Unhealthy,
    /// The node came up, and then a health gate failed.
    #[serde(rename = "gated")]
    GateFailed,
    Error,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Planned {
    pub digest: String,
    pub files: Vec<Backup>,
    pub expects: Vec<Expectation>,
    pub restarts: BTreeSet<Component>,
    pub disrupts: BTreeSet<Component>,
    /// The components that were healthy before the run.
    #[serde(rename = "sound")]
    pub healthy_before: BTreeSet<Component>,
    /// The components that must be healthy before the lock is released. Others may stay broken.
    pub required: BTreeSet<Component>,
    #[serde(rename = "side")]
    pub side_files: Vec<SideBackup>,
    /// If this is empty, the whole run is one stage.
    pub stages: Vec<Stage>,
    #[serde(rename = "replaces")]
    pub pod_replacements: BTreeSet<Component>,
    #[serde(rename = "renews")]
    pub forced_restarts: BTreeSet<Component>,
    /// Each component's process before anything was changed.
    #[serde(rename = "found")]
    pub original_processes: BTreeMap<Component, OriginalProcess>,
    /// What worked through the apiserver, and must work again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clients: Vec<Capability>,
    /// The peers that the etcd member had, and must have again.
    #[serde(default, skip_serializing_if = "PeerConnections::is_empty")]
    #[serde(rename = "etcd_links")]
    pub etcd_peer_connections: PeerConnections,
    /// The addresses that clients share, which must work again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub endpoints: Vec<Endpoint>,
    /// The probes, by component and kind, that already failed although the component worked.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub failing_probes: BTreeSet<(Component, String)>,
    /// The servers of each additional etcd cluster whose local member served, and must serve again.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[serde(rename = "second_etcds")]
    pub additional_etcds: BTreeSet<String>,
    /// The other static pod containers that ran before a certificate renewal, as `POD/CONTAINER`.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub other_containers: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub drains: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[serde(rename = "takes_out")]
    pub leaves_balancer: bool,
    /// The Node was Ready before a job's command or the kubelet's restart, and must be Ready after.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub node_ready: bool,
    /// The kubelet answered through the API before its restart, and must answer again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub kubelet_answered: bool,
    /// The restarted components that systemd runs.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub services: BTreeMap<Component, ServiceRestart>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reloads: Vec<Reload>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub permissions: Vec<PermissionEdit>,
    /// Indexed by change name. Absent in journals written by 0.2.0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub footprints: Option<BTreeMap<String, Footprint>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OriginalProcess {
    pub process: ProcessIdentity,
    /// Its pod's uid.
    pub pod: Option<String>,
}

/// A side file before and after the run. `None` means that the path does not exist.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SideBackup {
    pub path: PathBuf,
    pub before: Option<StoredEntry>,
    pub after: Option<StoredEntry>,
    pub secret: bool,
    pub readers: BTreeSet<Component>,
}

/// The SHA-256 of both versions of a file. The contents are stored beside the journal.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Backup {
    pub path: PathBuf,
    pub before: String,
    pub after: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Unit {
    pub name: String,
    pub running: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OutcomeResult {
    pub outcome: String,
    pub result: Observed,
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Observed {
    Seen,
    NotSeen,
    Skipped,
}

impl Planned {
    /// Whether the apiserver ends up with other settings, by a restart or a reload.
    pub fn changes_apiserver(&self) -> bool {
        self.restarts.contains(&Component::Apiserver) || !self.reloads.is_empty()
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.files
            .iter()
            .map(|file| &file.path)
            .chain(self.side_files.iter().map(|file| &file.path))
    }
}

impl Step {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The step's name as the lock, the log and `status` show it.
    pub fn label(self, direction: Direction) -> String {
        match direction {
            Direction::Undo if self < Self::Hold => format!("undo-{}", self.name()),
            _ => self.name().into(),
        }
    }
}

impl Direction {
    pub fn pick<T>(self, before: T, after: T) -> T {
        match self {
            Self::Forward => after,
            Self::Undo => before,
        }
    }
}

impl Fault {
    /// Whether the change itself is to blame, so that the failure is shared with the other masters.
    pub fn is_shared(&self) -> bool {
        matches!(self.cause, Cause::Unhealthy | Cause::GateFailed)
    }

    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into(), culprit: None }
    }

    pub fn refusal(message: impl Into<String>) -> Self {
        Self::new(Cause::Refused, message)
    }

    pub fn blaming(self, culprit: Culprit) -> Self {
        Self { culprit: Some(culprit), ..self }
    }
}

impl From<RecordError> for Fault {
    fn from(error: RecordError) -> Self {
        Self::refusal(error.to_string())
    }
}
