//! Finds the terminated pods that may be deleted.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use crate::cause;
use crate::cluster::api::{Api, items};

/// By API group and kind, the controllers that have no further use for a pod once it has ended.
const DONE_WITH_ENDED_PODS: [(&str, &str); 4] = [
    ("", "ReplicationController"),
    ("apps", "DaemonSet"),
    ("apps", "ReplicaSet"),
    ("apps", "StatefulSet"),
];
const JOB: (&str, &str) = ("batch", "Job");

pub struct ExpiredPod {
    namespace: String,
    name: String,
    pub uid: String,
    /// The uids of the Jobs that own it.
    jobs: Vec<String>,
}

impl ExpiredPod {
    pub fn path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.namespace, self.name)
    }
}

impl fmt::Display for ExpiredPod {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// All are listed before any is deleted, since a paged list expires within minutes.
pub async fn expired(api: &Api, older_than: Duration) -> Result<Vec<ExpiredPod>, String> {
    let (mut pods, mut unfinished, now) = (Vec::new(), BTreeSet::new(), api.env.now());
    let list = async {
        for phase in ["Succeeded", "Failed"] {
            let path = format!("/api/v1/pods?fieldSelector=status.phase%3D{phase}");
            api.for_each_item(&path, |pod| pods.extend(as_expired(&pod, older_than, now))).await?;
        }
        // An unfinished Job counts its pods, and would rerun one that was deleted.
        let visit = |job: Value| {
            unfinished.extend((!is_finished(&job)).then(|| text(&job["metadata"]["uid"])))
        };
        api.for_each_item("/apis/batch/v1/jobs", visit).await
    };
    list.await.map_err(|error| cause::chain(&error))?;
    pods.retain(|pod| !pod.jobs.iter().any(|job| unfinished.contains(job)));
    Ok(pods)
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

/// An owner's API group and kind.
fn kind(owner: &Value) -> (&str, &str) {
    let version = owner["apiVersion"].as_str().unwrap_or_default();
    let group = version.split_once('/').map_or("", |(group, _)| group);
    (group, owner["kind"].as_str().unwrap_or_default())
}

fn is_finished(job: &Value) -> bool {
    items(&job["status"]["conditions"])
        .any(|c| c["status"] == "True" && (c["type"] == "Complete" || c["type"] == "Failed"))
}

/// A pod's age counts from the last thing that happened to it.
fn as_expired(pod: &Value, older_than: Duration, now: Timestamp) -> Option<ExpiredPod> {
    let (metadata, status) = (&pod["metadata"], &pod["status"]);
    let time = |value: &Value| value.as_str()?.parse::<Timestamp>().ok();
    let containers = ["initContainerStatuses", "containerStatuses"]
        .into_iter()
        .flat_map(|key| items(&status[key]));
    let ended = containers
        .filter_map(|container| time(&container["state"]["terminated"]["finishedAt"]))
        .max();
    // An old kubelet wipes an evicted pod's status, and only the apiserver notes when it did.
    let writes = items(&metadata["managedFields"]).map(|entry| &entry["time"]);
    let written = writes.chain([&metadata["creationTimestamp"]]).filter_map(time).max();
    let changed =
        items(&status["conditions"]).filter_map(|condition| time(&condition["lastTransitionTime"]));
    let last = changed.chain(ended.or(written)).max()?;
    let expired = (status["phase"] == "Succeeded" || status["phase"] == "Failed")
        && metadata["annotations"].get("kubernetes.io/config.mirror").is_none()
        && metadata["deletionTimestamp"].is_null()
        && last.checked_add(older_than).is_ok_and(|due| due <= now);
    let owners = || items(&metadata["ownerReferences"]);
    // Any other controller may count its pods, as a Job does, and cannot be asked if it is done.
    let known = |kind| kind == JOB || DONE_WITH_ENDED_PODS.contains(&kind);
    let jobs = owners().filter(|owner| kind(owner) == JOB);
    (expired && owners().map(kind).all(known)).then(|| ExpiredPod {
        namespace: text(&metadata["namespace"]),
        name: text(&metadata["name"]),
        uid: text(&metadata["uid"]),
        jobs: jobs.map(|owner| text(&owner["uid"])).collect(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn expires(change: impl FnOnce(&mut Value)) -> bool {
        let mut pod = json!({"metadata": {"creationTimestamp": "2026-12-01T00:00:00Z"}, "status": {"phase": "Failed"}});
        change(&mut pod);
        as_expired(&pod, Duration::from_secs(12 * 3600), "2026-12-25T12:00:00Z".parse().unwrap())
            .is_some()
    }

    #[test]
    fn age_counts_from_the_end_of_a_pod_and_not_from_its_start() {
        let ended = |at| {
            expires(|pod| {
                pod["status"]["containerStatuses"] =
                    json!([{"state": {"terminated": {"finishedAt": at}}}])
            })
        };
        assert_eq!(["2026-12-25T00:00:00Z", "2026-12-25T00:00:01Z"].map(ended), [true, false]);
        assert!(!expires(|pod| pod["status"]["conditions"] =
            json!([{"lastTransitionTime": "2026-12-25T11:00:00Z"}])));
    }

    #[test]
    fn an_old_pod_that_has_just_been_evicted_stays() {
        assert!(!expires(
            |pod| pod["metadata"]["managedFields"] = json!([{"time": "2026-12-25T11:59:00Z"}])
        ));
    }

    #[test]
    fn a_pod_stays_if_any_owner_may_still_count_it() {
        let owned_by = |owners: &[(&str, &str)]| {
            let owner =
                |(version, kind): &(&str, &str)| json!({"apiVersion": version, "kind": kind});
            expires(|pod| pod["metadata"]["ownerReferences"] = owners.iter().map(owner).collect())
        };
        let (replicas, workflow) =
            (("apps/v1", "ReplicaSet"), ("argoproj.io/v1alpha1", "Workflow"));
        assert!(owned_by(&[replicas]) && owned_by(&[("v1", "ReplicationController")]));
        assert!(!owned_by(&[workflow]) && !owned_by(&[replicas, workflow]));
        assert!(!owned_by(&[("batch.volcano.sh/v1alpha1", "Job")]));
    }

    #[test]
    fn running_mirror_and_terminating_pods_are_kept() {
        assert!(expires(|_| {}));
        assert!(!expires(|pod| pod["status"]["phase"] = "Running".into()));
        assert!(!expires(
            |pod| pod["metadata"]["annotations"] = json!({"kubernetes.io/config.mirror": "a"})
        ));
        assert!(!expires(
            |pod| pod["metadata"]["deletionTimestamp"] = "2026-12-02T00:00:00Z".into()
        ));
    }
}
