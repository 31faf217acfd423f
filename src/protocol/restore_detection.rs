//! Noticing that etcd has been restored from a snapshot, and making its old records harmless.
//!
//! Each entry in etcd's raft log raises the revision by at most one, so the raft index minus the
//! revision (the "lead") never shrinks. A restore keeps or bumps the revision and starts a new log,
//! so the lead drops by the length of the old log. Other signs are unreliable: ids may stay the
//! same, and it may be that no master saw anything newer than the snapshot.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::job_record::Suspension;
use super::records::ClusterState;
use super::rollout::{End, NodePhase, Phase};

/// The failure message of a rollout that was in progress when the snapshot was taken.
pub const INTERRUPTED: &str = "etcd was restored from a snapshot that was taken during this \
    rollout, so it was stopped. `quorate history` on each master shows what it did there.";

/// A period of etcd's history with no restore in it. It is a stored format
/// (`docs/developers/formats.md`).
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Epoch {
    pub began: Timestamp,
    /// The raft index led the revision by at least this much when the epoch began.
    #[serde(rename = "leastLead")]
    pub min_index_lead: i64,
    /// Mixed into each seal, because revisions repeat after a restore. Empty until the first
    /// restore.
    pub salt: String,
    /// Previous salts, which still open records until all have been resealed.
    pub former_salts: Vec<String>,
    /// A restore has ended this epoch, and no operator has confirmed that yet.
    pub restored: bool,
}

impl Epoch {
    pub fn new(began: Timestamp, least_lead: i64, salt: String) -> Self {
        Self { began, min_index_lead: least_lead, salt, former_salts: Vec::new(), restored: false }
    }

    pub fn salts(&self) -> impl Iterator<Item = &String> {
        [&self.salt].into_iter().chain(&self.former_salts)
    }

    pub fn with_new_salt(&self, now: Timestamp) -> Self {
        let former_salts = self.salts().cloned().collect();
        Self { salt: now.to_string(), former_salts, ..self.clone() }
    }
}

/// Removes from restored records everything that an agent would act on.
pub fn cancel_pending_work(cluster_state: &mut ClusterState) {
    for rollout in &mut cluster_state.rollouts.recent {
        rollout.phase = Phase::Ended(match rollout.phase {
            Phase::Ended(_) => continue,
            Phase::Outcomes => End::Done,
            _ if rollout.options.dry_run => End::Refused,
            _ => End::Abandoned,
        });
        if rollout.phase != Phase::Ended(End::Done) {
            rollout.fault = Some(INTERRUPTED.into());
        }
        for status in &mut rollout.nodes {
            (status.phase, status.note) = (NodePhase::Done, None);
        }
    }
    // A `--retry` after the snapshot may have applied the change successfully.
    cluster_state.failures.values_mut().for_each(|failure| failure.kills_leader = None);
    // Each master's job state has any later `suspend` or `resume`, and refills a blank one here.
    for job in cluster_state.jobs.values_mut() {
        (job.claim, job.suspension) = (None, Suspension::default());
    }
}
