use super::*;
use crate::cluster::state_store::in_memory::InMemoryEtcd;

const NOW: Timestamp = Timestamp::UNIX_EPOCH;

fn claim(node: &str) -> LockClaim {
    let who = Claimant {
        node: node.into(),
        address: None,
        run: format!("{node}-run"),
        change: "c".into(),
    };
    LockClaim { who, inherits: vec![] }
}

fn arrive(store: &mut InMemoryEtcd, claim: &LockClaim) {
    store.write(&[Write::RegisterRun { who: claim.who.clone(), lease: 1 }]);
}

fn take(store: &mut InMemoryEtcd, claim: &LockClaim) -> Result<(), String> {
    claim.take(&store.cluster_state(), "lock", NOW).map(|writes| store.write(&writes))
}

fn held_by(claim: &LockClaim) -> InMemoryEtcd {
    let mut store = InMemoryEtcd::new();
    take(&mut store, claim).unwrap();
    store
}

fn forced(subject: &LockClaim) -> Override {
    let (action, by, reason) = ("forced-release".into(), "root".into(), "why".into());
    Override { action, subject: Some(subject.who.clone()), by, reason, at: NOW }
}

#[test]
fn of_two_runs_that_both_saw_the_lock_free_one_gets_it() {
    let mut store = InMemoryEtcd::new();
    let attempts =
        ["m1", "m2"].map(|node| claim(node).take(&store.cluster_state(), "lock", NOW).unwrap());
    let [first, second] = attempts.map(|writes| store.prepare(&writes));
    assert!(store.commit(&first));
    assert!(!store.commit(&second));
}

#[test]
fn waiters_go_in_the_order_in_which_they_came() {
    let (m1, m2, m3) = (claim("m1"), claim("m2"), claim("m3"));
    let mut store = held_by(&m1);
    arrive(&mut store, &m3);
    arrive(&mut store, &m2);
    store.write(&m1.release(&store.cluster_state(), &ReleaseRecord::default()));
    assert!(take(&mut store, &m2).unwrap_err().starts_with("m3 is ahead"));
    assert_eq!(take(&mut store, &m3), Ok(()));
}

#[test]
fn a_dead_holder_keeps_the_lock_and_is_named() {
    let mut store = held_by(&claim("m1"));
    let refusal = take(&mut store, &claim("m2")).unwrap_err();
    assert_eq!(refusal, "m1 holds the lock: c, run m1-run, step lock (its process is gone)");
    assert!(advice(&store.cluster_state()).unwrap().contains("`quorate recover` on m1"));
}

#[test]
fn a_run_whose_reply_was_lost_finds_that_it_holds_the_lock() {
    let store = held_by(&claim("m1"));
    assert_eq!(claim("m1").take(&store.cluster_state(), "lock", NOW), Ok(vec![]));
}

#[test]
fn an_attempt_that_arrives_after_its_run_gave_up_takes_nothing() {
    let (mut store, m1) = (InMemoryEtcd::new(), claim("m1"));
    let late = store.prepare(&m1.take(&store.cluster_state(), "lock", NOW).unwrap());
    store.write(&m1.release(&store.cluster_state(), &ReleaseRecord::default()));
    assert!(!store.commit(&late));
}

#[test]
fn only_the_holder_or_a_run_that_takes_over_can_release() {
    let mut store = held_by(&claim("m1"));
    store.write(&claim("m2").release(&store.cluster_state(), &ReleaseRecord::default()));
    assert_ne!(store.cluster_state().lock, Lock::Free);
    let successor = LockClaim { inherits: vec!["m1-run".into()], ..claim("m1-again") };
    store.write(&successor.release(&store.cluster_state(), &ReleaseRecord::default()));
    assert_eq!(store.cluster_state().lock, Lock::Free);
}

#[test]
fn a_failure_appears_in_the_transaction_that_frees_the_lock() {
    let m1 = claim("m1");
    let mut store = held_by(&m1);
    let failure =
        Failure { who: m1.who.clone(), reason: "crashed".into(), at: NOW, kills_leader: None };
    let release_record =
        ReleaseRecord { verdict: Some(("c".into(), Some(failure))), ..ReleaseRecord::default() };
    let release = store.prepare(&m1.release(&store.cluster_state(), &release_record));
    assert!(store.cluster_state().failures.is_empty() && store.cluster_state().lock != Lock::Free);
    assert!(store.commit(&release));
    assert!(
        store.cluster_state().failures.contains_key("c")
            && store.cluster_state().lock == Lock::Free
    );
}

#[test]
fn a_holder_forced_out_counts_as_down_until_it_acknowledges() {
    let m1 = claim("m1");
    let mut store = held_by(&m1);
    store.write(&force_release(&store.cluster_state(), &forced(&m1), false));
    take(&mut store, &claim("m2")).unwrap();
    assert!(store.cluster_state().is_marked_down(None, "m1"));
    assert_eq!(m1.update_step(&store.cluster_state(), "write", false), None);

    store.write(&m1.release(&store.cluster_state(), &ReleaseRecord::default()));
    assert!(store.cluster_state().down.is_empty());
    assert!(claim("m2").holder(&store.cluster_state()).is_some());
    assert_eq!(store.cluster_state().overrides, [forced(&m1)]);
}

#[test]
fn a_node_frees_only_a_lock_of_a_run_that_it_knows_to_have_ended() {
    let cluster_state = held_by(&claim("m1")).cluster_state();
    assert_eq!(acknowledge(&cluster_state, "m1", &["another".into()].into()), []);
    assert_eq!(acknowledge(&cluster_state, "m1", &["m1-run".into()].into()), [Write::Unlock]);
}

#[test]
fn a_fenced_holder_leaves_no_marker() {
    let mut store = held_by(&claim("m1"));
    store.write(&force_release(&store.cluster_state(), &forced(&claim("m1")), true));
    assert!(store.cluster_state().down.is_empty() && store.cluster_state().lock == Lock::Free);
}

#[test]
fn a_lock_record_that_fails_its_seal_keeps_everyone_out() {
    let mut store = held_by(&claim("m1"));
    store.stored.values_mut().for_each(|entry| entry.version += 1);
    assert!(take(&mut store, &claim("m2")).unwrap_err().contains("cannot be trusted"));
}

#[test]
fn a_lock_body_of_format_1_reads() {
    let body = r#"{"node":"m1","address":"192.0.2.11","run":"r","change":"c","step":"write",
                   "since":"2026-01-01T00:00:00Z","needsPerson":true}"#;
    let holder: Holder = serde_json::from_str(body).unwrap();
    assert_eq!((holder.who.node.as_str(), holder.needs_person), ("m1", true));
}
