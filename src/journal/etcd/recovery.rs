//! The rejoin, restore or removal that has begun on this master. It is on disk before each effect,
//! so that the same command can finish it. No run begins or resumes meanwhile.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::host::{Error, files};
use crate::ports::Fs;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Recovery {
    pub procedure: Procedure,
    #[serde(default)]
    pub stopped: Stopped,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Procedure {
    /// `learner` is the member's new id, once its data is set aside and its flags are written.
    Rejoin {
        learner: Option<u64>,
    },
    /// `source` is a backup's id, or none for this member's own data. `cluster_id` is that of the
    /// restored data, once every old member has stopped.
    Restore {
        source: Option<String>,
        cluster_id: Option<u64>,
    },
    Remove {
        member: String,
    },
    /// The agent has found that a restore on the master `by` has replaced this member's cluster.
    Replaced {
        by: String,
        has_stopped: bool,
    },
}

/// What may have been stopped. A procedure that takes over from another keeps it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Stopped {
    pub member: bool,
    /// The apiserver, the controller-manager and the scheduler.
    pub api: bool,
    /// etcd's unit, which no process shows any more.
    pub unit: Option<String>,
    /// The host agents that were running.
    pub agents: Vec<String>,
    /// A restore counts on this member's old data never serving again.
    pub for_restore: bool,
    /// The peer address of the master that was told so.
    pub promised_to: Option<SocketAddr>,
}

impl Recovery {
    fn path(state_dir: &Path) -> PathBuf {
        state_dir.join("etcd/recovery.json")
    }

    /// The id of the restored cluster, once a restore has no way back.
    pub fn installs(&self) -> Option<u64> {
        if let Procedure::Restore { cluster_id, .. } = self.procedure { cluster_id } else { None }
    }

    pub fn load(fs: &dyn Fs, state_dir: &Path) -> Result<Option<Self>, Error> {
        super::load(fs, &Self::path(state_dir))
    }

    pub fn save(&self, fs: &dyn Fs, state_dir: &Path) -> Result<(), Error> {
        super::save(fs, &Self::path(state_dir), self)
    }

    pub fn end(fs: &dyn Fs, state_dir: &Path) -> Result<(), Error> {
        files::remove(fs, &Self::path(state_dir))
    }

    /// What has not ended, and the command that ends it. A file that cannot be read counts too.
    pub fn unfinished(fs: &dyn Fs, state_dir: &Path) -> Option<Unfinished> {
        let (summary, command) = match Self::load(fs, state_dir).transpose()?.map(|it| it.procedure)
        {
            Ok(Procedure::Rejoin { .. }) => {
                ("etcd's member has not finished rejoining".into(), "rejoin".into())
            }
            Ok(Procedure::Restore { source, .. }) => {
                let source = source.map_or("--from-member".into(), |it| {
                    crate::manifest::shell_word(&it).to_string()
                });
                ("the restore of etcd has not ended".into(), format!("restore {source}"))
            }
            Ok(Procedure::Remove { member }) => (
                format!("the removal of etcd's member {member} has not ended"),
                format!("remove {}", crate::manifest::shell_word(&member)),
            ),
            Ok(Procedure::Replaced { by, .. }) => (
                format!("etcd's member is stopped, because etcd was restored on {by}"),
                "rejoin".into(),
            ),
            Err(error) => (crate::cause::chain(&error), "rejoin".into()),
        };
        Some(Unfinished { summary, command: format!("quorate etcd {command}") })
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Unfinished {
    pub summary: String,
    pub command: String,
}

impl std::fmt::Display for Unfinished {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}\nTo finish, run `{}` here.", self.summary, self.command)
    }
}
