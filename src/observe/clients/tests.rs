use serde_json::json;

use super::probe::Failure;
use super::*;

/// Each sample is a time in seconds, and the capabilities that were lost at that time.
fn after(samples: &[(u64, &[Loss])]) -> Progress {
    let (mut proof, start) = (Proof::new(Duration::from_secs(60)), Instant::now());
    let results =
        samples.iter().map(|(at, lost)| proof.observe(start + Duration::from_secs(*at), lost));
    results.collect::<Vec<_>>().pop().unwrap()
}

fn has_failed(progress: Progress) -> bool {
    matches!(progress, Progress::Failed(_))
}

#[test]
fn newly_opened_access_fails_immediately() {
    assert!(has_failed(after(&[(0, &[Loss::Dangerous("open".into())])])));
}

#[test]
fn a_refusal_fails_in_seconds_and_no_answer_fails_only_at_the_timeout() {
    let (refused, silent) = ([Loss::Refused("401".into())], [Loss::Unanswered("503".into())]);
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
    assert!(note::has_strayed(&uid("b"), &[uid("a"), silent()]));
    assert!(note::has_strayed(&Err(Failure::Status(403, String::new())), &[uid("a")]));
    assert!(!note::has_strayed(&uid("b"), &[uid("a"), uid("b")]));
    assert!(!note::has_strayed(&uid("b"), &[silent()]));
    assert!(!note::has_strayed(&silent(), &[uid("a")]));
}

#[test]
fn accepting_the_tokens_guard_does_not_allow_newly_opened_access() {
    let excuses = |ability: Ability| ability.guards().any(|guard| guard == Guard::Tokens);
    assert!(excuses(Ability::OldToken { token: String::new(), expires: Default::default() }));
    assert!(!excuses(Ability::Refused { token: None }));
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
    let selection = selection::Selection::of(&json!({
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
    assert_eq!(webhooks::failed_open(metrics), [("a.example".into(), 1_000_002)].into());
}
