//! One call to one member of etcd. Deadlines and failover are left to `cluster::etcd`.

use std::io::Write;
use std::rc::Rc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::LocalBoxStream;

/// etcd's own messages, from `proto/etcd.proto`.
pub mod wire {
    tonic::include_proto!("etcdserverpb");
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("etcd has a NOSPACE alarm and takes no writes")]
    NoSpace,
    #[error("that revision has been compacted")]
    Compacted,
    /// A write may have been applied all the same.
    #[error("{0}")]
    Failed(String),
}

pub type Result<T> = std::result::Result<T, Error>;

/// The credentials for one cluster.
pub trait EtcdConnector {
    /// The connection is made by the first call. The endpoint is a URL, or `unix://` and a path.
    fn member(&self, endpoint: &str) -> Result<Rc<dyn EtcdMember>>;
    /// Renews a lease from another thread whenever the sender has been silent for `late`, and until
    /// it is dropped. Each message names the current lease.
    fn renew_when_late(&self, endpoints: Vec<String>, lease: i64, late: Duration) -> Sender<i64>;
}

#[async_trait(?Send)]
pub trait EtcdMember {
    async fn range(&self, request: wire::RangeRequest) -> Result<wire::RangeResponse>;
    /// Whether the comparisons held.
    async fn txn(&self, request: wire::TxnRequest) -> Result<bool>;
    /// An item for each write in the range from now on. It can fall silent for good.
    async fn watch(
        &self,
        range: wire::watch_request::Create,
    ) -> Result<LocalBoxStream<'static, ()>>;
    async fn grant_lease(&self, ttl: Duration) -> Result<i64>;
    /// `false` once the lease has expired.
    async fn renew_lease(&self, id: i64) -> Result<bool>;
    async fn revoke_lease(&self, id: i64) -> Result<()>;
    async fn member_list(&self) -> Result<Vec<wire::Member>>;
    async fn add_learner(&self, peer_urls: Vec<String>) -> Result<()>;
    async fn promote_member(&self, id: u64) -> Result<()>;
    async fn remove_member(&self, id: u64) -> Result<()>;
    async fn status(&self) -> Result<wire::StatusResponse>;
    /// In Prometheus's text format.
    async fn metrics(&self) -> Result<String>;
    async fn alarm(&self, request: wire::AlarmRequest) -> Result<Vec<wire::AlarmMember>>;
    async fn hash(&self, revision: i64) -> Result<wire::HashKvResponse>;
    async fn compact(&self, revision: i64) -> Result<()>;
    async fn defragment(&self) -> Result<()>;
    /// Only the leader can be asked.
    async fn move_leader(&self, to: u64) -> Result<()>;
    /// The whole database, followed by its SHA-256.
    async fn snapshot(&self, to: &mut dyn Write) -> Result<()>;
}
