//! A rollout's state transitions, as pure functions. There is no coordinator: the last master to
//! report in a phase starts the next one, in the same write.

use std::time::Duration;

use super::{End, NodePhase, NodeStatus, OutcomeReport, Pause, Phase, Review, Rollout};
use crate::change::Component;

const MAX_INTERRUPTIONS: u32 = 3;
const MAX_NOTE_CHARS: usize = 2000;

/// What a master has to do now. A report is ignored if the assignment has changed since.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Assignment {
    pub round: u32,
    pub task: Task,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Task {
    Review,
    /// The master is next, and starts once nothing on its host delays it.
    WaitToStart,
    /// A run under the lock. In the `Lead` phase, it only restarts the leader on this master.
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
    /// The reporting master gives the next turn to the named one.
    Yielded(String),
    Ready,
    Changed,
    LeaderProven,
    /// A run that had nothing to do, or a verification that passed.
    Done,
    /// The run was interrupted and undone, through no fault of the change.
    Interrupted {
        touched: bool,
    },
    /// By the time the run had the lock, it was no longer allowed to start.
    Deferred(String),
    Stuck(String),
    Failed {
        reason: String,
        touched: bool,
    },
    /// The lock was not free in time.
    LockTimedOut(String),
    /// A corrective change took the run over, and may have kept its edit.
    Superseded(String),
    Outcomes(Vec<OutcomeReport>),
}

impl Rollout {
    pub fn assignment(&self, node: &str) -> Option<Assignment> {
        let status = self.nodes.iter().find(|status| status.node == node)?;
        let is_next = || self.next_master() == Some(status);
        let task = match (self.phase, status.phase) {
            _ if self.pause == Some(Pause::Failure) => return None,
            (Phase::Review, NodePhase::Pending) => Task::Review,
            (Phase::Change, NodePhase::Pending) if self.pause.is_none() && is_next() => {
                Task::WaitToStart
            }
            (Phase::Change | Phase::Lead(_), NodePhase::Running | NodePhase::Stuck) => Task::Run,
            (Phase::Lead(component), NodePhase::Pending) => {
                let may_hand_over = self.pause.is_none() && !self.is_busy();
                (may_hand_over || !self.is_unchanged(status, component))
                    .then_some(Task::Lead(component))?
            }
            (Phase::Verify, NodePhase::Pending) => Task::Verify,
            (Phase::Outcomes, NodePhase::Pending) => Task::Outcomes,
            _ => return None,
        };
        Some(Assignment { round: self.round, task })
    }

    pub fn record_report(&mut self, node: &str, assignment: Assignment, report: Report) {
        let (current, exhausted) =
            (self.assignment(node) == Some(assignment), self.hand_over_limit_error());
        let electing = if let Phase::Lead(component) = self.phase { Some(component) } else { None };
        let Some(status) = self.nodes.iter_mut().find(|status| current && status.node == node)
        else {
            return;
        };
        let brief = |text: String| Some(text.chars().take(MAX_NOTE_CHARS).collect());
        (status.phase, status.note) = match report {
            Report::Waiting(reason) => (status.phase, brief(reason)),
            Report::Reviewed(review) => {
                if self.pass == 0 {
                    status.healthy_before.clone_from(&review.healthy);
                }
                status.touched |= review.reencrypted;
                status.applied_passes.extend(review.reencrypted.then_some(self.pass));
                status.review = review;
                (NodePhase::Done, None)
            }
            Report::Yielded(first) => {
                self.put_first(&first);
                // The master that is next now may have the last unchanged copy.
                return self.advance();
            }
            Report::LeaderProven => {
                self.proven_leaders.extend(electing);
                (NodePhase::Done, None)
            }
            Report::Ready if exhausted.is_some() => (NodePhase::Failed, exhausted),
            // A hand-over leaves the master's copy unchanged, and it may win again.
            Report::Changed | Report::Done if electing.is_some() => {
                status.touched |= report == Report::Changed;
                self.hand_overs += 1;
                (NodePhase::Pending, None)
            }
            Report::Superseded(reason) if electing.is_some() => (NodePhase::Failed, brief(reason)),
            Report::Ready => {
                self.round += 1;
                if !self.rolling_back && electing.is_none() && self.passes[self.pass].irreversible {
                    self.irreversible_passes = self.irreversible_passes.max(self.pass + 1);
                }
                (NodePhase::Running, None)
            }
            Report::Changed => {
                status.touched = true;
                if self.rolling_back {
                    status.applied_passes.remove(&self.pass)
                } else {
                    status.applied_passes.insert(self.pass)
                };
                (NodePhase::Done, None)
            }
            Report::Done => {
                if self.rolling_back && self.phase == Phase::Change {
                    status.applied_passes.remove(&self.pass);
                } else if self.phase == Phase::Change {
                    // Somebody has applied the change there since the review.
                    status.review.plan = None;
                    status.review.leader_elected.clear();
                }
                (NodePhase::Done, None)
            }
            Report::Interrupted { touched } => {
                status.touched |= touched;
                status.interruptions += 1;
                match status.interruptions {
                    ..MAX_INTERRUPTIONS => (NodePhase::Pending, None),
                    _ => (NodePhase::Failed, Some("its run keeps being interrupted".into())),
                }
            }
            Report::Deferred(reason) => (NodePhase::Pending, brief(reason)),
            Report::Stuck(reason) => (NodePhase::Stuck, brief(reason)),
            Report::Failed { reason, touched } => {
                status.touched |= touched;
                (NodePhase::Failed, brief(reason))
            }
            Report::LockTimedOut(reason) => {
                self.lock_timed_out = true;
                (NodePhase::Failed, brief(reason))
            }
            Report::Superseded(reason) => {
                status.touched = true;
                status.applied_passes.insert(self.pass);
                (NodePhase::Failed, brief(reason))
            }
            Report::Outcomes(outcomes) => {
                status.outcomes = outcomes;
                (NodePhase::Done, None)
            }
        };
        self.advance();
    }

    /// Whether the rollout is waiting for `node`, and that master has no run in progress.
    pub fn is_waiting_for(&self, node: &str) -> bool {
        self.pause.is_none()
            && self.assignment(node).is_some_and(|assignment| assignment.task != Task::Run)
    }

    /// Stops waiting for a master whose agent has not come back. Its task counts as failed.
    pub fn give_up_on(&mut self, node: &str, waited: Duration) {
        let Some(assignment) = self.assignment(node).filter(|_| self.is_waiting_for(node)) else {
            return;
        };
        let reason = format!("its agent has been gone for {}", humantime::format_duration(waited));
        if self.rolling_back && self.phase == Phase::Change {
            // Start its turn anyway, so that the rollback continues by itself when the agent
            // returns.
            self.record_report(node, assignment, Report::Ready);
            self.record_report(
                node,
                Assignment { round: self.round, task: Task::Run },
                Report::Stuck(reason),
            );
        } else {
            self.record_report(node, assignment, Report::Failed { reason, touched: false });
        }
    }

    /// Stops waiting for masters without an agent, in the phases where that is safe.
    pub fn handle_missing_agents(&mut self, is_alive: impl Fn(&str) -> bool) {
        let mark = match self.phase {
            Phase::Review if !self.has_touched() => NodePhase::Failed,
            Phase::Verify if self.rolling_back => NodePhase::Done,
            Phase::Outcomes => NodePhase::Done,
            // Roll the others back first, so that they do not keep a bad change in the meantime.
            Phase::Change if self.rolling_back && !self.is_busy() => {
                return self.put_absent_last(is_alive);
            }
            _ => return,
        };
        for status in self
            .nodes
            .iter_mut()
            .filter(|status| status.phase == NodePhase::Pending && !is_alive(&status.node))
        {
            (status.phase, status.note) = (mark, Some("its agent is gone".into()));
        }
        self.advance();
    }

    /// A rollback cannot be paused.
    pub fn pause(&mut self, by: &str) {
        if !self.rolling_back {
            self.pause.get_or_insert_with(|| Pause::By(by.into()));
        }
    }

    /// After a failure, what failed is tried again.
    pub fn resume(&mut self) {
        if self.pause.take() == Some(Pause::Failure) {
            (self.round, self.hand_overs) = (self.round + 1, 0);
            if self.rolling_back {
                self.rollback_fault = None;
            } else {
                (self.fault, self.retried) = (None, true);
            }
            for status in self
                .nodes
                .iter_mut()
                .filter(|status| status.phase == NodePhase::Failed || self.phase == Phase::Review)
            {
                (status.phase, status.note, status.interruptions) = (NodePhase::Pending, None, 0);
            }
        }
    }

    /// Starts a rollback, once the master whose run is in progress has finished.
    pub fn abort(&mut self, by: &str) {
        if self.rolling_back {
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
        self.nodes.iter().any(|status| status.touched)
    }

    /// The notes of the masters that are in this phase. Identical notes share one line.
    pub fn notes(&self, mark: NodePhase) -> Vec<String> {
        let marked = self.nodes.iter().filter(|status| status.phase == mark);
        let notes = marked.map(|status| (&status.node, status.note.as_deref().unwrap_or_default()));
        let line = |(note, nodes)| format!("{}: {note}", crate::list(nodes));
        crate::group_by_text(notes).into_iter().map(line).collect()
    }

    fn advance(&mut self) {
        if self.is_busy()
            || self.pause == Some(Pause::Failure)
            || matches!(self.phase, Phase::Ended(_))
        {
            return;
        }
        let waiting = self.nodes.iter().any(|status| status.phase == NodePhase::Pending);
        let failures = self.notes(NodePhase::Failed);
        if self.aborted_by.is_some() && !self.rolling_back && self.is_active() {
            return self.begin_rollback();
        }
        // Let every master finish its review, so that all refusals are reported together.
        let still_reviewing = waiting && self.phase == Phase::Review;
        if !failures.is_empty() && !still_reviewing {
            return self.fail(failures.join("\n"));
        }
        if self.phase == Phase::Change && !self.rolling_back {
            let changed =
                self.nodes.iter().filter(|status| !status.applied_passes.is_empty()).count();
            let at_canary = self.options.canary.is_some_and(|canary| changed >= canary);
            if let Some(component) = self.unproven_leader(at_canary) {
                return self.begin_election(component);
            }
            let more_to_come = waiting || self.pass + 1 < self.passes.len();
            if self.options.canary.take_if(|_| at_canary).is_some() && more_to_come {
                self.pause.get_or_insert(Pause::Canary);
            }
        }
        match (self.phase, self.rolling_back) {
            (Phase::Lead(component), _) if self.proven_leaders.contains(&component) => {
                self.begin_change_phase()
            }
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

    pub(super) fn enter(&mut self, phase: Phase, is_due: impl Fn(&NodeStatus) -> bool) {
        (self.phase, self.round) = (phase, self.round + 1);
        for status in &mut self.nodes {
            (status.phase, status.note) =
                (if is_due(status) { NodePhase::Pending } else { NodePhase::Done }, None);
        }
    }

    fn begin_pass(&mut self) {
        if let Some(difference) = self.differing_source() {
            return self.fail(difference);
        }
        if self.options.dry_run {
            self.phase = Phase::Ended(End::Planned);
        } else if self.nodes.iter().all(|status| status.review.plan.is_none()) {
            // The masters write the ConfigMap as they verify.
            match self.nodes.iter_mut().find(|status| status.review.writes_config) {
                Some(status) => {
                    status.touched = true;
                    self.enter(Phase::Verify, |_| true);
                }
                None => self.next_pass(),
            }
        } else {
            self.order_masters();
            self.proven_leaders.clear();
            self.begin_change_phase();
        }
    }

    fn begin_change_phase(&mut self) {
        let pass = self.pass;
        self.enter(Phase::Change, |status| {
            status.review.plan.is_some() && !status.applied_passes.contains(&pass)
        });
        self.advance();
    }

    fn differing_source(&self) -> Option<String> {
        self.nodes.iter().find_map(|odd| {
            let first = self.nodes.iter().find(|status| status.etcd_only == odd.etcd_only)?;
            let mut sources = first.review.sources.iter();
            let (path, _) =
                sources.find(|(path, hash)| odd.review.sources.get(*path) != Some(hash))?;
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
        *(if self.rolling_back { &mut self.rollback_fault } else { &mut self.fault }) =
            Some(reason);
        let changed = self.nodes.iter().any(|status| !status.applied_passes.is_empty());
        let cannot_undo =
            self.options.only_halt || self.only_goes_forward() || self.irreversible_passes > 0;
        if self.rolling_back || changed && cannot_undo {
            self.pause = Some(Pause::Failure);
        } else {
            self.begin_rollback();
        }
    }

    /// A revert is not undone. Nor is a procedure, each of whose passes is safe to leave half done.
    fn only_goes_forward(&self) -> bool {
        self.reverts || self.procedure.is_some()
    }

    fn begin_rollback(&mut self) {
        (self.rolling_back, self.pause) = (true, None);
        self.reverse_order();
        self.undo_next();
    }

    fn undo_next(&mut self) {
        let newest =
            self.nodes.iter().filter_map(|status| status.applied_passes.last().copied()).max();
        match newest {
            Some(pass) if pass >= self.irreversible_passes && !self.only_goes_forward() => {
                self.pass = pass;
                self.enter(Phase::Change, |status| status.applied_passes.contains(&pass));
            }
            Some(_) => self.phase = Phase::Ended(End::Abandoned),
            None if self.has_touched() => self.enter(Phase::Verify, |_| true),
            None => self.phase = Phase::Ended(End::Refused),
        }
    }
}
