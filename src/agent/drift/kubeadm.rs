//! Keeps kubeadm's patch directory up to date. It also updates kubeadm's ConfigMap when no rollout
//! has done so: after an upgrade of quorate or Kubernetes, or after an abandoned rollout.

use std::time::Duration;

use tokio::time::Instant;

use super::repair::require_same_apiserver_version;
use crate::host::process;
use crate::observe::desired::ClusterRecord;
use crate::observe::master::Master;
use crate::operations::kubeadm::{self, ConfigUpdate};
use crate::plan::Facts;
use crate::plan::desired::DesiredChange;
use crate::plan::drift::Drift;
use crate::protocol::run::event::Fault;
use crate::targets;

/// A sync asks the API, so with unchanged inputs it is repeated only this often.
const REPEAT_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct KubeadmSync {
    /// What the last complete sync was made from, and when.
    synced: Option<(String, Instant)>,
    logged_error: String,
}

impl KubeadmSync {
    pub async fn sync(
        &mut self,
        master: &Master,
        record: &ClusterRecord,
        changes: &[DesiredChange],
        facts: Option<&Facts>,
        verdicts: &[Drift],
    ) {
        let installer = &master.profile().installer;
        let last = record.rollouts.recent.last().map(|rollout| rollout.id.clone());
        let version = facts.and_then(|facts| facts.version.as_ref().ok());
        let own = Vec::from_iter(changes.iter().map(|it| (&it.provenance.id, it.pass, it.name())));
        let inputs = format!("{:?}", (last, record.rollouts.version(), version, own, verdicts));
        let is_current = self.synced.as_ref().is_some_and(|(synced, at)| {
            *synced == inputs && (changes.is_empty() || at.elapsed() < REPEAT_INTERVAL)
        });
        if is_current || !installer.kubeadm_config && installer.patches.is_none() {
            return;
        }
        match update(master, record, changes).await {
            Ok(is_done) => self.synced = is_done.then(|| (inputs, Instant::now())),
            Err(fault) if fault.message == self.logged_error => {}
            Err(fault) => {
                tracing::warn!("cannot update kubeadm's patches or ConfigMap: {}", fault.message);
                self.logged_error = fault.message;
            }
        }
    }
}

/// `false` if it has to be done again.
async fn update(
    master: &Master,
    record: &ClusterRecord,
    changes: &[DesiredChange],
) -> Result<bool, Fault> {
    if process::is_running(master.env.processes, "kubeadm") {
        return Ok(false);
    }
    let facts = targets::facts(master).await?;
    let Ok(version) = &facts.version else { return Ok(false) };
    let config = ConfigUpdate::plan(master, &record.changes, changes, &facts).await?;
    if let Some(folder) = &master.profile().installer.patches {
        let lasting = changes.iter().filter(|desired| desired.survives_upgrade(version));
        let patches = kubeadm::patches(lasting, config.as_ref(), &facts)?;
        kubeadm::write_patches(master.env.fs, folder, &patches)?;
        kubeadm::remove_other_patches(master.env.fs, folder, &patches)?;
    }
    // Manual edits to the ConfigMap are left for a rollout, whose diff shows them.
    let Some(config) = config.filter(ConfigUpdate::is_outdated) else { return Ok(true) };
    // Read after the ConfigMap, so that a rollout which has begun since makes the write fail.
    let cluster_state = master.cluster_state().await?;
    let rollouts = cluster_state.current_rollouts()?;
    let first =
        cluster_state.agents.iter().filter(|it| !it.etcd_only).map(|agent| &agent.node).min();
    if rollouts.active().is_some()
        || rollouts.version() != record.rollouts.version()
        || first != Some(&master.settings.node)
        || require_same_apiserver_version(master).await.is_err()
    {
        return Ok(false);
    }
    let is_written = config.write(master, false).await?;
    if is_written {
        tracing::info!("brought kubeadm-config up to date\n{}", config.diff());
    }
    Ok(is_written)
}
