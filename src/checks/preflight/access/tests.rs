use std::rc::Rc;

use super::*;
use crate::change::Flags;
use crate::checks::Verdict;

const KUBEADM: &str = "--authorization-mode=Node,RBAC --client-ca-file=/ca \
    --enable-admission-plugins=NodeRestriction --requestheader-allowed-names=front-proxy-client \
    --requestheader-client-ca-file=/proxy-ca --service-account-issuer=old \
    --service-account-key-file=/key --service-account-signing-key-file=/signing";

const FILES: [(&str, &str); 8] = [
    ("/only-probes", "anonymous: {enabled: true, conditions: [{path: /livez}, {path: /readyz}]}"),
    (
        "/only-health",
        "anonymous: {enabled: true, conditions: [{path: /livez}, {path: /readyz}, {path: /healthz}]}",
    ),
    ("/jwt", "jwt: [{issuer: {url: 'https://sso'}}]"),
    ("/ca", include_str!("../../../../tests/fixtures/authorities/first.crt")),
    ("/renewed-ca", include_str!("../../../../tests/fixtures/authorities/first-renewed.crt")),
    ("/proxy-ca", include_str!("../../../../tests/fixtures/authorities/second.crt")),
    ("/open", "authorizers: [{type: RBAC}, {type: AlwaysAllow}]"),
    ("/closed", "authorizers: [{type: Node}, {type: RBAC}]"),
];

fn keys(names: &str) -> String {
    let block = |name| format!("-----BEGIN PUBLIC KEY-----\nAAA{name}\n-----END PUBLIC KEY-----\n");
    names.chars().map(block).collect()
}

/// `/key` holds a key for each letter of `trusted`, and `/keyX` the key X.
fn config(flags: &str, trusted: &'static str) -> Config<'static> {
    let files = move |path: &str| match path.strip_prefix("/key") {
        Some(names) => Some(keys(if names.is_empty() { trusted } else { names })),
        None => FILES.iter().find(|(name, _)| *name == path).map(|(_, text)| text.to_string()),
    };
    Config {
        flags: Flags::parse(&flags.split_whitespace().map(Into::into).collect::<Vec<_>>()),
        files: Rc::new(move |path| files(path).map(String::into_bytes)),
    }
}

fn refusals(before: &Config, after: &Config, reverts: bool) -> Vec<Guard> {
    let AccessRisks { opened, lost } =
        assess_risks(&Transition { before, after, reverts, reverts_last_signer: reverts });
    opened.iter().chain(&lost).map(|check| check.guard.unwrap()).collect()
}

/// The guards that refuse an edit of kubeadm's flags: `old` is replaced by `new`, or if `old` is
/// empty, `new` is appended.
fn refusals_for_edit(old: &str, new: &str) -> Vec<Guard> {
    assert!(KUBEADM.contains(old));
    let after = if old.is_empty() { format!("{KUBEADM} {new}") } else { KUBEADM.replace(old, new) };
    refusals(&config(KUBEADM, "A"), &config(&after, "A"), false)
}

#[test]
fn switching_storage_opening_access_or_invalidating_credentials_is_refused() {
    use Guard::*;
    for (old, new, guard) in [
        ("", "--etcd-prefix=/other", Storage),
        ("", "--etcd-prefix=", Storage),
        ("", "--etcd-servers-overrides=/secrets#https://other:2379", Storage),
        ("issuer=old", "issuer=new", Tokens),
        ("", "--api-audiences=other", Tokens),
        ("file=/key", "file=/keyB", Tokens),
        ("--service-account-key-file=/key", "", Tokens),
        ("--authorization-mode=Node,RBAC", "", Authorization),
        ("Node,RBAC", "Node,RBAC,AlwaysAllow", Authorization),
        ("--authorization-mode=Node,RBAC", "--authorization-config=/open", Authorization),
        ("Node,RBAC", "RBAC", Authorization),
        ("Node,RBAC", "Node", Authorization),
        ("NodeRestriction", "AlwaysPullImages", Authorization),
        ("", "--disable-admission-plugins=ValidatingAdmissionWebhook", Authorization),
        ("", "--insecure-port=8080", Authorization),
        ("", "--service-account-lookup=false", Authentication),
        ("names=front-proxy-client", "names=", Authentication),
        ("--client-ca-file=/ca", "--client-ca-file=/proxy-ca", ClientCertificates),
        ("--client-ca-file=/ca", "", ClientCertificates),
    ] {
        assert_eq!(refusals_for_edit(old, new), [guard], "{old} to {new}");
    }
}

#[test]
fn ordinary_changes_and_the_safe_ways_pass() {
    for (old, new) in [
        ("", "--event-ttl=2h --anonymous-auth=false --insecure-port=0"),
        ("", "--etcd-prefix=/registry/"),
        ("", "--etcd-servers-overrides=/events#https://events:2379"),
        ("", "--service-account-issuer=new"),
        ("", "--api-audiences=old,vault"),
        ("", "--service-account-key-file=/keyB"),
        ("file=/key", "file=/keyBA"),
        ("Node,RBAC", "Node,Webhook,RBAC"),
        ("--authorization-mode=Node,RBAC", "--authorization-config=/closed"),
        ("NodeRestriction", "NodeRestriction,AlwaysPullImages"),
        ("--client-ca-file=/ca", "--client-ca-file=/renewed-ca"),
    ] {
        assert_eq!(refusals_for_edit(old, new), [], "{old} to {new}");
    }
}

#[test]
fn a_repair_may_make_a_master_like_its_peers_and_nothing_else() {
    let refusals = |is_healthy, own: &str, after: &str, peers: &[&str]| {
        let after = config(after, "A");
        let from = |before: &str| {
            let before = &config(before, "A");
            assess_risks(&Transition {
                before,
                after: &after,
                reverts: false,
                reverts_last_signer: false,
            })
        };
        let on_peers = Vec::from_iter(peers.iter().map(|peer| from(peer)));
        let checks = match is_healthy {
            true => refusals_when_healthy(from(own), &on_peers),
            false => refusals_when_broken(from(own), &on_peers, &after, false),
        };
        Vec::from_iter(checks.iter().filter_map(|check| check.guard))
    };
    let drifted = &format!("{KUBEADM} --etcd-prefix=/other");
    for is_healthy in [true, false] {
        assert_eq!(refusals(is_healthy, drifted, KUBEADM, &[KUBEADM, KUBEADM]), []);
        assert_eq!(refusals(is_healthy, drifted, KUBEADM, &[drifted, drifted]), [Guard::Storage]);
    }
    let mistyped = |flag: &str| format!("{KUBEADM} --etcd-prefix=/other").replace(flag, "--typo");
    for (flag, guard) in
        [("--authorization-mode", Guard::Authorization), ("--etcd-prefix", Guard::Storage)]
    {
        assert_eq!(refusals(false, &mistyped(flag), &mistyped(flag), &[drifted, drifted]), [guard]);
    }
    let alone = mistyped("--authorization-mode");
    assert_eq!(refusals(false, &alone, &alone, &[]), [Guard::Authorization]);
    let insecure = &format!("{KUBEADM} --insecure-port=8080");
    assert_eq!(refusals(false, KUBEADM, insecure, &[]), [Guard::Authorization]);
    let foreign = &format!("{KUBEADM} --client-ca-file=/proxy-ca --anonymous-auth=false");
    assert_eq!(refusals(false, foreign, KUBEADM, &[]), []);
    let ahead = &format!("{KUBEADM} --service-account-issuer=new");
    assert_eq!(refusals(false, KUBEADM, KUBEADM, &[ahead, ahead]), []);
}

#[test]
fn a_cluster_that_is_open_already_can_still_be_changed_and_closed() {
    for after in ["--event-ttl=2h", "--authorization-mode=Node,RBAC"] {
        assert_eq!(refusals(&config("", ""), &config(after, ""), false), []);
    }
}

#[test]
fn anonymous_access_comes_back_only_by_a_revert_and_no_revert_turns_authorization_off() {
    let (closed, usual) =
        (config(&format!("{KUBEADM} --anonymous-auth=false"), "A"), config(KUBEADM, "A"));
    assert_eq!(refusals(&closed, &usual, false), [Guard::Authentication]);
    assert_eq!(refusals(&closed, &usual, true), []);
    let open = config(&KUBEADM.replace("Node,RBAC", "AlwaysAllow"), "A");
    assert_eq!(refusals(&usual, &open, true), [Guard::Authorization]);
}

#[test]
fn only_a_revert_may_remove_an_authentication_method() {
    let (usual, with) = (config(KUBEADM, "A"), |flag| config(&format!("{KUBEADM} {flag}"), "A"));
    for (flag, guard) in [
        ("--oidc-issuer-url=https://sso", Guard::SignIn),
        ("--authentication-config=/jwt", Guard::SignIn),
        ("--token-auth-file=/tokens", Guard::SignIn),
        ("--authentication-token-webhook-config-file=/hook", Guard::SignIn),
        ("--enable-bootstrap-token-auth", Guard::SignIn),
        ("--authorization-mode=Webhook", Guard::Authorization),
    ] {
        assert_eq!(refusals(&with(flag), &usual, false), [guard], "{flag}");
        assert_eq!(refusals(&with(flag), &usual, true), [], "{flag}");
    }
    let by_flag = with("--oidc-issuer-url=https://sso");
    assert_eq!(refusals(&by_flag, &with("--authentication-config=/jwt"), false), []);
    assert_eq!(refusals(&by_flag, &with("--oidc-issuer-url=https://new"), false), [Guard::SignIn]);
}

#[test]
fn an_issuer_or_key_may_be_removed_only_if_it_never_signed() {
    let usual = config(KUBEADM, "A");
    for both in
        [config(&format!("{KUBEADM} --service-account-issuer=new"), "A"), config(KUBEADM, "AB")]
    {
        assert_eq!(refusals(&both, &usual, false), [Guard::Tokens]);
        assert_eq!(refusals(&both, &usual, true), []);
    }
    let signing = config(&format!("--service-account-issuer=new {KUBEADM}"), "A");
    assert_eq!(refusals(&signing, &usual, true), [Guard::Tokens]);
}

#[test]
fn an_issuer_signs_only_once_every_peer_accepts_it() {
    let second = format!("{KUBEADM} --service-account-issuer=new");
    let first = config(&format!("--service-account-issuer=new {KUBEADM}"), "A");
    assert_eq!(tokens::new_issuer(&config(KUBEADM, ""), &first).unwrap(), "new");
    assert_eq!(tokens::new_issuer(&config(KUBEADM, ""), &config(&second, "")), None);
    let verdict = |flags: &str, may_lag| {
        let peer = Peer { name: "m2".into(), config: config(flags, ""), may_lag };
        tokens::check_peers_accept_issuer("new", &Ok(vec![peer])).map(|check| check.verdict)
    };
    assert_eq!(verdict(&second, false), None);
    assert_eq!(verdict(KUBEADM, false), Some(Verdict::Fail));
    assert_eq!(verdict(KUBEADM, true), Some(Verdict::Unknown));
    assert!(tokens::check_peers_accept_issuer("new", &Err(String::new())).unwrap().blocks());
}

#[test]
fn a_second_issuer_is_refused_for_an_apiserver_that_supports_only_one() {
    let (one, two) =
        (config(KUBEADM, ""), config(&format!("{KUBEADM} --service-account-issuer=new"), ""));
    assert_eq!(tokens::check_single_issuer(&one, &two).unwrap().guard, None);
    assert_eq!(tokens::check_single_issuer(&two, &one), None);
}

#[test]
fn letting_etcd_serve_clients_without_certificates_is_refused() {
    let closed =
        "--client-cert-auth=true --trusted-ca-file=/ca --listen-client-urls=https://a:2379";
    let opens = |before, after: &str| {
        !authentication::check_etcd_client_auth(&config(before, ""), &config(after, "")).is_empty()
    };
    assert!(opens(closed, "--listen-client-urls=https://a:2379"));
    assert!(opens(closed, &format!("{closed},http://127.0.0.1:4001")));
    assert!(!opens(
        closed,
        &format!("{closed},https://b:2379 --listen-metrics-urls=http://a:2381")
    ));
    assert!(!opens("--listen-client-urls=http://a:2379", "--listen-client-urls=http://b:2379"));
}

#[test]
fn an_address_or_an_anonymous_health_check_that_works_now_must_stay() {
    let guards = |before, after| {
        let lost = reach::checks(&config(before, ""), &config(after, ""));
        Vec::from_iter(lost.into_iter().filter_map(|check| check.guard))
    };
    for narrower in ["--bind-address=192.0.2.1", "--bind-address=127.0.0.1", "--secure-port=443"] {
        assert_eq!(guards("", narrower), [Guard::Addresses], "{narrower}");
    }
    assert_eq!(guards("--bind-address=192.0.2.1", "--bind-address=192.0.2.2"), [Guard::Addresses]);
    for closing in ["--anonymous-auth=false", "--authentication-config=/only-probes"] {
        assert_eq!(guards("", closing), [Guard::AnonymousHealth], "{closing}");
    }
    assert_eq!(guards("--bind-address=192.0.2.1", "--bind-address=::"), []);
    assert_eq!(guards("", "--authentication-config=/only-health"), []);
}
