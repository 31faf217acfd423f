//! What an agent does next, with the product's calls in the order in which `run::steps` makes them.

use super::{Master, NOW, Run, World, name};
use crate::agent::rollout_worker::run;
use crate::checks::quorum;
use crate::observe::peers::Voter;
use crate::protocol::lock::{Claim, Parting};
use crate::protocol::records::Claimant;
use crate::protocol::rollout::{self, Report, Task};
use crate::protocol::run::event::{Cause, Direction, Event, FORMAT, Start, Step};
use crate::protocol::run::goal::Goal;
use crate::protocol::run::state::{Phase, State};

impl World {
    pub(super) fn begin(&mut self, m: usize, round: Option<u32>) {
        let master = &mut self.masters[m];
        let id = format!("m{m}-{}", master.runs.len());
        let goal = Goal::Job {
            name: String::new(),
            attempt: String::new(),
            work: crate::protocol::run::goal::Work::Certificates { days: 0 },
        };
        let (node, boot) = (name(m), master.boots.to_string());
        let start = Start {
            format: FORMAT,
            run: id.clone(),
            sequence: 0,
            at: NOW,
            node,
            user: String::new(),
            boot,
            goal,
            consent: Default::default(),
            inherits: vec![],
            part: None,
        };
        let claim = Claim {
            who: Claimant { node: name(m), address: None, run: id, change: String::new() },
            inherits: vec![],
        };
        master.runs.push(Run { claim, round, state: State::new(&start), cleared: false });
    }

    pub(super) fn duty(&mut self, m: usize) -> Option<()> {
        let (duty, master) = (self.rollout.duty(&name(m))?, &self.masters[m]);
        let report = match (duty.task, master.runs.iter().find(|run| run.round == Some(duty.round)))
        {
            (Task::Await, _) => Report::Ready,
            (Task::Run, Some(run)) => run::report("", &run.state)?,
            (Task::Run, None) if master.open().is_some_and(|run| run.state.is_stuck()) => {
                Report::Failed { reason: String::new(), touched: false }
            }
            (Task::Run, None) => {
                return master.open().is_none().then(|| self.begin(m, Some(duty.round)));
            }
            (Task::Lead(_), _) if self.leader != m => return None,
            (Task::Lead(_), _) if master.has_change => Report::Led,
            (Task::Lead(_), _) => Report::Ready,
            (Task::Outcomes, _) => Report::Outcomes(Vec::new()),
            (Task::Verify | Task::Review, _) if master.down => {
                Report::Failed { reason: String::new(), touched: false }
            }
            (Task::Verify | Task::Review, _) => Report::Done,
        };
        self.change_has_led |= report == Report::Led;
        // The second is a report whose reply was lost.
        (0..2).for_each(|_| self.rollout.hear(&name(m), duty, report.clone()));
        Some(())
    }

    pub(super) fn step(&mut self, m: usize) -> Option<()> {
        let (mut run, linked) = (self.masters[m].runs.pop()?, !self.masters[m].cut_off);
        let Phase::At(step) = run.state.phase else { return None };
        let forward = run.state.direction == Direction::Forward;
        match step {
            Step::Lock => {
                if linked.then(|| self.queue(&run))?? {
                    run.end(step, None);
                }
            }
            Step::Check => {
                run.end(step, (!linked || self.would_cost_quorum(m)).then_some(Cause::Refused))
            }
            Step::Write if run.cleared => {
                run.record(Event::Writing { outgoing: [].into() });
                run.record(Event::Disrupting);
                self.masters[m].down = true;
                match self.rollout.phase {
                    _ if run.round.is_none() => {}
                    rollout::Phase::Lead(_) => self.leader = 0,
                    _ => self.masters[m].has_change = forward != self.rollout.backing,
                }
                run.end(step, None);
            }
            Step::Write => {
                let (unwell, ours) =
                    (self.masters[m].down, run.claim.holder(&self.board).is_some());
                let needs_etcd = run.state.needs_etcd(unwell);
                let counted_down =
                    !needs_etcd && unwell && self.board.is_marked_down(None, &name(m));
                if linked && !ours && !counted_down {
                    self.queue(&run)?;
                } else if if linked { self.would_cost_quorum(m) } else { needs_etcd } {
                    run.end(step, Some(Cause::Refused));
                } else {
                    run.cleared = true;
                }
            }
            Step::Verify => {
                // A member that is cut off serves no read.
                linked.then_some(())?;
                self.masters[m].down = false;
                run.end(step, None);
            }
            Step::Hold => {
                if linked {
                    self.commit(run.claim.give_up(&self.board, "hold", &Parting::default()));
                    self.withdraw(m);
                }
                run.end(step, None);
            }
            Step::Release => {
                self.commit(linked.then(|| run.claim.release(&self.board, &Parting::default()))?);
                self.withdraw(m);
                run.end(step, None);
            }
            _ => unreachable!("{step:?} follows at once"),
        }
        self.masters[m].runs.push(run);
        Some(())
    }

    /// Joins the queue, or takes the lock and says so. `None` while it must wait.
    fn queue(&mut self, run: &Run) -> Option<bool> {
        if !self.board.is_present(&run.claim.who.run) {
            self.board.present.push(run.claim.who.clone());
            return Some(false);
        }
        self.commit(run.claim.take(&self.board, "", NOW).ok()?);
        Some(true)
    }

    fn would_cost_quorum(&self, m: usize) -> bool {
        let voter = |(index, master): (usize, &Master)| Voter {
            listens: Ok(()),
            name: name(index),
            label: String::new(),
            local: index == m,
            health: if master.down || master.cut_off { Err(String::new()) } else { Ok(()) },
            marked_down: self.board.is_marked_down(None, &name(index)),
        };
        quorum::quorum("", &self.masters.iter().enumerate().map(voter).collect::<Vec<_>>(), false)
            .verdict
            == crate::checks::Verdict::Fail
    }
}
