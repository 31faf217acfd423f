//! Reading the records from etcd, and changing them by compare-and-swap.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Error;
use super::etcd::Etcd;
use super::etcd::wire::{self, KeyValue, request_op::Request};
use super::records::{Board, Lock, Override, Write};
use super::rollout::Rollouts;
use super::seal::{Key, Place};

const PREFIX: &str = "/quorate/state/";
/// Records that are too large to read at every look, by rollout.
const PAPERS: &str = "/quorate/rollouts/";
const LOCK: &str = "/quorate/state/lock";

pub struct Ledger {
    pub etcd: Rc<Etcd>,
    pub key: Key,
}

type Stored = BTreeMap<String, KeyValue>;

impl Ledger {
    pub async fn read(&self) -> Result<Board, Error> {
        Ok(decode(&self.key, &self.fetch(PREFIX).await?))
    }

    /// Carries out what `decide` makes of the board, provided that neither the lock nor any key it
    /// writes has changed since; otherwise asks it again. `decide` must recognise its own writes,
    /// because a transaction can commit and its reply be lost.
    pub async fn update<T>(
        &self,
        mut decide: impl FnMut(&Board) -> (Vec<Write>, T),
    ) -> Result<T, Error> {
        for _ in 0..20 {
            let stored = self.fetch(PREFIX).await?;
            let (writes, answer) = decide(&decode(&self.key, &stored));
            let (transaction, complete) = encode(&self.key, &stored, &writes);
            if transaction.success.is_empty() || (self.etcd.commit(&transaction).await? && complete)
            {
                return Ok(answer);
            }
        }
        Err(Error::Contended)
    }

    /// As `update`, for the rollouts alone. Papers go with the rollout that they belong to.
    pub async fn update_rollouts<T>(
        &self,
        mut decide: impl FnMut(&mut Rollouts, &Board) -> T,
    ) -> Result<T, Error> {
        let decide = |board: &Board| {
            let mut rollouts = board.rollouts.clone();
            let answer = decide(&mut rollouts, board);
            let dropped = &board.rollouts.ids() - &rollouts.ids();
            (
                Vec::from_iter((rollouts != board.rollouts).then_some(Write::Rollouts(rollouts))),
                (answer, dropped),
            )
        };
        let (answer, dropped) = self.update(decide).await?;
        for id in dropped {
            self.discard(&id).await;
        }
        Ok(answer)
    }

    pub async fn file(
        &self,
        rollout: &str,
        name: &str,
        paper: &impl Serialize,
    ) -> Result<(), Error> {
        let folder = format!("{PAPERS}{rollout}/");
        let target = [(format!("{folder}{name}"), Some(self.key.encrypt(paper)?), 0)];
        for _ in 0..20 {
            let (transaction, complete) =
                transact(&self.key, &self.fetch(&folder).await?, &target, None);
            if self.etcd.commit(&transaction).await? && complete {
                return Ok(());
            }
        }
        Err(Error::Contended)
    }

    pub async fn paper<T: DeserializeOwned>(&self, rollout: &str, name: &str) -> Result<T, Error> {
        let key = format!("{PAPERS}{rollout}/{name}");
        let stored = self.fetch(&format!("{PAPERS}{rollout}/")).await?;
        let entry =
            stored.get(&key).ok_or_else(|| Error::Record(format!("{key} is not in etcd")))?;
        let place = Place { key: &key, created: entry.create_revision, version: entry.version };
        self.key
            .open(place, &entry.value)
            .and_then(|body| self.key.decrypt(body))
            .map_err(|reason| Error::Record(format!("{key}: {reason}")))
    }

    /// Papers that stay behind do no harm, so a failure is not reported.
    pub async fn discard(&self, rollout: &str) {
        let _ = self.etcd.clear(&format!("{PAPERS}{rollout}/")).await;
    }

    pub async fn watch(&self) -> Result<Watch, Error> {
        Ok(Watch(self.etcd.watch(PREFIX).await?))
    }

    async fn fetch(&self, prefix: &str) -> Result<Stored, Error> {
        let entries = self.etcd.list(prefix).await?.into_iter();
        Ok(entries.map(|entry| (String::from_utf8_lossy(&entry.key).into(), entry)).collect())
    }
}

/// A hint that the board has changed. It is no substitute for reading it now and then.
pub struct Watch(tonic::Streaming<wire::Empty>);

impl Watch {
    /// `false` once the watch has broken.
    pub async fn changed(&mut self) -> bool {
        matches!(self.0.message().await, Ok(Some(_)))
    }
}

fn decode(key: &Key, stored: &Stored) -> Board {
    let mut board = Board::default();
    let mut entries: Vec<_> = stored.iter().filter(|(_, entry)| !entry.value.is_empty()).collect();
    entries.sort_by_key(|(_, entry)| entry.create_revision);
    for (name, entry) in entries {
        let place = Place { key: name, created: entry.create_revision, version: entry.version };
        let value = &entry.value;
        let path = &name[PREFIX.len()..];
        let opened = match path.split_once('/').unwrap_or((path, "")) {
            ("lock", "") => {
                board.lock = key.open(place, value).map_or_else(Lock::Unreadable, Lock::Held);
                Ok(())
            }
            ("present", _) => key.open(place, value).map(|who| board.present.push(who)),
            ("agent", _) => key.open(place, value).map(|who| board.agents.push(who)),
            ("rollouts", "") => key.open(place, value).map(|all| board.rollouts = all),
            ("down", _) => key.open(place, value).map(|who| board.down.push(who)),
            ("proof", _) => key.open(place, value).map(|proof| board.proofs.push(proof)),
            ("override", _) => key.open(place, value).map(|record| board.overrides.push(record)),
            ("failed", change) => key
                .open(place, value)
                .map(|failure| drop(board.failures.insert(change.into(), failure))),
            ("job", job) => {
                key.open(place, value).map(|shared| drop(board.jobs.insert(job.into(), shared)))
            }
            // A later release may keep more here.
            _ => Ok(()),
        };
        board.rejected.extend(opened.err().map(|reason| format!("{name}: {reason}")));
    }
    board
}

fn encode(key: &Key, stored: &Stored, writes: &[Write]) -> (wire::TxnRequest, bool) {
    transact(key, stored, &writes.iter().map(target).collect::<Vec<_>>(), Some(LOCK))
}

/// The transaction for `changes`, and whether it is the whole of them. A seal covers the revision
/// that created its key, so missing keys are first created empty, which reads as absent.
fn transact(
    key: &Key,
    stored: &Stored,
    changes: &[Target],
    unchanged: Option<&str>,
) -> (wire::TxnRequest, bool) {
    let missing = |(name, body, _): &&Target| body.is_some() && !stored.contains_key(name);
    let complete = !changes.iter().any(|change| missing(&change));

    let mut transaction = wire::TxnRequest::default();
    let mut guard = |name: &str| {
        transaction.compare.push(wire::Compare {
            target: wire::compare::Target::Mod.into(),
            key: name.into(),
            mod_revision: Some(stored.get(name).map_or(0, |entry| entry.mod_revision)),
        });
    };
    unchanged.into_iter().for_each(&mut guard);
    let mut requests = Vec::new();
    for (name, body, lease) in changes.iter().filter(|change| complete || missing(change)) {
        guard(name);
        let put = |value| {
            Request::Put(wire::PutRequest { key: name.as_str().into(), value, lease: *lease })
        };
        requests.push(match (body, stored.get(name)) {
            (Some(body), Some(old)) => {
                let place =
                    Place { key: name, created: old.create_revision, version: old.version + 1 };
                put(key.seal(place, body))
            }
            (Some(_), None) => put(Vec::new()),
            (None, Some(_)) => Request::Delete(wire::DeleteRangeRequest {
                key: name.as_str().into(),
                range_end: Vec::new(),
            }),
            (None, None) => continue,
        });
    }
    transaction.success =
        requests.into_iter().map(|r| wire::RequestOp { request: Some(r) }).collect();
    (transaction, complete)
}

/// A key, its new body unless it is to be deleted, and its lease or 0.
type Target = (String, Option<serde_json::Value>, i64);

fn target(write: &Write) -> Target {
    use serde_json::json;
    let of_override = |record: &Override| format!("override/{}", record.at.as_nanosecond());
    let (path, body) = match write {
        Write::Lock(holder) => ("lock".into(), Some(json!(holder))),
        Write::Unlock => ("lock".into(), None),
        Write::Present { who, .. } => (format!("present/{}", who.run), Some(json!(who))),
        Write::Attend { who, .. } => (format!("agent/{}", who.node), Some(json!(who))),
        Write::Rollouts(all) => ("rollouts".into(), Some(json!(all))),
        Write::Job { name, shared } => (format!("job/{name}"), Some(json!(shared))),
        Write::Down(who) => (format!("down/{}", who.node), Some(json!(who))),
        Write::Up { node } => (format!("down/{node}"), None),
        Write::Fail { change, failure } => (format!("failed/{change}"), Some(json!(failure))),
        Write::Forgive { change } => (format!("failed/{change}"), None),
        Write::Prove(proof) => (format!("proof/{}", proof.node), Some(json!(proof))),
        Write::Record(record) => (of_override(record), Some(json!(record))),
        Write::Forget(record) => (of_override(record), None),
    };
    let lease = if let Write::Present { lease, .. } | Write::Attend { lease, .. } = write {
        *lease
    } else {
        0
    };
    (format!("{PREFIX}{path}"), body, lease)
}

/// etcd's transactions on a map, so that tests of the protocol use the real encoding.
#[cfg(test)]
pub mod simulated {
    use super::*;

    pub struct Store {
        key: Key,
        pub stored: Stored,
        revision: i64,
    }

    impl Store {
        pub fn new() -> Self {
            Self { key: Key::derive(b"masters"), stored: Stored::new(), revision: 1 }
        }

        pub fn board(&self) -> Board {
            decode(&self.key, &self.stored)
        }

        /// The transaction that completes `writes`, not yet sent.
        pub fn prepare(&mut self, writes: &[Write]) -> wire::TxnRequest {
            loop {
                match encode(&self.key, &self.stored, writes) {
                    (transaction, true) => return transaction,
                    (creation, false) => assert!(self.commit(&creation)),
                }
            }
        }

        pub fn write(&mut self, writes: &[Write]) {
            let transaction = self.prepare(writes);
            assert!(self.commit(&transaction));
        }

        pub fn commit(&mut self, transaction: &wire::TxnRequest) -> bool {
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
                        let fresh =
                            KeyValue { create_revision: self.revision, ..KeyValue::default() };
                        let entry = self.stored.entry(name(&put.key)).or_insert(fresh);
                        entry.version += 1;
                        entry.mod_revision = self.revision;
                        entry.value.clone_from(&put.value);
                    }
                }
            }
            true
        }
    }
}
