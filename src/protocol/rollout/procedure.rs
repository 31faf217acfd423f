//! What a rollout can do besides a change. A procedure replaces keys or certificates, which belong to
//! the installer, so it is not recorded among the changes in force. It is a stored format
//! (`docs/developers/formats.md`).

use serde::{Deserialize, Serialize};

use super::PassSummary;
use crate::protocol::run::goal::{JobAction, SigningKeyStep};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Procedure {
    RotateSigningKey,
    DropOldSigningKeys,
    RenewCertificates,
    AddNames(Vec<String>),
}

impl Procedure {
    pub fn name(&self) -> &'static str {
        match self {
            Self::RotateSigningKey => "rotate-service-account-key",
            Self::DropOldSigningKeys => "drop-old-service-account-keys",
            Self::RenewCertificates => "certs-renew",
            Self::AddNames(_) => "certs-add-name",
        }
    }

    pub fn passes(&self) -> Vec<PassSummary> {
        let names: &[&str] = match self {
            Self::RotateSigningKey => &["trust", "sign"],
            Self::DropOldSigningKeys => &["drop", "reseal"],
            Self::RenewCertificates => &["renew"],
            Self::AddNames(_) => &["reissue"],
        };
        names.iter().map(|&name| PassSummary { name: name.into(), irreversible: true }).collect()
    }

    /// What each master's run does in this pass. `None` for the pass that reseals the records.
    pub fn action(&self, pass: usize) -> Option<JobAction> {
        let signing_key = |step| Some(JobAction::SigningKey { step });
        match (self, pass) {
            (Self::RotateSigningKey, 0) => signing_key(SigningKeyStep::Trust),
            (Self::RotateSigningKey, _) => signing_key(SigningKeyStep::Sign),
            (Self::DropOldSigningKeys, 0) => signing_key(SigningKeyStep::DropOld),
            (Self::DropOldSigningKeys, _) => None,
            (Self::RenewCertificates, _) => Some(JobAction::RenewCertificates),
            (Self::AddNames(names), _) => Some(JobAction::AddNames { names: names.clone() }),
        }
    }
}
