//! The checks of `quorate health`, as gates before and after a change.

use std::collections::BTreeMap;

use crate::change::Component;
use crate::health::exam::{self, Finding};
use crate::health::observe::Depth;
use crate::health::{Check, Verdict};
use crate::plan::Plan;
use crate::profile::config::Blocks;
use crate::run::goal::{Goal, Work};
use crate::run::master::Master;

/// A restart makes these worse or sets them off, so they are no reason for another.
const ONLY_BEFORE: [&str; 4] = ["configuration", "disk", "etcd-data", "pods"];

/// A repair is never blocked: what it repairs may be the very cause.
pub async fn before(master: &Master, goal: &Goal, plan: &Plan, repairing: bool) -> Vec<Check> {
    let renews = matches!(goal.work(), Some(Work::Certificates { .. }));
    let gates = gates(master, |name| !(repairing || renews && name == "certificates"));
    let mut findings = look(master).await;
    findings.retain_mut(|finding| !is_addressed(&mut finding.check, plan));
    let (blocking, others) = sort(findings, &gates);
    let summary = match (others.len(), blocking.len()) {
        (0, 0) => Check::new("health", Verdict::Pass, "every check of the control plane passes"),
        (0, _) => return blocking,
        _ => Check::new(
            "health",
            Verdict::Warn,
            "some checks do not pass, and do not block this change",
        )
        .evidence(others.into_iter().map(|check| check.summary)),
    };
    blocking.into_iter().chain([summary]).collect()
}

/// The gates that would keep the next master from following.
pub async fn after(master: &Master) -> Vec<Check> {
    let gates = gates(master, |name| !ONLY_BEFORE.contains(&name));
    if gates.is_empty() { Vec::new() } else { sort(look(master).await, &gates).0 }
}

/// Each member reads all of its data for this one, so no other look makes it.
pub async fn etcd_data(master: &Master) -> Vec<Check> {
    let gates = gates(master, |name| name == "etcd-data");
    if gates.is_empty() {
        return Vec::new();
    }
    let seen = master.observe(master.settings.timeouts.cluster, Depth::Thorough).await;
    let (blocking, others) = sort(exam::judge(&seen), &gates);
    let unproven = others.into_iter().filter(|check| check.name == "etcd-data");
    blocking.into_iter().chain(unproven.map(|it| Check { verdict: Verdict::Warn, ..it })).collect()
}

fn gates(master: &Master, counts: impl Fn(&str) -> bool) -> BTreeMap<String, Blocks> {
    let mut gates = master.settings.gates.clone();
    gates.retain(|name, from| *from != Blocks::Never && counts(name));
    gates
}

async fn look(master: &Master) -> Vec<Finding> {
    exam::judge(&master.observe(master.settings.timeouts.health, Depth::Quick).await)
}

/// Takes out of a check what the plan is about to put right, and says whether that was all.
fn is_addressed(check: &mut Check, plan: &Plan) -> bool {
    match (&*check.name, check.verdict) {
        ("etcd-size", _) => plan
            .intended
            .get(&Component::Etcd)
            .is_some_and(|etcd| etcd.changed.contains("quota-backend-bytes")),
        ("configuration", Verdict::Warn) => {
            for (&component, intended) in &plan.intended {
                let flags = intended.changed.iter().map(|name| format!("--{name}"));
                for name in flags.chain(intended.images(component).map(|_| "image".into())) {
                    check
                        .evidence
                        .retain(|line| !line.starts_with(&format!("{component} {name}: ")));
                }
            }
            check.evidence.is_empty()
        }
        _ => false,
    }
}

/// What does not pass: first what blocks, then the rest.
fn sort(findings: Vec<Finding>, gates: &BTreeMap<String, Blocks>) -> (Vec<Check>, Vec<Check>) {
    let (mut blocking, mut others) = (Vec::new(), Vec::new());
    // A run has its own dealings with the lock.
    for Finding { master, check } in findings.into_iter().filter(|f| f.check.name != "lock") {
        let severity = match check.verdict {
            Verdict::Pass => continue,
            Verdict::Warn => Blocks::Warn,
            Verdict::Unknown => Blocks::Unknown,
            Verdict::Fail => Blocks::Fail,
        };
        let place = master.map(|master| format!(" on {master}")).unwrap_or_default();
        let check = Check { summary: format!("{}{place}: {}", check.name, check.summary), ..check };
        match (gates.get(&check.name).is_some_and(|from| severity >= *from), severity) {
            (false, _) => others.push(check),
            (true, Blocks::Unknown) => blocking.push(Check { name: "health".into(), ..check }),
            (true, _) => {
                blocking.push(Check { name: "health".into(), verdict: Verdict::Fail, ..check })
            }
        }
    }
    (blocking, others)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::health::exam::tests::{healthy, pods};
    use crate::profile::config::{CHECKS, Fragment};

    fn blocks(config: &str, name: &str, verdict: Verdict) -> Option<Verdict> {
        let gates = Fragment::parse(config).unwrap().gates();
        let finding = Finding { master: None, check: Check::new(name, verdict, "") };
        sort(vec![finding], &gates).0.pop().map(|check| check.verdict)
    }

    #[test]
    fn by_default_differing_data_blocks_and_a_broken_pod_or_peer_does_not() {
        assert_eq!(blocks("", "etcd-data", Verdict::Fail), Some(Verdict::Fail));
        assert_eq!(blocks("", "etcd-data", Verdict::Unknown), None);
        assert_eq!(
            [blocks("", "pods", Verdict::Warn), blocks("", "etcd", Verdict::Fail)],
            [None; 2]
        );
    }

    #[test]
    fn a_gate_blocks_from_the_verdict_that_it_is_given() {
        assert_eq!(blocks("gates: {pods: warn}", "pods", Verdict::Warn), Some(Verdict::Fail));
        assert_eq!(blocks("gates: {pods: warn}", "pods", Verdict::Unknown), Some(Verdict::Unknown));
        assert_eq!(blocks("gates: {etcd-data: never}", "etcd-data", Verdict::Fail), None);
        assert!(
            Fragment::parse("gates: {pod: warn}").unwrap_err().to_string().contains("mean `pods`?")
        );
    }

    #[test]
    fn the_difference_that_a_plan_ends_does_not_block_it() {
        let mut seen = healthy();
        seen.pods = pods(|pod| pod["spec"]["containers"][0]["command"][3] = "--v=5".into());
        let differs =
            exam::judge(&seen).into_iter().find(|f| f.check.name == "configuration").unwrap().check;
        for (flag, addressed) in [("v", true), ("vmodule", false)] {
            let (component, pod) = (Component::Scheduler, seen.host.live[3].pod.clone());
            let intended = crate::plan::Intended {
                flags: pod.flags(component),
                was: pod.clone(),
                pod,
                changed: [flag.into()].into(),
            };
            let plan = Plan { intended: [(component, intended)].into(), ..Plan::default() };
            assert_eq!(is_addressed(&mut differs.clone(), &plan), addressed);
        }
    }

    #[test]
    fn every_check_can_be_named_as_a_gate() {
        let names = exam::judge(&healthy()).into_iter().map(|finding| finding.check.name);
        assert_eq!(Vec::from_iter(names.filter(|name| !CHECKS.contains(&&**name))), ["lock"]);
    }
}
