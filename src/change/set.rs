//! What one command asks for: changes to apply, to revert, or to restore to their recorded state.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Change, Error, Guard, Outcome, rules, sha256};

/// In `syncs`, it stands for every change that a master should have.
const EVERY_CHANGE: &str = "*";

/// This type is stored in journals and in etcd.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self", rename_all = "camelCase")]
pub struct ChangeSet {
    /// The name shown by `history`.
    pub name: String,
    /// Whether `--prune` can identify the set by this name.
    pub is_named: bool,
    pub changes: Vec<Change>,
    /// Whether each change replaces earlier changes of the same name, instead of adding to them.
    #[serde(rename = "declares")]
    pub is_declarative: bool,
    /// The names of the changes to revert.
    pub reverts: BTreeSet<String>,
    /// The first pass to revert. Earlier passes stay applied.
    pub from_pass: usize,
    /// The names of the changes to restore to their recorded state.
    pub syncs: BTreeSet<String>,
    /// Leave container images unchanged. The agent's drift repair leaves them to the installer.
    #[serde(rename = "sparesImages")]
    pub skips_images: bool,
}

/// One pass of a set.
pub struct SetPass {
    pub name: String,
    pub irreversible: bool,
    pub set: ChangeSet,
}

impl From<Change> for ChangeSet {
    fn from(change: Change) -> Self {
        Self { name: change.name.clone(), changes: vec![change], ..Self::default() }
    }
}

/// A set that only adds one change is stored as that change, the only format that 0.2.0 had.
impl Serialize for ChangeSet {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.changes[..] {
            [only] if *self == Self::from(only.clone()) => only.serialize(serializer),
            _ => Self::serialize(self, serializer),
        }
    }
}

impl<'de> Deserialize<'de> for ChangeSet {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let stored = serde_json::Value::deserialize(deserializer)?;
        match stored.get("kind") {
            Some(_) => Change::deserialize(stored).map(Self::from),
            None => Self::deserialize(stored),
        }
        .map_err(serde::de::Error::custom)
    }
}

impl ChangeSet {
    pub fn check_name(name: &str) -> Result<(), Error> {
        rules::name("set name", name)
    }

    pub fn reverting(name: &str, from_pass: usize) -> Self {
        Self { name: name.into(), reverts: [name.into()].into(), from_pass, ..Self::default() }
    }

    /// With no names, it syncs every change.
    pub fn syncing(names: impl IntoIterator<Item = String>) -> Self {
        match BTreeSet::from_iter(names) {
            syncs if syncs.is_empty() => {
                Self { name: "sync".into(), syncs: [EVERY_CHANGE.into()].into(), ..Self::default() }
            }
            syncs => Self { name: crate::list(&syncs), syncs, ..Self::default() },
        }
    }

    pub fn only_reverts(&self) -> bool {
        self.changes.is_empty() && self.syncs.is_empty()
    }

    pub fn only_syncs(&self) -> bool {
        self.changes.is_empty() && self.reverts.is_empty()
    }

    pub fn syncs(&self, name: &str) -> bool {
        self.syncs.contains(name) || self.syncs.contains(EVERY_CHANGE)
    }

    /// Whether the set syncs this change, and neither applies nor reverts one of the same name.
    pub fn only_syncs_change(&self, name: &str) -> bool {
        self.syncs(name) && !self.names().any(|own| own == name)
    }

    /// The names of the changes that the set applies or reverts.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.changes.iter().map(|change| &change.name).chain(&self.reverts)
    }

    /// Whether `pass` of an earlier change of this name is no longer wanted.
    pub fn drops(&self, name: &str, pass: usize) -> bool {
        let replaces = |change: &Change| change.name == name && !change.has_passes();
        self.reverts.contains(name) && pass >= self.from_pass
            || self.is_declarative && self.changes.iter().any(replaces)
    }

    pub fn with_passes(&self) -> Option<&Change> {
        self.changes.iter().find(|change| change.has_passes())
    }

    /// Everything without passes goes first, while a failure can still be rolled back.
    pub fn passes(&self) -> Vec<SetPass> {
        let mut first = self.clone();
        first.changes.retain(|change| !change.has_passes());
        let is_needed = !first.only_syncs() || !first.syncs.is_empty() || self.changes.is_empty();
        let first = SetPass { name: self.name.clone(), irreversible: false, set: first };
        let later = self.with_passes().into_iter().flat_map(Change::passes).map(|pass| SetPass {
            name: pass.name,
            irreversible: pass.irreversible,
            set: pass.change.into(),
        });
        is_needed.then_some(first).into_iter().chain(later).collect()
    }

    pub fn accepts(&self) -> impl Iterator<Item = Guard> {
        self.changes.iter().flat_map(Change::accepts).copied()
    }

    pub fn outcomes(&self) -> impl Iterator<Item = &Outcome> {
        self.changes.iter().flat_map(|change| &change.verify)
    }

    /// Identifies what the set does. A set of one change has that change's digest.
    pub fn digest(&self) -> String {
        let changes = self.changes.iter().map(Change::digest);
        let reverts = self.reverts.iter().map(|name| format!("revert {name}"));
        let syncs = self.syncs.iter().map(|name| format!("sync {name}"));
        match BTreeSet::from_iter(changes.chain(reverts).chain(syncs)) {
            parts if parts.len() == 1 && self.changes.len() == 1 => crate::list(parts),
            parts => sha256(crate::list(parts).as_bytes()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::change::tests::recipe;

    #[test]
    fn one_added_change_is_stored_as_that_change_and_any_other_set_round_trips() {
        let change = recipe("cronjob-controller-v2");
        let one = ChangeSet::from(change.clone());
        assert_eq!((json!(one), one.digest()), (json!(change), change.digest()));
        let declared = ChangeSet { is_declarative: true, ..one.clone() };
        for set in [one, declared, ChangeSet::reverting("a", 1), ChangeSet::syncing([])] {
            assert_eq!(from_value::<ChangeSet>(json!(set)).unwrap(), set);
        }
    }

    #[test]
    fn changes_without_passes_go_first_and_passes_never_replace_an_earlier_change() {
        let changes = vec![recipe("encryption-at-rest"), recipe("audit-logging")];
        let set =
            ChangeSet { name: "all".into(), changes, is_declarative: true, ..Default::default() };
        let passes = set.passes();
        assert_eq!(crate::list(passes.iter().map(|pass| &pass.name)), "all, read, write, rewrite");
        assert_eq!(ChangeSet::default().passes().len(), 1);
        assert!(passes[0].set.drops("audit-logging", 0));
        assert!(!passes.iter().any(|pass| pass.set.drops("encryption-at-rest", 0)));
    }
}
