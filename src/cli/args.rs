//! Commands and flags. Scripts depend on all of them.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};

use super::jobs::JobsCommand;
use super::rollout::{ProgressFormat, RolloutArgs, RolloutOptionArgs};
use crate::change::Component;
use crate::host::sandbox;
use crate::profile::duration;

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
    /// Defragment etcd, clear its NOSPACE alarm, or add a host that runs only etcd
    #[command(subcommand)]
    Etcd(EtcdCommand),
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
        argv: Vec<String>,
    },
}

#[derive(Debug, Args)]
#[command(next_help_heading = "The change")]
#[command(group = ArgGroup::new("source").required(true).args(["file", "recipe", "component"]))]
#[command(group = ArgGroup::new("inline").multiple(true).conflicts_with_all(["file", "recipe"]))]
pub struct ChangeArgs {
    /// Change files, a directory of them, or `-` for standard input
    #[arg(short, long, value_name = "FILE", num_args = 1..)]
    pub file: Vec<PathBuf>,
    /// Revert the changes that have been removed from this set since it was last applied
    #[arg(long, conflicts_with_all = ["recipe", "component"])]
    pub prune: bool,
    /// A bundled change; `quorate recipes` lists them
    #[arg(long, value_name = "NAME")]
    pub recipe: Option<String>,
    /// Set a parameter of the change file or recipe
    #[arg(long, value_name = "NAME=VALUE", conflicts_with = "component")]
    pub param: Vec<String>,
    /// The component to change inline: kube-apiserver, kube-controller-manager, kube-scheduler, etcd or kubelet
    #[arg(long, value_name = "NAME")]
    pub component: Option<Component>,
    /// Set a feature gate, keeping the others
    #[arg(long, value_name = "K=V", group = "inline")]
    pub feature_gate: Vec<String>,
    /// Set a flag
    #[arg(long, value_name = "NAME[=VALUE]", group = "inline", allow_hyphen_values = true)]
    pub set_flag: Vec<String>,
    /// Remove a flag
    #[arg(long, value_name = "NAME", group = "inline", allow_hyphen_values = true)]
    pub remove_flag: Vec<String>,
    /// Add an item to a flag's comma-separated list
    #[arg(long, value_name = "FLAG=MEMBER", group = "inline", allow_hyphen_values = true)]
    pub add_member: Vec<String>,
    /// Remove an item from a flag's comma-separated list
    #[arg(long, value_name = "FLAG=MEMBER", group = "inline", allow_hyphen_values = true)]
    pub remove_member: Vec<String>,
    /// Set a field of the kubelet's or the scheduler's configuration file
    #[arg(long, value_name = "FIELD=VALUE", group = "inline")]
    pub set_config: Vec<String>,
    /// Remove a field from that file
    #[arg(long, value_name = "FIELD", group = "inline")]
    pub remove_config: Vec<String>,
    /// Restart the component even if nothing changes
    #[arg(long, group = "inline")]
    pub restart: bool,
    /// The name of an inline change or a set of files [default for a set: its directory's name]
    #[arg(long, value_name = "NAME", conflicts_with = "recipe")]
    pub name: Option<String>,
}

#[derive(Debug, Args)]
pub struct TimeoutArgs {
    /// Time limit for one round of checks
    #[arg(long, default_value = "10s", value_name = "DURATION", value_parser = duration::parse)]
    pub timeout: Duration,
}

#[derive(Debug, Args)]
pub struct AcceptArgs {
    /// Override a check that refuses the change; the refusal names the check
    #[arg(long, value_name = "CHECK", value_delimiter = ',', hide_possible_values = true)]
    pub accept: Vec<crate::change::Guard>,
}

#[derive(Debug, Args)]
pub struct NodeArgs {
    /// With --manifest: the value of ${node.name}
    #[arg(long, value_name = "NAME", requires = "manifest")]
    pub node_name: Option<String>,
    /// With --manifest: the value of ${node.address}
    #[arg(long, value_name = "IP", requires = "manifest")]
    pub node_address: Option<std::net::IpAddr>,
}

#[derive(Debug, Args)]
pub struct RunArgs {
    /// Show the plan and stop
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub waiting: SessionArgs,
    #[command(flatten)]
    pub permits: SafetyArgs,
}

#[derive(Debug, Args)]
pub struct SessionArgs {
    /// Do not ask for confirmation; required without a terminal
    #[arg(short, long)]
    pub yes: bool,
    /// How long to wait for the lock
    #[arg(long, default_value = "1h", value_name = "DURATION", value_parser = duration::parse)]
    pub lock_wait: Duration,
}

#[derive(Debug, Default, Args)]
pub struct SafetyArgs {
    /// Proceed only if the plan has this digest, as printed by `quorate plan`
    #[arg(long, value_name = "DIGEST")]
    pub expect: Option<String>,
    /// Retry a change that has already failed on a master
    #[arg(long)]
    pub retry: bool,
    /// Allow an unavoidable outage, as with a single master or a two-member etcd
    #[arg(long)]
    pub allow_outage: bool,
    /// Override a check that refuses the change; the refusal names the check
    #[arg(long, value_name = "CHECK", value_delimiter = ',', hide_possible_values = true)]
    pub accept: Vec<crate::change::Guard>,
    /// Change this master without the lock if etcd cannot grant it (no quorum, NOSPACE)
    #[arg(long, requires = "reason")]
    pub break_glass: bool,
    /// The reason for this action, which is recorded
    #[arg(long, value_name = "TEXT", value_parser = parse_reason)]
    pub reason: Option<String>,
}

#[derive(Debug, Args)]
pub struct RecoverArgs {
    /// Finish the run, applying the new configuration
    #[arg(long, conflicts_with = "undo")]
    pub finish: bool,
    /// Undo the run, restoring the old configuration
    #[arg(long)]
    pub undo: bool,
    /// Abandon the runs whose journals are damaged, and leave the files as they are
    #[arg(long, conflicts_with_all = ["finish", "undo"])]
    pub abandon: bool,
    /// Allow an unavoidable outage, as with a single master or a two-member etcd
    #[arg(long)]
    pub allow_outage: bool,
    #[command(flatten)]
    pub waiting: SessionArgs,
}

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
pub enum EtcdCommand {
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

pub(super) fn parse_reason(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        "" => Err("the reason must not be empty"),
        text if text.len() > 1000 => Err("the reason must be at most 1000 bytes"),
        text => Ok(text.replace(char::is_control, " ")),
    }
}

#[derive(Debug, Args)]
pub struct SyncArgs {
    /// The changes to reapply [default: all]
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,
    /// Sync only this master; needs no agent
    #[arg(long, conflicts_with_all = ["canary", "between", "window", "halt_only", "exit_code"])]
    pub here: bool,
    /// Change nothing, and print the change that would make the other masters match MASTER
    #[arg(long, value_name = "MASTER", conflicts_with_all = ["names", "here", "yes"])]
    pub like: Option<String>,
    /// How to show progress on standard error
    #[arg(long, default_value = "auto", value_name = "FORM")]
    pub progress: ProgressFormat,
    #[command(flatten)]
    pub options: RolloutOptionArgs,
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

#[derive(Debug, Args)]
pub struct ReasonArgs {
    /// The reason for this action, which is recorded
    #[arg(long, value_name = "TEXT", value_parser = super::args::parse_reason)]
    pub reason: String,
    /// Do not ask for confirmation; required without a terminal
    #[arg(short, long)]
    pub yes: bool,
}
