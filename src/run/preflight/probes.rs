//! A probe that quorate cannot try may fail only after the settle time, and then on every master.

use crate::change::{Component, Field, Guard};
use crate::health::Check;
use crate::manifest::Pod;
use crate::plan::Intended;

pub fn checks(component: Component, Intended { was, pod, .. }: &Intended) -> Vec<Check> {
    let is_new = |kind: &&str| {
        let exec =
            |pod: &Pod| pod.field(component, &Field::Probe((*kind).into()))?.get("exec").cloned();
        exec(pod).is_some_and(|new| exec(was) != Some(new))
    };
    let refusal = |kind| {
        let summary = format!("the new {kind} probe of {component} cannot be tried, and may fail");
        Check::guard(Guard::Probes, summary).next("Use httpGet or tcpSocket in place of exec.")
    };
    ["liveness", "readiness", "startup"].into_iter().filter(is_new).map(refusal).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::tests::change_of;
    use crate::manifest::edit;

    const OLD: &str = "kind: Pod\nspec:\n  containers:\n  - command: [etcd]\n    \
                       livenessProbe: {exec: {command: [etcdctl]}}\n";

    fn is_refused(probes: &str) -> bool {
        let edits = change_of(Component::Etcd, &format!("probes: {{{probes}}}")).edits;
        let [was, pod] = [OLD, &edit(OLD, &edits).unwrap()].map(|text| Pod::parse(text).unwrap());
        let intended = Intended { flags: pod.flags(Component::Etcd), was, pod, changed: [].into() };
        !checks(Component::Etcd, &intended).is_empty()
    }

    #[test]
    fn a_new_probe_that_cannot_be_tried_is_refused() {
        assert!(is_refused("liveness: {exec: {command: [other]}}"));
        assert!(is_refused("readiness: {exec: {command: [etcdctl]}}"));
    }

    #[test]
    fn one_that_can_be_tried_and_other_times_for_an_old_one_pass() {
        assert!(!is_refused("readiness: {httpGet: {port: 2381}}"));
        assert!(!is_refused("liveness: {timeoutSeconds: 30}"));
    }
}
