//! etcd's gRPC API.

use std::io::Write;
use std::rc::Rc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::{self, LocalBoxStream};
use hyper_rustls::HttpsConnectorBuilder;
use rustls::ClientConfig;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

use super::http::{self, tcp};
use super::tls::{self, Pem, Trust};
use crate::cause;
use crate::ports::SetupError;
use crate::ports::etcd::wire::cluster_client::ClusterClient;
use crate::ports::etcd::wire::kv_client::KvClient;
use crate::ports::etcd::wire::lease_client::LeaseClient;
use crate::ports::etcd::wire::maintenance_client::MaintenanceClient;
use crate::ports::etcd::wire::watch_client::WatchClient;
use crate::ports::etcd::{Error, EtcdConnector, EtcdMember, Result, wire};
use crate::profile::EtcdAccess;

const RENEWAL_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Connector(ClientConfig);

impl Connector {
    pub fn new(access: &EtcdAccess) -> std::result::Result<Self, SetupError> {
        let Some(ca) = &access.ca else {
            let is_plain = |url: &String| url.starts_with("http:") || url.starts_with("unix:");
            return match access.endpoints.iter().all(is_plain) {
                true => tls::client(Trust::Anyone, None).map(Self),
                false => Err(SetupError::Other(
                    "etcd uses TLS and its CA is unknown; set etcd.ca".into(),
                )),
            };
        };
        let trust = Trust::Roots { roots: Pem::read(ca)?.certificates()?, alias: None };
        let identity = match (&access.cert, &access.key) {
            (Some(cert), Some(key)) => Some((Pem::read(cert)?, Pem::read(key)?)),
            _ => None,
        };
        tls::client(trust, identity).map(Self)
    }

    async fn renew(&self, endpoints: &[String], lease: i64) {
        for endpoint in endpoints {
            let renew = async { self.member(endpoint)?.renew_lease(lease).await };
            if let Ok(Ok(_)) = tokio::time::timeout(RENEWAL_TIMEOUT, renew).await {
                return;
            }
        }
    }
}

impl EtcdConnector for Connector {
    fn member(&self, endpoint: &str) -> Result<Rc<dyn EtcdMember>> {
        let connector = HttpsConnectorBuilder::new().with_tls_config(self.0.clone());
        let target = Endpoint::from_shared(endpoint.to_owned());
        let target = target.map_err(|error| Error::Failed(cause::root(&error)))?;
        let channel = match endpoint.starts_with("unix:") {
            true => target.connect_lazy(),
            false => target.connect_with_connector_lazy(
                connector.https_or_http().enable_http2().wrap_connector(tcp()),
            ),
        };
        Ok(Rc::new(Member { endpoint: endpoint.into(), tls: self.0.clone(), channel }))
    }

    fn renew_when_late(
        &self,
        endpoints: Vec<String>,
        mut lease: i64,
        late: Duration,
    ) -> Sender<i64> {
        let ((beat, beats), connector) = (channel(), self.clone());
        std::thread::spawn(move || {
            while await_missed_beat(&beats, late, &mut lease) {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
                let _ = runtime.map(|runtime| runtime.block_on(connector.renew(&endpoints, lease)));
            }
        });
        beat
    }
}

/// Each beat names the lease. `false` once they have ended for good.
fn await_missed_beat(beats: &Receiver<i64>, patience: Duration, lease: &mut i64) -> bool {
    loop {
        match beats.recv_timeout(patience) {
            Ok(current) => *lease = current,
            Err(error) => return error == RecvTimeoutError::Timeout,
        }
    }
}

struct Member {
    endpoint: String,
    tls: ClientConfig,
    channel: Channel,
}

impl Member {
    /// A page of a range can be far over gRPC's usual limit.
    fn kv(&self) -> KvClient<Channel> {
        KvClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }

    fn leases(&self) -> LeaseClient<Channel> {
        LeaseClient::new(self.channel.clone())
    }

    fn cluster(&self) -> ClusterClient<Channel> {
        ClusterClient::new(self.channel.clone())
    }

    fn maintenance(&self) -> MaintenanceClient<Channel> {
        MaintenanceClient::new(self.channel.clone())
    }
}

/// etcd gives each of these codes to other errors too, and its own client also goes by the message.
impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let message = status.message();
        match status.code() {
            Code::ResourceExhausted if message.ends_with("database space exceeded") => {
                Self::NoSpace
            }
            Code::OutOfRange if message.ends_with("has been compacted") => Self::Compacted,
            _ => Self::Failed(
                std::error::Error::source(&status).map_or_else(|| message.into(), cause::root),
            ),
        }
    }
}

#[async_trait(?Send)]
impl EtcdMember for Member {
    async fn range(&self, request: wire::RangeRequest) -> Result<wire::RangeResponse> {
        Ok(self.kv().range(request).await?.into_inner())
    }

    async fn txn(&self, request: wire::TxnRequest) -> Result<bool> {
        Ok(self.kv().txn(request).await?.into_inner().succeeded)
    }

    async fn watch(
        &self,
        range: wire::watch_request::Create,
    ) -> Result<LocalBoxStream<'static, ()>> {
        let requests = stream::iter([wire::WatchRequest { create_request: Some(range) }]);
        let mut client = WatchClient::new(self.channel.clone());
        let mut replies = client.watch(requests.chain(stream::pending())).await?.into_inner();
        // The first only says that the watch has begun.
        replies.message().await?;
        Ok(replies.take_while(|reply| std::future::ready(reply.is_ok())).map(drop).boxed_local())
    }

    async fn grant_lease(&self, ttl: Duration) -> Result<i64> {
        let request = wire::LeaseGrantRequest { ttl: ttl.as_secs() as i64 };
        Ok(self.leases().lease_grant(request).await?.into_inner().id)
    }

    async fn renew_lease(&self, id: i64) -> Result<bool> {
        let requests = stream::iter([wire::LeaseRequest { id }]);
        let reply = self.leases().lease_keep_alive(requests).await?.into_inner().message().await?;
        Ok(reply.ok_or_else(|| Error::Failed("no reply".into()))?.ttl > 0)
    }

    async fn revoke_lease(&self, id: i64) -> Result<()> {
        Ok(self.leases().lease_revoke(wire::LeaseRequest { id }).await.map(drop)?)
    }

    async fn member_list(&self) -> Result<Vec<wire::Member>> {
        Ok(self.cluster().member_list(wire::Empty {}).await?.into_inner().members)
    }

    async fn add_learner(&self, peer_urls: Vec<String>) -> Result<()> {
        let request = wire::MemberAddRequest { peer_urls, is_learner: true };
        Ok(self.cluster().member_add(request).await.map(drop)?)
    }

    async fn promote_member(&self, id: u64) -> Result<()> {
        Ok(self.cluster().member_promote(wire::MemberRequest { id }).await.map(drop)?)
    }

    async fn remove_member(&self, id: u64) -> Result<()> {
        Ok(self.cluster().member_remove(wire::MemberRequest { id }).await.map(drop)?)
    }

    async fn status(&self) -> Result<wire::StatusResponse> {
        Ok(self.maintenance().status(wire::Empty {}).await?.into_inner())
    }

    async fn metrics(&self) -> Result<String> {
        let client = http::Client::new(self.tls.clone(), None);
        let client = client.map_err(|error| Error::Failed(error.to_string()))?;
        let reply = client.get(&format!("{}/metrics", self.endpoint.trim_end_matches('/'))).await;
        Ok(reply.map_err(Error::Failed)?.body)
    }

    async fn alarm(&self, request: wire::AlarmRequest) -> Result<Vec<wire::AlarmMember>> {
        Ok(self.maintenance().alarm(request).await?.into_inner().alarms)
    }

    async fn hash(&self, revision: i64) -> Result<wire::HashKvResponse> {
        Ok(self.maintenance().hash_kv(wire::HashKvRequest { revision }).await?.into_inner())
    }

    async fn compact(&self, revision: i64) -> Result<()> {
        Ok(self
            .kv()
            .compact(wire::CompactionRequest { revision, physical: true })
            .await
            .map(drop)?)
    }

    async fn defragment(&self) -> Result<()> {
        Ok(self.maintenance().defragment(wire::Empty {}).await.map(drop)?)
    }

    async fn move_leader(&self, to: u64) -> Result<()> {
        Ok(self
            .maintenance()
            .move_leader(wire::MoveLeaderRequest { target_id: to })
            .await
            .map(drop)?)
    }

    async fn snapshot(&self, to: &mut dyn Write) -> Result<()> {
        let mut parts = self.maintenance().snapshot(wire::Empty {}).await?.into_inner();
        while let Some(part) = parts.message().await? {
            to.write_all(&part.blob).map_err(|error| Error::Failed(cause::root(&error)))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_lease_is_renewed_for_a_keeper_that_is_late_but_not_for_one_that_has_ended() {
        let ((beat, beats), mut lease) = (channel(), 1);
        beat.send(2).unwrap();
        assert!(await_missed_beat(&beats, Duration::from_millis(1), &mut lease));
        assert_eq!(lease, 2);
        drop(beat);
        assert!(!await_missed_beat(&beats, Duration::MAX, &mut lease));
    }
}
