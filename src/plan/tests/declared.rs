//! Changes as declarations: one master, taken through several commands.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::change::{ChangeSet, ParameterSource};
use crate::plan::desired::DesiredState;
use crate::plan::drift::{DriftStatus, compare};

const FIRST: &str = "--profiling, --v, '2', '--list=*'";

pub fn named(name: &str, body: &str) -> Change {
    let edits = format!("[{{component: {KCM}, {body}}}]");
    let text = format!("{{apiVersion: quorate/v1, kind: Change, name: {name}, edits: {edits}}}");
    Change::read(&text, ParameterSource::Pairs(&[]), "/".as_ref()).unwrap()
}

pub struct Host {
    pub facts: Facts,
    pub state: DesiredState,
    runs: usize,
}

impl Host {
    pub fn new(text: &str) -> Self {
        Self { facts: facts(text, &[]), state: DesiredState::default(), runs: 0 }
    }

    fn plain() -> Self {
        Self::new(&pod(KCM, FIRST))
    }

    pub fn run(&mut self, set: ChangeSet) -> Result<Plan, Error> {
        let plan = update(&set, &self.state, &built_in("kubeadm"), &self.facts)?;
        self.runs += 1;
        let provenance =
            Provenance { id: self.runs.to_string(), took_part: true, ..Provenance::default() };
        self.state.apply_set(&set, &plan.footprints, &provenance);
        let (backups, decided) = (&mut self.state.backups, &plan.expects);
        let decided: Vec<_> = decided.iter().map(|it| (it.component, it.setting.clone())).collect();
        backups.manifests.splice(..0, plan.files.iter().map(|it| (it.clone(), decided.clone())));
        let replaced = plan.side_files.iter().filter_map(|edit| edit.before.clone()?.content);
        backups.contents.extend(replaced.map(|bytes| (crate::sha256(&bytes), bytes)));
        self.facts = crate::plan::passes::after(self.facts.clone(), &plan)?;
        Ok(plan)
    }

    pub fn declare(&mut self, name: &str, body: &str) -> Plan {
        self.run(ChangeSet { is_declarative: true, ..named(name, body).into() }).unwrap()
    }

    fn revert(&mut self, name: &str) -> Result<Plan, Error> {
        self.run(ChangeSet::reverting(name, 0))
    }

    fn text(&self) -> &str {
        &self.facts.sources[0].text
    }

    fn flag(&self, name: &str) -> String {
        self.facts.sources[0].pod.read(KCM, &Setting::Flag(name.into())).join(" ")
    }

    fn file(&self, path: &str) -> Option<String> {
        let content =
            self.facts.disk.read_entry(path.as_ref()).unwrap()?.content.unwrap_or_default();
        String::from_utf8(content).ok()
    }

    fn edit_by_hand(&mut self, old: &str, new: &str) {
        self.facts.sources = vec![source("/m.yaml", &self.text().replace(old, new))];
    }

    fn write(&mut self, path: &str, content: &str) {
        let entry = FileEntry { content: Some(content.into()), mode: 0o600, uid: 0, gid: 0 };
        self.facts = self.facts.clone().with_files([(path.into(), Some(entry))].into());
    }

    fn states(&self) -> Vec<DriftStatus> {
        compare(&self.state.changes, &self.facts).iter().map(|drift| drift.state).collect()
    }
}

#[test]
fn a_setting_that_is_deleted_returns_to_what_it_was_and_the_same_file_changes_nothing() {
    let mut host = Host::plain();
    host.declare("a", "flags: {set: {v: 3, a: 1}, remove: [profiling]}, env: {TZ: x}");
    host.declare("a", "flags: {set: {v: 4, a: 1}}");
    assert_eq!(["v", "a", "profiling"].map(|flag| host.flag(flag)), ["4", "1", "true"]);
    assert!(!host.text().contains("TZ"));
    assert!(host.declare("a", "flags: {set: {v: 4, a: 1}}").files.is_empty());
    host.declare("a", "flags: {set: {a: 1}}");
    assert_eq!(host.flag("v"), "2");
    host.revert("a").unwrap();
    assert_eq!(host.text(), pod(KCM, FIRST));
}

#[test]
fn inline_changes_accumulate_and_are_reverted_together() {
    let mut host = Host::plain();
    for member in ["x", "y"] {
        let body = format!("flags: {{addMembers: {{list: [{member}]}}}}");
        host.run(named("a", &body).into()).unwrap();
    }
    assert_eq!((&*host.flag("list"), host.states()), ("*,x,y", vec![DriftStatus::Holds]));
    host.revert("a").unwrap();
    assert_eq!(host.text(), pod(KCM, FIRST));
}

#[test]
fn a_revert_keeps_what_another_change_wants_and_the_last_brings_the_original_back() {
    let mut host = Host::plain();
    host.declare("a", "flags: {set: {v: 3, a: 1}}");
    host.declare("b", "flags: {set: {v: 3}}");
    assert!(host.revert("a").unwrap().hints[0].ends_with("as b wants it"));
    assert_eq!([host.flag("v"), host.flag("a")], ["3", ""]);
    host.revert("b").unwrap();
    assert_eq!(host.text(), pod(KCM, FIRST));
}

#[test]
fn a_revert_that_would_take_the_mount_of_another_changes_log_is_refused() {
    let mut host = Host::plain();
    host.declare("a", "volumes: [{name: logs, hostPath: /logs}]");
    host.declare("b", "flags: {set: {log-file: /logs/out}}");
    assert!(host.revert("a").unwrap_err().to_string().contains("b needs /logs/out"));
}

#[test]
fn a_hand_edit_of_the_same_setting_is_refused_and_any_other_is_kept() {
    let mut host = Host::plain();
    host.declare("a", "flags: {set: {a: 1}}");
    host.edit_by_hand("--a=1", "--a=9");
    assert!(host.revert("a").unwrap_err().to_string().contains("not by quorate"));
    host.run(ChangeSet::syncing([])).unwrap();
    host.edit_by_hand("kind: Pod", "kind: Pod # mine");
    host.revert("a").unwrap();
    assert_eq!((&*host.flag("a"), host.text().contains("# mine")), ("", true));
}

#[test]
fn an_image_that_an_upgrade_has_replaced_is_neither_reverted_nor_repaired() {
    let mut host = Host::plain();
    host.declare("a", "image: mirror, flags: {set: {a: 1}}");
    host.facts.sources =
        vec![source("/m.yaml", &pod(KCM, FIRST).replace("image: i", "image: new"))];
    host.run(ChangeSet { skips_images: true, ..ChangeSet::syncing([]) }).unwrap();
    assert_eq!((&*host.flag("a"), host.text().contains("image: new")), ("1", true));
    host.revert("a").unwrap();
    assert!(host.text().contains("image: new"));
}

#[test]
fn a_revert_keeps_an_earlier_value_and_reports_a_setting_with_no_recorded_original() {
    let mut host = Host::plain();
    host.declare("a", "flags: {set: {v: 2}}");
    let plan = host.revert("a").unwrap();
    assert!(plan.files.is_empty() && plan.not_reverted.is_empty());

    host.state.changes = desired(&[&named("a", "flags: {set: {v: 2}}")]);
    assert!(host.revert("a").unwrap().not_reverted[0].starts_with("nothing records what --v"));

    let mut other = Host::new(&pod(KCM, "--v=1"));
    let elsewhere = other.declare("a", "flags: {set: {v: 2}}").footprints;
    host.declare("a", "flags: {set: {v: 2}}");
    host.state.changes[0].peer_footprints = elsewhere.into_values().collect();
    assert!(
        host.revert("a").unwrap().not_reverted[0].starts_with("it already had all of a before")
    );
}

#[test]
fn a_side_file_returns_to_its_original_bytes_through_versions_and_a_repair() {
    let mut host = Host::plain();
    host.write("/etc/old", "first");
    host.declare("a", "files: [{path: /etc/old, content: one}, {path: /etc/d/new, content: x}]");
    host.declare("a", "files: [{path: /etc/old, content: two}, {path: /etc/d/other, content: x}]");
    assert_eq!([host.file("/etc/d/new"), host.file("/etc/d/other")], [None, Some("x".into())]);
    host.write("/etc/old", "by hand");
    assert!(host.revert("a").unwrap_err().to_string().contains("not by quorate"));
    host.run(ChangeSet::syncing([])).unwrap();
    host.revert("a").unwrap();
    assert_eq!([host.file("/etc/old"), host.file("/etc/d")], [Some("first".into()), None]);
}

#[test]
fn a_file_that_two_changes_name_through_a_link_goes_back_one_change_at_a_time() {
    let mut host = Host::plain();
    host.write("/etc/f", "first");
    host.declare("a", "files: [{path: /alias/f, content: one}]");
    host.declare("b", "files: [{path: /alias/f, content: two}]");
    for (name, content) in [("b", "one"), ("a", "first")] {
        host.revert(name).unwrap();
        assert_eq!(host.file("/etc/f").unwrap(), content);
    }
}

#[test]
fn a_copied_file_is_compared_by_digest_and_repaired_only_from_the_same_source() {
    let mut host = Host::plain();
    host.write("/etc/source", "policy");
    host.declare("a", "files: [{path: /etc/copy, source: /etc/source}]");
    host.write("/etc/source", "another");
    assert_eq!(host.states(), [DriftStatus::Holds]);
    host.write("/etc/copy", "another");
    assert_eq!(host.states(), [DriftStatus::Drifted]);
    assert!(host.run(ChangeSet::syncing([])).unwrap_err().to_string().contains("is not the one"));
    host.write("/etc/source", "policy");
    host.run(ChangeSet::syncing([])).unwrap();
    assert_eq!(host.file("/etc/copy").unwrap(), "policy");
}

#[test]
fn a_condition_does_not_see_what_the_changes_earlier_version_wrote() {
    let mut host = Host::plain();
    for value in ["1", "2"] {
        host.declare("a", &format!("unless: [{{flags: [a]}}], flags: {{set: {{a: {value}}}}}"));
        assert_eq!(host.flag("a"), value);
    }
    host.edit_by_hand("--a=2", "--a=7");
    assert_eq!(host.states(), [DriftStatus::Drifted]);
}

#[test]
fn sync_gives_the_last_pass_at_once_and_never_the_first() {
    let text = pod(Component::Apiserver, "--v=1");
    let mut host = Host::new(&text);
    host.facts.disk =
        Arc::new(Files::default().with("/etc/kubernetes/encryption.key", Some("a2V5"), 0o600, 9));
    let fresh = host.facts.clone();
    for pass in &recipe("encryption-at-rest").passes()[..2] {
        host.run(pass.change.clone().into()).unwrap();
    }
    let config = "/etc/kubernetes/encryption/config.yaml";
    let last = host.file(config).unwrap();
    host.facts = fresh;
    host.run(ChangeSet::syncing([])).unwrap();
    assert_eq!((host.file(config).unwrap(), host.states()), (last, vec![DriftStatus::Holds]));
}

#[test]
fn in_a_set_a_change_for_other_versions_is_retired_and_two_that_disagree_are_refused() {
    let mut host = Host::plain();
    host.facts.version = Ok(parse_version("1.34.3").unwrap());
    let set = |changes| ChangeSet { changes, is_declarative: true, ..ChangeSet::default() };
    host.run(set(vec![recipe("cronjob-controller-v2"), named("a", "flags: {set: {a: 1}}")]))
        .unwrap();
    assert_eq!(host.states(), [DriftStatus::Retired, DriftStatus::Holds]);
    let rivals = vec![named("b", "flags: {set: {b: 1}}"), named("c", "flags: {remove: [b]}")];
    assert!(
        host.run(set(rivals)).unwrap_err().to_string().starts_with("b and c disagree about --b")
    );
}

fn in_set(changes: Vec<Change>) -> ChangeSet {
    ChangeSet { changes, is_declarative: true, is_named: true, ..ChangeSet::default() }
}

fn for_versions(range: &str, body: &str) -> Change {
    let mut file = serde_json::json!(named("a", body));
    file["when"] = serde_json::json!({"kubernetes": range});
    serde_json::from_value(file).unwrap()
}

fn on(version: &str, mut host: Host) -> Host {
    host.facts.version = Ok(parse_version(version).unwrap());
    host
}

#[test]
fn a_retired_change_blocks_nothing_and_takes_back_only_what_is_left_of_it() {
    let set =
        in_set(vec![for_versions("<1.34", "flags: {set: {v: 3, a: 1}, remove: [profiling]}")]);
    let mut host = on("1.33.4", Host::plain());
    host.run(set.clone()).unwrap();
    let mut host = on("1.34.3", host);
    host.facts.sources = vec![source("/m.yaml", &pod(KCM, "--v=7, --a=1"))];
    assert!(host.run(set).unwrap().files.is_empty());
    host.revert("a").unwrap();
    assert_eq!(["v", "a", "profiling"].map(|flag| host.flag(flag)), ["7", "", ""]);
}

#[test]
fn what_only_a_sync_has_made_is_reverted_too() {
    let mut host = on("1.33.4", Host::plain());
    host.run(in_set(vec![for_versions(">=1.34", "flags: {set: {v: 3}}")])).unwrap();
    let mut host = on("1.34.3", host);
    host.run(ChangeSet::syncing([])).unwrap();
    assert_eq!(host.flag("v"), "3");
    host.revert("a").unwrap();
    assert_eq!(host.text(), pod(KCM, FIRST));
}

#[test]
fn a_revert_reports_a_new_masters_setting_that_has_no_recorded_original() {
    let mut host = on("1.33.4", Host::new(&pod(KCM, "--v=3")));
    host.run(in_set(vec![for_versions(">=1.34", "flags: {set: {v: 3}}")])).unwrap();
    assert!(on("1.34.3", host).revert("a").unwrap().not_reverted[0].starts_with("nothing records"));
}

#[test]
fn a_condition_sees_the_other_changes_of_its_set() {
    let mut host = Host::plain();
    let needs = named("a", "if: [{flags: [x]}], flags: {set: {a: 1}}");
    host.run(in_set(vec![needs, named("b", "flags: {set: {x: 1}}")])).unwrap();
    assert_eq!((&*host.flag("a"), host.states()), ("1", vec![DriftStatus::Holds; 2]));
}

fn audited() -> Host {
    let mut host = on("1.34.3", Host::new(&pod(Component::Apiserver, "--v=1")));
    host.run(recipe("audit-logging").into()).unwrap();
    host
}

#[test]
fn repeating_a_recipe_with_defaults_keeps_the_values_given_earlier() {
    let mut host = audited();
    let pairs = ["maxAge=365".into(), "level=Request".into()];
    let text = include_str!("../../../recipes/audit-logging.yaml");
    host.run(Change::read(text, ParameterSource::Pairs(&pairs), "/".as_ref()).unwrap().into())
        .unwrap();
    host.run(recipe("audit-logging").into()).unwrap();
    assert_eq!(host.states(), [DriftStatus::Holds]);
    let plan = host.run(ChangeSet::syncing([])).unwrap();
    assert!(plan.files.is_empty() && plan.side_files.is_empty());
}

#[test]
fn a_change_is_not_refused_for_the_files_that_it_has_left_behind() {
    let mut host = audited();
    host.write("/var/log/kubernetes/audit/audit-1.log", "");
    assert!(host.run(in_set(vec![recipe("audit-logging")])).unwrap().files.is_empty());
}

const BODIES: [&str; 12] = [
    "flags: {set: {v: 3}}",
    "flags: {set: {v: 4, a: 1}}",
    "flags: {remove: [profiling, v]}",
    "flags: {set: {list: 'x,y'}}",
    "flags: {addMembers: {list: [x, z]}}",
    "flags: {removeMembers: {list: ['*']}}",
    "featureGates: {A: true}, env: {TZ: x}",
    "volumes: [{name: a, hostPath: /a}]",
    "volumes: [{name: b, hostPath: /a}], env: {TZ: y}",
    "files: [{path: /etc/d/f, content: one}]",
    "files: [{path: /etc/d/f, content: two}, {path: /etc/d/g, content: x}]",
    "resources: {limits: {cpu: 1}}, labels: {l: x}",
];

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn quorates_own_edits_cause_no_drift_and_reverting_all_restores_the_original_bytes(
        actions in prop::collection::vec((0..3_usize, 0..3, 0..BODIES.len()), 1..8),
        last in 0..3_usize,
    ) {
        let (mut host, names) = (Host::plain(), ["a", "b", "c"]);
        for (name, action, body) in actions {
            let change = ChangeSet::from(named(names[name], BODIES[body]));
            let set = match action {
                0 => ChangeSet::reverting(names[name], 0),
                _ => ChangeSet { is_declarative: action == 1, ..change },
            };
            prop_assert!(host.run(set).unwrap().not_reverted.is_empty());
            let verdicts = compare(&host.state.changes, &host.facts);
            prop_assert!(!verdicts.iter().any(|drift| drift.needs_attention()), "{verdicts:?}");
        }
        for name in names.iter().cycle().skip(last).take(3) {
            host.revert(name).unwrap();
        }
        prop_assert_eq!((host.text(), host.file("/etc/d")), (&*pod(KCM, FIRST), None));
    }
}
