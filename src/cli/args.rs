//! Commands and flags. Scripts depend on all of them.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};

use super::jobs::JobsCommand;
use super::rollout::{Form, RolloutArgs, RolloutOptionArgs};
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

/// Changes a Kubernetes control plane one master at a time, proves that the change runs, and rolls
/// back if it does not.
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
    /// Where config.yaml, config.d/ and profiles/ are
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
    /// Show the diff, the steps and the checks of a change; touch nothing
    Plan {
        /// Print only the diff against this file, as a patch; needs no cluster and no root
        #[arg(long, value_name = "FILE")]
        manifest: Option<PathBuf>,
        /// Exit 10 if there is something to change
        #[arg(long)]
        exit_code: bool,
        #[command(flatten)]
        accepted: Accepted,
        #[command(flatten)]
        node: NodeArgs,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Print a manifest with a change made to it; the file is left alone
    Edit {
        /// The manifest or template to read
        #[arg(long, value_name = "FILE")]
        manifest: PathBuf,
        #[command(flatten)]
        accepted: Accepted,
        #[command(flatten)]
        node: NodeArgs,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Change this master
    Apply {
        #[command(flatten)]
        options: RunArgs,
        /// Wait no longer than this for the change's `verify` outcomes [default: as long as they need]
        #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
        verify_wait: Option<Duration>,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Change every master, one at a time, through their agents
    Rollout(Box<RolloutArgs>),
    /// Undo a change on this master
    Revert {
        /// The change's name, or the run that applied it
        name: String,
        #[command(flatten)]
        options: RunArgs,
    },
    /// Carry on a run that was interrupted or needs a person
    Recover(RecoverArgs),
    /// Show this master, its peers and the lock
    Status {
        /// Follow the rollout or the agent's run that is under way, and end as it does
        #[arg(long)]
        follow: bool,
    },
    /// List the changes that are in force on each master, or print one
    Changes {
        /// The change to print
        name: Option<String>,
    },
    /// Compare this master with the changes that it should have; exit 3 if one is lost
    Drift {
        /// Compare every master, and exit 3 for any of them
        #[arg(long)]
        all: bool,
    },
    /// Give each master what it lacks of the changes that it should have
    Sync(Box<SyncArgs>),
    /// See what stands in the way of a new version of Kubernetes
    #[command(subcommand)]
    Upgrade(super::upgrade::UpgradeCommand),
    /// Take side files, secrets and patches to a host before `kubeadm join`
    #[command(subcommand)]
    Bundle(BundleCommand),
    /// Print changes with their parameters and uploads in them, to pipe to a master
    Render(ChangeArgs),
    /// Print the applied changes in another tool's terms
    #[command(subcommand)]
    Export(ExportCommand),
    /// Inspect, run or suspend the scheduled jobs
    #[command(subcommand)]
    Jobs(JobsCommand),
    /// Serve as this master's agent; quorate.service runs this
    Agent,
    /// Check the whole control plane; exit 3 if a check fails or cannot be made
    Health {
        /// Look again and again, for this long, until it is healthy
        #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
        wait: Option<Duration>,
        #[command(flatten)]
        look: Look,
    },
    /// Name known faults, and the commands that cure them; run none
    Doctor(Look),
    /// Make room in a full etcd
    #[command(subcommand)]
    Etcd(EtcdCommand),
    /// List this master's runs, or show one
    History {
        /// The run or the rollout to show in full
        run: Option<String>,
        /// List the rollouts, and the runs of every master beside them
        #[arg(long)]
        all: bool,
    },
    /// Inspect or clear the cluster's lock
    #[command(subcommand)]
    Lock(LockCommand),
    /// See to quorate's records in etcd, after damage, a new key or a restore
    #[command(subcommand)]
    Records(RecordsCommand),
    /// Check change, job, config and profile files
    Validate {
        /// Each is checked by itself; `-` is standard input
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
    /// Print a script that completes commands in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// End this master's open run and stop the agent, or say why quorate cannot be removed now
    PrepareRemoval {
        /// How long to wait for a run that is under way
        #[arg(long, default_value = "1h", value_name = "DURATION", value_parser = duration::parse)]
        wait: Duration,
    },
    /// Write the man pages; part of packaging, and no interface
    #[command(hide = true)]
    ManPages { directory: PathBuf },
    /// Part of a rehearsal, and no interface
    #[command(name = sandbox::COMMAND, hide = true)]
    Sandbox { pid: u32, argv: Vec<String> },
}

#[derive(Debug, Args)]
#[command(next_help_heading = "The change")]
#[command(group = ArgGroup::new("source").required(true).args(["file", "recipe", "component"]))]
#[command(group = ArgGroup::new("inline").multiple(true).conflicts_with_all(["file", "recipe"]))]
pub struct ChangeArgs {
    /// Change files, a directory of them, or `-` for standard input
    #[arg(short, long, value_name = "FILE", num_args = 1..)]
    pub file: Vec<PathBuf>,
    /// Revert the changes that this set declared before, and no longer does
    #[arg(long, conflicts_with_all = ["recipe", "component"])]
    pub prune: bool,
    /// A bundled change; `quorate recipes` lists them
    #[arg(long, value_name = "NAME")]
    pub recipe: Option<String>,
    /// Give a parameter of the file or recipe its value
    #[arg(long, value_name = "NAME=VALUE", conflicts_with = "component")]
    pub param: Vec<String>,
    /// The component to change inline: kube-apiserver, kube-controller-manager, kube-scheduler or etcd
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
    /// Add to a flag's comma list
    #[arg(long, value_name = "FLAG=MEMBER", group = "inline", allow_hyphen_values = true)]
    pub add_member: Vec<String>,
    /// Take out of a flag's comma list
    #[arg(long, value_name = "FLAG=MEMBER", group = "inline", allow_hyphen_values = true)]
    pub remove_member: Vec<String>,
    /// Restart the component even if nothing changes
    #[arg(long, group = "inline")]
    pub restart: bool,
    /// What to call an inline change, or a set of files [default for a set: its directory's name]
    #[arg(long, value_name = "NAME", conflicts_with = "recipe")]
    pub name: Option<String>,
}

#[derive(Debug, Args)]
pub struct Look {
    /// The deadline for one look at everything
    #[arg(long, default_value = "10s", value_name = "DURATION", value_parser = duration::parse)]
    pub timeout: Duration,
}

#[derive(Debug, Args)]
pub struct Accepted {
    /// Go past a check that refuses the change; the refusal gives its name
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
    pub waiting: Waiting,
    #[command(flatten)]
    pub permits: Permits,
}

#[derive(Debug, Args)]
pub struct Waiting {
    /// Do not ask first; needed when there is no terminal
    #[arg(short, long)]
    pub yes: bool,
    /// How long to queue for the lock
    #[arg(long, default_value = "1h", value_name = "DURATION", value_parser = duration::parse)]
    pub lock_wait: Duration,
}

#[derive(Debug, Default, Args)]
pub struct Permits {
    /// Go ahead only if the plan has this digest
    #[arg(long, value_name = "DIGEST")]
    pub expect: Option<String>,
    /// Try a change that has failed on some master
    #[arg(long)]
    pub retry: bool,
    /// Accept an outage that cannot be avoided: one master, or etcd on two
    #[arg(long)]
    pub allow_outage: bool,
    /// Go past a check that refuses the change; the refusal gives its name
    #[arg(long, value_name = "CHECK", value_delimiter = ',', hide_possible_values = true)]
    pub accept: Vec<crate::change::Guard>,
    /// If etcd cannot give a lock, change this master without one
    #[arg(long, requires = "reason")]
    pub break_glass: bool,
    /// Why, for the record
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    pub reason: Option<String>,
}

#[derive(Debug, Args)]
pub struct RecoverArgs {
    /// Go on to the new configuration
    #[arg(long, conflicts_with = "undo")]
    pub finish: bool,
    /// Go back to the old one
    #[arg(long)]
    pub undo: bool,
    /// Give up the runs whose journals are damaged, and leave the files as they are
    #[arg(long, conflicts_with_all = ["finish", "undo"])]
    pub abandon: bool,
    /// Accept an outage that cannot be avoided: one master, or etcd on two
    #[arg(long)]
    pub allow_outage: bool,
    #[command(flatten)]
    pub waiting: Waiting,
}

#[derive(Debug, Subcommand)]
pub enum ExportCommand {
    /// Print the part of a ClusterConfiguration with which kubeadm keeps them
    Kubeadm {
        /// Print patches instead, or write them into DIR
        #[arg(long, value_name = "DIR")]
        patches: Option<Option<PathBuf>>,
    },
    /// Print the inventory variables with which kubespray keeps them
    Kubespray,
}

#[derive(Debug, Subcommand)]
pub enum EtcdCommand {
    /// Give each member's free space back, one member at a time
    Defrag {
        /// First drop the history; clients that watch from an old revision list again
        #[arg(long)]
        compact: bool,
        /// Do not ask first; needed when there is no terminal
        #[arg(short, long)]
        yes: bool,
    },
    /// Clear a NOSPACE alarm
    Disarm {
        /// Do not ask first; needed when there is no terminal
        #[arg(short, long)]
        yes: bool,
    },
}

#[derive(Debug, Subcommand)]
pub enum LockCommand {
    /// Show who holds the lock and who waits for it
    Status,
    /// Take the lock from its holder, which then counts as down until it runs `recover`
    Release {
        /// Required: `recover` on the holder is the safe way
        #[arg(long, required = true)]
        force: bool,
        /// Why, for the record
        #[arg(long, value_name = "TEXT", value_parser = reason)]
        reason: String,
        /// Vouch that the holder's run cannot act again, so that it need not count as down
        #[arg(long)]
        fenced: bool,
        /// Do not ask first; needed when there is no terminal
        #[arg(short, long)]
        yes: bool,
    },
    /// Vouch that a run whose lock was released by force cannot act again
    Fence {
        /// The master that counts as down
        node: String,
        /// Why, for the record
        #[arg(long, value_name = "TEXT", value_parser = reason)]
        reason: String,
        /// Do not ask first; needed when there is no terminal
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

/// For a command line that did not parse: a script that asked for JSON still gets it.
pub fn asks_for_json(args: impl Iterator<Item = OsString>) -> bool {
    let line = args.map(|arg| format!(" {}", arg.to_string_lossy())).collect::<String>() + " ";
    let forms = [" -o json ", " -ojson ", " -o=json ", " --output json ", " --output=json "];
    forms.iter().any(|form| line.contains(form))
}

pub(super) fn reason(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        "" => Err("say why, for whoever reads the record"),
        text if text.len() > 1000 => Err("keep it within 1000 bytes"),
        text => Ok(text.replace(char::is_control, " ")),
    }
}

#[derive(Debug, Args)]
pub struct SyncArgs {
    /// The changes to put back [default: all]
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,
    /// Only on this master; needs no agent
    #[arg(long, conflicts_with_all = ["canary", "between", "window", "halt_only", "exit_code"])]
    pub here: bool,
    /// Change nothing, and print the change that would make the other masters like this one
    #[arg(long, value_name = "MASTER", conflicts_with_all = ["names", "here", "yes"])]
    pub like: Option<String>,
    /// How to show progress on standard error
    #[arg(long, default_value = "auto", value_name = "FORM")]
    pub progress: Form,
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
    /// On the new host: read a bundle from standard input, and put its files in place
    Install,
}

#[derive(Debug, Subcommand)]
pub enum RecordsCommand {
    /// Move records that cannot be read out of the way, and keep a copy of each in etcd
    SetAside {
        /// The key in etcd, as the refusal or `status` gives it
        #[arg(value_name = "KEY", required_unless_present = "all")]
        keys: Vec<String>,
        /// Every record that cannot be read, but for the lock
        #[arg(long, conflicts_with = "keys")]
        all: bool,
        #[command(flatten)]
        why: Why,
    },
    /// Seal every record with today's key, and stop trusting the key that it replaced
    Rekey {
        /// Also take over the records that were sealed with this earlier key file
        #[arg(long, value_name = "FILE")]
        old_key: Option<PathBuf>,
        #[command(flatten)]
        why: Why,
    },
    /// Let rollouts and jobs go on after etcd was restored from a snapshot
    ConfirmRestore {
        #[command(flatten)]
        why: Why,
    },
}

#[derive(Debug, Args)]
pub struct Why {
    /// Why, for the record
    #[arg(long, value_name = "TEXT", value_parser = super::args::reason)]
    pub reason: String,
    /// Do not ask first; needed when there is no terminal
    #[arg(short, long)]
    pub yes: bool,
}
