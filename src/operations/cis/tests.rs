use std::sync::Arc;

use serde_json::{Value, json};

use super::*;
use crate::change::Component::{Apiserver, ControllerManager, Etcd};
use crate::change::parse_version;
use crate::plan::tests::{Files, facts, pod};
use crate::profile::built_in;

/// A master on which `component` runs with these flags, and nothing else runs.
fn host(component: Component, flags: &[&str], version: &str) -> Host {
    let quoted = crate::list(flags.iter().map(|flag| format!("'{flag}'")));
    let mut facts = facts(&pod(component, &quoted.replace(" and ", ", ")), flags);
    (facts.running[0].component, facts.version) = (component, Ok(parse_version(version).unwrap()));
    Host {
        facts,
        profile: built_in("kubeadm"),
        desired: Default::default(),
        kubelet: Err("it is down".into()),
        public_paths: Vec::new(),
        room_for_logs: u64::MAX,
    }
}

fn control(host: &Host, id: &str) -> Control {
    assess(host).into_iter().find(|control| control.id == id).unwrap()
}

fn left_out(host: &Host, id: &str) -> String {
    control(host, id).remedy.unwrap().unwrap_err()
}

#[test]
fn a_flag_is_judged_as_its_component_reads_it() {
    for (component, flags, id, status) in [
        (Apiserver, &["--profiling=False"][..], "1.2.15", Status::Pass),
        (Apiserver, &["--profiling=false", "--profiling"], "1.2.15", Status::Fail),
        (Apiserver, &["--v=1"], "1.2.6", Status::Fail),
        (
            Apiserver,
            &["--authorization-mode=Node", "--authorization-mode=RBAC"],
            "1.2.7",
            Status::Pass,
        ),
        (Apiserver, &["--authorization-config=/etc/gone"], "1.2.8", Status::Unknown),
        (Apiserver, &["--audit-log-path=-"], "1.2.17", Status::NotApplicable),
        (
            Apiserver,
            &["--tls-cipher-suites=TLS_RSA_WITH_AES_128_GCM_SHA256"],
            "1.2.29",
            Status::Fail,
        ),
        (ControllerManager, &["--bind-address=::1"], "1.3.7", Status::Pass),
        (Etcd, &["--trusted-ca-file=/ca", "--listen-client-urls=https://a"], "2.2", Status::Pass),
        (
            Etcd,
            &["--trusted-ca-file=/ca", "--listen-client-urls=https://a,http://b"],
            "2.2",
            Status::Fail,
        ),
        (Etcd, &["--cert-file=/a", "--key-file=/b"], "2.1", Status::Fail),
        (Etcd, &["--config-file=/e.yaml", "--auto-tls=false"], "2.3", Status::Unknown),
    ] {
        assert_eq!(control(&host(component, flags, "1.34.0"), id).status, status, "{id} {flags:?}");
    }
}

#[test]
fn nothing_passes_for_a_component_that_cannot_be_seen() {
    let unseen = assess(&host(Etcd, &["--name=a"], "1.34.0"));
    let settings = unseen.iter().filter(|it| ["1.2", "1.3", "1.4", "4.2"].contains(&&it.id[..3]));
    assert!(Vec::from_iter(settings.map(|it| it.status)).iter().all(|it| *it == Status::Unknown));
}

#[test]
fn anonymous_access_is_closed_only_where_probes_and_joins_would_go_on_working() {
    assert!(
        left_out(&host(Apiserver, &["--v=1"], "1.31.9"), "1.2.1")
            .contains("before Kubernetes 1.32")
    );
    assert!(
        left_out(&host(Apiserver, &["--oidc-issuer-url=x"], "1.32.0"), "1.2.1").contains("--oidc")
    );

    let mut host = host(Apiserver, &["--anonymous-auth=true"], "1.32.0");
    host.public_paths = vec!["/openid/v1/jwks"];
    let edits = json!(control(&host, "1.2.1").remedy.unwrap().unwrap());
    let open = edits[1]["configFiles"][0]["fields"]["anonymous"]["conditions"].as_array().unwrap();
    let open = Vec::from_iter(open.iter().map(|it| &it["path"]).filter_map(Value::as_str));
    let info = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
    assert_eq!(open, ["/healthz", "/livez", "/readyz", info, "/openid/v1/jwks"]);
}

#[test]
fn no_audit_log_is_started_on_a_disk_that_it_could_fill() {
    let mut host = host(Apiserver, &["--v=1"], "1.34.0");
    assert!(control(&host, "1.2.16").remedy.unwrap().is_ok());
    host.room_for_logs = 1 << 30;
    assert!(left_out(&host, "1.2.16").contains("too little room"));
}

#[test]
fn an_audit_log_that_exists_grows_only_within_its_disk() {
    let with = |flags: &[&str]| Host {
        room_for_logs: 10 << 30,
        ..host(Apiserver, &[&["--audit-log-path=/a.log"], flags].concat(), "1.34.0")
    };
    assert!(left_out(&with(&[]), "3.2.1").contains("could fill its disk"));
    let large = with(&["--audit-log-maxsize=2000", "--audit-log-maxbackup=1"]);
    assert!(left_out(&large, "1.2.18").contains("too little room"));
    assert!(control(&with(&["--audit-log-maxbackup=1"]), "1.2.18").remedy.unwrap().is_ok());
}

#[test]
fn no_masters_audit_policy_starts_a_log_on_one_that_has_a_webhook() {
    let report = |flags| Ok(assess(&host(Apiserver, flags, "1.34.0")));
    let webhook = ["--audit-policy-file=/p", "--audit-webhook-config-file=/w"];
    let reports =
        Reports::from([("m1".into(), report(&webhook)), ("m2".into(), report(&["--v=1"]))]);
    assert!(Fix::new(&reports).left_out["3.2.1"].as_ref().unwrap().contains("webhook"));
}

#[test]
fn one_masters_objection_keeps_a_control_out_of_the_fix() {
    let report = |flag| Ok(assess(&host(ControllerManager, &[flag], "1.34.0")));
    let mut reports = Reports::from([("m1".into(), report("--v=1"))]);
    assert_eq!(Fix::new(&reports).left_out["1.3.1"], None);
    reports.insert("m2".into(), report("--terminated-pod-gc-threshold=0"));
    let fix = Fix::new(&reports);
    assert!(fix.left_out["1.3.1"].as_ref().unwrap().contains("would delete pods"));
    let change = fix.change("cis".into()).unwrap().unwrap().as_document().to_string();
    assert!(change.contains("profiling") && !change.contains("threshold"), "{change}");
}

#[test]
fn a_key_that_a_flag_names_is_judged_whatever_it_is_called() {
    for (mode, status) in [(0o644, Status::Fail), (0o600, Status::Pass)] {
        let mut host = host(Apiserver, &["--etcd-keyfile=/etc/ssl/node.pem"], "1.34.0");
        let manifest = pod(Apiserver, "--etcd-keyfile=/etc/ssl/node.pem")
            + "    volumeMounts: [{name: ssl, mountPath: /etc/ssl}]\n"
            + "  volumes: [{name: ssl, hostPath: {path: /etc/ssl}}]\n";
        host.facts.kubelet_pods = facts(&manifest, &[]).kubelet_pods;
        host.facts.disk = Arc::new(Files::default().with("/etc/ssl/node.pem", Some(""), mode, 99));
        assert_eq!(control(&host, "1.1.21").status, status);
    }
}
