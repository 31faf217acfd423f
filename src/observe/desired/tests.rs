use super::*;
use crate::change::{Change, Component, Setting};
use crate::journal::store::tests::{History, change_with, revert};
use crate::plan::Plan;
use crate::plan::footprint::ManagedSetting;
use crate::protocol::rollout::RecordEntry;
use crate::protocol::run::event::RolloutPosition;
use crate::protocol::run::goal::Goal;

fn names(changes: &[DesiredChange]) -> String {
    let one = |it: &DesiredChange| {
        let flags =
            it.change.edits[0].arguments().map(|(flag, values)| format!("{flag}={}", values[0]));
        format!("{}{}", crate::list(flags), if it.provenance.is_shared { " shared" } else { "" })
    };
    changes.iter().map(one).collect::<Vec<_>>().join("; ")
}

fn adding(flags: &str) -> Goal {
    Goal::Apply(change_with("a", flags).into())
}

fn declaring(flags: &str) -> Goal {
    Goal::Apply(ChangeSet { is_declarative: true, ..change_with("a", flags).into() })
}

fn entry(at: jiff::Timestamp) -> RecordEntry {
    RecordEntry { change: "a".into(), rollout: "r".into(), at, ..RecordEntry::default() }
}

fn record_with(change: Change, at: jiff::Timestamp) -> ClusterRecord {
    let payloads = Payloads { set: change.into(), plans: BTreeMap::new() };
    let rollouts = Rollouts { entries: vec![entry(at)], ..Rollouts::default() };
    ClusterRecord {
        changes: changes_of_entry(&entry(at), &payloads, "m1", &[]),
        rollouts,
        was_restored: false,
    }
}

fn in_force(history: &History, record: Option<&ClusterRecord>) -> String {
    names(&merge(&history.store.changes().unwrap(), record))
}

#[test]
fn runs_of_one_change_accumulate_until_it_is_declared_or_reverted() {
    let history = History::new();
    history.applied(adding("x: 1"));
    let second = history.applied(adding("y: 1"));
    assert_eq!(in_force(&history, None), "--x=1; --y=1");
    history.applied(revert(&second));
    assert_eq!(in_force(&history, None), "--x=1");
    history.applied(declaring("z: 1"));
    assert_eq!(in_force(&history, None), "--z=1");
    history.applied(Goal::Apply(ChangeSet::reverting("a", 0)));
    assert_eq!(in_force(&history, None), "");
}

#[test]
fn desired_state_excludes_a_restart_and_includes_an_apply_with_nothing_to_do() {
    let history = History::new();
    let restart = crate::change::tests::change_of(Component::Etcd, "restart: true");
    history.applied(Goal::Apply(restart.into()));
    assert_eq!(in_force(&history, None), "");
    let what = (adding("x: 1"), Default::default());
    history
        .store
        .record_unchanged(("m1", "root"), what, Plan::default().footprints, &history.local_lock())
        .unwrap();
    assert_eq!(in_force(&history, None), "--x=1");
    assert!(history.store.open_run().unwrap().is_none());
}

#[test]
fn a_local_version_overrides_the_clusters_until_it_is_reverted() {
    let (history, record) =
        (History::new(), record_with(change_with("a", "x: 1"), jiff::Timestamp::UNIX_EPOCH));
    history.applied(declaring("x: 1"));
    assert_eq!(in_force(&history, Some(&record)), "--x=1 shared");
    history.applied(declaring("y: 1"));
    assert_eq!(in_force(&history, Some(&record)), "--y=1");
    history.applied(Goal::Apply(ChangeSet::reverting("a", 0)));
    assert_eq!(in_force(&history, Some(&record)), "--x=1 shared");
}

#[test]
fn a_rollout_with_nothing_to_do_here_still_clears_earlier_local_versions() {
    let history = History::new();
    history.applied(adding("y: 1"));
    let mut record = record_with(change_with("a", "x: 1"), jiff::Timestamp::now());
    assert_eq!(in_force(&history, Some(&record)), "--y=1; --x=1 shared");
    record.rollouts.cleared.insert("a".into(), record.rollouts.entries[0].at);
    assert_eq!(in_force(&history, Some(&record)), "--x=1 shared");
}

#[test]
fn a_rollout_that_rolled_back_leaves_the_earlier_version_in_force() {
    let history = History::new();
    let own = history.applied(declaring("x: 1"));
    let mut runs = vec![own, history.applied(declaring("x: 1, y: 1"))];
    runs.push(history.applied(revert(&runs[1])));
    let part = RolloutPosition { rollout: "r".into(), round: 0, pass: 0, irreversible: false };
    runs[1..].iter_mut().for_each(|run| run.start.rollout_position = Some(part.clone()));
    assert_eq!(names(&merge(&runs, None)), "--x=1");
    assert_eq!(applied::applying_runs(&runs).count(), 1);
}

#[test]
fn only_a_later_rollout_revert_overrides_a_change_restored_from_a_snapshot() {
    let (history, mut record) =
        (History::new(), record_with(change_with("a", "x: 1"), jiff::Timestamp::UNIX_EPOCH));
    let mut runs = vec![history.applied(Goal::Apply(ChangeSet::reverting("a", 0)))];
    record.was_restored = true;
    assert_eq!(names(&merge(&runs, Some(&record))), "--x=1 shared");
    runs[0].start.rollout_position =
        Some(RolloutPosition { rollout: "later".into(), round: 0, pass: 0, irreversible: false });
    assert_eq!(names(&merge(&runs, Some(&record))), "");
}

#[test]
fn a_new_master_uses_the_peers_original_value_only_if_they_agree_and_it_is_not_node_specific() {
    let original = |theirs: &[(&str, bool)]| {
        let plans = |(value, is_own): &(&str, bool)| {
            let decided = ManagedSetting {
                component: Component::Etcd,
                setting: Setting::Flag("x".into()),
                original: Some(vec![(*value).into()]),
                was_already_set: false,
                is_node_specific: *is_own,
                is_inherited: false,
            };
            let footprint = Footprint { settings: vec![decided], ..Footprint::default() };
            Plans { footprints: [("a".into(), vec![footprint])].into(), ..Plans::default() }
        };
        let plans = theirs.iter().zip('a'..).map(|(it, node)| (format!("plans/{node}"), plans(it)));
        let payloads = Payloads { set: change_with("a", "x: 1").into(), plans: plans.collect() };
        let desired =
            changes_of_entry(&entry(jiff::Timestamp::UNIX_EPOCH), &payloads, "new", &[]).remove(0);
        assert!(!desired.provenance.took_part);
        desired.footprint.settings[0].original.clone()
    };
    assert_eq!(original(&[("0", false), ("0", false)]), Some(vec!["0".into()]));
    assert_eq!([original(&[("0", false), ("9", false)]), original(&[("m1", true)])], [None, None]);
}

#[test]
fn a_delayed_rollout_overrides_what_was_applied_while_it_waited() {
    let (history, record) =
        (History::new(), record_with(change_with("a", "x: 1"), jiff::Timestamp::UNIX_EPOCH));
    let mut runs =
        vec![history.applied(declaring("x: 2, y: 1")), history.applied(declaring("x: 1"))];
    runs[1].start.rollout_position =
        Some(RolloutPosition { rollout: "r".into(), round: 0, pass: 0, irreversible: false });
    assert_eq!(names(&merge(&runs, Some(&record))), "--x=1 shared");
}

#[test]
fn reapplying_the_first_pass_keeps_the_order_of_the_passes() {
    let (history, whole) = (History::new(), crate::change::tests::recipe("encryption-at-rest"));
    let payloads = Payloads { set: whole.clone().into(), plans: BTreeMap::new() };
    let entry = RecordEntry { change: whole.name.clone(), ..entry(jiff::Timestamp::UNIX_EPOCH) };
    let record = ClusterRecord {
        changes: changes_of_entry(&entry, &payloads, "m1", &[]),
        ..ClusterRecord::default()
    };
    let runs = [history.applied(Goal::Apply(whole.passes().remove(0).change.into()))];
    assert_eq!(Vec::from_iter(merge(&runs, Some(&record)).iter().map(|it| it.pass)), [0, 1]);
}

#[test]
fn a_rebuilt_host_took_no_part_in_the_rollouts_of_the_old_host_with_its_name() {
    let change = change_with("a", "x: 1");
    let footprints = [("a".into(), vec![Footprint::unknown(&change)])].into();
    let plans = [(plans_payload("m1"), Plans { footprints, ..Plans::default() })].into();
    let payloads = Payloads { set: change.into(), plans };
    let took_part = |runs: &[Run]| {
        changes_of_entry(&entry(jiff::Timestamp::UNIX_EPOCH), &payloads, "m1", runs)[0]
            .provenance
            .took_part
    };
    let history = History::new();
    assert_eq!([took_part(&[]), took_part(&[history.applied(adding("x: 1"))])], [false, true]);
    assert!(!took_part(&[history.applied(Goal::Apply(ChangeSet::syncing(["a".into()])))]));
}

#[test]
fn a_change_of_the_first_release_takes_its_originals_from_the_changes_before_it() {
    let desired = |name: &str, before: &str| {
        let change = change_with(name, "x: 9");
        let mut footprint = Footprint { is_from_backups: true, ..Footprint::unknown(&change) };
        footprint.settings[0].original = Some(vec![before.into()]);
        DesiredChange::new(&change, 0, footprint, Provenance::default())
    };
    let record = ClusterRecord {
        changes: vec![desired("a", "0"), desired("b", "1")],
        ..ClusterRecord::default()
    };
    assert_eq!(merge(&[], Some(&record))[1].footprint.settings[0].original, Some(vec!["0".into()]));
}

#[test]
fn only_the_passes_that_every_master_finished_are_in_force() {
    let payloads = Payloads {
        set: crate::change::tests::recipe("encryption-at-rest").into(),
        plans: BTreeMap::new(),
    };
    let count = |passes| {
        let entry =
            RecordEntry { change: "encryption-at-rest".into(), passes, ..RecordEntry::default() };
        changes_of_entry(&entry, &payloads, "m1", &[]).len()
    };
    assert_eq!([count(Some(1)), count(None)], [1, 2]);
}
