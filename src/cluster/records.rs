//! What masters tell each other through etcd. These types are a stored format (`docs/formats.md`):
//! a field may be added if it has a default, and none may change.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::jobs::Shared;
use super::rollout::Rollouts;
use crate::change::Component;

/// A proof stands in for mirror pods for as long as they may lag.
const PROOF_LIFE: SignedDuration = SignedDuration::from_mins(3);

/// A run that wants the lock or has it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Claimant {
    pub node: String,
    /// As its peers know it.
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
    /// A copy with the change died as the leader, so the masters that stand by with it give it up.
    #[serde(default, rename = "killsLeader", skip_serializing_if = "Option::is_none")]
    pub kills_leader: Option<Component>,
}

/// What a master saw of itself as it released the lock.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Proof {
    pub node: String,
    pub address: Option<IpAddr>,
    pub at: Timestamp,
    pub healthy: BTreeSet<Component>,
    /// The pseudonyms of the changes that its processes run with.
    pub changes: BTreeSet<String>,
}

/// A master whose agent is alive.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attendant {
    pub node: String,
    pub address: Option<IpAddr>,
    pub version: String,
}

/// A person going around the lock.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Override {
    /// `forced-release`, `forced-release-fenced`, `fenced` or `break-glass`.
    pub action: String,
    /// The run that it was done to, if that is known.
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

/// All the records at one revision.
#[derive(Debug, Clone, Default)]
pub struct Board {
    pub lock: Lock,
    /// Runs whose process is alive, in the order in which they came.
    pub present: Vec<Claimant>,
    /// Holders that lost the lock by force and may still act. They count as down.
    pub down: Vec<Claimant>,
    /// By the pseudonym of the change.
    pub failures: BTreeMap<String, Failure>,
    pub proofs: Vec<Proof>,
    /// Oldest first.
    pub overrides: Vec<Override>,
    pub agents: Vec<Attendant>,
    pub rollouts: Rollouts,
    /// By name.
    pub jobs: BTreeMap<String, Shared>,
    /// Keys that were ignored, each with the reason.
    pub rejected: Vec<String>,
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
    Attend { who: Attendant, lease: i64 },
    Rollouts(Rollouts),
    Job { name: String, shared: Box<Shared> },
}

impl Board {
    pub fn is_present(&self, run: &str) -> bool {
        self.present.iter().any(|who| who.run == run)
    }

    pub fn has_agent(&self, node: &str) -> bool {
        self.agents.iter().any(|agent| agent.node == node)
    }

    /// Those in the queue, in order of arrival.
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
