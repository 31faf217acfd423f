//! Lists the pods in `kube-system`, keeping only the mirror pods and the first few unhealthy pods.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::QueryResult;
use crate::cause;
use crate::cluster::api::{MirrorPod, items};
use crate::observe::local::Node;

const MAX_LISTED_PODS: usize = 10;
/// Time for a new pod to pull its image and start.
const POD_START_TIMEOUT: SignedDuration = SignedDuration::from_mins(2);
const RECENT_RESTART_WINDOW: SignedDuration = SignedDuration::from_mins(10);
const RESTART_THRESHOLD: u64 = 3;

#[derive(Debug, Default)]
pub struct Pods {
    pub count: usize,
    pub unhealthy_count: usize,
    /// The first few unhealthy pods, each with its problem.
    pub unhealthy: Vec<String>,
    pub mirrors: Vec<PodView>,
}

#[derive(Debug)]
pub struct PodView {
    pub mirror: MirrorPod,
    /// Each container that is not running, with the reason.
    pub stopped: Vec<(String, String)>,
}

pub async fn observe(node: &Node) -> QueryResult<Pods> {
    let (mut pods, now) = (Pods::default(), node.env.now());
    let visit = |item: Value| pods.add(&item, now);
    let listed =
        node.api.clone()?.for_each_item("/api/v1/namespaces/kube-system/pods", visit).await;
    listed.map(|_| pods).map_err(|error| cause::chain(&error))
}

impl Pods {
    pub fn add(&mut self, item: &Value, now: Timestamp) {
        self.count += 1;
        if let Some(trouble) = pod_problem(item, now) {
            self.unhealthy_count += 1;
            let name = item["metadata"]["name"].as_str().unwrap_or_default();
            self.unhealthy.extend(
                (self.unhealthy_count <= MAX_LISTED_PODS).then(|| format!("{name}: {trouble}")),
            );
        }
        // Keep only control-plane mirror pods: every worker may have a static pod too.
        let mirror = MirrorPod::read(item)
            .filter(|m| m.pod.containers.iter().any(|c| c.component.is_some()));
        self.mirrors
            .extend(mirror.map(|mirror| PodView { mirror, stopped: stopped(item).collect() }));
    }
}

fn stopped(item: &Value) -> impl Iterator<Item = (String, String)> {
    items(&item["status"]["containerStatuses"]).filter_map(|container| {
        let state = container["state"].get("waiting").or(container["state"].get("terminated"))?;
        Some((
            container["name"].as_str()?.into(),
            state["reason"].as_str().unwrap_or("stopped").into(),
        ))
    })
}

fn pod_problem(item: &Value, now: Timestamp) -> Option<String> {
    let within = |time: &Value, span| {
        time.as_str()
            .and_then(|time| time.parse().ok())
            .is_some_and(|time| now.duration_since(time) < span)
    };
    let phase = item["status"]["phase"].as_str().unwrap_or("Unknown");
    if phase == "Succeeded" || item["metadata"].get("deletionTimestamp").is_some() {
        return None;
    }
    let restarts = items(&item["status"]["containerStatuses"]).find_map(|container| {
        let count =
            container["restartCount"].as_u64().filter(|count| *count >= RESTART_THRESHOLD)?;
        within(&container["lastState"]["terminated"]["finishedAt"], RECENT_RESTART_WINDOW)
            .then(|| format!("{count} restarts, the last within {RECENT_RESTART_WINDOW:#}"))
    });
    let is_new =
        phase == "Pending" && within(&item["metadata"]["creationTimestamp"], POD_START_TIMEOUT);
    let waits = stopped(item)
        .map(|(_, reason)| reason)
        .next()
        .or((phase != "Running").then(|| phase.into()));
    restarts.or(waits.filter(|_| !is_new))
}
