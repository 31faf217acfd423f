//! Turns writes into one etcd transaction, without destroying any record that this master cannot
//! read.

use serde::Serialize;
use serde_json::{Value, json};

use super::view::View;
use crate::cluster::{Error, unknown_fields};
use crate::ports::etcd::wire;
use crate::ports::etcd::wire::request_op::Request;
use crate::protocol::keyring::Keyring;
use crate::protocol::records::{
    ClusterState, EPOCH, LOCK, Lock, Override, PREFIX, ROLLOUTS, SET_ASIDE_PREFIX, Write,
};
use crate::protocol::restore_detection::Epoch;
use crate::protocol::seal::RecordPosition;

/// The intended content of one etcd key.
pub struct Target {
    pub key: String,
    pub content: Content,
    /// The lease id, or 0 for none.
    pub lease: i64,
}

pub enum Content {
    Deleted,
    Sealed(Value),
    Raw(Vec<u8>),
}

impl Target {
    pub fn put(key: &str, body: &impl Serialize) -> Self {
        Self { key: key.into(), content: Content::Sealed(json!(body)), lease: 0 }
    }

    pub fn delete(key: &str) -> Self {
        Self { key: key.into(), content: Content::Deleted, lease: 0 }
    }

    fn of(write: &Write, view: &View) -> Self {
        let key = |kind: &str, name: &str| format!("{PREFIX}{kind}/{name}");
        let of_override = |r: &Override| key("override", &r.at.as_nanosecond().to_string());
        match write {
            Write::Lock(holder) => Self::put(LOCK, holder),
            Write::Unlock => Self::delete(LOCK),
            Write::RegisterRun { who, lease } => {
                Self { lease: *lease, ..Self::put(&key("present", &who.run), who) }
            }
            Write::RegisterAgent { who, lease } => {
                Self { lease: *lease, ..Self::put(&key("agent", &who.node), who) }
            }
            Write::Report { report, lease } => {
                Self { lease: *lease, ..view.put_payload(&key("report", &report.node), report) }
            }
            Write::Ask { question, lease } => {
                Self { lease: *lease, ..Self::put(&key("question", &question.id), question) }
            }
            Write::Rollouts(all) => Self::put(ROLLOUTS, all),
            Write::Job { name, shared } => Self::put(&key("job", name), shared),
            Write::MarkDown(who) => Self::put(&key("down", &who.node), who),
            Write::ClearDown { node } => Self::delete(&key("down", node)),
            Write::RecordFailure { change, failure } => Self::put(&key("failed", change), failure),
            Write::ClearFailure { change } => Self::delete(&key("failed", change)),
            Write::PublishProof(proof) => Self::put(&key("proof", &proof.node), proof),
            Write::RecordOverride(record) => Self::put(&of_override(record), record),
            Write::DeleteOverride(record) => Self::delete(&of_override(record)),
            Write::SetAside { key } => Self::delete(key),
        }
    }
}

impl View {
    pub fn targets(
        &self,
        cluster_state: &ClusterState,
        writes: &[Write],
    ) -> Result<Vec<Target>, Error> {
        let mut targets = Vec::new();
        for write in writes {
            let target = self.target(cluster_state, write);
            match (write, cluster_state.unreadable_record(&target.key)) {
                (Write::Rollouts(_) | Write::Job { .. }, _) => {
                    cluster_state.require_current(&target.key)?
                }
                // An old proof is replaced even if unreadable here, since other masters may be able
                // to read it.
                (Write::SetAside { .. }, _) | (Write::PublishProof(_), Some(_)) => {
                    targets.extend(self.copy_aside(&target.key));
                }
                // Presence records only show that their writer is alive, so they can be
                // overwritten.
                (Write::RegisterRun { .. } | Write::RegisterAgent { .. }, _) | (_, None) => {}
                // Leave an unreadable down marker or failure in effect, and go on with the other
                // writes of the lock release.
                (_, Some(_)) => continue,
            }
            targets.push(target);
        }
        Ok(targets)
    }

    /// Builds the target for a write, preserving unknown fields. `cluster_state` has the fields of
    /// the old record that this release understands.
    pub fn target(&self, cluster_state: &ClusterState, write: &Write) -> Target {
        let mut target = Target::of(write, self);
        let known = match (write, &cluster_state.lock) {
            (Write::Lock(_), Lock::Held(holder)) => json!(holder),
            (Write::Rollouts(_), _) => json!(cluster_state.rollouts),
            (Write::Job { name, .. }, _) => json!(cluster_state.jobs.get(name)),
            (Write::RecordFailure { change, .. }, _) => json!(cluster_state.failures.get(change)),
            _ => return target,
        };
        if let (Ok(stored), Content::Sealed(new)) = (self.require(&target.key), &mut target.content)
        {
            unknown_fields::preserve(&stored, &known, new);
        }
        target
    }

    pub fn copy_aside(&self, name: &str) -> Option<Target> {
        let entry = self.entry(name)?;
        let key = format!(
            "{SET_ASIDE_PREFIX}{}@{}",
            name.trim_start_matches("/quorate/"),
            entry.mod_revision
        );
        Some(Target { key, content: Content::Raw(entry.value.clone()), lease: 0 })
    }

    /// A master that may have the wrong key must not leave an epoch that the others cannot read.
    fn may_add_epoch(&self) -> bool {
        self.entry(EPOCH).is_none() && {
            let cluster_state = self.cluster_state_as_stored();
            cluster_state.unreadable_record(ROLLOUTS).is_none()
                && cluster_state.unreadable_agents().is_empty()
        }
    }

    pub fn needs_first_epoch(&self) -> bool {
        self.epoch.is_none() && self.may_add_epoch()
    }

    /// The writes that bring the keyring and the epoch in etcd up to date with what this master
    /// knows.
    pub fn keyring_and_epoch_updates(&self, first: Option<Epoch>) -> Vec<Target> {
        let unpublished = self.entry(&self.keyring_key()).is_none()
            && self.keyring != Keyring::of(&self.configured_key)
            && !self.keyring.has_retired(&self.configured_key);
        let needs_write = |epoch: &Epoch| {
            self.may_add_epoch() || self.require::<Epoch>(EPOCH).is_ok_and(|old| old != *epoch)
        };
        let epoch = self.epoch.clone().or(first).filter(needs_write);
        let keyring = unpublished.then(|| self.publish_keyring(&self.keyring));
        keyring.into_iter().chain(epoch.map(|epoch| Target::put(EPOCH, &epoch))).collect()
    }

    pub fn put_payload(&self, name: &str, payload: &impl Serialize) -> Target {
        Target::put(name, &self.keyring.sealing.encrypt(payload))
    }

    pub fn publish_keyring(&self, keyring: &Keyring) -> Target {
        Target::put(&self.keyring_key(), &self.configured_key.encrypt(keyring))
    }

    /// The transaction for `targets`, and whether it completes them. A seal covers its key's create
    /// revision, so missing keys are first created empty, in a transaction of their own.
    pub fn transaction(&self, targets: &[Target]) -> (wire::TxnRequest, bool) {
        let missing = |target: &&Target| {
            matches!(target.content, Content::Sealed(_)) && !self.stored.contains_key(&target.key)
        };
        let complete = !targets.iter().any(|target| missing(&target));
        let now: Vec<_> = targets.iter().filter(|target| complete || missing(target)).collect();
        let unchanged = |name: &str| wire::Compare {
            target: wire::compare::Target::Mod.into(),
            key: name.into(),
            mod_revision: Some(self.stored.get(name).map_or(0, |entry| entry.mod_revision)),
        };
        // Comparing the epoch and the keyring ensures that nothing is sealed with a key that has
        // just been retired.
        let mut compare = Vec::from([LOCK, EPOCH, &self.keyring_key()].map(unchanged));
        compare.extend(now.iter().map(|target| unchanged(&target.key)));
        let requests = now.into_iter().filter_map(|target| self.request(target));
        let success = requests.map(|request| wire::RequestOp { request: Some(request) }).collect();
        (wire::TxnRequest { compare, success }, complete)
    }

    fn request(&self, Target { key, content, lease }: &Target) -> Option<Request> {
        let value = match (content, self.stored.get(key)) {
            (Content::Deleted, old) => {
                let delete = wire::DeleteRangeRequest { key: old?.key.clone(), range_end: vec![] };
                return Some(Request::Delete(delete));
            }
            (Content::Sealed(body), Some(old)) => {
                let place =
                    RecordPosition { key, created: old.create_revision, version: old.version + 1 };
                self.sealing_key(key).seal(place, body)
            }
            (Content::Sealed(_), None) => Vec::new(),
            (Content::Raw(value), _) => value.clone(),
        };
        Some(Request::Put(wire::PutRequest { key: key.as_str().into(), value, lease: *lease }))
    }
}
