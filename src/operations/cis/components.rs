//! The settings of the controller-manager, the scheduler and etcd: sections 1.3, 1.4 and 2.

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::json;

use super::Control;
use super::checklist::{
    Checklist, Finding, NEEDS_CERTIFICATE, NO_PROFILING, Switch, edit, fails_if, left_out,
};
use super::host::Host;
use crate::change::Component::{self, Apiserver, ControllerManager, Etcd, Scheduler};
use crate::observe::peers::listens_on_loopback;

/// The controller-manager's own default, so that setting it deletes no pod.
const TERMINATED_PODS: &str = "12500";

pub fn controls(host: &Host) -> Vec<Control> {
    [controller_manager(host), scheduler(host), etcd(host)].concat()
}

fn controller_manager(host: &Host) -> Vec<Control> {
    const THRESHOLD: &str = "terminated-pod-gc-threshold";
    const ROTATION: &str = "RotateKubeletServerCertificate";
    let mut list = Checklist::new(host, ControllerManager);
    let set = edit(
        json!({"unless": [{"flags": [THRESHOLD]}], "flags": {"set": {THRESHOLD: TERMINATED_PODS}}}),
    );
    let (finding, remedy) = match list.value(THRESHOLD).map(|value| value.parse().unwrap_or(0)) {
        None => (Finding::Fail(format!("--{THRESHOLD} is not set")), set),
        Some(limit) => (
            fails_if(limit < 1, format!("--{THRESHOLD} is {limit}")),
            left_out("a limit would delete pods that are kept now"),
        ),
    };
    list.add("1.3.1", "A limit on finished pods is set.", finding, remedy);
    list.require_switch(
        "1.3.2",
        "The controller-manager serves no profiling data.",
        NO_PROFILING,
        None,
    );
    let credentials =
        Switch { flag: "use-service-account-credentials", by_default: false, wanted: true };
    list.require_switch("1.3.3", "Each controller has credentials of its own.", credentials, None);
    list.require_set(
        "1.3.4",
        "Service-account tokens are signed with a key of their own.",
        &["service-account-private-key-file"],
        NEEDS_CERTIFICATE,
    );
    list.require_set(
        "1.3.5",
        "Pods are given the apiserver's CA.",
        &["root-ca-file"],
        NEEDS_CERTIFICATE,
    );
    let finding = fails_if(
        list.lists("feature-gates", &format!("{ROTATION}=false")),
        format!("the gate {ROTATION} is off"),
    );
    list.add(
        "1.3.6",
        "Kubelets may renew their serving certificates.",
        finding,
        left_out("it was turned off on purpose"),
    );
    loopback(host, &mut list, "1.3.7", ControllerManager);
    list.controls
}

fn scheduler(host: &Host) -> Vec<Control> {
    let (mut list, title) =
        (Checklist::new(host, Scheduler), "The scheduler serves no profiling data.");
    match host.document(Scheduler, "config") {
        None => list.require_switch("1.4.1", title, NO_PROFILING, None),
        // With --config, the scheduler ignores --profiling.
        Some(file) => {
            let finding = file.map_or_else(Finding::Unknown, |it| {
                fails_if(it["enableProfiling"] != false, "enableProfiling is true")
            });
            list.add(
                "1.4.1",
                title,
                finding,
                edit(json!({"if": [{"flags": ["config"]}], "config": {"enableProfiling": false}})),
            );
        }
    }
    loopback(host, &mut list, "1.4.2", Scheduler);
    list.controls
}

fn loopback(host: &Host, list: &mut Checklist, id: &str, component: Component) {
    let address = list.value("bind-address").unwrap_or("0.0.0.0".into());
    let finding = fails_if(
        !host.flags(component).is_ok_and(|it| listens_on_loopback(&it)),
        format!("--bind-address is {address}"),
    );
    list.add(
        id,
        &format!("{component} listens only on loopback."),
        finding,
        left_out("Prometheus could no longer scrape it"),
    );
}

fn etcd(host: &Host) -> Vec<Control> {
    const MIGRATION: &str =
        "every member and every client has to change in step, which is a migration";
    let mut list = Checklist::new(host, Etcd);
    if let Some(file) = list.value("config-file") {
        list = Checklist::unknown(Etcd, format!("etcd takes its settings from {file}"));
    }
    for (ids, who, prefix) in
        [(["2.1", "2.2", "2.3"], "clients", ""), (["2.4", "2.5", "2.6"], "peers", "peer-")]
    {
        let [cert, key, auth, ca, auto] =
            ["cert-file", "key-file", "client-cert-auth", "trusted-ca-file", "auto-tls"]
                .map(|it| format!("{prefix}{it}"));
        let urls = if prefix.is_empty() { "listen-client-urls" } else { "listen-peer-urls" };
        let is_plain = list.value(urls).is_none_or(|all| all.contains("http:"));
        let plain = || Finding::Fail(format!("--{urls} has an http address"));
        let finding = match [&cert, &key].into_iter().find(|flag| list.value(flag).is_none()) {
            Some(flag) => Finding::Fail(format!("--{flag} is not set")),
            None if is_plain => plain(),
            None => Finding::Pass,
        };
        let title = format!("etcd serves its {who} only over TLS.");
        list.add(ids[0], &title, finding, left_out(MIGRATION));
        // With a trusted CA file, etcd requires a certificate even if client-cert-auth is off.
        let is_off = !list.is_on(&auth, false) && list.value(&ca).is_none();
        let finding =
            if is_plain { plain() } else { fails_if(is_off, format!("--{auth} is false")) };
        list.add(
            ids[1],
            &format!("etcd requires a certificate of its {who}."),
            finding,
            left_out(MIGRATION),
        );
        let finding = fails_if(list.is_on(&auto, false), format!("--{auto} is true"));
        list.add(
            ids[2],
            &format!("etcd does not sign its own certificate for its {who}."),
            finding,
            left_out(MIGRATION),
        );
    }
    let finding = match [(Etcd, "trusted-ca-file"), (Apiserver, "client-ca-file")]
        .map(|(of, flag)| host.text(of, flag))
    {
        _ if list.value("trusted-ca-file").is_none() => {
            Finding::Fail("--trusted-ca-file is not set".into())
        }
        _ if host.facts.elsewhere.contains(&Apiserver) => Finding::NotApplicable,
        [Some(own), Some(theirs)] => fails_if(
            shares_certificate(&own, &theirs),
            "it trusts the CA of the apiserver's clients",
        ),
        _ => Finding::Unknown("the two CA files cannot be read".into()),
    };
    list.add("2.7", "etcd has a CA of its own.", finding, left_out(MIGRATION));
    list.controls
}

fn shares_certificate(one: &str, other: &str) -> bool {
    let [one, other] = [one, other]
        .map(|pem| Vec::from_iter(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten()));
    one.iter().any(|certificate| other.contains(certificate))
}
