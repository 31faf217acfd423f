use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::adapters::ENV;
use crate::change::ChangeSet;
use crate::journal::store::tests::{History, apply, change_with, revert, rewrite, writes_a_file};
use crate::observe::desired;
use crate::plan::StoredEntry;
use crate::protocol::rollout::RecordEntry;
use crate::protocol::run::event::{RolloutPosition, RunOptions, SideBackup, Start};
use crate::protocol::run::goal::JobAction;

/// A history in memory.
#[derive(Default)]
struct Runs(Vec<Run>);

fn job(name: &str) -> Goal {
    Goal::Job {
        name: name.into(),
        attempt: String::new(),
        job_action: JobAction::Certificates { days: 1 },
    }
}

impl Runs {
    fn add(&mut self, goal: Goal, rollout: Option<&str>) -> &mut Run {
        let sequence = self.0.len() as u64 + 1;
        let part = |id: &str| RolloutPosition {
            rollout: id.into(),
            round: 0,
            pass: 0,
            irreversible: false,
        };
        let start = Start {
            format: 1,
            run: sequence.to_string(),
            sequence,
            at: jiff::Timestamp::UNIX_EPOCH,
            node: "m1".into(),
            user: "root".into(),
            boot: String::new(),
            goal,
            options: RunOptions::default(),
            inherits: Vec::new(),
            rollout_position: rollout.map(part),
        };
        let mut run = Run::empty(ENV, PathBuf::new(), start);
        (run.state.phase, run.state.touched) = (Phase::Ended(Outcome::Applied), true);
        run.state.planned = Some(writes_a_file());
        self.0.push(run);
        self.0.last_mut().unwrap()
    }

    fn add_reverted(&mut self, name: &str) -> &mut Run {
        let goal = revert(self.add(apply(name), None));
        self.add(goal, None);
        self.0.iter_mut().nth_back(1).unwrap()
    }

    /// What is kept of these runs once they are no longer recent.
    fn kept(&mut self, cluster_state: &ClusterState) -> Vec<&Run> {
        let old = self.0.len();
        (0..KEPT_RECENT_RUNS).for_each(|_| _ = self.add(job("filler"), None));
        let needed = needed(ENV.fs, &self.0, &[], cluster_state);
        self.0[..old].iter().filter(|run| needed.contains(&*run.start.run)).collect()
    }

    fn kept_numbers(&mut self, cluster_state: &ClusterState) -> Vec<u64> {
        self.kept(cluster_state).iter().map(|run| run.start.sequence).collect()
    }
}

#[test]
fn a_reverted_change_is_pruned_unless_every_master_should_have_it() {
    let mut runs = Runs::default();
    runs.add_reverted("gone");
    runs.add_reverted("rolled-out");
    runs.add(apply("standing"), None);
    let mut cluster_state = ClusterState::default();
    let (change, rollout, at) = ("rolled-out".into(), "r".into(), jiff::Timestamp::UNIX_EPOCH);
    cluster_state.rollouts.entries.push(RecordEntry {
        change,
        rollout,
        at,
        ..RecordEntry::default()
    });
    assert_eq!(runs.kept_numbers(&cluster_state), [3, 4, 5]);
}

#[test]
fn an_irreversible_run_a_jobs_last_run_and_an_open_run_with_what_it_needs_are_kept() {
    let mut runs = Runs::default();
    let pin = runs.add(apply("pinned"), Some("forgotten"));
    pin.state.phase = Phase::Ended(Outcome::RolledBack);
    pin.start.rollout_position.as_mut().unwrap().irreversible = true;
    runs.add(job("rare"), None);
    runs.add(job("rare"), None);
    let goal = revert(runs.add_reverted("a"));
    runs.add(goal, None).state.phase = Phase::NeedsPerson;
    assert_eq!(runs.kept_numbers(&ClusterState::default()), [1, 3, 4, 5, 6]);
}

#[test]
fn the_only_copy_of_a_secret_stays_and_a_second_copy_does_not() {
    let mut runs = Runs::default();
    let stored =
        |digest: &str| Some(StoredEntry { digest: Some(digest.into()), mode: 0, uid: 0, gid: 0 });
    for (before, after) in [("key-1", "key-2"), ("key-1", "key-3"), ("key-1", "key-3")] {
        let run = runs.add(apply("rotate"), None);
        run.state.phase = Phase::Ended(Outcome::RolledBack);
        let (before, after, readers) = (stored(before), stored(after), [].into());
        let file = SideBackup { path: "/key".into(), before, after, secret: true, readers };
        run.state.planned.as_mut().unwrap().side_files.push(file);
    }
    assert_eq!(runs.kept_numbers(&ClusterState::default()), [1, 3]);
}

#[test]
fn the_run_before_a_rollout_is_kept_while_the_rollout_may_roll_back() {
    let mut runs = Runs::default();
    runs.add(apply("a"), None);
    (0..KEPT_RUNS_PER_CHANGE)
        .for_each(|_| runs.add(apply("a"), None).state.phase = Phase::Ended(Outcome::Error));
    runs.add(apply("a"), Some("r"));
    let mut cluster_state = ClusterState::default();
    cluster_state.rollouts.recent.push(Rollout { id: "r".into(), ..Rollout::default() });
    assert!(runs.kept_numbers(&cluster_state).contains(&1));
}

#[test]
fn a_run_without_footprints_stays_while_a_later_one_may_lack_its_originals() {
    let kept = |has_footprints: bool| {
        let mut runs = Runs::default();
        for value in 0..30 {
            let change = change_with(&format!("c{value}"), &format!("v: {value}"));
            let planned = runs.add(Goal::Apply(change.into()), None).state.planned.as_mut();
            planned.unwrap().footprints.take_if(|_| !has_footprints);
        }
        runs.kept_numbers(&ClusterState::default()).len()
    };
    assert_eq!([true, false].map(kept), [KEPT_VALUES_PER_FLAG, 30]);
}

#[test]
fn a_change_is_pruned_once_many_later_ones_have_set_all_its_flags_again() {
    let mut runs = Runs::default();
    let mut set = |name: usize, flags: &str| {
        runs.add(Goal::Apply(change_with(&format!("c{name}"), flags).into()), None);
    };
    set(1, "v: 1, profiling: false");
    (2..=50).for_each(|name| set(name, &format!("v: {name}")));
    let expected = Vec::from_iter([1].into_iter().chain(51 - KEPT_VALUES_PER_FLAG as u64..=50));
    assert_eq!(runs.kept_numbers(&ClusterState::default()), expected);
}

/// The ids of the runs whose changes are in force. These runs also know what the changes replaced.
fn ids_in_force<'a>(runs: &[&'a Run]) -> Vec<&'a str> {
    desired::runs_in_force(runs.iter().copied()).into_iter().map(|run| &*run.start.run).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn pruning_changes_neither_what_is_in_force_nor_what_a_revert_undoes(
        actions in prop::collection::vec((0..3, 0..11), 0..80),
    ) {
        let mut runs = Runs::default();
        for (index, (name, action)) in actions.into_iter().enumerate() {
            let (name, rollout) = (format!("c{name}"), index.to_string());
            match action {
                0 => _ = runs.add(apply(&name), None),
                1 => _ = runs.add_reverted(&name),
                2 => runs.add(apply(&name), None).state.planned = None,
                3 => runs.add(apply(&name), None).state.withdrawn = true,
                4 => runs.add(apply(&name), None).state.phase = Phase::Ended(Outcome::Superseded),
                5 => runs.add(apply(&name), None).state.phase = Phase::Ended(Outcome::RolledBack),
                6 => _ = runs.add(Goal::Apply(ChangeSet::reverting(&name, 0)), None),
                7 | 8 => {
                    let change = change_with(&name, &format!("other: {index}"));
                    runs.add(Goal::Apply(ChangeSet { is_declarative: action == 7, ..change.into() }), None);
                }
                _ => {
                    let goal = revert(runs.add(apply(&name), Some(&rollout)));
                    runs.add(goal, Some(&rollout));
                }
            }
        }
        let ids = Vec::from_iter(runs.kept(&ClusterState::default()).iter().map(|run| run.start.sequence));
        let all = Vec::from_iter(&runs.0);
        let kept = Vec::from_iter(runs.0.iter().filter(|run| ids.contains(&run.start.sequence)));
        prop_assert_eq!(ids_in_force(&kept), ids_in_force(&all));
        prop_assert!(kept.len() <= 3 * (2 * KEPT_RUNS_PER_CHANGE + 3));
    }
}

#[test]
fn counts_and_sequence_numbers_outlast_pruning_even_if_it_is_cut_short() {
    let history = History::new();
    let (store, local_lock) = (&history.store, history.local_lock());
    rewrite(&history.applied(job("a")), "");
    let half_removed = history.applied(job("a"));
    (0..KEPT_RECENT_RUNS + 1).for_each(|_| _ = history.applied(job("a")));
    let tally = || {
        let scan = store.scan(|_| Some(())).unwrap();
        (scan.runs.len(), scan.damaged.len(), scan.pruned.outcomes["applied"])
    };

    let mut cut_short = Pruned { removing: [half_removed.start.run].into(), ..Pruned::default() };
    cut_short.add(Some(2), Some(Outcome::Applied));
    store.save(&mut cut_short).unwrap();
    fs::remove_file(half_removed.directory.join("journal.jsonl")).unwrap();
    assert_eq!(tally(), (KEPT_RECENT_RUNS + 1, 1, 1));

    store.prune(&ClusterState::default(), &local_lock).unwrap();
    assert_eq!(tally(), (KEPT_RECENT_RUNS, 1, 2));
    assert_eq!(files::list(ENV.fs, &store.root.join("runs")).unwrap().len(), KEPT_RECENT_RUNS + 1);
    assert_eq!(history.applied(job("a")).start.sequence, KEPT_RECENT_RUNS as u64 + 4);
}
