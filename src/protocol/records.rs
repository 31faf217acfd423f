//! The records that masters share through etcd. These types are a stored format
//! (`docs/developers/formats.md`): a field may be added if it has a default, and none may change.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::drift_report::MasterReport;
use super::job_record::Shared;
use super::rollout::Rollouts;
use super::seal::Flaw;
use crate::change::Component;

pub const PREFIX: &str = "/quorate/state/";
pub const LOCK: &str = "/quorate/state/lock";
pub const ROLLOUTS: &str = "/quorate/state/rollouts";
pub const EPOCH: &str = "/quorate/state/epoch";
/// Drift reports are encrypted, like rollout payloads.
pub const REPORTS: &str = "/quorate/state/report/";
/// Copies of records that could not be read.
pub const ASIDE: &str = "/quorate/aside/";

/// A health proof is trusted over the mirror pods for as long as those may lag.
const PROOF_LIFE: SignedDuration = SignedDuration::from_mins(3);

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
pub struct Proof {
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
pub struct Rejected {
    pub key: String,
    pub flaw: Flaw,
}

/// All the records at one revision.
#[derive(Debug, Clone, Default)]
pub struct ClusterState {
    pub lock: Lock,
    /// Runs whose process is alive, in order of arrival.
    pub present: Vec<Claimant>,
    /// Holders that lost the lock by force and may still act. They count as down.
    pub down: Vec<Claimant>,
    /// Indexed by the keyed hash of the change.
    pub failures: BTreeMap<String, Failure>,
    pub proofs: Vec<Proof>,
    /// Oldest first.
    pub overrides: Vec<Override>,
    pub agents: Vec<AgentRegistration>,
    pub reports: Vec<MasterReport>,
    pub rollouts: Rollouts,
    /// Indexed by job name.
    pub jobs: BTreeMap<String, Shared>,
    /// Unreadable records. The fields above omit them, except that an unreadable down marker still
    /// counts in `down`.
    pub rejected: Vec<Rejected>,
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
    Present { who: Claimant, lease: i64 },
    Down(Claimant),
    Up { node: String },
    Fail { change: String, failure: Failure },
    Forgive { change: String },
    Prove(Proof),
    Record(Override),
    Forget(Override),
    Attend { who: AgentRegistration, lease: i64 },
    Report { report: MasterReport, lease: i64 },
    Rollouts(Rollouts),
    Job { name: String, shared: Box<Shared> },
    SetAside { key: String },
}

impl Claimant {
    pub fn unknown(node: &str, address: Option<IpAddr>) -> Self {
        Self { node: node.into(), address, run: "unknown".into(), change: "unknown".into() }
    }
}

impl Rejected {
    pub fn of(key: &str) -> impl FnOnce(Flaw) -> Self {
        move |flaw| Self { key: key.into(), flaw }
    }

    /// The part of the key after `kind/`, if this is a record of that kind.
    pub fn name_as(&self, kind: &str) -> Option<&str> {
        self.key.strip_prefix(PREFIX)?.strip_prefix(kind)?.strip_prefix('/')
    }

    pub fn cure(&self) -> String {
        let first = match self.flaw {
            Flaw::Missing | Flaw::Garbled => "To continue",
            Flaw::Format(_) | Flaw::Body(_) => "Upgrade quorate here. To continue",
            Flaw::Seal => {
                "Check that every master has the same key file. If the key was replaced, start \
                 the agent on a master that had the old one, or run `quorate records rekey \
                 --old-key FILE --reason TEXT`. To continue"
            }
        };
        format!("{first} without it, run `quorate records set-aside {} --reason TEXT`.", self.key)
    }
}

impl fmt::Display for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.key, self.flaw)
    }
}

impl Serialize for Rejected {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl ClusterState {
    pub fn rejection(&self, key: &str) -> Option<&Rejected> {
        self.rejected.iter().find(|rejected| rejected.key == key)
    }

    fn require_readable(&self, key: &str) -> Result<(), RecordError> {
        self.rejection(key).map_or(Ok(()), |rejected| Err(rejected.clone().into()))
    }

    /// For callers that must not mistake an unreadable record for an empty one.
    pub fn known_rollouts(&self) -> Result<&Rollouts, RecordError> {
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
        let may_be_it = |rejected: &&Rejected| {
            let name = rejected.name_as("failed");
            name.is_some_and(|name| name == change || rejected.flaw == Flaw::Seal)
        };
        let placeholder = |rejected: &Rejected| Failure {
            who: Claimant::unknown("some master", None),
            reason: RecordError::from(rejected.clone()).to_string(),
            at: Timestamp::UNIX_EPOCH,
            kills_leader: None,
        };
        let unreadable = || self.rejected.iter().find(may_be_it).map(placeholder);
        self.failures.get(change).cloned().or_else(unreadable)
    }

    /// The masters whose running agent appears to use a different key.
    pub fn unreadable_agents(&self) -> Vec<&str> {
        let other_key = self.rejected.iter().filter(|rejected| rejected.flaw == Flaw::Seal);
        other_key.filter_map(|rejected| rejected.name_as("agent")).collect()
    }

    pub fn unreadable_marker(&self, node: &str) -> Option<&Rejected> {
        self.rejected.iter().find(|rejected| rejected.name_as("down") == Some(node))
    }

    pub fn is_present(&self, run: &str) -> bool {
        self.present.iter().any(|who| who.run == run)
    }

    pub fn has_agent(&self, node: &str) -> bool {
        self.agents.iter().any(|agent| agent.node == node)
    }

    /// The runs that are waiting for the lock, in order of arrival.
    pub fn waiters(&self) -> impl Iterator<Item = &Claimant> {
        self.present
            .iter()
            .filter(|who| !matches!(&self.lock, Lock::Held(h) if h.who.run == who.run))
    }

    pub fn is_marked_down(&self, address: Option<IpAddr>, name: &str) -> bool {
        self.down
            .iter()
            .any(|who| who.node == name || (address.is_some() && who.address == address))
    }

    pub fn fresh_proof(&self, address: IpAddr, now: Timestamp) -> Option<&Proof> {
        self.proof_of(address).filter(|proof| now.duration_since(proof.at).abs() < PROOF_LIFE)
    }

    pub fn proof_of(&self, address: IpAddr) -> Option<&Proof> {
        self.proofs
            .iter()
            .filter(|proof| proof.address == Some(address))
            .max_by_key(|proof| proof.at)
    }
}

/// Why a record may not be acted on.
#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("cannot read {}\n{}", .0, .0.cure())]
    Unreadable(Rejected),
    #[error(
        "etcd has been restored from a snapshot, so quorate's records there are out of date\n\
         Rollouts, one-master jobs and drift repair are on hold. Check `quorate drift` on each \
         master, then run `quorate records confirm-restore --reason TEXT`."
    )]
    Restored,
}

impl From<Rejected> for RecordError {
    fn from(rejected: Rejected) -> Self {
        Self::Unreadable(rejected)
    }
}
