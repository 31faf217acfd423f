//! An in-memory model of etcd's transactions, so that tests of the protocol use the real encoding.

use jiff::Timestamp;

use super::transaction::Target;
use super::view::{Stored, View};
use crate::cluster::Error;
use crate::cluster::etcd::Listing;
use crate::cluster::last_seen::LastSeen;
use crate::ports::etcd::wire::request_op::Request;
use crate::ports::etcd::wire::{self, KeyValue};
use crate::protocol::records::{ClusterState, Write};
use crate::protocol::restore_detection::Epoch;
use crate::protocol::seal::Key;

#[derive(Clone)]
pub struct InMemoryEtcd {
    pub stored: Stored,
    pub revision: i64,
    pub raft_index: i64,
}

/// One master's keys and locally saved state.
#[derive(Clone)]
pub struct Client {
    pub key: Key,
    pub old_key: Option<Key>,
    pub last_seen: Option<LastSeen>,
}

impl Client {
    pub fn new(secret: &str) -> Self {
        Self { key: Key::derive(secret.as_bytes()), old_key: None, last_seen: None }
    }

    pub(super) fn view(&self, store: &InMemoryEtcd) -> View {
        let named = |(name, entry): (&String, &KeyValue)| KeyValue {
            key: name.as_str().into(),
            ..entry.clone()
        };
        let entries = store.stored.iter().map(named).collect();
        let listing = Listing { entries, revision: store.revision, raft_index: store.raft_index };
        View::new(listing, self.key.clone(), self.old_key.clone(), self.last_seen.clone())
    }

    pub fn read(&self, store: &InMemoryEtcd) -> ClusterState {
        self.view(store).cluster_state()
    }

    pub fn sync(&mut self, store: &mut InMemoryEtcd) -> ClusterState {
        let first = store.new_epoch(String::new());
        self.converge(store, |view| view.keyring_and_epoch_updates(Some(first.clone())));
        self.last_seen = Some(self.view(store).next_last_seen());
        self.read(store)
    }

    pub fn write(&mut self, store: &mut InMemoryEtcd, writes: &[Write]) -> Result<(), Error> {
        self.sync(store);
        let transaction = self.prepare(store, writes)?;
        assert!(store.commit(&transaction));
        Ok(())
    }

    /// The transaction that completes `writes`, not yet sent.
    pub fn prepare(
        &self,
        store: &mut InMemoryEtcd,
        writes: &[Write],
    ) -> Result<wire::TxnRequest, Error> {
        loop {
            let view = self.view(store);
            match view.transaction(&view.targets(&view.cluster_state(), writes)?) {
                (transaction, true) => return Ok(transaction),
                (creation, false) => assert!(store.commit(&creation)),
            }
        }
    }

    pub(super) fn converge(&self, store: &mut InMemoryEtcd, next: impl Fn(&View) -> Vec<Target>) {
        for _ in 0..100 {
            let view = self.view(store);
            match &next(&view)[..] {
                [] => return,
                targets => assert!(store.commit(&view.transaction(targets).0)),
            }
        }
        panic!("the records did not converge");
    }
}

impl InMemoryEtcd {
    pub fn new() -> Self {
        Self { stored: Stored::new(), revision: 500, raft_index: 600 }
    }

    pub fn cluster_state(&self) -> ClusterState {
        Client::new("masters").read(self)
    }

    pub fn prepare(&mut self, writes: &[Write]) -> wire::TxnRequest {
        Client::new("masters").prepare(self, writes).unwrap()
    }

    /// Writes as 0.2.0 does: with no epoch and no locally saved state.
    pub fn write(&mut self, writes: &[Write]) {
        let transaction = self.prepare(writes);
        assert!(self.commit(&transaction));
    }

    pub fn new_epoch(&self, salt: String) -> Epoch {
        let began = Timestamp::from_second(self.revision).unwrap();
        Epoch::new(began, self.raft_index - self.revision, salt)
    }

    /// A copy of the store, as `etcdctl snapshot restore` would leave it.
    pub fn restored(&self, bump: i64) -> Self {
        Self { stored: self.stored.clone(), revision: self.revision + bump, raft_index: 7 }
    }

    /// Writes an unsealed value, as any client of etcd can.
    pub fn put(&mut self, key: &str, value: &[u8]) {
        let put = Request::Put(wire::PutRequest { key: key.into(), value: value.into(), lease: 0 });
        let success = vec![wire::RequestOp { request: Some(put) }];
        self.commit(&wire::TxnRequest { compare: Vec::new(), success });
    }

    pub fn commit(&mut self, transaction: &wire::TxnRequest) -> bool {
        self.raft_index += 1;
        let name = |key: &[u8]| String::from_utf8(key.into()).unwrap();
        let revision_of = |key| self.stored.get(&name(key)).map_or(0, |e| e.mod_revision);
        if transaction.compare.iter().any(|c| Some(revision_of(&c.key)) != c.mod_revision) {
            return false;
        }
        self.revision += 1;
        for request in transaction.success.iter().filter_map(|op| op.request.as_ref()) {
            match request {
                Request::Delete(delete) => drop(self.stored.remove(&name(&delete.key))),
                Request::Put(put) => {
                    let fresh = KeyValue { create_revision: self.revision, ..KeyValue::default() };
                    let entry = self.stored.entry(name(&put.key)).or_insert(fresh);
                    entry.version += 1;
                    (entry.mod_revision, entry.lease) = (self.revision, put.lease);
                    entry.value.clone_from(&put.value);
                }
            }
        }
        true
    }
}
