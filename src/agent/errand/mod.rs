//! One duty in a rollout, from the moment it is given to its report. Each can be done twice.

mod election;
mod encryption;
mod proof;
mod report;
mod review;
pub(super) mod turn;

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio::sync::watch::Receiver;

use super::Agent;
use super::notice::Notice;
use crate::change::Change;
use crate::cluster::Error;
use crate::cluster::records::Board;
use crate::cluster::rollout::{CHANGE, Duty, Report, Rollout, Seat, Task};
use crate::plan::mask::mask;
use crate::plan::{self, Plan};
use crate::run::applied;
use crate::run::event::{Cause, Consent, Fault};
use crate::run::goal::Goal;
use crate::run::master::Master;
use crate::run::proposal;

const TICK: Duration = Duration::from_secs(1);

pub(super) struct Errand {
    pub agent: Rc<Agent>,
    pub master: Master,
    /// As it was when the duty was given.
    pub rollout: Rollout,
    pub duty: Duty,
    pub cancelled: Receiver<bool>,
    /// Read from etcd when it is first needed.
    pub change: OnceCell<Change>,
}

/// The agent whose write brings a rollout to rest is the one that says so.
pub(super) async fn amend(
    agent: &Agent,
    master: &Master,
    id: &str,
    change: impl Fn(&mut Rollout, &Board),
) -> Result<(), Error> {
    let ledger = master.ledger().await?;
    let moved = ledger.update_rollouts(|all, board| {
        all.amend(id, |rollout| {
            let was = rollout.state();
            change(rollout, board);
            Notice::of_rollout(rollout).filter(|_| was != rollout.state())
        })
    });
    moved.await?.flatten().into_iter().for_each(|notice| notice.send(agent));
    Ok(())
}

impl Errand {
    pub async fn run(self) {
        let report = match self.duty.task {
            Task::Review => self.review().await,
            Task::Await => Ok(self.await_leave().await),
            Task::Run => self.take_turn().await,
            Task::Lead(component) => self.elect(component).await,
            Task::Verify => self.verify().await,
            Task::Outcomes => self.outcomes().await,
        };
        let failed = |fault: Fault| match fault.cause {
            Cause::LockBusy => Report::LockedOut(mask(&fault.message)),
            _ => Report::Failed { reason: mask(&fault.message), touched: false },
        };
        self.tell(report.unwrap_or_else(failed)).await;
    }

    fn seat(&self) -> Seat {
        self.rollout.seats.iter().find(|seat| seat.node == self.node()).cloned().unwrap_or_default()
    }

    /// As the agent last saw it.
    fn latest(&self) -> Option<Rollout> {
        self.agent.picture.borrow().board.as_ref()?.rollouts.get(&self.rollout.id).cloned()
    }

    fn node(&self) -> &str {
        &self.master.settings.node
    }

    async fn change(&self) -> Result<Change, Fault> {
        let read = async || self.master.ledger().await?.paper(&self.rollout.id, CHANGE).await;
        self.change.get_or_try_init(|| self.patiently(read)).await.cloned()
    }

    /// The pass of the change that is being applied or reverted.
    fn pass(&self) -> usize {
        match self.rollout.reverts {
            true => self.rollout.passes.len().saturating_sub(self.rollout.pass + 1),
            false => self.rollout.pass,
        }
    }

    /// `None` where there is nothing to revert.
    async fn goal(&self) -> Result<Option<Goal>, Fault> {
        let rollout = &self.rollout;
        if !rollout.reverts && !rollout.backing {
            let pass = self.change().await?.passes().into_iter().nth(rollout.pass);
            let pass =
                pass.ok_or_else(|| Fault::new(Cause::Error, "the change has no such pass"))?;
            return Ok(Some(Goal::Apply(pass.change)));
        }
        self.master.store.require_intact(&rollout.change)?;
        let runs = self.master.store.changes()?;
        let mut own = applied::applying(&runs).filter(|run| {
            run.name() == rollout.change
                && run.pass() == self.pass()
                && (rollout.reverts || run.is_part_of(&rollout.id))
        });
        Ok(own.find_map(|run| run.reverse()))
    }

    fn consent(&self) -> Consent {
        let Rollout { terms, backing, fault, .. } = &self.rollout;
        Consent {
            allow_outage: terms.allow_outage,
            accept: terms.accept.clone(),
            rolling_back: *backing,
            after_failure: *backing && fault.is_some(),
            ..Consent::default()
        }
    }

    /// Whether a failure that a master has shared is excused. For a rollback it always is.
    fn retries(&self) -> bool {
        self.rollout.terms.retry || self.rollout.retried || self.rollout.backing
    }

    /// For this pass and, where they can be foreseen, those after it.
    async fn plans(&self) -> Result<Vec<Plan>, Fault> {
        if self.rollout.reverts {
            return Ok(match self.goal().await? {
                Some(goal) => vec![proposal::propose(&self.master, &goal).await?.plan],
                None => Vec::new(),
            });
        }
        let passes = self.change().await?.passes().into_iter().skip(self.rollout.pass);
        let changes: Vec<_> = passes.map(|pass| pass.change).collect();
        let facts = proposal::facts(&self.master).await?;
        let profile = self.master.profile().clone();
        proposal::off_thread(move || plan::passes(&changes, &profile, facts))
            .await
            .map_err(|error| proposal::refused(&error))
    }
}
