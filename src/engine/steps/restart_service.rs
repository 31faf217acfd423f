//! Restarting the components that systemd runs.

use super::{Executor, planned};
use crate::cause;
use crate::change::Component;
use crate::host::files;
use crate::journal::run::Run;
use crate::plan::service::ServiceRestart;
use crate::protocol::run::baseline::OldInstances;
use crate::protocol::run::event::{Direction, Event, Fault, Step};

impl Executor<'_> {
    /// A step that is resumed restarts them again, which the quorum gate makes safe.
    pub(super) async fn restart_services(&mut self, run: &mut Run) -> Result<(), Fault> {
        let (planned, direction) = (planned(run)?, run.state.direction);
        let restarting = direction.pick(planned.restarts.clone(), run.state.restarting());
        for (&component, service) in planned.services.iter().filter(|it| restarting.contains(it.0))
        {
            if service.reloads_units {
                self.master.env.units.reload().await?;
            }
            let original = planned.original_processes.get(&component).map(|it| it.process);
            let running = self.processes_of(component).await.processes;
            if direction == Direction::Undo && original.is_some_and(|it| running.contains(&it)) {
                continue;
            }
            self.await_safe_to_disrupt(run, Step::Restart).await?;
            run.record(Event::ReplacingInstances(self.processes_of(component).await))?;
            run.record(Event::Disrupting)?;
            self.stop_and_start(service).await?;
        }
        Ok(())
    }

    async fn processes_of(&self, component: Component) -> OldInstances {
        let processes = self.master.node().await.processes.into_iter();
        let own = processes.filter(|process| process.component == component);
        OldInstances { processes: own.map(|it| it.identity).collect(), ..OldInstances::default() }
    }

    async fn stop_and_start(&self, service: &ServiceRestart) -> Result<(), Fault> {
        let (env, unit, timeouts) = (self.master.env, &service.unit, self.timeouts());
        env.units.reset(unit).await;
        // One job stops and starts it, so that it does not stay down if this process dies.
        let started = if service.state_files.is_empty() {
            env.units.restart(unit, timeouts.agents).await
        } else {
            env.units.stop(unit, timeouts.agents).await?;
            service.state_files.iter().try_for_each(|path| files::remove(env.fs, path))?;
            env.units.start(unit, timeouts.agents).await
        };
        // The next step finds out why, and quotes the unit's log.
        if let Err(error) = started {
            self.log.detail(&cause::chain(&error));
        }
        Ok(())
    }
}
