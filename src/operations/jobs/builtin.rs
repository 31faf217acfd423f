//! The built-in jobs, except for the parts that are runs: a renewal and a defragmentation.

use tokio::time::sleep;

use super::file::Task;
use super::pods;
use super::state::AttemptReport;
use crate::checks::health::format_size;
use crate::cluster::api::NodeView;
use crate::cluster::etcd::{Member, Status};
use crate::engine::progress_log::Silent;
use crate::observe::control_plane::{Certificate, Depth};
use crate::observe::master::Master;
use crate::operations::etcd::{Context, backup};
use crate::operations::{certificates, defragment};
use crate::protocol::job_record::JobResult;
use crate::protocol::run::goal::DefragmentThreshold;
use crate::{cause, list};

/// One line for each certificate that is due for renewal. `Err` says why nothing will be renewed.
pub async fn certificates_due(master: &Master, days: u32) -> Result<Vec<String>, AttemptReport> {
    let known = certificates::list_by_expiry(master).await;
    let line =
        |c: &&Certificate| format!("{} expires on {}", c.path.display(), c.expires.strftime("%F"));
    let due = known.iter().filter(|certificate| {
        certificates::expires_within(master.env.clock, certificate.expires, days)
    });
    let (others, leaves): (Vec<_>, Vec<_>) =
        due.partition(|certificate| !certificates::is_ours_to_renew(master, certificate));
    let report = |why: &str| {
        let lines = leaves.iter().chain(&others).map(line).collect::<Vec<_>>().join("\n");
        Err(AttemptReport::new(JobResult::Attention, format!("{why}\n{lines}")))
    };
    match known.first() {
        _ if days == 0 => {
            Err(AttemptReport::new(JobResult::NotDue, "`days` is 0, which turns it off"))
        }
        None => Err(AttemptReport::new(JobResult::Failed, "no certificate can be read here")),
        Some(first) if leaves.is_empty() && others.is_empty() => Err(AttemptReport::new(
            JobResult::NotDue,
            format!("{}, and no certificate expires earlier", line(&first)),
        )),
        _ if leaves.is_empty() => report(
            "quorate does not renew a certificate authority, or a kubeconfig that you gave it",
        ),
        _ if master.profile().renew_command.is_none() => {
            report("the profile has no command to renew these; see `quorate doctor`")
        }
        _ => Ok(leaves.iter().map(line).collect()),
    }
}

/// One line for each member that is due. `Err` says why none will be defragmented.
pub async fn defragmentation_due(
    master: &Master,
    threshold: DefragmentThreshold,
    allows_outage: bool,
) -> Result<Vec<String>, AttemptReport> {
    let failed = |error| AttemptReport::new(JobResult::Failed, cause::chain(&error));
    let etcd = master.etcd().await.map_err(failed)?;
    let line = |(member, status): (Member, Option<Status>)| {
        let (size, unused) =
            status.map(|it| (format_size(it.size), format_size(it.size - it.in_use)))?;
        Some(format!("defragment {}, which has {unused} unused of {size}", member.master_name()))
    };
    let due =
        Vec::from_iter(defragment::due(&etcd, Some(threshold)).await.into_iter().filter_map(line));
    if due.is_empty() {
        let (percent, size) = (threshold.unused_percent, format_size(threshold.min_bytes));
        Err(AttemptReport::new(
            JobResult::NotDue,
            format!("no member has {percent}% unused of {size} or more"),
        ))
    } else if etcd.members().iter().filter(|it| it.voter).count() < 2 && !allows_outage {
        let why = "etcd's only member is due, and would serve nothing meanwhile; set allowOutage in the job";
        Err(AttemptReport::new(JobResult::Attention, why))
    } else {
        Ok(due)
    }
}

/// Runs a built-in job that needs no lock.
pub(super) async fn run(master: &Master, task: &Task) -> Result<AttemptReport, String> {
    match *task {
        Task::Backup => {
            let taken = Box::pin(backup::take(&Context::unattended(master, &Silent)))
                .await
                .map_err(|it| it.message)?;
            let proven = format!("{} is proven", taken.path.display());
            match taken.copy.transpose() {
                Ok(None) => Ok(AttemptReport::new(JobResult::Succeeded, proven)),
                Ok(Some(url)) => Ok(AttemptReport::new(
                    JobResult::Succeeded,
                    format!("{proven}, and copied to {url}"),
                )),
                Err(reason) => Ok(AttemptReport::new(
                    JobResult::Attention,
                    format!("{proven}, but was not copied: {reason}"),
                )),
            }
        }
        Task::Pods { older_than, delay } => {
            let (api, mut deleted) = (master.node().await.api?, 0);
            for pod in pods::expired(&api, older_than).await? {
                let gone = api.delete(&pod.path(), &pod.uid).await;
                if gone.map_err(|error| {
                    format!("{}\nPods deleted before that: {deleted}", cause::chain(&error))
                })? {
                    tracing::info!("deleted the terminated pod {pod}");
                    deleted += 1;
                }
                sleep(delay).await;
            }
            Ok(AttemptReport::new(JobResult::Succeeded, format!("pods deleted: {deleted}")))
        }
        Task::Cpus { minimum } => {
            let control_plane =
                master.observe(master.settings.timeouts.health * 6, Depth::Quick).await;
            let nodes =
                control_plane.nodes.as_ref()?.iter().filter(|node| control_plane.is_worker(node));
            Ok(check_worker_cpus(&nodes.collect::<Vec<_>>(), minimum))
        }
        Task::Command { .. } | Task::Certificates { .. } | Task::Defragment(_) => {
            unreachable!("these are commands or runs")
        }
    }
}

/// What a job would do now, as far as that is known without running anything.
pub async fn preview(master: &Master, task: &Task) -> Result<Vec<String>, String> {
    let run = |what: &str, argv: &Vec<String>| {
        let words = argv.iter().map(|word| if word.contains('\n') { "SCRIPT" } else { word });
        format!("{what} `{}`", words.collect::<Vec<_>>().join(" "))
    };
    Ok(match task {
        Task::Command { argv, guard, reboot, .. } => {
            let steps = [
                guard.as_ref().map(|argv| run("ask the guard", argv)),
                Some(run("run", argv)),
                reboot
                    .as_ref()
                    .map(|argv| run("drain and reboot, depending on the exit status of", argv)),
            ];
            steps.into_iter().flatten().collect()
        }
        Task::Certificates { days } => match certificates_due(master, *days).await {
            Ok(due) => due
                .into_iter()
                .chain(
                    master
                        .profile()
                        .renew_command
                        .iter()
                        .map(|argv| run("back up, run", argv) + ", and restart each component"),
                )
                .collect(),
            Err(report) => vec![report.detail],
        },
        Task::Pods { older_than, .. } => {
            let pods = pods::expired(&*master.node().await.api?, *older_than).await?;
            pods.iter().map(|pod| format!("delete the pod {pod}")).collect()
        }
        Task::Cpus { .. } => vec![Box::pin(self::run(master, task)).await?.detail],
        Task::Backup => {
            let save = format!(
                "save a backup in {}, and prove it",
                master.settings.backup_directory().display()
            );
            let copy = master.settings.backup.copy_to.iter().map(|it| format!("copy it to {it}"));
            [save].into_iter().chain(copy).collect()
        }
        Task::Defragment(threshold) => {
            defragmentation_due(master, *threshold, true).await.unwrap_or_else(|it| vec![it.detail])
        }
    })
}

fn check_worker_cpus(workers: &[&NodeView], minimum: u32) -> AttemptReport {
    let small = |node: &&&NodeView| node.cpu_millicores.unwrap_or(0) < u128::from(minimum) * 1000;
    let name = |node: &&NodeView| match node.cpu_millicores {
        Some(thousandths) => format!("{} ({})", node.name, thousandths as f64 / 1000.0),
        None => format!("{} (unknown)", node.name),
    };
    match workers.iter().filter(small).map(name).collect::<Vec<_>>() {
        none if none.is_empty() => AttemptReport::new(
            JobResult::Succeeded,
            format!("none of the {} workers has fewer than {minimum} vCPUs", workers.len()),
        ),
        some => AttemptReport::new(
            JobResult::Attention,
            format!(
                "{} of {} workers have fewer than {minimum} vCPUs: {}",
                some.len(),
                workers.len(),
                list(&some)
            ),
        ),
    }
}
