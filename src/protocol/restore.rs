//! Noticing that etcd has been restored from a snapshot, and making its old records harmless.
//!
//! Each entry in etcd's raft log raises the revision by one at most, so the index's lead over the
//! revision never shrinks. A restore keeps or bumps the revision and starts the log again, and the
//! lead drops by the whole length of the log. Ids may stay the same, and no master need have seen
//! what came after the snapshot.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::job_record::Switch;
use super::records::ClusterState;
use super::rollout::{End, NodePhase, Phase};

/// The fault of a rollout that was under way when the snapshot was taken.
pub const INTERRUPTED: &str = "etcd was restored from a snapshot that was taken during this \
    rollout, so it does not go on. `quorate history` on each master shows what it did there.";

/// One unbroken history of etcd. It is a stored format (`docs/formats.md`).
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Epoch {
    pub began: Timestamp,
    /// The raft index led the revision by at least this much when the epoch began.
    pub least_lead: i64,
    /// Goes into each seal, since the places of records repeat after a restore. Empty before one.
    pub salt: String,
    /// They still open records, until each one has been sealed anew.
    pub former_salts: Vec<String>,
    /// The epoch has ended, and no person has confirmed that yet.
    pub restored: bool,
}

impl Epoch {
    pub fn new(began: Timestamp, least_lead: i64, salt: String) -> Self {
        Self { began, least_lead, salt, former_salts: Vec::new(), restored: false }
    }

    pub fn salts(&self) -> impl Iterator<Item = &String> {
        [&self.salt].into_iter().chain(&self.former_salts)
    }

    pub fn salted_anew(&self, now: Timestamp) -> Self {
        let former_salts = self.salts().cloned().collect();
        Self { salt: now.to_string(), former_salts, ..self.clone() }
    }
}

/// Takes out of restored records whatever an agent would act on.
pub fn disarm(cluster_state: &mut ClusterState) {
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
            (status.mark, status.note) = (NodePhase::Done, None);
        }
    }
    // A later `--retry` may have got the change through.
    cluster_state.failures.values_mut().for_each(|failure| failure.kills_leader = None);
    // The diaries have any later `suspend` or `resume`, and fill in a switch that is blank.
    for job in cluster_state.jobs.values_mut() {
        (job.claim, job.switch) = (None, Switch::default());
    }
}
