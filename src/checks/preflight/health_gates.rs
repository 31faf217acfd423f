//! The checks of `quorate health`, as gates before and after a change.

use std::collections::BTreeMap;

use crate::change::Component;
use crate::checks::health::{self, Finding};
use crate::checks::{Check, CheckId, Verdict};
use crate::observe::control_plane::{Depth, Observations};
use crate::observe::master::Master;
use crate::plan::Plan;
use crate::profile::config::GateThreshold;
use crate::protocol::run::goal::Goal;

/// A restart can trigger or worsen these checks, so they must not cause a rollback, which is
/// another restart.
const ONLY_BEFORE: [CheckId; 4] =
    [CheckId::Configuration, CheckId::Disk, CheckId::EtcdData, CheckId::Pods];

/// The gates before a change. They never block a repair, since what it repairs may be why they
/// fail.
pub async fn before(master: &Master, goal: &Goal, plan: &Plan, repairing: bool) -> Vec<Check> {
    let renews = goal.renews_certificates();
    let counts = |id| !(repairing || renews && id == CheckId::Certificates);
    let (blocking, others) = partition_blocking(
        findings_not_fixed_by(&observe_quickly(master).await, plan),
        &master.settings.gates,
        counts,
    );
    let summary = match (others.len(), blocking.len()) {
        (0, 0) => {
            Check::new(CheckId::Health, Verdict::Pass, "every check of the control plane passes")
        }
        (0, _) => return blocking,
        _ => Check::new(
            CheckId::Health,
            Verdict::Warn,
            "some checks do not pass, and do not block this change",
        )
        .evidence(others.into_iter().map(|check| check.summary)),
    };
    blocking.into_iter().chain([summary]).collect()
}

/// The gates that fail after a change, and so keep the next master from starting.
pub async fn after(master: &Master) -> Vec<Check> {
    let gates = &master.settings.gates;
    let is_only_before = |name: &String| ONLY_BEFORE.iter().any(|id| id.to_string() == *name);
    if gates.iter().all(|(name, from)| *from == GateThreshold::Never || is_only_before(name)) {
        return Vec::new();
    }
    partition_blocking(health::evaluate(&observe_quickly(master).await), gates, |id| {
        !ONLY_BEFORE.contains(&id)
    })
    .0
}

/// Compares the etcd members' data. Each member reads its whole database for this, so the other
/// gates skip it.
pub async fn etcd_data(master: &Master) -> Vec<Check> {
    let gates = &master.settings.gates;
    if gates.get(&CheckId::EtcdData.to_string()).is_none_or(|from| *from == GateThreshold::Never) {
        return Vec::new();
    }
    let observations = master.observe(master.settings.timeouts.cluster, Depth::Thorough).await;
    let (blocking, others) =
        partition_blocking(health::evaluate(&observations), gates, |id| id == CheckId::EtcdData);
    let unproven = others.into_iter().filter(|check| check.id == CheckId::EtcdData);
    blocking.into_iter().chain(unproven.map(|it| Check { verdict: Verdict::Warn, ..it })).collect()
}

async fn observe_quickly(master: &Master) -> Observations {
    master.observe(master.settings.timeouts.health, Depth::Quick).await
}

/// The findings, except those that the plan is about to fix.
fn findings_not_fixed_by(observations: &Observations, plan: &Plan) -> Vec<Finding> {
    let changes = |component, setting: &str| {
        plan.intended.get(&component).is_some_and(|intended| match setting.strip_prefix("--") {
            Some(flag) => intended.changed.contains(flag),
            None => intended.images(component).is_some(),
        })
    };
    let mut findings = health::evaluate(observations);
    findings.retain(|it| {
        it.check.id != CheckId::EtcdSize || !changes(Component::Etcd, "--quota-backend-bytes")
    });
    for finding in findings.iter_mut().filter(|it| it.check.id == CheckId::Configuration) {
        finding.check = health::compare_masters(observations, changes);
    }
    findings
}

/// Splits the checks that do not pass into those that block and the rest.
fn partition_blocking(
    findings: Vec<Finding>,
    gates: &BTreeMap<String, GateThreshold>,
    counts: impl Fn(CheckId) -> bool,
) -> (Vec<Check>, Vec<Check>) {
    let (mut blocking, mut others) = (Vec::new(), Vec::new());
    // A run checks the lock separately.
    for Finding { master, check } in findings.into_iter().filter(|f| f.check.id != CheckId::Lock) {
        let severity = match check.verdict {
            Verdict::Pass => continue,
            Verdict::Warn => GateThreshold::Warn,
            Verdict::Unknown => GateThreshold::Unknown,
            Verdict::Fail => GateThreshold::Fail,
        };
        let place = master.map(|master| format!(" on {master}")).unwrap_or_default();
        let check = Check { summary: format!("{}{place}: {}", check.id, check.summary), ..check };
        let from = gates.get(&check.id.to_string()).filter(|_| counts(check.id));
        match (from.is_some_and(|from| severity >= *from), severity) {
            (false, _) => others.push(check),
            (true, GateThreshold::Unknown) => blocking.push(Check { id: CheckId::Health, ..check }),
            (true, _) => {
                blocking.push(Check { id: CheckId::Health, verdict: Verdict::Fail, ..check })
            }
        }
    }
    (blocking, others)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::health::tests::{healthy, pods};
    use crate::profile::config::{CHECKS, Fragment};

    fn blocks(config: &str, id: CheckId, verdict: Verdict) -> Option<Verdict> {
        let gates = Fragment::parse(config).unwrap().gates();
        let finding = Finding { master: None, check: Check::new(id, verdict, "") };
        partition_blocking(vec![finding], &gates, |_| true).0.pop().map(|check| check.verdict)
    }

    #[test]
    fn by_default_differing_data_blocks_and_a_broken_pod_or_peer_does_not() {
        assert_eq!(blocks("", CheckId::EtcdData, Verdict::Fail), Some(Verdict::Fail));
        assert_eq!(blocks("", CheckId::EtcdData, Verdict::Unknown), None);
        assert_eq!(
            [
                blocks("", CheckId::Pods, Verdict::Warn),
                blocks("", Component::Etcd.into(), Verdict::Fail)
            ],
            [None; 2]
        );
    }

    #[test]
    fn a_gate_blocks_at_its_configured_verdict_or_worse() {
        assert_eq!(
            blocks("gates: {pods: warn}", CheckId::Pods, Verdict::Warn),
            Some(Verdict::Fail)
        );
        assert_eq!(
            blocks("gates: {pods: warn}", CheckId::Pods, Verdict::Unknown),
            Some(Verdict::Unknown)
        );
        assert_eq!(blocks("gates: {etcd-data: never}", CheckId::EtcdData, Verdict::Fail), None);
        assert!(
            Fragment::parse("gates: {pod: warn}").unwrap_err().to_string().contains("mean `pods`?")
        );
    }

    #[test]
    fn a_difference_between_masters_does_not_block_the_plan_that_removes_it() {
        let mut observations = healthy();
        observations.pods = pods(|pod| pod["spec"]["containers"][0]["command"][3] = "--v=5".into());

        for (flag, addressed) in [("v", true), ("vmodule", false)] {
            let (component, pod) =
                (Component::Scheduler, observations.host.live_manifests[3].pod.clone());
            let intended = crate::plan::Intended {
                launches: None,
                flags: pod.flags(component),
                old_pod: pod.clone(),
                pod,
                changed: [flag.into()].into(),
            };
            let plan = Plan { intended: [(component, intended)].into(), ..Plan::default() };
            let findings = findings_not_fixed_by(&observations, &plan);
            let left = findings.iter().find(|it| it.check.id == CheckId::Configuration).unwrap();
            assert_eq!(left.check.verdict == Verdict::Pass, addressed);
        }
    }

    #[test]
    fn every_check_can_be_named_as_a_gate() {
        let names =
            health::evaluate(&healthy()).into_iter().map(|finding| finding.check.id.to_string());
        assert_eq!(Vec::from_iter(names.filter(|name| !CHECKS.contains(&&**name))), ["lock"]);
    }
}
