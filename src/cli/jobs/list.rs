//! `jobs list` and `jobs next`. Both are read-only.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::agent::client::Client;
use crate::cli::failure::Failure;
use crate::cli::output::{BAD, BOLD, Exit, GOOD, Report, WARNING, columns, paint, table, word};
use crate::observe::master::Master;
use crate::operations::jobs::file::Scope;
use crate::operations::jobs::status::{JobStatus, JobView, LastAttempt};
use crate::operations::jobs::store::JobStore;
use crate::operations::jobs::{self, Job};
use crate::protocol::job_record::JobResult;
use crate::protocol::records::ClusterState;
use crate::{cause, host};

async fn cluster_state(master: &Master) -> Option<ClusterState> {
    let cluster_state =
        tokio::time::timeout(master.settings.timeouts.health, master.cluster_state()).await;
    let cluster_state = cluster_state.ok().and_then(Result::ok);
    if cluster_state.is_none() {
        master
            .env
            .terminal
            .tell("note: etcd does not answer, so this is only what this master knows\n");
    }
    cluster_state
}

fn view<'a>(
    master: &Master,
    job: &'a Job,
    cluster_state: Option<&ClusterState>,
) -> Result<JobView<'a>, host::Error> {
    let (job_state, shared) = (
        JobStore::new(master, &job.name).read()?,
        cluster_state.and_then(|cluster_state| cluster_state.jobs.get(&job.name)),
    );
    Ok(JobView::new(job, &master.settings.node, job_state, shared, master.env.now()))
}

pub async fn list(master: &Master) -> Report {
    let jobs::LoadedJobs { jobs, mut invalid } =
        jobs::load(master.env, &master.settings.config_dir);
    let (cluster_state, agent) = (
        if jobs.is_empty() { None } else { cluster_state(master).await },
        Client::connect(master.env.net).await.is_some(),
    );
    let mut statuses = Vec::new();
    for job in &jobs {
        match view(master, job, cluster_state.as_ref()) {
            Ok(view) => statuses.push(view.status()),
            Err(error) => {
                invalid.push((JobStore::new(master, &job.name).directory, cause::chain(&error)))
            }
        }
    }
    let mut text = statuses
        .iter()
        .map(|job| describe(job, &master.settings.node))
        .collect::<Vec<_>>()
        .join("\n");
    if jobs.is_empty() {
        text += &format!("no jobs in {}\n", jobs::directory(&master.settings.config_dir).display());
    } else if !agent {
        text += "\nThe agent is not running, so none of them fires here.\n";
    }
    let errors: Value =
        invalid.iter().map(|(path, error)| json!({"path": path, "error": error})).collect();
    let report = Report::new(
        "Jobs",
        json!({"node": master.settings.node, "agent": agent, "jobs": statuses, "invalid": errors}),
        text,
    );
    let reasons: Vec<_> = invalid.into_iter().map(|(_, reason)| reason).collect();
    if reasons.is_empty() { report } else { report.with_error(Exit::Usage, reasons.join("\n")) }
}

fn describe(job: &JobStatus, node: &str) -> String {
    let row = |label: &str, text: String| vec![format!("  {label}"), text];
    let mut schedule =
        format!("{} in {}", job.resolved_schedule.as_ref().unwrap_or(&job.schedule), job.time_zone);
    if job.resolved_schedule.as_ref().is_some_and(|resolved| *resolved != job.schedule) {
        schedule += &format!(", chosen at random from {}", job.schedule);
    }
    let mut rows =
        vec![row("schedule", format!("{schedule}, on {}", word(job.run_on).replace('-', " ")))];
    rows.extend(job.next.map(|next| row("next", next.to_string())));
    rows.extend((job.missed > 0).then(|| row("missed", job.missed.to_string())));
    rows.extend(
        job.last_start
            .filter(|_| job.state == "running")
            .map(|at| row("began", format!("{at:.0}"))),
    );
    let others =
        job.masters.iter().filter(|last| job.run_on == Scope::EachMaster && last.node != node);
    for last in job.last.iter().chain(others) {
        let LastAttempt { node, started, finished, .. } = last;
        let when = format!("{}, {started:.0} to {finished:.0}", result_word(last.result));
        rows.push(row(
            &format!("last on {node}"),
            when + &last.run.as_ref().map(|run| format!(", run {run}")).unwrap_or_default(),
        ));
        rows.extend(last.detail.lines().map(|line| row("", line.into())));
    }
    let state = [job.state.replace('-', " ")]
        .into_iter()
        .chain(job.reason.clone())
        .collect::<Vec<_>>()
        .join(" ");
    let state = if job.state == "suspended" { paint(BAD, state) } else { state };
    format!("{}: {state}\n{}", paint(BOLD, &job.name), columns(&rows))
}

pub fn result_word(ending: JobResult) -> String {
    let style = match ending {
        JobResult::Succeeded | JobResult::NotDue => GOOD,
        JobResult::Attention | JobResult::Skipped => WARNING,
        JobResult::Failed => BAD,
    };
    paint(style, word(ending).replace('-', " "))
}

pub async fn next(master: &Master, name: Option<&str>, count: usize) -> Result<Report, Failure> {
    let jobs = match name {
        Some(name) => vec![super::find_job(master, name)?],
        None => jobs::load(master.env, &master.settings.config_dir).jobs,
    };
    let (cluster_state, mut firings) = (cluster_state(master).await, Vec::new());
    for job in &jobs {
        let view = view(master, job, cluster_state.as_ref())?;
        match view.status() {
            JobStatus { next: None, state, reason, .. } => master.env.terminal.tell(&format!(
                "note: {} is {state} {}\n",
                job.name,
                reason.unwrap_or_default()
            )),
            _ => firings.extend(view.upcoming(count).into_iter().map(|at| (at, job))),
        }
    }
    firings.sort_by_key(|(at, _)| *at);
    firings.truncate(count);
    let local = |at: Timestamp, job: &Job| {
        at.to_zoned_datetime(job.zone.clone()).strftime("%a %F %T %Z").to_string()
    };
    let rows: Vec<_> = firings
        .iter()
        .map(|(at, job)| [at.to_string(), local(*at, job), job.name.clone()])
        .collect();
    let text = if rows.is_empty() {
        "nothing is scheduled\n".into()
    } else {
        table(["AT", "JOB'S TIME ZONE", "JOB"], &rows)
    };
    let firings: Value =
        firings.iter().map(|(at, job)| json!({"at": at, "name": job.name})).collect();
    Ok(Report::new("Firings", json!({"firings": firings}), text))
}
