//! The second words of commands, such as `status` in `quorate lock status`.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::Subcommand;

use super::{ReasonArgs, parse_reason};

#[derive(Debug, Subcommand)]
pub enum ExportCommand {
    /// Print the ClusterConfiguration fields that make kubeadm keep the applied changes
    Kubeadm {
        /// Print patches instead, or write them into DIR
        #[arg(long, value_name = "DIR")]
        patches: Option<Option<PathBuf>>,
    },
    /// Print the inventory variables that make kubespray keep the applied changes
    Kubespray,
}

#[derive(Debug, Subcommand)]
pub enum LockCommand {
    /// Show who holds the lock and who waits for it
    Status,
    /// Force-release the lock; its holder counts as down until `quorate recover` is run there
    Release {
        /// Required, because the safe way to free the lock is `quorate recover` on its holder
        #[arg(long, required = true)]
        force: bool,
        /// The reason for this action, which is recorded
        #[arg(long, value_name = "TEXT", value_parser = parse_reason)]
        reason: String,
        /// Declare that the holder's run can never continue, so the holder does not count as down
        #[arg(long)]
        fenced: bool,
        /// Do not ask for confirmation; required without a terminal
        #[arg(short, long)]
        yes: bool,
    },
    /// Declare that a run whose lock was force-released can never continue
    Fence {
        /// The master that counts as down
        node: String,
        /// The reason for this action, which is recorded
        #[arg(long, value_name = "TEXT", value_parser = parse_reason)]
        reason: String,
        /// Do not ask for confirmation; required without a terminal
        #[arg(short, long)]
        yes: bool,
    },
}

#[derive(Debug, Subcommand)]
pub enum BundleCommand {
    /// On a master: write the bundle, with its secrets, to a pipe
    Create {
        /// The new master's ${node.name}
        #[arg(long, value_name = "NAME")]
        node_name: String,
        /// The new master's ${node.address}
        #[arg(long, value_name = "IP")]
        node_address: IpAddr,
    },
    /// On the new host: read a bundle from standard input, and install its files
    Install,
}

#[derive(Debug, Subcommand)]
pub enum RecordsCommand {
    /// Move unreadable records aside, keeping a copy of each in etcd
    SetAside {
        /// The record's etcd key, as shown in the error or by `quorate status`
        #[arg(value_name = "KEY", required_unless_present = "all")]
        keys: Vec<String>,
        /// Set aside every unreadable record except the lock
        #[arg(long, conflicts_with = "keys")]
        all: bool,
        #[command(flatten)]
        why: ReasonArgs,
    },
    /// Reseal every record with the current key, and stop trusting the previous key
    Rekey {
        /// Also reseal the records that were sealed with this older key file
        #[arg(long, value_name = "FILE")]
        old_key: Option<PathBuf>,
        #[command(flatten)]
        why: ReasonArgs,
    },
    /// Allow rollouts and jobs again after etcd was restored from a snapshot
    ConfirmRestore {
        #[command(flatten)]
        why: ReasonArgs,
    },
}
