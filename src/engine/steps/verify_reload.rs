//! Proving that the apiserver has loaded a file without a restart.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Executor, POLL_INTERVAL, format_duration, unhealthy_fault};
use crate::change::Component::Apiserver;
use crate::host::{files, logs};
use crate::journal::run::Run;
use crate::observe::local::Node;
use crate::observe::reload::{LoadState, load_state};
use crate::plan::Reload;
use crate::protocol::run::event::{Direction, Fault, Planned};

/// The apiserver looks once a minute, and may then wait as long for a new OIDC issuer.
const RELOAD_TIMEOUT: Duration = Duration::from_secs(150);

impl Executor<'_> {
    /// A rejected file fails the run at once, because the apiserver would die of it at its next
    /// restart.
    pub(super) async fn await_reloads(&self, run: &Run, planned: &Planned) -> Result<(), Fault> {
        let (began, is_undoing) = (Instant::now(), run.state.direction == Direction::Undo);
        for file in &planned.reloads {
            let path = file.path.display();
            loop {
                let node = self.master.node().await;
                let reason = match load_state(&node, file).await {
                    Ok((LoadState::Loaded, _)) => break,
                    // If it never took the new file, it may skip the old one as unchanged, and
                    // its last try of the new one may fail only now.
                    Ok((_, it)) if is_undoing && it.last_success < Some(run.start.at) => break,
                    Ok((LoadState::Rejected, _)) if !is_undoing => {
                        let words = complaint(&node, file).await.unwrap_or_default();
                        return Err(unhealthy_fault(format!("{Apiserver} rejects {path}{words}")));
                    }
                    Ok(_) => format!("{Apiserver} has not loaded {path}"),
                    Err(reason) => format!("{Apiserver} has not loaded {path}: {reason}"),
                };
                if began.elapsed() >= RELOAD_TIMEOUT {
                    return Err(unhealthy_fault(format!(
                        "after {}, {reason}",
                        format_duration(RELOAD_TIMEOUT)
                    )));
                }
                self.log.detail(&reason);
                sleep(POLL_INTERVAL * 4).await;
            }
        }
        Ok(())
    }
}

/// The apiserver's last error about the file, as the end of a message.
async fn complaint(node: &Node, file: &Reload) -> Option<String> {
    let (pod, container) = node.live_manifests.find(Apiserver)?;
    let log = files::tail(node.env.fs, &logs::attempts(node.env, pod, container).await.pop()?.log)
        .ok()?;
    let about =
        crate::pattern(&format!(r"E\d{{4}} .*?\] (.*(?i:{} config|reloading).*)", file.kind));
    let line = log.lines().rev().find_map(|line| Some(about.captures(line)?.get(1)?.as_str()))?;
    Some(format!(": {}", logs::error_line(&[line])?))
}
