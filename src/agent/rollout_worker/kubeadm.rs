//! Updates kubeadm's ConfigMap in a rollout. Each master does so while it verifies a pass, because
//! by then all masters have the side files that the ConfigMap names. The first master writes it,
//! and the others find it up to date.

use tokio::time::Instant;

use super::{POLL_INTERVAL, RolloutWorker};
use crate::change::Component;
use crate::operations::kubeadm::ConfigUpdate;
use crate::protocol::rollout::Procedure;
use crate::protocol::run::event::{Cause, Fault};
use crate::targets;

impl RolloutWorker {
    /// The update that matches the cluster's record of changes after `finished` passes.
    async fn kubeadm_config_update(&self, finished: usize) -> Result<Option<ConfigUpdate>, Fault> {
        let master = &self.master;
        if !master.profile().installer.kubeadm_config {
            return Ok(None);
        }
        match &self.rollout.procedure {
            Some(Procedure::AddNames(names)) if finished > 0 => {
                return ConfigUpdate::adding_names(master, names).await;
            }
            Some(_) => return Ok(None),
            None => {}
        }
        let cluster_state =
            self.retry_while_unavailable(async || master.cluster_state().await).await?;
        let mut rollouts = cluster_state.readable_rollouts()?.clone();
        let before = master.record_of(&rollouts, cluster_state.ever_restored).await?;
        rollouts.record_finished_passes(&self.rollout, finished);
        let after = master.record_of(&rollouts, cluster_state.ever_restored).await?;
        let (here, facts) = (master.desired(Some(&before))?.changes, targets::facts(master).await?);
        ConfigUpdate::plan(master, &after.changes, &here, &facts).await
    }

    /// Whether this pass has to write the ConfigMap, and the ConfigMap's diff over all passes.
    pub(super) async fn review_kubeadm_config(&self) -> Result<(bool, String), Fault> {
        let (pass, passes) = (self.rollout.pass, self.rollout.passes.len());
        let Some(update) = self.kubeadm_config_update(pass + 1).await? else {
            return Ok(Default::default());
        };
        update.write(&self.master, true).await?;
        let last =
            if pass == 0 && passes > 1 { self.kubeadm_config_update(passes).await? } else { None };
        Ok((update.is_needed(), last.as_ref().unwrap_or(&update).diff()))
    }

    /// A failure is only logged in a rollback, or if the apiserver was already down before the
    /// rollout. The agents then update the ConfigMap later.
    pub(super) async fn write_kubeadm_config(&self) -> Result<(), Fault> {
        let finished = if self.rollout.rolling_back { 0 } else { self.rollout.pass + 1 };
        let (began, had_api) =
            (Instant::now(), self.node_status().healthy_before.contains(&Component::Apiserver));
        loop {
            let written = match self.kubeadm_config_update(finished).await {
                Ok(Some(update)) => update.write(&self.master, false).await,
                other => other.map(|_| true),
            };
            let is_late = !had_api || began.elapsed() >= self.master.settings.timeouts.cluster;
            let reason = match written {
                Ok(true) => return Ok(()),
                _ if !is_late => {
                    tokio::time::sleep(POLL_INTERVAL / 4).await;
                    continue;
                }
                Ok(false) => "somebody else keeps writing it".into(),
                Err(fault) => fault.message,
            };
            let message = format!("kubeadm-config could not be written: {reason}");
            if had_api && !self.rollout.rolling_back {
                return Err(Fault::new(Cause::Error, message));
            }
            tracing::warn!("{message}");
            return Ok(());
        }
    }
}
