//! Which checks and waits a run may skip. The rule behind all of them: what is already broken never
//! blocks its own repair or revert.

use super::event::{Direction, RunOptions, Start};
use super::goal::Goal;
use super::state::State;

#[derive(Debug, Clone, Copy)]
pub struct Policy {
    /// The run applies a change, and is not a revert or a job.
    applies: bool,
    reverts: bool,
    breaks_glass: bool,
    /// It takes over from a run that needs a person.
    takes_over: bool,
    /// A component that the run restarts was already unhealthy.
    is_master_broken: bool,
    /// The run is part of a rollout's rollback.
    rolls_back: bool,
    /// The run is undoing its own work.
    is_undoing: bool,
    has_disrupted: bool,
    pub allows_outage: bool,
}

impl Policy {
    /// The policy before the run starts, when the master's health is not yet known.
    pub fn new(goal: &Goal, options: &RunOptions, takes_over: bool) -> Self {
        Self {
            applies: goal.applies(),
            reverts: goal.is_revert(),
            breaks_glass: options.break_glass.is_some(),
            takes_over,
            is_master_broken: false,
            rolls_back: options.rolling_back,
            is_undoing: false,
            has_disrupted: false,
            allows_outage: options.allow_outage,
        }
    }

    /// The policy of a run in progress, from its journal.
    pub fn of_run(start: &Start, state: &State) -> Self {
        Self {
            is_master_broken: state
                .planned
                .as_ref()
                .is_some_and(|it| !it.restarts.is_subset(&it.healthy_before)),
            is_undoing: state.direction == Direction::Undo,
            has_disrupted: state.disrupted,
            allows_outage: state.allow_outage,
            ..Self::new(&start.goal, &start.options, !start.inherits.is_empty())
        }
    }

    pub fn with_broken_master(self, is_master_broken: bool) -> Self {
        Self { is_master_broken, ..self }
    }

    fn is_emergency(self) -> bool {
        self.breaks_glass || self.takes_over
    }

    /// Whether this is an ordinary change, which must be verifiable and may use the fast way to
    /// replace a pod.
    pub fn is_routine(self) -> bool {
        self.applies && !self.is_emergency() && !self.is_undoing
    }

    /// Whether the run takes a change back, its own or a rollout's.
    pub fn is_rollback(self) -> bool {
        self.is_undoing || self.rolls_back
    }

    /// Whether the run may be the fix for a broken master.
    pub fn is_repair(self) -> bool {
        self.is_emergency() || self.is_master_broken
    }

    /// Reverts and repairs skip these checks. A job never does: it repairs nothing, and would be
    /// blamed for what was already broken.
    pub fn skips_checks_of_others(self) -> bool {
        self.reverts || self.applies && self.is_repair()
    }

    /// A run that did not have to pass the gates beforehand need not pass them afterwards.
    pub fn must_pass_gates_afterwards(self) -> bool {
        !(self.is_undoing || self.skips_checks_of_others())
    }

    /// Once a master is broken, disrupted or rolling back, nothing outside it may delay the run.
    pub fn skips_external_waits(self) -> bool {
        self.is_rollback() || self.has_disrupted || self.is_repair()
    }

    /// Whether the run may finish although the load balancer does not route to this master again.
    pub fn may_end_out_of_pool(self) -> bool {
        self.is_emergency() || self.rolls_back
    }

    pub fn may_skip_snapshot(self, is_etcd_healthy: bool) -> bool {
        !is_etcd_healthy || self.is_emergency() || self.reverts
    }
}
