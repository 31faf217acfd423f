//! Refuses an eviction threshold that the node is past already. The kubelet would evict its pods,
//! whatever their budgets, and the Node would stay Ready.

use serde_json::Value;

use crate::cause;
use crate::checks::{Check, CheckId, Verdict};
use crate::host::eviction::absolute;
use crate::observe::local::Node;

const KINDS: [&str; 2] = ["evictionHard", "evictionSoft"];

/// `configs` are the kubelet's old and new ones.
pub async fn check(node: &Node, configs: [&Value; 2]) -> Option<Check> {
    new_thresholds(configs).next()?;
    let usage = async {
        let (api, own) = node.own_node().await?;
        api.node_usage(&own.name).await.map_err(|error| cause::chain(&error))
    };
    match usage.await {
        Ok(usage) => judge(configs, &usage),
        Err(reason) => {
            let summary = "the kubelet does not report how full the node is";
            Some(Check::new(CheckId::Pods, Verdict::Unknown, summary).evidence([reason]))
        }
    }
}

/// Each as its kind, its signal and its amount.
fn new_thresholds([old, new]: [&Value; 2]) -> impl Iterator<Item = [&str; 3]> {
    KINDS.into_iter().flat_map(move |kind| {
        let signals = new[kind].as_object().into_iter().flatten();
        let changed = signals.filter(move |(signal, amount)| old[kind][signal] != **amount);
        changed.filter_map(move |(signal, amount)| Some([kind, signal, amount.as_str()?]))
    })
}

fn judge(configs: [&Value; 2], usage: &Value) -> Option<Check> {
    let passed = new_thresholds(configs).filter_map(|[kind, signal, amount]| {
        let [free, size] = free_and_size(usage, signal)?;
        let old = configs[0][kind][signal].as_str().map_or(0.0, |it| absolute(it, size));
        let new = absolute(amount, size);
        let percent = 100.0 * free / size;
        (new > free && new > old)
            .then(|| format!("{kind}.{signal} would be {amount}, and {percent:.0}% is free"))
    });
    let passed = Vec::from_iter(passed);
    (!passed.is_empty()).then(|| {
        Check::new(CheckId::Pods, Verdict::Fail, "the kubelet would start to evict pods")
            .evidence(passed)
            .next("A threshold is the amount that must stay free.")
    })
}

fn free_and_size(usage: &Value, signal: &str) -> Option<[f64; 2]> {
    let (resource, measure) = signal.split_once('.')?;
    let pair = |part: &Value, [a, b]: [&str; 2]| part[a].as_f64().zip(part[b].as_f64());
    let disk = match resource {
        "memory" => {
            let (free, used) = pair(&usage["memory"], ["availableBytes", "workingSetBytes"])?;
            return Some([free, free + used]);
        }
        "pid" => {
            let (size, used) = pair(&usage["rlimit"], ["maxpid", "curproc"])?;
            return Some([size - used, size]);
        }
        "nodefs" => &usage["fs"],
        "imagefs" => &usage["runtime"]["imageFs"],
        _ => return None,
    };
    let is_inodes = measure == "inodesFree";
    let keys =
        if is_inodes { ["inodesFree", "inodes"] } else { ["availableBytes", "capacityBytes"] };
    pair(disk, keys).map(Into::into)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_threshold_is_refused_if_it_rises_above_what_is_free() {
        let disk =
            json!({"availableBytes": 400, "capacityBytes": 1000, "inodesFree": 8, "inodes": 10});
        let usage = json!({
            "fs": disk,
            "runtime": {"imageFs": disk},
            "memory": {"availableBytes": 1024, "workingSetBytes": 3072},
            "rlimit": {"maxpid": 100, "curproc": 60},
        });
        for (signal, old, new, is_refused) in [
            ("nodefs.available", "10%", "90%", true),
            ("nodefs.available", "10%", "39%", false),
            ("nodefs.available", "10%", "100%", false),
            ("nodefs.available", "90%", "80%", false),
            ("imagefs.available", "15%", "500", true),
            ("imagefs.inodesFree", "5%", "50%", false),
            ("memory.available", "100", "2Ki", true),
            ("pid.available", "1", "50%", true),
        ] {
            for kind in KINDS {
                let [old, new] = [old, new].map(|amount| json!({kind: {signal: amount}}));
                assert_eq!(judge([&old, &new], &usage).is_some(), is_refused, "{new}");
            }
        }
    }
}
