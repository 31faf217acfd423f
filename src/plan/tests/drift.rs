use super::*;
use crate::plan::drift::{DriftStatus, DriftedItem, compare};

fn states(changes: &[&Change], flags: &str) -> Vec<DriftStatus> {
    compare(&desired(changes), &facts(&pod(KCM, flags), &[]))
        .iter()
        .map(|drift| drift.state)
        .collect()
}

#[test]
fn drift_compares_effective_values_and_ignores_formatting() {
    let fix = recipe("cronjob-controller-v2");
    assert_eq!(
        states(&[&fix], "--feature-gates, 'A=false,CronJobControllerV2=true'"),
        [DriftStatus::Holds]
    );
    assert_eq!(
        states(&[&fix], "--feature-gates=CronJobControllerV2=false"),
        [DriftStatus::Drifted]
    );
    assert_eq!(states(&[&set(KCM, "v=2")], "--v=1, --v=2"), [DriftStatus::Holds]);
}

#[test]
fn a_change_for_another_version_is_retired_and_with_no_version_unknown() {
    let mut facts = facts(&pod(KCM, "--v=1"), &[]);
    for (version, state) in [
        (Ok(parse_version("v1.21.0").unwrap()), DriftStatus::Retired),
        (Err("down".into()), DriftStatus::Unknown),
    ] {
        facts.version = version;
        assert_eq!(compare(&desired(&[&recipe("cronjob-controller-v2")]), &facts)[0].state, state);
    }
}

#[test]
fn a_later_change_decides_what_both_set_and_is_named() {
    let (earlier, later) = (change_of(KCM, "flags: {set: {v: 2, a: 1}}"), set(KCM, "v=3"));
    let verdicts = |flags| compare(&desired(&[&earlier, &later]), &facts(&pod(KCM, flags), &[]));
    let whole = verdicts("--v=3, --a=1");
    assert_eq!([whole[0].state, whole[1].state], [DriftStatus::Superseded, DriftStatus::Holds]);
    assert_eq!(whole[0].details, ["--v of kube-controller-manager is set by inline-v"]);
    let lost = verdicts("--v=3").remove(0);
    assert_eq!(lost.drifted, [DriftedItem::Setting(KCM, Setting::Flag("a".into()))]);
}

#[test]
fn a_list_that_a_later_change_adds_to_is_still_watched() {
    let whole = set(KCM, "controllers=a,b");
    let entry = change_of(KCM, "flags: {addMembers: {controllers: [c]}}");
    assert_eq!(states(&[&whole, &entry], "'--controllers=a,b,c'")[1], DriftStatus::Holds);
    assert_eq!(states(&[&whole, &entry], "'--controllers=a,c'")[0], DriftStatus::Drifted);
}

#[test]
fn a_flag_that_the_schedulers_file_overrules_is_superseded_by_that_file() {
    let text = pod(Component::Scheduler, "--profiling=false, --config=/etc/s.yaml");
    let changes = desired(&[&set(Component::Scheduler, "profiling=false")]);
    let verdict = compare(&changes, &facts(&text, &[])).remove(0);
    assert_eq!(verdict.state, DriftStatus::Superseded);
    assert!(verdict.details[0].ends_with("overruled by /etc/s.yaml"));
}
