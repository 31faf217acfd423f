//! What each step does to a real master.

mod agents;
mod backup;
mod balancer;
mod check;
mod clearance;
mod clients;
mod drain;
mod early_failure;
mod encryption;
mod gap;
mod handover;
mod job;
mod leadership;
mod locking;
mod member;
mod parting;
mod readers;
mod renew;
mod restart;
mod shutdown;
mod snapshot;
mod verify;
mod watch;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::sync::watch::Receiver;
use tokio::time::Instant;

use super::driver::Steps;
use super::event::{Cause, Direction, Fault, Planned, Step};
use super::goal::Work;
use super::journal::Run;
use super::master::Master;
use super::proposal::Proposal;
use super::report::Voice;
use super::state::State;
use crate::change::Component;
use crate::cluster::presence::Presence;
use crate::host::aside;
use crate::host::process::Identity;
use crate::list;
use crate::plan::mask;
use crate::profile::Profile;
use crate::profile::config::Timeouts;

pub use gap::{GapRule, is_routine};
pub use snapshot::save as save_snapshot;
pub use write::settle_files;

/// How often anything that is waited for is looked at.
const TICK: Duration = Duration::from_millis(250);

/// Whatever is kept here is lost in a crash, so no step may depend on it for safety.
pub struct Live<'a> {
    master: &'a Master,
    voice: &'a Voice<'a>,
    lock_wait: Duration,
    /// Becomes true when the operator interrupts. It is heeded only until the node is touched.
    cancelled: Receiver<bool>,
    presence: Option<Presence>,
    /// False only while no attempt on the lock can have reached etcd.
    may_hold_lock: bool,
    /// How often this process has queued for the lock.
    turns: u32,
    /// When a rollback last found that no member of etcd serves.
    etcd_silent_at: Option<Instant>,
    proposal: Option<Proposal>,
    lost_leader: Option<parting::LostLeader>,
    proven: BTreeMap<Component, Identity>,
    early_end: Option<shutdown::EarlyEnd>,
    /// The other masters that lacked the change when the lock was released, if that is known.
    pub lacking: Option<Vec<String>>,
}

impl<'a> Live<'a> {
    pub fn new(
        master: &'a Master,
        voice: &'a Voice<'a>,
        run: &Run,
        lock_wait: Duration,
        cancelled: Receiver<bool>,
    ) -> Self {
        Self {
            master,
            voice,
            lock_wait,
            cancelled,
            presence: None,
            may_hold_lock: !run.records.is_empty(),
            turns: 0,
            etcd_silent_at: None,
            proposal: None,
            lost_leader: None,
            proven: BTreeMap::new(),
            early_end: None,
            lacking: None,
        }
    }

    fn profile(&self) -> &'a Profile {
        self.master.profile()
    }

    fn timeouts(&self) -> Timeouts {
        self.master.settings.timeouts
    }

    fn heed_interrupt(&self, run: &Run) -> Result<(), Fault> {
        if *self.cancelled.borrow() && !run.state.touched {
            return Err(Fault::new(Cause::Cancelled, "interrupted"));
        }
        Ok(())
    }

    /// Those of the runs that this one takes over, newest first.
    fn inherited(&self, run: &Run) -> Result<Vec<State>, Fault> {
        run.start.inherits.iter().map(|id| Ok(self.master.store.run(id)?.state)).collect()
    }

    /// Whether the master is broken, or is on its way back. Nothing outside it may then hold it up.
    fn is_repair(&self, run: &Run) -> bool {
        let (state, consent) = (&run.state, &run.start.consent);
        state.direction == Direction::Undo
            || state.disrupted
            || consent.rolling_back
            || consent.break_glass.is_some()
            || !run.start.inherits.is_empty()
            || state.planned.as_ref().is_some_and(|it| !it.restarts.is_subset(&it.sound))
    }

    fn unless_repairing(&self, run: &Run, result: Result<(), Fault>) -> Result<(), Fault> {
        match result {
            Err(fault) if self.is_repair(run) => self.voice.note(&fault.message),
            other => other?,
        }
        Ok(())
    }

    async fn dispatch(&mut self, step: Step, run: &mut Run) -> Result<(), Fault> {
        if (Step::StopAgents..Step::Hold).contains(&step) {
            aside::restore(self.master.env.fs, &self.profile().manifests)?;
            self.confirm_lock(run, step, false).await?;
        }
        if let Some(&Work::HandOver { component }) = run.start.goal.work()
            && handover::STEPS.contains(&step)
        {
            return self.hand_over(step, run, component).await;
        }
        match step {
            Step::Lock => self.take_lock(run).await,
            Step::Check => self.check(run).await,
            Step::BackUp => self.back_up(run).await,
            Step::StopAgents => self.stop_agents(run).await,
            Step::Drain => self.drain(run).await,
            Step::TakeOut => self.take_out(run).await,
            Step::Write => match run.start.goal.work().cloned() {
                Some(work @ Work::Command { .. }) => self.labour(run, &work).await,
                Some(work) => {
                    self.labour(run, &work).await?;
                    self.write(run).await
                }
                None => self.write(run).await,
            },
            Step::Restart => match run.start.goal.work().cloned() {
                Some(Work::Command { reboot, .. }) => self.reboot(run, reboot.as_ref()).await,
                _ => self.restart(run).await,
            },
            Step::Verify => {
                self.verify(run).await?;
                if matches!(run.start.goal.work(), Some(Work::Certificates { .. }))
                    && run.state.is_at_last_stage()
                {
                    self.restart_other_readers(run).await?;
                }
                self.confirm_old_keys(run).await
            }
            Step::Uncordon => self.uncordon(run).await,
            Step::RestoreAgents => self.restore_agents(run).await,
            Step::PutBack => self.put_back(run).await,
            Step::VerifyNode => self.verify_node(run).await,
            Step::Hold => self.hold(run).await,
            Step::Release => {
                self.publish_keys(run).await;
                self.release(run).await
            }
        }
    }
}

impl Steps for Live<'_> {
    fn label(&self, step: Step, run: &Run) -> Option<String> {
        if let Some(label) = job::label(step, run) {
            return label;
        }
        let (profile, planned) = (self.profile(), run.state.in_play().unwrap_or_default());
        let has_agents = !profile.agents.units.is_empty();
        let undoing = run.state.direction == Direction::Undo;
        let restarting = if undoing { planned.restarts.clone() } else { run.state.restarting() };
        let paths = || {
            let stage = planned.stages.get(run.state.stage).filter(|_| !undoing);
            let paths =
                planned.paths().filter(|path| stage.is_none_or(|s| s.paths.contains(*path)));
            Some(list(paths.map(|path| path.display()))).filter(|paths| !paths.is_empty())
        };
        let label = match step {
            Step::Lock => "take the lock".into(),
            Step::Check => "plan and check again under the lock".into(),
            Step::BackUp => "back up".into(),
            Step::StopAgents => {
                has_agents.then(|| format!("stop {}", list(&profile.agents.units)))?
            }
            Step::Drain => "drain the node".into(),
            Step::TakeOut => "take the master out of the balancer".into(),
            Step::Uncordon => "leave the node's cordon as it was".into(),
            Step::PutBack => "put the master back into the balancer".into(),
            Step::Write => format!("{} {}", if undoing { "restore" } else { "write" }, paths()?),
            Step::Restart => match (&profile.restart, &restarting & &planned.renews) {
                (Some(restart), _) => format!("run {}", restart.command.join(" ")),
                (None, renewed) if renewed.is_empty() => return None,
                (None, renewed) => format!("restart {}", list(renewed)),
            },
            Step::Verify => format!("prove {}", list(restarting)),
            Step::RestoreAgents => has_agents.then(|| "restore the host agents".to_owned())?,
            Step::VerifyNode => "verify the node and quorum".into(),
            Step::Hold => return Some("hold the node for a person".into()),
            Step::Release => return run.state.touched.then(|| "release the lock".into()),
        };
        Some(if undoing { format!("undo: {label}") } else { label })
    }

    async fn perform(&mut self, step: Step, run: &mut Run) -> Result<(), Fault> {
        let result = Box::pin(self.dispatch(step, run)).await;
        if let Err(fault) = &result {
            self.look_for_lost_leader(run, fault).await;
        }
        // A component may quote a bad value with no hint that it is a secret.
        let expects = run.state.planned.iter().flat_map(|planned| &planned.expects);
        result.map_err(|fault| Fault::new(fault.cause, mask::hide(&fault.message, expects)))
    }
}

fn planned(run: &Run) -> Result<Planned, Fault> {
    run.state.in_play().ok_or_else(|| Fault::new(Cause::Error, "the journal has no plan"))
}

fn broke(message: impl Into<String>) -> Fault {
    Fault::new(Cause::Broke, message)
}

fn span(duration: Duration) -> impl std::fmt::Display {
    humantime::format_duration(duration)
}

/// The components that work now.
pub async fn working(master: &Master) -> BTreeSet<Component> {
    let node = master.node().await;
    let mut working = BTreeSet::new();
    for component in node.components() {
        if node.sight(component).await.works() {
            working.insert(component);
        }
    }
    working
}
