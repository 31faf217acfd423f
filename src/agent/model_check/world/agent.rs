//! What an agent does next, with the product's calls in the order in which `run::steps` makes them.

use super::{Master, NOW, Run, World, name};
use crate::agent::rollout_worker::run;
use crate::checks::quorum;
use crate::observe::peers::Voter;
use crate::protocol::lock::{LockClaim, ReleaseRecord};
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
            job_action: crate::protocol::run::goal::JobAction::Certificates { days: 0 },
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
            options: Default::default(),
            inherits: vec![],
            rollout_position: None,
        };
        let claim = LockClaim {
            who: Claimant { node: name(m), address: None, run: id, change: String::new() },
            inherits: vec![],
        };
        master.runs.push(Run { claim, round, state: State::new(&start), passed_checks: false });
    }

    pub(super) fn assignment(&mut self, m: usize) -> Option<()> {
        let (assignment, master) = (self.rollout.assignment(&name(m))?, &self.masters[m]);
        let report = match (
            assignment.task,
            master.runs.iter().find(|run| run.round == Some(assignment.round)),
        ) {
            (Task::WaitToStart, _) => Report::Ready,
            (Task::Run, Some(run)) => run::report("", &run.state)?,
            (Task::Run, None) if master.open_run().is_some_and(|run| run.state.is_stuck()) => {
                Report::Failed { reason: String::new(), touched: false }
            }
            (Task::Run, None) => {
                return master.open_run().is_none().then(|| self.begin(m, Some(assignment.round)));
            }
            (Task::Lead(_), _) if self.leader != m => return None,
            (Task::Lead(_), _) if master.has_change => Report::LeaderProven,
            (Task::Lead(_), _) => Report::Ready,
            (Task::Outcomes, _) => Report::Outcomes(Vec::new()),
            (Task::Verify | Task::Review, _) if master.down => {
                Report::Failed { reason: String::new(), touched: false }
            }
            (Task::Verify | Task::Review, _) => Report::Done,
        };
        self.change_has_led |= report == Report::LeaderProven;
        // Report twice, as an agent does when the first reply is lost.
        (0..2).for_each(|_| self.rollout.record_report(&name(m), assignment, report.clone()));
        Some(())
    }

    pub(super) fn step(&mut self, m: usize) -> Option<()> {
        let (mut run, linked) = (self.masters[m].runs.pop()?, !self.masters[m].partitioned);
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
            Step::Write if run.passed_checks => {
                run.record(Event::Writing { outgoing: [].into() });
                run.record(Event::Disrupting);
                self.masters[m].down = true;
                match self.rollout.phase {
                    _ if run.round.is_none() => {}
                    rollout::Phase::Lead(_) => self.leader = 0,
                    _ => self.masters[m].has_change = forward != self.rollout.rolling_back,
                }
                run.end(step, None);
            }
            Step::Write => {
                let (unhealthy, ours) =
                    (self.masters[m].down, run.claim.holder(&self.cluster_state).is_some());
                let needs_etcd = run.state.needs_etcd(unhealthy);
                let counted_down =
                    !needs_etcd && unhealthy && self.cluster_state.is_marked_down(None, &name(m));
                if linked && !ours && !counted_down {
                    self.queue(&run)?;
                } else if if linked { self.would_cost_quorum(m) } else { needs_etcd } {
                    run.end(step, Some(Cause::Refused));
                } else {
                    run.passed_checks = true;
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
                    self.commit(run.claim.hold_for_person(
                        &self.cluster_state,
                        "hold",
                        &ReleaseRecord::default(),
                    ));
                    self.withdraw(m);
                }
                run.end(step, None);
            }
            Step::Release => {
                self.commit(
                    linked.then(|| {
                        run.claim.release(&self.cluster_state, &ReleaseRecord::default())
                    })?,
                );
                self.withdraw(m);
                run.end(step, None);
            }
            _ => unreachable!("{step:?} follows at once"),
        }
        self.masters[m].runs.push(run);
        Some(())
    }

    /// Joins the queue (`false`) or takes the lock (`true`). `None` while the run must wait.
    fn queue(&mut self, run: &Run) -> Option<bool> {
        if !self.cluster_state.is_run_alive(&run.claim.who.run) {
            self.cluster_state.live_runs.push(run.claim.who.clone());
            return Some(false);
        }
        self.commit(run.claim.take(&self.cluster_state, "", NOW).ok()?);
        Some(true)
    }

    fn would_cost_quorum(&self, m: usize) -> bool {
        let voter = |(index, master): (usize, &Master)| Voter {
            peer_listener: Ok(()),
            name: name(index),
            label: String::new(),
            local: index == m,
            health: if master.down || master.partitioned { Err(String::new()) } else { Ok(()) },
            marked_down: self.cluster_state.is_marked_down(None, &name(index)),
        };
        quorum::quorum("", &self.masters.iter().enumerate().map(voter).collect::<Vec<_>>(), false)
            .verdict
            == crate::checks::Verdict::Fail
    }
}
