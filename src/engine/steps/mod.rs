//! What each step does to a real master.

mod backup;
mod balancer;
mod drain;
mod early_failure;
mod encryption;
mod force_restart;
mod host_agents;
mod kill_old_apiserver;
pub mod operation;
mod quorum_gate;
mod release_or_hold;
mod replace_pod;
mod replan;
pub mod stall;
mod startup_watch;
mod verify_api_access;
mod verify_etcd_member;
mod verify_reload;

mod label;
mod leadership;
mod locking;

mod restart;
mod restart_service;
mod snapshot;
mod verify;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::sync::watch::Receiver;
use tokio::time::Instant;

use super::driver::Steps;
use super::progress_log::ProgressLog;
use crate::change::Component;
use crate::cluster::presence::Presence;
use crate::host::aside;
use crate::journal::run::Run;
use crate::observe::master::Master;
use crate::observe::proposal::Proposal;
use crate::plan::mask;
use crate::profile::config::Timeouts;
use crate::profile::{self, Profile};
use crate::protocol::run::baseline::ProcessIdentity;
use crate::protocol::run::event::{Cause, Event, Fault, Planned, Step};
use crate::protocol::run::state::State;
use crate::targets::{self, Restart};

pub use operation::Operation;
pub use replace_pod::ManifestRemovalRule;
pub use snapshot::save as save_snapshot;
pub use write::reconcile_files_at_boot;

/// The base interval for polling while a step waits.
pub const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Performs the steps of one run. Its fields are lost in a crash, so no step may depend on them for
/// safety.
pub struct Executor<'a> {
    pub master: &'a Master,
    pub log: &'a ProgressLog<'a>,
    operation: &'a dyn Operation,
    lock_wait: Duration,
    /// The activity to show in the lock record instead of the step's name.
    pub activity: Option<String>,
    /// Becomes true when the operator interrupts. It is ignored once the node has been touched.
    cancelled: Receiver<bool>,
    presence: Option<Presence>,
    /// False only while no attempt to take the lock can have reached etcd.
    may_hold_lock: bool,
    /// How many times this process has queued for the lock.
    times_queued: u32,
    /// When a rollback last found that no member of etcd serves.
    etcd_unavailable_at: Option<Instant>,
    proposal: Option<Proposal>,
    lost_leader: Option<release_or_hold::LostLeader>,
    verified_processes: BTreeMap<Component, ProcessIdentity>,
    has_verified: bool,
    apiserver_killer: Option<kill_old_apiserver::ApiserverKiller>,
    /// The other masters that lacked the change when the lock was released, if that is known.
    pub lacking: Option<Vec<String>>,
}

impl<'a> Executor<'a> {
    pub fn new(
        master: &'a Master,
        log: &'a ProgressLog<'a>,
        operation: &'a dyn Operation,
        run: &Run,
        lock_wait: Duration,
        cancelled: Receiver<bool>,
    ) -> Self {
        Self {
            master,
            log,
            operation,
            lock_wait,
            activity: None,
            cancelled,
            presence: None,
            may_hold_lock: !run.records.is_empty(),
            times_queued: 0,
            etcd_unavailable_at: None,
            proposal: None,
            lost_leader: None,
            verified_processes: BTreeMap::new(),
            has_verified: false,
            apiserver_killer: None,
            lacking: None,
        }
    }

    pub fn profile(&self) -> &'a Profile {
        self.master.profile()
    }

    /// The profile's restart command, if the part of the plan that is under way needs it.
    fn restart_command(&self, run: &Run) -> Option<&'a profile::Restart> {
        let (planned, profile) = (run.state.plan_so_far()?, self.profile());
        // Host agents that were kept stopped across the reboot have not started the components.
        if run.state.rebooted && !planned.disrupts.is_empty() {
            return profile.restart.as_ref();
        }
        let restarting = run.state.direction.pick(planned.restarts, run.state.restarting());
        restarting.into_iter().find_map(|component| {
            let is_service = planned.services.contains_key(&component);
            match targets::of(profile, component, is_service).restart(profile) {
                Restart::Command(command) => Some(command),
                Restart::ByKubelet | Restart::Unit => None,
            }
        })
    }

    pub fn timeouts(&self) -> Timeouts {
        self.master.settings.timeouts
    }

    pub fn check_interrupt(&self, run: &Run) -> Result<(), Fault> {
        if *self.cancelled.borrow() && !run.state.touched {
            return Err(Fault::new(Cause::Cancelled, "interrupted"));
        }
        Ok(())
    }

    /// The states of the runs that this one takes over, newest first.
    fn inherited_states(&self, run: &Run) -> Result<Vec<State>, Fault> {
        run.start.inherits.iter().map(|id| Ok(self.master.store.run(id)?.state)).collect()
    }

    fn warn_if_must_proceed(&self, run: &Run, result: Result<(), Fault>) -> Result<(), Fault> {
        match result {
            Err(fault) if run.policy().skips_external_waits() => self.log.note(&fault.message),
            other => other?,
        }
        Ok(())
    }

    fn has_step(&self, step: Step) -> bool {
        self.operation.changes_master()
            || matches!(
                step,
                Step::Lock
                    | Step::Write
                    | Step::Restart
                    | Step::Verify
                    | Step::Hold
                    | Step::Release
            )
    }

    async fn dispatch(&mut self, step: Step, run: &mut Run) -> Result<(), Fault> {
        if (Step::StopAgents..Step::Hold).contains(&step) {
            aside::restore(self.master.env.fs, &self.profile().manifests)?;
            self.confirm_lock(run, step, false).await?;
        }
        let operation = self.operation;
        match step {
            Step::BackUp if !operation.changes_master() => {
                let plan = operation.plan(self.master, true).await?.plan;
                let ((_, side_files), disrupts) = (run.back_up(&plan)?, plan.disrupts);
                let planned = Planned { side_files, disrupts, ..Planned::default() };
                Ok(run.record(Event::Planned(planned.into()))?)
            }
            _ if !self.has_step(step) => Ok(()),
            Step::Lock => self.take_lock(run).await,
            Step::Check => self.check(run).await,
            Step::BackUp => self.back_up(run).await,
            Step::StopAgents => self.stop_agents(run).await,
            Step::Drain => self.drain(run).await,
            Step::TakeOut => self.take_out(run).await,
            Step::Write => operation.write(self, run).await,
            Step::Restart => operation.restart(self, run).await,
            Step::Verify => {
                operation.verify(self, run).await?;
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

impl Steps for Executor<'_> {
    fn label(&self, step: Step, run: &Run) -> Option<String> {
        self.operation.label(
            step,
            run,
            self.default_label(step, run).filter(|_| self.has_step(step)),
        )
    }

    async fn perform(&mut self, step: Step, run: &mut Run) -> Result<(), Fault> {
        let result = Box::pin(self.dispatch(step, run)).await;
        if let Err(fault) = &result {
            self.detect_lost_leader(run, fault).await;
        }
        // A component may quote a bad value with no hint that it is a secret.
        let expects = run.state.planned.iter().flat_map(|planned| &planned.expects);
        result.map_err(|fault| Fault { message: mask::hide(&fault.message, expects), ..fault })
    }
}

pub fn planned(run: &Run) -> Result<Planned, Fault> {
    run.state.plan_so_far().ok_or_else(|| Fault::new(Cause::Error, "the journal has no plan"))
}

pub fn unhealthy_fault(message: impl Into<String>) -> Fault {
    Fault::new(Cause::Unhealthy, message)
}

pub fn format_duration(duration: Duration) -> impl std::fmt::Display {
    humantime::format_duration(duration)
}

/// The components that work now.
pub async fn working_components(master: &Master) -> BTreeSet<Component> {
    let node = master.node().await;
    let mut working = BTreeSet::new();
    for component in node.components() {
        if node.component_status(component).await.is_healthy() {
            working.insert(component);
        }
    }
    working
}
