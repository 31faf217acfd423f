//! Watching the records in etcd, and keeping one errand going for each duty that they give this
//! master.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use super::notifications::Notice;
use super::rollout_worker::{Errand, amend};
use super::{Agent, drift, participants, socket};
use crate::cluster::presence::Presence;
use crate::observe::master::Master;
use crate::protocol::records::{Attendant, Board, RecordError, Rejected, Write};
use crate::protocol::rollout::{Duty, Report, Rollout, Task};
use crate::protocol::run::event::Fault;

/// A connection is made anew this often, with the configuration and certificates of the day.
const LIFE: Duration = Duration::from_secs(600);

struct Running {
    rollout: String,
    duty: Duty,
    handle: JoinHandle<()>,
    cancel: watch::Sender<bool>,
}

#[derive(Default)]
struct Follower {
    errands: Vec<Running>,
    reported: Vec<Rejected>,
    restored: bool,
}

pub(super) async fn keep(agent: &Rc<Agent>) {
    let (mut follower, mut complained) = (Follower::default(), false);
    loop {
        if let Err(fault) = follower.attend(agent).await {
            if agent.picture.borrow_mut().board.take().is_some() || !complained {
                tracing::warn!("cannot follow rollouts: {}", fault.message);
                complained = true;
            }
            sleep(Duration::from_secs(2)).await;
        }
    }
}

impl Follower {
    async fn attend(&mut self, agent: &Rc<Agent>) -> Result<(), Fault> {
        let (master, began) = (agent.master()?, Instant::now());
        let ledger = master.ledger().await?;
        // With them, the next start can do without this master's own member. A run writes them too.
        if master.store.members() != ledger.etcd.members()
            && let Ok(Some(_turn)) = master.try_turn()
        {
            let _ = master.store.remember(ledger.etcd.members());
        }
        let (mut watch, key_path) = (ledger.watch().await?, master.key_path());
        while began.elapsed() < LIFE {
            let mut board = ledger.sync().await?;
            let old = agent.picture.borrow_mut().board.replace(board.clone());
            if old.as_ref().map(drift::version) != Some(drift::version(&board)) {
                agent.rescan.notify_one();
            }
            self.report_rejected(agent, &board);
            self.report_restore(agent, &board);
            if board.current_rollouts().is_err() {
                board.rollouts = Default::default();
            }
            self.dispatch(agent, &master.settings.node, &board);
            announce(agent, &master, &board).await;
            drift::publish(agent, &master).await;
            pass_over_the_absent(agent, &master, &board).await?;
            report_upgrade(agent, &master, &board).await?;
            let period =
                Duration::from_secs(if board.rollouts.active().is_some() { 2 } else { 10 });
            match timeout(period, watch.changed()).await {
                Ok(true) => {}
                Err(_) if agent.master()?.key_path() == key_path => {}
                _ => break,
            }
        }
        sleep(Duration::from_millis(250)).await;
        Ok(())
    }

    fn report_rejected(&mut self, agent: &Agent, board: &Board) {
        let new: Vec<_> =
            board.rejected.iter().filter(|record| !self.reported.contains(record)).collect();
        if let Some(first) = new.first() {
            let more =
                if new.len() > 1 { format!(", and {} more", new.len() - 1) } else { String::new() };
            Notice::warning("RecordRejected", "", &format!("cannot read {first}{more}"))
                .send(agent);
        }
        self.reported.clone_from(&board.rejected);
    }

    fn report_restore(&mut self, agent: &Agent, board: &Board) {
        if board.restored && !self.restored {
            Notice::warning("EtcdRestored", "", &RecordError::Restored.to_string()).send(agent);
        }
        self.restored = board.restored;
    }

    fn dispatch(&mut self, agent: &Rc<Agent>, node: &str, board: &Board) {
        self.errands.retain(|errand| !errand.handle.is_finished());
        for errand in &self.errands {
            let rollout = board
                .rollouts
                .get(&errand.rollout)
                .filter(|rollout| rollout.duty(node) == Some(errand.duty));
            match (errand.duty.task, rollout) {
                // A run is only ever asked to stop, and heeds that until it has touched the master.
                (Task::Run, _) if rollout.is_none_or(|r| r.aborted_by.is_some() && !r.backing) => {
                    errand.cancel.send_replace(true);
                }
                (_, None) => errand.handle.abort(),
                (_, Some(rollout)) if awaited_upgrade(board, rollout, node).is_some() => {
                    errand.handle.abort();
                }
                _ => {}
            }
        }
        for rollout in &board.rollouts.recent {
            let is_new = |duty: &Duty| {
                !self.errands.iter().any(|e| e.rollout == rollout.id && e.duty == *duty)
            };
            let Some(duty) = rollout.duty(node).filter(is_new) else { continue };
            if awaited_upgrade(board, rollout, node).is_some() {
                continue;
            }
            let Ok(master) = agent.master() else { continue };
            let (cancel, cancelled) = watch::channel(false);
            let errand = Errand {
                agent: agent.clone(),
                master,
                rollout: rollout.clone(),
                duty,
                cancelled,
                set: Default::default(),
            };
            self.errands.push(Running {
                rollout: rollout.id.clone(),
                duty,
                handle: spawn_local(errand.run()),
                cancel,
            });
        }
    }
}

/// A full etcd gives no lease, and must still be followed.
async fn announce(agent: &Agent, master: &Master, board: &Board) {
    let (node, key_id) = (&master.settings.node, Some(board.key_id.clone()));
    let is_own = |who: &Attendant| who.node == *node && who.key_id == key_id;
    if board.agents.iter().any(is_own) && agent.presence.borrow().is_some() {
        return;
    }
    let who = Attendant {
        node: node.clone(),
        address: master.node().await.address(),
        version: socket::VERSION.into(),
        key_id,
    };
    let record = move |lease| Write::Attend { who: who.clone(), lease };
    if let Ok(presence) = async { Presence::announce(master.ledger().await?, record).await }.await {
        agent.presence.replace(Some(presence));
    }
}

async fn pass_over_the_absent(agent: &Agent, master: &Master, board: &Board) -> Result<(), Fault> {
    for rollout in &board.rollouts.recent {
        let mut without = rollout.clone();
        without.miss(|node| node == master.settings.node || board.has_agent(node));
        if without != *rollout {
            amend(agent, master, &rollout.id, |rollout, board| {
                rollout.miss(|node| node == master.settings.node || board.has_agent(node));
            })
            .await?;
        }
    }
    Ok(())
}

/// While an upgrade is half done, no master begins its turn. A rollback goes ahead.
fn awaited_upgrade(board: &Board, rollout: &Rollout, node: &str) -> Option<String> {
    rollout.duty(node).filter(|duty| duty.task == Task::Await && !rollout.backing)?;
    participants::mixed_versions(&board.agents, socket::VERSION)
}

async fn report_upgrade(agent: &Agent, master: &Master, board: &Board) -> Result<(), Fault> {
    let node = &master.settings.node;
    if let Some(rollout) = board.rollouts.active()
        && let Some((duty, reason)) = rollout.duty(node).zip(awaited_upgrade(board, rollout, node))
    {
        let waits = |rollout: &mut Rollout, _: &Board| {
            rollout.hear(node, duty, Report::Waiting(reason.clone()));
        };
        amend(agent, master, &rollout.id, waits).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::rollout::{Phase, Seat};

    #[test]
    fn a_half_done_upgrade_holds_the_next_turn_and_never_a_rollback() {
        let seats = vec![Seat { node: "m1".into(), ..Seat::default() }];
        let mut rollout = Rollout { seats, phase: Phase::Change, ..Rollout::default() };
        let older =
            Attendant { node: "m2".into(), version: "0.2.0".into(), ..Attendant::default() };
        let board = Board { agents: vec![older], ..Board::default() };
        assert!(awaited_upgrade(&board, &rollout, "m1").unwrap().contains("upgrade m2 (0.2.0)"));
        assert_eq!(awaited_upgrade(&Board::default(), &rollout, "m1"), None);
        rollout.backing = true;
        assert_eq!(awaited_upgrade(&board, &rollout, "m1"), None);
    }
}
