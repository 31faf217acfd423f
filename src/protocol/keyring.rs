//! Which key seals the records, when the key file has been replaced.
//!
//! The masters stay with the key that the records have, so a replacement changes nothing in etcd
//! and needs no order. They remember that key, and publish it encrypted under the new file's key
//! for a master that never had the old one. Only `records rekey` moves on to the new key.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::seal::Key;

/// A stored format (`docs/formats.md`), on each master and in etcd.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Keyring {
    pub sealing: Key,
    /// They still open records, until a rekeying has sealed each one anew.
    pub former: Vec<Key>,
    /// It stays through a rekeying, since a keyed hash cannot be made again without its text.
    pub naming: Key,
    /// The ids of keys that are trusted no more.
    pub retired: BTreeSet<String>,
}

impl Keyring {
    pub fn of(key: &Key) -> Self {
        let (sealing, naming) = (key.clone(), key.clone());
        Self { sealing, former: Vec::new(), naming, retired: BTreeSet::new() }
    }

    /// `published` was found under the `configured` key. `rank` gives the place of the first record
    /// that a key opens, among all records by seniority.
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
        // What is remembered may be another cluster's key, or one that was configured by mistake.
        let is_senior = |key| rank(key).is_some_and(|own| rank(configured).is_none_or(|c| own < c));
        if remembered.keys().any(|key| key == configured || is_senior(key)) {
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

    /// The first half of a rekeying.
    pub fn sealing_with(&self, key: &Key) -> Self {
        let former = self.keys().filter(|old| *old != key).cloned().collect();
        Self { sealing: key.clone(), former, ..self.clone() }
    }

    /// The second half.
    pub fn without_former(mut self) -> Self {
        self.retired.extend(self.former.drain(..).map(|key| key.id()));
        self
    }
}
