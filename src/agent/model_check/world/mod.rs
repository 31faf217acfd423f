//! etcd and the masters, and what can happen to them. A transaction is one action, since it commits
//! only if the lock is as it was read. A pause is any delay between two actions of a master.

mod agent;

use std::hash::{Hash, Hasher};
use std::mem::discriminant;
use std::time::Duration;

use jiff::Timestamp;

use crate::change::Component;
use crate::protocol::lock::{self, LockClaim};
use crate::protocol::records::{ClusterState, Lock, Override, Write};
use crate::protocol::rollout::{
    Assignment, NodeStatus, PassSummary, Report, Review, Rollout, Task,
};
use crate::protocol::run::event::{Cause, Event, Fault, Record, Step};
use crate::protocol::run::state::{Phase, State};

const NOW: Timestamp = Timestamp::UNIX_EPOCH;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Action {
    // What an agent does by itself.
    Step(usize),
    Assignment(usize),
    Apply(usize),
    Acknowledge(usize),
    /// The lease of an agent that is dead or cut off runs out.
    LeaseExpires(usize),
    /// The other masters time out waiting for this one.
    GiveUp(usize),
    // Repairs, which may never come.
    Boot(usize),
    Heal(usize),
    Recover(usize),
    // Faults, whose number is limited.
    Crash(usize),
    PowerCut(usize),
    Partition(usize),
    /// The process is paused for longer than its lease lasts.
    Pause(usize),
    LoseReply(usize),
    /// Verification fails, the wait for the lock times out, or a change freeze begins during that
    /// wait.
    Fail(usize),
    /// Its changed copy wins the election, and dies.
    CrashAsLeader(usize),
    /// `lock release --force`, against a holder that may still run.
    ForceRelease,
    ExpireLock,
}

impl Action {
    pub fn work(master: usize) -> impl Iterator<Item = Self> {
        [
            Self::Step,
            Self::Assignment,
            Self::Apply,
            Self::Acknowledge,
            Self::LeaseExpires,
            Self::GiveUp,
        ]
        .into_iter()
        .map(move |action| action(master))
    }

    pub fn repairs(master: usize) -> impl Iterator<Item = Self> {
        [Self::Boot, Self::Heal, Self::Recover].into_iter().map(move |action| action(master))
    }

    pub fn faults(master: usize) -> impl Iterator<Item = Self> {
        [
            Self::Crash,
            Self::PowerCut,
            Self::Partition,
            Self::Pause,
            Self::LoseReply,
            Self::Fail,
            Self::CrashAsLeader,
        ]
        .into_iter()
        .map(move |action| action(master))
    }
}

#[derive(Debug, Clone)]
struct Run {
    claim: LockClaim,
    /// Its turn in the rollout, unless it is the `apply`.
    round: Option<u32>,
    state: State,
    /// It has passed its last check, and its next action takes the master down.
    passed_checks: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Master {
    dead: bool,
    boots: u8,
    partitioned: bool,
    /// quorate has taken this master down.
    down: bool,
    has_change: bool,
    /// A person is about to run `apply` here.
    wants_apply: bool,
    /// Oldest first.
    runs: Vec<Run>,
}

#[derive(Debug, Clone)]
pub struct World {
    pub cluster_state: ClusterState,
    pub rollout: Rollout,
    pub masters: Vec<Master>,
    pub forced: bool,
    /// Only a hand-over changes the leader. The first master, which is changed by then, wins.
    leader: usize,
    pub change_has_led: bool,
    faults: u8,
}

fn name(master: usize) -> String {
    format!("m{master}")
}

impl Run {
    fn record(&mut self, event: Event) {
        self.state.apply(&Record { at: NOW, event });
    }

    /// The steps that touch neither etcd nor a process follow at once.
    fn end(&mut self, step: Step, failure: Option<Cause>) {
        self.passed_checks = false;
        self.record(failure.map_or(Event::Done { step }, |cause| Event::Failed {
            step,
            fault: Fault::new(cause, ""),
        }));
        if let Phase::At(
            step @ (Step::BackUp
            | Step::StopAgents
            | Step::Restart
            | Step::RestoreAgents
            | Step::VerifyNode),
        ) = self.state.phase
        {
            self.end(step, None);
        }
    }

    fn resume(&mut self, boots: u8) {
        let (direction, boot) = (self.state.default_recovery_direction(), boots.to_string());
        self.record(Event::Resumed { direction, boot, user: String::new(), allow_outage: false });
        if self.state.phase == Phase::At(Step::StopAgents) {
            self.end(Step::StopAgents, None);
        }
    }
}

impl Master {
    fn open_run(&self) -> Option<&Run> {
        self.runs.last().filter(|run| run.state.is_open())
    }

    fn is_unreachable(&self) -> bool {
        self.dead || self.partitioned
    }
}

impl World {
    /// Every master has passed its review, and a person is about to `apply` something on the last.
    pub fn new(count: usize, leader: usize, faults: u8) -> Self {
        let nodes = (0..count)
            .map(|master| NodeStatus { node: name(master), ..NodeStatus::default() })
            .collect();
        let mut rollout =
            Rollout { nodes, passes: vec![PassSummary::default()], ..Rollout::default() };
        for node in (0..count).map(name) {
            let (works, elects) = ([Component::Scheduler].into(), [Component::Scheduler].into());
            let review = Review {
                plan: Some(String::new()),
                healthy: works,
                leader_elected: elects,
                ..Review::default()
            };
            rollout.record_report(
                &node,
                Assignment { round: 0, task: Task::Review },
                Report::Reviewed(review),
            );
        }
        let masters = (0..count)
            .map(|master| Master { wants_apply: master + 1 == count, ..Master::default() })
            .collect();
        let cluster_state = ClusterState::default();
        Self {
            cluster_state,
            rollout,
            masters,
            forced: false,
            leader,
            change_has_led: false,
            faults,
        }
    }

    /// `None` if it cannot happen, or changes nothing.
    pub fn after(&self, action: Action) -> Option<Self> {
        use Action::*;
        let is_fault = matches!(
            action,
            Crash(_)
                | PowerCut(_)
                | Partition(_)
                | Pause(_)
                | LoseReply(_)
                | Fail(_)
                | CrashAsLeader(_)
                | ForceRelease
        );
        let possible = match action {
            _ if is_fault && self.faults == 0 => false,
            Step(m) | Fail(m) | Pause(m) | LoseReply(m) | Recover(m) => {
                !self.masters[m].dead && self.masters[m].open_run().is_some()
            }
            Assignment(m) => {
                !self.masters[m].is_unreachable() && self.rollout.assignment(&name(m)).is_some()
            }
            Acknowledge(m) => {
                !self.masters[m].is_unreachable() && !self.acknowledgement(m).is_empty()
            }
            Partition(m) => !self.masters[m].is_unreachable(),
            Apply(m) => {
                !self.masters[m].dead
                    && self.masters[m].wants_apply
                    && self.masters[m].open_run().is_none()
            }
            CrashAsLeader(m) => {
                self.leader == m && self.masters[m].has_change && !self.change_has_led
            }
            LeaseExpires(m) => self.masters[m].is_unreachable(),
            GiveUp(m) => self.masters[m].is_unreachable() && self.rollout.is_waiting_for(&name(m)),
            Boot(m) => self.masters[m].dead,
            Heal(m) => self.masters[m].partitioned,
            Crash(m) | PowerCut(m) => !self.masters[m].dead,
            ForceRelease | ExpireLock => self.cluster_state.lock != Lock::Free,
        };
        let mut next = possible.then(|| self.clone())?;
        next.perform(action)?;
        (fingerprint(&next) != fingerprint(self))
            .then(|| Self { faults: self.faults - u8::from(is_fault), ..next })
    }

    fn perform(&mut self, action: Action) -> Option<()> {
        match action {
            Action::Step(m) => self.step(m)?,
            Action::Assignment(m) => self.assignment(m)?,
            Action::Apply(m) => {
                self.masters[m].wants_apply = false;
                self.begin(m, None);
            }
            Action::Acknowledge(m) => self.commit(self.acknowledgement(m)),
            Action::LeaseExpires(m) | Action::Pause(m) => {
                self.withdraw(m);
                let gone: Vec<_> = (0..self.masters.len())
                    .filter(|&other| other == m || self.masters[other].is_unreachable())
                    .map(name)
                    .collect();
                self.rollout.handle_missing_agents(|node| !gone.iter().any(|name| name == node));
            }
            Action::GiveUp(m) => {
                // The limit is far longer than any step takes.
                let at_work = |other| {
                    self.after(Action::Step(other))
                        .or_else(|| self.after(Action::Assignment(other)))
                };
                (0..self.masters.len()).find_map(at_work).is_none().then_some(())?;
                self.rollout.give_up_on(&name(m), Duration::ZERO);
            }
            Action::CrashAsLeader(m) => {
                let failed = Report::Failed { reason: String::new(), touched: false };
                // During the master's own turn, this shows as a failed verification of its run.
                let assignment = self
                    .rollout
                    .assignment(&name(m))
                    .filter(|assignment| matches!(assignment.task, Task::Lead(_)))?;
                self.rollout.record_report(&name(m), assignment, failed);
            }
            Action::Boot(m) | Action::Recover(m) => {
                let by_person = action == Action::Recover(m);
                // A person first brings the other masters back.
                (!by_person
                    || self.masters.iter().all(|master| !master.is_unreachable())
                        && self.disrupted() <= 1
                        && !self.can(Action::work))
                .then_some(())?;
                let Master { dead, boots, runs, .. } = &mut self.masters[m];
                *dead = false;
                let wanted = |run: &&mut Run| {
                    run.state.is_open() && (run.state.phase == Phase::NeedsPerson) == by_person
                };
                runs.last_mut().filter(wanted).into_iter().for_each(|run| run.resume(*boots));
            }
            Action::Heal(m) => self.masters[m].partitioned = false,
            Action::Partition(m) => self.masters[m].partitioned = true,
            Action::Crash(m) | Action::PowerCut(m) => {
                let master = &mut self.masters[m];
                master.dead = true;
                master.boots += u8::from(action == Action::PowerCut(m));
                master.runs.iter_mut().for_each(|run| run.passed_checks = false);
            }
            Action::LoseReply(m) => {
                let (before, phase) =
                    (self.masters[m].clone(), self.masters[m].open_run()?.state.phase);
                matches!(phase, Phase::At(Step::Lock | Step::Hold | Step::Release)).then_some(())?;
                self.step(m)?;
                self.masters[m] = before;
            }
            Action::Fail(m) => {
                let run = self.masters[m].runs.last_mut()?;
                match run.state.phase {
                    Phase::At(Step::Lock) => run.end(Step::Lock, Some(Cause::LockBusy)),
                    Phase::At(Step::Check) if run.round.is_some() && !self.rollout.rolling_back => {
                        run.end(Step::Check, Some(Cause::Cancelled))
                    }
                    Phase::At(Step::Verify) => run.end(Step::Verify, Some(Cause::Unhealthy)),
                    _ => return None,
                }
            }
            Action::ForceRelease | Action::ExpireLock => {
                let Lock::Held(holder) = self.cluster_state.lock.clone() else { return None };
                if action == Action::ExpireLock {
                    return (!self.cluster_state.is_run_alive(&holder.who.run))
                        .then(|| self.commit(vec![Write::Unlock]));
                }
                let record = Override {
                    action: String::new(),
                    subject: Some(holder.who),
                    by: String::new(),
                    reason: String::new(),
                    at: NOW,
                };
                self.commit(lock::force_release(&self.cluster_state, &record, false));
                self.forced = true;
            }
        }
        Some(())
    }

    fn acknowledgement(&self, m: usize) -> Vec<Write> {
        if self.masters[m].open_run().is_some() {
            return Vec::new();
        }
        let ended = self.masters[m].runs.iter().map(|run| run.claim.who.run.clone()).collect();
        lock::acknowledge(&self.cluster_state, &name(m), &ended)
    }

    fn withdraw(&mut self, m: usize) {
        self.cluster_state.live_runs.retain(|who| who.node != name(m));
    }

    fn commit(&mut self, writes: Vec<Write>) {
        for write in writes {
            match write {
                Write::Lock(holder) => self.cluster_state.lock = Lock::Held(holder),
                Write::Unlock => self.cluster_state.lock = Lock::Free,
                Write::MarkDown(who) => self.cluster_state.down.push(who),
                Write::ClearDown { node } => self.cluster_state.down.retain(|who| who.node != node),
                _ => {}
            }
        }
    }

    pub fn can<I: Iterator<Item = Action>>(&self, actions: impl Fn(usize) -> I) -> bool {
        (0..self.masters.len()).flat_map(actions).any(|action| self.after(action).is_some())
    }

    pub fn disrupted(&self) -> usize {
        self.masters.iter().filter(|master| master.down).count()
    }

    pub fn changed(&self) -> usize {
        self.masters.iter().filter(|master| master.has_change).count()
    }

    /// A rollout that has halted for a person counts as ended, because it reports why.
    pub fn has_ended(&self) -> bool {
        self.masters.iter().all(|master| master.open_run().is_none() && !master.down)
            && (!self.rollout.is_active() || self.rollout.needs_person())
    }

    /// Whether every wait is explained by a master that is unreachable or needs a person. Called
    /// only when no agent can make progress.
    pub fn are_waits_explained(&self) -> bool {
        let culprit = |master: &Master| {
            master.is_unreachable() || master.open_run().is_some_and(|run| run.state.is_stuck())
        };
        let explained = |m: usize| {
            let obstacle = self.masters[m]
                .open_run()
                .and_then(|run| run.claim.take(&self.cluster_state, "", NOW).err());
            culprit(&self.masters[m])
                || obstacle.is_some_and(|text| {
                    (0..self.masters.len()).any(|other| {
                        text.starts_with(&name(other)) && culprit(&self.masters[other])
                    })
                })
        };
        // Whoever watches an election waits only for the master that hands over.
        let is_assigned = |&m: &usize| {
            let watches = |assignment: Assignment| {
                matches!(assignment.task, Task::Lead(_)) && self.rollout.is_busy()
            };
            self.rollout.assignment(&name(m)).is_some_and(|assignment| !watches(assignment))
        };
        let assigned: Vec<_> = (0..self.masters.len()).filter(is_assigned).collect();
        (0..self.masters.len())
            .filter(|&m| self.masters[m].open_run().is_some() || assigned.contains(&m))
            .all(explained)
            && (!assigned.is_empty() || !self.rollout.is_active() || self.rollout.needs_person())
    }
}

/// Hashes only what decides the possible next actions, so not texts, times or the number of passes.
impl Hash for World {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let Self { cluster_state, rollout, masters, forced, leader, change_has_led, faults } = self;
        (leader, change_has_led, &rollout.proven_leaders).hash(hasher);
        let holder = if let Lock::Held(holder) = &cluster_state.lock {
            Some((&holder.who.run, holder.needs_person))
        } else {
            None
        };
        (holder, forced, faults, cluster_state.live_runs.len(), cluster_state.down.len())
            .hash(hasher);
        cluster_state
            .live_runs
            .iter()
            .chain(&cluster_state.down)
            .for_each(|who| who.run.hash(hasher));
        (rollout.state(), discriminant(&rollout.phase), rollout.round, rollout.rolling_back)
            .hash(hasher);
        for NodeStatus {
            node, phase: mark, applied_passes: changed, touched, interruptions, ..
        } in &rollout.nodes
        {
            (node, *mark as u8, changed, touched, interruptions).hash(hasher);
        }
        for Master {
            dead,
            boots,
            partitioned: cut_off,
            down,
            has_change,
            wants_apply: requests,
            runs,
        } in masters
        {
            (dead, boots, cut_off, down, has_change, requests, runs.len()).hash(hasher);
            for Run { round, state, passed_checks: cleared, .. } in runs {
                let place = match state.phase {
                    Phase::At(step) => step as u8,
                    Phase::NeedsPerson => 50,
                    Phase::Ended(outcome) => 100 + outcome as u8,
                };
                let causes = [&state.fault, &state.cleanup_fault]
                    .map(|fault| fault.as_ref().map(|fault| fault.cause as u8));
                (
                    round,
                    cleared,
                    place,
                    causes,
                    state.direction as u8,
                    state.touched,
                    state.disrupted,
                )
                    .hash(hasher);
            }
        }
    }
}

impl PartialEq for World {
    fn eq(&self, other: &Self) -> bool {
        fingerprint(self) == fingerprint(other)
    }
}

fn fingerprint(world: &World) -> u64 {
    let mut hasher = std::hash::DefaultHasher::new();
    world.hash(&mut hasher);
    hasher.finish()
}
