//! The settings of a master's kubelet: section 4.2. `/configz` has them with its files, flags and
//! defaults merged, and leaves out a field that is false or zero.

use std::path::Path;

use serde_json::{Value, json};

use super::Control;
use super::checklist::{
    Checklist, NEEDS_CERTIFICATE, Remedy, edit, fails_if, left_out, weak_ciphers,
};
use super::host::Host;
use crate::change::Component::{Apiserver, Kubelet};
use crate::cluster::api::items;

pub fn controls(host: &Host) -> Vec<Control> {
    const AT_NEXT_START: &str =
        "workloads could fail when they next start, long after any rollback";
    let (mut list, config) = match &host.kubelet {
        Ok(config) => (Checklist::new(host, Kubelet), config),
        Err(reason) => (Checklist::unknown(Kubelet, reason.clone()), &Value::Null),
    };
    let set = |field: &str, value: Value| edit(json!({"config": {field: value}}));
    let has_ca =
        config["authentication"]["x509"]["clientCAFile"].as_str().is_some_and(|it| !it.is_empty());
    let cluster_ca = host.path(Apiserver, "client-ca-file");
    let if_apiserver_signs_in = |remedy: Remedy| match host
        .apiserver_has("kubelet-client-certificate")
    {
        true if has_ca || cluster_ca.is_some() => remedy,
        _ => left_out(
            "the apiserver has no certificate that the kubelet could check, so logs and exec would fail",
        ),
    };

    let finding = fails_if(
        config["authentication"]["anonymous"]["enabled"] == true,
        "authentication.anonymous.enabled is true",
    );
    list.add(
        "4.2.1",
        "The kubelet refuses anonymous requests.",
        finding,
        if_apiserver_signs_in(set("authentication.anonymous.enabled", json!(false))),
    );
    let finding = fails_if(
        config["authorization"]["mode"] == "AlwaysAllow",
        "authorization.mode is AlwaysAllow",
    );
    list.add(
        "4.2.2",
        "The kubelet does not allow every request.",
        finding,
        if_apiserver_signs_in(set("authorization.mode", json!("Webhook"))),
    );
    let remedy = cluster_ca.as_ref().map_or(left_out(NEEDS_CERTIFICATE), |ca| {
        set("authentication.x509.clientCAFile", json!(ca))
    });
    list.add(
        "4.2.3",
        "The kubelet checks client certificates against a CA.",
        fails_if(!has_ca, "authentication.x509.clientCAFile is not set"),
        remedy,
    );
    let port = config["readOnlyPort"].as_u64().unwrap_or(0);
    list.add(
        "4.2.4",
        "The kubelet has no read-only port.",
        fails_if(port != 0, format!("readOnlyPort is {port}")),
        set("readOnlyPort", json!(0)),
    );
    let finding = fails_if(
        config["streamingConnectionIdleTimeout"] == "0s",
        "streamingConnectionIdleTimeout is 0",
    );
    list.add(
        "4.2.5",
        "Idle streaming connections time out.",
        finding,
        left_out("the field no longer has any effect"),
    );
    let finding =
        fails_if(config["makeIPTablesUtilChains"] == false, "makeIPTablesUtilChains is false");
    list.add(
        "4.2.6",
        "The kubelet makes its iptables chains.",
        finding,
        set("makeIPTablesUtilChains", json!(true)),
    );
    let finding = fails_if(list.value("hostname-override").is_some(), "--hostname-override is set");
    list.add(
        "4.2.7",
        "The kubelet goes by the host's own name.",
        finding,
        left_out("the node could get another name, for which it has no credentials"),
    );
    let self_signed = Path::new(&list.value("cert-dir").unwrap_or("/var/lib/kubelet/pki".into()))
        .join("kubelet.crt");
    let finding = fails_if(
        config["serverTLSBootstrap"] != true
            && config["tlsCertFile"].as_str().is_none_or(|it| Path::new(it) == self_signed),
        "it signs its own",
    );
    list.add(
        "4.2.9",
        "The kubelet serves with a certificate that it was given.",
        finding,
        left_out("a fixed certificate is never renewed, and nothing approves a request for one"),
    );
    let finding = fails_if(config["rotateCertificates"] != true, "rotateCertificates is false");
    list.add(
        "4.2.10",
        "The kubelet renews its client certificate.",
        finding,
        set("rotateCertificates", json!(true)),
    );
    let finding = fails_if(
        config["featureGates"]["RotateKubeletServerCertificate"] == false,
        "the gate RotateKubeletServerCertificate is off",
    );
    list.add(
        "4.2.11",
        "The kubelet may renew its serving certificate.",
        finding,
        left_out("it was turned off on purpose"),
    );
    let suites = Vec::from_iter(
        items(&config["tlsCipherSuites"]).filter_map(|it| Some(it.as_str()?.into())),
    );
    list.add(
        "4.2.12",
        "The kubelet allows only strong cipher suites.",
        weak_ciphers(&suites),
        left_out("older clients would be locked out"),
    );
    let finding =
        fails_if(config["podPidsLimit"].as_i64().unwrap_or(0) < 1, "podPidsLimit sets no limit");
    list.add(
        "4.2.13",
        "A pod's processes are limited in number.",
        finding,
        left_out(AT_NEXT_START),
    );
    let finding = fails_if(config["seccompDefault"] != true, "seccompDefault is false");
    list.add(
        "4.2.14",
        "Containers get the runtime's seccomp profile by default.",
        finding,
        left_out(AT_NEXT_START),
    );
    list.controls
}
