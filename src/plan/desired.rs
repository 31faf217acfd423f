//! What should be in force on a master: changes in order, of which a later one wins.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::footprint::{DecidedFile, DecidedSetting, Footprint};
use super::{Current, Entry, Error, Facts, FileEdit, Resolved, Stored};
use crate::change::flags::APPENDING;
use crate::change::{Body, Change, ChangeSet, Component, Edit, Guard, Setting, SideFile};
use crate::manifest::{self, Pod};

/// One pass of one change. A name may stand for several.
#[derive(Debug, Clone)]
pub struct DesiredChange {
    /// With no conditions on the edits that were made here.
    pub change: Change,
    /// As it was given. From the cluster's record, it has all its passes.
    pub given: Change,
    pub pass: usize,
    pub footprint: Footprint,
    /// Those of the other masters.
    pub elsewhere: Vec<Footprint>,
    pub provenance: Provenance,
    shape: String,
}

/// How a change came to be wanted.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Provenance {
    /// Of the rollout, or of the run that applied it to this master alone.
    pub id: String,
    /// Whether the cluster's record has it.
    pub is_shared: bool,
    /// Whether this master was one of the cluster's at the time.
    pub took_part: bool,
    /// Every master has been through all its passes.
    pub is_complete: bool,
    pub since: Timestamp,
    pub set: Option<String>,
    pub author: Author,
    pub accept: BTreeSet<Guard>,
}

/// It is stored in etcd.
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
    /// Only loaded where something is taken back.
    pub backups: Backups,
}

#[derive(Debug, Clone, Default)]
pub struct Backups {
    /// Newest first, what each run did to a manifest, with the settings that it decided.
    pub manifests: Vec<(FileEdit, Vec<(Component, Setting)>)>,
    /// By digest, the side files that changes have replaced.
    pub contents: BTreeMap<String, Vec<u8>>,
}

impl DesiredChange {
    pub fn new(change: &Change, pass: usize, footprint: Footprint, provenance: Provenance) -> Self {
        let (given, shape, elsewhere) = (change.clone(), change.shape(), Vec::new());
        let change = footprint.as_made(change);
        Self { change, given, pass, footprint, elsewhere, provenance, shape }
    }

    /// For what a sync has made of it, beyond what it came to when it was applied.
    pub fn extend(&mut self, more: &Footprint) {
        self.footprint.add_missing(more);
        self.change = self.footprint.as_made(&self.change);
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

    /// What it comes to on this master now.
    pub fn resolve(&self, facts: &Facts) -> Result<Resolved, Error> {
        let mut resolved = Current::Master(facts).resolve(&self.change)?;
        resolved.edits.retain(|edit| !(edit.if_present && facts.surely_lacks(edit.component)));
        resolved.edits.iter_mut().for_each(|edit| edit.restart = false);
        Ok(resolved)
    }

    /// Whether `found` is the file that the change wants at `path`. `None` if nobody can tell.
    pub fn fits(&self, path: &Path, file: &SideFile, found: &Entry, facts: &Facts) -> Option<bool> {
        let digest = Stored::of(found).digest;
        match (&file.body, self.recorded_digest(path, facts)) {
            (Body::Directory, _) => Some(found.is_directory()),
            (Body::Content(text), _) => Some(found.content.as_deref() == Some(text.as_bytes())),
            (_, Some(recorded)) => Some(digest.as_ref() == Some(recorded)),
            (body, None) => Some(super::side::content(body, &*facts.disk).ok()?.0 == found.content),
        }
    }

    /// What another master made of a file of its own says nothing of this one's.
    pub fn recorded_digest(&self, path: &Path, facts: &Facts) -> Option<&String> {
        let file = self.footprint.file(&facts.disk.place(path).ok()?)?;
        file.digest.as_ref().filter(|_| self.provenance.took_part || !self.is_per_master(path))
    }

    pub fn is_per_master(&self, path: &Path) -> bool {
        let mut unresolved = self.change.edits.iter().map(|e| e.part(|_| false, |it| it == path));
        !unresolved.any(|part| !part.is_empty() && !part.names_node())
    }
}

/// In order, the edits of those that are not retired, each without what a later one decides anew.
/// A change that cannot be resolved is left out: its component is broken, and must not block others.
pub fn final_edits<'a>(
    changes: impl IntoIterator<Item = &'a DesiredChange>,
    facts: &Facts,
) -> Vec<(&'a DesiredChange, Edit)> {
    let mut all: Vec<(&DesiredChange, Edit)> = Vec::new();
    for desired in changes.into_iter().filter(|desired| !desired.is_retired(facts)) {
        let edits = desired.resolve(facts).map(|resolved| resolved.edits).unwrap_or_default();
        for (_, earlier) in &mut all {
            edits.iter().for_each(|edit| earlier.yield_to(edit));
        }
        all.extend(edits.into_iter().map(|edit| (desired, edit)));
    }
    all
}

/// A kubeadm patch adds a flag after kubeadm's own, and the last one counts.
pub fn effective(pod: &Pod, component: Component, setting: &Setting) -> Vec<String> {
    let mut values = pod.read(component, setting);
    if matches!(setting, Setting::Flag(name) if !APPENDING.contains(&name.as_str())) {
        values.drain(..values.len().saturating_sub(1));
    }
    values
}

/// `pod` with the edit made.
pub fn edited(pod: &Pod, edit: &Edit) -> Result<Pod, manifest::Error> {
    match manifest::edit(pod.text(), std::slice::from_ref(edit))? {
        text if text == pod.text() => Ok(pod.clone()),
        text => Pod::parse(&text),
    }
}

impl DesiredState {
    /// The oldest record of a setting, and of those one that knows the original.
    pub fn setting(&self, component: Component, setting: &Setting) -> Option<&DecidedSetting> {
        let all = self.changes.iter().filter_map(|it| it.footprint.setting(component, setting));
        all.min_by_key(|decided| decided.original.is_none())
    }

    pub fn file(&self, path: &Path) -> Option<&DecidedFile> {
        let all = self.changes.iter().filter_map(|desired| desired.footprint.file(path));
        all.min_by_key(|file| file.original == super::footprint::OriginalFile::Unknown)
    }

    /// Whether the setting's present value is the work of a change, and not of somebody's hand.
    pub fn explains(&self, component: Component, setting: &Setting, facts: &Facts) -> bool {
        let Ok(source) = facts.source(component) else { return false };
        let edits = self.changes.iter().flat_map(|it| it.resolve(facts)).flat_map(|it| it.edits);
        let parts = edits.filter(|edit| edit.component == component);
        let parts = parts.map(|edit| edit.part(|own| own.overlaps(setting), |_| false));
        let (mut pod, mut is_named) = (source.pod.clone(), false);
        for part in parts.filter(|part| !part.is_empty()) {
            (pod, is_named) = (edited(&pod, &part).unwrap_or(pod), true);
            if effective(&pod, component, setting) == effective(&source.pod, component, setting) {
                return true;
            }
        }
        !is_named
    }

    /// The same for the file at a path whose links have been followed.
    pub fn explains_file(&self, path: &Path, found: &Entry, facts: &Facts) -> bool {
        let is_it = |named: &Path| facts.disk.place(named).is_ok_and(|real| real == path);
        self.changes.iter().any(|desired| {
            let edits = desired.resolve(facts).map(|it| it.edits).unwrap_or_default();
            let mut files = edits.iter().flat_map(|edit| &edit.files).filter(|(it, _)| is_it(it));
            let recorded = desired.footprint.file(path).map(|file| &file.digest);
            recorded == Some(&Stored::of(found).digest)
                || files.any(|(named, file)| {
                    file.as_ref()
                        .is_some_and(|it| desired.fits(named, it, found, facts) == Some(true))
                })
        })
    }

    /// Whether carrying `set` out would alter what should be in force.
    pub fn is_changed_by(&self, set: &ChangeSet) -> bool {
        let is_same = |old: &DesiredChange, new: &Change| {
            old.given == *new && (!set.is_named || old.provenance.set.as_ref() == Some(&set.name))
        };
        let mut dropped = self.changes.iter().filter(|old| set.drops(old.name(), old.pass));
        let mut lasting = set.changes.iter().filter(|change| change.is_lasting());
        dropped.any(|old| !set.changes.iter().any(|new| is_same(old, new)))
            || lasting.any(|new| !self.changes.iter().any(|old| is_same(old, new)))
    }

    /// As it will be once `set` has been carried out.
    pub fn take_in(
        &mut self,
        set: &ChangeSet,
        footprints: &BTreeMap<String, Footprint>,
        provenance: &Provenance,
    ) {
        self.changes.retain(|desired| !set.drops(desired.name(), desired.pass));
        for (name, more) in footprints.iter().filter(|(name, _)| set.only_syncs_of(name)) {
            let last = self.changes.iter_mut().rfind(|desired| desired.name() == name);
            last.into_iter().for_each(|desired| desired.extend(more));
        }
        for change in set.changes.iter().filter(|change| change.is_lasting()) {
            let footprint = footprints.get(&change.name).cloned().unwrap_or_default();
            self.changes.push(DesiredChange::new(change, 0, footprint, provenance.clone()));
        }
    }
}
