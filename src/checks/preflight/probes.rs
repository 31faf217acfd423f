//! Probes that the kubelet would kill the new component for.

use std::net::IpAddr;

use crate::change::{Component, Field, Guard};
use crate::checks::{Check, CheckId, Verdict};
use crate::manifest::{Pod, Probe};
use crate::observe::local::secure_port;
use crate::plan::Intended;

/// One that quorate cannot try may fail only after the settle time, and then on every master.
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
    Probe::KINDS.into_iter().filter(is_new).map(refusal).collect()
}

/// One that would ask at an address which the component has left. With no host, that is the node's.
pub fn unanswered(component: Component, intended: &Intended, node: IpAddr) -> Option<Check> {
    let bound: IpAddr = intended.flags.last("bind-address")?.parse().ok()?;
    if bound.is_unspecified() || !intended.changed.contains("bind-address") {
        return None;
    }
    intended.pod.container(component)?.probes.iter().find_map(|probe| {
        let (host, port) = probe.action.target()?;
        let asked = host.map_or(Some(node), |host| host.parse().ok())?;
        (asked != bound && port == secure_port(component, &intended.flags)).then(|| {
            let summary = format!(
                "the {} probe of {component} asks at {asked}, and it would listen at {bound} alone",
                probe.kind
            );
            Check::new(CheckId::Probes, Verdict::Fail, summary)
                .next(format!("In a change file, add `probeHost: {bound}` to the edit."))
        })
    })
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
    fn a_component_that_leaves_the_address_of_its_probes_must_take_them_along() {
        let old = "kind: Pod\nspec:\n  containers:\n  - command: [kube-scheduler, '--bind-address=::']\n    \
                   livenessProbe: {httpGet: {port: 10259}}\n    startupProbe: {tcpSocket: {port: 10259}}\n";
        let refusal = |extra: &str| {
            let (component, body) = (
                Component::Scheduler,
                format!("flags: {{set: {{bind-address: 127.0.0.1}}}}{extra}"),
            );
            let new = edit(old, &change_of(component, &body).edits).unwrap();
            let [was, pod] = [old, &new].map(|text| Pod::parse(text).unwrap());
            assert_eq!(pod.containers[0].probes.len(), 2);
            let intended = Intended {
                flags: pod.flags(component),
                was,
                pod,
                changed: ["bind-address".into()].into(),
            };
            unanswered(component, &intended, [192, 0, 2, 1].into()).map(|check| check.summary)
        };
        assert!(
            refusal("").unwrap().contains("liveness probe of kube-scheduler asks at 192.0.2.1")
        );
        assert_eq!(refusal(", probeHost: 127.0.0.1"), None);
    }

    #[test]
    fn one_that_can_be_tried_and_other_times_for_an_old_one_pass() {
        assert!(!is_refused("readiness: {httpGet: {port: 2381}}"));
        assert!(!is_refused("liveness: {timeoutSeconds: 30}"));
    }
}
