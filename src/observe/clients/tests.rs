use serde_json::json;

use super::probe::Failure;
use super::*;

/// Each sample is a time in seconds, and the capabilities that were lost at that time.
fn after(samples: &[(u64, &[CapabilityLoss])]) -> Progress {
    let (mut proof, start) = (CapabilityWatch::new(Duration::from_secs(60)), Instant::now());
    let results =
        samples.iter().map(|(at, lost)| proof.observe(start + Duration::from_secs(*at), lost));
    results.collect::<Vec<_>>().pop().unwrap()
}

fn has_failed(progress: Progress) -> bool {
    matches!(progress, Progress::Failed(_))
}

#[test]
fn newly_opened_access_fails_immediately() {
    assert!(has_failed(after(&[(0, &[CapabilityLoss::Dangerous("open".into())])])));
}

#[test]
fn a_refusal_fails_in_seconds_and_no_answer_fails_only_at_the_timeout() {
    let (refused, silent) =
        ([CapabilityLoss::Refused("401".into())], [CapabilityLoss::Unanswered("503".into())]);
    assert_eq!(after(&[(0, &refused), (4, &refused)]), Progress::Waiting("401".into()));
    assert!(has_failed(after(&[(0, &refused), (5, &refused)])));
    assert!(!has_failed(after(&[(0, &silent), (59, &silent)])));
    assert!(has_failed(after(&[(0, &silent), (60, &silent)])));
    assert!(!has_failed(after(&[(0, &silent), (30, &refused)])));
    assert_eq!(after(&[(0, &refused), (9, &[])]), Progress::Done);
}

#[test]
fn a_master_serves_another_cluster_only_if_it_disagrees_with_all_the_others() {
    let uid = |uid: &str| Ok(uid.to_owned());
    let silent = || Err(Failure::NoAnswer(String::new()));
    assert!(baseline::serves_another_cluster(&uid("b"), &[uid("a"), silent()]));
    assert!(baseline::serves_another_cluster(
        &Err(Failure::Status(403, String::new())),
        &[uid("a")]
    ));
    assert!(!baseline::serves_another_cluster(&uid("b"), &[uid("a"), uid("b")]));
    assert!(!baseline::serves_another_cluster(&uid("b"), &[silent()]));
    assert!(!baseline::serves_another_cluster(&silent(), &[uid("a")]));
}

#[test]
fn accepting_the_tokens_guard_does_not_allow_newly_opened_access() {
    let excuses = |ability: Capability| ability.guards().any(|guard| guard == Guard::Tokens);
    assert!(excuses(Capability::OldToken { token: String::new(), expires: Default::default() }));
    assert!(!excuses(Capability::Refused { token: None }));
}

#[test]
fn a_webhook_is_tested_with_the_first_resource_whose_creation_it_matches() {
    let rule = |operation, group, resource| json!({"operations": [operation], "apiGroups": [group], "apiVersions": ["*"], "resources": [resource]});
    let skipped = [rule("DELETE", "", "pods"), rule("*", "", "pods/exec")];
    for (last, wanted) in [
        (rule("CREATE", "apps", "deployments"), Some(("apps", "*", "deployments"))),
        (rule("*", "*", "*/*"), Some(("", "v1", "configmaps"))),
        (rule("UPDATE", "", "pods"), None),
    ] {
        assert_eq!(webhooks::target(&json!({"rules": [skipped[0], skipped[1], last]})), wanted);
    }
}

#[test]
fn a_dry_run_matches_the_webhooks_namespace_and_object_selectors() {
    let is = |key, operator, values: &[&str]| json!({"key": key, "operator": operator, "values": values});
    let selection = selection::WebhookSelectors::of(&json!({
        "namespaceSelector": {"matchLabels": {"inject": "on"}},
        "objectSelector": {
            "matchLabels": {"a": "1"},
            "matchExpressions": [is("b", "In", &["2"]), is("c", "Exists", &[]), is("d", "NotIn", &["4"])],
        },
    }));
    assert_eq!(selection.namespaces, "inject=on");
    assert_eq!(json!(selection.labels), json!({"a": "1", "b": "2", "c": ""}));
}

#[test]
fn fail_open_counts_are_summed_by_webhook() {
    let metrics = "# HELP apiserver_admission_webhook_fail_open_count\n\
        apiserver_admission_webhook_fail_open_count{name=\"a.example\",type=\"admit\"} 2\n\
        apiserver_admission_webhook_fail_open_count{name=\"a.example\",type=\"validating\"} 1e+06\n";
    assert_eq!(webhooks::fail_open_counts(metrics), [("a.example".into(), 1_000_002)].into());
}
