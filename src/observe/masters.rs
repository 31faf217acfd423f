//! Finds the other masters. A master is a host with an apiserver: an etcd member may have none, and
//! a Node may be a worker.

use std::net::IpAddr;
use std::time::Duration;

use indexmap::IndexMap;
use tokio::time::timeout;

use super::local::Node;
use crate::cause;
use crate::cluster::Error;
use crate::cluster::api::{Api, MirrorPod, NodeView};

/// With stacked etcd the members identify the masters, so an unresponsive API must not delay a run
/// that may be repairing it.
const API_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, PartialEq)]
pub struct Peer {
    pub name: String,
    pub address: IpAddr,
}

#[derive(Debug, Default)]
pub struct Masters {
    /// This master's address, as the others know it.
    pub own: Option<IpAddr>,
    pub peers: Vec<Peer>,
}

/// Each host's addresses, by Node name. The apiserver's address comes first.
type Hosts = IndexMap<String, Vec<IpAddr>>;

pub async fn find(node: &Node) -> Result<Masters, String> {
    let all = if node.is_stacked() {
        let members = node.etcd.clone()?.members().into_iter();
        let peer = |m: crate::cluster::etcd::Member| {
            Some(Peer { address: m.address?, name: m.master_name() })
        };
        with_apiserver(node, members.filter_map(peer).collect()).await
    } else {
        let hosts =
            hosts_from_api(&*node.api.clone()?).await.map_err(|error| cause::chain(&error))?;
        let peer =
            |(name, addresses): (_, Vec<_>)| Some(Peer { name, address: *addresses.first()? });
        hosts.into_iter().filter_map(peer).collect()
    };
    let (own, peers): (Vec<_>, _) =
        all.into_iter().partition(|peer: &Peer| node.env.net.is_local(peer.address));
    Ok(Masters { own: own.first().map(|own| own.address), peers })
}

/// Treats each etcd member as a master, unless the API shows that its host has no apiserver.
async fn with_apiserver(node: &Node, mut members: Vec<Peer>) -> Vec<Peer> {
    let Ok(api) = &node.api else { return members };
    let find_hosts = async {
        let advertised = api.apiservers().await.ok()?;
        members.iter().find(|member| !advertised.contains(&member.address))?;
        hosts_from_api(api).await.ok()
    };
    if let Ok(Some(hosts)) = timeout(API_TIMEOUT, find_hosts).await {
        members.retain(|member| node.env.net.is_local(member.address) || is_among(&hosts, member));
    }
    members
}

fn is_among(hosts: &Hosts, member: &Peer) -> bool {
    hosts.contains_key(&member.name) || hosts.values().flatten().any(|a| *a == member.address)
}

async fn hosts_from_api(api: &Api) -> Result<Hosts, Error> {
    let (mirrors, nodes, advertised) =
        tokio::try_join!(api.mirror_pods(), api.master_nodes(), api.apiservers())?;
    Ok(merge(&mirrors, nodes, &advertised))
}

/// Combines three sources, because each can miss a master: an apiserver that is down is not
/// advertised, a Node may lack its role label, and a mirror pod may lag.
fn merge(mirrors: &[MirrorPod], labelled: Vec<NodeView>, advertised: &[IpAddr]) -> Hosts {
    let claims: Vec<_> = mirrors.iter().filter_map(|m| Some((m, m.apiserver_address()?))).collect();
    // Some masters all advertise one virtual address.
    let is_shared = |address: &IpAddr| claims.iter().filter(|(_, a)| a == address).count() > 1;
    let mut hosts = Hosts::new();
    for &(mirror, address) in &claims {
        let own = Some(address).filter(|address| !is_shared(address));
        hosts.entry(mirror.node.clone()).or_default().extend(own.into_iter().chain(mirror.address));
    }
    for node in labelled {
        hosts.entry(node.name).or_default().extend(node.addresses);
    }
    for address in advertised {
        if !is_shared(address) && !hosts.values().flatten().any(|known| known == address) {
            hosts.insert(address.to_string(), vec![*address]);
        }
    }
    hosts
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn address(last: u8) -> IpAddr {
        [192, 0, 2, last].into()
    }

    fn mirror(program: &str, host: u8, advertises: u8) -> MirrorPod {
        let command = [program.to_owned(), format!("--advertise-address={}", address(advertises))];
        MirrorPod::read(&json!({
            "metadata": {"name": "pod", "annotations": {"kubernetes.io/config.mirror": ""}},
            "spec": {"nodeName": format!("node{host}"), "containers": [{"command": command}]},
            "status": {"hostIP": address(host)},
        }))
        .unwrap()
    }

    fn first_addresses(hosts: &Hosts) -> Vec<IpAddr> {
        hosts.values().map(|addresses| addresses[0]).collect()
    }

    #[test]
    fn a_master_in_several_sources_counts_once_and_an_etcd_only_host_does_not_count() {
        let mirrors = [mirror("kube-apiserver", 1, 11), mirror("etcd", 4, 4)];
        let node = |host| NodeView {
            name: format!("node{host}"),
            addresses: vec![address(host)],
            ..NodeView::default()
        };
        let hosts = merge(&mirrors, vec![node(1), node(2)], &[address(11), address(3)]);
        assert_eq!(first_addresses(&hosts), [11, 2, 3].map(address));
        let is_master =
            |host| is_among(&hosts, &Peer { name: "etcd".into(), address: address(host) });
        assert_eq!([1, 4].map(is_master), [true, false]);
    }

    #[test]
    fn a_shared_virtual_address_is_not_counted_as_a_master() {
        let mirrors = [1, 2].map(|host| mirror("kube-apiserver", host, 100));
        let hosts = merge(&mirrors, Vec::new(), &[address(100)]);
        assert_eq!(first_addresses(&hosts), [1, 2].map(address));
    }
}
