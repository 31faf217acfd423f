//! Asking whether one of this master's own processes is the elected leader.

use super::leader;
use super::local::Node;
use crate::change::{Component, Flags};
use crate::cluster::api::Lease;
use crate::host::process::Process;

/// What it takes to believe that a process leads.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Evidence {
    /// It says so itself, in its metrics.
    Metrics,
    /// Where its metrics cannot be read, the lease may name this host. Masters can share a host name.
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
    /// `None` also where it cannot be told.
    pub async fn leadership(&self, component: Component, evidence: Evidence) -> Option<Leadership> {
        let own = self.processes.iter().filter(|process| process.component == component);
        let process = own.max_by_key(|process| process.age)?.clone();
        let (flags, started) = (Flags::parse(&process.args), self.env.now() - process.age);
        let (namespace, name) = leader::lease_name(component, &flags)?;
        let lease = self.api.as_ref().ok()?.lease(&namespace, &name).await.ok()??;
        // The process is asked last, since one that has lost its lease exits.
        let metrics = self.metrics(component, &flags).await.unwrap_or_default();
        let leads = leader::says_it_leads(component, &metrics).unwrap_or_else(|| {
            evidence == Evidence::MetricsOrHostName
                && leader::was_won_on(&lease, &self.env.processes.hostname(), started)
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
    /// Frees the lease, but only once its holder is dead. If that fails, it expires as it would have.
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
