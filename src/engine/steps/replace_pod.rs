//! The quick way to replace a pod: its manifest is moved aside until the old pod has exited. The
//! time without a manifest is called the gap. No rollback, revert or repair uses it.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use super::Executor;
use crate::change::Component;
use crate::host::aside::Aside;
use crate::host::manifests::Manifests;
use crate::host::process::Process;
use crate::journal::run::Run;
use crate::manifest::Pod;
use crate::observe::election::{LeaderEvidence, Leadership};
use crate::observe::local::{Node, bind_address, secure_port, uses_only_local_etcd};
use crate::plan::FileEdit;
use crate::ports::{Env, Fs};
use crate::profile::{ManifestGap, Profile};
use crate::protocol::run::event::{Fault, Step};
use crate::protocol::run::policy::Policy;

const APISERVER: Component = Component::Apiserver;
/// If the old pod takes longer to exit, the gap gains nothing. An apiserver also gets its grace
/// period.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait for the new process to listen before the old leader's lease is released anyway.
const LISTEN_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn edited_components(edits: &[FileEdit]) -> Vec<Component> {
    let pods = edits.iter().flat_map(|edit| Pod::parse(&edit.before));
    pods.flat_map(|pod| pod.containers).filter_map(|container| container.component).collect()
}

fn is_regular_manifest(fs: &dyn Fs, profile: &Profile, manifest: &Path) -> bool {
    manifest.parent() == Some(&profile.manifests) && !fs.is_symlink(manifest)
}

/// Decides whether a run may use the gap. The plan and the steps share this rule.
pub struct ManifestRemovalRule<'a> {
    pub profile: &'a Profile,
    pub policy: Policy,
}

impl<'a> ManifestRemovalRule<'a> {
    pub(super) fn gap_for(&self, fs: &dyn Fs, edits: &[FileEdit]) -> Option<&'a ManifestGap> {
        let (profile, components) = (self.profile, edited_components(edits));
        // A crash during the gap would leave the whole cluster down until a person stepped in.
        let may_be_last = self.policy.allows_outage
            && components.iter().any(|it| matches!(it, Component::Etcd | Component::Apiserver));
        profile.gap.as_ref().filter(|gap| {
            self.policy.is_routine()
                && profile.restart.is_none()
                && !components.is_empty()
                && components.iter().all(|component| gap.components.contains(component))
                && !may_be_last
                && edits.iter().all(|edit| is_regular_manifest(fs, profile, &edit.path))
        })
    }

    /// The apiserver's manifest, if that is to be set aside while etcd's pod is replaced. An
    /// apiserver with no etcd leaves its clients hanging. One of them is the kubelet, which would
    /// wait half a minute for it before starting the new etcd.
    pub fn apiserver_to_stop_first(
        &self,
        env: Env,
        edits: &[FileEdit],
        restarts: &BTreeSet<Component>,
    ) -> Option<PathBuf> {
        let gap = self
            .gap_for(env.fs, edits)
            .filter(|_| edited_components(edits).contains(&Component::Etcd))?;
        let live = Manifests::live(env.fs, self.profile);
        let source = live.sources.iter().find(|it| it.pod.container(APISERVER).is_some())?;
        let is_alone =
            source.pod.containers.iter().filter(|it| it.component.is_some()).count() == 1;
        let applies = gap.components.contains(&APISERVER)
            && restarts.contains(&Component::Etcd)
            // With its old manifest, the apiserver might not start against the new etcd.
            && !restarts.contains(&APISERVER)
            && uses_only_local_etcd(env.net, &live.flags(APISERVER));
        (applies && is_alone && is_regular_manifest(env.fs, self.profile, &source.path))
            .then(|| source.path.clone())
    }
}

impl<'a> Executor<'a> {
    pub(super) fn gap_rule(&self, run: &Run) -> ManifestRemovalRule<'a> {
        ManifestRemovalRule { profile: self.profile(), policy: run.policy() }
    }

    pub(super) async fn stop_apiserver<'p>(
        &mut self,
        run: &Run,
        node: &Node,
        manifest: &'p Path,
        is_strict: bool,
    ) -> Result<Aside<'p>, Fault> {
        let aside = Aside::take(self.master.env.fs, manifest)?;
        self.await_exit(node, &[APISERVER]).await;
        // The wait was long enough for the last quorum check to be stale.
        self.await_safe(run, Step::Write, is_strict).await.map(|()| aside)
    }

    /// Called early, since nothing slow may come between the last check of the lock and the write.
    pub(super) async fn leases_to_release(&self, run: &Run, edits: &[FileEdit]) -> Vec<Leadership> {
        let mut leases = Vec::new();
        if self
            .gap_rule(run)
            .gap_for(self.master.env.fs, edits)
            .is_some_and(|gap| gap.release_lease)
        {
            let node = self.master.node().await;
            for component in edited_components(edits) {
                leases.extend(node.leadership(component, LeaderEvidence::Metrics).await);
            }
        }
        leases
    }

    pub(super) async fn write_with_gap(
        &self,
        gap: &ManifestGap,
        node: &Node,
        edits: &[FileEdit],
        leases: &[Leadership],
    ) -> Result<(), Fault> {
        let asides: Vec<_> = edits
            .iter()
            .map(|edit| Aside::take(self.master.env.fs, &edit.path))
            .collect::<Result<_, _>>()?;
        if self.await_exit(node, &edited_components(edits)).await {
            sleep(gap.pause).await;
        }
        let mut pairs = asides.into_iter().zip(edits);
        pairs.try_for_each(|(aside, edit)| aside.replace(&edit.before, &edit.after))?;
        // The run goes on meanwhile, so that a crash is still seen at once.
        for old in leases {
            spawn_local(release_lease_to_new_process(self.master.node().await, old.clone()));
        }
        Ok(())
    }

    /// Whether the components' old processes all exited in time.
    async fn await_exit(&self, node: &Node, components: &[Component]) -> bool {
        let outgoing = node.processes.iter().filter(|it| components.contains(&it.component));
        let apiserver =
            node.live_manifests.find(APISERVER).filter(|_| components.contains(&APISERVER));
        let limit = EXIT_TIMEOUT
            + apiserver.map(|(pod, _)| pod.termination_grace_period()).unwrap_or_default();
        let began = Instant::now();
        self.log.detail("waiting for the old pod to end");
        while outgoing.clone().any(Process::is_alive) {
            if began.elapsed() >= limit.min(self.timeouts().kubelet) {
                return false;
            }
            sleep(Duration::from_millis(50)).await;
        }
        true
    }
}

/// Releases the old leader's lease when the new process opens its port. A standby tries for the
/// lease every few seconds, but a starting process tries at once. So the new process wins it, and
/// is verified as leader with no further restart.
async fn release_lease_to_new_process(node: Node, old: Leadership) {
    let component = old.process.component;
    let flags = node.live_manifests.flags(component);
    let server = SocketAddr::new(bind_address(&flags), secure_port(component, &flags));
    let listens = async {
        while !node.env.net.accepts(&server.to_string()).await {
            sleep(Duration::from_millis(10)).await;
        }
    };
    let _ = timeout(LISTEN_TIMEOUT, listens).await;
    old.release(&node).await;
}
