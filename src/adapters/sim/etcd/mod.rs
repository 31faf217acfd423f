//! etcd. A cluster has one store, which a member serves while it reaches a leader that reaches a
//! quorum. A member's data directory says which cluster it belongs to.

mod client;
mod data;
mod store;

use std::collections::BTreeMap;
use std::time::Duration;

pub use data::DATABASE;
pub(super) use data::run_tool;
use store::Watch;

use super::World;
use crate::change::Component;
use crate::ports::etcd::wire::request_op::Request;
use crate::ports::etcd::wire::{self, KeyValue};

#[derive(Default)]
pub struct Etcd {
    /// What it reports. Members that start again from nothing have their old one.
    id: u64,
    pub members: Vec<Registration>,
    pub is_restored: bool,
    pub keys: BTreeMap<Vec<u8>, KeyValue>,
    pub revision: i64,
    raft_index: u64,
    pub leader: Option<usize>,
    election_at: Option<Duration>,
    /// By id, the time to live and the expiry.
    leases: BTreeMap<i64, (Duration, Duration)>,
    watches: Vec<Watch>,
    /// It has a NOSPACE alarm.
    pub is_full: bool,
    /// Transactions that are still on their way, though their senders have given up.
    delayed: Vec<(Duration, wire::TxnRequest)>,
}

#[derive(Clone, Default)]
pub struct Registration {
    id: u64,
    pub master: usize,
    pub is_learner: bool,
    has_started: bool,
    /// It serves, with other data than the rest.
    pub is_corrupt: bool,
    /// How much of its database a defragmentation would free.
    pub unused_bytes: i64,
}

/// What a process of etcd has found in its data directory.
#[derive(Clone, Copy, PartialEq)]
pub struct Membership {
    /// Its index in `World::etcds`.
    pub cluster: usize,
    id: u64,
}

#[derive(Clone, Copy)]
pub(super) enum TxnFault {
    LostReply,
    Delayed,
}

impl World {
    /// The cluster that was installed, or that was last restored.
    pub fn etcd(&self) -> &Etcd {
        &self.etcds[self.current_etcd]
    }

    pub fn etcd_mut(&mut self) -> &mut Etcd {
        &mut self.etcds[self.current_etcd]
    }

    /// Writes a key as `etcdctl` would. `None` deletes it.
    pub fn put_key(&mut self, key: &str, value: Option<&[u8]>) {
        let request = match value {
            Some(value) => {
                Request::Put(wire::PutRequest { key: key.into(), value: value.into(), lease: 0 })
            }
            None => {
                Request::Delete(wire::DeleteRangeRequest { key: key.into(), range_end: Vec::new() })
            }
        };
        let success = vec![wire::RequestOp { request: Some(request) }];
        self.commit(self.current_etcd, &wire::TxnRequest { success, ..Default::default() })
            .unwrap();
    }

    pub(super) fn quorum(&self) -> usize {
        self.masters.len() / 2 + 1
    }

    /// Of the process that runs on this master, while its cluster lists it.
    pub fn etcd_member(&self, master: usize) -> Option<(usize, &Registration)> {
        let Membership { cluster, id } =
            self.masters[master].processes.get(&Component::Etcd)?.membership?;
        Some((cluster, self.etcds[cluster].members.iter().find(|it| it.id == id)?))
    }

    fn voters_reach(&self, cluster: usize, one: usize, other: usize) -> bool {
        let votes = |master: &usize| {
            self.masters[*master].is_ready(Component::Etcd)
                && self
                    .etcd_member(*master)
                    .is_some_and(|(own, it)| own == cluster && !it.is_learner)
        };
        self.can_reach(one, other) && [one, other].iter().all(votes)
    }

    fn can_lead(&self, cluster: usize, member: usize) -> bool {
        let voters = self.etcds[cluster].members.iter().filter(|it| !it.is_learner).count();
        self.all().filter(|other| self.voters_reach(cluster, member, *other)).count() > voters / 2
    }

    pub fn etcd_serves(&self, member: usize) -> bool {
        let Some((cluster, _)) = self.etcd_member(member) else { return false };
        let leads =
            |leader| self.voters_reach(cluster, member, leader) && self.can_lead(cluster, leader);
        self.etcds[cluster].leader.is_some_and(leads)
    }

    pub(super) fn tick_etcd(&mut self) {
        for master in self.all() {
            if self.masters[master].listens(Component::Etcd) && self.etcd_member(master).is_none() {
                self.end_process(
                    master,
                    Component::Etcd,
                    Some("the member has been permanently removed"),
                );
            }
        }
        (0..self.etcds.len()).for_each(|cluster| self.tick_cluster(cluster));
    }

    fn tick_cluster(&mut self, cluster: usize) {
        let (now, masters) = (self.now(), &self.masters);
        self.etcds[cluster]
            .watches
            .retain(|it| !it.events.is_closed() && masters[it.member].listens(Component::Etcd));
        if !self.etcds[cluster].leader.is_some_and(|leader| self.can_lead(cluster, leader)) {
            return self.elect_etcd_leader(cluster);
        }
        for (_, request) in
            Vec::from_iter(self.etcds[cluster].delayed.extract_if(.., |(at, _)| *at <= now))
        {
            let _ = self.commit(cluster, &request);
        }
        while let Some((&id, _)) =
            self.etcds[cluster].leases.iter().find(|(_, (_, expiry))| *expiry <= now)
        {
            self.revoke(cluster, id);
        }
    }

    fn elect_etcd_leader(&mut self, cluster: usize) {
        match self.etcds[cluster].election_at {
            None => {
                let at = self.soon(1000..2000);
                (self.etcds[cluster].leader, self.etcds[cluster].election_at) = (None, Some(at));
            }
            Some(at) if at <= self.now() => {
                let candidates =
                    Vec::from_iter(self.all().filter(|member| self.can_lead(cluster, *member)));
                self.etcds[cluster].election_at = None;
                self.rng
                    .choice(candidates)
                    .into_iter()
                    .for_each(|leader| self.make_etcd_leader(cluster, leader));
            }
            Some(_) => {}
        }
    }

    /// A new leader starts every lease afresh.
    fn make_etcd_leader(&mut self, cluster: usize, leader: usize) {
        let (now, etcd) = (self.now(), &mut self.etcds[cluster]);
        etcd.leases.values_mut().for_each(|(ttl, expiry)| *expiry = now + *ttl);
        (etcd.leader, etcd.raft_index) = (Some(leader), etcd.raft_index + 1);
        self.note(leader, "leads etcd");
    }
}
