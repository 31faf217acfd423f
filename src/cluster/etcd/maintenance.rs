//! etcd's maintenance API: status, hashes, compaction, defragmentation, snapshots and alarms.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Error, Etcd, Member};
use crate::cluster::http::REQUEST_TIMEOUT;
use crate::ports::etcd::wire::alarm_member::Kind;
use crate::ports::etcd::{self, EtcdMember, wire};

/// For calls that read the whole database, such as hashing. The caller sets the real deadline.
const FULL_SCAN_TIMEOUT: Duration = Duration::from_secs(600);

/// The status that a member reports. A member answers even without quorum.
#[derive(Debug, Clone, Default)]
pub struct Status {
    pub cluster: u64,
    pub id: u64,
    /// The leader's id, or 0 if the member knows of no leader.
    pub leader: u64,
    pub revision: i64,
    pub applied: u64,
    pub size: i64,
    pub in_use: i64,
    pub version: String,
    /// Of any member.
    pub has_corrupt_alarm: bool,
}

impl Etcd {
    pub async fn status(&self, member: &Member) -> Result<Status, String> {
        let reply =
            self.call_member(member, REQUEST_TIMEOUT, async |member| member.status().await).await?;
        let header = reply.header.unwrap_or_default();
        Ok(Status {
            cluster: header.cluster_id,
            id: header.member_id,
            leader: reply.leader,
            revision: header.revision,
            // Before etcd 3.4 only `raft_index` and `db_size` are reported.
            applied: Some(reply.raft_applied_index)
                .filter(|index| *index > 0)
                .unwrap_or(reply.raft_index),
            in_use: Some(reply.db_size_in_use).filter(|size| *size > 0).unwrap_or(reply.db_size),
            size: reply.db_size,
            has_corrupt_alarm: reply.errors.iter().any(|it| it.contains("alarm:CORRUPT")),
            version: reply.version,
        })
    }

    /// The backend quota in bytes. Before etcd 3.6 it is only available from the metrics.
    pub async fn quota(&self, member: &Member) -> Result<i64, String> {
        let metrics = self
            .call_member(member, REQUEST_TIMEOUT, async |member| member.metrics().await)
            .await?;
        let line =
            metrics.lines().find_map(|line| line.strip_prefix("etcd_server_quota_backend_bytes "));
        let quota = line.and_then(|number| number.parse::<f64>().ok()).filter(|quota| *quota > 0.0);
        quota.map(|quota| quota as i64).ok_or("its metrics do not give the quota".into())
    }

    /// The hash of all history up to a revision, and the revision at which that history starts.
    pub async fn hash(&self, member: &Member, revision: i64) -> Result<(u32, i64), String> {
        let reply = self
            .call_member(member, FULL_SCAN_TIMEOUT, async |member| member.hash(revision).await)
            .await?;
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
        Ok(self
            .call_member(member, FULL_SCAN_TIMEOUT, async |member| member.range(request).await)
            .await?
            .count)
    }

    /// Compacts the history before a revision. It is not an error if that is already compacted.
    pub async fn compact(&self, member: &Member, revision: i64) -> Result<(), String> {
        let compact = async |member: &dyn EtcdMember| match member.compact(revision).await {
            Err(etcd::Error::Compacted) => Ok(()),
            other => other,
        };
        self.call_member(member, FULL_SCAN_TIMEOUT, compact).await
    }

    /// The member serves no requests while it defragments.
    pub async fn defragment(&self, member: &Member) -> Result<(), String> {
        self.call_member(member, FULL_SCAN_TIMEOUT, async |member| member.defragment().await).await
    }

    async fn alarm(&self, request: wire::AlarmRequest) -> Result<Vec<wire::AlarmMember>, Error> {
        self.call_any_member(async |member| member.alarm(request).await).await
    }

    /// Transfers leadership. The request must go to the current leader.
    pub async fn move_leader(&self, leader: &Member, target_id: u64) -> Result<(), String> {
        self.call_member(leader, REQUEST_TIMEOUT, async |leader| {
            leader.move_leader(target_id).await
        })
        .await
    }

    /// Writes a member's whole database to `to`, followed by its SHA-256.
    pub async fn snapshot(
        &self,
        member: &Member,
        to: &mut impl std::io::Write,
    ) -> Result<(), String> {
        self.call_member(member, FULL_SCAN_TIMEOUT, async |member| member.snapshot(to).await).await
    }

    /// The kinds of alarm that are raised, without duplicates.
    pub async fn alarms(&self) -> Result<Vec<String>, Error> {
        let raised = self.alarm(wire::AlarmRequest::default()).await?;
        let raised = raised.iter().map(|found| found.alarm()).filter(|kind| *kind != Kind::None);
        let kinds: BTreeSet<_> = raised.map(|kind| kind.as_str_name().to_owned()).collect();
        Ok(kinds.into_iter().collect())
    }

    /// The ids that CORRUPT alarms name. An id is 0 if etcd could not tell which member is wrong.
    pub async fn corrupt_members(&self) -> Result<Vec<u64>, Error> {
        let raised = self.alarm(wire::AlarmRequest::default()).await?.into_iter();
        Ok(raised.filter(|found| found.alarm() == Kind::Corrupt).map(|it| it.member_id).collect())
    }

    pub async fn disarm_nospace(&self) -> Result<(), Error> {
        self.disarm(Kind::Nospace).await
    }

    pub async fn disarm_corrupt(&self) -> Result<(), Error> {
        self.disarm(Kind::Corrupt).await
    }

    async fn disarm(&self, kind: Kind) -> Result<(), Error> {
        let raised = self.alarm(wire::AlarmRequest::default()).await?;
        for wire::AlarmMember { member_id, alarm } in
            raised.into_iter().filter(|found| found.alarm() == kind)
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
