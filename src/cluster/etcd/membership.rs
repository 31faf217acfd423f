//! Who belongs to etcd, and adding, promoting and removing members.

use std::net::SocketAddr;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::{Error, Etcd, Member, PeerUrl};
use crate::ports::Network;
use crate::ports::etcd::wire;

/// A member as the other members know it. It is a stored format (`docs/developers/formats.md`).
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Peer {
    /// 0 if only a flag or the operator has named it.
    pub id: u64,
    #[serde(flatten)]
    pub member: Member,
    pub peer_urls: Vec<String>,
    /// Where the first of its peer URLs leads. Ids and names change, and this stays.
    pub socket: Option<SocketAddr>,
}

impl Peer {
    pub async fn locate(net: &dyn Network, member: &wire::Member) -> Self {
        let (id, mut peer_urls) = (member.id, member.peer_urls.clone());
        peer_urls.sort();
        let first = PeerUrl::resolve(net, "", peer_urls.first().map_or("", |url| url)).await;
        Self {
            id,
            member: Member::locate(net, member).await,
            peer_urls,
            socket: first.map(|it| it.address),
        }
    }

    pub fn is_local(&self, net: &dyn Network) -> bool {
        self.socket.is_some_and(|socket| net.is_local(socket.ip()))
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.socket.is_some() && self.socket == other.socket || self.peer_urls == other.peer_urls
    }

    pub fn has_started(&self) -> bool {
        !self.member.endpoint.is_empty()
    }

    /// Whether the operator may mean it by this name, address or id.
    pub fn is_called(&self, word: &str) -> bool {
        let addresses = self.socket.map(|it| it.ip()).into_iter().chain(self.member.address);
        let ids = (self.id != 0).then(|| format!("{:x}", self.id));
        let mut words = addresses.map(|it| it.to_string()).chain(ids);
        word == self.member.name || words.any(|it| it == word)
    }

    /// As in `m3 (192.0.2.13)`.
    pub fn label(&self) -> String {
        match self.socket.map(|it| it.ip().to_string()).filter(|it| *it != self.member.name) {
            Some(address) => format!("{} ({address})", self.member.name),
            None => self.member.name.clone(),
        }
    }
}

impl Etcd {
    /// In order of their addresses. A member that lags gives an old list.
    pub async fn peers(&self) -> Result<Vec<Peer>, Error> {
        let members = self.member_list().await?;
        let mut peers = join_all(members.iter().map(|it| Peer::locate(self.env.net, it))).await;
        peers.sort_by_key(|peer| peer.socket);
        Ok(peers)
    }

    pub async fn add_learner(&self, peer_urls: &[String]) -> Result<(), Error> {
        self.call_any_member(async |member| member.add_learner(peer_urls.into()).await).await
    }

    pub async fn promote_member(&self, id: u64) -> Result<(), Error> {
        self.call_any_member(async |member| member.promote_member(id).await).await
    }

    pub async fn remove_member(&self, id: u64) -> Result<(), Error> {
        self.call_any_member(async |member| member.remove_member(id).await).await
    }
}
