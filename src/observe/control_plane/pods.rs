//! Lists the pods in `kube-system`, keeping only the mirror pods and the first few unhealthy pods.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::Seen;
use crate::cause;
use crate::cluster::api::{Mirror, items};
use crate::observe::local::Node;

const MOST_NAMED: usize = 10;
/// Time for a new pod to pull its image and start.
const STARTING: SignedDuration = SignedDuration::from_mins(2);
const RECENT: SignedDuration = SignedDuration::from_mins(10);
const MANY_RESTARTS: u64 = 3;

#[derive(Debug, Default)]
pub struct Pods {
    pub count: usize,
    pub troubled: usize,
    /// The first few unhealthy pods, each with its problem.
    pub named: Vec<String>,
    pub mirrors: Vec<PodView>,
}

#[derive(Debug)]
pub struct PodView {
    pub mirror: Mirror,
    /// Each container that is not running, with the reason.
    pub stopped: Vec<(String, String)>,
}

pub async fn observe(node: &Node) -> Seen<Pods> {
    let (mut pods, now) = (Pods::default(), node.env.now());
    let visit = |item: Value| pods.add(&item, now);
    let listed = node.api.clone()?.each("/api/v1/namespaces/kube-system/pods", visit).await;
    listed.map(|_| pods).map_err(|error| cause::chain(&error))
}

impl Pods {
    pub fn add(&mut self, item: &Value, now: Timestamp) {
        self.count += 1;
        if let Some(trouble) = trouble(item, now) {
            self.troubled += 1;
            let name = item["metadata"]["name"].as_str().unwrap_or_default();
            self.named.extend((self.troubled <= MOST_NAMED).then(|| format!("{name}: {trouble}")));
        }
        // Keep only control-plane mirror pods: every worker may have a static pod too.
        let mirror =
            Mirror::read(item).filter(|m| m.pod.containers.iter().any(|c| c.component.is_some()));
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

fn trouble(item: &Value, now: Timestamp) -> Option<String> {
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
        let count = container["restartCount"].as_u64().filter(|count| *count >= MANY_RESTARTS)?;
        within(&container["lastState"]["terminated"]["finishedAt"], RECENT)
            .then(|| format!("{count} restarts, the last within {RECENT:#}"))
    });
    let is_new = phase == "Pending" && within(&item["metadata"]["creationTimestamp"], STARTING);
    let waits = stopped(item)
        .map(|(_, reason)| reason)
        .next()
        .or((phase != "Running").then(|| phase.into()));
    restarts.or(waits.filter(|_| !is_new))
}
