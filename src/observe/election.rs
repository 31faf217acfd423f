//! Asking whether one of this master's own processes is the elected leader.

use super::leader;
use super::local::Node;
use crate::change::{Component, Flags};
use crate::cluster::api::Lease;
use crate::host::process::Process;

/// The evidence that is accepted for a process being the leader.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum LeaderEvidence {
    /// The process's own metrics say so.
    Metrics,
    /// If its metrics cannot be read, it is enough that the lease names this host. This is weaker,
    /// because masters can share a host name.
    MetricsOrHostName,
}

/// A lease, and the process here that holds it.
#[derive(Clone)]
pub struct Leadership {
    pub process: Process,
    pub lease: Lease,
    namespace: String,
    name: String,
}

impl Node {
    /// `None` if the local process is not the leader, or if that cannot be determined.
    pub async fn leadership(
        &self,
        component: Component,
        evidence: LeaderEvidence,
    ) -> Option<Leadership> {
        let own = self.processes.iter().filter(|process| process.component == component);
        let process = own.max_by_key(|process| process.age)?.clone();
        let (flags, started) = (Flags::parse(&process.args), self.env.now() - process.age);
        let (namespace, name) = leader::lease_name(component, &flags)?;
        let lease = self.api.as_ref().ok()?.lease(&namespace, &name).await.ok()??;
        // The process is asked last, since one that has lost its lease exits.
        let metrics = self.metrics(component, &flags).await.unwrap_or_default();
        let leads = leader::is_leader_in_metrics(component, &metrics).unwrap_or_else(|| {
            evidence == LeaderEvidence::MetricsOrHostName
                && leader::was_acquired_by(&lease, &self.env.processes.hostname(), started)
        });
        (leads && !lease.holder_identity.is_empty()).then_some(Leadership {
            process,
            lease,
            namespace,
            name,
        })
    }
}

impl Leadership {
    /// Releases the lease, but only if its holder has exited. If that fails, the lease expires as
    /// usual.
    pub async fn release(&self, node: &Node) {
        let (Ok(api), false) = (&node.api, self.process.is_alive()) else { return };
        let component = self.process.component;
        match api.release_lease(&self.namespace, &self.name, &self.lease.holder_identity).await {
            Ok(true) => {
                tracing::info!("released the lease of the old {component}, which has exited")
            }
            Ok(false) => {}
            Err(error) => tracing::warn!("cannot release the lease of {component}: {error}"),
        }
    }
}
