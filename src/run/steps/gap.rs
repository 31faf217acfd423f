//! The quick way to replace a controller-manager or scheduler: its manifest is set aside until the
//! old pod has ended. No rollback, revert or repair takes this short cut.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tokio::net::TcpStream;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::Live;
use crate::change::Component;
use crate::health::election::{Evidence, Leadership};
use crate::health::local::{Node, bind_address, secure_port};
use crate::host::aside::Aside;
use crate::host::process::Process;
use crate::manifest::Pod;
use crate::plan::FileEdit;
use crate::profile::Gap;
use crate::run::event::{Direction, Fault};
use crate::run::goal::Goal;
use crate::run::journal::Run;

/// Longer than this, and the gap has gained nothing.
const LONGEST_EXIT: Duration = Duration::from_secs(10);
/// How long a lease is kept for a new process that may never come up.
const LONGEST_START: Duration = Duration::from_secs(5);

pub(super) fn components(edits: &[FileEdit]) -> Vec<Component> {
    let pods = edits.iter().flat_map(|edit| Pod::parse(&edit.before));
    pods.flat_map(|pod| pod.containers).filter_map(|container| container.component).collect()
}

fn outgoing<'a>(node: &'a Node, edits: &[FileEdit]) -> Vec<&'a Process> {
    let components = components(edits);
    node.processes.iter().filter(|process| components.contains(&process.component)).collect()
}

impl<'a> Live<'a> {
    pub(super) fn gap_for(&self, run: &Run, edits: &[FileEdit]) -> Option<&'a Gap> {
        let (profile, components, start) = (self.profile(), components(edits), &run.start);
        let is_plain = |edit: &FileEdit| {
            edit.path.parent() == Some(&profile.manifests) && !edit.path.is_symlink()
        };
        profile.gap.as_ref().filter(|gap| {
            run.state.direction == Direction::Forward
                && matches!(start.goal, Goal::Apply(_))
                && start.inherits.is_empty()
                && start.consent.break_glass.is_none()
                && profile.restart.is_none()
                && !components.is_empty()
                && components.iter().all(|component| gap.components.contains(component))
                && edits.iter().all(is_plain)
        })
    }

    /// Asked early, since nothing slow may come between the last look at the lock and the write.
    pub(super) async fn leases_to_release(&self, run: &Run, edits: &[FileEdit]) -> Vec<Leadership> {
        let mut leases = Vec::new();
        if self.gap_for(run, edits).is_some_and(|gap| gap.release_lease) {
            let node = self.master.node().await;
            for component in components(edits) {
                leases.extend(node.leadership(component, Evidence::Metrics).await);
            }
        }
        leases
    }

    pub(super) async fn write_across(
        &self,
        gap: &Gap,
        node: &Node,
        edits: &[FileEdit],
        leases: &[Leadership],
    ) -> Result<(), Fault> {
        let asides: Vec<_> =
            edits.iter().map(|edit| Aside::take(&edit.path)).collect::<Result<_, _>>()?;
        if self.await_exit(&outgoing(node, edits)).await {
            sleep(gap.pause).await;
        }
        let mut pairs = asides.into_iter().zip(edits);
        pairs.try_for_each(|(aside, edit)| aside.replace(&edit.before, &edit.after))?;
        // The run goes on meanwhile, so that a crash is still seen at once.
        for old in leases {
            spawn_local(pass_to_successor(self.master.node().await, old.clone()));
        }
        Ok(())
    }

    /// Whether they have all gone in time.
    async fn await_exit(&self, outgoing: &[&Process]) -> bool {
        let began = Instant::now();
        self.voice.detail("waiting for the old pod to end");
        while outgoing.iter().any(|process| process.is_alive()) {
            if began.elapsed() >= LONGEST_EXIT.min(self.timeouts().kubelet) {
                return false;
            }
            sleep(Duration::from_millis(50)).await;
        }
        true
    }
}

/// A standby asks for the lease every few seconds, and a starting process asks at once, moments after
/// it has opened its port. Freed at just that time, the lease goes to the new process, which is then
/// proven as a leader with no further restart.
async fn pass_to_successor(node: Node, old: Leadership) {
    let component = old.process.component;
    let flags = node.live.flags(component);
    let server = SocketAddr::new(bind_address(&flags), secure_port(component, &flags));
    let listens = async {
        while TcpStream::connect(server).await.is_err() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    let _ = timeout(LONGEST_START, listens).await;
    old.release(&node).await;
}
