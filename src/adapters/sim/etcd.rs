//! etcd: one store, which a member serves while it reaches a leader that reaches a quorum.

use std::collections::BTreeMap;
use std::io::Write;
use std::rc::Rc;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::{self, LocalBoxStream};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::sleep;

use super::{Port, World, or_hang};
use crate::change::Component;
use crate::ports::etcd::wire::request_op::Request;
use crate::ports::etcd::wire::{self, KeyValue};
use crate::ports::etcd::{Error, EtcdConnector, EtcdMember, Result};

#[derive(Default)]
pub struct Etcd {
    pub keys: BTreeMap<Vec<u8>, KeyValue>,
    revision: i64,
    raft_index: u64,
    pub leader: Option<usize>,
    election_at: Option<Duration>,
    /// By id, the time to live and the expiry.
    leases: BTreeMap<i64, (Duration, Duration)>,
    watches: Vec<Watch>,
    /// It has a NOSPACE alarm.
    pub is_full: bool,
    /// What becomes of the next transaction that a master sends.
    pub(super) txn_faults: BTreeMap<usize, TxnFault>,
    /// Transactions that are still on their way, though their senders have given up.
    delayed: Vec<(Duration, wire::TxnRequest)>,
}

#[derive(Clone, Copy)]
pub(super) enum TxnFault {
    LostReply,
    Delayed,
}

struct Watch {
    client: usize,
    member: usize,
    range: wire::watch_request::Create,
    events: UnboundedSender<()>,
}

fn contains(start: &[u8], end: &[u8], key: &[u8]) -> bool {
    match end {
        [] => key == start,
        [0] => key >= start,
        _ => (start..end).contains(&key),
    }
}

impl World {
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
        self.commit(&wire::TxnRequest { success, ..Default::default() }).unwrap();
    }

    pub(super) fn quorum(&self) -> usize {
        self.masters.len() / 2 + 1
    }

    fn members_reach(&self, one: usize, other: usize) -> bool {
        self.can_reach(one, other)
            && [one, other].iter().all(|it| self.masters[*it].is_ready(Component::Etcd))
    }

    fn can_lead(&self, member: usize) -> bool {
        self.all().filter(|other| self.members_reach(member, *other)).count() >= self.quorum()
    }

    pub fn etcd_serves(&self, member: usize) -> bool {
        self.etcd
            .leader
            .is_some_and(|leader| self.members_reach(member, leader) && self.can_lead(leader))
    }

    pub(super) fn tick_etcd(&mut self) {
        let (now, masters) = (self.now(), &self.masters);
        self.etcd
            .watches
            .retain(|it| !it.events.is_closed() && masters[it.member].listens(Component::Etcd));
        if !self.etcd.leader.is_some_and(|leader| self.can_lead(leader)) {
            return self.elect_etcd_leader();
        }
        for (_, request) in Vec::from_iter(self.etcd.delayed.extract_if(.., |(at, _)| *at <= now)) {
            let _ = self.commit(&request);
        }
        while let Some((&id, _)) = self.etcd.leases.iter().find(|(_, (_, expiry))| *expiry <= now) {
            self.revoke(id);
        }
    }

    fn elect_etcd_leader(&mut self) {
        if self.etcd.election_at.is_none() {
            (self.etcd.leader, self.etcd.election_at) = (None, Some(self.soon(1000..2000)));
        } else if self.etcd.election_at <= Some(self.now()) {
            let candidates = Vec::from_iter(self.all().filter(|member| self.can_lead(*member)));
            self.etcd.election_at = None;
            self.rng
                .choice(candidates)
                .into_iter()
                .for_each(|leader| self.make_etcd_leader(leader));
        }
    }

    /// A new leader starts every lease afresh.
    fn make_etcd_leader(&mut self, leader: usize) {
        let now = self.now();
        self.etcd.leases.values_mut().for_each(|(ttl, expiry)| *expiry = now + *ttl);
        (self.etcd.leader, self.etcd.raft_index) = (Some(leader), self.etcd.raft_index + 1);
        self.note(leader, "leads etcd");
    }

    fn commit(&mut self, request: &wire::TxnRequest) -> Result<bool> {
        let requests = || request.success.iter().filter_map(|operation| operation.request.as_ref());
        let puts = || {
            requests().filter_map(|it| if let Request::Put(put) = it { Some(put) } else { None })
        };
        let etcd = &mut self.etcd;
        etcd.raft_index += 1;
        let revision_of = |key| etcd.keys.get(key).map_or(0, |entry| entry.mod_revision);
        if etcd.is_full && puts().next().is_some() {
            return Err(Error::NoSpace);
        } else if request.compare.iter().any(|it| Some(revision_of(&it.key)) != it.mod_revision) {
            return Ok(false);
        } else if puts().any(|put| put.lease != 0 && !etcd.leases.contains_key(&put.lease)) {
            return Err(Error::Failed("etcdserver: requested lease not found".into()));
        }
        let (revision, mut changed) = (etcd.revision + 1, Vec::new());
        for request in requests() {
            match request {
                Request::Put(wire::PutRequest { key, value, lease }) => {
                    let new = || KeyValue {
                        key: key.clone(),
                        create_revision: revision,
                        ..KeyValue::default()
                    };
                    let entry = etcd.keys.entry(key.clone()).or_insert_with(new);
                    (entry.version, entry.mod_revision) = (entry.version + 1, revision);
                    (entry.value, entry.lease) = (value.clone(), *lease);
                    changed.push(key.clone());
                }
                Request::Delete(range) => {
                    let gone = etcd
                        .keys
                        .extract_if(.., |key, _| contains(&range.key, &range.range_end, key));
                    changed.extend(gone.map(|(key, _)| key));
                }
            }
        }
        self.publish(&changed);
        Ok(true)
    }

    fn revoke(&mut self, id: i64) -> bool {
        self.etcd.raft_index += 1;
        let gone = self.etcd.keys.extract_if(.., |_, entry| entry.lease == id);
        let gone = Vec::from_iter(gone.map(|(key, _)| key));
        self.publish(&gone);
        self.etcd.leases.remove(&id).is_some()
    }

    fn publish(&mut self, changed: &[Vec<u8>]) {
        self.etcd.revision += i64::from(!changed.is_empty());
        for Watch { client, member, range, events } in &self.etcd.watches {
            let is_touched = changed.iter().any(|key| contains(&range.key, &range.range_end, key));
            if is_touched && self.etcd_serves(*member) && self.can_reach(*client, *member) {
                let _ = events.send(());
            }
        }
    }

    fn etcd_header(&self, member: usize) -> Option<wire::ResponseHeader> {
        Some(wire::ResponseHeader {
            cluster_id: 1,
            member_id: member as u64 + 1,
            revision: self.etcd.revision,
        })
    }
}

impl EtcdConnector for Port {
    fn member(&self, endpoint: &str) -> Result<Rc<dyn EtcdMember>> {
        Ok(Rc::new(Member {
            port: *self,
            authority: endpoint.trim_start_matches("https://").into(),
        }))
    }

    /// Work takes no simulated time, so the lease's keeper is late only if the whole process is paused.
    fn renew_when_late(&self, _: Vec<String>, _: i64, _: Duration) -> Sender<i64> {
        channel().0
    }
}

struct Member {
    port: Port,
    authority: String,
}

impl Member {
    async fn connect(&self) -> Result<usize> {
        Ok(self.port.dial(&self.authority).await.map_err(Error::Failed)?.0)
    }

    /// The member, once it has a leader.
    async fn connect_to_quorum(&self) -> Result<usize> {
        loop {
            let member = self.connect().await?;
            if or_hang(self.port.query(|world, _| world.etcd_serves(member))).await {
                return Ok(member);
            }
            sleep(Duration::from_millis(400)).await;
        }
    }

    async fn read<T>(
        &self,
        needs_quorum: bool,
        look: impl FnOnce(&mut World, usize) -> T,
    ) -> Result<T> {
        let member =
            if needs_quorum { self.connect_to_quorum().await? } else { self.connect().await? };
        let answer = or_hang(self.port.query(|world, _| look(world, member))).await;
        // The answer may be out of date by the time that it is read.
        tokio::task::yield_now().await;
        Ok(answer)
    }

    async fn write<T>(
        &self,
        name: &str,
        act: impl FnOnce(&mut World, usize) -> Result<T>,
    ) -> Result<T> {
        self.connect_to_quorum().await?;
        let answer = or_hang(self.port.effect(name, act)).await;
        sleep(Duration::from_millis(2)).await;
        answer
    }
}

#[async_trait(?Send)]
impl EtcdMember for Member {
    async fn range(&self, request: wire::RangeRequest) -> Result<wire::RangeResponse> {
        let look = |world: &mut World, member| {
            let found = world
                .etcd
                .keys
                .values()
                .filter(|it| contains(&request.key, &request.range_end, &it.key));
            let limit = if request.count_only {
                0
            } else if request.limit > 0 {
                request.limit as usize
            } else {
                usize::MAX
            };
            let (count, kvs) = (found.clone().count() as i64, found.take(limit).cloned().collect());
            wire::RangeResponse { header: world.etcd_header(member), kvs, count }
        };
        self.read(!request.serializable, look).await
    }

    async fn txn(&self, request: wire::TxnRequest) -> Result<bool> {
        let act = |world: &mut World, client| match world.etcd.txn_faults.remove(&client) {
            None => world.commit(&request).map(Some),
            Some(TxnFault::LostReply) => world.commit(&request).map(|_| None),
            Some(TxnFault::Delayed) => {
                let at = world.soon(0..20_000);
                world.etcd.delayed.push((at, request));
                Ok(None)
            }
        };
        Ok(or_hang(self.write("txn", act).await?).await)
    }

    async fn watch(
        &self,
        range: wire::watch_request::Create,
    ) -> Result<LocalBoxStream<'static, ()>> {
        let (events, mut receiver) = unbounded_channel();
        let add = |world: &mut World, member| {
            let client = world.programs[self.port.0].master;
            world.etcd.watches.push(Watch { client, member, range, events });
        };
        self.read(false, add).await?;
        Ok(stream::poll_fn(move |context| receiver.poll_recv(context)).boxed_local())
    }

    async fn grant_lease(&self, ttl: Duration) -> Result<i64> {
        let grant = |world: &mut World, _| {
            if world.etcd.is_full {
                return Err(Error::NoSpace);
            }
            world.etcd.raft_index += 1;
            let id = world.etcd.raft_index as i64;
            world.etcd.leases.insert(id, (ttl, world.now() + ttl));
            Ok(id)
        };
        self.write("grant", grant).await
    }

    async fn renew_lease(&self, id: i64) -> Result<bool> {
        let renew = |world: &mut World, _| {
            let now = world.now();
            world.etcd.leases.get_mut(&id).map(|(ttl, expiry)| *expiry = now + *ttl).is_some()
        };
        self.read(true, renew).await
    }

    async fn revoke_lease(&self, id: i64) -> Result<()> {
        let unknown = Error::Failed("etcdserver: requested lease not found".into());
        self.write("revoke", |world, _| world.revoke(id).then_some(()).ok_or(unknown)).await
    }

    async fn member_list(&self) -> Result<Vec<wire::Member>> {
        let list = |world: &mut World, _| {
            let member = |(id, it): (u64, &super::Machine)| wire::Member {
                id,
                name: it.name.clone(),
                peer_urls: vec![format!("https://{}:2380", it.address)],
                client_urls: vec![format!(
                    "https://{}:{}",
                    it.address,
                    world.setup.installer.etcd_port()
                )],
                is_learner: false,
            };
            (1..).zip(&world.masters).map(member).collect()
        };
        self.read(false, list).await
    }

    async fn status(&self) -> Result<wire::StatusResponse> {
        let status = |world: &mut World, member| wire::StatusResponse {
            header: world.etcd_header(member),
            version: "3.6.5".into(),
            db_size: 1 << 20,
            db_size_in_use: 1 << 20,
            leader: world
                .etcd
                .leader
                .filter(|_| world.etcd_serves(member))
                .map_or(0, |it| it as u64 + 1),
            raft_index: world.etcd.raft_index,
            raft_applied_index: world.etcd.raft_index,
        };
        self.read(false, status).await
    }

    async fn metrics(&self) -> Result<String> {
        self.read(false, |_, _| "etcd_server_quota_backend_bytes 2.147483648e+09\n".into()).await
    }

    async fn alarm(&self, request: wire::AlarmRequest) -> Result<Vec<wire::AlarmMember>> {
        let answer = |world: &mut World, _| {
            world.etcd.is_full &= request.action() != wire::alarm_request::Action::Deactivate;
            let alarm =
                wire::AlarmMember { member_id: 1, alarm: wire::alarm_member::Kind::Nospace.into() };
            Vec::from_iter(world.etcd.is_full.then_some(alarm))
        };
        self.read(true, answer).await
    }

    async fn hash(&self, revision: i64) -> Result<wire::HashKvResponse> {
        self.read(false, |_, _| wire::HashKvResponse { hash: revision as u32, compact_revision: 0 })
            .await
    }

    async fn compact(&self, _: i64) -> Result<()> {
        self.write("compact", |_, _| Ok(())).await
    }

    async fn defragment(&self) -> Result<()> {
        self.write("defragment", |_, _| Ok(())).await?;
        sleep(Duration::from_secs(2)).await;
        Ok(())
    }

    async fn move_leader(&self, to: u64) -> Result<()> {
        let act = |world: &mut World, _| match world.can_lead(to as usize - 1) {
            true => {
                world.make_etcd_leader(to as usize - 1);
                Ok(())
            }
            false => Err(Error::Failed("etcdserver: request timed out".into())),
        };
        self.write("move leader", act).await
    }

    async fn snapshot(&self, to: &mut dyn Write) -> Result<()> {
        let database =
            self.read(false, |world, _| format!("revision {}", world.etcd.revision)).await?;
        let digest = ring::digest::digest(&ring::digest::SHA256, database.as_bytes());
        let written = to.write_all(&[database.as_bytes(), digest.as_ref()].concat());
        written.map_err(|error| Error::Failed(crate::cause::root(&error)))
    }
}
