//! Stopping the host agents, and restoring them to their earlier state.

use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::{Executor, POLL_INTERVAL, format_duration, unhealthy_fault};
use crate::host::agents::{self, Report};
use crate::journal::run::Run;
use crate::ports::units::{Main, UnitState};
use crate::profile::HostAgentStatus;
use crate::protocol::run::event::{Cause, Direction, Event, Fault, Step, Unit};

/// The check may have side effects on a node that is not ready, so it is not polled.
const CHECK_TRIES: u32 = 3;

impl Executor<'_> {
    pub(super) async fn stop_agents(&mut self, run: &mut Run) -> Result<(), Fault> {
        self.await_earlier_commands(run).await?;
        if run.state.agents.is_none() {
            self.await_first_report(run).await?;
            let units = self.find_agents(run).await?;
            if units.is_empty() {
                return Ok(());
            }
            let needed = self.needs_etcd(run).await;
            self.confirm_lock(run, Step::StopAgents, needed).await?;
            run.record(Event::Agents { units })?;
        }
        self.keep_agents_stopped(run).await
    }

    /// After a boot, the status file still says "ok" while its writer has yet to bring the node up.
    /// A hold would keep the writer from starting at all.
    async fn await_first_report(&self, run: &Run) -> Result<(), Fault> {
        let Some(rules) = &self.profile().agents.status else { return Ok(()) };
        let env = self.master.env;
        let why_no_report = async |report: Report| {
            let started = match env.units.main(&rules.writer).await? {
                // Both times are rounded to seconds.
                Some(Main::Running { age }) => env.now().as_second() - age.as_secs() as i64 - 2,
                _ => i64::MAX,
            };
            Ok(report.checked_since(started).err())
        };
        match self.await_report(run, rules, why_no_report).await? {
            Some(reason) => Err(self.timed_out(rules, "has not reported", &reason)),
            None => Ok(()),
        }
    }

    pub(super) fn agents_to_stop(&self, run: &Run) -> &[String] {
        let planned = run.state.planned.as_ref();
        planned.map_or(&[], |planned| self.profile().agents_to_stop(&planned.disrupts))
    }

    async fn find_agents(&self, run: &Run) -> Result<Vec<Unit>, Fault> {
        // After a takeover they are already stopped, and only the earlier run knows their state
        // before.
        if let Some(units) = self.inherited_states(run)?.into_iter().find_map(|state| state.agents)
        {
            return Ok(units);
        }
        let mut units = Vec::new();
        for name in self.agents_to_stop(run) {
            match self.master.env.units.state(name).await? {
                UnitState::Missing => {}
                state => {
                    units.push(Unit { name: name.clone(), running: state == UnitState::Running })
                }
            }
        }
        Ok(units)
    }

    pub(super) async fn keep_agents_stopped(&self, run: &Run) -> Result<(), Fault> {
        let Some(units) = &run.state.agents else { return Ok(()) };
        match agents::hold(self.master.env, &names(units)).await {
            // The hold could not be written. They are still stopped below, but only until the next
            // boot.
            Err(error) if error.is_disk_full() && run.state.direction == Direction::Undo => {
                self.log.note(&crate::cause::chain(&error))
            }
            other => other?,
        }
        for Unit { name, .. } in units {
            if let Some(rules) =
                self.profile().agents.status.as_ref().filter(|rules| rules.writer == *name)
            {
                self.await_host_agent_idle(run, rules).await?;
            }
            self.log.detail(&format!("stopping {name}"));
            self.master.env.units.stop(name, self.timeouts().agents).await?;
        }
        Ok(())
    }

    /// Waits for the host agent to be idle. Stopping it kills its current work, which may be a
    /// restart of the whole node.
    async fn await_host_agent_idle(&self, run: &Run, rules: &HostAgentStatus) -> Result<(), Fault> {
        let why_busy = async |report: Report| Ok(report.busy_reason());
        let Some(reason) = self.await_report(run, rules, why_busy).await? else { return Ok(()) };
        let fault = self.timed_out(rules, "is still busy", &reason);
        if !run.policy().is_rollback() {
            return Err(fault);
        }
        self.log.note(&fault.message);
        Ok(())
    }

    /// Waits for as long as the status file's writer runs and `obstacle` finds one in its report.
    /// Returns the obstacle that is left when the time for a restart is up.
    async fn await_report(
        &self,
        run: &Run,
        rules: &HostAgentStatus,
        obstacle: impl AsyncFn(Report) -> Result<Option<String>, Fault>,
    ) -> Result<Option<String>, Fault> {
        let (env, began) = (self.master.env, Instant::now());
        while env.units.state(&rules.writer).await? == UnitState::Running {
            self.check_interrupt(run)?;
            let found = match Report::read(env.fs, rules) {
                Ok(report) => obstacle(report).await?,
                // The agent does not write the file atomically, and writes most when it is busiest.
                Err(unreadable) => Some(unreadable),
            };
            match found {
                Some(reason) if began.elapsed() < self.timeouts().restart => {
                    self.log.detail(&reason)
                }
                _ => return Ok(found),
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(None)
    }

    fn timed_out(&self, rules: &HostAgentStatus, state: &str, reason: &str) -> Fault {
        let waited = format_duration(self.timeouts().restart);
        Fault::refusal(format!("{} {state} after {waited}: {reason}", rules.writer))
    }

    pub(super) async fn restore_agents(&mut self, run: &Run) -> Result<(), Fault> {
        let Some(units) = &run.state.agents else { return Ok(()) };
        let wanted: Vec<_> = units.iter().rev().filter(|unit| unit.running).collect();
        let rules = self.profile().agents.status.as_ref().filter(|_| !wanted.is_empty());
        let already_running = match rules {
            Some(rules) => self.master.env.units.state(&rules.writer).await? == UnitState::Running,
            None => false,
        };
        if let Some(argv) =
            self.profile().agents.check.as_ref().filter(|_| !wanted.is_empty() && !already_running)
        {
            self.run_host_agent_check(run, argv).await?;
        }
        let started = self.master.env.now();
        agents::release_hold(self.master.env, &names(units)).await?;
        for Unit { name, .. } in &wanted {
            self.log.detail(&format!("starting {name}"));
            self.master.env.units.start(name, self.timeouts().agents).await?;
        }
        // If the agent was never stopped and nothing was restarted, no new report will come.
        if let Some(rules) = rules.filter(|_| run.state.disrupted || !already_running) {
            self.await_host_agent_ready(rules, started).await?;
        }
        for Unit { name, .. } in wanted {
            if self.master.env.units.state(name).await? != UnitState::Running {
                return Err(Fault::new(
                    Cause::Error,
                    format!("{name} did not stay up; see `systemctl status {name}`"),
                ));
            }
        }
        Ok(())
    }

    async fn run_host_agent_check(&self, run: &Run, argv: &[String]) -> Result<(), Fault> {
        let (line, mut attempt) = (argv.join(" "), 1);
        self.log.detail(&format!("running {line}"));
        while let Err(output) = self.run_short_command(run, "check", argv, &[].into()).await? {
            if attempt == CHECK_TRIES {
                let headline =
                    format!("`{line}` finds the node unhealthy, so its agents would rebuild it");
                return Err(unhealthy_fault(format!(
                    "{headline}\nIts output is in {}.",
                    output.display()
                )));
            }
            sleep(self.timeouts().settle * attempt).await;
            attempt += 1;
        }
        Ok(())
    }

    /// A newly started host agent may restart the whole node again. That must happen under the
    /// lock.
    async fn await_host_agent_ready(
        &self,
        rules: &HostAgentStatus,
        started: Timestamp,
    ) -> Result<(), Fault> {
        let (began, timeouts) = (Instant::now(), self.timeouts());
        let mut limit = timeouts.agents;
        loop {
            let state = self.master.env.units.state(&rules.writer).await;
            let ready = match state {
                Ok(UnitState::Running) => Report::read(self.master.env.fs, rules)
                    .and_then(|r| r.ready_since(started.as_second())),
                _ => Err(format!("{} is not running", rules.writer)),
            };
            let Err(reason) = ready else { return Ok(()) };
            if Report::read(self.master.env.fs, rules)
                .is_ok_and(|report| report.busy_reason().is_some())
            {
                limit = timeouts.agents + timeouts.restart;
            }
            if began.elapsed() >= limit {
                let waited = format_duration(limit);
                return Err(unhealthy_fault(format!(
                    "the host agents did not report a healthy node in {waited}: {reason}"
                )));
            }
            self.log.detail(&reason);
            sleep(POLL_INTERVAL * 2).await;
        }
    }
}

fn names(units: &[Unit]) -> Vec<&str> {
    units.iter().map(|unit| unit.name.as_str()).collect()
}
