//! How a rollout moves on, as pure functions. There is no coordinator: whoever reports last in a
//! phase begins the next, in the same write.

use std::time::Duration;

use super::{End, Mark, Pause, Phase, Review, Rollout, Seat, Sighted};
use crate::change::Component;

const MOST_INTERRUPTIONS: u32 = 3;
const LONGEST_NOTE: usize = 2000;

/// What a master has to do now. A report counts only while its duty is still the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Duty {
    pub round: u32,
    pub task: Task,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Task {
    Review,
    /// It is next, and begins once nothing on the host holds it back.
    Await,
    /// A run under the lock. In the phase `Lead`, all that it does is end this master's leader.
    Run,
    /// A changed copy reports once it has led, and an unchanged one asks for a run if it leads.
    Lead(Component),
    Verify,
    Outcomes,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Report {
    Waiting(String),
    Reviewed(Review),
    /// It lets this master have the next turn.
    Yielded(String),
    Ready,
    Changed,
    Led,
    /// A run that had nothing to do, or a verification that passed.
    Done,
    /// The run was cut short and undone, through no fault of the change.
    Interrupted,
    /// By the time that it had the lock, it was no longer free to begin.
    HeldBack(String),
    Stuck(String),
    Failed {
        reason: String,
        touched: bool,
    },
    /// The lock was not free in time.
    LockedOut(String),
    /// A corrective change took the run over, and may have kept its edit.
    Overtaken(String),
    Outcomes(Vec<Sighted>),
}

impl Rollout {
    pub fn duty(&self, node: &str) -> Option<Duty> {
        let seat = self.seats.iter().find(|seat| seat.node == node)?;
        let is_next = || self.next_master() == Some(seat);
        let task = match (self.phase, seat.mark) {
            _ if self.pause == Some(Pause::Failure) => return None,
            (Phase::Review, Mark::Due) => Task::Review,
            (Phase::Change, Mark::Due) if self.pause.is_none() && is_next() => Task::Await,
            (Phase::Change | Phase::Lead(_), Mark::Running | Mark::Stuck) => Task::Run,
            (Phase::Lead(component), Mark::Due) => {
                let may_hand_over = self.pause.is_none() && !self.is_busy();
                (may_hand_over || !self.is_unchanged(seat, component))
                    .then_some(Task::Lead(component))?
            }
            (Phase::Verify, Mark::Due) => Task::Verify,
            (Phase::Outcomes, Mark::Due) => Task::Outcomes,
            _ => return None,
        };
        Some(Duty { round: self.round, task })
    }

    pub fn hear(&mut self, node: &str, duty: Duty, report: Report) {
        let (current, exhausted) = (self.duty(node) == Some(duty), self.out_of_hand_overs());
        let electing = if let Phase::Lead(component) = self.phase { Some(component) } else { None };
        let Some(seat) = self.seats.iter_mut().find(|seat| current && seat.node == node) else {
            return;
        };
        let brief = |text: String| Some(text.chars().take(LONGEST_NOTE).collect());
        (seat.mark, seat.note) = match report {
            Report::Waiting(reason) => (seat.mark, brief(reason)),
            Report::Reviewed(review) => {
                if self.pass == 0 {
                    seat.worked.clone_from(&review.works);
                }
                seat.touched |= review.reencrypted;
                seat.changed.extend(review.reencrypted.then_some(self.pass));
                seat.review = review;
                (Mark::Done, None)
            }
            Report::Yielded(first) => {
                self.put_first(&first);
                // The master that is next now may have the last unchanged copy.
                return self.advance();
            }
            Report::Led => {
                self.led.extend(electing);
                (Mark::Done, None)
            }
            Report::Ready if exhausted.is_some() => (Mark::Failed, exhausted),
            // A hand-over leaves the master's copy unchanged, and it may win again.
            Report::Changed | Report::Done if electing.is_some() => {
                seat.touched |= report == Report::Changed;
                self.hand_overs += 1;
                (Mark::Due, None)
            }
            Report::Overtaken(reason) if electing.is_some() => (Mark::Failed, brief(reason)),
            Report::Ready => {
                self.round += 1;
                if !self.backing && electing.is_none() && self.passes[self.pass].irreversible {
                    self.pinned = self.pinned.max(self.pass + 1);
                }
                (Mark::Running, None)
            }
            Report::Changed => {
                seat.touched = true;
                if self.backing {
                    seat.changed.remove(&self.pass)
                } else {
                    seat.changed.insert(self.pass)
                };
                (Mark::Done, None)
            }
            Report::Done => {
                if self.backing && self.phase == Phase::Change {
                    seat.changed.remove(&self.pass);
                } else if self.phase == Phase::Change {
                    // Somebody has applied the change there since the review.
                    seat.review.plan = None;
                    seat.review.elects.clear();
                }
                (Mark::Done, None)
            }
            Report::Interrupted => {
                seat.interruptions += 1;
                match seat.interruptions {
                    ..MOST_INTERRUPTIONS => (Mark::Due, None),
                    _ => (Mark::Failed, Some("its run keeps being interrupted".into())),
                }
            }
            Report::HeldBack(reason) => (Mark::Due, brief(reason)),
            Report::Stuck(reason) => (Mark::Stuck, brief(reason)),
            Report::Failed { reason, touched } => {
                seat.touched |= touched;
                (Mark::Failed, brief(reason))
            }
            Report::LockedOut(reason) => {
                self.locked_out = true;
                (Mark::Failed, brief(reason))
            }
            Report::Overtaken(reason) => {
                seat.touched = true;
                seat.changed.insert(self.pass);
                (Mark::Failed, brief(reason))
            }
            Report::Outcomes(outcomes) => {
                seat.outcomes = outcomes;
                (Mark::Done, None)
            }
        };
        self.advance();
    }

    /// Whether the rollout waits for a master that is not in the middle of its turn.
    pub fn awaits(&self, node: &str) -> bool {
        self.pause.is_none() && self.duty(node).is_some_and(|duty| duty.task != Task::Run)
    }

    /// For a master whose agent has not come back. What it has not proven counts as failed.
    pub fn give_up_on(&mut self, node: &str, waited: Duration) {
        let Some(duty) = self.duty(node).filter(|_| self.awaits(node)) else { return };
        let reason = format!("its agent has been gone for {}", humantime::format_duration(waited));
        if self.backing && self.phase == Phase::Change {
            // It is given its turn, so that the rollback needs no word from anybody once it is back.
            self.hear(node, duty, Report::Ready);
            self.hear(node, Duty { round: self.round, task: Task::Run }, Report::Stuck(reason));
        } else {
            self.hear(node, duty, Report::Failed { reason, touched: false });
        }
    }

    /// Stops waiting for masters without an agent, where that loses nothing.
    pub fn miss(&mut self, is_alive: impl Fn(&str) -> bool) {
        let mark = match self.phase {
            Phase::Review if !self.has_touched() => Mark::Failed,
            Phase::Verify if self.backing => Mark::Done,
            Phase::Outcomes => Mark::Done,
            // The others need not keep a bad change for its sake.
            Phase::Change if self.backing && !self.is_busy() => {
                return self.put_absent_last(is_alive);
            }
            _ => return,
        };
        for seat in
            self.seats.iter_mut().filter(|seat| seat.mark == Mark::Due && !is_alive(&seat.node))
        {
            (seat.mark, seat.note) = (mark, Some("its agent is gone".into()));
        }
        self.advance();
    }

    /// Nothing holds back a rollback.
    pub fn pause(&mut self, by: &str) {
        if !self.backing {
            self.pause.get_or_insert_with(|| Pause::By(by.into()));
        }
    }

    /// After a failure, what failed is tried again.
    pub fn resume(&mut self) {
        if self.pause.take() == Some(Pause::Failure) {
            (self.round, self.hand_overs) = (self.round + 1, 0);
            if self.backing {
                self.later_fault = None;
            } else {
                (self.fault, self.retried) = (None, true);
            }
            for seat in self
                .seats
                .iter_mut()
                .filter(|seat| seat.mark == Mark::Failed || self.phase == Phase::Review)
            {
                (seat.mark, seat.note, seat.interruptions) = (Mark::Due, None, 0);
            }
        }
    }

    /// Turns round, once the master that is at work has finished.
    pub fn abort(&mut self, by: &str) {
        if self.backing {
            return self.resume();
        }
        self.aborted_by.get_or_insert_with(|| by.into());
        self.pause = None;
        self.advance();
    }

    pub fn abandon(&mut self, by: &str) {
        self.aborted_by = Some(by.into());
        self.phase = Phase::Ended(if self.has_touched() || self.is_busy() {
            End::Abandoned
        } else {
            End::Refused
        });
    }

    pub fn has_touched(&self) -> bool {
        self.seats.iter().any(|seat| seat.touched)
    }

    /// What the masters with this mark say, each text once with all that say it.
    pub fn notes(&self, mark: Mark) -> Vec<String> {
        let marked = self.seats.iter().filter(|seat| seat.mark == mark);
        let notes = marked.map(|seat| (&seat.node, seat.note.as_deref().unwrap_or_default()));
        let line = |(note, nodes)| format!("{}: {note}", crate::list(nodes));
        crate::alike(notes).into_iter().map(line).collect()
    }

    fn advance(&mut self) {
        if self.is_busy()
            || self.pause == Some(Pause::Failure)
            || matches!(self.phase, Phase::Ended(_))
        {
            return;
        }
        let waiting = self.seats.iter().any(|seat| seat.mark == Mark::Due);
        let failures = self.notes(Mark::Failed);
        if self.aborted_by.is_some() && !self.backing && self.is_active() {
            return self.turn_round();
        }
        // Every master gets to say what it has against a change.
        let still_reviewing = waiting && self.phase == Phase::Review;
        if !failures.is_empty() && !still_reviewing {
            return self.fail(failures.join("\n"));
        }
        if self.phase == Phase::Change && !self.backing {
            let changed = self.seats.iter().filter(|seat| !seat.changed.is_empty()).count();
            let at_canary = self.terms.canary.is_some_and(|canary| changed >= canary);
            if let Some(component) = self.unproven_leader(at_canary) {
                return self.begin_election(component);
            }
            let more_to_come = waiting || self.pass + 1 < self.passes.len();
            if self.terms.canary.take_if(|_| at_canary).is_some() && more_to_come {
                self.pause.get_or_insert(Pause::Canary);
            }
        }
        match (self.phase, self.backing) {
            (Phase::Lead(component), _) if self.led.contains(&component) => self.take_turns(),
            (Phase::Lead(_), _) => {}
            _ if waiting => {}
            (Phase::Review, _) => self.begin_pass(),
            (Phase::Change, false) => self.enter(Phase::Verify, |_| true),
            (Phase::Change, true) => self.undo_next(),
            (Phase::Verify, false) => self.next_pass(),
            (Phase::Verify, true) => self.phase = Phase::Ended(End::RolledBack),
            (Phase::Outcomes | Phase::Ended(_), _) => self.phase = Phase::Ended(End::Done),
        }
    }

    pub(super) fn enter(&mut self, phase: Phase, is_due: impl Fn(&Seat) -> bool) {
        (self.phase, self.round) = (phase, self.round + 1);
        for seat in &mut self.seats {
            (seat.mark, seat.note) = (if is_due(seat) { Mark::Due } else { Mark::Done }, None);
        }
    }

    fn begin_pass(&mut self) {
        if let Some(difference) = self.differing_source() {
            return self.fail(difference);
        }
        if self.terms.dry_run {
            self.phase = Phase::Ended(End::Planned);
        } else if self.seats.iter().all(|seat| seat.review.plan.is_none()) {
            // The masters write the ConfigMap as they verify.
            match self.seats.iter_mut().find(|seat| seat.review.writes_config) {
                Some(seat) => {
                    seat.touched = true;
                    self.enter(Phase::Verify, |_| true);
                }
                None => self.next_pass(),
            }
        } else {
            self.order_masters();
            self.led.clear();
            self.take_turns();
        }
    }

    fn take_turns(&mut self) {
        let pass = self.pass;
        self.enter(Phase::Change, |seat| {
            seat.review.plan.is_some() && !seat.changed.contains(&pass)
        });
        self.advance();
    }

    fn differing_source(&self) -> Option<String> {
        let (first, others) = self.seats.split_first()?;
        first.review.sources.iter().find_map(|(path, digest)| {
            let odd = others.iter().find(|seat| seat.review.sources.get(path) != Some(digest))?;
            Some(format!("{} is not the same on {} and {}", path.display(), first.node, odd.node))
        })
    }

    fn next_pass(&mut self) {
        if self.pass + 1 < self.passes.len() {
            self.pass += 1;
            self.enter(Phase::Review, |_| true);
        } else if self.has_touched() {
            self.enter(Phase::Outcomes, |_| true);
        } else {
            self.phase = Phase::Ended(End::Unchanged);
        }
    }

    fn fail(&mut self, reason: String) {
        *(if self.backing { &mut self.later_fault } else { &mut self.fault }) = Some(reason);
        let changed = self.seats.iter().any(|seat| !seat.changed.is_empty());
        let cannot_undo = self.terms.only_halt || self.reverts || self.pinned > 0;
        if self.backing || changed && cannot_undo {
            self.pause = Some(Pause::Failure);
        } else {
            self.turn_round();
        }
    }

    fn turn_round(&mut self) {
        (self.backing, self.pause) = (true, None);
        self.reverse_order();
        self.undo_next();
    }

    fn undo_next(&mut self) {
        let newest = self.seats.iter().filter_map(|seat| seat.changed.last().copied()).max();
        match newest {
            Some(pass) if pass >= self.pinned && !self.reverts => {
                self.pass = pass;
                self.enter(Phase::Change, |seat| seat.changed.contains(&pass));
            }
            // What is pinned, or has been reverted, stays.
            Some(_) => self.phase = Phase::Ended(End::Abandoned),
            None if self.has_touched() => self.enter(Phase::Verify, |_| true),
            None => self.phase = Phase::Ended(End::Refused),
        }
    }
}
