//! Asking each etcd member about itself.

use futures_util::future::join_all;

use super::{Deadline, Seen};
use crate::cause;
use crate::cluster::etcd::{Etcd, Member, Status};
use crate::health::local::Node;

pub struct EtcdView {
    pub members: Vec<MemberView>,
    /// Such as `NOSPACE`.
    pub alarms: Seen<Vec<String>>,
    /// The revision at which the members' data was compared.
    pub revision: i64,
}

pub struct MemberView {
    pub member: Member,
    pub health: Seen<()>,
    pub status: Seen<Status>,
    pub quota: Option<i64>,
    pub copy: Seen<Copy>,
}

/// A member's data at one revision. Hashes compare only between equal compactions.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Copy {
    pub compacted: i64,
    pub hash: u32,
    pub keys: i64,
}

pub async fn observe(node: &Node, deadline: Deadline) -> Seen<EtcdView> {
    let etcd = &*node.etcd.clone()?;
    let ask = async |member: Member| {
        let (health, status, quota) = tokio::join!(
            deadline.ask(etcd.health(&member)),
            deadline.ask(etcd.status(&member)),
            deadline.ask(etcd.quota(&member)),
        );
        MemberView {
            member,
            health,
            status,
            quota: quota.ok(),
            copy: Err("it does not answer".into()),
        }
    };
    let alarms = deadline.ask(async { etcd.alarms().await.map_err(|error| cause::chain(&error)) });
    let (mut members, alarms) = tokio::join!(join_all(etcd.members().into_iter().map(ask)), alarms);

    // A compaction can pass between two members' answers. A true difference is there every time.
    let mut revision = 0;
    for _ in 0..3 {
        revision = compare(etcd, &mut members, deadline).await;
        let mut copies = members.iter().filter(|view| view.health.is_ok()).map(|view| &view.copy);
        let first = copies.next();
        if first.is_none_or(|first| first.is_ok() && copies.all(|copy| copy == first)) {
            break;
        }
    }
    Ok(EtcdView { members, alarms, revision })
}

/// At the newest revision that all of them have, so that writes meanwhile make no difference.
async fn compare(etcd: &Etcd, members: &mut [MemberView], deadline: Deadline) -> i64 {
    let mut members: Vec<_> = members.iter_mut().filter(|view| view.health.is_ok()).collect();
    let statuses =
        join_all(members.iter().map(|view| deadline.ask(etcd.status(&view.member)))).await;
    let Some(revision) = statuses.into_iter().flatten().map(|status| status.revision).min() else {
        return 0;
    };
    let ask = async |view: &mut MemberView| {
        let copy = async {
            let (hash, keys) =
                tokio::join!(etcd.hash(&view.member, revision), etcd.count(&view.member, revision));
            let (hash, compacted) = hash?;
            Ok(Copy { compacted, hash, keys: keys? })
        };
        view.copy = deadline.ask(copy).await;
    };
    join_all(members.iter_mut().map(|view| ask(view))).await;
    revision
}
