//! What a member says of itself, and making room in it.

use std::collections::BTreeSet;
use std::time::Duration;

use super::wire::alarm_member::Kind;
use super::wire::kv_client::KvClient;
use super::wire::maintenance_client::MaintenanceClient;
use super::{Error, Etcd, Member, wire};
use crate::cluster::http::{Http, PATIENCE};

/// Hashing reads the whole database. The caller has the real deadline.
const WHOLE_READ: Duration = Duration::from_secs(600);

/// A member's own view, which proves no quorum.
#[derive(Debug, Clone, Default)]
pub struct Status {
    pub cluster: u64,
    pub id: u64,
    /// 0 if it knows of none.
    pub leader: u64,
    pub revision: i64,
    pub applied: u64,
    pub size: i64,
    pub in_use: i64,
    pub version: String,
}

impl Etcd {
    pub async fn status(&self, member: &Member) -> Result<Status, String> {
        let ask = |c| async { MaintenanceClient::new(c).status(wire::Empty {}).await };
        let reply = self.one(&member.endpoint, ask).await?;
        let header = reply.header.unwrap_or_default();
        Ok(Status {
            cluster: header.cluster_id,
            id: header.member_id,
            leader: reply.leader,
            revision: header.revision,
            // Before 3.4 there is only the first of each pair.
            applied: Some(reply.raft_applied_index)
                .filter(|index| *index > 0)
                .unwrap_or(reply.raft_index),
            in_use: Some(reply.db_size_in_use).filter(|size| *size > 0).unwrap_or(reply.db_size),
            size: reply.db_size,
            version: reply.version,
        })
    }

    /// Before 3.6, only the metrics tell.
    pub async fn quota(&self, member: &Member) -> Result<i64, String> {
        let http = Http::new(self.tls.clone(), None).map_err(|error| error.to_string())?;
        let metrics = http
            .get(&format!("{}/metrics", member.endpoint.trim_end_matches('/')), &[], PATIENCE)
            .await?;
        let line = metrics
            .body
            .lines()
            .find_map(|line| line.strip_prefix("etcd_server_quota_backend_bytes "));
        let quota = line.and_then(|number| number.parse::<f64>().ok()).filter(|quota| *quota > 0.0);
        quota.map(|quota| quota as i64).ok_or("its metrics do not give the quota".into())
    }

    /// The hash of all history up to a revision, and the revision at which that history starts.
    pub async fn hash(&self, member: &Member, revision: i64) -> Result<(u32, i64), String> {
        let ask = |c| async move {
            MaintenanceClient::new(c).hash_kv(wire::HashKvRequest { revision }).await
        };
        let reply = self.one_within(&member.endpoint, WHOLE_READ, ask).await?;
        Ok((reply.hash, reply.compact_revision))
    }

    /// How many keys the member itself has at a revision.
    pub async fn count(&self, member: &Member, revision: i64) -> Result<i64, String> {
        let request = wire::RangeRequest {
            key: vec![0],
            range_end: vec![0],
            revision,
            serializable: true,
            count_only: true,
            limit: 0,
        };
        let ask = |c| async { KvClient::new(c).range(request).await };
        Ok(self.one_within(&member.endpoint, WHOLE_READ, ask).await?.count)
    }

    /// Drops the history before a revision. That it is gone already is no error.
    pub async fn compact(&self, member: &Member, revision: i64) -> Result<(), String> {
        let ask = |c| async move {
            KvClient::new(c).compact(wire::CompactionRequest { revision, physical: true }).await
        };
        match self.one_within(&member.endpoint, WHOLE_READ, ask).await {
            Err(reason) if !reason.contains("has been compacted") => Err(reason),
            _ => Ok(()),
        }
    }

    /// The member serves nothing meanwhile.
    pub async fn defragment(&self, member: &Member) -> Result<(), String> {
        let ask = |c| async { MaintenanceClient::new(c).defragment(wire::Empty {}).await };
        self.one_within(&member.endpoint, WHOLE_READ, ask).await.map(drop)
    }

    async fn alarm(&self, request: wire::AlarmRequest) -> Result<Vec<wire::AlarmMember>, Error> {
        Ok(self
            .any(|c| async move { MaintenanceClient::new(c).alarm(request).await })
            .await?
            .alarms)
    }

    /// Only the leader can be asked.
    pub async fn move_leader(&self, leader: &Member, target_id: u64) -> Result<(), String> {
        let ask = |c| async move {
            MaintenanceClient::new(c).move_leader(wire::MoveLeaderRequest { target_id }).await
        };
        self.one(&leader.endpoint, ask).await.map(drop)
    }

    /// A member's whole database, followed by its SHA-256.
    pub async fn snapshot(
        &self,
        member: &Member,
        to: &mut impl std::io::Write,
    ) -> Result<(), String> {
        let ask = move |c| async move {
            let mut parts = MaintenanceClient::new(c).snapshot(wire::Empty {}).await?.into_inner();
            while let Some(part) = parts.message().await? {
                to.write_all(&part.blob)?;
            }
            Ok(tonic::Response::new(()))
        };
        self.one_within(&member.endpoint, WHOLE_READ, ask).await
    }

    /// Each kind once.
    pub async fn alarms(&self) -> Result<Vec<String>, Error> {
        let raised = self.alarm(wire::AlarmRequest::default()).await?;
        let raised = raised.iter().map(|found| found.alarm()).filter(|kind| *kind != Kind::None);
        let kinds: BTreeSet<_> = raised.map(|kind| kind.as_str_name().to_owned()).collect();
        Ok(kinds.into_iter().collect())
    }

    /// Clears NOSPACE, and no other alarm.
    pub async fn disarm(&self) -> Result<(), Error> {
        let raised = self.alarm(wire::AlarmRequest::default()).await?;
        for wire::AlarmMember { member_id, alarm } in
            raised.into_iter().filter(|found| found.alarm() == Kind::Nospace)
        {
            let action = wire::alarm_request::Action::Deactivate.into();
            self.alarm(wire::AlarmRequest { action, member_id, alarm }).await?;
        }
        Ok(())
    }

    pub async fn is_full(&self) -> Result<bool, Error> {
        Ok(self.alarms().await?.iter().any(|alarm| alarm == "NOSPACE"))
    }
}
