//! `jobs`: the scheduled jobs of this master.

mod list;
mod run;

use clap::Subcommand;
use serde_json::json;

use super::failure::Failure;
use super::output::{Exit, Report};
use crate::journal::id::new_id;
use crate::observe::master::Master;
use crate::operations::jobs::publish::publish;
use crate::operations::jobs::store::JobStore;
use crate::operations::jobs::{self, Job};
use crate::protocol::job_record::Suspension;
use crate::spelling;

#[derive(Debug, Subcommand)]
pub enum JobsCommand {
    /// Show each job's schedule, last result and next run time; exit 2 if a job file is not valid
    List,
    /// Show the next scheduled run times
    Next {
        /// The job [default: all]
        name: Option<String>,
        /// How many to show
        #[arg(short = 'n', long, default_value = "5", value_parser = clap::value_parser!(u16).range(1..=1000))]
        count: u16,
    },
    /// Run a job on this master now
    Run {
        /// The job
        name: String,
        /// Show what it would do, and run nothing
        #[arg(long)]
        dry_run: bool,
        /// Do not ask for confirmation; required without a terminal
        #[arg(short, long)]
        yes: bool,
    },
    /// Stop scheduling a job on every master; a run in progress continues
    Suspend {
        /// The job
        name: String,
    },
    /// Schedule a job again on every master, and reset its failure count
    Resume {
        /// The job
        name: String,
    },
}

pub async fn jobs(master: &Master, command: JobsCommand) -> Result<Report, Failure> {
    match command {
        JobsCommand::List => Ok(list::list(master).await),
        JobsCommand::Next { name, count } => {
            list::next(master, name.as_deref(), count.into()).await
        }
        JobsCommand::Run { name, dry_run: true, .. } => {
            run::preview(master, &find_job(master, &name)?).await
        }
        JobsCommand::Run { name, yes, .. } => {
            run::run(master, &find_job(master, &name)?, yes).await
        }
        JobsCommand::Suspend { name } => {
            set_suspended(master, &find_job(master, &name)?, true).await
        }
        JobsCommand::Resume { name } => {
            set_suspended(master, &find_job(master, &name)?, false).await
        }
    }
}

fn find_job(master: &Master, name: &str) -> Result<Job, Failure> {
    let jobs::LoadedJobs { jobs, invalid } = jobs::load(master.env, &master.settings.config_dir);
    jobs.iter().find(|job| job.name == name).cloned().ok_or_else(|| {
        let headline = match &jobs.iter().map(|job| &*job.name).collect::<Vec<_>>()[..] {
            [] => format!(
                "there is no job in {}",
                jobs::directory(&master.settings.config_dir).display()
            ),
            known => spelling::unknown("job", name, known),
        };
        let lines = [headline].into_iter().chain(invalid.into_iter().map(|(_, reason)| reason));
        Failure::new(Exit::Usage, lines.collect::<Vec<_>>().join("\n"))
    })
}

async fn set_suspended(master: &Master, job: &Job, suspend: bool) -> Result<Report, Failure> {
    let (job_store, now, user) =
        (JobStore::new(master, &job.name), master.env.now(), master.env.terminal.user());
    let switch = Suspension {
        id: new_id(master.env.clock, now),
        suspended_by: suspend.then(|| user.clone()),
    };
    job_store.update(|job_state| {
        job_state.update_from(job, None, now);
        (job_state.switch, job_state.unpublished) = (switch, true);
    })?;
    let done = format!("{} the job {}", if suspend { "suspended" } else { "resumed" }, job.name);
    tracing::info!(job = job.name, "{user} {done}");
    let published = publish(master, &job_store, Some(job)).await;
    let json = json!({"name": job.name, "suspended": suspend, "published": published.is_ok()});
    Ok(match published {
        Ok(()) => Report::new("JobSwitch", json, format!("{done} on every master\n")),
        Err(fault) => Report::new(
            "JobSwitch",
            json,
            format!("{done} on {}\n", master.settings.node),
        )
        .with_error(
            Exit::Error,
            format!(
                "the other masters have not been told: {}\nThe agent tells them once etcd answers.",
                fault.message
            ),
        ),
    })
}
