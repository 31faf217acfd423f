//! Commands and flags. Scripts depend on all of them.

mod etcd;
mod options;
mod subcommands;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand, ValueEnum};

use super::jobs::JobsCommand;
use super::rollout::RolloutArgs;
use crate::host::sandbox;
use crate::profile::duration;
pub use etcd::*;
pub use options::*;
pub use subcommands::*;

const EXIT_CODES: &str = "\
Exit codes:
   0  done, or nothing to do           5  failed, and was rolled back
   1  unexpected error                 6  failed and needs a person; the lock is kept
   2  bad usage or input               7  applied, but an outcome in `verify` was not seen
   3  refused by a check              10  `--exit-code`: there is something to change
   4  the lock was not free in time";

/// Changes a Kubernetes control plane one master at a time, verifies that the change took effect,
/// and rolls back if it did not.
#[derive(Debug, Parser)]
#[command(version, after_help = EXIT_CODES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// How to print the result
    #[arg(
        short,
        long,
        global = true,
        default_value = "text",
        value_name = "FORMAT",
        help_heading = "Global options"
    )]
    pub output: Format,
    /// When to use colour
    #[arg(
        long,
        global = true,
        default_value = "auto",
        value_name = "WHEN",
        help_heading = "Global options"
    )]
    pub color: Color,
    /// The directory that holds config.yaml, config.d/ and profiles/
    #[arg(
        long,
        global = true,
        default_value = "/etc/quorate",
        value_name = "DIR",
        help_heading = "Global options"
    )]
    pub config_dir: PathBuf,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show a change's diff, steps and preflight checks without applying it
    Plan {
        /// Print only the diff against this file, as a patch; needs no cluster and no root
        #[arg(long, value_name = "FILE")]
        manifest: Option<PathBuf>,
        /// Exit 10 if there is something to change
        #[arg(long)]
        exit_code: bool,
        #[command(flatten)]
        accepted: AcceptArgs,
        #[command(flatten)]
        node: NodeArgs,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Print a manifest with a change applied; the file is not modified
    Edit {
        /// The manifest or template to read
        #[arg(long, value_name = "FILE")]
        manifest: PathBuf,
        #[command(flatten)]
        accepted: AcceptArgs,
        #[command(flatten)]
        node: NodeArgs,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Apply a change to this master
    Apply {
        #[command(flatten)]
        options: RunArgs,
        /// Time limit for the change's `verify` outcomes [default: as long as they need]
        #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
        verify_wait: Option<Duration>,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Apply a change to every master, one at a time, through their agents
    Rollout(Box<RolloutArgs>),
    /// Undo a change on this master
    Revert {
        /// The change's name, or the ID of the run that applied it
        name: String,
        #[command(flatten)]
        options: RunArgs,
    },
    /// Finish or undo a run that was interrupted or needs a person
    Recover(RecoverArgs),
    /// Show the status of this master, the other masters and the cluster lock
    Status {
        /// Follow the rollout or the agent's run in progress, and exit with its exit code
        #[arg(long)]
        follow: bool,
    },
    /// List the changes in effect on each master, or print one
    Changes {
        /// The change to print
        name: Option<String>,
    },
    /// Check that this master still has its changes; exit 3 if one has drifted or is unknown
    Drift {
        /// Check every master, and exit 3 if any has drifted or is unknown
        #[arg(long)]
        all: bool,
    },
    /// Repair drift by reapplying the changes that each master is missing
    Sync(Box<SyncArgs>),
    /// Check for problems that would block a Kubernetes upgrade
    #[command(subcommand)]
    Upgrade(super::upgrade::UpgradeCommand),
    /// Copy side files, secrets and patches to a new master before `kubeadm join`
    #[command(subcommand)]
    Bundle(BundleCommand),
    /// Print changes with their parameters and uploads inlined, to pipe to a master
    Render(ChangeArgs),
    /// Print the applied changes as kubeadm or kubespray configuration
    #[command(subcommand)]
    Export(ExportCommand),
    /// Inspect, run or suspend the scheduled jobs
    #[command(subcommand)]
    Jobs(JobsCommand),
    /// Run this master's agent; quorate.service runs this command
    Agent,
    /// Check the whole control plane; exit 3 if a check fails or cannot be run
    Health {
        /// Repeat the checks until the control plane is healthy, for at most this long
        #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
        wait: Option<Duration>,
        #[command(flatten)]
        look: TimeoutArgs,
    },
    /// Report the CIS benchmark's controls for every master; exit 3 if one fails
    Cis {
        /// Print only the change that fixes what is safe to fix, for `rollout -f -`
        #[arg(long)]
        fix: bool,
    },
    /// Diagnose known faults and print the commands that fix them; changes nothing
    Doctor(TimeoutArgs),
    /// Back up, restore or defragment etcd, and rejoin or remove its members
    #[command(subcommand)]
    Etcd(EtcdCommand),
    /// Replace the encryption key or the service-account key on every master
    #[command(subcommand)]
    Rotate(Box<super::rotate::RotateCommand>),
    /// List every master's certificates, renew them, or add a name; exit 3 if one has expired
    Certs {
        #[command(subcommand)]
        command: Option<Box<super::certs::CertsCommand>>,
    },
    /// List this master's runs, or show one
    History {
        /// The ID of a run or rollout to show in detail
        run: Option<String>,
        /// List the rollouts, and every master's runs outside rollouts
        #[arg(long)]
        all: bool,
    },
    /// Inspect or force-release the cluster lock
    #[command(subcommand)]
    Lock(LockCommand),
    /// Repair quorate's records in etcd after corruption, a key rotation or a restore
    #[command(subcommand)]
    Records(RecordsCommand),
    /// Check change, job, config and profile files
    Validate {
        /// Files to check separately; `-` is standard input
        #[arg(required_unless_present = "set", value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Change files or directories to check together, as one set
        #[arg(short = 'f', long = "file", value_name = "FILE", num_args = 1..)]
        set: Vec<PathBuf>,
    },
    /// List the bundled changes, or print one
    Recipes {
        /// The recipe to print, as a change file
        name: Option<String>,
    },
    /// Print the JSON Schema of change files
    Schema,
    /// Print a shell completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Prepare to uninstall: finish any open run and stop the agent, or say why that is not safe
    PrepareRemoval {
        /// How long to wait for a run in progress
        #[arg(long, default_value = "1h", value_name = "DURATION", value_parser = duration::parse)]
        wait: Duration,
    },
    /// Write the man pages (internal, used for packaging)
    #[command(hide = true)]
    ManPages { directory: PathBuf },
    /// Run a binary in the rehearsal sandbox (internal)
    #[command(name = sandbox::COMMAND, hide = true)]
    Sandbox {
        #[arg(long)]
        pid: Option<u32>,
        #[arg(long)]
        offline_in: Option<PathBuf>,
        argv: Vec<String>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum Color {
    Auto,
    Always,
    Never,
}

impl Color {
    pub fn set(self) {
        match self {
            Self::Auto => {}
            Self::Always => anstream::ColorChoice::Always.write_global(),
            Self::Never => anstream::ColorChoice::Never.write_global(),
        }
    }
}

/// Detects `--output json` in a command line that failed to parse, so the error can be JSON too.
pub fn asks_for_json(args: impl Iterator<Item = OsString>) -> bool {
    let line = args.map(|arg| format!(" {}", arg.to_string_lossy())).collect::<String>() + " ";
    let forms = [" -o json ", " -ojson ", " -o=json ", " --output json ", " --output=json "];
    forms.iter().any(|form| line.contains(form))
}
