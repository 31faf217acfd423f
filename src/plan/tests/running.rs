//! A manifest that is newer than its process proves nothing about that process.

use super::*;

const FIELDS: &str = "    resources: {limits: {memory: 1Gi, cpu: 500m}}\n    \
                      livenessProbe: {tcpSocket: {port: 1}}\n    \
                      volumeMounts: [{name: v, mountPath: /v, readOnly: true}]\n  \
                      volumes: [{name: v, hostPath: {path: /host}}]\n";
const IMAGE: &str = "image: i";
const MOUNT: &str = "volumes: [{name: v, hostPath: /host, mountPath: /v}]";
const LIMITS: &str = "resources: {limits: {memory: 1024Mi, cpu: 0.5}}";
const PROBE: &str = "probes: {liveness: {tcpSocket: {port: 1}}}";

fn as_written() -> RunningContainer {
    let mount = RunningMount { path: "/v".into(), host_path: "/host".into(), read_only: true };
    RunningContainer {
        image_names: vec!["docker.io/library/i".into()],
        mounts: vec![mount],
        limits: Some(Limits { millicores: 500, memory_bytes: 1 << 30 }),
    }
}

/// Whether a change that the manifest already has still needs a restart.
fn restarts(body: &str, origin: Origin) -> bool {
    let mut facts = facts(&(pod(KCM, "--v=1") + FIELDS), &["--v=1"]);
    facts.running[0].origin = origin;
    facts.running[0].environment.insert("OLD".into(), "1".into());
    let plan = on_kubeadm(&change_of(KCM, body), &facts);
    assert!(plan.files.is_empty() && plan.restarts == plan.forced_restarts);
    !plan.is_empty()
}

#[test]
fn a_field_that_the_runtime_confirms_leaves_nothing_to_do() {
    for body in [IMAGE, MOUNT, LIMITS] {
        assert!(!restarts(body, Origin::Earlier(Some(as_written()))), "{body}");
    }
}

#[test]
fn a_field_that_the_container_lacks_is_still_to_do() {
    let differs = |body, alter: fn(&mut RunningContainer)| {
        let mut container = as_written();
        alter(&mut container);
        assert!(restarts(body, Origin::Earlier(Some(container))), "{body}");
    };
    differs(IMAGE, |container| container.image_names = vec!["other.test/i".into()]);
    differs(MOUNT, |container| container.mounts.clear());
    differs(MOUNT, |container| container.mounts[0].host_path = "/old".into());
    differs(MOUNT, |container| container.mounts[0].read_only = false);
    differs(LIMITS, |container| container.limits.as_mut().unwrap().memory_bytes = 0);
    differs(LIMITS, |container| container.limits = None);
    differs("env: {OLD: null}", |_| {});
}

#[test]
fn what_the_runtime_cannot_confirm_counts_only_in_a_process_that_is_newer_than_the_file() {
    assert!(restarts(PROBE, Origin::Earlier(Some(as_written()))));
    for body in [IMAGE, MOUNT, LIMITS, PROBE] {
        assert!(restarts(body, Origin::Earlier(None)), "{body}");
        assert!(!restarts(body, Origin::CurrentManifest), "{body}");
    }
}
