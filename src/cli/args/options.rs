//! Groups of flags, most of which several commands share.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args};

use crate::change::Component;
use crate::cli::rollout::{ProgressFormat, RolloutOptionArgs};
use crate::profile::duration;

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

#[derive(Debug, Clone, Args)]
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

pub fn parse_reason(text: &str) -> Result<String, &'static str> {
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

#[derive(Debug, Args)]
pub struct ReasonArgs {
    /// The reason for this action, which is recorded
    #[arg(long, value_name = "TEXT", value_parser = parse_reason)]
    pub reason: String,
    /// Do not ask for confirmation; required without a terminal
    #[arg(short, long)]
    pub yes: bool,
}
