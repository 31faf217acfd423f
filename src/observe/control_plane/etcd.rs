//! Collects the health and status of each etcd member.

use futures_util::future::join_all;
use tokio::time::Instant;

use super::{Deadline, Depth, QueryResult};
use crate::cause;
use crate::cluster::etcd::{Etcd, Member, PeerUrl, Status};

pub struct EtcdView {
    pub members: Vec<MemberView>,
    /// Empty unless this master has a member.
    pub peer_urls: Vec<PeerUrl>,
    /// Such as `NOSPACE`.
    pub alarms: QueryResult<Vec<String>>,
    /// The revision at which the members' data was compared, if it was.
    pub revision: Option<i64>,
}

pub struct MemberView {
    pub member: Member,
    pub health: QueryResult<()>,
    /// Whether its peer URL accepts connections. Checked only from a master that has a member of
    /// its own, because other hosts may be blocked.
    pub peer_listener: QueryResult<()>,
    pub status: QueryResult<Status>,
    pub quota: Option<i64>,
    pub data_hash: QueryResult<DataHash>,
}

/// A summary of a member's data at one revision. Hashes are comparable only between members with
/// the same compact revision.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DataHash {
    pub compacted: i64,
    pub hash: u32,
    pub keys: i64,
}

impl DataHash {
    pub fn differs_from(&self, other: &Self) -> bool {
        self.keys != other.keys || self.compacted == other.compacted && self.hash != other.hash
    }
}

impl MemberView {
    /// A learner refuses to hash.
    pub fn can_be_compared(&self) -> bool {
        self.member.voter && self.health.is_ok()
    }
}

pub async fn observe(etcd: &Etcd, deadline: Deadline, depth: Depth) -> EtcdView {
    let net = etcd.env.net;
    let own = etcd.members().into_iter().find(|member| member.is_local(net));
    let known = tokio::sync::OnceCell::new();
    let urls = async || own.as_ref().and(etcd.peer_urls().await.ok()).unwrap_or_default();

    let ask = async |member: Member| {
        let (listens, health, status, quota) = tokio::join!(
            deadline
                .run(async { member.listens_to_peers(net, known.get_or_init(urls).await).await }),
            deadline.run(etcd.health(&member)),
            deadline.run(etcd.status(&member)),
            deadline.run(etcd.quota(&member)),
        );
        MemberView {
            member,
            health,
            peer_listener: listens,
            status,
            quota: quota.ok(),
            data_hash: Err("it does not answer".into()),
        }
    };
    let alarms = deadline.run(async { etcd.alarms().await.map_err(|error| cause::chain(&error)) });
    let (mut members, alarms) = tokio::join!(join_all(etcd.members().into_iter().map(ask)), alarms);

    let revision = match depth {
        Depth::Quick => None,
        Depth::Thorough => Some(compare_data(etcd, &mut members, deadline).await),
    };
    EtcdView { members, peer_urls: known.into_inner().unwrap_or_default(), alarms, revision }
}

/// Hashes the members' data and returns the revision used. Tries up to three times, because a
/// compaction between two members' answers causes a mismatch once, while a real one persists.
async fn compare_data(etcd: &Etcd, members: &mut [MemberView], deadline: Deadline) -> i64 {
    let mut members: Vec<_> = members.iter_mut().filter(|view| view.can_be_compared()).collect();
    let (mut revision, mut whole) = (0, false);
    for _ in 0..3 {
        let (at, copies) = hash_members(etcd, &members, deadline).await;
        let (complete, alike) =
            (copies.iter().all(Result::is_ok), copies.windows(2).all(|pair| pair[0] == pair[1]));
        // A try that runs out of time must not erase a difference that an earlier one found.
        if complete || !whole {
            members.iter_mut().zip(copies).for_each(|(view, copy)| view.data_hash = copy);
            (revision, whole) = (at, complete);
        }
        if complete && alike || deadline.has_passed() {
            break;
        }
    }
    revision
}

/// Hashes each member at the newest revision that all of them have, so that concurrent writes do
/// not affect the result.
async fn hash_members(
    etcd: &Etcd,
    members: &[&mut MemberView],
    deadline: Deadline,
) -> (i64, Vec<QueryResult<DataHash>>) {
    let statuses =
        join_all(members.iter().map(|view| deadline.run(etcd.status(&view.member)))).await;
    let revision = statuses.into_iter().flatten().map(|status| status.revision).min();
    let ask = async |member: &Member| {
        let revision = revision.ok_or("no member returned its status")?;
        let (hash, compacted) = etcd.hash(member, revision).await?;
        Ok(DataHash { compacted, hash, keys: etcd.count(member, revision).await? })
    };
    // Hash one member at a time: hashing may block its writes, so the others must be free to
    // commit. Each gets the whole remaining time, as it would if they hashed in parallel.
    let (mut copies, time) = (Vec::new(), deadline.0.saturating_duration_since(Instant::now()));
    for view in members {
        copies.push(if time.is_zero() {
            Err("there was no time left to ask it".into())
        } else {
            Deadline(Instant::now() + time).run(ask(&view.member)).await
        });
    }
    (revision.unwrap_or_default(), copies)
}
