//! Running the profile's restart command, or adopting the one that is already running.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use super::startup_watch::StartupWatch;
use super::{Executor, planned, unhealthy_fault};
use crate::engine::command::await_command;
use crate::host::command::Command;
use crate::host::manifests::Manifests;
use crate::journal::run::Run;
use crate::ports::units::Main;
use crate::protocol::run::event::{Event, Fault, Step};
use crate::targets::unmet_setting;

fn command(run: &Run, attempt: u32) -> Command {
    Command::named(run.env, &run.start.run, &format!("restart-{attempt}"), &run.directory)
}

impl Executor<'_> {
    pub async fn restart(&mut self, run: &mut Run) -> Result<(), Fault> {
        self.restart_services(run).await?;
        let Some(restart) = self.restart_command(run) else {
            return self.stop_processes(run).await;
        };
        let command = command(run, run.state.attempt);
        if command.state().await?.is_some() {
            self.log.note(&format!("adopting {}, which the interrupted run started", command.unit));
        } else {
            if let Err(fault) = self.await_safe_to_disrupt(run, Step::Restart).await {
                // A person may have repaired the node meanwhile. A dead peer must not block the run
                // then.
                let is_repaired = run.state.disrupted
                    && self.manifest_is_as_intended(run)?
                    && self.outdated_processes(run).await?.processes.is_empty()
                    && !self.is_unhealthy(run).await;
                if !is_repaired {
                    return Err(fault);
                }
                self.log.note("a restart is not safe now, and the node looks right without one");
                return Ok(());
            }
            let outdated = self.outdated_processes(run).await?;
            if !outdated.processes.is_empty() {
                run.record(Event::ReplacingInstances(outdated))?;
            }
            run.record(Event::Disrupting)?;
            command.launch(&restart.command).await?;
        }

        let (run, planned) = (&*run, planned(run)?);
        let mut watch = StartupWatch::new(
            self,
            run,
            &planned,
            planned.restarts.intersection(&restart.waits_for).copied(),
        );
        let crash_loop = async || {
            // Until the manifest is rendered, whatever stops is the old pod.
            let rendered = self.manifest_is_as_intended(run)?;
            match watch.poll_if(rendered).await {
                Err(fault) if watch.saw_exit() => Err(fault),
                _ => Ok(()),
            }
        };
        let ended = await_command(&command, self.timeouts().restart, crash_loop).await?;

        let (line, quoted) = (restart.command.join(" "), command.safe_output_lines(&restart.quote));
        // Exit 0 proves nothing, whatever the command printed. The verify step decides.
        if ended == Main::Exited(0) {
            quoted.iter().for_each(|text| self.log.note(&format!("it exited 0, but said: {text}")));
            return Ok(());
        }
        let output =
            format!("Its output, which may hold private keys, is in {}.", command.output.display());
        let lines = [format!("`{line}` {ended}")].into_iter().chain(quoted);
        let exit_messages =
            StartupWatch::new(self, run, &planned, planned.restarts.iter().copied())
                .exit_messages()
                .await;
        Err(unhealthy_fault(
            lines.chain(exit_messages).chain([output]).collect::<Vec<_>>().join("\n"),
        ))
    }

    /// Whether the manifest that the kubelet runs has the settings for the run's current direction.
    fn manifest_is_as_intended(&self, run: &Run) -> Result<bool, Fault> {
        let live = Manifests::live(self.master.env.fs, self.profile());
        Ok(unmet_setting(self.profile(), &planned(run)?, run.state.direction, &live).is_none())
    }

    /// Runs a short command to its end. If it fails, the inner error is the path of its output.
    pub(super) async fn run_short_command(
        &self,
        run: &Run,
        name: &str,
        argv: &[String],
        environment: &BTreeMap<String, String>,
    ) -> Result<Result<(), PathBuf>, Fault> {
        let command = Command::named(self.master.env, &run.start.run, name, &run.directory);
        if !matches!(command.state().await?, Some(Main::Running { .. })) {
            command.clear().await?;
            command.launch_with(argv, environment).await?;
        }
        let ended = await_command(&command, self.timeouts().agents, async || Ok(())).await;
        command.clear().await?;
        Ok(if ended? == Main::Exited(0) { Ok(()) } else { Err(command.output) })
    }

    /// Two restart commands must never overlap, and the command itself has no lock.
    pub(super) async fn await_earlier_commands(&self, run: &Run) -> Result<(), Fault> {
        if self.profile().restart.is_none() {
            return Ok(());
        }
        let mut earlier: Vec<_> =
            (1..run.state.attempt).map(|attempt| command(run, attempt)).collect();
        for id in &run.start.inherits {
            let stuck = self.master.store.run(id)?;
            earlier.extend((1..=stuck.state.attempt).map(|attempt| command(&stuck, attempt)));
        }
        self.await_commands(earlier, self.timeouts().restart).await
    }

    /// Waits for the commands that still run, and kills them at `limit`.
    pub(super) async fn await_commands(
        &self,
        commands: Vec<Command>,
        limit: Duration,
    ) -> Result<(), Fault> {
        for command in commands {
            let running = async || {
                Ok::<_, Fault>(matches!(command.state().await?, Some(Main::Running { .. })))
            };
            if running().await? {
                self.log.detail(&format!("waiting for {} to end", command.unit));
                let ended = await_command(&command, limit, async || Ok(())).await;
                if running().await? {
                    ended?;
                }
            }
            command.clear().await?;
        }
        Ok(())
    }

    /// A finished unit stays only so that recovery can read its exit status.
    pub(super) async fn clear_commands(&self, run: &Run) {
        if self.profile().restart.is_some()
            && run.state.disrupted
            && let Err(error) = command(run, run.state.attempt).clear().await
        {
            self.log.note(&crate::cause::chain(&error));
        }
    }
}
