//! The checks of `quorate health`, as gates before and after a change.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::health::exam::{self, Finding};
use crate::health::{Check, Verdict};
use crate::profile::config::Blocks;
use crate::run::master::Master;

const DEADLINE: Duration = Duration::from_secs(10);

/// A repair is never blocked: what it repairs may be the very cause.
pub async fn before(master: &Master, repairing: bool) -> Vec<Check> {
    let gates = if repairing { &BTreeMap::new() } else { &master.settings.gates };
    let (blocking, others) = sort(exam::judge(&master.observe(DEADLINE).await), gates);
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
    let mut gates = master.settings.gates.clone();
    // Until the last master has the change, they are meant to differ.
    gates.remove("configuration");
    sort(exam::judge(&master.observe(DEADLINE).await), &gates).0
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
    use crate::health::exam::tests::healthy;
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
    fn every_check_can_be_named_as_a_gate() {
        let names = exam::judge(&healthy()).into_iter().map(|finding| finding.check.name);
        assert_eq!(Vec::from_iter(names.filter(|name| !CHECKS.contains(&&**name))), ["lock"]);
    }
}
