//! One read of the records in etcd, as this master can open them: the keyring and epoch in effect,
//! and the records' content.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use crate::cluster::etcd::Listing;
use crate::cluster::last_seen::{self, LastSeen};
use crate::ports::etcd::wire::KeyValue;
use crate::protocol::keyring::Keyring;
use crate::protocol::records::{
    Claimant, ClusterState, EPOCH, Lock, PREFIX, ROLLOUTS, UnreadableRecord,
};
use crate::protocol::restore_detection::{self, Epoch};
use crate::protocol::rollout::Rollouts;
use crate::protocol::seal::{Key, RecordPosition, UnsealError};

/// The prefix for the keyring. There is one copy for each key file that needs it, under that key's
/// id.
pub const KEYRINGS: &str = "/quorate/state/keyring/";

pub type Stored = BTreeMap<String, KeyValue>;

pub struct View {
    pub stored: Stored,
    pub configured_key: Key,
    pub old_key: Option<Key>,
    pub last_seen: Option<LastSeen>,
    pub keyring: Keyring,
    /// `None` until a release that has epochs first writes here.
    pub epoch: Option<Epoch>,
}

impl View {
    pub fn new(
        listing: Listing,
        configured: Key,
        old_key: Option<Key>,
        remembered: Option<LastSeen>,
    ) -> Self {
        let (stored, keyring) = (Stored::new(), Keyring::of(&configured));
        let mut view = Self {
            stored,
            configured_key: configured,
            old_key,
            last_seen: remembered,
            keyring,
            epoch: None,
        };
        view.add(listing.entries);
        view.keyring = view.choose_keyring();
        view.epoch = view.find_epoch(listing.raft_index - listing.revision);
        view
    }

    pub fn add(&mut self, entries: Vec<KeyValue>) {
        let named = |entry: KeyValue| (String::from_utf8_lossy(&entry.key).into(), entry);
        self.stored.extend(entries.into_iter().map(named));
    }

    fn choose_keyring(&self) -> Keyring {
        let published = self.published_keyring().and_then(Result::ok);
        let remembered = self.last_seen.as_ref();
        let epoch = remembered.and_then(|memory| memory.epoch.as_ref());
        let rank = |key: &Key| {
            let keys = [key.clone(), key.salted(epoch.map_or("", |epoch| &epoch.salt))];
            let mut names = [EPOCH, ROLLOUTS].into_iter().chain(self.oldest_first());
            names.position(|name| keys.iter().any(|key| self.is_sealed_with(key, name)))
        };
        Keyring::choose(&self.configured_key, remembered.map(|m| &m.keyring), published, rank)
    }

    /// The current epoch. The locally saved one is used if the stored one was deleted, or if the
    /// snapshot predates it. The saved state also detects that old data directories were copied
    /// back, which rewinds the raft log along with the revision.
    fn find_epoch(&self, lead: i64) -> Option<Epoch> {
        let has_records = self.oldest_first().any(|name| self.stored[name].lease == 0);
        let remembered = self.last_seen.as_ref();
        let remembered =
            remembered.filter(|m| has_records && m.keyring.hashing == self.keyring.hashing);
        let stored = self.open::<Epoch>(EPOCH).and_then(Result::ok);
        let is_stored = stored.is_some();
        let Some(mut epoch) = stored.or_else(|| remembered?.epoch.clone()) else {
            return self.restore_without_epoch(lead);
        };
        let went_back = |now: &KeyValue| now.mod_revision < self.rollouts_revision_seen(&epoch);
        epoch.restored |=
            lead < epoch.min_index_lead || self.stored.get(ROLLOUTS).is_some_and(went_back);
        // The snapshot is from before the first epoch, and so from before any salt.
        if epoch.restored && !is_stored && epoch.salts().all(|salt| !salt.is_empty()) {
            epoch.former_salts.push(String::new());
        }
        Some(epoch)
    }

    /// `lead` is the raft index minus the revision, and only a restore makes it negative. With no
    /// epoch the restore may have been long ago, so it counts only if a rollout would otherwise
    /// continue.
    fn restore_without_epoch(&self, lead: i64) -> Option<Epoch> {
        let is_suspect = lead < 0 && self.require::<Rollouts>(ROLLOUTS).ok()?.active().is_some();
        let epoch = Epoch::new(Timestamp::UNIX_EPOCH, lead, String::new());
        is_suspect.then_some(Epoch { restored: true, ..epoch })
    }

    fn rollouts_revision_seen(&self, epoch: &Epoch) -> i64 {
        let is_of_it = |m: &&LastSeen| m.epoch.as_ref().is_some_and(|own| own.began == epoch.began);
        self.last_seen.as_ref().filter(is_of_it).map_or(0, |memory| memory.rollouts_revision)
    }

    /// What this master should remember from now on.
    pub fn next_last_seen(&self) -> LastSeen {
        let now = self.stored.get(ROLLOUTS).map_or(0, |entry| entry.mod_revision);
        let seen = self.epoch.as_ref().map_or(0, |epoch| self.rollouts_revision_seen(epoch));
        let (keyring, epoch) = (self.keyring.clone(), self.epoch.clone());
        LastSeen { format: last_seen::FORMAT, keyring, epoch, rollouts_revision: now.max(seen) }
    }

    pub fn keyring_key(&self) -> String {
        format!("{KEYRINGS}{}", self.configured_key.id())
    }

    pub fn published_keyring(&self) -> Option<Result<Keyring, UnreadableRecord>> {
        let key = self.keyring_key();
        let decrypt = |body| self.configured_key.decrypt(body).map_err(UnreadableRecord::of(&key));
        Some(self.open(&key)?.and_then(decrypt))
    }

    /// The key that seals a record. The key for ordinary records is derived from the keyring and
    /// the epoch, so those two cannot be sealed with it.
    pub fn sealing_key(&self, name: &str) -> Key {
        match &self.epoch {
            _ if name.starts_with(KEYRINGS) => self.configured_key.clone(),
            Some(epoch) if name != EPOCH => self.keyring.sealing.salted(&epoch.salt),
            _ => self.keyring.sealing.clone(),
        }
    }

    /// The configured key counts too: a master that has only that one may have written with it.
    fn trusted_keys(&self) -> impl Iterator<Item = &Key> {
        let configured = Some(&self.configured_key).filter(|key| !self.keyring.has_retired(key));
        self.keyring.keys().chain(configured).chain(&self.old_key)
    }

    fn opening_keys(&self, name: &str) -> Vec<Key> {
        let keys = self.trusted_keys();
        match &self.epoch {
            _ if name.starts_with(KEYRINGS) => vec![self.configured_key.clone()],
            Some(epoch) if name != EPOCH => {
                keys.flat_map(|key| epoch.salts().map(|salt| key.salted(salt))).collect()
            }
            _ => keys.cloned().collect(),
        }
    }

    /// An etcd key that was only created empty, to learn its create revision, counts as absent.
    pub fn entry(&self, name: &str) -> Option<&KeyValue> {
        self.stored.get(name).filter(|entry| !entry.value.is_empty() || entry.version > 1)
    }

    pub fn oldest_first(&self) -> impl Iterator<Item = &str> {
        let mut names: Vec<_> = self.stored.keys().filter(|n| self.entry(n).is_some()).collect();
        names.sort_by_key(|name| self.stored[*name].create_revision);
        names.into_iter().map(String::as_str)
    }

    fn open_with<T: DeserializeOwned>(
        &self,
        key: &Key,
        name: &str,
    ) -> Option<Result<T, UnsealError>> {
        let entry = self.entry(name)?;
        let place =
            RecordPosition { key: name, created: entry.create_revision, version: entry.version };
        Some(key.open(place, &entry.value))
    }

    pub fn is_sealed_with(&self, key: &Key, name: &str) -> bool {
        matches!(self.open_with::<IgnoredAny>(key, name), Some(Ok(_)))
    }

    /// `None` if there is no such record.
    pub fn open<T: DeserializeOwned>(&self, name: &str) -> Option<Result<T, UnreadableRecord>> {
        self.entry(name)?;
        let keys = self.opening_keys(name);
        Some(first_matching_seal(keys.iter().filter_map(|key| self.open_with(key, name)), name))
    }

    pub fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T, UnreadableRecord> {
        self.open(name).unwrap_or_else(|| Err(UnreadableRecord::of(name)(UnsealError::Missing)))
    }

    pub fn payload<T: DeserializeOwned>(&self, name: &str) -> Result<T, UnreadableRecord> {
        let body: Value = self.require(name)?;
        first_matching_seal(self.trusted_keys().map(|key| key.decrypt(body.clone())), name)
    }

    pub fn opens_all_under(&self, folder: &str) -> bool {
        let mut names = self.oldest_first().filter(|name| name.starts_with(folder));
        names.all(|name| self.require::<IgnoredAny>(name).is_ok())
    }

    pub fn cluster_state(&self) -> ClusterState {
        let mut cluster_state = self.cluster_state_as_stored();
        if cluster_state.restored {
            restore_detection::cancel_pending_work(&mut cluster_state);
        }
        cluster_state
    }

    pub fn cluster_state_as_stored(&self) -> ClusterState {
        let mut cluster_state = ClusterState {
            restored: self.epoch.as_ref().is_some_and(|epoch| epoch.restored),
            ever_restored: self.epoch.iter().any(|epoch| epoch.restored || !epoch.salt.is_empty()),
            key_id: self.configured_key.id(),
            trusts_replaced_key: self.keyring.keys().any(|key| *key != self.configured_key),
            ..ClusterState::default()
        };
        for name in self.oldest_first() {
            let rejected = self.read_into(&mut cluster_state, name).err();
            cluster_state.unreadable.extend(rejected);
        }
        let unreadable =
            cluster_state.unreadable.iter().filter_map(|rejected| rejected.name_if_kind("down"));
        let unreadable: Vec<_> =
            unreadable.map(|node| placeholder_marker(&cluster_state, node)).collect();
        cluster_state.down.extend(unreadable);
        cluster_state
    }

    fn read_into(
        &self,
        cluster_state: &mut ClusterState,
        name: &str,
    ) -> Result<(), UnreadableRecord> {
        let path = name.strip_prefix(PREFIX).unwrap_or_default();
        match path.split_once('/').unwrap_or((path, "")) {
            ("lock", "") => {
                let unreadable =
                    |rejected: UnreadableRecord| Lock::Unreadable(rejected.error.to_string());
                cluster_state.lock = self.require(name).map_or_else(unreadable, Lock::Held);
            }
            ("present", _) => cluster_state.live_runs.push(self.require(name)?),
            ("agent", _) => cluster_state.agents.push(self.require(name)?),
            // An unreadable report is ignored: its agent rewrites it as soon as it finds it
            // missing.
            ("report", _) => cluster_state.reports.extend(self.payload(name).ok()),
            ("question", _) => cluster_state.questions.extend(self.require(name).ok()),
            ("rollouts", "") => cluster_state.rollouts = self.require(name)?,
            ("down", _) => cluster_state.down.push(self.require(name)?),
            ("proof", _) => cluster_state.proofs.push(self.require(name)?),
            ("override", _) => cluster_state.overrides.push(self.require(name)?),
            ("failed", change) => {
                drop(cluster_state.failures.insert(change.into(), self.require(name)?))
            }
            ("job", job) => drop(cluster_state.jobs.insert(job.into(), self.require(name)?)),
            ("epoch", "") => drop(self.require::<Epoch>(name)?),
            ("keyring", _) if name == self.keyring_key() => {
                drop(self.published_keyring().transpose()?)
            }
            // A later release may keep more here.
            _ => {}
        }
        Ok(())
    }
}

/// The result of the first attempt whose key matches the seal.
fn first_matching_seal<T>(
    mut tries: impl Iterator<Item = Result<T, UnsealError>>,
    name: &str,
) -> Result<T, UnreadableRecord> {
    let fit = tries.find(|opened| !matches!(opened, Err(UnsealError::Seal)));
    fit.unwrap_or(Err(UnsealError::Seal)).map_err(UnreadableRecord::of(name))
}

/// A placeholder for a down marker that cannot be read. It includes the node's address if possible,
/// because an etcd member may be known by its address alone.
fn placeholder_marker(cluster_state: &ClusterState, node: &str) -> Claimant {
    let agents = cluster_state.agents.iter().map(|agent| (&agent.node, agent.address));
    let proofs = cluster_state.proofs.iter().map(|proof| (&proof.node, proof.address));
    let known = agents.chain(proofs).find_map(|(name, address)| address.filter(|_| name == node));
    Claimant::unknown(node, known.or(node.parse().ok()))
}
