//! Finding the masters, and asking each one's components directly.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use futures_util::future::join_all;
use jiff::SignedDuration;
use tokio::sync::OnceCell;

use super::{Deadline, QueryResult};
use crate::cause;
use crate::change::Component;
use crate::cluster::Error;
use crate::cluster::api::NodeView;
use crate::observe::local::Node;
use crate::observe::masters::{self, Peer};
use crate::observe::peers::listens_on_loopback;

#[derive(Debug, Clone)]
pub struct MasterView {
    pub name: String,
    pub address: IpAddr,
    pub node: Option<NodeView>,
    pub apiserver: QueryResult<()>,
    /// How far its clock is ahead of this master's, and the margin of error.
    pub clock_skew: Option<(SignedDuration, SignedDuration)>,
    /// The health of its controller-manager and scheduler, if they could be reached directly.
    pub component_health: BTreeMap<Component, QueryResult<()>>,
}

/// This master is checked without waiting for the list of masters, which the API may be slow to
/// give.
pub async fn observe(
    name: &str,
    node: &Node,
    deadline: Deadline,
) -> (Vec<MasterView>, QueryResult<Vec<NodeView>>) {
    let own =
        Peer { name: name.into(), address: node.address().unwrap_or(Ipv4Addr::LOCALHOST.into()) };
    let ask = async |peers: Vec<Peer>| {
        join_all(peers.iter().map(|peer| master(node, &peer.name, peer.address, deadline))).await
    };
    let known = OnceCell::new();
    let known = async || {
        let find = async || deadline.run(masters::find(node)).await.unwrap_or_default().peers;
        known.get_or_init(find).await.clone()
    };
    // Even with stacked etcd, a master may have lost its member. Find such masters through the API.
    let without_member = async {
        let chain = |error: Error| cause::chain(&error);
        let (nodes, advertised, known) = tokio::join!(
            deadline.run(async { node.api.clone()?.nodes().await.map_err(chain) }),
            deadline.run(async { node.api.clone()?.apiservers().await.map_err(chain) }),
            known(),
        );
        let is_known = |address: &IpAddr| {
            node.env.net.is_local(*address) || known.iter().any(|peer| peer.address == *address)
        };
        let advertised = advertised.unwrap_or_default();
        let is_further = |node: &&NodeView| {
            (node.has_master_label || node.addresses.iter().any(|a| advertised.contains(a)))
                && !node.addresses.iter().any(is_known)
                && known.iter().all(|peer| peer.name != node.name)
        };
        let peer =
            |n: &NodeView| Some(Peer { name: n.name.clone(), address: *n.addresses.first()? });
        (ask(nodes.iter().flatten().filter(is_further).filter_map(peer).collect()).await, nodes)
    };
    let (own, peers, (further, nodes)) =
        tokio::join!(ask(vec![own]), async { ask(known().await).await }, without_member);
    let mut masters = [own, peers, further].concat();
    for (index, master) in masters.iter_mut().enumerate() {
        let is_its = |address: &IpAddr| {
            *address == master.address || index == 0 && node.env.net.is_local(*address)
        };
        let mut all = nodes.iter().flatten();
        master.node =
            all.find(|n| n.name == master.name || n.addresses.iter().any(is_its)).cloned();
    }
    (masters, nodes)
}

async fn master(node: &Node, name: &str, address: IpAddr, deadline: Deadline) -> MasterView {
    let is_local = node.env.net.is_local(address);
    let server = if is_local { node.apiserver() } else { node.apiserver_at(address) };
    let answer = async |component| {
        let flags = node.live_manifests.flags(component);
        // These usually listen only on loopback, so no answer does not mean that they are down.
        let reachable = (!is_local && !listens_on_loopback(&flags)).then_some(address)?;
        Some((component, deadline.run(node.healthz(component, &flags, reachable)).await.ok()?))
    };
    let (apiserver, skew, controllers, scheduler) = tokio::join!(
        deadline.run(async { node.api.clone()?.health(server).await }),
        deadline.run(async { node.api.clone()?.clock_skew(server).await }),
        answer(Component::ControllerManager),
        answer(Component::Scheduler),
    );
    MasterView {
        name: name.into(),
        address,
        node: None,
        apiserver: apiserver.map_err(|reason| format!("{server}: {reason}")),
        clock_skew: skew.ok(),
        component_health: controllers.into_iter().chain(scheduler).collect(),
    }
}
