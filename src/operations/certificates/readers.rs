//! Restarting the other static pods that mount a renewed file, such as kube-vip with `admin.conf`.

use std::collections::BTreeSet;
use std::path::Path;

use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use crate::engine::steps::{Executor, POLL_INTERVAL, format_duration, planned, unhealthy_fault};
use crate::host::manifests::Manifests;
use crate::host::runtime::{self, Instance};
use crate::host::side;
use crate::journal::run::Run;
use crate::manifest::{Container, Pod};
use crate::plan::SideEdit;
use crate::ports::{Env, Fs};
use crate::protocol::run::event::{Direction, Fault};

/// A container in a static pod that is not a control-plane component.
struct OtherContainer<'a> {
    env: Env,
    pod: &'a Pod,
    container: &'a Container,
    node: String,
}

impl<'a> OtherContainer<'a> {
    fn all(env: Env, live: &'a Manifests) -> impl Iterator<Item = Self> {
        let pods = live.sources.iter().map(|source| &source.pod);
        pods.filter(|pod| pod.restarts_containers()).flat_map(move |pod| {
            let others = pod.containers.iter().filter(|it| it.component.is_none());
            others.map(move |container| Self { env, pod, container, node: live.node_name(env) })
        })
    }

    fn name(&self) -> String {
        format!("{}/{}", self.pod.name, self.container.name)
    }

    async fn running(&self) -> Result<Option<Instance>, String> {
        let all = runtime::instances(self.env, self.pod, &self.node, &self.container.name).await;
        let all = all.map_err(|reason| format!("cannot be looked up: {reason}"))?;
        Ok(all.into_iter().rfind(|instance| instance.is_running))
    }
}

/// The latest write to any of `files` that the container mounts. It uses the inode's ctime, which
/// a rollback also updates.
fn last_written(
    fs: &dyn Fs,
    pod: &Pod,
    container: &Container,
    files: &[SideEdit],
) -> Option<Timestamp> {
    let mounted = container.mounts.iter().filter_map(|it| pod.host_path(container, &it.mount_path));
    let mounted: Vec<_> = mounted.filter_map(|path| side::resolve(fs, &path).ok()).collect();
    let written = |path: &Path| Some(fs.metadata(path).ok()?.changed);
    let visible =
        files.iter().filter(|file| mounted.iter().any(|mount| file.path.starts_with(mount)));
    visible.filter_map(|file| written(&file.path)).max()
}

/// The static-pod containers outside the control plane, except those known to be down.
pub async fn other_containers(executor: &Executor<'_>) -> BTreeSet<String> {
    let (live, mut names) =
        (Manifests::live(executor.master.env.fs, executor.profile()), BTreeSet::new());
    for reader in OtherContainer::all(executor.master.env, &live) {
        names.extend((!matches!(reader.running().await, Ok(None))).then(|| reader.name()));
    }
    names
}

/// Restarts only containers that are older than the files they mount, so it is safe to repeat and
/// also works for a rollback.
pub async fn restart_other_readers(executor: &Executor<'_>, run: &Run) -> Result<(), Fault> {
    let (live, mut files) =
        (Manifests::live(executor.master.env.fs, executor.profile()), run.load_edits()?.side_files);
    files.retain(|file| file.before != file.after);
    let ran = planned(run)?.other_containers;
    for reader in OtherContainer::all(executor.master.env, &live) {
        let Some(written) =
            last_written(executor.master.env.fs, reader.pod, reader.container, &files)
        else {
            continue;
        };
        let restarted = restart_if_older(executor, &reader, written, ran.contains(&reader.name()));
        let explain = |why| format!("{} mounts a renewed file, and {why}", reader.pod.name);
        match (restarted.await.map_err(explain), run.state.direction) {
            (Err(reason), Direction::Undo) if !ran.contains(&reader.name()) => {
                executor.log.note(&reason)
            }
            (Err(reason), _) => return Err(unhealthy_fault(reason)),
            (Ok(()), _) => {}
        }
    }
    Ok(())
}

async fn restart_if_older(
    executor: &Executor<'_>,
    reader: &OtherContainer<'_>,
    written: Timestamp,
    must_run: bool,
) -> Result<(), String> {
    if let Some(old) = reader.running().await?.filter(|it| it.created < written) {
        executor.log.note(&format!("restarting {}, which mounts a renewed file", reader.pod.name));
        let stopped =
            runtime::stop(executor.master.env, &old, reader.pod.termination_grace_period()).await;
        stopped.map_err(|why| format!("cannot be stopped: {why}"))?;
    }
    let (began, timeouts) = (Instant::now(), executor.timeouts());
    let is_settled = |new: Instance| {
        new.created >= written
            && executor.master.env.now().duration_since(new.created).unsigned_abs()
                >= timeouts.settle
    };
    while must_run && !reader.running().await.ok().flatten().is_some_and(is_settled) {
        if began.elapsed() >= timeouts.verify {
            return Err(format!("has not stayed up within {}", format_duration(timeouts.verify)));
        }
        sleep(POLL_INTERVAL * 2).await;
    }
    Ok(())
}
