//! Effects on this machine: files, processes and systemd.

pub mod agents;
pub mod aside;
pub mod command;
pub mod detect;
pub mod eviction;
pub mod files;
pub mod kubelet;
pub mod kubelet_config;
pub mod logs;
pub mod manifests;
pub mod own_processes;
pub mod parked;
pub mod process;
pub mod reserve;
pub mod runtime;
pub mod sandbox;
pub mod side;
pub mod tree;

use std::io;
use std::path::{Path, PathBuf};

use crate::cause;
use crate::ports::units;
use crate::protocol::run::event::{Cause, Fault};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}", .path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error("{}", .path.display())]
    Content { path: PathBuf, source: Box<dyn std::error::Error + Send + Sync> },
    #[error(
        "{} can be written by someone other than root, and configuration can name commands to run; \
         make root its owner and only writer",
        .0.display()
    )]
    Untrusted(PathBuf),
    #[error("{0}")]
    Unrecognised(String),
    #[error(transparent)]
    Units(#[from] units::Error),
}

impl Error {
    pub fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { action, path: path.into(), source }
    }

    pub fn content<E>(path: &Path) -> impl FnOnce(E) -> Self
    where
        E: std::error::Error + Send + Sync + 'static,
    {
        move |source| Self::Content { path: path.into(), source: source.into() }
    }

    pub fn is_disk_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io { source, .. } if matches!(source.kind(), StorageFull | QuotaExceeded))
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { source, .. } if source.kind() == io::ErrorKind::NotFound)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::new(Cause::Error, cause::chain(&error))
    }
}

impl From<units::Error> for Fault {
    fn from(error: units::Error) -> Self {
        Error::from(error).into()
    }
}
