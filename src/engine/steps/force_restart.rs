//! Forcing a restart where the arguments do not distinguish the new process from the old.

use std::collections::BTreeSet;

use tokio::time::{Instant, sleep};

use super::{Executor, TICK, planned};
use crate::change::Component;
use crate::host::logs;
use crate::host::process::Process;
use crate::journal::run::Run;
use crate::observe::local::Node;
use crate::ports::Signal;
use crate::protocol::run::baseline::Retired;
use crate::protocol::run::event::{Direction, Event, Fault, Planned, Step};

impl Executor<'_> {
    /// Ends the processes whose pod stays as it is. The kubelet starts their containers again.
    pub(super) async fn stop_processes(&mut self, run: &mut Run) -> Result<(), Fault> {
        if run.state.restarting().contains(&Component::Apiserver)
            && !self.outdated(run).await?.processes.is_empty()
        {
            self.end_apiserver_early().await;
        }
        if !run.state.retired_processes {
            let retired = self.outdated(run).await?;
            if retired == Retired::default() {
                return Ok(());
            }
            if !retired.processes.is_empty() {
                self.clear_to_disrupt(run, Step::Restart).await?;
            }
            // List them again, since the checks may have taken a while.
            run.record(Event::Retiring(self.outdated(run).await?))?;
        } else if !self.retired_yet_running(run).await.1.is_empty() {
            self.clear_to_disrupt(run, Step::Restart).await?;
        }
        run.record(Event::Disrupting)?;
        let (began, (node, processes)) = (Instant::now(), self.retired_yet_running(run).await);
        processes.iter().for_each(|process| process.signal(Signal::SIGTERM));
        for process in processes {
            let grace = node.live.find(process.component).map(|(pod, _)| pod.grace());
            self.log.detail(&format!("waiting for {} to exit", process.component));
            while process.is_alive() && Some(began.elapsed()) < grace {
                sleep(TICK).await;
            }
            process.signal(Signal::SIGKILL);
        }
        Ok(())
    }

    async fn retired_yet_running(&self, run: &Run) -> (Node, Vec<Process>) {
        let node = self.master.node().await;
        let retired = |process: &&Process| run.state.retired.processes.contains(&process.identity);
        let processes = node.processes.iter().filter(retired).cloned().collect();
        (node, processes)
    }

    /// The old processes that could be mistaken for new ones, with their container logs so far.
    pub(super) async fn outdated(&self, run: &Run) -> Result<Retired, Fault> {
        let (planned, mut node) = (planned(run)?, self.master.node().await);
        node.retired = run.state.retired.clone();
        let by_command = self.profile().restart.is_some();
        let mut retired = Retired::default();
        for component in to_renew(run, &planned, by_command) {
            let status = node.sight(component).await;
            let original = planned.found.get(&component).map(|found| found.process);
            let undoing = run.state.direction == Direction::Undo;
            let process = status.process.map(|process| process.identity);
            // The kubelet replaces a stale process itself, and a rollback can keep the original
            // process.
            if status.stale || undoing && process.is_some() && process == original {
                continue;
            }
            retired.processes.extend(process);
            if let Some((pod, container)) = node.live.find(component) {
                let attempts = logs::attempts(self.master.env, pod, container).await;
                retired.logs.extend(attempts.into_iter().map(|attempt| attempt.log));
            }
        }
        Ok(retired)
    }
}

fn to_renew(run: &Run, planned: &Planned, by_command: bool) -> BTreeSet<Component> {
    let mut components = planned.renews.clone();
    if by_command {
        components.extend(&planned.replaces);
    }
    match run.state.direction {
        Direction::Forward => &components & &run.state.restarting(),
        // A restart with no edit has nothing to go back to.
        Direction::Undo => {
            let edited =
                planned.expects.iter().filter(|e| e.before != e.after || e.before.is_none());
            let readers = planned.side.iter().flat_map(|file| file.readers.iter().copied());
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
) -> Retired {
    let outgoing = |&component: &Component| {
        let original = planned.found.get(&component)?.pod.clone()?;
        let pod = match run.state.direction {
            Direction::Forward => original,
            // Someone may already have repaired the manifest by hand.
            Direction::Undo if !rewritten.contains(&component) => return None,
            Direction::Undo => {
                let own = node.processes.iter().filter(|process| process.component == component);
                own.filter_map(Process::pod).find(|pod| *pod != original)?
            }
        };
        Some((component, pod))
    };
    let pods = planned.replaces.intersection(&planned.restarts).filter_map(outgoing).collect();
    Retired { pods, ..Retired::default() }
}
