//! What one change set on one master, and what was there before. These types are a stored format
//! (`docs/developers/formats.md`): a field may be added if it has a default, and none may change.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{AppliedEdits, StoredEntry, mask};
use crate::change::{Change, Component, Edit, NodeValues, Setting};
use crate::manifest::Pod;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Footprint {
    pub settings: Vec<ManagedSetting>,
    /// Includes the directories that were created for the files.
    pub files: Vec<ManagedFile>,
    /// Read from the backups of 0.2.0, whose originals may be the values of other changes.
    #[serde(skip)]
    pub is_from_backups: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ManagedSetting {
    pub component: Component,
    pub setting: Setting,
    /// The value before the change, in the form that an edit takes. `None` if it is not known.
    pub original: Option<Vec<String>>,
    /// The original value was already the one that the change wants.
    #[serde(rename = "wasSo")]
    pub was_already_set: bool,
    /// The original value contains this master's name or address, so another master cannot use it.
    #[serde(rename = "isOwn")]
    pub is_node_specific: bool,
    /// Only an earlier version of the change set this. It is kept for its original value.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_inherited: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ManagedFile {
    pub path: PathBuf,
    pub original: OriginalFile,
    /// The SHA-256 of what the change put there. In etcd it is only ever encrypted.
    pub digest: Option<String>,
    pub readers: BTreeSet<Component>,
    pub secret: bool,
    /// The path as written in the change, if that goes through a symlink.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub named: Option<PathBuf>,
    #[serde(default, rename = "isInherited", skip_serializing_if = "std::ops::Not::not")]
    pub is_inherited: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OriginalFile {
    Unknown,
    Absent,
    Present(StoredEntry),
}

impl From<Option<StoredEntry>> for OriginalFile {
    fn from(stored: Option<StoredEntry>) -> Self {
        stored.map_or(Self::Absent, Self::Present)
    }
}

/// A setting's values, in the form that an edit takes.
pub(super) fn values_as_written(pod: &Pod, component: Component, setting: &Setting) -> Vec<String> {
    match setting.field() {
        Some(field) => Vec::from_iter(pod.field(component, field).map(ToString::to_string)),
        None => pod.read(component, setting),
    }
}

/// Whether `value` contains the master's name or address as a whole word: `192.0.2.1` is not in
/// `192.0.2.11`.
pub fn names_master(value: &str, node: &NodeValues) -> bool {
    node.replace_with_variables(value) != value
}

impl ManagedSetting {
    fn unknown(component: Component, setting: Setting) -> Self {
        Self {
            component,
            setting,
            original: None,
            was_already_set: false,
            is_node_specific: false,
            is_inherited: false,
        }
    }
}

impl ManagedFile {
    fn was_already_set(&self) -> bool {
        matches!(&self.original, OriginalFile::Present(old) if old.digest == self.digest)
    }
}

impl Footprint {
    /// For a master that has no record of what the change replaced.
    pub fn unknown(change: &Change) -> Self {
        let certain = change.written_edits().iter().filter(|file| !file.is_conditional());
        let mut footprint = Self::default();
        for edit in Edit::merge(certain).unwrap_or_default() {
            let settings = edit.named_settings().into_iter();
            footprint.settings.extend(settings.map(|s| ManagedSetting::unknown(edit.component, s)));
            footprint.files.extend(edit.files.keys().map(|path| ManagedFile {
                path: path.clone(),
                original: OriginalFile::Unknown,
                digest: None,
                readers: [edit.component].into(),
                secret: true,
                named: None,
                is_inherited: false,
            }));
        }
        footprint
    }

    /// Reconstructs the footprint of a 0.2.0 run from its backups.
    pub fn of_backups(change: &Change, done: &AppliedEdits) -> Self {
        let pods: Vec<_> = done.files.iter().flat_map(|file| Pod::parse(&file.before)).collect();
        let settings = done.expects.iter().map(|expected| {
            let (component, setting) = (expected.component, expected.setting.clone());
            let pod = pods.iter().find(|pod| pod.container(component).is_some());
            let original = pod.map(|pod| values_as_written(pod, component, &setting));
            let original =
                original.or(expected.before.clone().filter(|_| setting.flag().is_some()));
            let was_so = expected.before.is_some() && expected.before == expected.after;
            ManagedSetting {
                original,
                was_already_set: was_so,
                ..ManagedSetting::unknown(component, setting)
            }
        });
        let files = done.side_files.iter().map(|edit| ManagedFile {
            path: edit.path.clone(),
            original: edit.before.as_ref().map(StoredEntry::of).into(),
            digest: edit.after.as_ref().and_then(|entry| StoredEntry::of(entry).digest),
            readers: edit.readers.clone(),
            secret: edit.secret,
            named: None,
            is_inherited: false,
        });
        let mut footprint =
            Self { settings: settings.collect(), files: files.collect(), is_from_backups: true };
        footprint.add_missing(&Self { settings: Vec::new(), ..Self::unknown(change) });
        footprint
    }

    /// For a master that took no part in the rollout: what the other masters' footprints agree on.
    pub fn common(others: &[Footprint]) -> Option<Self> {
        let mut common = Self::default();
        others.first()?;
        others.iter().for_each(|other| common.add_missing(other));
        for decided in &mut common.settings {
            (decided.original, decided.was_already_set, decided.is_node_specific) =
                (None, false, false);
        }
        common.settings.retain(|it| others.iter().all(|o| o.has(it.component, &it.setting)));
        for file in &mut common.files {
            let digests = others.iter().filter_map(|other| other.file(&file.path)?.digest.clone());
            (file.digest, file.original) = (agreed(digests), OriginalFile::Unknown);
        }
        common.fill_unknown_originals(others, |decided| !decided.is_node_specific);
        Some(common)
    }

    /// Fills in each unknown original on which those of `others` that know it agree.
    pub fn fill_unknown_originals(
        &mut self,
        others: &[Footprint],
        is_of_use: impl Fn(&ManagedSetting) -> bool,
    ) {
        for decided in self.settings.iter_mut().filter(|decided| decided.original.is_none()) {
            let theirs =
                others.iter().filter_map(|o| o.setting(decided.component, &decided.setting));
            let known = theirs.filter(|it| it.original.is_some() && is_of_use(it));
            if let Some(found) = agreed(known.map(|it| (it.original.clone(), it.was_already_set))) {
                (decided.original, decided.was_already_set) = found;
            }
        }
        for file in self.files.iter_mut().filter(|file| file.original == OriginalFile::Unknown) {
            let theirs = others.iter().filter_map(|other| Some(&other.file(&file.path)?.original));
            let known = agreed(theirs.filter(|original| **original != OriginalFile::Unknown));
            file.original = known.cloned().unwrap_or(OriginalFile::Unknown);
        }
    }

    /// Uses the originals that an earlier change recorded, in place of the values that it left.
    pub fn take_originals(&mut self, earlier: &Footprint) {
        for decided in &mut self.settings {
            let known = earlier.setting(decided.component, &decided.setting);
            if let Some(known) = known.filter(|it| it.original.is_some()) {
                decided.was_already_set &= known.was_already_set;
                decided.original = known.original.clone();
            }
        }
        for file in &mut self.files {
            let known = earlier.file(&file.path).filter(|it| it.original != OriginalFile::Unknown);
            file.original = known.unwrap_or(file).original.clone();
        }
    }

    /// Keeps the originals of a version that this one replaces.
    pub fn inherit(&mut self, earlier: &Footprint) {
        let mut earlier = earlier.clone();
        earlier.settings.iter_mut().for_each(|decided| decided.is_inherited = true);
        earlier.files.iter_mut().for_each(|file| file.is_inherited = true);
        self.add_missing(&earlier);
    }

    pub fn add_missing(&mut self, other: &Footprint) {
        for decided in &other.settings {
            if self.setting(decided.component, &decided.setting).is_none() {
                self.settings.push(decided.clone());
            }
        }
        for file in &other.files {
            if self.file(&file.path).is_none() {
                self.files.push(file.clone());
            }
        }
    }

    /// The footprint to share with other masters, without original values that may be secrets.
    pub fn without_secrets(mut self) -> Self {
        for decided in self.settings.iter_mut().filter(|decided| !decided.was_already_set) {
            let name = decided.setting.to_string();
            decided.original.take_if(|values| !mask::is_public(&name, values));
        }
        self
    }

    pub fn setting(&self, component: Component, setting: &Setting) -> Option<&ManagedSetting> {
        self.settings.iter().find(|it| it.component == component && it.setting.is_same_as(setting))
    }

    pub fn has(&self, component: Component, setting: &Setting) -> bool {
        self.setting(component, setting).is_some_and(|decided| !decided.is_inherited)
    }

    pub fn file(&self, path: &Path) -> Option<&ManagedFile> {
        self.files.iter().find(|file| file.path == path)
    }

    pub fn is_empty(&self) -> bool {
        self.settings.is_empty() && self.files.is_empty()
    }

    pub fn is_known(&self) -> bool {
        self.settings.iter().all(|decided| decided.original.is_some())
            && self.files.iter().all(|file| file.original != OriginalFile::Unknown)
    }

    /// Whether the master already had all of the change before it was applied.
    pub fn was_already_set(&self) -> bool {
        self.settings.iter().all(|decided| decided.was_already_set)
            && self.files.iter().all(ManagedFile::was_already_set)
    }

    /// Whether it changed anything of a component that is not among `others`.
    pub fn changed_more_than(&self, others: &BTreeSet<Component>) -> bool {
        let is_of_others =
            |it: &ManagedFile| !it.readers.is_empty() && it.readers.is_subset(others);
        self.settings.iter().any(|it| !it.was_already_set && !others.contains(&it.component))
            || self.files.iter().any(|it| !it.was_already_set() && !is_of_others(it))
    }

    /// The change, with the conditions removed from the edits that were applied.
    pub fn as_applied(&self, change: &Change) -> Change {
        let was_made = |edit: &Edit| {
            let was_set = |(setting, _): (&Setting, _)| {
                let decided = self.setting(edit.component, setting);
                decided.is_some_and(|it| !it.was_already_set && !it.is_inherited)
            };
            edit.arguments().next().is_some() && edit.arguments().all(was_set)
        };
        let files = self.files.iter().filter(|file| !file.was_already_set() && !file.is_inherited);
        let paths = Vec::from_iter(files.map(|it| it.named.as_ref().unwrap_or(&it.path)));
        change.without_applied_conditions(was_made, |path| {
            paths.iter().any(|it| *it == Path::new(path))
        })
    }
}

/// The common value, if there is at least one and all are equal.
fn agreed<T: PartialEq>(mut values: impl Iterator<Item = T>) -> Option<T> {
    values.next().filter(|first| values.all(|other| other == *first))
}
