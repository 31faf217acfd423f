//! The port to one member.

use std::io::Write;
use std::rc::Rc;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::{self, LocalBoxStream};
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::sleep;

use super::store::{Watch, contains};
use super::{Registration, TxnFault};
use crate::adapters::sim::network::REFUSED;
use crate::adapters::sim::{Port, World, or_hang};
use crate::ports::etcd::{Error, EtcdConnector, EtcdMember, Result, wire};

const DATA_BYTES: i64 = 1 << 20;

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

/// The process that has taken a call.
struct Server {
    cluster: usize,
    own: Registration,
    /// A scratch etcd always has one.
    leader: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Needs {
    /// A learner answers too.
    Nothing,
    Voter,
    Quorum,
}

fn refuse<T>(reason: &str) -> Result<T> {
    Err(Error::Failed(format!("etcdserver: {reason}")))
}

impl Server {
    fn header(&self, world: &World) -> Option<wire::ResponseHeader> {
        let etcd = &world.etcds[self.cluster];
        Some(wire::ResponseHeader {
            cluster_id: etcd.id,
            member_id: self.own.id,
            revision: etcd.revision,
        })
    }
}

impl Member {
    async fn dial(&self) -> Result<Server> {
        let server = if self.authority.starts_with("unix://") {
            let scratch = |world: &mut World, _| {
                let it = world.programs[self.port.0].scratch_etcd?;
                Some(Server {
                    cluster: it.cluster,
                    own: world.etcds[it.cluster].members[0].clone(),
                    leader: Some(it.id),
                })
            };
            or_hang(self.port.query(scratch)).await
        } else {
            let (master, _) = self.port.dial(&self.authority).await.map_err(Error::Failed)?;
            let member = |world: &mut World, _| {
                let (cluster, own) = world.etcd_member(master)?;
                let leader = world.etcds[cluster].leader.filter(|_| world.etcd_serves(master));
                Some(Server {
                    cluster,
                    own: own.clone(),
                    leader: leader.and_then(|it| Some(world.etcd_member(it)?.1.id)),
                })
            };
            or_hang(self.port.query(member)).await
        };
        server.ok_or(Error::Failed(REFUSED.into()))
    }

    async fn connect(&self, needs: Needs) -> Result<Server> {
        loop {
            match self.dial().await? {
                server if server.own.is_learner && needs != Needs::Nothing => {
                    return refuse("rpc not supported for learner");
                }
                server if server.leader.is_some() || needs != Needs::Quorum => return Ok(server),
                _ => sleep(Duration::from_millis(400)).await,
            }
        }
    }

    async fn read<T>(&self, needs: Needs, look: impl FnOnce(&mut World, Server) -> T) -> Result<T> {
        let server = self.connect(needs).await?;
        let answer = or_hang(self.port.query(|world, _| look(world, server))).await;
        // The answer may be out of date by the time that it is read.
        tokio::task::yield_now().await;
        Ok(answer)
    }

    /// `act` also gets the client's master.
    async fn write<T>(
        &self,
        name: &str,
        act: impl FnOnce(&mut World, Server, usize) -> Result<T>,
    ) -> Result<T> {
        let server = self.connect(Needs::Quorum).await?;
        let answer =
            or_hang(self.port.effect(name, |world, client| act(world, server, client))).await;
        sleep(Duration::from_millis(2)).await;
        answer
    }

    /// The reply can be lost, as that to a transaction can.
    async fn change_members(
        &self,
        name: &str,
        act: impl FnOnce(&mut World, usize) -> Result<()>,
    ) -> Result<()> {
        let change = |world: &mut World, server: Server, client| {
            world.etcds[server.cluster].raft_index += 1;
            act(world, server.cluster)?;
            world.note(client, name);
            Ok(world.txn_faults.remove(&client).is_none().then_some(()))
        };
        or_hang(self.write(name, change).await?).await;
        Ok(())
    }
}

#[async_trait(?Send)]
impl EtcdMember for Member {
    async fn range(&self, request: wire::RangeRequest) -> Result<wire::RangeResponse> {
        let look = |world: &mut World, server: Server| {
            let found = world.etcds[server.cluster].keys.values().filter(|it| {
                contains(&request.key, &request.range_end, &it.key)
                    && (request.revision == 0 || it.create_revision <= request.revision)
            });
            let limit = match (request.count_only, request.limit) {
                (true, _) => 0,
                (_, 0) => usize::MAX,
                (_, limit) => limit as usize,
            };
            let (count, kvs) = (found.clone().count() as i64, found.take(limit).cloned().collect());
            wire::RangeResponse { header: server.header(world), kvs, count }
        };
        self.read(if request.serializable { Needs::Nothing } else { Needs::Quorum }, look).await
    }

    async fn txn(&self, request: wire::TxnRequest) -> Result<bool> {
        let is_remote = !self.authority.starts_with("unix://");
        let act = |world: &mut World, Server { cluster, .. }, client| match is_remote
            .then(|| world.txn_faults.remove(&client))
            .flatten()
        {
            None => world.commit(cluster, &request).map(Some),
            Some(TxnFault::LostReply) => world.commit(cluster, &request).map(|_| None),
            Some(TxnFault::Delayed) => {
                let at = world.soon(0..20_000);
                world.etcds[cluster].delayed.push((at, request));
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
        let add = |world: &mut World, Server { cluster, own, .. }| {
            let client = world.programs[self.port.0].master;
            world.etcds[cluster].watches.push(Watch { client, member: own.master, range, events });
        };
        self.read(Needs::Voter, add).await?;
        Ok(stream::poll_fn(move |context| receiver.poll_recv(context)).boxed_local())
    }

    async fn grant_lease(&self, ttl: Duration) -> Result<i64> {
        let grant = |world: &mut World, Server { cluster, .. }, _| {
            let (now, etcd) = (world.now(), &mut world.etcds[cluster]);
            if etcd.is_full {
                return Err(Error::NoSpace);
            }
            etcd.raft_index += 1;
            let id = ((cluster as i64) << 32) + etcd.raft_index as i64;
            etcd.leases.insert(id, (ttl, now + ttl));
            Ok(id)
        };
        self.write("grant", grant).await
    }

    async fn renew_lease(&self, id: i64) -> Result<bool> {
        let renew = |world: &mut World, Server { cluster, .. }| {
            let now = world.now();
            world.etcds[cluster]
                .leases
                .get_mut(&id)
                .map(|(ttl, expiry)| *expiry = now + *ttl)
                .is_some()
        };
        self.read(Needs::Quorum, renew).await
    }

    async fn revoke_lease(&self, id: i64) -> Result<()> {
        let revoke = |world: &mut World, Server { cluster, .. }, _| match world.revoke(cluster, id)
        {
            true => Ok(()),
            false => refuse("requested lease not found"),
        };
        self.write("revoke", revoke).await
    }

    async fn member_list(&self) -> Result<Vec<wire::Member>> {
        let list = |world: &mut World, Server { cluster, .. }| {
            let member = |it: &Registration| {
                let (machine, port) =
                    (&world.masters[it.master], world.setup.installer.etcd_port());
                wire::Member {
                    id: it.id,
                    name: if it.has_started { machine.name.clone() } else { String::new() },
                    peer_urls: vec![format!("https://{}:2380", machine.address)],
                    client_urls: Vec::from_iter(
                        it.has_started.then(|| format!("https://{}:{port}", machine.address)),
                    ),
                    is_learner: it.is_learner,
                }
            };
            world.etcds[cluster].members.iter().map(member).collect()
        };
        self.read(Needs::Voter, list).await
    }

    async fn add_learner(&self, peer_urls: Vec<String>) -> Result<()> {
        let add = |world: &mut World, cluster: usize| {
            let master = world
                .all()
                .find(|it| peer_urls == [format!("https://{}:2380", world.masters[*it].address)])
                .unwrap();
            let etcd = &world.etcds[cluster];
            let is_connected = |it: &Registration| {
                etcd.leader.is_some_and(|leader| world.voters_reach(cluster, leader, it.master))
            };
            if etcd.members.iter().any(|it| it.master == master) {
                return refuse("Peer URLs already exists");
            } else if !etcd.members.iter().all(is_connected) {
                return refuse("unhealthy cluster");
            }
            let id = ((cluster as u64 + 1) << 32) + etcd.raft_index;
            world.etcds[cluster].members.push(Registration {
                id,
                master,
                is_learner: true,
                ..Default::default()
            });
            Ok(())
        };
        self.change_members("adds a learner", add).await
    }

    async fn promote_member(&self, id: u64) -> Result<()> {
        let promote = |world: &mut World, cluster: usize| {
            let runs = world
                .all()
                .any(|master| world.etcd_member(master).is_some_and(|(_, it)| it.id == id));
            match world.etcds[cluster]
                .members
                .iter_mut()
                .find(|it| it.id == id && it.is_learner && runs)
            {
                Some(learner) => learner.is_learner = false,
                None => {
                    return refuse(
                        "can only promote a learner member which is in sync with leader",
                    );
                }
            }
            Ok(())
        };
        self.change_members("promotes a learner", promote).await
    }

    async fn remove_member(&self, id: u64) -> Result<()> {
        let remove = |world: &mut World, cluster: usize| match world.etcds[cluster]
            .members
            .extract_if(.., |it| it.id == id)
            .count()
        {
            0 => refuse("member not found"),
            _ => Ok(()),
        };
        self.change_members("removes a member", remove).await
    }

    async fn status(&self) -> Result<wire::StatusResponse> {
        let status = |world: &mut World, server: Server| wire::StatusResponse {
            header: server.header(world),
            version: "3.6.5".into(),
            errors: Vec::new(),
            db_size: DATA_BYTES + server.own.unused_bytes,
            db_size_in_use: DATA_BYTES,
            leader: server.leader.unwrap_or(0),
            raft_index: world.etcds[server.cluster].raft_index,
            raft_applied_index: world.etcds[server.cluster].raft_index,
        };
        self.read(Needs::Nothing, status).await
    }

    async fn metrics(&self) -> Result<String> {
        self.read(Needs::Nothing, |_, _| "etcd_server_quota_backend_bytes 2.147483648e+09\n".into())
            .await
    }

    async fn alarm(&self, request: wire::AlarmRequest) -> Result<Vec<wire::AlarmMember>> {
        let answer = |world: &mut World, Server { cluster, .. }| {
            let etcd = &mut world.etcds[cluster];
            etcd.is_full &= request.action() != wire::alarm_request::Action::Deactivate;
            let alarm =
                wire::AlarmMember { member_id: 1, alarm: wire::alarm_member::Kind::Nospace.into() };
            Vec::from_iter(etcd.is_full.then_some(alarm))
        };
        self.read(Needs::Quorum, answer).await
    }

    async fn hash(&self, revision: i64) -> Result<wire::HashKvResponse> {
        let hash = |own: Registration| revision as u32 ^ u32::from(own.is_corrupt);
        self.read(Needs::Voter, |_, server| wire::HashKvResponse {
            hash: hash(server.own),
            compact_revision: 0,
        })
        .await
    }

    async fn compact(&self, _: i64) -> Result<()> {
        self.write("compact", |_, _, _| Ok(())).await
    }

    async fn defragment(&self) -> Result<()> {
        let defragment = |world: &mut World, Server { cluster, own, .. }, _| {
            let members = world.etcds[cluster].members.iter_mut();
            members.filter(|it| it.id == own.id).for_each(|it| it.unused_bytes = 0);
            Ok(())
        };
        self.write("defragment", defragment).await?;
        sleep(Duration::from_secs(2)).await;
        Ok(())
    }

    async fn move_leader(&self, to: u64) -> Result<()> {
        let act = |world: &mut World, Server { cluster, .. }, _| {
            let target =
                world.etcds[cluster].members.iter().find(|it| it.id == to).map(|it| it.master);
            let Some(target) = target.filter(|it| world.can_lead(cluster, *it)) else {
                return refuse("request timed out");
            };
            world.make_etcd_leader(cluster, target);
            Ok(())
        };
        self.write("move leader", act).await
    }

    async fn snapshot(&self, to: &mut dyn Write) -> Result<()> {
        let snapshot =
            self.read(Needs::Voter, |world, server| world.etcds[server.cluster].snapshot()).await?;
        to.write_all(&snapshot).map_err(|error| Error::Failed(crate::cause::root(&error)))
    }
}
