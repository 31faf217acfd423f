//! The arguments of the `etcd` commands.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Subcommand, ValueEnum};

use crate::profile::duration;

#[derive(Debug, Subcommand)]
pub enum EtcdCommand {
    /// Take a backup of etcd and of this master's files, prove it, and copy it off the machine
    Backup,
    /// List the backups on this master, and the copies
    Backups,
    /// Replace this host's corrupt or empty member, or join a cluster that was restored
    Rejoin(RejoinArgs),
    /// Remove the member of a master that is gone
    Remove {
        /// The member's name, address or id
        member: String,
        #[command(flatten)]
        waiting: WaitArgs,
    },
    /// Start etcd anew on this host, from a backup or from this member's own data
    Restore(RestoreArgs),
    /// Defragment the etcd members one at a time, to reclaim free space
    Defrag {
        /// Compact the revision history first; clients that watch from an old revision must relist
        #[arg(long)]
        compact: bool,
        /// Do not ask for confirmation; required without a terminal
        #[arg(short, long)]
        yes: bool,
    },
    /// Clear a NOSPACE alarm
    Disarm {
        /// Do not ask for confirmation; required without a terminal
        #[arg(short, long)]
        yes: bool,
    },
    /// On a master: write the key for quorate's records to a pipe, for a host that runs only etcd
    ShareKey,
    /// On a host that runs only etcd: read that key from standard input, and take part in rollouts
    InstallKey,
}

#[derive(Debug, Clone, Copy, Args)]
pub struct WaitArgs {
    /// Do not ask for confirmation; required without a terminal
    #[arg(short, long)]
    pub yes: bool,
    /// How long to wait for the lock, and for the other masters
    #[arg(long, visible_alias = "lock-wait", default_value = "1h", value_name = "DURATION", value_parser = duration::parse)]
    pub wait: Duration,
}

#[derive(Debug, Args)]
pub struct RejoinArgs {
    /// The host of another member, if this master does not know of it
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    pub peer: Vec<String>,
    /// Wait for a restore on another master, even while etcd still serves
    #[arg(long)]
    pub wait_for_restore: bool,
    #[command(flatten)]
    pub waiting: WaitArgs,
}

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("data").required(true).args(["backup", "from_member"])))]
pub struct RestoreArgs {
    /// An id from `quorate etcd backups`, a backup's file, s3://BUCKET/KEY, or a plain snapshot
    pub backup: Option<String>,
    /// Use this member's own data, when etcd has lost its quorum
    #[arg(long)]
    pub from_member: bool,
    /// The age private key that opens an encrypted copy
    #[arg(short, long, value_name = "FILE", conflicts_with = "from_member")]
    pub identity: Option<PathBuf>,
    /// Declare that no client can reach this old member, so that the restore need not wait for it
    #[arg(long, value_name = "MEMBER", value_delimiter = ',')]
    pub fenced: Vec<String>,
    /// The host of another old member, if this master does not know of it
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    pub peer: Vec<String>,
    /// Go ahead although this check refuses
    #[arg(long, value_name = "CHECK")]
    pub accept: Vec<RestoreGuard>,
    /// Restore a backup that etcd has already been restored from
    #[arg(long)]
    pub again: bool,
    /// Check the backup and print the plan, and stop nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub waiting: WaitArgs,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum RestoreGuard {
    /// etcd's tools are too old to bump the revision
    OldRevision,
    /// Nothing shows that a plain snapshot is of this cluster
    UnknownCluster,
}
