use super::*;

fn replace_key(master: &mut Client) {
    master.key = Key::derive(b"new");
}

fn rekey(master: &mut Client, store: &mut InMemoryEtcd) {
    for step in [View::begin_rekey, View::next_to_reseal, View::finish_rekey] {
        master.converge(store, step);
    }
    master.old_key = None;
    master.sync(store);
}

fn rekeyed() -> (InMemoryEtcd, [Client; 3]) {
    let (mut store, mut masters) = cluster();
    masters.iter_mut().for_each(replace_key);
    rekey(&mut masters[0], &mut store);
    (store, masters)
}

#[test]
fn every_master_reads_every_record_while_the_key_is_replaced_on_one_after_another() {
    let (mut store, mut masters) = cluster();
    for index in 0..3 {
        replace_key(&mut masters[index]);
        masters[index].write(&mut store, &[Write::Rollouts(rollouts()), job()]).unwrap();
        masters.iter().for_each(|master| assert_reads_all(master, &store));
    }
    assert!(masters[0].read(&store).trusts_replaced_key);
}

#[test]
fn a_master_that_never_had_the_old_key_refuses_until_another_has_published_it() {
    let (mut store, [mut m1, ..]) = cluster();
    let mut joiner = Client::new("new");
    let refusal = joiner.write(&mut store, &[Write::Rollouts(Rollouts::default())]).unwrap_err();
    assert!(refusal.to_string().contains("records rekey --old-key"), "{refusal}");
    replace_key(&mut m1);
    m1.sync(&mut store);
    assert_reads_all(&joiner, &store);
}

#[test]
fn a_keyring_sealed_with_an_untrusted_key_is_not_used() {
    let (mut store, [mut m1, ..]) = cluster();
    replace_key(&mut m1);
    let (name, stranger) = (m1.view(&store).keyring_key(), Client::new("stranger"));
    let keyring = stranger.key.encrypt(&stranger.view(&store).keyring);
    put_sealed(&stranger, &mut store, &name, &keyring);
    put_sealed(&stranger, &mut store, ROLLOUTS, &rollouts());
    let cluster_state = m1.sync(&mut store);
    assert!(
        cluster_state.unreadable_record(&name).is_some()
            && cluster_state.unreadable_record(ROLLOUTS).is_some()
    );
    assert!(cluster_state.jobs.contains_key("j"));
}

#[test]
fn a_key_that_one_master_had_by_mistake_does_not_spread() {
    let (mut store, [m1, ..]) = cluster();
    let mut odd = Client::new("mistake");
    odd.write(&mut store, &[Write::MarkDown(who("m4"))]).unwrap();
    odd.key = m1.key.clone();
    assert!(!odd.sync(&mut store).trusts_replaced_key);
    assert!(!m1.read(&store).trusts_replaced_key);
}

#[test]
fn a_new_cluster_on_the_same_host_does_not_trust_the_key_of_the_old_one() {
    let (_, [mut m1, ..]) = cluster();
    replace_key(&mut m1);
    let cluster_state = m1.sync(&mut InMemoryEtcd { raft_index: 501, ..InMemoryEtcd::new() });
    assert!(!cluster_state.trusts_replaced_key && !cluster_state.restored);
}

#[test]
fn records_stay_readable_at_each_step_of_a_rekeying_and_keep_their_leases() {
    let (mut store, mut masters) = cluster();
    masters.iter_mut().for_each(replace_key);
    masters[1].sync(&mut store);
    for step in [View::begin_rekey, View::next_to_reseal, View::finish_rekey] {
        while let targets @ [_, ..] = &step(&masters[0].view(&store))[..] {
            assert!(store.commit(&masters[0].view(&store).transaction(targets).0));
            masters[1].sync(&mut store);
            masters.iter().for_each(|master| assert_reads_all(master, &store));
        }
    }
    assert_reads_all(&Client::new("new"), &store);
    assert!(!masters[2].read(&store).trusts_replaced_key);
    assert_eq!(store.stored["/quorate/state/present/m1-run"].lease, 9);
}

#[test]
fn a_write_that_was_sealed_before_a_rekeying_does_not_commit_after_it() {
    let (mut store, mut masters) = cluster();
    masters.iter_mut().for_each(replace_key);
    let late = masters[1].prepare(&mut store, &[Write::MarkDown(who("m2"))]).unwrap();
    masters[0].converge(&mut store, View::begin_rekey);
    assert!(!store.commit(&late));
}

#[test]
fn a_retired_key_seals_nothing_and_a_master_that_missed_the_rekeying_cannot_revive_it() {
    let (mut store, [m1, _, mut was_off]) = rekeyed();
    store.stored.remove(&m1.view(&store).keyring_key());
    put_sealed(
        &Client::new("old"),
        &mut store,
        EPOCH,
        &InMemoryEtcd::new().new_epoch(String::new()),
    );
    put_sealed(&Client::new("old"), &mut store, ROLLOUTS, &rollouts());
    was_off.sync(&mut store);
    assert!(m1.read(&store).readable_rollouts().is_err());
}

#[test]
fn the_new_key_is_never_published_under_a_retired_one() {
    let (mut store, [mut m1, ..]) = rekeyed();
    m1.key = Key::derive(b"old");
    m1.sync(&mut store);
    assert_reads_all(&m1, &store);
    assert!(Client::new("old").read(&store).readable_rollouts().is_err());
}

#[test]
fn records_whose_key_no_master_has_saved_are_resealed_using_the_old_key_file() {
    let (mut store, _) = cluster();
    let mut m1 = Client::new("new");
    assert!(m1.sync(&mut store).readable_rollouts().is_err());
    m1.old_key = Some(Key::derive(b"old"));
    rekey(&mut m1, &mut store);
    assert_reads_all(&m1, &store);
    assert_reads_all(&Client::new("new"), &store);
}

#[test]
fn a_snapshot_from_before_a_rekeying_needs_the_old_key_file_and_is_detected_as_a_restore() {
    let (mut store, [mut m1, ..]) = cluster();
    replace_key(&mut m1);
    m1.sync(&mut store);
    let mut restored = store.restored(0);
    rekey(&mut m1, &mut store);
    assert!(m1.sync(&mut restored).readable_rollouts().is_err());
    m1.old_key = Some(Key::derive(b"old"));
    rekey(&mut m1, &mut restored);
    assert_reads_all(&m1, &restored);
    assert!(m1.read(&restored).restored);
}

#[test]
fn a_lock_reads_the_same_with_and_without_an_epoch_so_that_it_excludes_across_releases() {
    let (mut store, [m1, ..]) = cluster();
    assert!(m1.view(&store).is_sealed_with(&m1.key, LOCK));

    let without_epoch = InMemoryEtcd { stored: Default::default(), ..store.clone() };
    let mut view = m1.view(&without_epoch);
    view.stored.clone_from(&store.stored);
    let holder = Holder { who: who("m2"), step: "lock".into(), since: NOW, needs_person: false };
    assert!(view.epoch.is_none());
    assert!(store.commit(&view.transaction(&[Target::put(LOCK, &holder)]).0));
    assert_eq!(m1.read(&store).lock, Lock::Held(holder));
}
