//! What should be in force on a master: changes in order, of which a later one wins.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::footprint::{Footprint, ManagedFile, ManagedSetting};
use super::{ConditionContext, Error, Facts, FileEdit, FileEntry, Resolved, StoredEntry};
use crate::change::{Body, Change, ChangeSet, Component, Edit, Guard, Setting, SideFile};
use crate::manifest::{self, Pod};

/// One pass of one change. Several may have the same name.
#[derive(Debug, Clone)]
pub struct DesiredChange {
    /// The change, with the conditions removed from the edits that were applied on this master.
    pub change: Change,
    /// The change as it was submitted. If it comes from the cluster's record, it has all its
    /// passes.
    pub given: Change,
    pub pass: usize,
    pub footprint: Footprint,
    /// The other masters' footprints.
    pub peer_footprints: Vec<Footprint>,
    pub provenance: Provenance,
    shape: String,
}

/// Where a desired change came from.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Provenance {
    /// The id of the rollout, or of the run that applied the change to this master alone.
    pub id: String,
    /// Whether the cluster's record has it.
    pub is_shared: bool,
    /// Whether this master was part of the cluster when the change was made.
    pub took_part: bool,
    /// Every master has been through all its passes.
    pub is_complete: bool,
    pub since: Timestamp,
    pub set: Option<String>,
    pub author: Author,
    pub accept: BTreeSet<Guard>,
}

/// Who made a change, when and why. It is stored in etcd.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Author {
    pub by: String,
    pub at: Timestamp,
    pub reason: Option<String>,
}

#[derive(Debug, Clone, Default)]
pub struct DesiredState {
    /// Oldest first.
    pub changes: Vec<DesiredChange>,
    /// Loaded only when something is being reverted.
    pub backups: Backups,
}

#[derive(Debug, Clone, Default)]
pub struct Backups {
    /// Newest first, what each run did to a manifest, with the settings that it decided.
    pub manifests: Vec<(FileEdit, Vec<(Component, Setting)>)>,
    /// The contents of the side files that changes have replaced, indexed by digest.
    pub contents: BTreeMap<String, Vec<u8>>,
}

impl DesiredChange {
    pub fn new(change: &Change, pass: usize, footprint: Footprint, provenance: Provenance) -> Self {
        let (given, shape, elsewhere) = (change.clone(), change.scope_digest(), Vec::new());
        let change = footprint.as_applied(change);
        Self { change, given, pass, footprint, peer_footprints: elsewhere, provenance, shape }
    }

    /// Adds what a later sync changed beyond the original footprint.
    pub fn extend(&mut self, more: &Footprint) {
        self.footprint.add_missing(more);
        self.change = self.footprint.as_applied(&self.change);
    }

    pub fn name(&self) -> &str {
        &self.change.name
    }

    /// Whether nothing of `earlier` is left in force, or needed for a revert.
    pub fn replaces(&self, earlier: &Self) -> bool {
        (self.name(), &self.shape) == (earlier.name(), &earlier.shape)
            && self.provenance.id != earlier.provenance.id
    }

    pub fn is_retired(&self, facts: &Facts) -> bool {
        facts.version.as_ref().is_ok_and(|version| self.change.when.check(version).is_err())
    }

    /// The edits that the change resolves to on this master now.
    pub fn resolve(&self, facts: &Facts) -> Result<Resolved, Error> {
        let mut resolved = ConditionContext::Master(facts).resolve(&self.change)?;
        resolved.edits.retain(|edit| !facts.skips(edit.component, edit.if_present));
        resolved.edits.iter_mut().for_each(|edit| edit.restart = false);
        Ok(resolved)
    }

    /// Whether `found` is the file that the change wants at `path`. `None` if that cannot be known.
    pub fn matches_file(
        &self,
        path: &Path,
        file: &SideFile,
        found: &FileEntry,
        facts: &Facts,
    ) -> Option<bool> {
        let digest = StoredEntry::of(found).digest;
        match (&file.body, self.recorded_digest(path, facts)) {
            (Body::Directory, _) => Some(found.is_directory()),
            (Body::Content(text), _) => Some(found.content.as_deref() == Some(text.as_bytes())),
            (_, Some(recorded)) => Some(digest.as_ref() == Some(recorded)),
            (body, None) => Some(super::side::content(body, &*facts.disk).ok()?.0 == found.content),
        }
    }

    /// The recorded digest of a side file. For a file that differs per master, a digest recorded by
    /// another master is ignored.
    pub fn recorded_digest(&self, path: &Path, facts: &Facts) -> Option<&String> {
        let file = self.footprint.file(&facts.disk.resolve_allowed(path).ok()?)?;
        file.digest.as_ref().filter(|_| self.provenance.took_part || !self.is_per_master(path))
    }

    pub fn is_per_master(&self, path: &Path) -> bool {
        let mut unresolved = self.change.edits.iter().map(|e| e.part(|_| false, |it| it == path));
        !unresolved.any(|part| !part.is_empty() && !part.uses_node_values())
    }
}

/// The edits of the changes that are not retired, in order, each without the parts that a later one
/// overrides. A change that cannot be resolved is skipped: its component is broken, and must not
/// block the others.
pub fn final_edits<'a>(
    changes: impl IntoIterator<Item = &'a DesiredChange>,
    facts: &Facts,
) -> Vec<(&'a DesiredChange, Edit)> {
    let mut all: Vec<(&DesiredChange, Edit)> = Vec::new();
    for desired in changes.into_iter().filter(|desired| !desired.is_retired(facts)) {
        let edits = desired.resolve(facts).map(|resolved| resolved.edits).unwrap_or_default();
        for (_, earlier) in &mut all {
            edits.iter().for_each(|edit| earlier.remove_overridden_by(edit));
        }
        all.extend(edits.into_iter().map(|edit| (desired, edit)));
    }
    all
}

/// `pod` with the edit made.
pub fn edited(pod: &Pod, edit: &Edit) -> Result<Pod, manifest::Error> {
    match manifest::edit(pod.text(), std::slice::from_ref(edit))? {
        text if text == pod.text() => Ok(pod.clone()),
        text => Pod::parse(&text),
    }
}

impl DesiredState {
    /// The oldest record of a setting, preferring one that knows the original value.
    pub fn setting(&self, component: Component, setting: &Setting) -> Option<&ManagedSetting> {
        let all = self.changes.iter().filter_map(|it| it.footprint.setting(component, setting));
        all.min_by_key(|decided| decided.original.is_none())
    }

    pub fn file(&self, path: &Path) -> Option<&ManagedFile> {
        let all = self.changes.iter().filter_map(|desired| desired.footprint.file(path));
        all.min_by_key(|file| file.original == super::footprint::OriginalFile::Unknown)
    }

    /// Whether the setting's current value comes from a change, and not from a manual edit.
    pub fn accounts_for_setting(
        &self,
        component: Component,
        setting: &Setting,
        facts: &Facts,
    ) -> bool {
        if facts.pod(component).is_err() {
            return false;
        }
        let edits = self.changes.iter().flat_map(|it| it.resolve(facts)).flat_map(|it| it.edits);
        let parts = edits.filter(|edit| edit.component == component);
        let parts = parts.map(|edit| edit.part(|own| own.overlaps(setting), |_| false));
        let (mut edited, mut is_named) = (facts.clone(), false);
        for part in parts.filter(|part| !part.is_empty()) {
            (_, is_named) = (edited.edit(&part), true);
            if edited.effective(component, setting) == facts.effective(component, setting) {
                return true;
            }
        }
        !is_named
    }

    /// Whether a file's current content comes from a change. `path` has its symlinks resolved.
    pub fn accounts_for_file(&self, path: &Path, found: &FileEntry, facts: &Facts) -> bool {
        let is_it = |named: &Path| facts.disk.resolve_allowed(named).is_ok_and(|real| real == path);
        self.changes.iter().any(|desired| {
            let edits = desired.resolve(facts).map(|it| it.edits).unwrap_or_default();
            let mut files = edits.iter().flat_map(|edit| &edit.files).filter(|(it, _)| is_it(it));
            let recorded = desired.footprint.file(path).map(|file| &file.digest);
            recorded == Some(&StoredEntry::of(found).digest)
                || files.any(|(named, file)| {
                    file.as_ref().is_some_and(|it| {
                        desired.matches_file(named, it, found, facts) == Some(true)
                    })
                })
        })
    }

    /// Whether carrying `set` out would alter what should be in force.
    pub fn is_changed_by(&self, set: &ChangeSet) -> bool {
        let is_same = |old: &DesiredChange, new: &Change| {
            old.given == *new && (!set.is_named || old.provenance.set.as_ref() == Some(&set.name))
        };
        let mut dropped = self.changes.iter().filter(|old| set.drops(old.name(), old.pass));
        let mut lasting = set.changes.iter().filter(|change| change.has_lasting_effect());
        dropped.any(|old| !set.changes.iter().any(|new| is_same(old, new)))
            || lasting.any(|new| !self.changes.iter().any(|old| is_same(old, new)))
    }

    /// Updates the state to what it will be once `set` has been applied.
    pub fn apply_set(
        &mut self,
        set: &ChangeSet,
        footprints: &BTreeMap<String, Footprint>,
        provenance: &Provenance,
    ) {
        self.changes.retain(|desired| !set.drops(desired.name(), desired.pass));
        for (name, more) in footprints.iter().filter(|(name, _)| set.only_syncs_change(name)) {
            let last = self.changes.iter_mut().rfind(|desired| desired.name() == name);
            last.into_iter().for_each(|desired| desired.extend(more));
        }
        for change in set.changes.iter().filter(|change| change.has_lasting_effect()) {
            let footprint = footprints.get(&change.name).cloned().unwrap_or_default();
            self.changes.push(DesiredChange::new(change, 0, footprint, provenance.clone()));
        }
    }
}
