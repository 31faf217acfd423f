//! Refuses kubelet settings that could not be proven, or that would evict the node's pods. A
//! kubelet that starts admits every pod again, and ignores disruption budgets for those that no
//! longer fit.

use serde_json::Value;

use crate::cause;
use crate::change::{Component, Guard, quantity};
use crate::checks::{Check, CheckId, Verdict};
use crate::cluster::api::{NodeView, Workload, items};
use crate::host::eviction;
use crate::observe::local::Node;
use crate::plan::{Intended, Plan};

const RESOURCES: [&str; 3] = ["pods", "cpu", "memory"];

pub async fn checks(node: &Node, plan: &Plan, intended: &Intended) -> Vec<Check> {
    let is_running = node.processes.iter().any(|process| process.component == Component::Kubelet);
    let Some([old, new]) = intended.launches.as_ref().filter(|_| is_running) else { return vec![] };
    let mut checks = Vec::new();
    if old.config != new.config
        && let Err(reason) = node.kubelet_config().await
    {
        let summary = "the kubelet's /configz cannot be read, so its new settings cannot be proven";
        checks.push(Check::guard(Guard::Clients, summary).evidence([reason]));
    }
    if let Ok((api, own)) = node.own_node().await
        && let Err(error) = api.lease("kube-node-lease", &own.name).await
    {
        let summary = "the kubelet's lease cannot be read, so its restart could not be proven";
        checks.push(
            Check::new(CheckId::Node, Verdict::Unknown, summary).evidence([cause::chain(&error)]),
        );
    }
    checks.extend(super::eviction::check(node, [&old.config, &new.config]).await);
    let room = check_room(node, [&old.config, &new.config], plan.drains).await;
    checks.extend(room.unwrap_or_else(|reason| {
        let summary = "the node's pods cannot be counted";
        Some(Check::new(CheckId::Pods, Verdict::Unknown, summary).evidence([reason]))
    }));
    checks
}

async fn check_room(
    node: &Node,
    configs: [&Value; 2],
    drains: bool,
) -> Result<Option<Check>, String> {
    let any = NodeView {
        cpu_millicores: Some(1 << 40),
        memory_bytes: Some(1 << 60),
        ..NodeView::default()
    };
    let [old, new] = configs.map(|config| allocatable(config, &any));
    if old.iter().zip(new).all(|(old, new)| *old <= new)
        && configs[1]["podsPerCore"] == configs[0]["podsPerCore"]
    {
        return Ok(None);
    }
    let ((api, own), mut used) = (node.own_node().await?, [0; 3]);
    let path = format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", own.name);
    let count = |pod: Value| {
        let has_ended = matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
        if !(has_ended || drains && Workload::read(&pod).is_some()) {
            used.iter_mut().zip(requests(&pod)).for_each(|(sum, own)| *sum += own);
        }
    };
    api.for_each_item(&path, count).await.map_err(|error| cause::chain(&error))?;
    let [old, new] = configs.map(|config| allocatable(config, &own));
    let short = (0..RESOURCES.len()).find(|at| used[*at] > new[*at] && new[*at] < old[*at]);
    Ok(short.map(|at| {
        let (resource, unit) = (RESOURCES[at], ["", "m", " bytes"][at]);
        let summary = format!(
            "the pods on {} would no longer fit, and the kubelet would evict some",
            own.name
        );
        Check::new(CheckId::Pods, Verdict::Fail, summary)
            .evidence([format!(
                "{resource}: they need {}{unit}, and would have {}{unit}",
                used[at], new[at]
            )])
            .next("Move pods off this master first, or leave them more room.")
    }))
}

/// In the order of `RESOURCES`: a count, millicores and bytes.
fn requests(pod: &Value) -> [u128; 3] {
    let of = |name: &str| {
        let each =
            |list| items(&pod["spec"][list]).map(|it| amount(&it["resources"]["requests"][name]));
        each("containers").sum::<u128>().max(each("initContainers").max().unwrap_or(0))
    };
    [1, of("cpu"), of("memory") / 1000]
}

fn allocatable(config: &Value, node: &NodeView) -> [u128; 3] {
    let (cpu, memory) = (node.cpu_millicores.unwrap_or(0), node.memory_bytes.unwrap_or(0));
    let count = |name: &str| config[name].as_u64().filter(|it| *it > 0).map(u128::from);
    let per_core = count("podsPerCore").map_or(u128::MAX, |pods| pods * cpu / 1000);
    let reserved = |name: &str| {
        amount(&config["kubeReserved"][name]) + amount(&config["systemReserved"][name])
    };
    let cpus = config["reservedSystemCPUs"].as_str().filter(|it| !it.is_empty()).map(|list| {
        let ranges = list.split(',').map(|range| range.split_once('-').unwrap_or((range, range)));
        let ends = ranges
            .filter_map(|(a, b)| a.trim().parse::<u128>().ok().zip(b.trim().parse::<u128>().ok()));
        ends.map(|(first, last)| 1000 * (1 + last.saturating_sub(first))).sum()
    });
    let threshold = config["evictionHard"]["memory.available"].as_str();
    let threshold = threshold.map_or(0, |it| eviction::absolute(it, memory as f64) as u128);
    [
        count("maxPods").unwrap_or(110).min(per_core),
        cpu.saturating_sub(cpus.unwrap_or_else(|| reserved("cpu"))),
        memory.saturating_sub(reserved("memory") / 1000 + threshold),
    ]
}

/// In thousandths.
fn amount(value: &Value) -> u128 {
    value.as_str().and_then(quantity).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn reservations_and_the_eviction_threshold_come_off_what_pods_can_have() {
        let node = NodeView {
            cpu_millicores: Some(4000),
            memory_bytes: Some(1000),
            ..NodeView::default()
        };
        for (config, expected) in [
            (json!({}), [110, 4000, 1000]),
            (json!({"maxPods": 200, "podsPerCore": 10}), [40, 4000, 1000]),
            (
                json!({"kubeReserved": {"cpu": "500m", "memory": "100"}, "systemReserved": {"cpu": "1"}}),
                [110, 2500, 900],
            ),
            (
                json!({"reservedSystemCPUs": "0-1,3", "kubeReserved": {"cpu": "1"}}),
                [110, 1000, 1000],
            ),
            (json!({"evictionHard": {"memory.available": "5%"}}), [110, 4000, 950]),
            (json!({"evictionHard": {"memory.available": "100%"}}), [110, 4000, 1000]),
        ] {
            assert_eq!(allocatable(&config, &node), expected, "{config}");
        }
    }
}
