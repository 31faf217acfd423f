//! Taking the lock, making sure of it, and giving it back.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use super::{Live, TICK, span, working};
use crate::cause;
use crate::cluster::Error;
use crate::cluster::ledger::Ledger;
use crate::cluster::lock::{self, Claim, Parting};
use crate::cluster::presence::Presence;
use crate::cluster::records::{Claimant, Failure, Lock, Override, Proof, Write};
use crate::health::peers::{self, Survey};
use crate::plan::mask::mask;
use crate::plan::own_flags;
use crate::run::event::{Cause, Direction, Event, Fault, Goal, Step};
use crate::run::journal::Run;

/// How long a step that can do without etcd waits for it: once round three members.
const COURTESY: Duration = Duration::from_secs(10);

enum Standing {
    Ours,
    Lost { marked_down: bool },
}

impl Live<'_> {
    async fn claim(&self, run: &Run) -> Claim {
        let masters = peers::masters(&self.master.node().await).await.unwrap_or_default();
        let who = Claimant {
            node: run.start.node.clone(),
            address: masters.own,
            run: run.start.run.clone(),
            change: run.start.goal.title(),
        };
        Claim { who, inherits: run.start.inherits.clone() }
    }

    async fn announce(&mut self, claim: &Claim) -> Result<(), Error> {
        if self.presence.is_none() {
            self.presence =
                Some(Presence::announce(self.master.ledger().await?, claim.who.clone()).await?);
        }
        Ok(())
    }

    pub(super) async fn take_lock(&mut self, run: &mut Run) -> Result<(), Fault> {
        match self.queue(run, Step::Lock, run.start.consent.break_glass.is_some()).await? {
            Ok(()) => Ok(()),
            Err(error) => {
                self.voice.note(&format!("breaking the glass: going on with no lock, as {error}"));
                Ok(run.record(Event::Unlocked)?)
            }
        }
    }

    /// Waits for this run's turn. With `or_do_without`, an etcd that cannot give a lock ends the
    /// wait with the inner error, unless it shows that another run holds one.
    async fn queue(
        &mut self,
        run: &Run,
        step: Step,
        or_do_without: bool,
    ) -> Result<Result<(), String>, Fault> {
        let (claim, began) = (self.claim(run).await, Instant::now());
        let step = step.going(run.state.direction);
        self.turns += 1;
        loop {
            let attempt = async {
                self.announce(&claim).await?;
                let ledger = self.master.ledger().await?;
                let may_hold = &mut self.may_hold_lock;
                let decide = |board: &_| match claim.take(board, &step, Timestamp::now()) {
                    Ok(writes) => {
                        *may_hold = true;
                        (writes, None)
                    }
                    Err(obstacle) => (Vec::new(), Some((obstacle, lock::advice(board)))),
                };
                ledger.update(decide).await
            };
            let (obstacle, advice) = match attempt.await {
                Ok(None) => return Ok(Ok(())),
                Ok(Some(obstacle)) => obstacle,
                Err(error) if or_do_without && !self.held_by_another(&claim).await => {
                    return Ok(Err(cause::chain(&error).replace('\n', "; ")));
                }
                Err(error) => (cause::chain(&error), None),
            };
            if began.elapsed() >= self.lock_wait {
                let message =
                    format!("the lock was not free within {}\n{obstacle}", span(self.lock_wait));
                let message = [message].into_iter().chain(advice).collect::<Vec<_>>().join("\n");
                return Err(Fault::new(Cause::LockBusy, message));
            }
            self.voice.detail(&obstacle);
            sleep(TICK).await;
        }
    }

    async fn held_by_another(&self, claim: &Claim) -> bool {
        let board = self.master.board().await;
        board.is_ok_and(|board| board.lock != Lock::Free && claim.holder(&board).is_none())
    }

    /// Puts the step on the lock, and queues again if the lock was taken away. Unless `needed`, an
    /// etcd that does not answer is no obstacle: a rollback needs nothing but the node.
    pub(super) async fn confirm_lock(
        &mut self,
        run: &Run,
        step: Step,
        needed: bool,
    ) -> Result<(), Fault> {
        if run.state.unlocked {
            return Ok(());
        }
        let began = Instant::now();
        loop {
            let reason = match timeout(COURTESY, self.standing(run, step)).await {
                Ok(Ok(Standing::Ours)) => return Ok(()),
                Ok(Ok(Standing::Lost { marked_down })) => {
                    // The others already count this master as down, and so it is.
                    if marked_down && !needed && self.is_unwell(run).await {
                        self.withdraw().await;
                        return Ok(());
                    }
                    self.voice.note("the lock was taken from this run; queueing again");
                    // At the back: its old place was that of the holder.
                    self.withdraw().await;
                    return self.queue(run, step, false).await.map(drop);
                }
                Ok(Err(error)) => cause::chain(&error),
                Err(_) => "etcd did not answer".into(),
            };
            if !needed {
                return Ok(());
            }
            if began.elapsed() >= self.timeouts().cluster {
                return Err(Fault::new(
                    Cause::Refused,
                    format!("cannot make sure of the lock: {reason}"),
                ));
            }
            self.voice.detail(&reason);
            sleep(TICK).await;
        }
    }

    /// As `confirm_lock`, but says whether the lock was this run's all along.
    pub(super) async fn kept_lock(
        &mut self,
        run: &Run,
        step: Step,
        needed: bool,
    ) -> Result<bool, Fault> {
        let before = self.turns;
        self.confirm_lock(run, step, needed).await?;
        Ok(self.turns == before)
    }

    async fn standing(&mut self, run: &Run, step: Step) -> Result<Standing, Error> {
        let (claim, step) = (self.claim(run).await, step.going(run.state.direction));
        // Until an heir touches the node it may yet be refused, and the lock stays the old run's.
        let in_charge = run.state.touched || claim.inherits.is_empty();
        let ledger = self.master.ledger().await?;
        let standing = ledger.update(|board| match claim.advance(board, &step, false) {
            Some(writes) => (if in_charge { writes } else { Vec::new() }, Standing::Ours),
            None => {
                let marked_down = board.is_marked_down(claim.who.address, &claim.who.node);
                (Vec::new(), Standing::Lost { marked_down })
            }
        });
        let standing = standing.await?;
        if matches!(standing, Standing::Ours) {
            self.announce(&claim).await?;
        }
        Ok(standing)
    }

    async fn is_unwell(&self, run: &Run) -> bool {
        let working = working(self.master).await;
        run.state.planned.as_ref().is_some_and(|planned| !planned.required.is_subset(&working))
    }

    async fn withdraw(&mut self) {
        if let Some(presence) = self.presence.take() {
            presence.withdraw().await;
        }
    }

    pub(super) async fn hold(&mut self, run: &mut Run) -> Result<(), Fault> {
        let held = self.keep_agents_stopped(run).await;
        let mark = async {
            let (claim, ledger) = (self.claim(run).await, self.master.ledger().await?);
            let parting = self.parting(run, &claim, &ledger).await;
            ledger.update(|board| (claim.give_up(board, Step::Hold.name(), &parting), ())).await
        };
        if !matches!(timeout(COURTESY * 3, mark).await, Ok(Ok(()))) {
            self.voice.note("etcd did not take the failure; the lock stays as it was");
        }
        self.withdraw().await;
        held
    }

    pub(super) async fn release(&mut self, run: &mut Run) -> Result<(), Fault> {
        self.clear_commands(run).await;
        let must = (self.may_hold_lock && !run.state.unlocked)
            || (run.state.touched && !run.start.inherits.is_empty());
        let began = Instant::now();
        let released = loop {
            match self.try_release(run).await {
                Ok(()) => break Ok(()),
                Err(_) if !must => break Ok(()),
                Err(error) if began.elapsed() >= self.timeouts().cluster => break Err(error.into()),
                Err(error) => self.voice.detail(&cause::chain(&error)),
            }
            sleep(TICK).await;
        };
        self.withdraw().await;
        released
    }

    async fn try_release(&mut self, run: &Run) -> Result<(), Error> {
        let (mut claim, ledger) = (self.claim(run).await, self.master.ledger().await?);
        let parting = self.parting(run, &claim, &ledger).await;
        if let (Goal::Apply(change), Direction::Forward, true) =
            (&run.start.goal, run.state.direction, run.state.touched)
        {
            let (node, board) = (self.master.node().await, ledger.read().await?);
            if let Ok(masters) = peers::masters(&node).await {
                let pseudonym = ledger.key.pseudonym(&run.start.goal.identity());
                let survey = Survey::new(&node, &board, &masters.peers);
                self.lacking = Some(survey.lacking(change, &pseudonym, self.profile()).await);
            }
        }
        // An heir that touched nothing leaves the old run as it was, with its lock or its marker.
        let steps_back = !run.state.touched && !std::mem::take(&mut claim.inherits).is_empty();
        let stays = |write: &Write| !(steps_back && matches!(write, Write::Up { .. }));
        let release =
            |board: &_| claim.release(board, &parting).into_iter().filter(stays).collect();
        ledger.update(|board| (release(board), ())).await
    }

    async fn parting(&self, run: &Run, claim: &Claim, ledger: &Ledger) -> Parting {
        if !run.state.touched {
            return Parting::default();
        }
        let (who, at) = (claim.who.clone(), Timestamp::now());
        let change = ledger.key.pseudonym(&run.start.goal.identity());
        let verdict = match (&run.state.fault, run.state.direction) {
            (Some(Fault { cause: Cause::Broke, message }), _) => {
                Some((change, Some(Failure { who: who.clone(), reason: mask(message), at })))
            }
            (_, Direction::Forward) => Some((change, None)),
            (_, Direction::Undo) => None,
        };
        let reason = run.start.consent.break_glass.clone().filter(|_| run.state.unlocked);
        let broke_glass = reason.map(|reason| Override {
            action: "break-glass".into(),
            subject: Some(who.clone()),
            by: run.start.user.clone(),
            reason,
            at: run.start.at,
        });
        let (healthy, changes) = (working(self.master).await, self.changes_in_effect(ledger).await);
        let proof = Proof { node: who.node, address: who.address, at, healthy, changes };
        Parting { proof: Some(proof), verdict, broke_glass }
    }

    /// Judged from the processes, since a later change or an upgrade may have undone any of them.
    async fn changes_in_effect(&self, ledger: &Ledger) -> BTreeSet<String> {
        let processes = self.master.node().await.processes;
        let in_effect = |goal: &Goal| {
            matches!(goal, Goal::Apply(_))
                && goal.change().edits.iter().all(|edit| {
                    let mut own =
                        processes.iter().filter(|process| process.component == edit.component);
                    own.any(|process| {
                        edit.holds(&own_flags(self.profile(), edit.component, &process.args))
                    })
                })
        };
        let goals =
            self.master.store.runs().unwrap_or_default().into_iter().map(|run| run.start.goal);
        goals.filter(in_effect).map(|goal| ledger.key.pseudonym(&goal.identity())).collect()
    }
}
