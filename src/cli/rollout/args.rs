//! The flags of `rollout`.

use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};

use crate::change::Guard;
use crate::cli::args::{ChangeArgs, Waiting, reason};
use crate::profile::duration;
use crate::profile::window::Window;

#[derive(Debug, Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct RolloutArgs {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// How to show progress on standard error
    #[arg(long, global = true, default_value = "auto", value_name = "FORM")]
    pub progress: Form,
    #[command(flatten)]
    pub options: RolloutOptionArgs,
    #[command(flatten)]
    pub change: ChangeArgs,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show the newest rollout, or an earlier one
    Status {
        id: Option<String>,
        /// Follow it, and end as it does
        #[arg(long)]
        follow: bool,
    },
    /// Let the master that is at work finish, and begin on no other
    Pause,
    /// Go on after a pause, a canary or a halt
    Resume(Sure),
    /// Revert the masters that have been changed
    Abort {
        /// End it where it stands, reverting nothing; for a master that is gone for good
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        sure: Sure,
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
pub struct Sure {
    /// Do not ask first; needed when there is no terminal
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
    /// Why, for the record
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    pub reason: Option<String>,
    #[command(flatten)]
    pub waiting: Waiting,
    /// Pause once this many masters have been changed
    #[arg(long, value_name = "COUNT", num_args = 0..=1, default_missing_value = "1", value_parser = clap::value_parser!(u8).range(1..))]
    pub canary: Option<u8>,
    /// Wait this long between masters
    #[arg(long, default_value = "0s", value_name = "DURATION", value_parser = duration::parse)]
    pub between: Duration,
    /// Begin on a master only inside a window, such as "Mon-Fri 22:00-02:00 Europe/Berlin"
    #[arg(long, value_name = "WINDOW")]
    pub window: Vec<Window>,
    /// On a failure, halt and leave the changed masters as they are
    #[arg(long)]
    pub halt_only: bool,
    /// Try a change that has failed on some master
    #[arg(long)]
    pub retry: bool,
    /// Accept an outage that cannot be avoided: one master, or etcd on two
    #[arg(long)]
    pub allow_outage: bool,
    /// Go past a check that refuses the change; the refusal gives its name
    #[arg(long, value_name = "CHECK", value_delimiter = ',', hide_possible_values = true)]
    pub accept: Vec<Guard>,
    /// Wait no longer than this for the change's `verify` outcomes [default: as long as they need]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    pub verify_wait: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Form {
    /// A live table on a terminal, and lines elsewhere
    Auto,
    Lines,
    /// One event on each line
    Json,
}
