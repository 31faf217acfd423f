mod declared;
mod drift;
mod kubeadm;
mod overruled;
mod passes;
mod recipes;
mod running;
mod side;

use std::sync::Arc;
use std::time::Duration;

use super::desired::{DesiredChange, Provenance};
use super::*;
use crate::change::tests::{change_of, recipe};
use crate::change::{Change, Inline, NodeValues, parse_version};
use crate::profile::built_in;
pub use declared::{Host, named};
pub use side::Files;

const TEMPLATE: &str = include_str!("../../../tests/fixtures/platform9-master.yaml");
pub const KCM: Component = Component::ControllerManager;
const GATE: &str = "--feature-gates=CronJobControllerV2=true";

fn source(path: &str, text: &str) -> Source {
    Source { path: path.into(), text: text.into(), pod: Pod::parse(text).unwrap() }
}

pub fn pod(component: Component, flags: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata: {{name: {component}}}\nspec:\n  containers:\n  \
         - name: {component}\n    image: i\n    command: [{component}, {flags}]\n"
    )
}

fn process(component: Component, args: &[&str]) -> RunningProcess {
    let args = args.iter().map(ToString::to_string).collect();
    let (age, origin) = (Duration::from_secs(60), Origin::CurrentManifest);
    RunningProcess { component, args, environment: BTreeMap::new(), age, uid: 0, origin }
}

pub fn facts(text: &str, running: &[&str]) -> Facts {
    Facts {
        sources: vec![source("/m.yaml", text)],
        kubelet_pods: vec![Pod::parse(text).unwrap()],
        running: vec![process(KCM, running)],
        ..Facts::empty(Arc::new(Files::default()), Ok(parse_version("v1.20.3").unwrap()))
    }
}

fn apply(change: &Change, profile: &Profile, facts: &Facts) -> Result<Plan, Error> {
    update(&change.clone().into(), &Default::default(), profile, facts)
}

/// As on a master that has no record of what they replaced.
pub fn desired(changes: &[&Change]) -> Vec<DesiredChange> {
    let one = |(id, change): (usize, &&Change)| {
        let provenance =
            Provenance { id: id.to_string(), took_part: true, ..Provenance::default() };
        DesiredChange::new(change, 0, Footprint::unknown(change), provenance)
    };
    changes.iter().enumerate().map(one).collect()
}

fn set(component: Component, flag: &str) -> Change {
    Inline { set: &[flag.into()], ..Inline::default() }.change(component).unwrap()
}

fn plan_cronjob_fix(facts: &Facts) -> Result<Plan, Error> {
    apply(&recipe("cronjob-controller-v2"), &built_in("platform9"), facts)
}

fn on_kubeadm(change: &Change, facts: &Facts) -> Plan {
    apply(change, &built_in("kubeadm"), facts).unwrap()
}

#[test]
fn on_platform9_one_added_line_takes_the_whole_node_down() {
    let plan = plan_cronjob_fix(&facts(TEMPLATE, &[])).unwrap();
    assert_eq!(plan.files[0].after.lines().count(), TEMPLATE.lines().count() + 1);
    assert_eq!(plan.restarts, [KCM].into());
    assert_eq!(plan.disrupts, Component::CONTROL_PLANE.into());
}

#[test]
fn on_kubeadm_only_the_component_and_its_dependants_are_disrupted() {
    let disrupts = |c| on_kubeadm(&set(c, "v=3"), &facts(&pod(c, "--v=2"), &[])).disrupts;
    assert_eq!(disrupts(KCM), [KCM].into());
    assert_eq!(
        disrupts(Component::Apiserver),
        [Component::Apiserver, KCM, Component::Scheduler].into()
    );
    assert_eq!(disrupts(Component::Etcd), Component::CONTROL_PLANE.into());
}

#[test]
fn there_is_nothing_to_do_only_when_file_and_process_both_match() {
    let fixed = plan_cronjob_fix(&facts(TEMPLATE, &[])).unwrap().files.remove(0).after;
    assert!(plan_cronjob_fix(&facts(&fixed, &[GATE])).unwrap().is_empty());
    assert!(!plan_cronjob_fix(&facts(TEMPLATE, &[GATE])).unwrap().is_empty());
    let stale = plan_cronjob_fix(&facts(&fixed, &[])).unwrap();
    assert!(stale.files.is_empty());
    assert_eq!(stale.restarts, [KCM].into());
}

#[test]
fn a_version_outside_when_or_an_unknown_one_is_refused() {
    let mut facts = facts(TEMPLATE, &[]);
    facts.version = Ok(parse_version("v1.34.3").unwrap());
    assert!(plan_cronjob_fix(&facts).unwrap_err().to_string().contains("1.34.3"));
    facts.version = Err("the API is down".into());
    assert!(matches!(plan_cronjob_fix(&facts), Err(Error::NoVersion { .. })));
}

#[test]
fn a_flag_that_overrides_ours_is_refused_and_one_that_does_not_is_allowed() {
    let mut facts = facts(TEMPLATE, &[]);
    let append =
        |arg: &str| Appended { component: KCM, origin: "X in /e".into(), args: vec![arg.into()] };
    facts.appended = vec![append("--feature-gates=Other=false")];
    assert!(plan_cronjob_fix(&facts).is_ok());
    facts.appended.push(append("--feature-gates=CronJobControllerV2=false"));
    assert!(
        plan_cronjob_fix(&facts).unwrap_err().to_string().starts_with("X in /e sets feature gate")
    );
}

#[test]
fn what_rendering_always_adds_is_not_mistaken_for_drift() {
    let flag = "--enable-admission-plugins=AlwaysPullImages";
    let mut facts = facts(&pod(Component::Apiserver, flag), &[]);
    let rendered = [flag, "--enable-admission-plugins=NodeRestriction"];
    facts.running = vec![process(Component::Apiserver, &rendered)];
    let plan = apply(&set(Component::Apiserver, flag), &built_in("platform9"), &facts).unwrap();
    assert!(plan.is_empty());
}

#[test]
fn a_backup_beside_the_manifest_is_refused_naming_both() {
    let mut facts = facts(&pod(KCM, "--v=2"), &[]);
    facts.sources.push(source("/m.yaml.bak", &pod(KCM, "--v=1")));
    assert!(
        plan_cronjob_fix(&facts).unwrap_err().to_string().starts_with("/m.yaml and /m.yaml.bak")
    );
}

#[test]
fn a_placeholder_is_not_expected_of_a_process() {
    let plan = on_kubeadm(&set(KCM, "v=3"), &facts(&pod(KCM, "--v=__LEVEL__"), &[]));
    assert_eq!((&plan.expects[0].before, &plan.expects[0].after), (&None, &Some(vec!["3".into()])));
    let variable = on_kubeadm(&set(KCM, "v=$(LEVEL)"), &facts(&pod(KCM, "--v=1"), &["--v=1"]));
    assert_eq!(variable.pod_replacements, [KCM].into());
}

#[test]
fn the_digest_changes_with_any_byte_of_the_manifest() {
    let digest =
        |text: &str| plan_cronjob_fix(&facts(text, &[])).unwrap().digest(&built_in("platform9"));
    assert_eq!(digest(TEMPLATE), digest(TEMPLATE));
    assert_ne!(digest(TEMPLATE), digest(&format!("{TEMPLATE}# later\n")));
}

fn record(plan: Plan) -> AppliedEdits {
    let Plan { files, side_files, permissions, expects, .. } = plan;
    AppliedEdits { files, side_files, permissions, expects }
}

fn revert_onto(now: &str) -> Result<Plan, Error> {
    let done = on_kubeadm(&set(KCM, "v=3"), &facts(&pod(KCM, "--v, '2'"), &[]));
    let now = done.files[0].after.replace("]\n", now);
    revert(&record(done), &built_in("kubeadm"), &facts(&now, &["--v=3"]))
}

#[test]
fn a_revert_restores_the_bytes_of_an_untouched_file() {
    let plan = revert_onto("]\n").unwrap();
    assert_eq!(plan.files[0].after, pod(KCM, "--v, '2'"));
    assert_eq!(plan.expects[0].after, Some(vec!["2".into()]));
}

#[test]
fn a_revert_keeps_a_later_change_to_another_flag() {
    let plan = revert_onto(", --later=1]\n").unwrap();
    assert!(plan.files[0].after.contains("--later=1"));
    assert_eq!(plan.expects[0].after, Some(vec!["2".into()]));
}

#[test]
fn a_revert_refuses_to_undo_a_later_change_to_the_same_flag() {
    assert!(revert_onto(", --v=9]\n").unwrap_err().to_string().contains("changed again"));
}

#[test]
fn a_revert_puts_back_every_kind_of_edit_beside_a_later_change() {
    let old = pod(KCM, "--a=1, --a=2, '--controllers=*'") + "    env: [{name: E, value: old}]\n";
    let change = change_of(
        KCM,
        "flags: {remove: [a], addMembers: {controllers: [x]}}, env: {E: new}, image: j, \
         resources: {limits: {cpu: 1}}, volumes: [{name: v, hostPath: /v}], labels: {l: x}",
    );
    let done = record(on_kubeadm(&change, &facts(&old, &[])));
    let now = facts(&(done.files[0].after.clone() + "  priority: 1\n"), &[]);
    let reverted = revert(&done, &built_in("kubeadm"), &now).unwrap().files.remove(0).after;
    assert!(reverted.contains("priority: 1"));
    let [old, reverted] = [old, reverted].map(|text| Pod::parse(&text).unwrap());
    assert_eq!(done.expects.len(), 8);
    for Expectation { setting, .. } in &done.expects {
        assert_eq!(reverted.read(KCM, setting), old.read(KCM, setting), "{setting}");
    }
}

fn separate_pods() -> Facts {
    let sources = Component::CONTROL_PLANE.map(|c| source(&format!("/{c}"), &pod(c, "--v=1")));
    let running = Component::CONTROL_PLANE.map(|component| process(component, &["--v=1"]));
    Facts { sources: sources.into(), running: running.into(), ..facts(TEMPLATE, &[]) }
}

#[test]
fn components_restart_after_what_they_depend_on_unless_a_command_restarts_the_node() {
    let others = [Component::Apiserver, Component::Scheduler, Component::Etcd]
        .map(|component| format!("}}, {{component: {component}, restart: true"));
    let change = change_of(KCM, &format!("restart: true{}", others.concat()));
    let order = |profile| -> Vec<_> {
        let plan = apply(&change, &built_in(profile), &separate_pods()).unwrap();
        plan.stages.into_iter().map(|stage| Vec::from_iter(stage.restarts)).collect()
    };
    assert_eq!(
        order("kubeadm"),
        [
            &Component::CONTROL_PLANE[..1],
            &Component::CONTROL_PLANE[1..2],
            &Component::CONTROL_PLANE[2..]
        ]
    );
    let stages = on_kubeadm(&change, &separate_pods()).stages;
    assert_eq!(Vec::from_iter(stages.iter().map(|stage| stage.disrupts.len())), [4, 3, 2]);
    assert_eq!(order("platform9"), [Component::CONTROL_PLANE]);
}

#[test]
fn an_edit_that_changes_no_meaning_leaves_nothing_to_do() {
    let text = pod(KCM, "--profiling")
        + "    resources: {limits: {memory: 1Gi}}\n    livenessProbe: {tcpSocket: {port: 1}}\n";
    let change = change_of(
        KCM,
        "flags: {set: {profiling: true}}, probes: {liveness: {periodSeconds: 10}}, \
         resources: {limits: {memory: 1024Mi}, requests: {memory: 1Gi}}",
    );
    let plan = on_kubeadm(&change, &facts(&text, &["--profiling"]));
    assert!(plan.is_empty() && plan.files.is_empty());
}

#[test]
fn a_variable_that_the_process_lacks_is_still_to_do() {
    let text = pod(KCM, "--v=1") + "    env: [{name: A, value: b}]\n";
    let (change, mut facts) = (change_of(KCM, "env: {A: b}"), facts(&text, &[]));
    assert_eq!(on_kubeadm(&change, &facts).pod_replacements, [KCM].into());
    facts.running[0].environment.insert("A".into(), "b".into());
    assert!(on_kubeadm(&change, &facts).is_empty());
}

#[test]
fn an_optional_edit_is_skipped_only_if_its_component_is_certainly_absent() {
    let change = change_of(KCM, "restart: true}, {component: etcd, ifPresent: true, restart: true");
    let mut facts = facts(&pod(KCM, "--v=1"), &[]);
    assert!(on_kubeadm(&change, &facts).hints[0].contains("is skipped"));
    facts.unreadable.push("/m/etcd.yaml: line 3: bad".into());
    assert!(matches!(apply(&change, &built_in("kubeadm"), &facts), Err(Error::Absent { .. })));
}

#[test]
fn a_member_that_rendering_always_adds_cannot_be_removed() {
    let body = "flags: {removeMembers: {enable-admission-plugins: [NodeRestriction]}}";
    let change = change_of(Component::Apiserver, body);
    let refusal = apply(&change, &built_in("platform9"), &facts(TEMPLATE, &[]));
    assert!(matches!(refusal, Err(Error::Overridden { .. })));
}

#[test]
fn removing_a_mistyped_argument_restarts_a_process_that_never_had_it() {
    let facts = facts(&pod(KCM, "--v=1, '--node-monitor-period 2s'"), &["--v=1"]);
    let plan = on_kubeadm(&change_of(KCM, "flags: {remove: [node-monitor-period]}"), &facts);
    assert!(plan.pod_replacements.contains(&KCM));
}
