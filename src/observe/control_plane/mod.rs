//! Observes the whole control plane concurrently. A query that fails or misses the deadline leaves
//! the reason in place of its result.

mod etcd;
mod host;
mod masters;
mod pods;

use std::collections::BTreeMap;

use jiff::Timestamp;
use tokio::time::{Instant, timeout_at};

use super::leader;
use super::local::Node;
use crate::change::Component;
use crate::cluster::api::{Lease, NodeView};
use crate::profile::config::Settings;
use crate::protocol::records::ClusterState;

#[cfg(test)]
pub use etcd::DataHash;
pub use etcd::{EtcdView, MemberView, observe as observe_etcd};
pub use host::{Certificate, Disk, HostView, certificates};
pub use masters::MasterView;
pub use pods::{PodView, Pods};

/// An answer, or why there is none.
pub type QueryResult<T> = Result<T, String>;

pub struct Observations {
    pub at: Timestamp,
    /// This master is first.
    pub masters: Vec<MasterView>,
    pub nodes: QueryResult<Vec<NodeView>>,
    pub etcd: QueryResult<EtcdView>,
    /// The shared control-plane endpoint, such as a load balancer, and its health.
    pub endpoint: Option<(String, QueryResult<()>)>,
    pub leases: BTreeMap<Component, QueryResult<Option<Lease>>>,
    pub pods: QueryResult<Pods>,
    pub cluster_state: QueryResult<ClusterState>,
    pub host: HostView,
}

impl Observations {
    pub fn is_worker(&self, node: &NodeView) -> bool {
        self.masters.iter().flat_map(|master| &master.node).all(|master| master.name != node.name)
    }
}

#[derive(Clone, Copy)]
pub struct Deadline(pub Instant);

#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    Quick,
    /// Also compares the etcd members' data, which makes each member read its whole database.
    Thorough,
}

impl Deadline {
    fn has_passed(self) -> bool {
        Instant::now() >= self.0
    }

    pub async fn run<T>(self, question: impl Future<Output = QueryResult<T>>) -> QueryResult<T> {
        timeout_at(self.0, question)
            .await
            .unwrap_or_else(|_| Err("no answer by the deadline".into()))
    }
}

pub async fn observe(
    settings: &Settings,
    node: &Node,
    cluster_state: impl Future<Output = QueryResult<ClusterState>>,
    deadline: Deadline,
    depth: Depth,
) -> Observations {
    let lease = async |component| {
        leader::lease_name(component, &node.live_manifests.flags(component))?;
        let read = async { node.lease(component).await.unwrap_or(Ok(None)) };
        Some((component, deadline.run(read).await))
    };
    let endpoint = async {
        let (api, url) = (node.api.as_ref().ok()?, super::endpoint::main_url(settings, node)?);
        let health = deadline.run(api.health_at(&url)).await;
        Some((url, health))
    };
    let ((masters, nodes), etcd, endpoint, controllers, schedulers, pods, cluster_state, host) = tokio::join!(
        masters::observe(&settings.node, node, deadline),
        async { Ok(etcd::observe(&*node.etcd.clone()?, deadline, depth).await) },
        endpoint,
        lease(Component::ControllerManager),
        lease(Component::Scheduler),
        deadline.run(pods::observe(node)),
        deadline.run(cluster_state),
        host::observe(settings, node, deadline),
    );
    let leases = controllers.into_iter().chain(schedulers).collect();
    Observations {
        at: node.env.now(),
        masters,
        nodes,
        etcd,
        endpoint,
        leases,
        pods,
        cluster_state,
        host,
    }
}
