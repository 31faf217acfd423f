//! Ending an outgoing apiserver as soon as it has nothing left but watches.

use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep};

use super::{Executor, POLL_INTERVAL};
use crate::change::{Component, Flags};
use crate::cluster::http::REQUEST_TIMEOUT;
use crate::observe::local::{bind_address, secure_port};
use crate::observe::open_requests::time_to_finish;
use crate::ports::Signal;

/// A task that kills the old apiserver. It acts only once something else has told the process to
/// stop, and is cancelled when dropped.
pub(super) struct ApiserverKiller(JoinHandle<()>);

impl Drop for ApiserverKiller {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Executor<'_> {
    /// Must be called before the apiserver is told to stop, since it serves no metrics afterwards.
    pub(super) async fn arm_apiserver_killer(&mut self) {
        self.apiserver_killer =
            self.spawn_apiserver_killer().await.or(self.apiserver_killer.take());
    }

    async fn spawn_apiserver_killer(&self) -> Option<ApiserverKiller> {
        let (node, component) = (self.master.node().await, Component::Apiserver);
        let process = node.processes.iter().find(|process| process.component == component)?.clone();
        let (flags, grace) = (
            Flags::parse(&process.args),
            node.live_manifests.find(component)?.0.termination_grace_period(),
        );
        let port = (bind_address(&flags), secure_port(component, &flags)).into();
        let url = format!("https://{port}/metrics");
        let metrics = node.api.ok()?.http.get(&url, &[], REQUEST_TIMEOUT).await.ok()?;
        let needed = time_to_finish(&flags, &metrics.body, process.age, grace)?;
        process.listens_on(port).then_some(())?;
        Some(ApiserverKiller(spawn_local(async move {
            let mut closed_at = None;
            while process.is_alive() {
                sleep(POLL_INTERVAL).await;
                if process.listens_on(port) {
                    closed_at = None;
                } else if closed_at.get_or_insert_with(Instant::now).elapsed() >= needed {
                    tracing::info!("ending the old {component}, which has only watches left");
                    return process.signal(Signal::SIGKILL);
                }
            }
        })))
    }
}
