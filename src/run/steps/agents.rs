//! Stopping the host's agents, and leaving them as they were found.

use std::time::Instant;

use jiff::Timestamp;
use tokio::time::sleep;

use super::{Live, TICK, broke, span};
use crate::host::agents::{self, Report};
use crate::host::command::Command;
use crate::host::systemd::{Main, Systemd, UnitState};
use crate::profile::AgentStatus;
use crate::run::event::{Cause, Direction, Event, Fault, Step, Unit};
use crate::run::journal::Run;

/// The check may have side effects on a node that is not ready, so it is not polled.
const CHECK_TRIES: u32 = 3;

impl Live<'_> {
    pub(super) async fn stop_agents(&mut self, run: &mut Run) -> Result<(), Fault> {
        self.await_earlier_commands(run).await?;
        if run.state.agents.is_none() {
            let units = self.find_agents(run).await?;
            if units.is_empty() {
                return Ok(());
            }
            self.confirm_lock(run, Step::StopAgents, run.state.direction == Direction::Forward)
                .await?;
            run.record(Event::Agents { units })?;
        }
        self.keep_agents_stopped(run).await
    }

    async fn find_agents(&self, run: &Run) -> Result<Vec<Unit>, Fault> {
        // They are stopped now, and only the run that stopped them knows how they were.
        if let Some(stuck) = run.start.inherits.first() {
            return Ok(self.master.store.run(stuck)?.state.agents.unwrap_or_default());
        }
        let mut units = Vec::new();
        for name in &self.profile().agents.units {
            match Systemd::connect().await?.state(name).await? {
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
        let systemd = Systemd::connect().await?;
        agents::hold(&systemd, &names(units)).await?;
        for Unit { name, .. } in units {
            if let Some(rules) =
                self.profile().agents.status.as_ref().filter(|rules| rules.writer == *name)
            {
                match self.await_idle(&systemd, rules).await {
                    Err(fault) if run.state.direction == Direction::Undo => {
                        self.voice.note(&fault.message)
                    }
                    other => other?,
                }
            }
            self.voice.detail(&format!("stopping {name}"));
            systemd.stop(name, self.timeouts().agents).await?;
        }
        Ok(())
    }

    /// Stopping the agent kills whatever it is in the middle of.
    async fn await_idle(&self, systemd: &Systemd, rules: &AgentStatus) -> Result<(), Fault> {
        let began = Instant::now();
        while systemd.state(&rules.writer).await? == UnitState::Running {
            // It does not write the file atomically, and it writes most when it is busiest.
            let Some(reason) = Report::read(rules).map_or_else(Some, |report| report.busy()) else {
                break;
            };
            if began.elapsed() >= self.timeouts().agents {
                let waited = span(self.timeouts().agents);
                return Err(Fault::new(
                    Cause::Refused,
                    format!("{} is still at work after {waited}: {reason}", rules.writer),
                ));
            }
            self.voice.detail(&reason);
            sleep(TICK).await;
        }
        Ok(())
    }

    pub(super) async fn restore_agents(&mut self, run: &Run) -> Result<(), Fault> {
        let Some(units) = &run.state.agents else { return Ok(()) };
        let systemd = Systemd::connect().await?;
        let wanted: Vec<_> = units.iter().rev().filter(|unit| unit.running).collect();
        let rules = self.profile().agents.status.as_ref().filter(|_| !wanted.is_empty());
        let watching = match rules {
            Some(rules) => systemd.state(&rules.writer).await? == UnitState::Running,
            None => false,
        };
        if let Some(argv) =
            self.profile().agents.check.as_ref().filter(|_| !wanted.is_empty() && !watching)
        {
            self.pass_check(run, argv).await?;
        }
        let started = Timestamp::now();
        agents::lift(&systemd, &names(units)).await?;
        for Unit { name, .. } in &wanted {
            self.voice.detail(&format!("starting {name}"));
            systemd.start(name, self.timeouts().agents).await?;
        }
        if let Some(rules) = rules {
            self.await_ready(rules, started).await?;
        }
        let systemd = Systemd::connect().await?;
        for Unit { name, .. } in wanted {
            if systemd.state(name).await? != UnitState::Running {
                return Err(Fault::new(
                    Cause::Error,
                    format!("{name} did not stay up; see `systemctl status {name}`"),
                ));
            }
        }
        Ok(())
    }

    async fn pass_check(&self, run: &Run, argv: &[String]) -> Result<(), Fault> {
        let command = Command {
            unit: format!("quorate-{}-check.service", run.start.run),
            output: run.directory.join("check.log"),
        };
        let line = argv.join(" ");
        for attempt in 1..=CHECK_TRIES {
            self.voice.detail(&format!("running {line}"));
            let systemd = Systemd::connect().await?;
            if !matches!(command.state(&systemd).await?, Some(Main::Running { .. })) {
                command.clear(&systemd).await?;
                command.launch(&systemd, argv).await?;
            }
            let ended = self.await_command(&command, self.timeouts().agents, async || Ok(())).await;
            command.clear(&Systemd::connect().await?).await?;
            if ended? == Main::Exited(0) {
                return Ok(());
            }
            if attempt < CHECK_TRIES {
                sleep(self.timeouts().settle * attempt).await;
            }
        }
        Err(broke(format!(
            "`{line}` says that the node is not healthy, so its agents would rebuild it\nIts output is in {}.",
            command.output.display()
        )))
    }

    /// A fresh agent may restart the whole node once more. That must happen under the lock.
    async fn await_ready(&self, rules: &AgentStatus, started: Timestamp) -> Result<(), Fault> {
        let began = Instant::now();
        loop {
            let state = async { Systemd::connect().await?.state(&rules.writer).await }.await;
            let ready = match state {
                Ok(UnitState::Running) => {
                    Report::read(rules).and_then(|r| r.ready_since(started.as_second()))
                }
                _ => Err(format!("{} is not running", rules.writer)),
            };
            let Err(reason) = ready else { return Ok(()) };
            if began.elapsed() >= self.timeouts().agents {
                let waited = span(self.timeouts().agents);
                return Err(broke(format!(
                    "the host agents did not report a healthy node in {waited}: {reason}"
                )));
            }
            self.voice.detail(&reason);
            sleep(TICK * 2).await;
        }
    }
}

fn names(units: &[Unit]) -> Vec<&str> {
    units.iter().map(|unit| unit.name.as_str()).collect()
}
