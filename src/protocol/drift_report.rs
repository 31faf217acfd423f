//! The drift report that each agent publishes about its master. These types are a stored format
//! (`docs/developers/formats.md`): a field may be added if it has a default, and none may change.

use serde::{Deserialize, Serialize};

use crate::plan::desired::Author;
use crate::plan::drift::Drift;

/// The report is attached to the agent's etcd lease, so it disappears when the agent does.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct MasterReport {
    pub node: String,
    /// The `Rollouts::report_version` that the master was compared with.
    #[serde(rename = "record")]
    pub record_version: String,
    pub changes: Vec<ChangeStatus>,
    /// The most recent runs that were not part of a rollout, oldest first.
    pub runs: Vec<RunReport>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ChangeStatus {
    #[serde(flatten)]
    pub drift: Drift,
    /// The whole change comes from the cluster's record, and none of it from a local `apply`.
    pub rolled_out: bool,
    pub set: Option<String>,
    #[serde(flatten)]
    pub author: Author,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RunReport {
    pub run: String,
    pub action: String,
    pub change: String,
    pub outcome: String,
    #[serde(flatten)]
    pub author: Author,
    /// Secrets are masked.
    pub diff: String,
}
