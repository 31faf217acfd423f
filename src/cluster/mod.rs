//! Effects on the cluster: etcd, the records that masters share there, and the Kubernetes API.

pub mod api;
pub mod certificates;
pub mod etcd;
pub mod http;
pub mod jobs;
mod keyring;
pub mod ledger;
pub mod lock;
pub mod memory;
pub mod network;

pub mod presence;
pub mod records;
pub mod report;
pub mod restore;
pub mod rollout;
pub mod seal;
mod tenant;

mod unknown_fields;

use std::path::Path;

use crate::ports::SetupError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Setup(#[from] SetupError),
    /// One line for each server that was asked.
    #[error("{service} did not answer\n{}", .reasons.join("\n"))]
    Unavailable { service: &'static str, reasons: Vec<String> },
    #[error("etcd has a NOSPACE alarm and takes no writes")]
    NoSpace,
    #[error("quorate's records in etcd kept changing while they were being updated")]
    Contended,
    #[error("cannot read {}\n{}", .0, .0.cure())]
    Unreadable(records::Rejected),
    #[error(
        "etcd has been restored from a snapshot, so quorate's records there are out of date\n\
         Rollouts, one-master jobs and the repair of drift wait. Look at `quorate drift` on each \
         master, then run `quorate records confirm-restore --reason TEXT`."
    )]
    Restored,
    #[error("this master's key file has a key that was retired\nGive it the other masters' key.")]
    RetiredKey,
    #[error(
        "another Kubernetes cluster keeps its objects in this etcd, under {prefix}, and quorate's \
         records there are that cluster's\nOnly one of the clusters on an etcd can use quorate."
    )]
    SharedEtcd { prefix: String },
    #[error("{method} {path}: {reason}")]
    Request { method: &'static str, path: String, reason: String },
    #[error(
        "the Kubernetes API does not let {user} {verb} {resource}; quorate's \
         rbac.yaml has the rules"
    )]
    Denied { user: String, verb: String, resource: String },
}

impl From<records::Rejected> for Error {
    fn from(rejected: records::Rejected) -> Self {
        Self::Unreadable(rejected)
    }
}

impl Error {
    /// Whether it lasts until a person has seen to the records.
    pub fn is_refusal(&self) -> bool {
        matches!(
            self,
            Self::Unreadable(_) | Self::Restored | Self::RetiredKey | Self::SharedEtcd { .. }
        )
    }

    fn request(method: &'static str, path: &str) -> impl FnOnce(String) -> Self {
        move |reason| Self::Request { method, path: path.into(), reason }
    }

    fn credentials<E: ToString>(path: &Path) -> impl FnOnce(E) -> Self {
        move |error| SetupError::credentials(path)(error).into()
    }
}
