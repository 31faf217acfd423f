use super::*;
use crate::journal::store::tests::{
    History, alter, apply, as_0_2_0_wrote_it, keep_lines, revert, rewrite,
};
use crate::protocol::records::{Claimant, HealthProof, Holder};

fn released() -> ClusterState {
    let (healthy, changes) = Default::default();
    let proof =
        HealthProof { node: "m1".into(), address: None, at: Timestamp::now(), healthy, changes };
    ClusterState { proofs: vec![proof], ..ClusterState::default() }
}

fn held_by(node: &str, run: &str) -> ClusterState {
    let who = Claimant { node: node.into(), address: None, run: run.into(), change: "a".into() };
    let holder = Holder { who, step: "write".into(), since: Timestamp::now(), needs_person: false };
    ClusterState { lock: Lock::Held(holder), ..released() }
}

fn verdict(history: &History, cluster_state: Option<ClusterState>) -> &'static str {
    let evidence = Evidence { cluster_state, agents_held: false };
    match classify_open_run(&history.store, &evidence, &history.local_lock()).unwrap() {
        OpenRun::None => "none",
        OpenRun::Interrupted(_) => "interrupted",
        OpenRun::Unconfirmed(_) => "unconfirmed",
        OpenRun::Damaged(_) => "damaged",
    }
}

#[test]
fn the_newest_run_of_0_2_0_is_undone_only_if_etcd_shows_it_open() {
    let history = History::new();
    let run = history.applied(apply("a"));
    as_0_2_0_wrote_it(&run);
    keep_lines(&run, 4);
    assert_eq!(verdict(&history, Some(held_by("m1", &run.start.run))), "interrupted");
    assert_eq!(verdict(&history, None), "unconfirmed");
    assert_eq!(verdict(&history, Some(ClusterState::default())), "unconfirmed");
    assert_eq!(verdict(&history, Some(held_by("m2", "another"))), "none");
    // The verdict was stored, so etcd is not needed again.
    assert_eq!(verdict(&history, None), "none");
    assert_eq!(history.damaged(), [(run.start.run, true)]);
}

#[test]
fn a_run_with_checksums_is_recovered_whatever_etcd_shows() {
    let history = History::new();
    history.writing(apply("a"), None);
    for cluster_state in [None, Some(released())] {
        assert_eq!(verdict(&history, cluster_state), "interrupted");
    }
}

#[test]
fn a_damaged_run_counts_as_open_until_etcd_shows_that_it_holds_nothing() {
    let history = History::new();
    let run = history.writing(apply("a"), None);
    alter(&run, "\"began\"", "\"begun\"");
    let (mut forced, held) = (released(), held_by("m1", &run.start.run));
    let Lock::Held(holder) = &held.lock else { unreachable!() };
    forced.down.push(holder.who.clone());
    let untrusted = ClusterState { lock: Lock::Unreadable("no".into()), ..released() };
    for cluster_state in [None, Some(held), Some(forced), Some(untrusted)] {
        assert_eq!(verdict(&history, cluster_state), "damaged");
    }
    assert_eq!(verdict(&history, Some(released())), "none");
}

#[test]
fn abandoning_a_damaged_revert_does_not_bring_its_change_back() {
    let history = History::new();
    let (applied, _) = (history.applied(apply("a")), history.applied(apply("b")));
    rewrite(&history.applied(revert(&applied)), "");
    let moved = set_aside_damaged_runs(&history.store, "root").unwrap();
    assert!(moved[0].is_dir() && history.damaged().is_empty());
    let runs = history.store.changes().unwrap();
    assert_eq!(Vec::from_iter(desired::runs_in_force(&runs).iter().map(|run| run.name())), ["b"]);
    assert_eq!(history.applied(apply("c")).start.sequence, 4);
}
