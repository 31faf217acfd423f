//! An etcd client that fails over: one connection for each member, and a deadline on every call.

mod maintenance;
mod member;
mod membership;
mod pages;
mod peers;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::LocalBoxStream;

use super::Error;
use super::http::REQUEST_TIMEOUT;
use crate::ports::etcd::{self, EtcdConnector, EtcdMember, wire};
use crate::ports::{Env, SetupError};
use crate::profile::EtcdAccess;

pub use maintenance::Status;
pub use member::Member;
pub use membership::Peer;
pub use peers::PeerUrl;

/// In bytes, where `--quota-backend-bytes` is not given.
pub const DEFAULT_QUOTA: i64 = 2 << 30;

/// The first key after those under a prefix that ends in a slash.
fn prefix_end(prefix: &str) -> Vec<u8> {
    format!("{}0", prefix.trim_end_matches('/')).into_bytes()
}

fn prefix_range(prefix: &str) -> wire::RangeRequest {
    wire::RangeRequest { key: prefix.into(), range_end: prefix_end(prefix), ..Default::default() }
}

pub struct Listing {
    pub entries: Vec<wire::KeyValue>,
    pub revision: i64,
    /// Read from the same member just afterwards, so it is at least the index at `revision`.
    pub raft_index: i64,
}

pub struct Etcd {
    pub env: Env,
    connector: Rc<dyn EtcdConnector>,
    /// In the order to try. An endpoint that fails moves to the end.
    endpoints: RefCell<Vec<String>>,
    connections: RefCell<BTreeMap<String, Rc<dyn EtcdMember>>>,
    members: RefCell<Vec<Member>>,
}

impl Etcd {
    /// Does not connect yet. `remembered` supplies other endpoints, for when the local member is
    /// down and is the only endpoint in `access`.
    pub fn new(env: Env, access: &EtcdAccess, remembered: Vec<Member>) -> Result<Self, Error> {
        let etcd = Self {
            env,
            connector: env.clients.for_etcd(access)?,
            endpoints: RefCell::new(access.endpoints.clone()),
            connections: RefCell::default(),
            members: RefCell::default(),
        };
        etcd.set_members(remembered);
        if etcd.endpoints.borrow().is_empty() {
            return Err(
                SetupError::Other("no etcd endpoint is known; set etcd.endpoints".into()).into()
            );
        }
        Ok(etcd)
    }

    /// See `EtcdConnector::renew_when_late`.
    pub fn renew_when_late(&self, lease: i64, late: Duration) -> Sender<i64> {
        self.connector.renew_when_late(self.endpoints.borrow().clone(), lease, late)
    }

    /// The cached member list.
    pub fn members(&self) -> Vec<Member> {
        self.members.borrow().clone()
    }

    async fn member_list(&self) -> Result<Vec<wire::Member>, Error> {
        self.call_any_member(async |member| member.member_list().await).await
    }

    pub async fn refresh_members(&self) -> Result<(), Error> {
        let mut members =
            join_all(self.member_list().await?.iter().map(|it| Member::locate(self.env.net, it)))
                .await;
        members.sort_by(|a, b| (a.address, &a.name).cmp(&(b.address, &b.name)));
        self.set_members(members);
        Ok(())
    }

    fn set_members(&self, members: Vec<Member>) {
        let mut endpoints = self.endpoints.borrow_mut();
        for member in members.iter().filter(|member| member.voter) {
            if !endpoints.contains(&member.endpoint) {
                endpoints.push(member.endpoint.clone());
            }
        }
        self.members.replace(members);
    }

    /// Checks a voter with a linearizable read, which it can serve only as part of a quorum. A
    /// learner can only show that it answers.
    pub async fn health(&self, member: &Member) -> Result<(), String> {
        let (key, serializable) = (b"/quorate/health".into(), !member.voter);
        let request = wire::RangeRequest { key, serializable, ..Default::default() };
        self.call_member(member, REQUEST_TIMEOUT, async |member| member.range(request).await)
            .await
            .map(drop)
    }

    pub async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        Ok(self.entry(key).await?.map(|entry| entry.value))
    }

    pub async fn entry(&self, key: &str) -> Result<Option<wire::KeyValue>, Error> {
        let request = &wire::RangeRequest { key: key.into(), ..Default::default() };
        let mut found =
            self.call_any_member(async |member| member.range(request.clone()).await).await?;
        Ok(found.kvs.pop())
    }

    pub async fn put(&self, key: &str, value: Vec<u8>) -> Result<(), Error> {
        let put = wire::PutRequest { key: key.into(), value, lease: 0 };
        self.perform(wire::request_op::Request::Put(put)).await
    }

    async fn perform(&self, request: wire::request_op::Request) -> Result<(), Error> {
        let success = vec![wire::RequestOp { request: Some(request) }];
        self.commit(&wire::TxnRequest { compare: Vec::new(), success }).await.map(drop)
    }

    /// Every key under a prefix that ends in a slash.
    pub async fn list(&self, prefix: &str) -> Result<Vec<wire::KeyValue>, Error> {
        Ok(self.call_any_member(async |member| member.range(prefix_range(prefix)).await).await?.kvs)
    }

    /// As `list`, and also returns etcd's revision and raft index.
    pub async fn listing(&self, prefix: &str) -> Result<Listing, Error> {
        self.call_any_member(async |member| {
            let range = member.range(prefix_range(prefix)).await?;
            let raft_index = member.status().await?.raft_index as i64;
            Ok(Listing {
                entries: range.kvs,
                revision: range.header.unwrap_or_default().revision,
                raft_index,
            })
        })
        .await
    }

    /// Yields an item for each later write under the prefix. The stream can stall without an error.
    pub async fn watch(&self, prefix: &str) -> Result<LocalBoxStream<'static, ()>, Error> {
        let create =
            wire::watch_request::Create { key: prefix.into(), range_end: prefix_end(prefix) };
        self.call_any_member(async |member| member.watch(create.clone()).await).await
    }

    pub async fn delete(&self, key: &str) -> Result<(), Error> {
        let delete = wire::DeleteRangeRequest { key: key.into(), range_end: Vec::new() };
        self.perform(wire::request_op::Request::Delete(delete)).await
    }

    pub async fn delete_prefix(&self, prefix: &str) -> Result<(), Error> {
        let delete = wire::DeleteRangeRequest { key: prefix.into(), range_end: prefix_end(prefix) };
        self.perform(wire::request_op::Request::Delete(delete)).await
    }

    /// A transaction that timed out may have committed, and then its repeat fails its comparisons.
    /// So `false` means only "read again".
    pub async fn commit(&self, request: &wire::TxnRequest) -> Result<bool, Error> {
        self.call_any_member(async |member| member.txn(request.clone()).await).await
    }

    pub async fn grant_lease(&self, ttl: Duration) -> Result<i64, Error> {
        self.call_any_member(async |member| member.grant_lease(ttl).await).await
    }

    /// `false` once the lease has expired.
    pub async fn renew_lease(&self, id: i64) -> Result<bool, Error> {
        self.call_any_member(async |member| member.renew_lease(id).await).await
    }

    pub async fn revoke_lease(&self, id: i64) -> Result<(), Error> {
        self.call_any_member(async |member| member.revoke_lease(id).await).await
    }

    /// The reply of the first member that gives one.
    async fn call_any_member<T>(
        &self,
        call: impl AsyncFn(&dyn EtcdMember) -> etcd::Result<T>,
    ) -> Result<T, Error> {
        let endpoints = self.endpoints.borrow().clone();
        let mut reasons = Vec::new();
        for endpoint in endpoints {
            match self.call(&endpoint, REQUEST_TIMEOUT, &call).await {
                Ok(reply) => return Ok(reply),
                Err(etcd::Error::NoSpace) => return Err(Error::NoSpace),
                Err(reason) => reasons.push(format!("{endpoint}: {reason}")),
            }
            // Reorder now, so that the next call starts elsewhere even if this one is cancelled.
            self.endpoints.borrow_mut().sort_by_key(|other| *other == endpoint);
        }
        Err(Error::Unavailable { service: "etcd", reasons })
    }

    /// Calls one specific member, with no failover.
    async fn call_member<T>(
        &self,
        member: &Member,
        timeout: Duration,
        call: impl AsyncFnOnce(&dyn EtcdMember) -> etcd::Result<T>,
    ) -> Result<T, String> {
        if member.endpoint.is_empty() {
            return Err("it has not joined yet".into());
        }
        self.call(&member.endpoint, timeout, call).await.map_err(|error| error.to_string())
    }

    async fn call<T>(
        &self,
        endpoint: &str,
        timeout: Duration,
        call: impl AsyncFnOnce(&dyn EtcdMember) -> etcd::Result<T>,
    ) -> etcd::Result<T> {
        let known = self.connections.borrow().get(endpoint).cloned();
        let connection = known.map_or_else(|| self.connector.member(endpoint), Ok)?;
        self.connections.borrow_mut().insert(endpoint.into(), connection.clone());
        let late = |_| Err(etcd::Error::Failed(format!("no answer in {} s", timeout.as_secs())));
        let reply = tokio::time::timeout(timeout, call(&*connection)).await.unwrap_or_else(late);
        // After a power cut the old connection would hang for minutes.
        reply.inspect_err(|_| drop(self.connections.borrow_mut().remove(endpoint)))
    }
}
