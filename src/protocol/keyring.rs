//! Which key seals the records, when the key file has been replaced.
//!
//! The masters keep using the key that the records are sealed with, so replacing the file changes
//! nothing in etcd and can be done in any order. They remember that key, and publish it encrypted
//! under the new file's key for a master that never had the old one. Only `records rekey` switches
//! to the new key.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::seal::Key;

/// A stored format (`docs/developers/formats.md`), on each master and in etcd.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Keyring {
    pub sealing: Key,
    /// Previous keys, which still open records until a rekey has resealed them all.
    pub former: Vec<Key>,
    /// The key for keyed hashes. A rekey keeps it, because a keyed hash cannot be recomputed
    /// without the original text.
    #[serde(rename = "naming")]
    pub hashing: Key,
    /// The ids of keys that are no longer trusted.
    pub retired: BTreeSet<String>,
}

impl Keyring {
    pub fn of(key: &Key) -> Self {
        let (sealing, naming) = (key.clone(), key.clone());
        Self { sealing, former: Vec::new(), hashing: naming, retired: BTreeSet::new() }
    }

    /// Chooses the keyring to use. `published` is the one found in etcd under the `configured` key.
    /// `rank` gives the position of the first record that a key opens, counting from the oldest.
    pub fn choose(
        configured: &Key,
        remembered: Option<&Self>,
        published: Option<Self>,
        rank: impl Fn(&Key) -> Option<usize>,
    ) -> Self {
        let Some(remembered) = remembered else {
            return published.unwrap_or_else(|| Self::of(configured));
        };
        let revives =
            |other: &Self| other.keys().chain([configured]).any(|key| remembered.has_retired(key));
        if let Some(published) = published.filter(|published| !revives(published)) {
            return published;
        }
        // The remembered key may be another cluster's, or one that was configured by mistake.
        let is_older = |key| rank(key).is_some_and(|own| rank(configured).is_none_or(|c| own < c));
        if remembered.keys().any(|key| key == configured || is_older(key)) {
            return remembered.clone();
        }
        let retired = &remembered.retired - &[configured.id()].into();
        Self { retired, ..Self::of(configured) }
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        [&self.sealing].into_iter().chain(&self.former)
    }

    pub fn has_retired(&self, key: &Key) -> bool {
        self.retired.contains(&key.id())
    }

    /// The first half of a rekey: seal with `key`, and still accept the previous keys.
    pub fn sealing_with(&self, key: &Key) -> Self {
        let former = self.keys().filter(|old| *old != key).cloned().collect();
        Self { sealing: key.clone(), former, ..self.clone() }
    }

    /// The second half of a rekey: stop trusting the previous keys.
    pub fn without_former(mut self) -> Self {
        self.retired.extend(self.former.drain(..).map(|key| key.id()));
        self
    }
}
