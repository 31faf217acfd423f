//! `etcd defrag` and `etcd disarm`: the cures for a full etcd, on hosts that have no `etcdctl`.

use std::time::Duration;

use serde_json::json;

use super::failure::{Exit, Failure};
use super::operator::Operator;
use super::output::Report;
use super::progress::Progress;
use crate::health::exam::size;
use crate::health::peers;
use crate::run::defrag::DefragLock;
use crate::run::master::Master;
use crate::run::order::await_turn;

/// The agent takes this master's turn for a moment now and then.
const TURN_WAIT: Duration = Duration::from_secs(10);

pub async fn defrag(master: &Master, compact: bool, yes: bool) -> Result<Report, Failure> {
    let operator = Operator::attend(master.env, yes)?;
    master.etcd().await?;
    operator.confirm("Defragment each member in turn? Each serves nothing meanwhile.").await?;
    tracing::warn!("{} defragments etcd", master.env.terminal.user());
    let turn =
        await_turn(master, TURN_WAIT, &Progress::new(master.env), &operator.cancelled).await?;
    let mut lock = DefragLock::new(master, turn).await?;
    let report = defrag_each(master, &mut lock, &operator, compact).await;
    let Err(error) = lock.release().await else { return report };
    let message = format!(
        "the lock could not be released: {}\nRun `quorate recover` here once etcd answers.",
        crate::cause::chain(&error)
    );
    let failure = report.err().map(|failure| failure.message + "\n").unwrap_or_default();
    Err(Failure::new(Exit::NeedsPerson, failure + &message))
}

async fn defrag_each(
    master: &Master,
    lock: &mut DefragLock<'_>,
    operator: &Operator,
    compact: bool,
) -> Result<Report, Failure> {
    let (etcd, mut members, mut text) = (master.etcd().await?, Vec::new(), String::new());
    for member in etcd.members().into_iter().filter(|member| member.voter) {
        if *operator.cancelled.borrow() {
            return Err(Failure::new(Exit::Refused, "interrupted"));
        }
        let name = member.master();
        lock.take(&name).await?.map_err(|obstacle| Failure::new(Exit::LockBusy, obstacle))?;
        require_every_voter(master).await?;
        master.env.terminal.tell(&format!("defragmenting {name}\n"));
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

async fn require_every_voter(master: &Master) -> Result<(), Failure> {
    let voters = peers::voters(&*master.etcd().await?, &master.board().await?, &[]).await;
    match voters.iter().find(|voter| voter.health.is_err() || voter.marked_down) {
        Some(voter) => Err(Failure::new(
            Exit::Refused,
            format!("{} is down, and stalling another member could cost quorum", voter.label),
        )),
        None => Ok(()),
    }
}

pub async fn disarm(master: &Master, yes: bool) -> Result<Report, Failure> {
    let (operator, etcd) = (Operator::attend(master.env, yes)?, master.etcd().await?);
    let full = etcd.is_full().await?;
    if full {
        operator.confirm("Clear the NOSPACE alarm? It returns if a member is still full.").await?;
        tracing::warn!("{} clears etcd's NOSPACE alarm", master.env.terminal.user());
        etcd.disarm().await?;
    }
    let text = if full {
        "etcd takes writes again\n"
    } else {
        "nothing to do: there is no NOSPACE alarm\n"
    };
    Ok(Report::new("Disarming", json!({"changed": full}), text.into()))
}
