//! Bringing etcd back: backups, a member that rejoins or is removed, and a restore.
//!
//! These are not runs. They cannot be rolled back, and a restore has no lock to take. Their intent is
//! in `journal::etcd::recovery`, and the same command finishes them after a kill.

pub mod backup;
mod context;
mod control_plane;
mod handshake;
mod keys;
pub(super) mod local_member;
mod lock;
mod marker;
pub mod rejoin;
pub mod remove;
pub mod replaced;
pub mod restore;
mod scratch;
pub mod survey;
mod tools;

pub use context::Context;

use crate::protocol::run::event::{Cause, Fault};

fn failure(message: impl Into<String>) -> Fault {
    Fault::new(Cause::Error, message.into())
}

fn explain(error: impl std::error::Error + 'static) -> String {
    crate::cause::chain(&error)
}
