//! The one transition function of a run. Recovery replays the journal through it.
//!
//! A rollback repeats the same steps, writing the old file contents.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::baseline::{OldInstances, READINESS};
use super::event::{
    Cause, Cordon, Direction, Event, Fault, OutcomeResult, Planned, Record, Start, Step, Unit,
};
use crate::change::{Component, Field, Setting};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// This step is next or under way.
    At(Step),
    NeedsPerson,
    Ended(Outcome),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Applied,
    /// The run failed, and the rollback was verified.
    RolledBack,
    /// It was interrupted, and `recover` undid it.
    Undone,
    /// A corrective run took it over.
    Superseded,
    /// A job's command failed. It cannot be undone, but the node was verified.
    Failed,
    // With the remaining outcomes, nothing was touched.
    Unchanged,
    Refused,
    LockBusy,
    Cancelled,
    Error,
}

/// How far a job's command has come.
#[derive(Debug, Clone, PartialEq)]
pub enum CommandPhase {
    NotBegun,
    Begun,
    Ended { failure: Option<String> },
}

/// Whether the master is in its load balancer's pool.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum BalancerState {
    In,
    /// The command that takes it out or puts it back may have been interrupted.
    Unknown,
    Out,
}

#[derive(Debug, Clone, PartialEq)]
pub struct State {
    pub phase: Phase,
    pub direction: Direction,
    /// Counts the attempts at the steps from `StopAgents` on. Each has its own restart command.
    pub attempt: u32,
    /// The stage being written and verified. A rollback undoes all the stages reached at once.
    pub stage: usize,
    highest_stage: usize,
    /// An agent or a file may have been changed.
    pub touched: bool,
    /// A process may have been stopped.
    pub disrupted: bool,
    pub unlocked: bool,
    pub lock_lost: bool,
    pub allow_outage: bool,
    /// An operator started this attempt after an earlier one had given up.
    pub is_manual_retry: bool,
    pub kubelet_restarted: bool,
    pub planned: Option<Planned>,
    pub agents: Option<Vec<Unit>>,
    /// Set until the Node's cordon has been restored to what the run found.
    pub cordon: Option<Cordon>,
    pub balancer: BalancerState,
    /// The run has given up putting the master back into its balancer.
    pub left_out_of_balancer: bool,
    pub outgoing: BTreeMap<Component, String>,
    /// The side files that the run may have written.
    side_files: BTreeSet<PathBuf>,
    pub old_instances: OldInstances,
    /// This stage has already recorded which old processes must exit.
    pub has_recorded_old_processes: bool,
    pub written_at: Timestamp,
    /// Why the run stopped going forward.
    pub fault: Option<Fault>,
    /// Why the rollback, or the release, did not succeed.
    pub cleanup_fault: Option<Fault>,
    pub outcomes: Vec<OutcomeResult>,
    pub withdrawn: bool,
    /// The run only recorded the desired state, and changed nothing on the master.
    pub recorded: bool,
    pub snapshot: Option<PathBuf>,
    pub command_phase: CommandPhase,
    /// The run has asked for a reboot, and none has come yet.
    pub rebooting: bool,
    /// The node has booted since the run first touched it.
    pub rebooted: bool,
    /// The node has booted since a job's command began.
    pub rebooted_after_command: bool,
    boot: String,
    takes_over: bool,
    reversible: bool,
}

impl State {
    pub fn new(start: &Start) -> Self {
        Self {
            phase: Phase::At(Step::Lock),
            direction: Direction::Forward,
            attempt: 1,
            stage: 0,
            highest_stage: 0,
            side_files: BTreeSet::new(),
            old_instances: OldInstances::default(),
            has_recorded_old_processes: false,
            touched: false,
            disrupted: false,
            unlocked: false,
            lock_lost: false,
            allow_outage: start.options.allow_outage,
            is_manual_retry: false,
            kubelet_restarted: false,
            planned: None,
            agents: None,
            cordon: None,
            balancer: BalancerState::In,
            left_out_of_balancer: false,
            outgoing: BTreeMap::new(),
            written_at: start.at,
            fault: None,
            cleanup_fault: None,
            outcomes: Vec::new(),
            withdrawn: false,
            recorded: false,
            snapshot: None,
            command_phase: CommandPhase::NotBegun,
            rebooting: false,
            rebooted: false,
            rebooted_after_command: false,
            reversible: start.goal.is_reversible(),
            boot: start.boot.clone(),
            takes_over: !start.inherits.is_empty(),
        }
    }

    pub fn is_open(&self) -> bool {
        !matches!(self.phase, Phase::Ended(_))
    }

    pub fn is_superseded(&self) -> bool {
        self.phase == Phase::Ended(Outcome::Superseded)
    }

    /// Whether a run that has only the lock left to release can still change direction.
    pub fn can_reverse_at_release(&self) -> bool {
        self.touched && self.reversible
    }

    /// Whether the run cannot continue until an operator fixes something.
    pub fn is_stuck(&self) -> bool {
        self.phase == Phase::NeedsPerson
            || self.phase == Phase::At(Step::Release) && self.cleanup_fault.is_some()
    }

    /// The default for `recover`: it finishes a run that got as far as restarting something, and
    /// undoes any other.
    pub fn default_recovery_direction(&self) -> Direction {
        match self.phase {
            Phase::At(Step::Release) => self.direction,
            _ if self.disrupted => self.direction,
            _ => Direction::Undo,
        }
    }

    /// Whether a disruptive step must first confirm the lock with etcd. A rollback need not. Nor
    /// need a run whose node is already down, because with one or two masters etcd is then down
    /// too.
    pub fn needs_etcd(&self, unhealthy: bool) -> bool {
        self.direction == Direction::Forward && !self.unlocked && !(self.disrupted && unhealthy)
    }

    /// The part of the plan that the run has reached. Until the last stage, a component that has
    /// not been changed yet need not be healthy.
    pub fn plan_so_far(&self) -> Option<Planned> {
        let mut planned = self.planned.clone()?;
        let count = self.direction.pick(self.highest_stage, self.stage) + 1;
        if count < planned.stages.len() {
            let stages = &planned.stages[..count];
            planned.restarts.retain(|c| stages.iter().any(|stage| stage.restarts.contains(c)));
            planned.expects.retain(|expectation| planned.restarts.contains(&expectation.component));
            let reached = |path| stages.iter().any(|stage| stage.paths.contains(&path));
            planned.files.retain(|file| reached(file.path.clone()));
            planned.side_files.retain(|file| reached(file.path.clone()));
            if self.direction == Direction::Forward {
                planned.required.clone_from(&planned.restarts);
            }
        }
        match (self.direction, planned.stages.get(self.stage)) {
            (Direction::Forward, Some(stage)) => planned.disrupts.clone_from(&stage.disrupts),
            (Direction::Forward, None) => {}
            (Direction::Undo, _) => {
                planned.side_files.retain(|file| self.side_files.contains(&file.path))
            }
        }
        Some(planned)
    }

    pub fn is_at_last_stage(&self) -> bool {
        let stages = self.planned.as_ref().map_or(0, |planned| planned.stages.len());
        self.direction == Direction::Undo || self.stage + 1 >= stages
    }

    /// The probes whose failure is ignored because they failed before the run. The kubelet kills a
    /// container for any probe but readiness, so only a rollback may ignore the other kinds.
    pub fn ignored_probes(&self) -> BTreeSet<(Component, String)> {
        let Some(planned) = &self.planned else { return BTreeSet::new() };
        let is_edited = |component: &Component, kind: &String| {
            let probe = Setting::Field(Field::Probe(kind.clone()));
            planned.expects.iter().any(|it| it.component == *component && it.setting == probe)
        };
        let is_excused = |(component, kind): &&(Component, String)| {
            self.direction == Direction::Undo || kind == READINESS && !is_edited(component, kind)
        };
        planned.failing_probes.iter().filter(is_excused).cloned().collect()
    }

    /// The components of the current stage, or of the stage at which the rollback began.
    pub fn restarting(&self) -> BTreeSet<Component> {
        let Some(planned) = &self.planned else { return BTreeSet::new() };
        planned.stages.get(self.stage).map_or(&planned.restarts, |stage| &stage.restarts).clone()
    }

    pub fn apply(&mut self, record: &Record) {
        match &record.event {
            // The journal overrides the computed next step, so that a quorate version that adds a
            // step still reads older runs correctly.
            Event::Began { step } => {
                self.phase = Phase::At(*step);
                if *step == Step::PutBack {
                    (self.balancer, self.left_out_of_balancer) = (BalancerState::Unknown, false);
                }
            }
            Event::Done { step } => self.phase = self.complete_step(*step),
            Event::Failed { step, fault } => self.fail(*step, fault.clone()),
            Event::Unlocked => self.unlocked = true,
            Event::LockLost => self.lock_lost = true,
            Event::Planned(planned) => self.planned = Some(Planned::clone(planned)),
            Event::Agents { units } => {
                self.agents = Some(units.clone());
                self.touch();
            }
            Event::Writing { outgoing } => {
                self.outgoing.extend(outgoing.clone());
                let side = self.plan_so_far().into_iter().flat_map(|planned| planned.side_files);
                self.side_files.extend(side.map(|file| file.path));
                self.written_at = record.at;
                self.touch();
            }
            Event::ReplacingInstances(OldInstances { pods, processes, logs }) => {
                self.has_recorded_old_processes |= self.phase == Phase::At(Step::Restart);
                self.old_instances.pods.extend(pods.clone());
                self.old_instances.processes.extend(processes);
                self.old_instances.logs.extend(logs.clone());
            }
            Event::Disrupting => (self.touched, self.disrupted) = (true, true),
            Event::RestartingKubelet => self.kubelet_restarted = true,
            Event::Resumed { direction, boot, allow_outage, .. } => {
                self.allow_outage |= allow_outage;
                self.lock_lost = false;
                let rebooted = std::mem::replace(&mut self.boot, boot.clone()) != *boot;
                self.rebooted |= rebooted && self.touched;
                self.rebooted_after_command |=
                    rebooted && self.command_phase != CommandPhase::NotBegun;
                self.rebooting &= !rebooted;
                self.resume(*direction, rebooted);
            }
            Event::Outcomes { outcomes } => self.outcomes.clone_from(outcomes),
            Event::CommandStarting => {
                (self.command_phase, self.touched, self.disrupted) =
                    (CommandPhase::Begun, true, true)
            }
            Event::CommandEnded { failure } => {
                self.command_phase = CommandPhase::Ended { failure: failure.clone() }
            }
            Event::Rebooting => self.rebooting = true,
            Event::Cordoning(cordon) => {
                self.cordon = Some(*cordon);
                self.touch();
            }
            Event::LeavingBalancer => {
                self.balancer = BalancerState::Unknown;
                self.touch();
            }
            Event::LeftOutOfBalancer => self.left_out_of_balancer = true,
            Event::Defragmented { .. } => {}
            Event::Withdrawn { .. } => self.withdrawn = true,
            Event::Recorded { footprints } => {
                self.planned =
                    Some(Planned { footprints: Some(footprints.clone()), ..Planned::default() });
                (self.phase, self.recorded) = (Phase::Ended(Outcome::Unchanged), true);
            }
            Event::Snapshot { path } => self.snapshot = Some(path.clone()),
        }
    }

    fn touch(&mut self) {
        self.touched = true;
        // A run that takes over starts on a broken node, so it must always end with verification.
        self.disrupted |= self.takes_over;
    }

    fn complete_step(&mut self, step: Step) -> Phase {
        let skips_restart = self.direction == Direction::Undo && !self.disrupted;
        match step {
            Step::TakeOut => self.balancer = BalancerState::Out,
            Step::Uncordon => self.cordon = None,
            Step::PutBack => self.balancer = BalancerState::In,
            _ => {}
        }
        let next = match step {
            Step::Lock => Step::Check,
            Step::Check => Step::BackUp,
            Step::BackUp => Step::StopAgents,
            Step::StopAgents => Step::Drain,
            Step::Drain => Step::TakeOut,
            Step::TakeOut => Step::Write,
            Step::Write if skips_restart => Step::Uncordon,
            Step::Write => Step::Restart,
            Step::Restart => Step::Verify,
            Step::Verify if !self.is_at_last_stage() => {
                self.stage += 1;
                self.highest_stage = self.highest_stage.max(self.stage);
                (self.kubelet_restarted, self.has_recorded_old_processes) = (false, false);
                Step::Write
            }
            Step::Verify => Step::Uncordon,
            Step::Uncordon => Step::RestoreAgents,
            Step::RestoreAgents => Step::PutBack,
            Step::PutBack => Step::VerifyNode,
            Step::VerifyNode => Step::Release,
            Step::Hold => return Phase::NeedsPerson,
            Step::Release => {
                self.cleanup_fault = None;
                return Phase::Ended(self.outcome());
            }
        };
        Phase::At(self.first_needed(next))
    }

    /// Most runs have no drain and no balancer, and their journals show neither.
    fn first_needed(&self, step: Step) -> Step {
        let plans = |wanted: fn(&Planned) -> bool| self.planned.as_ref().is_some_and(wanted);
        match step {
            Step::Drain if !plans(|it| it.drains) => self.first_needed(Step::TakeOut),
            Step::TakeOut
                if !plans(|it| it.leaves_balancer) || self.balancer == BalancerState::Out =>
            {
                Step::Write
            }
            Step::Uncordon if self.cordon.is_none() => Step::RestoreAgents,
            Step::PutBack if self.balancer == BalancerState::In => Step::VerifyNode,
            _ => step,
        }
    }

    fn fail(&mut self, step: Step, fault: Fault) {
        match (step, self.direction) {
            (Step::Hold, _) => self.phase = Phase::NeedsPerson,
            (Step::Release, _) => self.cleanup_fault = Some(fault),
            (_, Direction::Undo) => {
                self.cleanup_fault = Some(fault);
                self.phase = Phase::At(Step::Hold);
            }
            (_, Direction::Forward) => {
                self.fault = Some(fault);
                self.begin_attempt(Direction::Undo, false);
            }
        }
    }

    fn resume(&mut self, direction: Direction, rebooted: bool) {
        let reverses = direction != self.direction;
        let step = match self.phase {
            Phase::Ended(_) => return,
            Phase::At(Step::Release) if !reverses || !self.can_reverse_at_release() => return,
            Phase::NeedsPerson | Phase::At(Step::Hold) => None,
            Phase::At(step) => Some(step),
        };
        // A reboot kills the restart command, and what the stopped host agents would start stays
        // down.
        let must_repeat_steps = rebooted && step <= Some(Step::RestoreAgents);
        self.disrupted |= self.touched && must_repeat_steps;
        if step.is_none() || reverses || must_repeat_steps || !self.touched {
            self.begin_attempt(direction, step.is_none());
        }
    }

    fn begin_attempt(&mut self, direction: Direction, second_try: bool) {
        // Pods that an earlier attempt replaced still count as old, unless the direction has
        // changed.
        self.old_instances = OldInstances {
            pods: std::mem::take(&mut self.old_instances.pods),
            ..OldInstances::default()
        };
        if direction != self.direction {
            self.old_instances.pods.clear();
            self.outgoing.clear();
        }
        self.direction = direction;
        self.attempt += 1;
        (self.is_manual_retry, self.kubelet_restarted, self.cleanup_fault) =
            (second_try, false, None);
        self.has_recorded_old_processes = false;
        if direction == Direction::Forward {
            (self.fault, self.stage) = (None, 0);
        }
        self.phase = Phase::At(match (direction, self.touched, self.disrupted) {
            (Direction::Forward, false, _) => Step::Lock,
            (Direction::Undo, false, _) => Step::Release,
            (Direction::Undo, true, false) => Step::Write,
            (_, true, _) => Step::StopAgents,
        });
    }

    /// The outcome that the run will have once the lock is released.
    pub fn outcome(&self) -> Outcome {
        match (self.direction, self.fault.as_ref().map(|fault| fault.cause)) {
            (Direction::Forward, _) => Outcome::Applied,
            (Direction::Undo, _)
                if !self.reversible && self.command_phase != CommandPhase::NotBegun =>
            {
                Outcome::Failed
            }
            (Direction::Undo, None) => Outcome::Undone,
            (Direction::Undo, Some(_)) if self.touched => Outcome::RolledBack,
            (Direction::Undo, Some(Cause::Refused)) => Outcome::Refused,
            (Direction::Undo, Some(Cause::LockBusy)) => Outcome::LockBusy,
            (Direction::Undo, Some(Cause::Cancelled)) => Outcome::Cancelled,
            (Direction::Undo, Some(Cause::NothingToDo)) => Outcome::Unchanged,
            (Direction::Undo, Some(Cause::Unhealthy | Cause::GateFailed | Cause::Error)) => {
                Outcome::Error
            }
        }
    }
}
