//! Asking every member that this master has heard of, each by itself. In a disaster they need not
//! belong to one cluster, and one that serves need not have this cluster's data.

use std::collections::BTreeSet;
use std::rc::Rc;

use futures_util::future::join_all;
use indexmap::IndexSet;

use super::explain;
use super::keys::Keys;
use super::local_member::LocalMember;
use super::marker::RestoreMarker;
use crate::change::Component;
use crate::cluster::etcd::{Etcd, Member, Peer, Status};
use crate::cluster::tenant;
use crate::host::manifests::Manifests;
use crate::journal::etcd::known_cluster::{ClusterIdentity, KnownCluster};
use crate::observe::encryption::stored;
use crate::observe::master::Master;
use crate::profile::EtcdAccess;
use crate::protocol::run::event::Fault;

pub struct Survey {
    pub(super) answers: Vec<Answer>,
    pub(super) known: Option<KnownCluster>,
    pub(super) keys: Keys,
}

/// What one member has said.
pub(super) struct Answer {
    pub endpoint: String,
    pub status: Status,
    /// A learner gives none.
    pub members: Vec<Peer>,
    pub is_local: bool,
    service: Service,
}

enum Service {
    /// It is a learner, or has no quorum.
    None,
    Serves {
        identity: Option<ClusterIdentity>,
        marker: Option<RestoreMarker>,
    },
}

/// A client for these endpoints and no others.
pub(super) fn client(
    master: &Master,
    endpoints: Vec<String>,
    members: Vec<Member>,
) -> Result<Rc<Etcd>, Fault> {
    Ok(Rc::new(Etcd::new(master.env, &EtcdAccess { endpoints, ..master.etcd_access() }, members)?))
}

/// A client for the members that gave these answers.
pub(super) fn client_of<'a>(
    master: &Master,
    answers: impl IntoIterator<Item = &'a Answer>,
) -> Result<Rc<Etcd>, Fault> {
    client(master, answers.into_iter().map(|it| it.endpoint.clone()).collect(), Vec::new())
}

/// The identity of the Kubernetes cluster whose objects are in this etcd, if it has any.
pub(super) async fn identity(
    master: &Master,
    etcd: &Etcd,
) -> Result<Option<ClusterIdentity>, String> {
    let root = match master.profile().etcd_only {
        true => {
            let prefix = tenant::recorded_prefix(etcd).await.map_err(explain)?;
            format!("{}/", prefix.as_deref().unwrap_or("/registry").trim_end_matches('/'))
        }
        false => stored::root(
            &Manifests::live(master.env.fs, master.profile()).flags(Component::Apiserver),
        ),
    };
    let namespace = etcd.entry(&format!("{root}namespaces/kube-system")).await.map_err(explain)?;
    Ok(namespace.as_ref().map(ClusterIdentity::of))
}

impl Survey {
    /// It also asks the members that the first ones name.
    pub async fn take(master: &Master, also: &[Peer]) -> Result<Self, Fault> {
        let keys = Keys::of(master)?;
        let known = KnownCluster::load(master.env.fs, &master.settings.state_dir);
        let known = known.filter(|it| keys.with_first().ids().contains(&it.key_id));
        let remembered = known.iter().flat_map(|it| &it.members).chain(also).map(|it| &it.member);
        let cached = master.store.cached_members();
        let first = remembered
            .chain(&cached)
            .map(|it| it.endpoint.clone())
            .chain(master.etcd_access().endpoints);
        let (mut asked, mut survey) = (
            IndexSet::from([String::new()]),
            Self { answers: Vec::new(), known: known.clone(), keys },
        );
        let mut next = Vec::from_iter(first);
        while !next.is_empty() {
            next.retain(|endpoint| asked.insert(endpoint.clone()));
            let answers =
                join_all(next.drain(..).map(|it| Box::pin(ask(master, &survey.keys, it)))).await;
            for answer in answers.into_iter().filter_map(Result::transpose) {
                let answer = answer?;
                next.extend(answer.members.iter().map(|peer| peer.member.endpoint.clone()));
                let id = |it: &Answer| (it.status.cluster, it.status.id);
                if survey.answers.iter().all(|other| id(other) != id(&answer)) {
                    survey.answers.push(answer);
                }
            }
        }
        let is_of_founder =
            |known: &KnownCluster| survey.is_founder_alone(known.cluster_id, &known.members);
        Ok(Self { known: known.filter(|it| !is_of_founder(it)), ..survey })
    }

    /// kubeadm's first master names only itself in `--initial-cluster`. With no data it founds its
    /// cluster a second time, under the same id, while the first one still lists it.
    fn is_founder_alone(&self, cluster_id: u64, members: &[Peer]) -> bool {
        let [founder] = members else { return false };
        let lists_it = |it: &Answer| {
            it.members.len() > 1 && it.members.iter().any(|peer| peer.is_same_as(founder))
        };
        self.answers
            .iter()
            .any(|it| it.status.cluster == cluster_id && it.identity().is_some() && lists_it(it))
    }

    pub(super) fn local(&self) -> Option<&Answer> {
        self.answers.iter().find(|answer| answer.is_local)
    }

    /// The members that have quorum and this cluster's data.
    pub(super) fn serving(&self) -> impl Iterator<Item = &Answer> + Clone {
        self.answers
            .iter()
            .filter(|it| self.has_the_data(it) && self.replacement_of(it.status.cluster).is_none())
    }

    /// A voter that this member lists, and that has not answered as one of its cluster.
    pub(super) fn silent_voter<'a>(&self, of: &'a Answer) -> Option<&'a Peer> {
        let has_answered = |peer: &Peer| {
            self.answers
                .iter()
                .any(|it| (it.status.cluster, it.status.id) == (of.status.cluster, peer.id))
        };
        of.members.iter().find(|peer| peer.member.voter && !has_answered(peer))
    }

    fn has_the_data(&self, answer: &Answer) -> bool {
        let Some(found) = answer.identity() else { return false };
        // A member with no quorum takes no writes, so it is far ahead only of a cluster that has begun anew.
        let is_far_ahead = |it: &Answer| {
            matches!(it.service, Service::None) && it.status.revision > answer.status.revision * 2
        };
        match &self.known {
            _ if answer.marker().is_some() => true,
            Some(known) => known.identity.matches(found),
            None => {
                !self.is_founder_alone(answer.status.cluster, &answer.members)
                    && !self.answers.iter().any(is_far_ahead)
            }
        }
    }

    /// Whether a member serves as part of a cluster that has started again from nothing.
    pub fn has_lost_data(&self) -> bool {
        self.answers
            .iter()
            .any(|it| matches!(it.service, Service::Serves { .. }) && !self.has_the_data(it))
    }

    /// Why no member is `serving`.
    pub(super) fn trouble(&self) -> &'static str {
        match self.has_lost_data() {
            _ if self.answers.iter().any(|it| it.status.has_corrupt_alarm) => {
                "etcd has a CORRUPT alarm"
            }
            true => "etcd has started again without this cluster's data",
            false => "etcd has no quorum",
        }
    }

    /// A member of the restored cluster that has replaced this one.
    pub(super) fn replacement_of(&self, cluster_id: u64) -> Option<(&Answer, &RestoreMarker)> {
        let mut restored = self.answers.iter().filter_map(|it| Some((it, it.marker()?)));
        let own = restored.clone().map(|(_, marker)| marker).find(|it| it.cluster_id == cluster_id);
        restored.find(|(_, it)| {
            it.replaces.contains(&cluster_id) || own.is_some_and(|own| it.supersedes(own))
        })
    }

    /// The master on which some other cluster that serves was restored.
    pub(super) fn restored_other_than(&self, cluster_id: u64) -> Option<&str> {
        let markers = self.serving().filter(|it| !it.is_local).filter_map(Answer::marker);
        markers.filter(|it| it.cluster_id != cluster_id).map(|it| &*it.node).next()
    }

    /// Of every cluster that this master has heard of.
    pub(super) fn cluster_ids(&self) -> BTreeSet<u64> {
        let replaced =
            self.answers.iter().filter_map(Answer::marker).flat_map(|it| it.replaces.clone());
        let answering = self.answers.iter().map(|it| it.status.cluster);
        answering.chain(replaced).chain(self.known.as_ref().map(|it| it.cluster_id)).collect()
    }

    /// Every other member that is named by one that answers, or is remembered.
    pub(super) fn other_members(&self, own: &Peer, also: &[Peer]) -> Vec<Peer> {
        let remembered = self.known.iter().flat_map(|it| &it.members).chain(also);
        distinct(own, self.answers.iter().flat_map(|it| &it.members).chain(remembered))
    }

    /// As `other_members`, without those that a quorum with this `identity` knows to have been removed.
    pub(super) fn members_to_stop(
        &self,
        own: &Peer,
        also: &[Peer],
        identity: Option<&ClusterIdentity>,
    ) -> Vec<Peer> {
        match self
            .serving()
            .any(|it| it.identity().zip(identity).is_some_and(|(a, b)| a.matches(b)))
        {
            true => distinct(own, self.answers.iter().flat_map(|it| &it.members)),
            false => self.other_members(own, also),
        }
    }

    /// Remembers the cluster that serves, if one does.
    pub fn remember(&self, master: &Master) -> Result<(), Fault> {
        self.remember_with(master, [])
    }

    /// As `remember`, with `expected` among the members whether or not they have joined.
    pub(super) fn remember_with<'a>(
        &self,
        master: &Master,
        expected: impl IntoIterator<Item = &'a Peer>,
    ) -> Result<(), Fault> {
        let serving = self.serving().min_by_key(|answer| !answer.is_local);
        let Some(Answer {
            status,
            members,
            service: Service::Serves { identity: Some(identity), .. },
            ..
        }) = serving
        else {
            return Ok(());
        };
        let mut members = members.clone();
        for peer in expected {
            if !members.iter().any(|it| it.is_same_as(peer)) {
                members.push(peer.clone());
            }
        }
        let known = KnownCluster {
            key_id: self.keys.first_id(),
            cluster_id: status.cluster,
            identity: identity.clone(),
            revision: status.revision,
            members,
        };
        Ok(known.save(master.env.fs, &master.settings.state_dir)?)
    }
}

impl Answer {
    fn identity(&self) -> Option<&ClusterIdentity> {
        if let Service::Serves { identity, .. } = &self.service { identity.as_ref() } else { None }
    }

    pub fn marker(&self) -> Option<&RestoreMarker> {
        if let Service::Serves { marker, .. } = &self.service { marker.as_ref() } else { None }
    }

    pub fn peer(&self) -> Option<&Peer> {
        self.members.iter().find(|peer| peer.id == self.status.id)
    }

    pub fn label(&self) -> String {
        self.peer().map_or_else(|| self.endpoint.clone(), Peer::label)
    }
}

async fn ask(master: &Master, keys: &Keys, endpoint: String) -> Result<Option<Answer>, Fault> {
    let (net, etcd) = (master.env.net, client(master, vec![endpoint.clone()], Vec::new())?);
    let Ok(status) = etcd.status(&Member::at(&endpoint)).await else { return Ok(None) };
    let cluster_id = status.cluster;
    let serves = async {
        let (identity, marker) =
            (identity(master, &etcd).await.ok()?, RestoreMarker::read(&etcd, keys).await.ok()?);
        Some(Service::Serves { identity, marker: marker.filter(|it| it.cluster_id == cluster_id) })
    };
    let service = match status.leader {
        0 => Service::None,
        _ => serves.await.unwrap_or(Service::None),
    };
    // After a read that needs quorum, this list is current.
    let members = etcd.peers().await.unwrap_or_default();
    let is_local = match members.iter().find(|peer| peer.id == status.id) {
        Some(own) => own.is_local(net),
        None => {
            let url = crate::cluster::etcd::PeerUrl::resolve(net, "", &endpoint).await;
            url.is_some_and(|it| net.is_local(it.address.ip()))
        }
    };
    Ok(Some(Answer { endpoint, status, members, is_local, service }))
}

/// The other members that this master's flags and last run name, and those on the `given` hosts.
pub(super) async fn hearsay(
    master: &Master,
    member: &LocalMember,
    given: &[String],
) -> Result<Vec<Peer>, Fault> {
    let mut peers = Vec::new();
    let founders = member.flags.last("initial-cluster").unwrap_or_default().split(',');
    for (name, url) in founders.filter_map(|entry| entry.split_once('=')) {
        // A member with several peer URLs has an entry for each.
        if name != member.peer.member.name && peers.iter().all(|it: &Peer| it.member.name != name) {
            peers.push(member.peer_at(name, url).await);
        }
    }
    for Member { name, address, .. } in master.store.cached_members() {
        if let Some(address) = address.filter(|it| !master.env.net.is_local(*it)) {
            peers.push(member.peer_on(&name, &address.to_string()).await);
        }
    }
    for host in given {
        let peer = member.peer_on(host, host).await;
        peer.socket.ok_or_else(|| {
            Fault::refusal(format!("--peer {host} is no address or known host name"))
        })?;
        peers.push(peer);
    }
    Ok(peers)
}

/// The first of several that have one peer address, or one name and one client address.
fn distinct<'a>(own: &Peer, all: impl Iterator<Item = &'a Peer>) -> Vec<Peer> {
    let is_same = |a: &Peer, b: &Peer| {
        let is_guessed =
            b.id == 0 && a.member.name == b.member.name && a.member.address == b.member.address;
        a.is_same_as(b) || is_guessed
    };
    let mut found = vec![own.clone()];
    for peer in all {
        if !found.iter().any(|earlier| is_same(earlier, peer)) {
            found.push(peer.clone());
        }
    }
    found.split_off(1)
}
