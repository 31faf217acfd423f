//! Proving a restarted kubelet by its process, its static pods and what it reports through the API.

use serde_json::Value;

use crate::change::{Component, quantity};
use crate::observe::startup::Progress;
use crate::plan::mask;
use crate::protocol::run::event::Direction;
use crate::targets::Proof;
use crate::targets::systemd_service::unmet_in_process;

pub async fn prove(proof: &Proof<'_>) -> Progress {
    match unmet_in_process(proof).or_else(|| lost_static_pod(proof)) {
        Some(how) => Progress::Failed(how),
        None if proof.is_unlocked => Progress::Done,
        None => through_api(proof).await.unwrap_or_else(Progress::Waiting),
    }
}

fn lost_static_pod(proof: &Proof) -> Option<String> {
    let Proof { node, planned, is_first_try, .. } = *proof;
    let (component, _) = planned.original_processes.iter().find(|(component, was)| {
        is_first_try
            && planned.healthy_before.contains(component)
            && node.live_manifests.find(**component).is_some()
            && !node.processes.iter().any(|process| process.identity == was.process)
    })?;
    Some(format!("has stopped or restarted {component}"))
}

/// The error says what is still missing.
async fn through_api(proof: &Proof<'_>) -> Result<Progress, String> {
    let Proof { node, process, planned, direction, .. } = *proof;
    let sets_fields = planned
        .expects
        .iter()
        .any(|it| it.component == Component::Kubelet && it.setting.config().is_some());
    let must_answer = planned.kubelet_answered || sets_fields && direction == Direction::Forward;
    match node.kubelet_config().await {
        Ok(config) => {
            if let Some(how) = unmet_field(proof, &config) {
                return Ok(Progress::Failed(how));
            }
        }
        Err(reason) if must_answer => return Err(format!("its /configz: {reason}")),
        Err(_) => {}
    }
    if planned.node_ready {
        let (api, own) = node.own_node().await?;
        // Until its lease is renewed, the Node's status may be the old kubelet's.
        let lease =
            api.lease("kube-node-lease", &own.name).await.map_err(|it| crate::cause::chain(&it))?;
        if lease.and_then(|lease| lease.renew_time) < Some(node.env.now() - process.age) {
            return Err("it has not renewed its lease yet".into());
        }
        own.not_ready_reason
            .map_or(Ok(()), |reason| Err(format!("the node is not Ready: {reason}")))?;
    }
    Ok(Progress::Done)
}

/// A field that is removed gets its default, which is not known here.
fn unmet_field(proof: &Proof, config: &Value) -> Option<String> {
    let mut own = proof.planned.expects.iter().filter(|it| it.component == Component::Kubelet);
    own.find_map(|expectation| {
        let field = expectation.setting.config().filter(|it| it.is_in_main_config())?;
        let text = proof.direction.pick(&expectation.before, &expectation.after).as_ref()?;
        let (wanted, found) = (field.wanted(text).value?, field.path.get(config));
        // Its defaults may replace an old value such as `0s`, as they did before the run.
        let is_excused = proof.direction == Direction::Undo && is_zero(&wanted);
        let show = |values: &[String]| mask::values(&field.to_string(), values);
        (!is_excused && !means_the_same(&wanted, found.unwrap_or(&Value::Null))).then(|| {
            let found = Vec::from_iter(found.map(Value::to_string));
            format!("runs with {field} {}, and should have {}", show(&found), show(text))
        })
    })
}

fn is_zero(value: &Value) -> bool {
    ["null", "false", "0", "\"\"", "\"0\"", "\"0s\"", "[]", "{}"].contains(&&*value.to_string())
}

/// `/configz` leaves out zeros, fills in defaults, and writes `1m` as `1m0s`.
fn means_the_same(wanted: &Value, found: &Value) -> bool {
    match (wanted, found) {
        (_, Value::Null) => is_zero(wanted),
        (Value::Object(fields), _) => {
            fields.iter().all(|(key, it)| means_the_same(it, &found[key]))
        }
        (Value::Array(wanted), Value::Array(found)) => {
            wanted.len() == found.len()
                && wanted.iter().zip(found).all(|(a, b)| means_the_same(a, b))
        }
        (Value::String(a), Value::String(b)) => {
            let [long, other] = [a, b].map(|text| humantime::parse_duration(text).ok());
            a == b
                || long.is_some() && long == other
                || quantity(a).is_some() && quantity(a) == quantity(b)
        }
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        _ => wanted == found,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn configz_is_compared_by_meaning() {
        let same = json!([["1m", "1m0s"], [0, null], [false, null], ["1024Mi", "1Gi"], [{"a": 1}, {"a": 1.0, "b": 2}]]);
        let other = json!([
            [200, 110],
            [true, null],
            [0, 110],
            ["0s", "4h0m0s"],
            [["a"], ["a", "b"]],
            ["a", "b"]
        ]);
        for (pairs, expected) in [(same, true), (other, false)] {
            for pair in pairs.as_array().unwrap() {
                assert_eq!(means_the_same(&pair[0], &pair[1]), expected, "{pair}");
            }
        }
    }
}
