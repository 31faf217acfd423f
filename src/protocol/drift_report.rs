//! What each agent tells the others of its master's changes. These types are a stored format
//! (`docs/formats.md`): a field may be added if it has a default, and none may change.

use serde::{Deserialize, Serialize};

use crate::plan::desired::Author;
use crate::plan::drift::Drift;

/// It lives on the agent's lease, so a master that is gone leaves none.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct MasterReport {
    pub node: String,
    /// The version of the cluster's record that the master was compared with, and the last rollout.
    pub record: String,
    pub changes: Vec<ChangeStatus>,
    /// The newest of those that were no part of a rollout, oldest first.
    pub runs: Vec<RunReport>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ChangeStatus {
    #[serde(flatten)]
    pub drift: Drift,
    /// All of it comes from the cluster's record, and none from an `apply` on this master.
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
    /// With secrets masked.
    pub diff: String,
}
