//! Ending an outgoing apiserver as soon as it has nothing left but watches.

use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep};

use super::{Executor, TICK};
use crate::change::{Component, Flags};
use crate::cluster::http::PATIENCE;
use crate::observe::local::{bind_address, secure_port};
use crate::observe::open_requests::time_to_finish;
use crate::ports::Signal;

/// A task that kills the old apiserver. It acts only once something else has told the process to
/// stop, and is cancelled when dropped.
pub(super) struct EarlyEnd(JoinHandle<()>);

impl Drop for EarlyEnd {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Executor<'_> {
    /// Must be called before the apiserver is told to stop, since it serves no metrics afterwards.
    pub(super) async fn end_apiserver_early(&mut self) {
        self.early_end = self.early_end().await.or(self.early_end.take());
    }

    async fn early_end(&self) -> Option<EarlyEnd> {
        let (node, component) = (self.master.node().await, Component::Apiserver);
        let process = node.processes.iter().find(|process| process.component == component)?.clone();
        let (flags, grace) = (Flags::parse(&process.args), node.live.find(component)?.0.grace());
        let port = (bind_address(&flags), secure_port(component, &flags)).into();
        let url = format!("https://{port}/metrics");
        let metrics = node.api.ok()?.http.get(&url, &[], PATIENCE).await.ok()?;
        let needed = time_to_finish(&flags, &metrics.body, process.age, grace)?;
        process.listens_on(port).then_some(())?;
        Some(EarlyEnd(spawn_local(async move {
            let mut closed_at = None;
            while process.is_alive() {
                sleep(TICK).await;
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
