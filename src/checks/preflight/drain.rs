//! Checks what a drain of this master's Node would lose, and what would block it.

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::change::Guard;
use crate::checks::{Check, CheckId, Verdict};
use crate::cluster::api::{Api, Workload};
use crate::observe::local::Node;
use crate::{cause, list};

const MAX_CONCURRENT_EVICTIONS: usize = 8;

/// Unless the drain is `required`, these checks only warn: the run goes ahead even if the drain is
/// blocked, or does not drain at all.
pub async fn checks(node: &Node, required: bool) -> Vec<Check> {
    let inspect_pods = async {
        let (api, own) = node.own_node().await?;
        let pods = api.workloads(&own.name).await.map_err(|error| cause::chain(&error))?;
        // The pods evicted from the previous master may still be starting.
        let budget = try_evict(&api, &pods, true).await?;
        let budget = budget.map(|check| Check { verdict: Verdict::Unknown, ..check });
        let checks: Vec<_> = check_pod_losses(&pods).chain(budget).collect();
        let summary =
            format!("{} has {} pods to evict, and all can be evicted", own.name, pods.len());
        Ok(if checks.is_empty() {
            vec![Check::new(CheckId::Drain, Verdict::Pass, summary)]
        } else {
            checks
        })
    };
    let mut checks = inspect_pods.await.unwrap_or_else(|reason: String| {
        let check =
            Check::new(CheckId::Drain, Verdict::Unknown, "the node's pods cannot be checked");
        vec![check.evidence(reason.lines().map(Into::into))]
    });
    for check in checks.iter_mut().filter(|check| check.blocks() && !required) {
        check.verdict = Verdict::Warn;
    }
    checks
}

/// Refuses to lose emptyDir data or pods that have no controller, as `kubectl drain` does.
pub fn check_pod_losses(pods: &[Workload]) -> impl Iterator<Item = Check> {
    let named = |loses: fn(&Workload) -> bool| {
        Some(list(pods.iter().filter(|pod| !pod.is_terminating && loses(pod))))
            .filter(|it| !it.is_empty())
    };
    let data = named(|pod| pod.has_empty_dir).map(|pods| {
        Check::guard(Guard::EmptyDir, format!("a drain would discard the emptyDir data of {pods}"))
            .next("Save what is needed, and delete those pods.")
    });
    let bare = named(|pod| !pod.has_controller).map(|pods| {
        Check::guard(
            Guard::UnmanagedPods,
            format!("no controller would start {pods} again after a drain"),
        )
        .next("Start those pods on another node, and delete them here.")
    });
    data.into_iter().chain(bare)
}

/// Evicts the pods, or with `dry_run` only asks whether it could. The returned check names the pods
/// whose eviction was refused.
pub async fn try_evict(
    api: &Api,
    pods: &[Workload],
    dry_run: bool,
) -> Result<Option<Check>, String> {
    let staying: Vec<_> = pods.iter().filter(|pod| !pod.is_terminating).collect();
    let answers = stream::iter(&staying)
        .map(|pod| api.evict(pod, dry_run))
        .buffered(MAX_CONCURRENT_EVICTIONS);
    let answers: Vec<_> = answers.try_collect().await.map_err(|error| cause::chain(&error))?;
    let refused =
        staying.iter().zip(answers).filter_map(|(pod, answer)| Some((pod, answer.err()?)));
    let (pods, reasons): (Vec<&Workload>, Vec<_>) =
        refused.map(|(pod, why)| (*pod, format!("{pod}: {why}"))).unzip();
    Ok((!pods.is_empty()).then(|| {
        Check::guard(Guard::DisruptionBudget, format!("{} may not be evicted", list(pods)))
            .evidence(reasons)
            .next(
                "Make room for another replica on another node, or loosen the PodDisruptionBudget.",
            )
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn guards(owner: Option<&str>, extra: Value) -> Option<Vec<Guard>> {
        let owners = Vec::from_iter(owner.map(|kind| json!({"kind": kind, "controller": true})));
        let mut pod = json!({"metadata": {"ownerReferences": owners}, "spec": {}});
        for (pointer, value) in extra.as_object().unwrap() {
            let (part, key) = pointer.split_once('.').unwrap();
            pod[part][key] = value.clone();
        }
        Some(check_pod_losses(&[Workload::read(&pod)?]).filter_map(|check| check.guard).collect())
    }

    #[test]
    fn a_drain_is_refused_for_empty_dir_data_and_pods_without_a_controller() {
        let scratch = json!({"spec.volumes": [{"emptyDir": {}}]});
        assert_eq!(guards(Some("ReplicaSet"), json!({})), Some(vec![]));
        assert_eq!(guards(Some("Job"), scratch.clone()), Some(vec![Guard::EmptyDir]));
        assert_eq!(guards(None, json!({})), Some(vec![Guard::UnmanagedPods]));
        assert_eq!(guards(None, json!({"metadata.deletionTimestamp": "now"})), Some(vec![]));
        assert_eq!(guards(Some("DaemonSet"), scratch), None);
    }

    #[test]
    fn static_and_finished_pods_are_left_alone() {
        let mirror = json!({"metadata.annotations": {"kubernetes.io/config.mirror": "a"}});
        assert_eq!(guards(Some("Node"), mirror), None);
        assert_eq!(guards(None, json!({"status.phase": "Succeeded"})), None);
    }
}
