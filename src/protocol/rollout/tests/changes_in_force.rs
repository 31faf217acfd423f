//! What rollouts leave in the record of the changes in force.

use super::*;
use crate::change::ChangeSet;
use crate::change::tests::{change_of, recipe};
use crate::protocol::seal::Key;

fn of_set(id: &str, set: &ChangeSet) -> Rollout {
    let passes = Vec::from_iter(set.passes().iter().map(|pass| pass.irreversible));
    let effect = Some(RecordUpdate::of(set, &Key::derive(b"")));
    Rollout {
        id: id.into(),
        change: set.name.clone(),
        effect,
        ..rollout(&passes, RolloutOptions::default())
    }
}

fn finish(all: &mut Rollouts, rollout: &Rollout) {
    all.start(rollout).unwrap();
    all.update(&rollout.id, play_without_failures);
}

fn flag(flags: &str) -> ChangeSet {
    change_of(Component::Etcd, &format!("flags: {{set: {{{flags}}}}}")).into()
}

#[test]
fn changes_accumulate_until_their_name_is_declared_and_restarts_are_not_recorded() {
    let mut all = Rollouts::default();
    let mut after = |id: &str, set: ChangeSet| {
        finish(&mut all, &of_set(id, &set));
        crate::list(all.entries.iter().map(|entry| &entry.rollout))
    };
    assert_eq!(after("1", change_of(Component::Etcd, "restart: true").into()), "");
    assert_eq!([after("2", flag("a: 1")), after("3", flag("b: 1"))], ["2", "2, 3"]);
    assert_eq!(after("4", flag("a: 2")), "3, 4");
    assert_eq!(after("5", ChangeSet { is_declarative: true, ..flag("c: 1") }), "5");
    assert_eq!(after("6", ChangeSet::reverting("test", 0)), "");
}

#[test]
fn the_same_content_again_keeps_its_author_and_alters_nothing() {
    let (mut all, set) = (Rollouts::default(), ChangeSet { is_declarative: true, ..flag("a: 1") });
    finish(&mut all, &Rollout { by: "first".into(), ..of_set("1", &set) });
    let again = Rollout { by: "second".into(), ..of_set("2", &set) };
    assert!(!all.is_changed_by(again.effect.as_ref().unwrap()));
    assert!(all.is_changed_by(of_set("", &flag("a: 2")).effect.as_ref().unwrap()));
    finish(&mut all, &again);
    assert_eq!(all.entries[0].author.as_ref().unwrap().by, "first");
}

#[test]
fn dry_runs_never_push_a_real_rollout_out() {
    let mut all = Rollouts::default();
    finish(&mut all, &of_set("real", &flag("a: 1")));
    for id in 0..100 {
        let options = RolloutOptions { dry_run: true, ..RolloutOptions::default() };
        finish(&mut all, &Rollout { options, ..of_set(&id.to_string(), &flag("a: 2")) });
    }
    assert!(all.get("real").is_some() && all.recent.len() < 10);
    assert_eq!(all.entries[0].rollout, "real");
}

#[test]
fn an_abandoned_rollout_records_finished_passes_and_never_lowers_their_count() {
    let changes = vec![flag("a: 1").changes.remove(0), recipe("encryption-at-rest")];
    let (mut all, set) = (Rollouts::default(), ChangeSet { changes, ..ChangeSet::default() });
    let abandon_in_writing = |all: &mut Rollouts, id: &str| {
        all.start(&of_set(id, &set)).unwrap();
        all.update(id, |rollout| play_failing_at(rollout, ("m1", Task::Run, 2)));
        all.update(id, |rollout| rollout.abandon("root"));
        Vec::from_iter(all.entries.iter().map(|entry| entry.passes))
    };
    assert_eq!(abandon_in_writing(&mut all, "1"), [None, Some(1)]);
    assert_eq!(crate::list(&all.irreversible), "encryption-at-rest");
    finish(&mut all, &of_set("2", &set));
    assert_eq!(abandon_in_writing(&mut all, "3"), [None, None]);
}

#[test]
fn a_rollout_with_only_kubeadms_config_to_write_verifies_and_is_done() {
    let (mut rollout, mut verified) = (rollout(&[false], RolloutOptions::default()), 0);
    let turns = play(&mut rollout, |_, _, task| {
        verified += usize::from(task == Task::Verify);
        let review = Review { writes_config: true, ..Review::default() };
        (task == Task::Review).then_some(Report::Reviewed(review))
    });
    assert_eq!((&*turns, verified, rollout.state()), ("", 3, State::Done));
}
