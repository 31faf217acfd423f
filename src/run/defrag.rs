//! The lock as `etcd defrag` holds it. There is nothing to undo, so there is no journal: if the
//! command is killed, this master's agent or `recover` frees the lock.

use std::time::Duration;

use tokio::time::Instant;

use super::event::Fault;
use super::id::new_id;
use super::master::Master;
use super::recovery::DEFRAG;
use super::store::Turn;
use crate::cluster::Error;
use crate::cluster::lock::{self, Claim};
use crate::cluster::presence::Presence;
use crate::cluster::records::{Board, Claimant, Lock, Write};

pub struct DefragLock<'a> {
    master: &'a Master,
    claim: Claim,
    presence: Option<Presence>,
    /// False only while no attempt on the lock can have reached etcd.
    may_hold: bool,
    /// It shows this master's recovery that the holder is alive.
    _turn: Turn,
}

impl<'a> DefragLock<'a> {
    pub async fn new(master: &'a Master, turn: Turn) -> Result<Self, Fault> {
        let who = Claimant {
            node: master.settings.node.clone(),
            address: master.node().await.address(),
            run: format!("{DEFRAG}{}", new_id(master.env.clock, master.env.now())),
            change: "the defragmentation of etcd".into(),
        };
        let claim = Claim { who, inherits: Vec::new() };
        Ok(Self { master, claim, presence: None, may_hold: false, _turn: turn })
    }

    /// Takes the lock, or makes sure of it, for the next member. The inner error is who is in the way.
    pub async fn take(&mut self, member: &str) -> Result<Result<(), String>, Error> {
        match self.write_lock(&format!("defragment {member}")).await {
            // A full etcd gives no lock to any master, and this is its cure.
            Err(Error::NoSpace) => {
                let board = self.master.board().await?;
                // No other run is at work on this master, so one that holds the lock here is stuck.
                let clear = match &board.lock {
                    Lock::Free => true,
                    Lock::Held(holder) => holder.who.node == self.claim.who.node,
                    Lock::Unreadable(_) => false,
                };
                Ok(if clear { Ok(()) } else { Err(lock::describe(&board, self.master.env.now())) })
            }
            other => other,
        }
    }

    async fn write_lock(&mut self, step: &str) -> Result<Result<(), String>, Error> {
        let ledger = self.master.ledger().await?;
        if self.presence.is_none() {
            let who = self.claim.who.clone();
            let record = move |lease| Write::Present { who: who.clone(), lease };
            self.presence = Some(Presence::announce(ledger.clone(), record).await?);
        }
        let Self { claim, may_hold, .. } = self;
        let decide = |board: &Board| {
            let writes = claim.advance(board, step, false).map(Ok);
            match writes.unwrap_or_else(|| claim.take(board, step, self.master.env.now())) {
                Ok(writes) => {
                    *may_hold = true;
                    (writes, Ok(()))
                }
                Err(obstacle) => (Vec::new(), Err(obstacle)),
            }
        };
        ledger.update(decide).await
    }

    pub async fn release(self) -> Result<(), Error> {
        // The rest of a run's release speaks for this master, which may have an open run.
        let unlock = |board: &Board| {
            let writes = self.claim.release(board, &Default::default()).into_iter();
            (writes.filter(|write| *write == Write::Unlock).collect(), ())
        };
        let began = Instant::now();
        let released = loop {
            match async { self.master.ledger().await?.update(unlock).await }.await {
                Err(_) if !self.may_hold => break Ok(()),
                Err(_) if began.elapsed() < self.master.settings.timeouts.cluster => {
                    tokio::time::sleep(Duration::from_secs(1)).await
                }
                other => break other,
            }
        };
        if let Some(presence) = self.presence {
            presence.withdraw().await;
        }
        released
    }
}
