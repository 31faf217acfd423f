//! Where etcd's members reach each other.

use std::net::SocketAddr;

use futures_util::future::join_all;
use http::Uri;

use super::{Error, Etcd, Member};
use crate::cluster::addresses;
use crate::ports::Network;

/// A member's peer URL, as registered in the cluster. Only `etcdctl member update` changes it.
#[derive(Debug, Clone, PartialEq)]
pub struct PeerUrl {
    pub member: String,
    pub url: String,
    pub https: bool,
    pub address: SocketAddr,
}

impl Etcd {
    pub async fn peer_urls(&self) -> Result<Vec<PeerUrl>, Error> {
        let members = self.member_list().await?;
        let urls = members.iter().flat_map(|member| {
            member.peer_urls.iter().map(|url| PeerUrl::resolve(self.env.net, &member.name, url))
        });
        Ok(join_all(urls).await.into_iter().flatten().collect())
    }
}

impl PeerUrl {
    pub async fn resolve(net: &dyn Network, member: &str, url: &str) -> Option<Self> {
        let parsed: Uri = url.parse().ok()?;
        let address =
            SocketAddr::new(addresses::resolve(net, parsed.host()?).await?, parsed.port_u16()?);
        let https = parsed.scheme_str() == Some("https");
        Some(Self { member: member.into(), url: url.into(), https, address })
    }
}

impl Member {
    /// Succeeds if the member accepts a connection at any of its peer URLs in `urls`, or has none
    /// there.
    pub async fn listens_to_peers(
        &self,
        net: &dyn Network,
        urls: &[PeerUrl],
    ) -> Result<(), String> {
        let mut outcome = Ok(());
        for PeerUrl { url, address, .. } in urls.iter().filter(|url| url.member == self.name) {
            if addresses::accepts(net, address).await {
                return Ok(());
            }
            outcome = Err(format!("nothing listens at its peer URL, {url}"));
        }
        outcome
    }
}
