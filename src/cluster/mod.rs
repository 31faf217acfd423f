//! The clients for etcd and the Kubernetes API, and the store for the records that masters share.

pub mod addresses;
pub mod api;
pub mod certificates;
pub mod etcd;
pub mod http;
pub mod last_seen;
pub mod state_store;

pub mod presence;
pub mod tenant;

mod unknown_fields;

use std::path::Path;

use crate::cause;
use crate::ports::SetupError;
use crate::protocol::records::{self, RecordError};
use crate::protocol::run::event::{Cause, Fault};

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
    #[error(transparent)]
    Record(#[from] RecordError),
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

impl From<records::UnreadableRecord> for Error {
    fn from(rejected: records::UnreadableRecord) -> Self {
        Self::Record(rejected.into())
    }
}

impl Error {
    /// Whether the error persists until a person fixes the records or the key.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Record(_) | Self::RetiredKey | Self::SharedEtcd { .. })
    }

    fn request(method: &'static str, path: &str) -> impl FnOnce(String) -> Self {
        move |reason| Self::Request { method, path: path.into(), reason }
    }

    fn credentials<E: ToString>(path: &Path) -> impl FnOnce(E) -> Self {
        move |error| SetupError::credentials(path)(error).into()
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let cause = if error.is_refusal() { Cause::Refused } else { Cause::Error };
        Self::new(cause, cause::chain(&error))
    }
}
