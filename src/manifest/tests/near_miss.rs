use super::*;

fn suggestions(pod: &str, body: &str) -> Vec<String> {
    let misses = Pod::parse(&format!("{HEAD}{pod}\n")).unwrap().near_misses(&written(body)[0]);
    misses.into_iter().filter(|miss| miss.is_typo).map(|miss| miss.suggestion).collect()
}

#[test]
fn a_removal_that_nearly_matches_suggests_the_existing_name() {
    let pod = "args: [--profiling, --plugins=Alpha, --k=batch/v1=true, --feature-gates=Gate=true]\n    \
               env: [{name: GOMAXPROCS}]\n  volumes: [{name: audit-log}]\n\
               metadata: {labels: {tier: a}, annotations: {a.io/scrape: a}}";
    for (body, near) in [
        ("flags: {remove: [profilng, other]}", "--profiling"),
        ("flags: {removeMembers: {plugins: [Alpah]}}", "Alpha"),
        ("flags: {removeMembers: {plugin: [Alpha, Beta]}}", "--plugins"),
        ("flags: {keys: {k: {bacth/v1: null}}}", "batch/v1"),
        ("featureGates: {Gates: null}", "Gate"),
        ("env: {GOMAXPROC: null}", "GOMAXPROCS"),
        ("labels: {teir: null}", "tier"),
        ("annotations: {a.io/scrap: null}", "a.io/scrape"),
        ("volumes: [{name: audit-logs, absent: true}]", "audit-log"),
    ] {
        assert_eq!(suggestions(pod, body), [near], "{body}");
    }
}

#[test]
fn a_name_that_exists_or_is_used_by_the_same_change_is_not_a_near_miss() {
    let pod = "args: [--authorization-mode=RBAC, '--event-ttl 2h', --event-ttls=1, --k=batch/v1=true]\n    \
               env: [{name: HTTP_PROXY}]";
    for body in [
        "flags: {remove: [authorisation-mode], set: {authorization-mode: RBAC}}",
        "flags: {remove: [event-ttl]}",
        "flags: {keys: {k: {bacth/v1: false}}}",
        "env: {http_proxy: null}",
    ] {
        assert_eq!(suggestions(pod, body), [""; 0], "{body}");
    }
}

#[test]
fn a_new_key_that_nearly_matches_gets_the_nearest_name() {
    let pod = Pod::parse(&format!("{HEAD}args: [--k=batch/v1=true]")).unwrap();
    let misses = pod.near_misses(&written("flags: {keys: {k: {bacth/v1: false}}}")[0]);
    assert_eq!(
        misses[0].to_string(),
        "kube-apiserver has no --k key bacth/v1; did you mean batch/v1?"
    );
}
