//! Before 1.25, a Job tracks its progress only through its pods. It repeats the work of any
//! finished pod that the controller-manager's garbage collection deletes.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::cause;
use crate::change::{Component, Flags, Guard};
use crate::checks::{Check, Verdict};
use crate::cluster::api::items;
use crate::host::process::Process;
use crate::manifest::image::version_in_tag;
use crate::observe::local::Node;
use crate::observe::proposal::running_version;
use crate::plan::Intended;

const FLAG: &str = "terminated-pod-gc-threshold";
const DEFAULT_THRESHOLD: usize = 12_500;
const JOB_TRACKING_SINCE: semver::Version = semver::Version::new(1, 25, 0);
const MAX_JOBS_LISTED: usize = 10;

#[derive(Default)]
struct Workloads {
    /// The creation time of each pod, and the uids of its owners.
    finished_pods: Vec<(String, Vec<String>)>,
    /// The name of each Job and the completions that it needs, by uid.
    unfinished_jobs: BTreeMap<String, (String, u64)>,
}

pub async fn check(node: &Node, intended: &Intended, process: Option<&Process>) -> Option<Check> {
    let component = Component::ControllerManager;
    // The running process has the real value where the manifest has a placeholder.
    let old = process.map_or_else(|| intended.old_pod.flags(component), |p| Flags::parse(&p.args));
    let threshold = lowered_threshold(&old, &intended.flags)?;
    let version = match version_in_tag(&intended.pod.container(component)?.image) {
        Some(tagged) => Ok(tagged),
        None => running_version(node).await,
    };
    if version.is_ok_and(|version| version >= JOB_TRACKING_SINCE) {
        return None;
    }
    Some(match Workloads::list(node).await {
        Ok(workloads) => workloads.check_threshold(threshold),
        Err(reason) => {
            let summary = format!("--{FLAG}={threshold} may delete pods that a Job still counts");
            let check = Check::guard(Guard::PodGc, summary).evidence([reason]);
            Check { verdict: Verdict::Unknown, ..check }.next("Let quorate list pods and Jobs.")
        }
    })
}

/// The new threshold, if it keeps fewer pods than the old one.
fn lowered_threshold(old: &Flags, new: &Flags) -> Option<usize> {
    let threshold = |flags: &Flags| match flags.last(FLAG).map(str::parse::<i64>) {
        None => Some(DEFAULT_THRESHOLD),
        // Collection is off at zero and below.
        Some(number) => number.ok()?.try_into().ok().filter(|threshold| *threshold > 0),
    };
    threshold(new).filter(|new| threshold(old).is_none_or(|old| *new < old))
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

impl Workloads {
    async fn list(node: &Node) -> Result<Self, String> {
        let (api, mut all) = (node.api.clone()?, Self::default());
        let list = async {
            api.for_each_item("/apis/batch/v1/jobs", |job| all.add_job(&job)).await?;
            for phase in ["Succeeded", "Failed"] {
                let path = format!("/api/v1/pods?fieldSelector=status.phase%3D{phase}");
                api.for_each_item(&path, |pod| all.add_pod(&pod)).await?;
            }
            Ok::<_, crate::cluster::Error>(())
        };
        list.await.map_err(|error| cause::chain(&error))?;
        Ok(all)
    }

    fn add_pod(&mut self, pod: &Value) {
        let owners = items(&pod["metadata"]["ownerReferences"]).map(|owner| text(&owner["uid"]));
        self.finished_pods.push((text(&pod["metadata"]["creationTimestamp"]), owners.collect()));
    }

    fn add_job(&mut self, job: &Value) {
        let mut states = items(&job["status"]["conditions"]).filter(|c| c["status"] == "True");
        if !states.any(|state| state["type"] == "Complete" || state["type"] == "Failed") {
            let [uid, namespace, name] =
                ["uid", "namespace", "name"].map(|k| text(&job["metadata"][k]));
            let completions = job["spec"]["completions"].as_u64().unwrap_or(1);
            self.unfinished_jobs.insert(uid, (format!("{namespace}/{name}"), completions));
        }
    }

    /// Garbage collection deletes the oldest pods first.
    fn check_threshold(mut self, threshold: usize) -> Check {
        self.finished_pods.sort();
        let excess = self.finished_pods.len().saturating_sub(threshold);
        let deleted = self.finished_pods[..excess].iter().flat_map(|(_, owners)| owners);
        let losers = BTreeSet::from_iter(deleted);
        let harmed = self.unfinished_jobs.iter().filter_map(|(uid, (name, completions))| {
            if losers.contains(uid) {
                return Some(format!("Job {name} would lose finished pods, and run them again"));
            }
            (*completions > threshold as u64).then(|| {
                format!("Job {name} needs {completions} finished pods, and would never complete")
            })
        });
        let harmed: Vec<_> = harmed.take(MAX_JOBS_LISTED).collect();
        if harmed.is_empty() {
            let summary =
                format!("{excess} finished pods will be deleted, and no Job still counts them");
            return Check::new(Guard::PodGc, Verdict::Pass, summary);
        }
        Check::guard(
            Guard::PodGc,
            format!("--{FLAG}={threshold} would delete pods that a Job still counts"),
        )
        .evidence(harmed)
        .next("Let those Jobs finish, or choose a higher threshold.")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_threshold_that_keeps_fewer_pods_is_checked() {
        let flags = |value: &str| {
            Flags::parse(&Vec::from_iter((!value.is_empty()).then(|| format!("--{FLAG}={value}"))))
        };
        for (old, new, checked) in [
            ("", "1000", Some(1000)),
            ("0", "", Some(12_500)),
            ("-1", "20000", Some(20_000)),
            ("100", "1000", None),
            ("100", "100", None),
            ("", "0", None),
        ] {
            assert_eq!(lowered_threshold(&flags(old), &flags(new)), checked, "{old} to {new}");
        }
    }

    /// Three finished pods, of which the second oldest is the Job's.
    fn verdict(threshold: usize, completions: u64, state: &str) -> Verdict {
        let mut workloads = Workloads::default();
        for (day, owner) in [(3, "other"), (1, "other"), (2, "job")] {
            workloads.add_pod(&json!({"metadata": {
                "creationTimestamp": format!("2026-01-0{day}T00:00:00Z"),
                "ownerReferences": [{"uid": owner}],
            }}));
        }
        workloads.add_job(&json!({
            "metadata": {"uid": "job"},
            "spec": {"completions": completions},
            "status": {"conditions": [{"type": state, "status": "True"}]},
        }));
        workloads.check_threshold(threshold).verdict
    }

    #[test]
    fn a_threshold_is_refused_only_if_it_reaches_the_pods_of_an_unfinished_job() {
        assert_eq!(verdict(1, 1, "Suspended"), Verdict::Fail);
        assert_eq!(verdict(2, 1, "Suspended"), Verdict::Pass);
        assert_eq!(verdict(1, 1, "Complete"), Verdict::Pass);
    }

    #[test]
    fn a_job_that_needs_more_pods_than_are_kept_is_refused_before_it_loses_any() {
        assert_eq!([5, 6].map(|needs| verdict(5, needs, "")), [Verdict::Pass, Verdict::Fail]);
    }
}
