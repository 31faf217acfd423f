//! The built-in jobs, except for the certificate renewal itself, which is a run.

use tokio::time::sleep;

use super::file::Task;
use super::pods;
use super::state::AttemptReport;
use crate::cluster::api::NodeView;
use crate::observe::control_plane::{Certificate, Depth};
use crate::observe::master::Master;
use crate::operations::certificates;
use crate::protocol::job_record::JobResult;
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

/// Runs a built-in job that needs only the Kubernetes API.
pub(super) async fn run_api_task(master: &Master, task: &Task) -> Result<AttemptReport, String> {
    match *task {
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
        Task::Command { .. } | Task::Certificates { .. } => unreachable!("these need the host"),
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
        Task::Cpus { .. } => vec![run_api_task(master, task).await?.detail],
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
