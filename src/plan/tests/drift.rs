use serde_json::json;

use super::*;
use crate::plan::drift::{Standing, compare};
use crate::plan::kubeadm::Export;

fn states(changes: &[&Change], flags: &str) -> Vec<Standing> {
    compare(changes, &facts(&pod(KCM, flags), &[])).iter().map(|drift| drift.state).collect()
}

#[test]
fn drift_goes_by_meaning() {
    let cure = recipe("cronjob-controller-v2");
    assert_eq!(
        states(&[&cure], "--feature-gates, 'A=false,CronJobControllerV2=true'"),
        [Standing::Holds]
    );
    assert_eq!(states(&[&cure], "--feature-gates=CronJobControllerV2=false"), [Standing::Drifted]);
    assert_eq!(states(&[&set(KCM, "v=2")], "--v=1, --v=2"), [Standing::Holds]);
}

#[test]
fn a_change_for_another_version_is_retired_and_with_no_version_unknown() {
    let mut facts = facts(&pod(KCM, "--v=1"), &[]);
    for (version, state) in [
        (Ok(parse_version("v1.21.0").unwrap()), Standing::Retired),
        (Err("down".into()), Standing::Unknown),
    ] {
        facts.version = version;
        assert_eq!(compare(&[&recipe("cronjob-controller-v2")], &facts)[0].state, state);
    }
}

#[test]
fn a_later_change_decides_what_both_set() {
    let (earlier, later) = (change_of(KCM, "flags: {set: {v: 2, a: 1}}"), set(KCM, "v=3"));
    assert_eq!(states(&[&earlier, &later], "--v=3, --a=1"), [Standing::Holds; 2]);
    let lost = compare(&[&earlier, &later], &facts(&pod(KCM, "--v=3"), &[])).remove(0);
    assert_eq!((lost.state, lost.overridden, lost.details.len()), (Standing::Drifted, true, 1));
}

#[test]
fn the_export_has_the_shape_of_each_kubeadm_and_names_what_it_leaves_out() {
    let change = change_of(
        KCM,
        "flags: {set: {v: 2}, remove: [profiling]}, volumes: [{name: a, hostPath: /a}]",
    );
    let export = Export::new(&[&change], &facts(&pod(KCM, "--profiling"), &[])).unwrap();
    assert_eq!(export.configuration(20).0["controllerManager"]["extraArgs"], json!({"v": "2"}));
    let (new, omitted) = export.configuration(34);
    assert_eq!(new["controllerManager"]["extraArgs"], json!([{"name": "v", "value": "2"}]));
    assert_eq!(new["controllerManager"]["extraVolumes"][0]["hostPath"], "/a");
    assert_eq!(omitted, ["the removal of --profiling of kube-controller-manager"]);
    let (patches, omitted) = export.patches();
    assert_eq!(patches["kube-controller-manager-quorate+json.json"][0]["value"], "--v=2");
    assert_eq!(
        (patches.keys().filter(|name| Export::is_patch(name)).count(), omitted.len()),
        (2, 1)
    );
}
