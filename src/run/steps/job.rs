//! What the steps do for a job: its command in place of a write, and a reboot in place of a restart.

use std::time::Duration;

use tokio::time::sleep;

use super::{Live, TICK, broke, planned, span};
use crate::change::Component;
use crate::health::local::Node;
use crate::host::command::Command;
use crate::ports::units::Main;
use crate::run::certificates;
use crate::run::command::{Script, forget};
use crate::run::event::{Cause, Direction, Event, Fault, Step};
use crate::run::goal::Work;
use crate::run::journal::Run;
use crate::run::master::Master;
use crate::run::preflight::second_etcd;
use crate::run::state::Labour;

/// A kubelet looks at its runtime every 5 s and reports every 10 s: three default settle times.
const SETTLE_TIMES_TO_REPORT: u32 = 3;
/// One answer may be lost in an election.
const LOOKS: u32 = 3;

fn command(run: &Run, name: &str) -> Command {
    Command::named(run.env, &run.start.run, name, &run.directory)
}

impl Live<'_> {
    fn script(&self, work: &Work) -> Result<Script, Fault> {
        match (work, self.profile().renew_command.clone()) {
            (Work::Command { script, .. }, _) => Ok(script.clone()),
            (_, Some(argv)) => {
                Ok(Script { argv, environment: [].into(), timeout: self.timeouts().agents })
            }
            (_, None) => Err(Fault::new(Cause::Refused, "the profile has no renewCommand")),
        }
    }

    /// Sees the command to its end, whichever way the run goes: a rollback must not race it.
    pub(super) async fn labour(&mut self, run: &mut Run, work: &Work) -> Result<(), Fault> {
        let (command, forward) = (command(run, "work"), run.state.direction == Direction::Forward);
        if run.state.labour == Labour::NotBegun && forward {
            let script = self.script(work)?;
            self.clear_to_disrupt(run, Step::Write).await?;
            run.record(Event::Writing { outgoing: [].into() })?;
            run.record(Event::Working)?;
            script.start(&command).await.map_err(|reason| Fault::new(Cause::Error, reason))?;
        }
        if run.state.labour == Labour::Begun {
            let mut ended = self.script(work)?.finish(&command).await;
            match run.adopt_side_files() {
                Err(error) if error.is_disk_full() && !forward => run.restore_side_files()?,
                other => other?,
            }
            if let Work::Certificates { days } = work {
                let files = run.done()?.side;
                ended = ended.and_then(|()| certificates::judge(self.master.env, &files, *days));
            }
            run.record(Event::Worked { failure: ended.err() })?;
            forget(&command).await;
        }
        match &run.state.labour {
            Labour::Ended { failure: Some(reason) } if forward => {
                Err(Fault::new(Cause::Error, reason))
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn reboot(
        &mut self,
        run: &mut Run,
        question: Option<&Script>,
    ) -> Result<(), Fault> {
        if !run.state.rebooted_after_work {
            self.reboot_if_needed(run, question).await?;
        }
        // Host agents that were held across a boot have started nothing.
        if run.state.rebooted && self.profile().restart.is_some() {
            self.restart(run).await?;
        }
        Ok(())
    }

    /// If it reboots, this process ends here, and the agent takes the run up again at boot.
    async fn reboot_if_needed(
        &mut self,
        run: &mut Run,
        question: Option<&Script>,
    ) -> Result<(), Fault> {
        let (state, limit) = (&run.state, self.timeouts().agents);
        if state.direction == Direction::Undo {
            // It must not come after the lock has gone.
            let pending = state.rebooting && !state.second_try;
            return if pending {
                Err(broke("the reboot may still come; see `systemctl list-jobs`"))
            } else {
                Ok(())
            };
        }
        let Some(question) = question else { return Ok(()) };
        let needed = state.rebooting
            || question
                .ask(&command(run, "reboot"))
                .await
                .map_err(|reason| Fault::new(Cause::Error, reason))?;
        if !needed {
            return Ok(());
        }
        self.voice.note("draining the node for the reboot");
        self.drain_for(run, Step::Restart).await?;
        self.clear_to_disrupt(run, Step::Restart).await?;
        // A reboot that cannot be asked for is not recorded as pending.
        self.master.env.units.state(&self.profile().kubelet).await?;
        run.record(Event::Rebooting)?;
        self.voice.note("rebooting; the lock is held until this master is back and healthy");
        // The bus may go down before it answers.
        let refusal = self
            .master
            .env
            .units
            .reboot()
            .await
            .err()
            .map(|error| format!(": {}", crate::cause::chain(&error)));
        sleep(limit).await;
        Err(broke(format!(
            "the master did not reboot within {}{}",
            span(limit),
            refusal.unwrap_or_default()
        )))
    }

    /// What a job must show beyond working components, as far as it is not yet shown.
    pub(super) async fn unproven(
        &self,
        run: &Run,
        node: &Node,
        waited: Duration,
    ) -> Result<Vec<String>, Fault> {
        let (mut reasons, before) = (Vec::new(), planned(run)?.second_etcds);
        if !before.is_empty() {
            let down = &before - &second_etcd::served_here(self.master).await;
            reasons.extend(
                down.iter().map(|servers| format!("the etcd at {servers} does not serve here")),
            );
        }
        match run.start.goal.work() {
            // Pods outlive a kubelet that a patch has broken.
            Some(Work::Command { .. }) => {
                let kubelet = &self.profile().kubelet;
                // systemd calls a unit that keeps crashing "activating", so the process has to last.
                let main = self.master.env.units.main(kubelet).await;
                let steady = matches!(main, Ok(Some(Main::Running { age })) if age >= self.timeouts().settle);
                reasons.extend((!steady).then(|| format!("{kubelet} is not running steadily")));
                if planned(run)?.node_ready {
                    reasons.extend(self.stays_ready(node, waited).await.err());
                }
            }
            Some(Work::Certificates { .. }) if run.state.direction == Direction::Forward => {
                // This run's own clients still hold the old credentials.
                let fresh = Master::new(self.master.env, self.master.settings.clone()).node().await;
                for component in planned(run)?.restarts {
                    reasons.extend(certificates::prove_served(node, component).await?.err());
                    let refused = fresh.sight(component).await.health.err();
                    reasons.extend(
                        refused.map(|why| format!("{component}, with the new credentials: {why}")),
                    );
                }
            }
            _ => {}
        }
        Ok(reasons)
    }

    /// Whether the Node is Ready now, and so has to be after the command.
    pub(super) async fn note_readiness(&self, run: &Run, node: &Node) -> Result<bool, Fault> {
        let mut found = node.find_own_node().await;
        for _ in 1..LOOKS {
            if found.is_err() {
                sleep(TICK * 4).await;
                found = node.find_own_node().await;
            }
        }
        match found {
            Ok(own) => Ok(own.is_some_and(|own| own.trouble.is_none())),
            Err(_) if self.is_repair(run) || node.live.find(Component::Apiserver).is_none() => {
                Ok(false)
            }
            Err(reason) => Err(Fault::new(
                Cause::Refused,
                format!(
                    "this master's Node cannot be read, so it could not be proven Ready: {reason}"
                ),
            )),
        }
    }

    async fn stays_ready(&self, node: &Node, waited: Duration) -> Result<(), String> {
        let ((_, own), timeouts) = (node.own_node().await?, self.timeouts());
        let is_reported =
            waited >= (timeouts.settle * SETTLE_TIMES_TO_REPORT).min(timeouts.verify / 2);
        match own.trouble {
            Some(why) => Err(format!("{} is not Ready: {why}", own.name)),
            None if is_reported => Ok(()),
            None => Err(format!("waiting to see that {} stays Ready", own.name)),
        }
    }
}

/// Where a job's step is not called as a change's is. `Some(None)` hides it.
pub(super) fn label(step: Step, run: &Run) -> Option<Option<String>> {
    let forward = run.state.direction == Direction::Forward;
    Some(match (run.start.goal.work()?, step) {
        (Work::Certificates { .. }, Step::Write) if forward => {
            (run.state.stage == 0).then(|| "renew the certificates".into())
        }
        (Work::Certificates { .. }, Step::Write) => Some("undo: restore the certificates".into()),
        (Work::Command { script, .. }, Step::Write) => {
            forward.then(|| format!("run {}", script.argv[0]))
        }
        (Work::Command { reboot, .. }, Step::Restart) if !run.state.rebooted_after_work => {
            (forward && reboot.is_some()).then(|| "drain and reboot, if that is needed".into())
        }
        (Work::Command { .. }, Step::Verify) => Some("prove that the master works".into()),
        (Work::HandOver { component }, _) if super::handover::STEPS.contains(&step) => {
            super::handover::label(step, run, *component)
        }
        _ => return None,
    })
}
