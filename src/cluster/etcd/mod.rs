//! An etcd client that fails over: one channel for each member, and a deadline on every call.

mod maintenance;
mod member;
mod pages;
mod peers;

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use hyper_rustls::HttpsConnectorBuilder;
use rustls::ClientConfig;
use tonic::Response;
use tonic::transport::{Channel, Endpoint};

use super::Error;
use super::http::PATIENCE;
use super::tls::{self, Pem, Trust};
use crate::cause;
use crate::profile::EtcdAccess;
pub use maintenance::Status;
pub use member::Member;
pub use peers::PeerUrl;
use wire::cluster_client::ClusterClient;
use wire::kv_client::KvClient;
use wire::lease_client::LeaseClient;
use wire::maintenance_client::MaintenanceClient;

/// In bytes, where `--quota-backend-bytes` is not given.
pub const DEFAULT_QUOTA: i64 = 2 << 30;

pub mod wire {
    tonic::include_proto!("etcdserverpb");
}

/// The first key after those under a prefix that ends in a slash.
fn past(prefix: &str) -> Vec<u8> {
    format!("{}0", prefix.trim_end_matches('/')).into_bytes()
}

fn under(prefix: &str) -> wire::RangeRequest {
    wire::RangeRequest { key: prefix.into(), range_end: past(prefix), ..Default::default() }
}

pub struct Listing {
    pub entries: Vec<wire::KeyValue>,
    pub revision: i64,
    /// Of the same member a moment later, so no lower than it was at that revision.
    pub raft_index: i64,
}

pub struct Etcd {
    tls: ClientConfig,
    /// The one that answered last comes first.
    endpoints: RefCell<Vec<String>>,
    channels: RefCell<HashMap<String, Channel>>,
    members: RefCell<Vec<Member>>,
}

impl Etcd {
    /// Connects to nothing yet. `remembered` matters when the local member is down and is the only
    /// endpoint that `access` has.
    pub fn new(access: &EtcdAccess, remembered: Vec<Member>) -> Result<Self, Error> {
        let trust = match &access.ca {
            Some(ca) => Trust::Roots { roots: Pem::read(ca)?.certificates()?, alias: None },
            None if access.endpoints.iter().all(|url| url.starts_with("http:")) => {
                return Self::with_tls(tls::client(Trust::Anyone, None)?, access, remembered);
            }
            None => {
                return Err(Error::Setup(
                    "etcd uses TLS and its CA is unknown; set etcd.ca".into(),
                ));
            }
        };
        let identity = match (&access.cert, &access.key) {
            (Some(cert), Some(key)) => Some((Pem::read(cert)?, Pem::read(key)?)),
            _ => None,
        };
        Self::with_tls(tls::client(trust, identity)?, access, remembered)
    }

    fn with_tls(
        tls: ClientConfig,
        access: &EtcdAccess,
        members: Vec<Member>,
    ) -> Result<Self, Error> {
        let etcd = Self {
            tls,
            endpoints: RefCell::new(access.endpoints.clone()),
            channels: RefCell::default(),
            members: RefCell::default(),
        };
        etcd.learn(members);
        if etcd.endpoints.borrow().is_empty() {
            return Err(Error::Setup("no etcd endpoint is known; set etcd.endpoints".into()));
        }
        Ok(etcd)
    }

    /// A copy for another runtime, which cannot use this one's connections.
    pub fn disconnected(&self) -> Self {
        let (endpoints, members) = (self.endpoints.clone(), self.members.clone());
        Self { tls: self.tls.clone(), endpoints, channels: RefCell::default(), members }
    }

    /// The members as last heard of.
    pub fn members(&self) -> Vec<Member> {
        self.members.borrow().clone()
    }

    async fn member_list(&self) -> Result<Vec<wire::Member>, Error> {
        let list = self.any(|c| async { ClusterClient::new(c).member_list(wire::Empty {}).await });
        Ok(list.await?.members)
    }

    pub async fn refresh_members(&self) -> Result<(), Error> {
        let mut members = join_all(self.member_list().await?.iter().map(Member::locate)).await;
        members.sort_by(|a, b| (a.address, &a.name).cmp(&(b.address, &b.name)));
        self.learn(members);
        Ok(())
    }

    fn learn(&self, members: Vec<Member>) {
        let mut endpoints = self.endpoints.borrow_mut();
        for member in members.iter().filter(|member| member.voter) {
            if !endpoints.contains(&member.endpoint) {
                endpoints.push(member.endpoint.clone());
            }
        }
        self.members.replace(members);
    }

    /// A voter proves itself with a linearizable read, which it can serve only as part of a
    /// quorum. A learner can prove no more than that it answers.
    pub async fn health(&self, member: &Member) -> Result<(), String> {
        let (key, serializable) = (b"/quorate/health".into(), !member.voter);
        let request = wire::RangeRequest { key, serializable, ..Default::default() };
        let read = |c| async { KvClient::new(c).range(request).await };
        self.one(&member.endpoint, read).await.map(drop)
    }

    pub async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        let request = &wire::RangeRequest { key: key.into(), ..Default::default() };
        let mut found =
            self.any(|c| async { KvClient::new(c).range(request.clone()).await }).await?;
        Ok(found.kvs.pop().map(|entry| entry.value))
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
        Ok(self.any(|c| async { KvClient::new(c).range(under(prefix)).await }).await?.kvs)
    }

    /// As `list`, with how far etcd's history has come.
    pub async fn listing(&self, prefix: &str) -> Result<Listing, Error> {
        self.any(|c| async {
            let range = KvClient::new(c.clone()).range(under(prefix)).await?.into_inner();
            let status = MaintenanceClient::new(c).status(wire::Empty {}).await?;
            let revision = range.header.unwrap_or_default().revision;
            let entries = range.kvs;
            Ok(status.map(|s| Listing { entries, revision, raft_index: s.raft_index as i64 }))
        })
        .await
    }

    /// Gives a message for each write under such a prefix from now on. It can fall silent for good.
    pub async fn watch(&self, prefix: &str) -> Result<tonic::Streaming<wire::Empty>, Error> {
        let create = wire::watch_request::Create { key: prefix.into(), range_end: past(prefix) };
        let request = &wire::WatchRequest { create_request: Some(create) };
        self.any(|c| async {
            let requests = stream::iter([request.clone()]).chain(stream::pending());
            let mut replies = wire::watch_client::WatchClient::new(c).watch(requests).await?;
            replies.get_mut().message().await?;
            Ok(replies)
        })
        .await
    }

    pub async fn clear(&self, prefix: &str) -> Result<(), Error> {
        let delete = wire::DeleteRangeRequest { key: prefix.into(), range_end: past(prefix) };
        self.perform(wire::request_op::Request::Delete(delete)).await
    }

    /// A transaction that timed out may have committed, and then its repeat fails its comparisons.
    /// So `false` means only "read again".
    pub async fn commit(&self, request: &wire::TxnRequest) -> Result<bool, Error> {
        Ok(self.any(|c| async { KvClient::new(c).txn(request.clone()).await }).await?.succeeded)
    }

    pub async fn grant(&self, ttl: Duration) -> Result<i64, Error> {
        let request = wire::LeaseGrantRequest { ttl: ttl.as_secs() as i64 };
        Ok(self.any(|c| async move { LeaseClient::new(c).lease_grant(request).await }).await?.id)
    }

    /// `false` once the lease has expired.
    pub async fn renew(&self, id: i64) -> Result<bool, Error> {
        self.any(|c| async move {
            let requests = stream::iter([wire::LeaseRequest { id }]);
            let mut replies = LeaseClient::new(c).lease_keep_alive(requests).await?.into_inner();
            let reply =
                replies.message().await?.ok_or_else(|| tonic::Status::unavailable("no reply"))?;
            Ok(Response::new(reply.ttl > 0))
        })
        .await
    }

    pub async fn revoke(&self, id: i64) -> Result<(), Error> {
        let request = wire::LeaseRequest { id };
        self.any(|c| async move { LeaseClient::new(c).lease_revoke(request).await }).await.map(drop)
    }

    async fn any<T, F>(&self, call: impl Fn(Channel) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, tonic::Status>>,
    {
        let endpoints = self.endpoints.borrow().clone();
        let mut reasons = Vec::new();
        for endpoint in endpoints {
            match self.one(&endpoint, &call).await {
                Ok(reply) => return Ok(reply),
                Err(reason) if reason.contains("database space exceeded") => {
                    return Err(Error::NoSpace);
                }
                Err(reason) => reasons.push(format!("{endpoint}: {reason}")),
            }
            // At once, so that a caller who gives up early still starts elsewhere next time.
            self.endpoints.borrow_mut().sort_by_key(|other| *other == endpoint);
        }
        Err(Error::Unavailable { service: "etcd", reasons })
    }

    async fn one<T, F>(&self, endpoint: &str, call: impl FnOnce(Channel) -> F) -> Result<T, String>
    where
        F: Future<Output = Result<Response<T>, tonic::Status>>,
    {
        self.one_within(endpoint, PATIENCE, call).await
    }

    async fn one_within<T, F>(
        &self,
        endpoint: &str,
        patience: Duration,
        call: impl FnOnce(Channel) -> F,
    ) -> Result<T, String>
    where
        F: Future<Output = Result<Response<T>, tonic::Status>>,
    {
        let reason = match tokio::time::timeout(patience, call(self.channel(endpoint)?)).await {
            Ok(Ok(reply)) => return Ok(reply.into_inner()),
            Ok(Err(status)) => std::error::Error::source(&status)
                .map_or_else(|| status.message().to_owned(), cause::root),
            Err(_) => format!("no answer in {} s", patience.as_secs()),
        };
        // After a power cut the old connection would hang for minutes.
        self.channels.borrow_mut().remove(endpoint);
        Err(reason)
    }

    fn channel(&self, endpoint: &str) -> Result<Channel, String> {
        if let Some(channel) = self.channels.borrow().get(endpoint) {
            return Ok(channel.clone());
        }
        let builder = HttpsConnectorBuilder::new().with_tls_config(self.tls.clone());
        let channel = Endpoint::from_shared(endpoint.to_owned())
            .map_err(|error| cause::root(&error))?
            .connect_with_connector_lazy(
                builder.https_or_http().enable_http2().wrap_connector(super::http::tcp()),
            );
        self.channels.borrow_mut().insert(endpoint.into(), channel.clone());
        Ok(channel)
    }
}
