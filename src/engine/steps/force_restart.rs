//! Forcing a restart where the arguments do not distinguish the new process from the old.

use std::collections::BTreeSet;

use tokio::time::{Instant, sleep};

use super::{Executor, POLL_INTERVAL, planned};
use crate::change::Component;
use crate::host::logs;
use crate::host::process::Process;
use crate::journal::run::Run;
use crate::observe::local::Node;
use crate::ports::Signal;
use crate::protocol::run::baseline::OldInstances;
use crate::protocol::run::event::{Direction, Event, Fault, Planned, Step};

impl Executor<'_> {
    /// Ends the processes whose pod stays as it is. The kubelet starts their containers again.
    pub(super) async fn stop_processes(&mut self, run: &mut Run) -> Result<(), Fault> {
        if run.state.restarting().contains(&Component::Apiserver)
            && !self.outdated_processes(run).await?.processes.is_empty()
        {
            self.arm_apiserver_killer().await;
        }
        let planned = planned(run)?;
        if planned.restarts.iter().all(|component| planned.services.contains_key(component)) {
            return Ok(());
        }
        // A service's old processes have been recorded in this step too.
        if !run.state.has_recorded_old_processes || !planned.services.is_empty() {
            let retired = self.outdated_processes(run).await?;
            if retired == OldInstances::default() {
                return Ok(());
            }
            if !retired.processes.is_empty() {
                self.await_safe_to_disrupt(run, Step::Restart).await?;
            }
            // List them again, since the checks may have taken a while.
            run.record(Event::ReplacingInstances(self.outdated_processes(run).await?))?;
        } else if !self.retired_still_running(run).await.1.is_empty() {
            self.await_safe_to_disrupt(run, Step::Restart).await?;
        }
        run.record(Event::Disrupting)?;
        let (began, (node, processes)) = (Instant::now(), self.retired_still_running(run).await);
        processes.iter().for_each(|process| process.signal(Signal::SIGTERM));
        for process in processes {
            let grace = node
                .live_manifests
                .find(process.component)
                .map(|(pod, _)| pod.termination_grace_period());
            self.log.detail(&format!("waiting for {} to exit", process.component));
            while process.is_alive() && Some(began.elapsed()) < grace {
                sleep(POLL_INTERVAL).await;
            }
            process.signal(Signal::SIGKILL);
        }
        Ok(())
    }

    async fn retired_still_running(&self, run: &Run) -> (Node, Vec<Process>) {
        let node = self.master.node().await;
        let retired =
            |process: &&Process| run.state.old_instances.processes.contains(&process.identity);
        let processes = node.processes.iter().filter(retired).cloned().collect();
        (node, processes)
    }

    /// The old processes that could be mistaken for new ones, with their container logs so far.
    pub(super) async fn outdated_processes(&self, run: &Run) -> Result<OldInstances, Fault> {
        let (planned, mut node) = (planned(run)?, self.master.node().await);
        node.retired = run.state.old_instances.clone();
        let by_command = self.profile().restart.is_some();
        let mut retired = OldInstances::default();
        for component in components_to_restart(run, &planned, by_command) {
            let status = node.component_status(component).await;
            let original = planned.original_processes.get(&component).map(|found| found.process);
            let undoing = run.state.direction == Direction::Undo;
            let process = status.process.map(|process| process.identity);
            // The kubelet replaces a stale process itself, and a rollback can keep the original
            // process.
            if status.has_only_old_process || undoing && process.is_some() && process == original {
                continue;
            }
            retired.processes.extend(process);
            if let Some((pod, container)) = node.live_manifests.find(component) {
                let attempts = logs::attempts(self.master.env, pod, container).await;
                retired.logs.extend(attempts.into_iter().map(|attempt| attempt.log));
            }
        }
        Ok(retired)
    }
}

fn components_to_restart(run: &Run, planned: &Planned, by_command: bool) -> BTreeSet<Component> {
    let mut components = planned.forced_restarts.clone();
    components.retain(|component| !planned.services.contains_key(component));
    if by_command {
        components.extend(&planned.pod_replacements);
    }
    match run.state.direction {
        Direction::Forward => &components & &run.state.restarting(),
        // A restart with no edit has nothing to go back to.
        Direction::Undo => {
            let edited =
                planned.expects.iter().filter(|e| e.before != e.after || e.before.is_none());
            let readers = planned.side_files.iter().flat_map(|file| file.readers.iter().copied());
            &components & &edited.map(|e| e.component).chain(readers).collect()
        }
    }
}

/// The uids of the pods that the run replaces in its current direction.
pub(super) fn outgoing_pods(
    run: &Run,
    planned: &Planned,
    node: &Node,
    rewritten: &BTreeSet<Component>,
) -> OldInstances {
    let outgoing = |&component: &Component| {
        let original = planned.original_processes.get(&component)?.pod.clone()?;
        let pod = match run.state.direction {
            Direction::Forward => original,
            // Someone may already have repaired the manifest by hand.
            Direction::Undo if !rewritten.contains(&component) => return None,
            Direction::Undo => {
                let own = node.processes.iter().filter(|process| process.component == component);
                own.filter_map(Process::pod_uid).find(|pod| *pod != original)?
            }
        };
        Some((component, pod))
    };
    let pods =
        planned.pod_replacements.intersection(&planned.restarts).filter_map(outgoing).collect();
    OldInstances { pods, ..OldInstances::default() }
}
