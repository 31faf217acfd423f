//! Running a job's command under the lock, and rebooting if needed. Neither can be undone.

use std::time::Duration;

use async_trait::async_trait;
use tokio::time::sleep;

use crate::change::Component;
use crate::checks::preflight::second_etcd;
use crate::engine::command::clean_up;
use crate::engine::steps::{
    Executor, Operation, POLL_INTERVAL, format_duration, planned, unhealthy_fault,
};
use crate::host::command::Command;
use crate::host::side;
use crate::journal::run::Run;
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::observe::proposal::Proposal;
use crate::plan::SideEdit;
use crate::ports::units::Main;
use crate::protocol::run::event::{Cause, Direction, Event, Fault, Planned, Step};
use crate::protocol::run::goal::Script;
use crate::protocol::run::state::CommandPhase;

/// A kubelet checks its runtime every 5 s and reports every 10 s: three default settle times.
const SETTLE_TIMES_TO_REPORT: u32 = 3;

/// A request may fail during an etcd leader election.
const NODE_READ_ATTEMPTS: u32 = 3;

pub struct RunScript {
    pub script: Script,
    /// Runs after `script`, and says whether the master must reboot.
    pub reboot: Option<Script>,
}

#[async_trait(?Send)]
impl Operation for RunScript {
    /// A command could stop anything, so every component counts as disrupted.
    async fn plan(&self, master: &Master, _: bool) -> Result<Proposal, Fault> {
        Ok(Proposal::disrupting(master, Component::CONTROL_PLANE))
    }

    fn label(&self, step: Step, run: &Run, usual: Option<String>) -> Option<String> {
        let forward = run.state.direction == Direction::Forward;
        match step {
            Step::Write => forward.then(|| format!("run {}", self.script.argv[0])),
            Step::Restart if !run.state.rebooted_after_command => (forward
                && self.reboot.is_some())
            .then(|| "drain and reboot, if that is needed".into()),
            Step::Verify => Some("prove that the master works".into()),
            _ => usual,
        }
    }

    async fn record_baseline(
        &self,
        executor: &Executor<'_>,
        run: &Run,
        node: &Node,
        planned: &mut Planned,
    ) -> Result<(), Fault> {
        planned.additional_etcds = second_etcd::with_healthy_local_member(executor.master).await;
        planned.node_ready = is_node_ready(run, node).await?;
        Ok(())
    }

    async fn write(&self, executor: &mut Executor<'_>, run: &mut Run) -> Result<(), Fault> {
        run_once(executor, run, &self.script, |_| Ok(())).await
    }

    async fn restart(&self, executor: &mut Executor<'_>, run: &mut Run) -> Result<(), Fault> {
        if !run.state.rebooted_after_command {
            reboot_if_needed(executor, run, self.reboot.as_ref()).await?;
        }
        if run.state.rebooted && executor.profile().restart.is_some() {
            executor.restart(run).await?;
        }
        Ok(())
    }

    async fn pending_checks(
        &self,
        executor: &Executor<'_>,
        run: &Run,
        node: &Node,
        waited: Duration,
    ) -> Result<Vec<String>, Fault> {
        let (mut reasons, planned, kubelet) =
            (Vec::new(), planned(run)?, &executor.profile().kubelet);
        if !planned.additional_etcds.is_empty() {
            let down = &planned.additional_etcds
                - &second_etcd::with_healthy_local_member(executor.master).await;
            reasons.extend(
                down.iter().map(|servers| format!("the etcd at {servers} does not serve here")),
            );
        }
        // Pods outlive a kubelet that a patch has broken. systemd calls a unit that keeps crashing
        // "activating", so the process has to stay up for the settle time.
        let main = node.env.units.main(kubelet).await;
        let steady =
            matches!(main, Ok(Some(Main::Running { age })) if age >= executor.timeouts().settle);
        reasons.extend((!steady).then(|| format!("{kubelet} is not running steadily")));
        if planned.node_ready {
            reasons.extend(stays_ready(executor, node, waited).await.err());
        }
        Ok(reasons)
    }
}

fn command(run: &Run, name: &str) -> Command {
    Command::named(run.env, &run.start.run, name, &run.directory)
}

/// Whatever differs after the command counts as its work, which a rollback overwrites.
fn require_as_backed_up(run: &Run) -> Result<(), Fault> {
    for file in run.load_edits()?.side_files {
        if side::read_entry(run.env.fs, &file.path)? != file.before {
            let message =
                format!("someone else edited {} after it was backed up", file.path.display());
            return Err(Fault::refusal(message));
        }
    }
    Ok(())
}

/// Starts the command at most once and waits for it, even in a rollback, which must not race it.
/// `check_files` is given the side files as the command has left them.
pub(super) async fn run_once(
    executor: &mut Executor<'_>,
    run: &mut Run,
    script: &Script,
    check_files: impl Fn(&[SideEdit]) -> Result<(), String>,
) -> Result<(), Fault> {
    let (command, forward) = (command(run, "work"), run.state.direction == Direction::Forward);
    if run.state.command_phase == CommandPhase::NotBegun && forward {
        executor.await_safe_to_disrupt(run, Step::Write).await?;
        require_as_backed_up(run)?;
        run.record(Event::Writing { outgoing: [].into() })?;
        run.record(Event::CommandStarting)?;
        script.start(&command).await.map_err(|reason| Fault::new(Cause::Error, reason))?;
    }
    if run.state.command_phase == CommandPhase::Begun {
        let ended = script.finish(&command).await;
        match run.adopt_side_files() {
            Err(error) if error.is_disk_full() && !forward => run.restore_side_files()?,
            other => other?,
        }
        let files = run.load_edits()?.side_files;
        run.record(Event::CommandEnded {
            failure: ended.and_then(|()| check_files(&files)).err(),
        })?;
        clean_up(&command).await;
    }
    match &run.state.command_phase {
        CommandPhase::Ended { failure: Some(reason) } if forward => {
            Err(Fault::new(Cause::Error, reason))
        }
        _ => Ok(()),
    }
}

/// If it reboots, this process ends here, and the agent resumes the run at boot.
async fn reboot_if_needed(
    executor: &mut Executor<'_>,
    run: &mut Run,
    reboot_check: Option<&Script>,
) -> Result<(), Fault> {
    let (state, limit) = (&run.state, executor.timeouts().agents);
    if state.direction == Direction::Undo {
        // A pending reboot must not happen after the lock is released.
        let pending = state.rebooting && !state.is_manual_retry;
        return if pending {
            Err(unhealthy_fault("the reboot may still be pending; see `systemctl list-jobs`"))
        } else {
            Ok(())
        };
    }
    let Some(reboot_check) = reboot_check else { return Ok(()) };
    let needed = state.rebooting
        || reboot_check
            .ask(&command(run, "reboot"))
            .await
            .map_err(|reason| Fault::new(Cause::Error, reason))?;
    if !needed {
        return Ok(());
    }
    executor.log.note("draining the node for the reboot");
    executor.check_and_drain(run, Step::Restart).await?;
    executor.await_safe_to_disrupt(run, Step::Restart).await?;
    // Check that systemd answers, so a reboot that cannot be requested is not recorded as pending.
    executor.master.env.units.state(&executor.profile().kubelet).await?;
    run.record(Event::Rebooting)?;
    executor.log.note("rebooting; the lock is held until this master is back and healthy");
    // D-Bus may go down before it answers.
    let refusal = executor
        .master
        .env
        .units
        .reboot()
        .await
        .err()
        .map(|error| format!(": {}", crate::cause::chain(&error)));
    sleep(limit).await;
    Err(unhealthy_fault(format!(
        "the master did not reboot within {}{}",
        format_duration(limit),
        refusal.unwrap_or_default()
    )))
}

/// Whether the Node is Ready now, and so has to be after the command.
async fn is_node_ready(run: &Run, node: &Node) -> Result<bool, Fault> {
    let mut found = node.find_own_node().await;
    for _ in 1..NODE_READ_ATTEMPTS {
        if found.is_err() {
            sleep(POLL_INTERVAL * 4).await;
            found = node.find_own_node().await;
        }
    }
    match found {
        Ok(own) => Ok(own.is_some_and(|own| own.not_ready_reason.is_none())),
        Err(_)
            if run.policy().skips_external_waits()
                || node.live_manifests.find(Component::Apiserver).is_none() =>
        {
            Ok(false)
        }
        Err(reason) => Err(Fault::refusal(format!(
            "this master's Node cannot be read, so it could not be proven Ready: {reason}"
        ))),
    }
}

async fn stays_ready(executor: &Executor<'_>, node: &Node, waited: Duration) -> Result<(), String> {
    let ((_, own), timeouts) = (node.own_node().await?, executor.timeouts());
    let is_reported = waited >= (timeouts.settle * SETTLE_TIMES_TO_REPORT).min(timeouts.verify / 2);
    match own.not_ready_reason {
        Some(why) => Err(format!("{} is not Ready: {why}", own.name)),
        None if is_reported => Ok(()),
        None => Err(format!("waiting to see that {} stays Ready", own.name)),
    }
}
