//! What can go wrong with a master, and when it does.

use std::time::Duration;

use jiff::SignedDuration;

use super::World;
use super::etcd::TxnFault;
use crate::change::Component;

#[derive(Debug, Clone, Copy, PartialEq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Fault {
    /// One of quorate's processes is killed.
    Crash,
    /// One of quorate's processes is stopped, often for longer than its lease.
    Pause,
    PowerCut,
    FullDisk,
    /// The master reaches no other.
    Partition,
    /// The master does not reach the next one.
    BrokenLink,
    /// Its next transaction commits, and it does not hear of that.
    LostReply,
    /// Its next transaction commits after it has given up on it.
    DelayedWrite,
    ClockJump,
    /// A component is killed once.
    ComponentCrash,
    /// A component does not start with any arguments, so that a rollback fails too.
    BrokenComponent,
    SlowKubelet,
    /// The kubelet reads no manifest until it is restarted.
    StuckKubelet,
    /// etcd raises NOSPACE.
    FullEtcd,
}

/// A fault that is still to come. It strikes at a port call of any of quorate's processes, or at a
/// time, whichever is first.
#[derive(Debug, Clone)]
pub struct Trigger {
    pub fault: Fault,
    /// How many calls are let through first.
    pub calls: u64,
    pub at: Duration,
    /// With none, it strikes the master that makes the call.
    pub master: Option<usize>,
    pub lasts: Duration,
}

impl World {
    /// `call` is the program that makes it, and its name.
    pub(super) fn pull_trigger(&mut self, call: Option<(usize, &str)>) {
        let now = self.now();
        let is_due = |next: &mut Trigger| match call {
            Some(_) => next.calls.checked_sub(1).map(|left| next.calls = left).is_none(),
            None => next.at <= now,
        };
        let Some(Trigger { fault, master, lasts, .. }) = self.triggers.pop_if(is_due) else {
            return;
        };
        let caller = call.map(|(program, _)| program).filter(|_| master.is_none());
        let master = master.or(caller.map(|it| self.programs[it].master));
        let master = master.unwrap_or_else(|| self.rng.usize(self.all()));
        if let Some((program, name)) = call {
            self.note(
                self.programs[program].master,
                format!("{} is at the call `{name}`", self.programs[program].name),
            );
        }
        self.strike(fault, master, caller, lasts);
    }

    /// A fault of a process strikes `program`, or else any of quorate's on that master.
    pub fn strike(&mut self, fault: Fault, master: usize, program: Option<usize>, lasts: Duration) {
        let (until, machine) = (self.now() + lasts, &self.masters[master]);
        if !machine.is_up {
            return;
        }
        let own = (0..self.programs.len())
            .filter(|it| self.programs[*it].master == master && self.programs[*it].is_alive);
        let own = Vec::from_iter(own);
        let program = program.or(self.rng.choice(own));
        // Most often it is the one that is being changed.
        let changing = self.safety.stopped_on(master).next().filter(|_| self.rng.u8(..4) > 0);
        let component = changing.unwrap_or(Component::CONTROL_PLANE[self.rng.usize(..4)]);
        *self.struck.entry(fault.into()).or_default() += 1;
        self.note(master, format_args!("FAULT {fault:?} for {lasts:?}"));
        self.lasting.push((fault, master, until));
        match (fault, program) {
            (Fault::Crash, Some(program)) => self.kill(program),
            (Fault::Pause, Some(program)) => self.programs[program].paused_until = until,
            (Fault::Crash | Fault::Pause, None) => {}
            (Fault::PowerCut, _) => self.power_off(master, false, until),
            (Fault::LostReply, _) => _ = self.txn_faults.insert(master, TxnFault::LostReply),
            (Fault::DelayedWrite, _) => _ = self.txn_faults.insert(master, TxnFault::Delayed),
            (Fault::ClockJump, _) => {
                let seconds = [3, 100, 4000, 400_000][self.rng.usize(..4)];
                self.masters[master].skew =
                    SignedDuration::from_secs(if self.rng.bool() { seconds } else { -seconds });
            }
            (Fault::ComponentCrash, _) => {
                self.end_process(master, component, Some("panic: out of memory"))
            }
            (Fault::BrokenComponent, _) => self.masters[master].kubelet.broken = Some(component),
            _ => self.set(fault, master, true),
        }
    }

    fn set(&mut self, fault: Fault, master: usize, is_on: bool) {
        let (count, machine) = (self.masters.len(), &mut self.masters[master]);
        match fault {
            Fault::FullDisk => machine.disk.is_full = is_on,
            Fault::SlowKubelet => machine.kubelet.is_slow = is_on,
            Fault::StuckKubelet => machine.kubelet.is_stuck = is_on,
            Fault::FullEtcd => self.etcd_mut().is_full = is_on,
            Fault::ClockJump => machine.skew = SignedDuration::ZERO,
            Fault::BrokenComponent => machine.kubelet.broken = None,
            Fault::Partition | Fault::BrokenLink => {
                let others = (1..if fault == Fault::Partition { count } else { 2 })
                    .map(|step| (master + step) % count);
                for link in others.map(|other| (master.min(other), master.max(other))) {
                    _ = if is_on {
                        self.cut_links.insert(link)
                    } else {
                        self.cut_links.remove(&link)
                    };
                }
            }
            _ => {}
        }
    }

    /// Ends those whose time is over by `now`.
    pub fn end_faults(&mut self, now: Duration) {
        for (fault, master, _) in
            Vec::from_iter(self.lasting.extract_if(.., |(.., until)| *until <= now))
        {
            self.note(master, format_args!("end of {fault:?}"));
            self.set(fault, master, false);
        }
    }

    pub fn has_faults(&self) -> bool {
        !self.triggers.is_empty() || !self.lasting.is_empty()
    }
}
