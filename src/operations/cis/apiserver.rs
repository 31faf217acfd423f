//! The apiserver's settings: sections 1.2 and 3.2.

use serde_json::{Value, json};

use super::Control;
use super::checklist::{
    Checklist, Finding, NEEDS_CERTIFICATE, NO_PROFILING, Remedy, Switch, edit, fails_if, left_out,
    weak_ciphers,
};
use super::host::Host;
use crate::change::Component::Apiserver;
use crate::change::{Recipe, no_uploads};
use crate::cluster::api::items;
use crate::plan::encryption;

pub const ANONYMOUS: &str = "1.2.1";
pub const AUDIT_LOG: &str = "1.2.16";
pub const AUDIT_POLICY: &str = "3.2.1";
/// The first minor version that can limit anonymous access to some paths.
const ANONYMOUS_PATHS_FROM: u64 = 32;
/// For the kubelet's probes, a load balancer, and a node that joins with a token.
const OPEN_PATHS: [&str; 4] =
    ["/healthz", "/livez", "/readyz", "/api/v1/namespaces/kube-public/configmaps/cluster-info"];
/// The same as in the recipe structured-authentication, so that the two can be used in any order.
const AUTHENTICATION_DIRECTORY: &str = "/etc/kubernetes/authentication";

pub fn controls(host: &Host) -> Vec<Control> {
    let mut list = Checklist::new(host, Apiserver);
    list.add(
        ANONYMOUS,
        "Anonymous requests are refused, or reach only listed paths.",
        anonymous(host, &list),
        close_anonymous(host, &list),
    );
    let static_tokens =
        fails_if(list.value("token-auth-file").is_some(), "--token-auth-file is set");
    list.add(
        "1.2.2",
        "No file of static tokens is used.",
        static_tokens,
        left_out("those who use the tokens would be locked out"),
    );
    authorizers(host, &mut list);
    admission(&mut list);
    list.require_switch("1.2.15", "The apiserver serves no profiling data.", NO_PROFILING, None);
    audit(host, &mut list);
    let lookup = Switch { flag: "service-account-lookup", by_default: true, wanted: true };
    list.require_switch(
        "1.2.21",
        "The token of a deleted service account is refused.",
        lookup,
        None,
    );
    let extension =
        Switch { flag: "service-account-extend-token-expiration", by_default: true, wanted: false };
    let why = "a client that never rereads its token would fail an hour later, after any rollback";
    list.require_switch(
        "1.2.30",
        "A pod's token is not accepted after its stated life.",
        extension,
        Some(why),
    );
    let why = "logs and exec would fail while kubelets sign their own certificates";
    list.require_set(
        "1.2.5",
        "The apiserver checks the kubelets' certificates.",
        &["kubelet-certificate-authority"],
        why,
    );
    for (id, title, flags) in [
        (
            "1.2.4",
            "The apiserver shows a certificate to kubelets.",
            &["kubelet-client-certificate", "kubelet-client-key"][..],
        ),
        (
            "1.2.22",
            "Service-account tokens are checked with a key of their own.",
            &["service-account-key-file"],
        ),
        (
            "1.2.23",
            "The apiserver shows a certificate to etcd.",
            &["etcd-certfile", "etcd-keyfile"],
        ),
        (
            "1.2.24",
            "The apiserver serves with a certificate that it was given.",
            &["tls-cert-file", "tls-private-key-file"],
        ),
        ("1.2.25", "Client certificates are checked against a CA.", &["client-ca-file"]),
        ("1.2.26", "The apiserver checks etcd's certificate.", &["etcd-cafile"]),
    ] {
        list.require_set(id, title, flags, NEEDS_CERTIFICATE);
    }
    let why =
        "it takes several passes and a key that you must keep; use the recipe encryption-at-rest";
    list.require_set(
        "1.2.27",
        "The apiserver has an encryption configuration.",
        &[encryption::FLAG],
        why,
    );
    list.add("1.2.28", "Secrets are written encrypted.", secrets(host, &list), left_out(why));
    let ciphers = weak_ciphers(&list.entries("tls-cipher-suites"));
    list.add(
        "1.2.29",
        "The apiserver allows only strong cipher suites.",
        ciphers,
        left_out("older clients would be locked out"),
    );
    list.controls
}

fn anonymous(host: &Host, list: &Checklist) -> Finding {
    match host.document(Apiserver, "authentication-config").transpose() {
        Err(reason) => Finding::Unknown(reason),
        Ok(Some(file)) if file["anonymous"].is_object() => {
            let rules = &file["anonymous"];
            let is_open = rules["enabled"] == true && items(&rules["conditions"]).next().is_none();
            fails_if(is_open, "its authentication file allows them on every path")
        }
        Ok(_) => fails_if(list.is_on("anonymous-auth", true), "they are allowed on every path"),
    }
}

fn close_anonymous(host: &Host, list: &Checklist) -> Remedy {
    if !host.facts.version.as_ref().is_ok_and(|version| version.minor >= ANONYMOUS_PATHS_FROM) {
        return left_out(
            "before Kubernetes 1.32, the apiserver's probes and `kubeadm join` would fail",
        );
    } else if list.value("oidc-issuer-url").is_some() {
        return left_out(
            "it takes an authentication file, which cannot be used beside the --oidc flags",
        );
    }
    let paths = OPEN_PATHS.iter().chain(&host.public_paths).map(|path| json!({"path": path}));
    let in_file = |fields: Value| json!([{"flag": "authentication-config", "fields": fields}]);
    Remedy::Edits(vec![
        json!({
            "unless": [{"flags": ["authentication-config"]}],
            "flags": {"set": {"authentication-config": format!("{AUTHENTICATION_DIRECTORY}/config.yaml")}},
            "volumes": [{"name": "authentication", "hostPath": AUTHENTICATION_DIRECTORY, "pathType": "Directory", "readOnly": true}],
            "configFiles": in_file(json!({"apiVersion": "apiserver.config.k8s.io/v1beta1", "kind": "AuthenticationConfiguration"})),
        }),
        json!({
            "flags": {"remove": ["anonymous-auth"]},
            "configFiles": in_file(json!({"anonymous": {"enabled": true, "conditions": Vec::from_iter(paths)}})),
        }),
    ])
}

fn authorizers(host: &Host, list: &mut Checklist) {
    let types = |file: Value| {
        items(&file["authorizers"]).filter_map(|it| Some(it["type"].as_str()?.into())).collect()
    };
    let modes = match host.document(Apiserver, "authorization-config") {
        Some(file) => file.map(types),
        None if list.value("authorization-mode").is_none() => Ok(vec!["AlwaysAllow".into()]),
        None => Ok(list.entries("authorization-mode")),
    };
    for (id, title, mode, is_wanted) in [
        ("1.2.6", "Requests are not all allowed.", "AlwaysAllow", false),
        ("1.2.7", "The Node authorizer is on.", "Node", true),
        ("1.2.8", "RBAC is on.", "RBAC", true),
    ] {
        let judge = |modes: &Vec<String>| {
            fails_if(
                modes.iter().any(|it| it == mode) != is_wanted,
                format!("its authorizers are {}", crate::list(modes)),
            )
        };
        let finding = modes.as_ref().map_or_else(|why| Finding::Unknown(why.clone()), judge);
        list.add(
            id,
            title,
            finding,
            left_out("other authorizers may lock out clients that work now"),
        );
    }
}

fn admission(list: &mut Checklist) {
    const ON: &str = "enable-admission-plugins";
    const OFF: &str = "disable-admission-plugins";
    for (id, plugin, why) in [
        ("1.2.3", "DenyServiceExternalIPs", "new Services with externalIPs would be refused"),
        ("1.2.9", "EventRateLimit", "it needs limits that only you can choose"),
        (
            "1.2.11",
            "AlwaysPullImages",
            "pods whose images were preloaded, or whose registry is down, would not start",
        ),
    ] {
        let finding = fails_if(!list.lists(ON, plugin), format!("--{ON} lacks it"));
        list.add(id, &format!("The admission plugin {plugin} is on."), finding, left_out(why));
    }
    let finding = fails_if(list.lists(ON, "AlwaysAdmit"), format!("--{ON} has it"));
    let remedy = edit(json!({"flags": {"removeMembers": {ON: ["AlwaysAdmit"]}}}));
    list.add("1.2.10", "The admission plugin AlwaysAdmit is off.", finding, remedy);
    for (id, plugin) in [("1.2.12", "ServiceAccount"), ("1.2.13", "NamespaceLifecycle")] {
        let finding = fails_if(list.lists(OFF, plugin), format!("--{OFF} has it"));
        let remedy = edit(json!({"flags": {"removeMembers": {OFF: [plugin]}}}));
        list.add(id, &format!("The admission plugin {plugin} is on."), finding, remedy);
    }
    let finding = fails_if(!list.lists(ON, "NodeRestriction"), format!("--{ON} lacks it"));
    let flags = json!({"addMembers": {ON: ["NodeRestriction"]}, "removeMembers": {OFF: ["NodeRestriction"]}});
    list.add(
        "1.2.14",
        "The admission plugin NodeRestriction is on.",
        finding,
        edit(json!({"flags": flags})),
    );
}

fn audit(host: &Host, list: &mut Checklist) {
    let (path, has_policy) =
        (list.value("audit-log-path"), list.value("audit-policy-file").is_some());
    let [days, files, megabytes] = ["maxage", "maxbackup", "maxsize"]
        .map(|it| list.value(&format!("audit-log-{it}")).and_then(|it| it.parse::<u64>().ok()));
    let is_new = path.is_none() && [days, files, megabytes] == [None; 3];
    let most_files = files.unwrap_or(0).max(10).saturating_add(1);
    let most_megabytes = megabytes.unwrap_or(0).max(100).saturating_mul(most_files);
    let with_room = |remedy| match files.unwrap_or(0) {
        _ if path.as_deref() == Some("-") => remedy,
        0 if !is_new => {
            left_out("without --audit-log-maxbackup, the audit log could fill its disk")
        }
        _ if (host.room_for_logs >> 20) / 2 < most_megabytes => {
            left_out("the disk has too little room for the audit log")
        }
        _ => remedy,
    };
    let recipe = Recipe::named("audit-logging").and_then(|recipe| recipe.change(&[], &no_uploads));
    let new_log = with_room(match recipe {
        _ if path.is_none() && list.value("audit-webhook-config-file").is_some() => {
            left_out("audit events go to a webhook, and may be too many for a file")
        }
        Ok(change) => Remedy::Edits(items(&change.as_document()["edits"]).cloned().collect()),
        Err(error) => Remedy::LeftOut(error.to_string()),
    });
    list.add(
        AUDIT_LOG,
        "The apiserver writes an audit log.",
        fails_if(path.is_none(), "--audit-log-path is not set"),
        new_log.clone(),
    );
    list.add(
        AUDIT_POLICY,
        "The apiserver has an audit policy.",
        fails_if(!has_policy, "--audit-policy-file is not set"),
        new_log.clone(),
    );
    for (id, title, flag, least) in [
        ("1.2.17", "Audit logs have a limit of 30 days or more.", "audit-log-maxage", 30),
        ("1.2.18", "Audit logs have a limit of 10 files or more.", "audit-log-maxbackup", 10),
        ("1.2.19", "Audit logs are rotated at 100 MB or more.", "audit-log-maxsize", 100),
    ] {
        let limit = list.value(flag).and_then(|value| value.parse::<u64>().ok()).unwrap_or(0);
        let finding = match limit {
            _ if path.as_deref() == Some("-") => Finding::NotApplicable,
            0 => Finding::Fail(format!("--{flag} sets no limit")),
            _ => fails_if(limit < least, format!("--{flag} is {limit}")),
        };
        // The conditions keep a higher limit on another master, and one that has none.
        let raise = edit(json!({
            "if": [{"flags": [flag], "atLeast": "1"}],
            "unless": [{"flags": [flag], "atLeast": least.to_string()}],
            "flags": {"set": {flag: least.to_string()}},
        }));
        let remedy = match limit {
            0 if is_new => new_log.clone(),
            0 => left_out("a new limit could delete audit logs that are kept now"),
            _ => with_room(raise),
        };
        list.add(id, title, finding, remedy);
    }
}

fn secrets(host: &Host, list: &Checklist) -> Finding {
    let config = host
        .text(Apiserver, encryption::FLAG)
        .and_then(|text| encryption::Config::parse(text.as_bytes()));
    match config {
        None if list.value(encryption::FLAG).is_some() => {
            Finding::Unknown("its encryption file cannot be read".into())
        }
        config => fails_if(
            config.unwrap_or_default().writer(&"secrets".into()).prefix.is_plaintext(),
            "they are written as they are",
        ),
    }
}
