use super::*;

#[track_caller]
fn check(before: &str, flags: &str, after: &str) {
    let list = |words: &str| format!("args:\n    - {}", words.replace(' ', "\n    - "));
    check_edits(&list(before), &written(&format!("flags: {{{flags}}}")), &list(after));
}

#[test]
fn members_are_added_and_removed_and_the_rest_keep_their_order() {
    check("--a=Z,B", "addMembers: {a: [B, A]}", "--a=Z,B,A");
    check("--a Z,B,", "addMembers: {a: [A]}, removeMembers: {a: [Z]}", "--a B,A,");
    check("--v=1", "addMembers: {a: [A]}", "--v=1 --a=A");
    check("--v=1 --a=A", "removeMembers: {a: [A]}", "--v=1");
    let sni = "--tls-sni-cert-key=a,b";
    check(sni, "addMembers: {tls-sni-cert-key: ['c,d']}", &format!("{sni} --tls-sni-cert-key=c,d"));
    check("--a=http://__IP__:1", "addMembers: {a: [B]}", "--a=http://__IP__:1,B");
}

#[test]
fn a_member_is_looked_for_in_every_effective_occurrence() {
    check(
        "--etcd-servers=A --etcd-servers=B",
        "addMembers: {etcd-servers: [A]}",
        "--etcd-servers=A --etcd-servers=B",
    );
    check(
        "--etcd-servers=A,B --etcd-servers=A",
        "removeMembers: {etcd-servers: [A]}",
        "--etcd-servers=B",
    );
    check("--a=A --a=B", "addMembers: {a: [A]}", "--a=A --a=B,A");
    // For etcd's list flags, the last occurrence wins.
    let ciphers = "--cipher-suites=A --cipher-suites=B";
    check(ciphers, "addMembers: {cipher-suites: [A]}", &format!("{ciphers},A"));
    check("--v=1 --a=A --a=B", "removeMembers: {a: [B]}", "--v=1");
}

#[test]
fn keys_are_set_in_place_added_and_removed() {
    check("--a=x=1,y,z=3", "keys: {a: {x: null, y: 2, w: ''}}", "--a=y=2,z=3,w=");
    let claims = "keys: {oidc-required-claim: {b: 'x,y'}}";
    check(
        "--oidc-required-claim=a=1 --v=1",
        claims,
        "--oidc-required-claim=a=1 --oidc-required-claim=b=x,y --v=1",
    );
}

#[test]
fn repeated_flags_are_put_in_the_given_order_with_the_fewest_edits() {
    check("--i=old --v=1", "repeat: {i: [new, old]}", "--i=new --i=old --v=1");
    check("--i a --v=1", "repeat: {i: [a, b]}", "--i a --i=b --v=1");
    check("--i=a --v=1 --i=b", "repeat: {i: [b, a]}", "--v=1 --i=b --i=a");
    check("--i a --i=b --i=c", "repeat: {i: [x, c]}", "--i x --i=c");
    let issuers = "--service-account-issuer=b --service-account-issuer=a";
    check(issuers, "set: {v: 1}", &format!("{issuers} --v=1"));
}

#[test]
fn a_list_whose_members_cannot_be_seen_is_refused() {
    for (args, flags, reason) in [
        ("--v=1", "addMembers: {controllers: [x]}", "uses a default"),
        (
            "--authorization-mode=RBAC",
            "removeMembers: {authorization-mode: [RBAC]}",
            "uses a default",
        ),
        ("'--controllers=*,-x'", "addMembers: {controllers: [x]}", "the opposite"),
        ("--runtime-config=__CONFIG__", "keys: {runtime-config: {a: b}}", "placeholder"),
    ] {
        let message = refusal(&format!("args: [{args}]"), &written(&format!("flags: {{{flags}}}")));
        assert!(message.contains(reason), "{message}");
    }
}
