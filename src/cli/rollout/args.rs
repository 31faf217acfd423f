//! The flags of `rollout`.

use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};

use crate::change::Guard;
use crate::cli::args::{ChangeArgs, SessionArgs, parse_reason};
use crate::profile::duration;
use crate::profile::window::Window;

#[derive(Debug, Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct RolloutArgs {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// How to show progress on standard error
    #[arg(long, global = true, default_value = "auto", value_name = "FORM")]
    pub progress: ProgressFormat,
    #[command(flatten)]
    pub options: RolloutOptionArgs,
    #[command(flatten)]
    pub change: ChangeArgs,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show the latest rollout, or the one with this ID
    Status {
        id: Option<String>,
        /// Follow the rollout, and exit with its exit code
        #[arg(long)]
        follow: bool,
    },
    /// Pause the rollout once the current master has finished
    Pause,
    /// Resume a rollout that is paused, stopped after its canary, or halted
    Resume(ConfirmArgs),
    /// Stop the rollout, and roll back the masters that it changed
    Abort {
        /// End the rollout now without rolling back; use this if a master is permanently gone
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        sure: ConfirmArgs,
    },
    /// Undo a change on every master, one at a time
    Revert {
        /// The change's name
        name: String,
        #[command(flatten)]
        options: RolloutOptionArgs,
    },
}

#[derive(Debug, Args)]
pub struct ConfirmArgs {
    /// Do not ask for confirmation; required without a terminal
    #[arg(short, long)]
    pub yes: bool,
}

#[derive(Debug, Args)]
pub struct RolloutOptionArgs {
    /// Show each master's diff and checks, and stop
    #[arg(long)]
    pub dry_run: bool,
    /// With --dry-run: exit 10 if there is something to change
    #[arg(long, requires = "dry_run")]
    pub exit_code: bool,
    /// The reason for this action, which is recorded
    #[arg(long, value_name = "TEXT", value_parser = parse_reason)]
    pub reason: Option<String>,
    #[command(flatten)]
    pub waiting: SessionArgs,
    /// Pause once this many masters have been changed
    #[arg(long, value_name = "COUNT", num_args = 0..=1, default_missing_value = "1", value_parser = clap::value_parser!(u8).range(1..))]
    pub canary: Option<u8>,
    /// Wait this long between masters
    #[arg(long, default_value = "0s", value_name = "DURATION", value_parser = duration::parse)]
    pub between: Duration,
    /// Start each master only in a time window, such as "Mon-Fri 22:00-02:00 Europe/Berlin"
    #[arg(long, value_name = "WINDOW")]
    pub window: Vec<Window>,
    /// On a failure, halt instead of rolling back the masters that were already changed
    #[arg(long)]
    pub halt_only: bool,
    /// Retry a change that has already failed on a master
    #[arg(long)]
    pub retry: bool,
    /// Allow an unavoidable outage, as with a single master or a two-member etcd
    #[arg(long)]
    pub allow_outage: bool,
    /// Override a check that refuses the change; the refusal names the check
    #[arg(long, value_name = "CHECK", value_delimiter = ',', hide_possible_values = true)]
    pub accept: Vec<Guard>,
    /// Time limit for the change's `verify` outcomes [default: as long as they need]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    pub verify_wait: Option<Duration>,
}

/// The flags of `rotate` and `certs`, which are rollouts too.
#[derive(Debug, Args)]
pub struct ProcedureArgs {
    #[command(flatten)]
    pub options: RolloutOptionArgs,
    /// How to show progress on standard error
    #[arg(long, default_value = "auto", value_name = "FORM")]
    pub progress: ProgressFormat,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum ProgressFormat {
    /// A live table on a terminal, and lines elsewhere
    Auto,
    Lines,
    /// One JSON event per line
    Json,
}
