//! Defragmenting etcd, one member at a time. There is nothing to undo.

use async_trait::async_trait;

use crate::cluster::etcd::{Etcd, Member, Status};
use crate::engine::steps::{Executor, Operation};
use crate::journal::run::Run;
use crate::observe::master::Master;
use crate::observe::peers;
use crate::observe::proposal::Proposal;
use crate::protocol::run::event::{Cause, Direction, Event, Fault, Step};
use crate::protocol::run::goal::DefragmentThreshold;

pub struct Defragment {
    /// Compact the revision history first.
    pub compact: bool,
    pub threshold: Option<DefragmentThreshold>,
}

#[async_trait(?Send)]
impl Operation for Defragment {
    async fn plan(&self, master: &Master, _: bool) -> Result<Proposal, Fault> {
        Ok(Proposal::disrupting(master, []))
    }

    fn changes_master(&self) -> bool {
        false
    }

    fn frees_etcd_space(&self) -> bool {
        true
    }

    fn label(&self, step: Step, _: &Run, usual: Option<String>) -> Option<String> {
        match step {
            Step::Write => Some("defragment each member".into()),
            Step::Restart | Step::Verify => None,
            _ => usual,
        }
    }

    async fn write(&self, executor: &mut Executor<'_>, run: &mut Run) -> Result<(), Fault> {
        if run.state.direction == Direction::Undo {
            return Ok(());
        }
        let (etcd, mut done) = (executor.master.etcd().await?, Vec::new());
        // The leader is looked for anew each time, since a defragmentation can cause an election.
        while let Some((member, _)) =
            due(&etcd, self.threshold).await.iter().find(|it| !done.contains(&it.0))
        {
            executor.activity = Some(format!("defragment {}", member.master_name()));
            match executor.master.etcd().await?.is_full().await? {
                true => executor.check_interrupt(run)?,
                // Other masters can take the lock again, and this run does not hold it.
                false if run.state.unlocked => {
                    let message =
                        "the NOSPACE alarm was cleared meanwhile; run this again, to take the lock";
                    return Err(Fault::refusal(message));
                }
                false => executor.confirm_lock(run, Step::Write, true).await?,
            }
            require_all_voters_healthy(executor.master).await?;
            executor.log.detail(&format!("defragmenting {}", member.master_name()));
            run.record(
                defragment(executor.master, member, self.compact && done.is_empty()).await?,
            )?;
            done.push(member.clone());
        }
        executor.activity = None;
        Ok(())
    }

    async fn restart(&self, _: &mut Executor<'_>, _: &mut Run) -> Result<(), Fault> {
        Ok(())
    }

    async fn verify(&self, _: &mut Executor<'_>, _: &mut Run) -> Result<(), Fault> {
        Ok(())
    }
}

/// The voters to defragment, with the leader last. One that does not answer is among them, with no
/// status.
pub async fn due(
    etcd: &Etcd,
    threshold: Option<DefragmentThreshold>,
) -> Vec<(Member, Option<Status>)> {
    let mut due = Vec::new();
    for member in etcd.members().into_iter().filter(|it| it.voter) {
        let status = etcd.status(&member).await.ok();
        if status
            .as_ref()
            .zip(threshold)
            .is_none_or(|(it, least)| least.is_passed(it.size, it.in_use))
        {
            due.push((member, status));
        }
    }
    due.sort_by_key(|(_, status)| status.as_ref().is_some_and(|it| it.id == it.leader));
    due
}

async fn defragment(master: &Master, member: &Member, compact: bool) -> Result<Event, Fault> {
    let etcd = master.etcd().await?;
    let done = async {
        let before = etcd.status(member).await?;
        if compact {
            etcd.compact(member, before.revision).await?;
        }
        etcd.defragment(member).await?;
        Ok(Event::Defragmented {
            member: member.master_name(),
            before: before.size,
            after: etcd.status(member).await?.size,
        })
    };
    done.await.map_err(|reason: String| {
        Fault::new(Cause::Error, format!("{}: {reason}", member.master_name()))
    })
}

async fn require_all_voters_healthy(master: &Master) -> Result<(), Fault> {
    let voters = peers::voters(&*master.etcd().await?, &master.cluster_state().await?, &[]).await;
    match voters.iter().find(|voter| voter.health.is_err() || voter.marked_down) {
        Some(voter) => Err(Fault::refusal(format!(
            "{} is down, and defragmenting another member could lose quorum",
            voter.label
        ))),
        None => Ok(()),
    }
}
