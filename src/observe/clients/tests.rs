use serde_json::json;

use super::probe::Failure;
use super::*;

/// Each look is a second, and what was missing then.
fn after(looks: &[(u64, &[Loss])]) -> Progress {
    let (mut proof, start) = (Proof::new(Duration::from_secs(60)), Instant::now());
    let seen = looks.iter().map(|(at, lost)| proof.observe(start + Duration::from_secs(*at), lost));
    seen.collect::<Vec<_>>().pop().unwrap()
}

fn has_failed(progress: Progress) -> bool {
    matches!(progress, Progress::Failed(_))
}

#[test]
fn opened_access_fails_at_the_first_look() {
    assert!(has_failed(after(&[(0, &[Loss::Dangerous("open".into())])])));
}

#[test]
fn a_refusal_fails_in_seconds_and_silence_only_at_the_time_out() {
    let (refused, silent) = ([Loss::Refused("401".into())], [Loss::Unanswered("503".into())]);
    assert_eq!(after(&[(0, &refused), (4, &refused)]), Progress::Waiting("401".into()));
    assert!(has_failed(after(&[(0, &refused), (5, &refused)])));
    assert!(!has_failed(after(&[(0, &silent), (59, &silent)])));
    assert!(has_failed(after(&[(0, &silent), (60, &silent)])));
    assert!(!has_failed(after(&[(0, &silent), (30, &refused)])));
    assert_eq!(after(&[(0, &refused), (9, &[])]), Progress::Done);
}

#[test]
fn only_a_master_that_disagrees_with_all_the_others_has_strayed() {
    let uid = |uid: &str| Ok(uid.to_owned());
    let silent = || Err(Failure::NoAnswer(String::new()));
    assert!(note::has_strayed(&uid("b"), &[uid("a"), silent()]));
    assert!(note::has_strayed(&Err(Failure::Status(403, String::new())), &[uid("a")]));
    assert!(!note::has_strayed(&uid("b"), &[uid("a"), uid("b")]));
    assert!(!note::has_strayed(&uid("b"), &[silent()]));
    assert!(!note::has_strayed(&silent(), &[uid("a")]));
}

#[test]
fn accepting_new_tokens_does_not_excuse_opened_access() {
    let excuses = |ability: Ability| ability.guards().any(|guard| guard == Guard::Tokens);
    assert!(excuses(Ability::OldToken { token: String::new(), expires: Default::default() }));
    assert!(!excuses(Ability::Refused { token: None }));
}

#[test]
fn a_webhook_is_tried_with_the_first_thing_that_it_sees_created() {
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
fn a_dry_run_is_placed_and_labelled_as_the_webhook_selects() {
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
fn silent_failures_are_summed_by_webhook() {
    let metrics = "# HELP apiserver_admission_webhook_fail_open_count\n\
        apiserver_admission_webhook_fail_open_count{name=\"a.example\",type=\"admit\"} 2\n\
        apiserver_admission_webhook_fail_open_count{name=\"a.example\",type=\"validating\"} 1e+06\n";
    assert_eq!(webhooks::failed_open(metrics), [("a.example".into(), 1_000_002)].into());
}
