//! Whether this master's etcd member and its peers reach each other.
//!
//! A member that no peer can dial still serves its clients, over the connections that it opens
//! itself, so its health check does not show the fault. The kernel's connection table does: a peer
//! that reaches a member keeps a stream open to it, and a peer that is rejected does not.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crate::cluster::etcd::PeerUrl;
use crate::ports::{Connection, Network};
use crate::protocol::run::baseline::PeerConnections;

/// The time between two samples. A connection that is rejected in the handshake closes much sooner.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);

impl PeerConnections {
    pub async fn observe(net: &dyn Network, urls: &[PeerUrl]) -> Self {
        let first = net.connections();
        tokio::time::sleep(SAMPLE_INTERVAL).await;
        let (own, others): (Vec<_>, Vec<_>) =
            urls.iter().map(|url| url.address).partition(|address| net.is_local(address.ip()));
        Self::from_connections(net, first.intersection(&net.connections()), &own, &others)
    }

    fn from_connections<'a>(
        net: &dyn Network,
        connections: impl Iterator<Item = &'a Connection>,
        own: &[SocketAddr],
        others: &[SocketAddr],
    ) -> Self {
        let mut links = Self::default();
        for (local, remote) in connections {
            if others.contains(remote) {
                links.outbound.insert(remote.ip());
            } else if own.contains(local) && !net.is_local(remote.ip()) {
                links.inbound.insert(remote.ip());
            }
        }
        links
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Describes the peer connections lost since `before`, allowing for `down` peers that are down.
    /// Addresses are counted, not matched, because a peer with several may dial from any of them.
    pub fn lost_since(&self, before: &Self, down: usize) -> Option<String> {
        let lost = |was: &BTreeSet<IpAddr>, is: &BTreeSet<IpAddr>| {
            (is.len() + down < was.len()).then(|| crate::list(was.difference(is)))
        };
        let inbound = lost(&before.inbound, &self.inbound)
            .map(|who| format!("its peers at {who} do not reach it"));
        inbound.or_else(|| {
            lost(&before.outbound, &self.outbound)
                .map(|who| format!("it does not reach its peers at {who}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::ENV;

    fn links(connections: &[(&str, &str)]) -> PeerConnections {
        let at = |address: &str| format!("198.51.100.{address}").parse().unwrap();
        let connections: Vec<_> = connections.iter().map(|(a, b)| (at(a), at(b))).collect();
        PeerConnections::from_connections(
            ENV.net,
            connections.iter(),
            &[at("1:2380")],
            &[at("2:2380"), at("3:2380")],
        )
    }

    const OUT: [(&str, &str); 2] = [("1:40001", "2:2380"), ("1:40002", "3:2380")];
    const IN: [(&str, &str); 2] = [("1:2380", "2:40003"), ("1:2380", "3:40004")];

    #[test]
    fn a_member_that_only_dials_out_has_lost_its_peers() {
        let before = links(&[OUT, IN].concat());
        let clients = [("1:2379", "2:40005"), ("1:2390", "3:40006")];
        let lost = links(&[OUT, clients].concat()).lost_since(&before, 0).unwrap();
        assert_eq!(lost, "its peers at 198.51.100.2, 198.51.100.3 do not reach it");
        assert!(links(&IN).lost_since(&before, 0).unwrap().starts_with("it does not reach"));
        assert_eq!(before.lost_since(&before, 0), None);
    }

    #[test]
    fn a_peer_that_has_gone_down_meanwhile_is_not_waited_for() {
        let (before, now) = (links(&[OUT, IN].concat()), links(&[OUT[0], IN[0]]));
        assert_eq!([0, 1].map(|down| now.lost_since(&before, down).is_some()), [true, false]);
    }
}
