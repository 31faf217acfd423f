//! What clients can do through one apiserver: recorded before it restarts, and verified afterwards.
//!
//! Nothing here is stored in the cluster. A token is issued without being kept, and the requests
//! that call webhooks are dry runs.

mod baseline;
mod probe;
mod selection;
#[cfg(test)]
mod tests;
mod webhooks;

use std::time::Duration;

use tokio::time::Instant;

use super::startup::Progress;
use crate::change::Guard;
use crate::protocol::run::baseline::Capability;

pub use baseline::record_baseline;
pub use probe::Apiserver;

pub const HEALTH_PATHS: [&str; 3] = ["/healthz", "/livez", "/readyz"];
/// A ready apiserver may still be filling a cache that its answer depends on.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(5);

/// How a capability that worked before the restart now fails.
#[derive(Debug, Clone, PartialEq)]
pub enum CapabilityLoss {
    /// The failure does harm for as long as it lasts, so the run fails at once.
    Dangerous(String),
    /// The apiserver refuses the request.
    Refused(String),
    /// There is no answer from the apiserver, or from the service behind it.
    Unanswered(String),
}

impl Capability {
    /// The guards that the operator can accept to say that losing this capability is intended.
    pub fn guards(&self) -> impl Iterator<Item = Guard> {
        let own: &[Guard] = match self {
            Self::SameData { .. } | Self::Webhooks(_) => &[],
            Self::SecretsDecrypt => &[Guard::Encryption],
            Self::OldToken { .. } | Self::NewToken { .. } => &[Guard::Tokens],
            Self::Kubelet { .. } => &[Guard::ClientCertificates, Guard::Authorization],
            Self::Refused { .. } => &[Guard::Authorization],
            Self::Proxies { .. } => &[Guard::ClientCertificates],
            Self::Listens { .. } => &[Guard::Addresses],
            Self::AnonymousHealth { .. } => &[Guard::AnonymousHealth],
        };
        own.iter().copied().chain([Guard::Clients, Guard::Storage])
    }

    /// Whether a revert may remove this capability, since the cluster worked without it before.
    pub fn may_be_reverted(&self) -> bool {
        matches!(self, Self::Listens { .. } | Self::AnonymousHealth { .. })
    }

    /// Whether checking it needs only this master and etcd. A rollback may depend on nothing else.
    pub fn is_local(&self) -> bool {
        !matches!(self, Self::Proxies { .. } | Self::Webhooks(_) | Self::NewToken { .. })
    }
}

/// Follows the capabilities of a restarted apiserver until all are back, or one is lost.
pub struct CapabilityWatch {
    /// How long a capability may go without an answer.
    timeout: Duration,
    refused_since: Option<Instant>,
    missing_since: Option<Instant>,
}

impl CapabilityWatch {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, refused_since: None, missing_since: None }
    }

    pub fn observe(&mut self, now: Instant, losses: &[CapabilityLoss]) -> Progress {
        let lasts = |since: &mut Option<Instant>, holds: bool, limit: Duration| {
            *since = holds.then(|| since.unwrap_or(now));
            since.is_some_and(|since| now - since >= limit)
        };
        let any = |kind: fn(&CapabilityLoss) -> bool| losses.iter().any(kind);
        let refused = any(|loss| matches!(loss, CapabilityLoss::Refused(_)));
        let lost = any(|loss| matches!(loss, CapabilityLoss::Dangerous(_)))
            | lasts(&mut self.refused_since, refused, REFUSAL_TIMEOUT)
            | lasts(&mut self.missing_since, !losses.is_empty(), self.timeout);
        let reasons: Vec<_> = losses.iter().map(CapabilityLoss::reason).collect();
        match reasons.first() {
            None => Progress::Done,
            Some(_) if lost => Progress::Failed(reasons.join("\n")),
            Some(reason) => Progress::Waiting(reason.to_string()),
        }
    }
}

impl CapabilityLoss {
    fn reason(&self) -> &str {
        let (Self::Dangerous(reason) | Self::Refused(reason) | Self::Unanswered(reason)) = self;
        reason
    }
}
