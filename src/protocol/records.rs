//! The records that masters share through etcd. These types are a stored format
//! (`docs/developers/formats.md`): a field may be added if it has a default, and none may change.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::drift_report::MasterReport;
use super::job_record::JobRecord;
use super::rollout::Rollouts;
use super::seal::UnsealError;
use crate::change::Component;

pub const PREFIX: &str = "/quorate/state/";
pub const LOCK: &str = "/quorate/state/lock";
pub const ROLLOUTS: &str = "/quorate/state/rollouts";
pub const EPOCH: &str = "/quorate/state/epoch";
/// Drift reports are encrypted, like rollout payloads.
pub const REPORTS: &str = "/quorate/state/report/";
/// Copies of records that could not be read.
pub const SET_ASIDE_PREFIX: &str = "/quorate/aside/";

/// A health proof is trusted over the mirror pods for as long as those may lag.
const PROOF_TTL: SignedDuration = SignedDuration::from_mins(3);

/// A run that wants the lock or has it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Claimant {
    pub node: String,
    /// The address by which the other masters know this node.
    pub address: Option<IpAddr>,
    pub run: String,
    pub change: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    #[serde(flatten)]
    pub who: Claimant,
    pub step: String,
    pub since: Timestamp,
    pub needs_person: bool,
}

/// A change that broke a master.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    #[serde(flatten)]
    pub who: Claimant,
    pub reason: String,
    pub at: Timestamp,
    /// This component crashed as leader with the change, so standbys that have it must revert it.
    #[serde(default, rename = "killsLeader", skip_serializing_if = "Option::is_none")]
    pub kills_leader: Option<Component>,
}

/// A master's own health, as it observed it when it released the lock.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HealthProof {
    pub node: String,
    pub address: Option<IpAddr>,
    pub at: Timestamp,
    pub healthy: BTreeSet<Component>,
    /// The keyed hashes of the changes that its processes run with.
    pub changes: BTreeSet<String>,
}

/// A master whose agent is alive.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AgentRegistration {
    pub node: String,
    pub address: Option<IpAddr>,
    pub version: String,
    /// The id of the key in its key file.
    #[serde(default, rename = "keyId", skip_serializing_if = "Option::is_none")]
    pub key_id: Option<String>,
    /// Its host runs an etcd member, and is no master.
    #[serde(default, rename = "etcdOnly", skip_serializing_if = "std::ops::Not::not")]
    pub etcd_only: bool,
}

/// A command's request that every agent report on its host. Each answers with a payload under `id`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Question {
    pub id: String,
    /// An agent ignores a topic that it does not know.
    pub topic: String,
}

/// An audit record of an operator bypassing the lock or repairing the records.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Override {
    /// `forced-release`, `forced-release-fenced`, `fenced`, `break-glass`, or the name of a
    /// `records` command.
    pub action: String,
    /// The run that the action applied to, if known.
    pub subject: Option<Claimant>,
    pub by: String,
    pub reason: String,
    pub at: Timestamp,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub enum Lock {
    #[default]
    Free,
    Held(Holder),
    /// Counts as held: it may be a master with another key or a newer quorate.
    Unreadable(String),
}

/// A record that cannot be read.
#[derive(Debug, Clone, PartialEq)]
pub struct UnreadableRecord {
    pub key: String,
    pub error: UnsealError,
}

/// All the records at one revision.
#[derive(Debug, Clone, Default)]
pub struct ClusterState {
    pub lock: Lock,
    /// Runs whose process is alive, in order of arrival.
    pub live_runs: Vec<Claimant>,
    /// Holders that lost the lock by force and may still act. They count as down.
    pub down: Vec<Claimant>,
    /// Indexed by the keyed hash of the change.
    pub failures: BTreeMap<String, Failure>,
    pub proofs: Vec<HealthProof>,
    /// Oldest first.
    pub overrides: Vec<Override>,
    pub agents: Vec<AgentRegistration>,
    pub reports: Vec<MasterReport>,
    pub questions: Vec<Question>,
    pub rollouts: Rollouts,
    /// Indexed by job name.
    pub jobs: BTreeMap<String, JobRecord>,
    /// Unreadable records. The fields above omit them, except that an unreadable down marker still
    /// counts in `down`.
    pub unreadable: Vec<UnreadableRecord>,
    /// etcd was restored from a snapshot, and no person has confirmed that yet.
    pub restored: bool,
    pub ever_restored: bool,
    /// The id of the key in this master's key file.
    pub key_id: String,
    pub trusts_replaced_key: bool,
}

/// One part of a transaction.
#[derive(Debug, Clone, PartialEq)]
pub enum Write {
    Lock(Holder),
    Unlock,
    RegisterRun { who: Claimant, lease: i64 },
    MarkDown(Claimant),
    ClearDown { node: String },
    RecordFailure { change: String, failure: Failure },
    ClearFailure { change: String },
    PublishProof(HealthProof),
    RecordOverride(Override),
    DeleteOverride(Override),
    RegisterAgent { who: AgentRegistration, lease: i64 },
    Report { report: MasterReport, lease: i64 },
    Ask { question: Question, lease: i64 },
    Rollouts(Rollouts),
    Job { name: String, shared: Box<JobRecord> },
    SetAside { key: String },
}

impl Claimant {
    pub fn unknown(node: &str, address: Option<IpAddr>) -> Self {
        Self { node: node.into(), address, run: "unknown".into(), change: "unknown".into() }
    }
}

impl UnreadableRecord {
    pub fn of(key: &str) -> impl FnOnce(UnsealError) -> Self {
        move |flaw| Self { key: key.into(), error: flaw }
    }

    /// The part of the key after `kind/`, if this is a record of that kind.
    pub fn name_if_kind(&self, kind: &str) -> Option<&str> {
        self.key.strip_prefix(PREFIX)?.strip_prefix(kind)?.strip_prefix('/')
    }

    pub fn advice(&self) -> String {
        let first = match self.error {
            UnsealError::Missing | UnsealError::Malformed => "To continue",
            UnsealError::Format(_) | UnsealError::Body(_) => "Upgrade quorate here. To continue",
            UnsealError::Seal => {
                "Check that every master has the same key file. If the key was replaced, start \
                 the agent on a master that had the old one, or run `quorate records rekey \
                 --old-key FILE --reason TEXT`. To continue"
            }
        };
        format!("{first} without it, run `quorate records set-aside {} --reason TEXT`.", self.key)
    }
}

impl fmt::Display for UnreadableRecord {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.key, self.error)
    }
}

impl Serialize for UnreadableRecord {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl ClusterState {
    pub fn unreadable_record(&self, key: &str) -> Option<&UnreadableRecord> {
        self.unreadable.iter().find(|rejected| rejected.key == key)
    }

    fn require_readable(&self, key: &str) -> Result<(), RecordError> {
        self.unreadable_record(key).map_or(Ok(()), |rejected| Err(rejected.clone().into()))
    }

    /// For callers that must not mistake an unreadable record for an empty one.
    pub fn readable_rollouts(&self) -> Result<&Rollouts, RecordError> {
        self.require_readable(ROLLOUTS).map(|()| &self.rollouts)
    }

    /// Fails unless the record may be acted on or rewritten. If the epoch is unreadable, a restore
    /// from a snapshot cannot be ruled out.
    pub fn require_current(&self, key: &str) -> Result<(), RecordError> {
        self.require_readable(key)?;
        self.require_readable(EPOCH)?;
        if self.restored { Err(RecordError::Restored) } else { Ok(()) }
    }

    pub fn current_rollouts(&self) -> Result<&Rollouts, RecordError> {
        self.require_current(ROLLOUTS).map(|()| &self.rollouts)
    }

    /// The recorded failure of a change. An unreadable failure record counts too, and one sealed
    /// with another key counts for every change, since its keyed hash cannot be matched.
    pub fn failure(&self, change: &str) -> Option<Failure> {
        let may_be_it = |rejected: &&UnreadableRecord| {
            let name = rejected.name_if_kind("failed");
            name.is_some_and(|name| name == change || rejected.error == UnsealError::Seal)
        };
        let placeholder = |rejected: &UnreadableRecord| Failure {
            who: Claimant::unknown("some master", None),
            reason: RecordError::from(rejected.clone()).to_string(),
            at: Timestamp::UNIX_EPOCH,
            kills_leader: None,
        };
        let unreadable = || self.unreadable.iter().find(may_be_it).map(placeholder);
        self.failures.get(change).cloned().or_else(unreadable)
    }

    /// The masters whose running agent appears to use a different key.
    pub fn unreadable_agents(&self) -> Vec<&str> {
        let other_key =
            self.unreadable.iter().filter(|rejected| rejected.error == UnsealError::Seal);
        other_key.filter_map(|rejected| rejected.name_if_kind("agent")).collect()
    }

    pub fn unreadable_down_marker(&self, node: &str) -> Option<&UnreadableRecord> {
        self.unreadable.iter().find(|rejected| rejected.name_if_kind("down") == Some(node))
    }

    pub fn is_run_alive(&self, run: &str) -> bool {
        self.live_runs.iter().any(|who| who.run == run)
    }

    pub fn has_agent(&self, node: &str) -> bool {
        self.agents.iter().any(|agent| agent.node == node)
    }

    /// The runs that are waiting for the lock, in order of arrival.
    pub fn waiters(&self) -> impl Iterator<Item = &Claimant> {
        self.live_runs
            .iter()
            .filter(|who| !matches!(&self.lock, Lock::Held(h) if h.who.run == who.run))
    }

    pub fn is_marked_down(&self, address: Option<IpAddr>, name: &str) -> bool {
        self.down
            .iter()
            .any(|who| who.node == name || (address.is_some() && who.address == address))
    }

    pub fn fresh_proof(&self, address: IpAddr, now: Timestamp) -> Option<&HealthProof> {
        self.proof_of(address).filter(|proof| now.duration_since(proof.at).abs() < PROOF_TTL)
    }

    pub fn proof_of(&self, address: IpAddr) -> Option<&HealthProof> {
        self.proofs
            .iter()
            .filter(|proof| proof.address == Some(address))
            .max_by_key(|proof| proof.at)
    }
}

/// Why a record may not be acted on.
#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("cannot read {}\n{}", .0, .0.advice())]
    Unreadable(UnreadableRecord),
    #[error(
        "etcd has been restored from a snapshot, so quorate's records there are out of date\n\
         Rollouts, one-master jobs and drift repair are on hold. Check `quorate drift` on each \
         master, then run `quorate records confirm-restore --reason TEXT`."
    )]
    Restored,
}

impl From<UnreadableRecord> for RecordError {
    fn from(rejected: UnreadableRecord) -> Self {
        Self::Unreadable(rejected)
    }
}
