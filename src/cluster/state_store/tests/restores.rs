use super::*;
use crate::protocol::restore_detection::INTERRUPTED;

fn confirm(master: &mut Client, store: &mut InMemoryEtcd) {
    master.sync(store);
    let old = master.view(store).epoch.unwrap();
    let between = old.with_new_salt(Timestamp::from_second(store.revision).unwrap());
    master.converge(store, |view| view.replace_epoch(&old, &between));
    master.converge(store, View::next_to_disarm);
    master.converge(store, View::next_to_reseal);
    let new = store.new_epoch(between.salt.clone());
    master.converge(store, |view| view.replace_epoch(&between, &new));
    master.sync(store);
}

#[track_caller]
fn assert_harmless(cluster_state: &ClusterState) {
    let rollout = &cluster_state.rollouts.recent[0];
    assert_eq!((rollout.assignment("m1"), rollout.fault.as_deref()), (None, Some(INTERRUPTED)));
    assert_eq!(
        (&cluster_state.jobs["j"].claim, &cluster_state.jobs["j"].suspension),
        (&None, &Suspension::default())
    );
    assert!(cluster_state.failures.values().all(|failure| failure.kills_leader.is_none()));
}

#[test]
fn a_restored_rollout_gives_no_assignment_even_to_a_master_that_saw_nothing_later() {
    let (store, [m1, ..]) = cluster();
    assert!(m1.read(&store).rollouts.recent[0].assignment("m1").is_some());
    for bump in [0, 1_000_000_000] {
        for master in [&m1, &Client::new("old")] {
            let cluster_state = master.read(&store.restored(bump));
            assert!(cluster_state.restored);
            assert_harmless(&cluster_state);
        }
    }
}

#[test]
fn a_master_that_was_off_or_is_new_sees_no_restore() {
    let (mut store, [mut m1, was_off, _]) = cluster();
    for _ in 0..5 {
        m1.write(&mut store, &[Write::Rollouts(rollouts())]).unwrap();
    }
    assert!(!was_off.read(&store).restored && !Client::new("old").read(&store).restored);
}

#[test]
fn no_rollout_starts_and_no_job_is_claimed_until_a_person_confirms_but_the_lock_works() {
    let (store, [mut m1, ..]) = cluster();
    let mut store = store.restored(0);
    for write in [Write::Rollouts(rollouts()), job()] {
        assert!(matches!(
            m1.write(&mut store, &[write]),
            Err(Error::Record(RecordError::Restored))
        ));
    }
    m1.write(&mut store, &[Write::Unlock]).unwrap();
    assert_eq!(m1.read(&store).lock, Lock::Free);
}

#[test]
fn a_restore_stays_known_once_the_raft_log_has_caught_up() {
    let (store, [mut m1, ..]) = cluster();
    let mut store = store.restored(0);
    m1.sync(&mut store);
    store.raft_index += 1_000_000;
    assert!(Client::new("old").read(&store).restored);
}

#[test]
fn a_confirmed_restore_keeps_the_records_and_work_goes_on() {
    let (store, [mut m1, mut m2, _]) = cluster();
    let mut store = store.restored(0);
    confirm(&mut m1, &mut store);
    for master in [&m1, &m2, &Client::new("old")] {
        assert_reads_all(master, &store);
        assert_harmless(&master.read(&store));
    }
    m2.write(&mut store, &[Write::Rollouts(rollouts())]).unwrap();
    assert!(m1.read(&store).rollouts.active().is_some());
}

#[test]
fn a_second_restore_is_noticed_whichever_epoch_its_snapshot_has() {
    let (first, [mut m1, ..]) = cluster();
    let mut store = first.restored(0);
    confirm(&mut m1, &mut store);
    assert!(m1.read(&first.restored(0)).restored && m1.read(&store.restored(0)).restored);
}

#[test]
fn a_record_written_after_the_snapshot_cannot_be_replayed_after_the_restore() {
    let (mut lost, [mut m1, ..]) = cluster();
    let (mut store, mut m2) = (lost.restored(0), m1.clone());
    confirm(&mut m2, &mut store);
    while lost.stored[ROLLOUTS].version <= store.stored[ROLLOUTS].version {
        m1.write(&mut lost, &[Write::Rollouts(rollouts())]).unwrap();
    }
    store.put(ROLLOUTS, &lost.stored[ROLLOUTS].value);
    assert_eq!(store.stored[ROLLOUTS].version, lost.stored[ROLLOUTS].version);
    assert!(m2.read(&store).readable_rollouts().is_err());
    store.stored.remove(EPOCH);
    assert!(m2.read(&store).readable_rollouts().is_err());
}

#[test]
fn a_snapshot_with_no_epoch_is_detected_from_the_locally_saved_state() {
    let (mut store, mut m1) = (InMemoryEtcd::new(), Client::new("masters"));
    store.write(&[Write::Rollouts(rollouts()), job()]);
    let mut restored = store.restored(0);
    assert!(!m1.sync(&mut store).restored);
    assert_harmless(&m1.sync(&mut restored));
    assert!(restored.cluster_state().restored);
}

#[test]
fn a_snapshot_with_no_epoch_is_noticed_by_a_master_that_remembers_nothing() {
    let mut store = InMemoryEtcd::new();
    store.write(&[Write::Rollouts(rollouts()), job()]);
    let mut restored = store.restored(0);
    assert_harmless(&Client::new("masters").sync(&mut restored));
    confirm(&mut Client::new("masters"), &mut restored);
    assert!(!restored.cluster_state().restored);
}

#[test]
fn a_restore_long_before_the_first_epoch_blocks_nothing() {
    let mut store = InMemoryEtcd::new().restored(0);
    store.write(&[Write::Rollouts(Rollouts::default()), job()]);
    assert!(!Client::new("masters").sync(&mut store).restored);
}

#[test]
fn a_snapshot_with_no_epoch_can_be_read_after_an_earlier_restore_was_confirmed() {
    let (mut snapshot, mut m1) = (InMemoryEtcd::new(), Client::new("masters"));
    snapshot.write(&[Write::Rollouts(rollouts()), job()]);
    for _ in 0..2 {
        let mut store = snapshot.restored(0);
        assert_harmless(&m1.sync(&mut store));
        confirm(&mut m1, &mut store);
        let cluster_state = m1.read(&store);
        assert_eq!((cluster_state.restored, cluster_state.unreadable), (false, vec![]));
    }
}

#[test]
fn an_old_copy_of_the_data_directories_is_detected_from_the_locally_saved_state() {
    let (mut store, [mut m1, ..]) = cluster();
    let copy = store.clone();
    m1.write(&mut store, &[Write::Rollouts(Rollouts::default())]).unwrap();
    m1.sync(&mut store);
    assert_harmless(&m1.read(&copy));
}
