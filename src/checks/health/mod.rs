//! Turns observations into a verdict for each health check. Nothing here does I/O.

mod backup;
mod components;
mod drift;
mod etcd;
mod host;
mod nodes;
#[cfg(test)]
pub mod tests;

use serde::Serialize;

use super::{Check, CheckId, Verdict};
use crate::observe::control_plane::{MasterView, Observations};

pub use backup::format_age;
pub use components::mirror_of;
pub use drift::compare_masters;
pub use etcd::{NEAR_QUOTA, format_size};
pub use host::{EXPIRY_WARNING, duplicate_manifests};

/// A check of one master, or of the cluster.
#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    pub master: Option<String>,
    #[serde(flatten)]
    pub check: Check,
}

pub fn evaluate(observed: &Observations) -> Vec<Finding> {
    if observed.host.runs_only_etcd {
        let own = [
            components::lock(&observed.cluster_state, observed.at).cluster_wide(),
            host::disks(&observed.host.disks).on(&observed.masters[0]),
        ];
        return etcd::evaluate(observed)
            .into_iter()
            .chain(own)
            .chain(backup::evaluate(observed))
            .collect();
    }
    [
        nodes::evaluate,
        etcd::evaluate,
        components::evaluate,
        drift::evaluate,
        host::evaluate,
        backup::evaluate,
    ]
    .iter()
    .flat_map(|judge| judge(observed))
    .collect()
}

impl Check {
    fn pass(id: impl Into<CheckId>, summary: impl Into<String>) -> Self {
        Self::new(id, Verdict::Pass, summary)
    }

    /// The reason may have several lines.
    fn with_reason(id: impl Into<CheckId>, verdict: Verdict, summary: &str, reason: &str) -> Self {
        Self::new(id, verdict, summary).evidence(reason.lines().map(Into::into))
    }

    fn on(self, master: &MasterView) -> Finding {
        Finding { master: Some(master.name.clone()), check: self }
    }

    fn cluster_wide(self) -> Finding {
        Finding { master: None, check: self }
    }
}

fn api_unavailable(id: impl Into<CheckId>, what: &str, reason: &str) -> Check {
    Check::with_reason(id, Verdict::Unknown, &format!("{what} cannot be read"), reason)
        .next("Bring the API back first.")
}
