use serde_json::{Value, json};

use super::*;

const MARKER: &str = "/quorate/state/down/m3";

fn set_aside(store: &InMemoryEtcd) -> Vec<&[u8]> {
    let copies = store.stored.iter().filter(|(name, _)| name.starts_with(SET_ASIDE_PREFIX));
    copies.map(|(_, entry)| &entry.value[..]).collect()
}

#[test]
fn an_unreadable_record_is_not_rewritten_until_it_has_been_set_aside() {
    for (key, write) in [
        (ROLLOUTS, Write::Rollouts(rollouts())),
        (EPOCH, Write::Rollouts(rollouts())),
        ("/quorate/state/job/j", job()),
    ] {
        for value in [&b"garbled"[..], b"", br#"{"format":2,"body":{},"mac":""}"#] {
            let ((mut store, [mut m1, ..]), writes) = (cluster(), [write.clone()]);
            store.put(key, value);
            let refusal = m1.write(&mut store, &writes).unwrap_err().to_string();
            assert!(refusal.contains(&format!("records set-aside {key}")), "{refusal}");
            assert_eq!(store.stored[key].value, value);

            m1.write(&mut store, &[Write::SetAside { key: key.into() }]).unwrap();
            m1.write(&mut store, &writes).unwrap();
            assert_eq!(set_aside(&store), [value]);
        }
    }
}

#[test]
fn an_unreadable_marker_counts_as_down_by_name_and_by_address() {
    let (mut store, [m1, ..]) = cluster();
    store.put(MARKER, b"garbled");
    store.put("/quorate/state/down/192.0.2.12", b"garbled");
    let cluster_state = m1.read(&store);
    assert!(cluster_state.is_marked_down(None, "m3") && !cluster_state.is_marked_down(None, "m1"));
    assert!(cluster_state.is_marked_down("192.0.2.12".parse().ok(), "a-uuid"));
    assert_eq!(lock::acknowledge(&cluster_state, "m3", &[].into()), []);
}

#[test]
fn releasing_the_lock_succeeds_and_preserves_unreadable_records() {
    let (mut store, [mut m1, ..]) = cluster();
    let keys = ["down/m1", "failed/x", "proof/m1"].map(|path| format!("{PREFIX}{path}"));
    keys.iter().for_each(|key| store.put(key, key.as_bytes()));
    let proof = json!({"node": "m1", "at": NOW, "healthy": [], "changes": []});
    let release_record = lock::ReleaseRecord {
        proof: Some(serde_json::from_value(proof).unwrap()),
        verdict: Some(("x".into(), None)),
        ..Default::default()
    };
    let writes = lock::LockClaim { who: who("m1"), inherits: vec![] }
        .release(&m1.read(&store), &release_record);
    m1.write(&mut store, &writes).unwrap();
    let cluster_state = m1.read(&store);
    assert_eq!(
        (cluster_state.lock, cluster_state.proofs.len(), cluster_state.unreadable.len()),
        (Lock::Free, 1, 2)
    );
    assert_eq!(set_aside(&store), [keys[2].as_bytes()]);
}

#[test]
fn a_forced_release_and_a_fencing_keep_a_copy_of_what_they_cannot_read() {
    let (mut store, [mut m1, ..]) = cluster();
    store.put(LOCK, b"lock");
    store.put(MARKER, b"marker");
    let (action, by, reason) = Default::default();
    let record = Override { action, subject: None, by, reason, at: NOW };
    let force = lock::force_release(&m1.read(&store), &record, false);
    m1.write(&mut store, &force).unwrap();
    let fence = lock::fence(&m1.read(&store), &Override { subject: Some(who("m3")), ..record });
    m1.write(&mut store, &fence).unwrap();
    assert_eq!((m1.read(&store).lock, m1.read(&store).down), (Lock::Free, vec![]));
    assert_eq!(set_aside(&store), [&b"marker"[..], b"lock"]);
}

#[test]
fn a_garbled_failure_blocks_its_own_change_and_one_sealed_with_another_key_blocks_all() {
    let (mut store, [m1, ..]) = cluster();
    store.put("/quorate/state/failed/x", b"garbled");
    assert!(m1.read(&store).failure("x").is_some() && m1.read(&store).failure("y").is_none());
    assert!(Client::new("another").read(&store).failure("y").is_some());
}

#[test]
fn a_rewrite_keeps_unknown_fields_on_the_objects_that_they_belong_to() {
    let (mut store, [mut m1, ..]) = cluster();
    let mut later = json!(rollouts());
    later["quota"] = json!(3);
    later["recent"][0]["terms"]["soak"] = json!("1h");
    later["recent"][0]["seats"][0]["zone"] = json!("a");
    put_sealed(&m1, &mut store, ROLLOUTS, &later);

    let mut all = m1.read(&store).rollouts;
    all.recent[0].nodes.reverse();
    all.recent.insert(0, Rollout { id: "another".into(), ..Rollout::default() });
    m1.write(&mut store, &[Write::Rollouts(all.clone())]).unwrap();
    let mut expected = json!(all);
    expected["quota"] = json!(3);
    expected["recent"][1]["terms"]["soak"] = json!("1h");
    expected["recent"][1]["seats"][1]["zone"] = json!("a");
    assert_eq!(m1.view(&store).require(ROLLOUTS), Ok(expected));
}

#[test]
fn unknown_fields_of_one_job_claim_are_not_copied_to_the_next() {
    let ((mut store, [mut m1, ..]), key) = (cluster(), "/quorate/state/job/j");
    let mut later = json!(m1.read(&store).jobs["j"]);
    (later["claim"]["attempt"], later["claim"]["pid"]) = (json!("earlier"), json!(7));
    later["owner"] = json!("ops");
    put_sealed(&m1, &mut store, key, &later);
    m1.write(&mut store, &[job()]).unwrap();
    let now: Value = m1.view(&store).require(key).unwrap();
    assert_eq!((now["claim"].get("pid"), &now["owner"]), (None, &json!("ops")));
}
