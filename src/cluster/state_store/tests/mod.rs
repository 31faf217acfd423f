mod keys;
mod restores;
mod unreadable;

use jiff::Timestamp;

use super::in_memory::{Client, InMemoryEtcd};
use super::transaction::Target;
use super::view::View;
use crate::change::Component;
use crate::cluster::Error;
use crate::protocol::job_record::{JobClaim, JobRecord, Suspension};
use crate::protocol::lock;
use crate::protocol::records::*;
use crate::protocol::rollout::{NodeStatus, Phase, Rollout, Rollouts};
use crate::protocol::seal::Key;

const NOW: Timestamp = Timestamp::UNIX_EPOCH;
const PAYLOAD: &str = "/quorate/rollouts/r/change";

fn who(node: &str) -> Claimant {
    Claimant { node: node.into(), address: None, run: format!("{node}-run"), change: "c".into() }
}

fn rollouts() -> Rollouts {
    let nodes =
        ["m1", "m2"].map(|node| NodeStatus { node: node.into(), ..NodeStatus::default() }).into();
    let active = Rollout { id: "r".into(), nodes, phase: Phase::Change, ..Rollout::default() };
    Rollouts { recent: vec![active], irreversible: ["pinned".into()].into(), ..Rollouts::default() }
}

fn job() -> Write {
    let claim = Some(JobClaim { node: "m1".into(), attempt: "a".into(), at: NOW });
    let switch = Suspension { id: "resumed".into(), suspended_by: None };
    Write::Job {
        name: "j".into(),
        shared: JobRecord { claim, suspension: switch, ..JobRecord::default() }.into(),
    }
}

/// Three masters with the key `old`, and one record of each long-lived kind.
fn cluster() -> (InMemoryEtcd, [Client; 3]) {
    let (mut store, mut masters) = (InMemoryEtcd::new(), ["old"; 3].map(Client::new));
    let kills_leader = Some(Component::Scheduler);
    let failure = Failure { who: who("m2"), reason: "crashed".into(), at: NOW, kills_leader };
    let writes = [
        Write::Rollouts(rollouts()),
        Write::Lock(Holder {
            who: who("m1"),
            step: "write".into(),
            since: NOW,
            needs_person: false,
        }),
        Write::RegisterRun { who: who("m1"), lease: 9 },
        Write::MarkDown(who("m3")),
        Write::RecordFailure { change: masters[0].key.keyed_hash("bad"), failure },
        job(),
    ];
    masters[0].write(&mut store, &writes).unwrap();
    put_sealed(&masters[0], &mut store, PAYLOAD, &masters[0].key.encrypt(&"payload"));
    for master in &mut masters {
        master.sync(&mut store);
    }
    (store, masters)
}

fn put_sealed(master: &Client, store: &mut InMemoryEtcd, key: &str, body: &impl serde::Serialize) {
    loop {
        let (transaction, complete) = master.view(store).transaction(&[Target::put(key, body)]);
        assert!(store.commit(&transaction));
        if complete {
            return;
        }
    }
}

#[track_caller]
fn assert_reads_all(master: &Client, store: &InMemoryEtcd) {
    let (view, cluster_state) = (master.view(store), master.read(store));
    assert_eq!(cluster_state.unreadable, []);
    assert!(
        cluster_state.rollouts.irreversible.contains("pinned")
            && cluster_state.jobs.contains_key("j")
    );
    assert!(matches!(&cluster_state.lock, Lock::Held(holder) if holder.who == who("m1")));
    assert_eq!(
        cluster_state.failure(&view.keyring.hashing.keyed_hash("bad")).unwrap().reason,
        "crashed"
    );
    assert_eq!((cluster_state.down, cluster_state.live_runs), (vec![who("m3")], vec![who("m1")]));
    assert_eq!(view.payload(PAYLOAD), Ok("payload".to_owned()));
}
