//! Restarting the other static pods that mount a renewed file, such as kube-vip with `admin.conf`.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Instant;

use jiff::Timestamp;
use tokio::time::sleep;

use super::{Live, TICK, broke, span};
use crate::host::manifests::Manifests;
use crate::host::{runtime, side};
use crate::manifest::{Container, Pod};
use crate::plan::SideEdit;
use crate::run::event::{Direction, Fault};
use crate::run::journal::Run;

impl Live<'_> {
    /// It goes by what is older than its files, so it can be repeated, and serves a rollback too.
    pub(super) async fn restart_other_readers(&self, run: &Run) -> Result<(), Fault> {
        let (live, mut files) = (Manifests::live(self.profile()), run.done()?.side);
        files.retain(|file| file.before != file.after);
        let pods = live.sources.iter().map(|source| &source.pod);
        for pod in pods.filter(|pod| pod.restarts_containers()) {
            for container in pod.containers.iter().filter(|it| it.component.is_none()) {
                let Some(written) = last_written(pod, container, &files) else { continue };
                let restarted =
                    self.restart_if_older(pod, &live.node_name(), container, written).await;
                let blame = |why| format!("{} mounts a renewed file, and {why}", pod.name);
                match (restarted.map_err(blame), run.state.direction) {
                    (Err(reason), Direction::Forward) => return Err(broke(reason)),
                    (Err(reason), Direction::Undo) => self.voice.note(&reason),
                    (Ok(()), _) => {}
                }
            }
        }
        Ok(())
    }

    async fn restart_if_older(
        &self,
        pod: &Pod,
        node: &str,
        container: &Container,
        written: Timestamp,
    ) -> Result<(), String> {
        let running = async || {
            let all = runtime::instances(pod, node, &container.name).await;
            let all = all.map_err(|reason| format!("cannot be looked up: {reason}"))?;
            Ok::<_, String>(all.into_iter().rfind(|instance| instance.is_running))
        };
        let Some(old) = running().await?.filter(|it| it.created < written) else { return Ok(()) };
        self.voice.note(&format!("restarting {}, which mounts a renewed file", pod.name));
        runtime::stop(&old, pod.grace())
            .await
            .map_err(|why| format!("cannot be stopped: {why}"))?;
        let (began, timeouts) = (Instant::now(), self.timeouts());
        while began.elapsed() < timeouts.verify {
            if let Ok(Some(new)) = running().await
                && new.id != old.id
                && Timestamp::now().duration_since(new.created).unsigned_abs() >= timeouts.settle
            {
                return Ok(());
            }
            sleep(TICK * 2).await;
        }
        Err(format!("has not stayed up within {} of its restart", span(timeouts.verify)))
    }
}

/// Of those among `files` that the container mounts. It is the inode's time, which a rollback moves too.
fn last_written(pod: &Pod, container: &Container, files: &[SideEdit]) -> Option<Timestamp> {
    let mounted = container.mounts.iter().filter_map(|it| pod.host_path(container, &it.mount_path));
    let mounted: Vec<_> = mounted.filter_map(|path| side::resolve(&path).ok()).collect();
    let written = |path: &Path| {
        let file = path.metadata().ok()?;
        Timestamp::new(file.ctime(), file.ctime_nsec().try_into().ok()?).ok()
    };
    let seen = files.iter().filter(|file| mounted.iter().any(|mount| file.path.starts_with(mount)));
    seen.filter_map(|file| written(&file.path)).max()
}
