//! Giving up on a restart that cannot succeed, long before its time-out.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use jiff::Timestamp;
use regex_lite::Regex;
use tokio::time::Instant;

use super::stall::{Sample, StallDetector};
use super::unhealthy_fault;
use crate::change::Component;
use crate::host::kubelet::{self, PodStartError};
use crate::host::{files, logs};
use crate::observe::local::{ComponentStatus, Node};
use crate::pattern;
use crate::plan::dependencies;
use crate::protocol::run::event::{Culprit, Direction, Fault};
use crate::protocol::run::state::State;

/// Reading the kubelet's log spawns a process, so it is not done at every poll.
const KUBELET_LOG_INTERVAL: Duration = Duration::from_secs(2);
/// The kubelet retries a failed start within this time.
const KUBELET_RETRY_TIMEOUT: Duration = Duration::from_secs(12);

/// Applies only going forward: a rollback has no fallback, so it never gives up early.
pub(super) struct EarlyFailure {
    kubelet: String,
    log_read_at: Instant,
    stalls: BTreeMap<Component, StallDetector>,
    not_started_since: BTreeMap<Component, Instant>,
}

impl EarlyFailure {
    pub fn new(kubelet: &str) -> Self {
        Self {
            kubelet: kubelet.into(),
            log_read_at: Instant::now(),
            stalls: BTreeMap::new(),
            not_started_since: BTreeMap::new(),
        }
    }

    pub async fn poll(
        &mut self,
        state: &State,
        node: &Node,
        statuses: &BTreeMap<Component, ComponentStatus>,
    ) -> Result<(), Fault> {
        if state.direction == Direction::Undo {
            return Ok(());
        }
        for (&component, status) in statuses {
            // Without etcd, a repaired component is not expected to become ready.
            let sample =
                if state.unlocked { None } else { unready_sample(node, component, status).await };
            if let Some(how) = self.stalls.entry(component).or_default().observe(sample) {
                let excerpt =
                    logged_error(node, component, state.written_at).await.unwrap_or_default();
                return Err(unhealthy_fault(format!("{component} {how}{excerpt}"))
                    .blaming(Culprit::Process(component)));
            }
        }
        self.not_started_since.retain(|c, _| statuses.get(c).is_some_and(|s| s.process.is_none()));
        let missing = statuses.iter().filter(|(_, status)| status.process.is_none());
        let missing: Vec<_> = missing.map(|(component, _)| *component).collect();
        if missing.is_empty() || self.log_read_at.elapsed() < KUBELET_LOG_INTERVAL {
            return Ok(());
        }
        let log = kubelet::log_since(node.env.exec, &self.kubelet, state.written_at).await;
        self.log_read_at = Instant::now();
        missing
            .into_iter()
            .try_for_each(|component| self.check_kubelet_log(state, node, component, &log))
    }

    fn check_kubelet_log(
        &mut self,
        state: &State,
        node: &Node,
        component: Component,
        log: &str,
    ) -> Result<(), Fault> {
        let source = node
            .live_manifests
            .sources
            .iter()
            .find(|source| source.pod.container(component).is_some());
        // A pod's log directory ends in its uid.
        let outgoing = state.outgoing.get(&component).and_then(|logs| logs.rsplit('_').next());
        match source.and_then(|it| {
            kubelet::pod_start_error(
                log,
                &it.path,
                (&it.pod, &node.live_manifests.node_name(node.env)),
                outgoing,
            )
        }) {
            Some(PodStartError::Rejected(why)) => Err(unhealthy_fault(format!(
                "the kubelet rejects the new pod of {component}: {why}"
            ))),
            Some(PodStartError::NotStarted(why)) => {
                let since = self.not_started_since.entry(component).or_insert_with(Instant::now);
                match since.elapsed() >= KUBELET_RETRY_TIMEOUT {
                    true => {
                        Err(unhealthy_fault(format!("the kubelet cannot start {component}: {why}")))
                    }
                    false => Ok(()),
                }
            }
            None => Ok(()),
        }
    }
}

async fn unready_sample(
    node: &Node,
    component: Component,
    status: &ComponentStatus,
) -> Option<Sample> {
    let (process, reason) = (status.process.as_ref()?, status.health.clone().err()?);
    let reason = match component {
        Component::Etcd if fails_handshakes(node).await => {
            "it rejects its peers' certificates, or they reject its certificate".into()
        }
        _ => reason,
    };
    for needed in dependencies(component).iter().filter(|needed| node.components().contains(needed))
    {
        node.component_status(*needed).await.health.ok()?;
    }
    Some(Sample {
        at: Instant::now(),
        process: process.identity,
        reason,
        cpu_time: process.cpu_time()?,
        bytes_read: process.bytes_read()?,
    })
}

/// Whether etcd's log shows failed TLS handshakes. Such a member is busy retrying them, so it does
/// not look idle, and it gives its clients no reason.
async fn fails_handshakes(node: &Node) -> bool {
    static FAILED: LazyLock<Regex> = LazyLock::new(|| {
        pattern(r"(rejected connection|prober detected|could not connect).*(certificate|x509)")
    });
    let Some((pod, container)) = node.live_manifests.find(Component::Etcd) else { return false };
    let newest = logs::attempts(node.env, pod, container).await.pop();
    let log =
        newest.and_then(|attempt| files::tail(node.env.fs, &attempt.log).ok()).unwrap_or_default();
    log.lines().rev().take(50).any(|line| FAILED.is_match(line))
}

/// The error in the running container's log, and the log's path, as lines to append to a message.
async fn logged_error(node: &Node, component: Component, since: Timestamp) -> Option<String> {
    let (pod, container) = node.live_manifests.find(component)?;
    let newest = logs::attempts(node.env, pod, container).await.pop()?.log;
    let (excerpt, log) =
        logs::exit_reason(node.env, pod, container, since, |attempt| attempt.log == newest).await?;
    let excerpt =
        if logs::is_routine(&excerpt) { String::new() } else { format!("\nIt says: {excerpt}") };
    Some(format!("{excerpt}\nIts log is {}.", log.display()))
}
