//! Checks for probes that would fail and make the kubelet kill the new component.

use std::net::IpAddr;

use crate::change::{Component, Field, Guard};
use crate::checks::{Check, CheckId, Verdict};
use crate::manifest::{Pod, Probe};
use crate::observe::local::secure_port;
use crate::plan::Intended;

/// Refuses a new exec probe. quorate cannot run it, so it might fail only after the settle time,
/// and then on every master.
pub fn checks(component: Component, Intended { old_pod: was, pod, .. }: &Intended) -> Vec<Check> {
    let is_new = |kind: &&str| {
        let exec =
            |pod: &Pod| pod.field(component, &Field::Probe((*kind).into()))?.get("exec").cloned();
        exec(pod).is_some_and(|new| exec(was) != Some(new))
    };
    let refusal = |kind| {
        let summary =
            format!("quorate cannot test the new {kind} probe of {component}, which may fail");
        Check::guard(Guard::Probes, summary).next("Use httpGet or tcpSocket in place of exec.")
    };
    Probe::KINDS.into_iter().filter(is_new).map(refusal).collect()
}

/// Refuses a probe of an address that the component would no longer listen on. A probe with no host
/// uses the node's address.
pub fn check_probe_address(
    component: Component,
    intended: &Intended,
    node: IpAddr,
) -> Option<Check> {
    let bound: IpAddr = intended.flags.last("bind-address")?.parse().ok()?;
    if bound.is_unspecified() || !intended.changed.contains("bind-address") {
        return None;
    }
    intended.pod.container(component)?.probes.iter().find_map(|probe| {
        let (host, port) = probe.action.target()?;
        let asked = host.map_or(Some(node), |host| host.parse().ok())?;
        (asked != bound && port == secure_port(component, &intended.flags)).then(|| {
            let summary = format!(
                "the {} probe of {component} connects to {asked}, but {component} would listen only on {bound}",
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
        let intended = Intended {
            flags: pod.flags(Component::Etcd),
            old_pod: was,
            pod,
            changed: [].into(),
            launches: None,
        };
        !checks(Component::Etcd, &intended).is_empty()
    }

    #[test]
    fn a_new_exec_probe_is_refused() {
        assert!(is_refused("liveness: {exec: {command: [other]}}"));
        assert!(is_refused("readiness: {exec: {command: [etcdctl]}}"));
    }

    #[test]
    fn a_new_bind_address_is_refused_unless_the_probes_move_to_it() {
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
                launches: None,
                flags: pod.flags(component),
                old_pod: was,
                pod,
                changed: ["bind-address".into()].into(),
            };
            check_probe_address(component, &intended, [192, 0, 2, 1].into())
                .map(|check| check.summary)
        };
        assert!(
            refusal("").unwrap().contains("liveness probe of kube-scheduler connects to 192.0.2.1")
        );
        assert_eq!(refusal(", probeHost: 127.0.0.1"), None);
    }

    #[test]
    fn a_new_http_probe_and_a_new_timeout_for_an_existing_exec_probe_pass() {
        assert!(!is_refused("readiness: {httpGet: {port: 2381}}"));
        assert!(!is_refused("liveness: {timeoutSeconds: 30}"));
    }
}
