//! Determines the health of the other masters. The sources, most trusted first: a direct request, a
//! lease that the peer renews, the proof that it published on releasing the lock, and its mirror
//! pods.

use std::net::IpAddr;

use futures_util::future::join_all;
use jiff::SignedDuration;
use tokio::sync::OnceCell;

use super::local::Node;
use super::masters::Peer;
use crate::cause;
use crate::change::{Change, ChangeSet, Component, Edit, Flags, NodeValues};
use crate::cluster::api::MirrorPod;
use crate::cluster::etcd::{Etcd, Member, PeerUrl};
use crate::plan::{ConditionContext, Resolved, template_flags};
use crate::profile::Profile;
use crate::protocol::records::{Claimant, ClusterState, HealthProof};

/// A live leader renews every two seconds.
const MAX_LEASE_AGE: SignedDuration = SignedDuration::from_secs(6);

/// The health of each etcd voter. A voter with a peer URL in `urls` is also dialled there.
pub async fn voters(etcd: &Etcd, cluster_state: &ClusterState, urls: &[PeerUrl]) -> Vec<Voter> {
    let ask = async |member: Member| Voter {
        // Try twice: the previous master's restart may have caused an election, which fails one
        // read.
        health: match etcd.health(&member).await {
            Ok(()) => Ok(()),
            Err(_) => etcd.health(&member).await,
        },
        peer_listener: member.listens_to_peers(etcd.env.net, urls).await,
        label: member.label(),
        local: member.is_local(etcd.env.net),
        marked_down: cluster_state.is_marked_down(member.address, &member.name),
        name: member.master_name(),
    };
    join_all(etcd.members().into_iter().filter(|member| member.voter).map(ask)).await
}

/// One round of questions to the other masters. Each is asked at most once.
pub struct PeerSurvey<'a> {
    node: &'a Node,
    cluster_state: &'a ClusterState,
    peers: Vec<(Peer, OnceCell<Result<(), String>>)>,
    mirrors: OnceCell<Result<Vec<MirrorPod>, String>>,
}

impl<'a> PeerSurvey<'a> {
    pub fn new(node: &'a Node, cluster_state: &'a ClusterState, peers: &[Peer]) -> Self {
        let peers = peers.iter().map(|peer| (peer.clone(), OnceCell::new())).collect();
        Self { node, cluster_state, peers, mirrors: OnceCell::new() }
    }

    /// A component's state on each peer, in the order of the peers.
    pub async fn component_statuses(&self, component: Component) -> Vec<CopyStatus> {
        let ask = self
            .peers
            .iter()
            .map(|(peer, apiserver)| self.component_status(component, peer, apiserver));
        join_all(ask).await
    }

    /// Reports the leader if it is on another master. That proves that one copy works, although the
    /// lease does not give its address.
    pub async fn leader_elsewhere(&self, component: Component) -> Option<CopyStatus> {
        let lease = self.node.lease(component).await?.ok()??;
        let host = lease.host();
        let fresh = self.node.env.now().duration_since(lease.renew_time?).abs() < MAX_LEASE_AGE;
        let elsewhere =
            !host.is_empty() && !host.eq_ignore_ascii_case(&self.node.env.processes.hostname());
        let peers = Vec::from_iter(self.peers.iter().map(|(peer, _)| peer));
        let is_marked =
            self.cluster_state.down.iter().any(|marked| may_be_leader(marked, host, &peers));
        (fresh && elsewhere && !is_marked).then(|| CopyStatus::Up(format!("{host} leads")))
    }

    /// Whether each peer, by name, runs with the set's changes.
    pub async fn adoption(
        &self,
        set: &ChangeSet,
        keyed_hash: &str,
        profile: &Profile,
    ) -> Vec<(String, Adoption)> {
        let mut found = Vec::new();
        for (peer, _) in &self.peers {
            let mirrors = self.mirrors_of(peer).await.unwrap_or_default();
            let of = |change| self.adoption_on(peer, &mirrors, change, keyed_hash, profile);
            let agreed = |a, b| if a == b { a } else { Adoption::Unknown };
            let adoption = set.changes.iter().map(of).reduce(agreed).unwrap_or(Adoption::Has);
            found.push((peer.name.clone(), adoption));
        }
        found
    }

    fn adoption_on(
        &self,
        peer: &Peer,
        mirrors: &[&MirrorPod],
        change: &Change,
        keyed_hash: &str,
        profile: &Profile,
    ) -> Adoption {
        let resolve = |mirror: &&MirrorPod| {
            let node = NodeValues { name: Some(mirror.node.clone()), address: Some(peer.address) };
            let pods = mirrors.iter().map(|mirror| &mirror.pod).collect();
            ConditionContext::Pods(pods, &node)
                .resolve(change)
                .and_then(Resolved::unless_refused)
                .ok()
        };
        let edits = mirrors.first().and_then(resolve).map(|change| change.edits);
        let shows = |edit: &Edit| {
            let container = mirrors.iter().find_map(|it| it.pod.container(edit.component))?;
            let args = container.arguments().unwrap_or_default();
            Some(edit.arguments_match(&template_flags(profile, edit.component, &args)))
        };
        let proof = self.cluster_state.proof_of(peer.address);
        let recorded = proof.is_some_and(|proof| proof.changes.contains(keyed_hash));
        // A mirror pod shows only arguments. Other edits need the proof that the peer published.
        let has = |edit: &Edit| {
            shows(edit).unwrap_or(edit.if_present) && (edit.is_only_arguments() || recorded)
        };
        let has_it = match (self.fresh_proof(peer), &edits) {
            (None, Some(edits)) => edits.iter().all(has),
            _ => recorded,
        };
        let shows_none = |edits: Vec<Edit>| edits.iter().all(|edit| shows(edit) == Some(false));
        match has_it {
            true => Adoption::Has,
            false if !recorded && edits.is_some_and(shows_none) => Adoption::Lacks,
            false => Adoption::Unknown,
        }
    }

    async fn component_status(
        &self,
        component: Component,
        peer: &Peer,
        apiserver: &OnceCell<Result<(), String>>,
    ) -> CopyStatus {
        let say = |what: &str| format!("{} {what}", peer.name);
        if self.cluster_state.is_marked_down(Some(peer.address), &peer.name) {
            return CopyStatus::Down(say("counts as down since its lock was released by force"));
        }
        // A copy cannot work without its own apiserver, and a dead master's records outlive it.
        if let Err(reason) = apiserver.get_or_init(|| self.ask_apiserver(peer)).await {
            return CopyStatus::Down(say(&format!("has no working apiserver: {reason}")));
        }
        if component == Component::Apiserver {
            return CopyStatus::Up(say("answers"));
        }
        let flags = self.node.live_manifests.flags(component);
        // These usually listen only on loopback, so no answer does not mean that they are down.
        if !listens_on_loopback(&flags) {
            match self.node.healthz(component, &flags, peer.address).await {
                Ok(Ok(())) => return CopyStatus::Up(say("answers")),
                Ok(Err(reason)) => return CopyStatus::Down(say(&format!("answers {reason}"))),
                Err(_) => {}
            }
        }
        match self.fresh_proof(peer).map(|proof| proof.healthy.contains(&component)) {
            Some(true) => {
                return CopyStatus::Up(say("reported it healthy when it released the lock"));
            }
            Some(false) => {
                return CopyStatus::Unknown(say(
                    "did not report it healthy when it released the lock",
                ));
            }
            None => {}
        }
        let ready = |mirror: &&MirrorPod| {
            mirror
                .pod
                .container(component)
                .is_some_and(|c| mirror.ready_containers.contains(&c.name))
        };
        match self.mirrors_of(peer).await {
            Ok(mirrors) if mirrors.iter().any(ready) => {
                CopyStatus::Up(say("has a ready mirror pod"))
            }
            Ok(_) => CopyStatus::Unknown(say("has no ready mirror pod")),
            Err(reason) => CopyStatus::Unknown(say(&format!("cannot be looked up: {reason}"))),
        }
    }

    async fn ask_apiserver(&self, peer: &Peer) -> Result<(), String> {
        self.node.api.clone()?.health(self.node.apiserver_at(peer.address)).await
    }

    fn fresh_proof(&self, peer: &Peer) -> Option<&HealthProof> {
        self.cluster_state.fresh_proof(peer.address, self.node.env.now())
    }

    async fn mirrors_of(&self, peer: &Peer) -> Result<Vec<&MirrorPod>, String> {
        let list =
            async || self.node.api.clone()?.mirror_pods().await.map_err(|e| cause::chain(&e));
        let all = self.mirrors.get_or_init(list).await.as_ref()?;
        Ok(all.iter().filter(|m| m.address == Some(peer.address) || m.node == peer.name).collect())
    }
}

/// Whether a master that is marked down could be the leader. A marker has the node name, which may
/// differ from the lease's host name, so only a master that has been removed is ruled out.
fn may_be_leader(marked: &Claimant, leader: &str, peers: &[&Peer]) -> bool {
    marked.address.is_none()
        || marked.node.eq_ignore_ascii_case(leader)
        || peers.iter().any(|it| it.name == marked.node || Some(it.address) == marked.address)
}

pub fn listens_on_loopback(flags: &Flags) -> bool {
    let bound = flags.last("bind-address").and_then(|address| address.parse::<IpAddr>().ok());
    bound.is_some_and(|address| address.is_loopback())
}

#[derive(Debug, Clone)]
pub struct Voter {
    pub name: String,
    pub label: String,
    pub local: bool,
    pub health: Result<(), String>,
    /// Whether its peers can dial it.
    pub peer_listener: Result<(), String>,
    /// Its lock was released by force, so its old run may still stop it at any moment.
    pub marked_down: bool,
}

/// Whether another master runs with a change.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Adoption {
    Has,
    /// Its mirror pods show it to run with no part of the change.
    Lacks,
    /// It has a part, or nothing shows what it has.
    Unknown,
}

/// The state of a component on another master, with the evidence for it.
#[derive(Debug, Clone, PartialEq)]
pub enum CopyStatus {
    Up(String),
    Down(String),
    Unknown(String),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_master_marked_down_may_be_the_leader_unless_it_has_been_removed() {
        let peer = Peer { name: "m2".into(), address: [192, 0, 2, 2].into() };
        let doubts = |node: &str, last: Option<u8>| {
            let address = last.map(|last| [192, 0, 2, last].into());
            let marked =
                Claimant { node: node.into(), address, run: "r".into(), change: "c".into() };
            may_be_leader(&marked, "leader", &[&peer])
        };
        assert!(!doubts("m9", Some(9)));
        for (node, last) in [("m9", None), ("m9", Some(2)), ("m2", Some(9)), ("Leader", Some(9))] {
            assert!(doubts(node, last), "{node} {last:?}");
        }
    }
}
