//! Where each etcd member can be reached.

use std::net::IpAddr;

use http::Uri;
use serde::{Deserialize, Serialize};

use crate::cluster::addresses;
use crate::ports::Network;
use crate::ports::etcd::wire;
use crate::text::unbracket;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub endpoint: String,
    pub address: Option<IpAddr>,
    pub voter: bool,
}

impl Member {
    pub(super) async fn locate(net: &dyn Network, member: &wire::Member) -> Self {
        let endpoint = endpoint(member);
        let host = endpoint.parse::<Uri>().ok().and_then(|url| url.host().map(str::to_owned));
        Self {
            // A member that was added and has not yet started has no name.
            name: if member.name.is_empty() {
                format!("{:x}", member.id)
            } else {
                member.name.clone()
            },
            address: addresses::resolve(net, &host.unwrap_or_default()).await,
            endpoint,
            voter: !member.is_learner,
        }
    }

    /// Whichever member is at this endpoint, for a call to it alone.
    pub fn at(endpoint: &str) -> Self {
        Self { name: endpoint.into(), endpoint: endpoint.into(), address: None, voter: true }
    }

    pub fn is_local(&self, net: &dyn Network) -> bool {
        self.address.is_some_and(|address| net.is_local(address))
    }

    /// Where it serves clients.
    pub fn socket(&self) -> Option<std::net::SocketAddr> {
        Some((self.address?, self.endpoint.parse::<Uri>().ok()?.port_u16()?).into())
    }

    /// The name to show for its master. Platform9 names members by UUID, so the address is used
    /// there.
    pub fn master_name(&self) -> String {
        let is_uuid =
            self.name.len() == 36 && self.name.chars().all(|c| c == '-' || c.is_ascii_hexdigit());
        self.address
            .filter(|_| is_uuid)
            .map_or_else(|| self.name.clone(), |address| address.to_string())
    }

    /// As in `m3 (192.0.2.13:2379)`.
    pub fn label(&self) -> String {
        let authority = self.endpoint.split_once("://").map_or("no address", |(_, rest)| rest);
        format!("{} ({authority})", self.name)
    }
}

/// A member may advertise `0.0.0.0` or a loopback address, which would lead to our own member and
/// count it twice. Its peer URL has the host that others use.
fn endpoint(member: &wire::Member) -> String {
    let parse =
        |urls: &[String]| urls.iter().filter_map(|url| url.parse().ok()).collect::<Vec<Uri>>();
    let routable = |url: &&Uri| {
        url.host().map(unbracket).is_some_and(|host| match host.parse::<IpAddr>() {
            Ok(address) => !address.is_loopback() && !address.is_unspecified(),
            Err(_) => host != "localhost",
        })
    };
    let (clients, peers) = (parse(&member.client_urls), parse(&member.peer_urls));
    let Some(client) = clients.iter().find(routable).or(clients.first()) else {
        return String::new();
    };
    let host =
        Some(client).filter(routable).or(peers.iter().find(routable)).unwrap_or(client).host();
    let (scheme, port) =
        (client.scheme_str().unwrap_or("https"), client.port_u16().unwrap_or(2379));
    format!("{scheme}://{}:{port}", host.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reached_at(clients: &[&str]) -> String {
        endpoint(&wire::Member {
            client_urls: clients.iter().map(ToString::to_string).collect(),
            peer_urls: vec!["https://192.0.2.13:2380".into()],
            ..Default::default()
        })
    }

    #[test]
    fn a_routable_client_url_is_preferred() {
        assert_eq!(reached_at(&["http://127.0.0.1:2379", "https://m3:4001"]), "https://m3:4001");
        assert_eq!(reached_at(&["https://[2001:db8::3]:2379"]), "https://[2001:db8::3]:2379");
    }

    #[test]
    fn an_unusable_host_is_replaced_by_that_of_the_peer_url() {
        assert_eq!(reached_at(&["https://0.0.0.0:4001"]), "https://192.0.2.13:4001");
        assert_eq!(reached_at(&["http://localhost:2379"]), "http://192.0.2.13:2379");
    }
}
