//! The built-in jobs, except for the certificate renewal itself, which is a run.

use tokio::time::sleep;

use super::file::Task;
use super::pods;
use super::state::Report;
use crate::cluster::api::NodeView;
use crate::observe::control_plane::{Certificate, Depth};
use crate::observe::master::Master;
use crate::operations::certificates;
use crate::protocol::job_record::Ending;
use crate::{cause, list};

/// One line for each certificate that is due for renewal. `Err` says why nothing will be renewed.
pub async fn certificates_due(master: &Master, days: u32) -> Result<Vec<String>, Report> {
    let known = certificates::known(master).await;
    let line =
        |c: &&Certificate| format!("{} expires on {}", c.path.display(), c.expires.strftime("%F"));
    let due = known
        .iter()
        .filter(|certificate| certificates::is_due(master.env.clock, certificate.expires, days));
    let (others, leaves): (Vec<_>, Vec<_>) =
        due.partition(|certificate| !certificates::is_ours_to_renew(master, certificate));
    let report = |why: &str| {
        let lines = leaves.iter().chain(&others).map(line).collect::<Vec<_>>().join("\n");
        Err(Report::new(Ending::Attention, format!("{why}\n{lines}")))
    };
    match known.first() {
        _ if days == 0 => Err(Report::new(Ending::NotDue, "`days` is 0, which turns it off")),
        None => Err(Report::new(Ending::Failed, "no certificate can be read here")),
        Some(first) if leaves.is_empty() && others.is_empty() => Err(Report::new(
            Ending::NotDue,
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
pub(super) async fn perform(master: &Master, task: &Task) -> Result<Report, String> {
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
            Ok(Report::new(Ending::Succeeded, format!("pods deleted: {deleted}")))
        }
        Task::Cpus { minimum } => {
            let control_plane =
                master.observe(master.settings.timeouts.health * 6, Depth::Quick).await;
            let nodes =
                control_plane.nodes.as_ref()?.iter().filter(|node| control_plane.is_worker(node));
            Ok(small_workers(&nodes.collect::<Vec<_>>(), minimum))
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
        Task::Cpus { .. } => vec![perform(master, task).await?.detail],
    })
}

fn small_workers(workers: &[&NodeView], minimum: u32) -> Report {
    let small = |node: &&&NodeView| node.cpus.unwrap_or(0) < u128::from(minimum) * 1000;
    let name = |node: &&NodeView| match node.cpus {
        Some(thousandths) => format!("{} ({})", node.name, thousandths as f64 / 1000.0),
        None => format!("{} (unknown)", node.name),
    };
    match workers.iter().filter(small).map(name).collect::<Vec<_>>() {
        none if none.is_empty() => Report::new(
            Ending::Succeeded,
            format!("none of the {} workers has fewer than {minimum} vCPUs", workers.len()),
        ),
        some => Report::new(
            Ending::Attention,
            format!(
                "{} of {} workers have fewer than {minimum} vCPUs: {}",
                some.len(),
                workers.len(),
                list(&some)
            ),
        ),
    }
}
