//! `etcd defrag` and `etcd disarm`: the cures for a full etcd, on hosts that have no `etcdctl`.

use jiff::Timestamp;
use serde_json::json;

use super::failure::{Exit, Failure};
use super::operator::{self, Operator};
use super::output::{Report, tell};
use crate::cluster::lock;
use crate::cluster::records::Lock;
use crate::health::exam::size;
use crate::health::peers;
use crate::run::master::Master;

pub async fn defrag(master: &Master, compact: bool, yes: bool) -> Result<Report, Failure> {
    let (operator, etcd) = (Operator::attend(yes)?, master.etcd().await?);
    operator.confirm("Defragment each member in turn? Each serves nothing meanwhile.").await?;
    tracing::warn!("{} defragments etcd", operator::name());
    let (mut members, mut text) = (Vec::new(), String::new());
    for member in etcd.members().into_iter().filter(|member| member.voter) {
        if *operator.cancelled.borrow() {
            return Err(Failure::new(Exit::Refused, "interrupted"));
        }
        require_calm(master).await?;
        let name = member.master();
        tell(&format!("defragmenting {name}\n"));
        let sizes = async {
            let before = etcd.status(&member).await?;
            if compact && members.is_empty() {
                etcd.compact(&member, before.revision).await?;
            }
            etcd.defragment(&member).await?;
            Ok((before.size, etcd.status(&member).await?.size))
        };
        let (before, after) = sizes
            .await
            .map_err(|reason: String| Failure::new(Exit::Error, format!("{name}: {reason}")))?;
        text += &format!("{name}: from {} to {}\n", size(before), size(after));
        members.push(json!({"name": name, "before": before, "after": after}));
    }
    Ok(Report::new("Defragmentation", json!({"members": members}), text))
}

/// A full etcd gives no lock, so this can only look at it.
async fn require_calm(master: &Master) -> Result<(), Failure> {
    let board = master.board().await?;
    if board.lock != Lock::Free {
        return Err(Failure::new(Exit::LockBusy, lock::describe(&board, Timestamp::now())));
    }
    let voters = peers::voters(&*master.etcd().await?, &board).await;
    match voters.iter().find(|voter| voter.health.is_err() || voter.marked_down) {
        Some(voter) => Err(Failure::new(
            Exit::Refused,
            format!("{} is down, and stalling another member could cost quorum", voter.label),
        )),
        None => Ok(()),
    }
}

pub async fn disarm(master: &Master, yes: bool) -> Result<Report, Failure> {
    let (operator, etcd) = (Operator::attend(yes)?, master.etcd().await?);
    let full = etcd.is_full().await?;
    if full {
        operator.confirm("Clear the NOSPACE alarm? It returns if a member is still full.").await?;
        tracing::warn!("{} clears etcd's NOSPACE alarm", operator::name());
        etcd.disarm().await?;
    }
    let text = if full {
        "etcd takes writes again\n"
    } else {
        "nothing to do: there is no NOSPACE alarm\n"
    };
    Ok(Report::new("Disarming", json!({"changed": full}), text.into()))
}
