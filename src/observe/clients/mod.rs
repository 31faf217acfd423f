//! What clients can do through one apiserver: noted before it restarts, and proven afterwards.
//!
//! Nothing here is stored in the cluster. A token is issued without being kept, and the requests
//! that call webhooks are dry runs.

mod note;
mod probe;
mod selection;
#[cfg(test)]
mod tests;
mod webhooks;

use std::time::Duration;

use tokio::time::Instant;

use super::startup::Progress;
use crate::change::Guard;
use crate::protocol::run::baseline::Ability;

pub use note::note;
pub use probe::Apiserver;

pub const HEALTH_PATHS: [&str; 3] = ["/healthz", "/livez", "/readyz"];
/// A ready apiserver may still be filling a cache that its answer depends on.
const REFUSAL_GRACE: Duration = Duration::from_secs(5);

/// How an ability is missing.
#[derive(Debug, Clone, PartialEq)]
pub enum Loss {
    /// Each moment of it does harm.
    Dangerous(String),
    /// The apiserver says no.
    Refused(String),
    /// There is no answer, from it or from what is behind it.
    Unanswered(String),
}

impl Ability {
    /// The guards whose acceptance says that losing this is meant.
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

    /// Whether a revert may take it away, since the cluster did without it before.
    pub fn may_be_reverted(&self) -> bool {
        matches!(self, Self::Listens { .. } | Self::AnonymousHealth { .. })
    }

    /// Whether it takes nothing but this master and etcd, as a rollback must.
    pub fn is_local(&self) -> bool {
        !matches!(self, Self::Proxies { .. } | Self::Webhooks(_) | Self::NewToken { .. })
    }
}

/// Follows the abilities of a restarted apiserver until all are back, or one is lost.
pub struct Proof {
    /// How long an ability may go without an answer.
    timeout: Duration,
    refused_since: Option<Instant>,
    missing_since: Option<Instant>,
}

impl Proof {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, refused_since: None, missing_since: None }
    }

    pub fn observe(&mut self, now: Instant, losses: &[Loss]) -> Progress {
        let lasts = |since: &mut Option<Instant>, holds: bool, limit: Duration| {
            *since = holds.then(|| since.unwrap_or(now));
            since.is_some_and(|since| now - since >= limit)
        };
        let any = |kind: fn(&Loss) -> bool| losses.iter().any(kind);
        let refused = any(|loss| matches!(loss, Loss::Refused(_)));
        let lost = any(|loss| matches!(loss, Loss::Dangerous(_)))
            | lasts(&mut self.refused_since, refused, REFUSAL_GRACE)
            | lasts(&mut self.missing_since, !losses.is_empty(), self.timeout);
        let reasons: Vec<_> = losses.iter().map(Loss::reason).collect();
        match reasons.first() {
            None => Progress::Done,
            Some(_) if lost => Progress::Failed(reasons.join("\n")),
            Some(reason) => Progress::Waiting(reason.to_string()),
        }
    }
}

impl Loss {
    fn reason(&self) -> &str {
        let (Self::Dangerous(reason) | Self::Refused(reason) | Self::Unanswered(reason)) = self;
        reason
    }
}
