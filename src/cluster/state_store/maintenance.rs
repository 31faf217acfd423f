//! Operator commands on the records: set one aside, move to a new key, or confirm a restore.
//!
//! A rekey and a restore confirmation first switch every master to the new key or salt, then reseal
//! each old record, and only then stop trusting the old one. Masters can work throughout, and an
//! interrupted command can be repeated.

use serde_json::Value;

use super::transaction::Target;
use super::view::{KEYRINGS, View};
use super::{MAX_ATTEMPTS, PAYLOADS, StateStore, payload_key};
use crate::change::ChangeSet;
use crate::cluster::Error;
use crate::cluster::etcd::Etcd;
use crate::protocol::keyring::Keyring;
use crate::protocol::records::{EPOCH, PREFIX, REPORTS, UnreadableRecord, Write};
use crate::protocol::restore_detection::Epoch;
use crate::protocol::rollout::CHANGE_PAYLOAD;
use crate::protocol::seal::Key;

/// The key that seals the records in `etcd`, for a master whose key file has `configured`.
pub async fn sealing_key_of(etcd: &Etcd, configured: Key) -> Result<Key, Error> {
    Ok(View::new(etcd.listing(PREFIX).await?, configured, None, None).keyring.sealing)
}

impl StateStore {
    /// The records that cannot be read. Includes the payloads of the changes that every master
    /// should have, which a plain read does not fetch.
    pub async fn unreadable(&self) -> Result<Vec<UnreadableRecord>, Error> {
        let mut cluster_state = self.read().await?;
        let rollouts = cluster_state.rollouts.entries.iter().map(|entry| &entry.rollout);
        for rollout in std::collections::BTreeSet::from_iter(rollouts) {
            let view = self.view_with_payloads(rollout).await?;
            cluster_state
                .unreadable
                .extend(view.payload::<ChangeSet>(&payload_key(rollout, CHANGE_PAYLOAD)).err());
        }
        Ok(cluster_state.unreadable)
    }

    /// Moves an unreadable record aside. If it is a change's payload, that change is also removed
    /// from those that every master should have.
    pub async fn set_aside(&self, key: &str) -> Result<(), Error> {
        let entries = self.read().await?.rollouts.entries;
        let Some(of) = entries.iter().find(|of| payload_key(&of.rollout, CHANGE_PAYLOAD) == key)
        else {
            let write = |_: &UnreadableRecord| Write::SetAside { key: key.into() };
            return self
                .update(|cluster_state| {
                    (Vec::from_iter(cluster_state.unreadable_record(key).map(write)), ())
                })
                .await;
        };
        let next = |view: &View| match view.copy_aside(key) {
            Some(copy) if view.payload::<ChangeSet>(key).is_err() => {
                vec![copy, Target::delete(key)]
            }
            _ => Vec::new(),
        };
        self.converge(Some(&of.rollout), next).await?;
        self.update_rollouts(|all, _| all.entries.retain(|it| it.rollout != of.rollout)).await
    }

    /// Lets this process also open records sealed with `key`, so that `rekey` can reseal them.
    pub fn trust_old_key(&self, key: Key) {
        self.old_key.replace(Some(key));
    }

    /// Reseals every record with the key in the key file, and stops trusting all other keys.
    pub async fn rekey(&self) -> Result<(), Error> {
        let view = self.view().await?;
        if view.keyring.has_retired(&view.configured_key) {
            return Err(Error::RetiredKey);
        }
        view.published_keyring().transpose()?;
        self.converge(None, View::begin_rekey).await?;
        self.reseal().await?;
        self.converge(None, View::finish_rekey).await?;
        self.sync().await.map(drop)
    }

    /// Begins a new epoch, in which nothing that was sealed before is valid.
    pub async fn confirm_restore(&self) -> Result<(), Error> {
        let view = self.synced_view().await?;
        let Some(old) = view.epoch.as_ref().filter(|epoch| epoch.restored) else { return Ok(()) };
        view.open::<Epoch>(EPOCH).transpose()?;
        let between = old.with_new_salt(self.etcd.env.now());
        self.converge(None, |view| view.replace_epoch(old, &between)).await?;
        self.converge(None, View::next_to_disarm).await?;
        self.reseal().await?;
        let new = self.new_epoch(between.salt.clone()).await?;
        self.converge(None, |view| view.replace_epoch(&between, &new)).await?;
        if self.sync().await?.restored { Err(Error::Contended) } else { Ok(()) }
    }

    async fn reseal(&self) -> Result<(), Error> {
        self.converge(None, View::next_to_reseal).await?;
        for rollout in self.read().await?.rollouts.ids() {
            self.converge(Some(&rollout), View::next_to_reseal).await?;
        }
        Ok(())
    }

    /// Commits the targets that `next` returns, until it returns none.
    async fn converge(
        &self,
        payloads: Option<&str>,
        next: impl Fn(&View) -> Vec<Target>,
    ) -> Result<(), Error> {
        let mut failures = 0;
        while failures < MAX_ATTEMPTS {
            let view = match payloads {
                Some(rollout) => self.view_with_payloads(rollout).await?,
                None => self.view().await?,
            };
            let targets = next(&view);
            if targets.is_empty() {
                return Ok(());
            }
            failures = if self.commit(&view, &targets).await? { 0 } else { failures + 1 };
        }
        Err(Error::Contended)
    }
}

impl View {
    pub fn begin_rekey(&self) -> Vec<Target> {
        let mut keyring = self.keyring.sealing_with(&self.configured_key);
        // The records being resealed contain keyed hashes that were made with the old key.
        if let Some(old) = &self.old_key
            && self.oldest_first().any(|name| self.is_sealed_with(old, name))
            && !keyring.has_retired(old)
            && keyring.hashing == self.configured_key
        {
            keyring.hashing = old.clone();
        }
        self.replace_keyring(&keyring)
    }

    /// Also deletes the copies of the keyring that are encrypted with other keys, since any of
    /// those keys may have leaked.
    pub fn finish_rekey(&self) -> Vec<Target> {
        let mut keyring = self.keyring.clone().without_former();
        keyring
            .retired
            .extend(self.old_key.iter().filter(|k| **k != self.configured_key).map(Key::id));
        let is_other = |name: &&String| name.starts_with(KEYRINGS) && **name != self.keyring_key();
        let others = self.stored.keys().filter(is_other).map(|name| Target::delete(name));
        others.take(1).chain(self.replace_keyring(&keyring)).collect()
    }

    fn replace_keyring(&self, keyring: &Keyring) -> Vec<Target> {
        let published = self.published_keyring().and_then(Result::ok);
        Vec::from_iter((published.as_ref() != Some(keyring)).then(|| self.publish_keyring(keyring)))
    }

    pub fn replace_epoch(&self, old: &Epoch, new: &Epoch) -> Vec<Target> {
        let is_due = self.epoch.as_ref() == Some(old) && old != new;
        Vec::from_iter(is_due.then(|| Target::put(EPOCH, new)))
    }

    /// The next record to reseal. One at a time, since etcd limits the size of a transaction.
    pub fn next_to_reseal(&self) -> Vec<Target> {
        let stale = self.oldest_first().filter(|n| !self.is_sealed_with(&self.sealing_key(n), n));
        let reseal = |name: &str| {
            let target = match name.starts_with(PAYLOADS) || name.starts_with(REPORTS) {
                true => self.put_payload(name, &self.payload::<Value>(name).ok()?),
                false => Target::put(name, &self.require::<Value>(name).ok()?),
            };
            Some(Target { lease: self.stored[name].lease, ..target })
        };
        stale.filter_map(reseal).take(1).collect()
    }

    pub fn next_to_disarm(&self) -> Vec<Target> {
        let (stored, safe) = (self.cluster_state_as_stored(), self.cluster_state());
        let rollouts = (stored.rollouts != safe.rollouts).then_some(Write::Rollouts(safe.rollouts));
        let jobs = safe.jobs.into_iter().filter(|(name, shared)| stored.jobs[name] != *shared);
        let jobs = jobs.map(|(name, shared)| Write::Job { name, shared: shared.into() });
        let failures = safe.failures.into_iter().filter(|(name, f)| stored.failures[name] != *f);
        let failures = failures.map(|(change, failure)| Write::RecordFailure { change, failure });
        let writes = rollouts.into_iter().chain(jobs).chain(failures);
        writes.take(1).map(|write| self.target(&stored, &write)).collect()
    }
}
