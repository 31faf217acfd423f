//! Reverting changes: each setting returns to what another change wants, or else to its original.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use indexmap::IndexSet;

use super::desired::{DesiredChange, DesiredState, final_edits};
use super::drafts::Drafts;
use super::footprint::{ManagedFile, ManagedSetting, OriginalFile};
use super::{Error, Facts, FileEntry, SideEdit, rewrite};
use crate::change::{Change, ChangeSet, Component, DesiredSettings, Edit, Field, Setting};
use crate::manifest::Pod;
use crate::profile::Profile;

type Settings = IndexSet<(Component, Setting)>;

pub struct Restoration<'a> {
    state: &'a DesiredState,
    profile: &'a Profile,
    facts: &'a Facts,
    dropped: Vec<&'a DesiredChange>,
    remaining: Vec<(&'a DesiredChange, Edit)>,
    /// Every setting that the dropped changes set.
    settings: Settings,
    /// The settings with no recorded original: the master already had them when it joined, at a
    /// time when their change did not apply to its version.
    unrecorded: Settings,
    files: BTreeMap<&'a Path, &'a ManagedFile>,
}

impl<'a> Restoration<'a> {
    pub fn new(
        set: &ChangeSet,
        state: &'a DesiredState,
        profile: &'a Profile,
        facts: &'a Facts,
    ) -> Self {
        let (dropped, staying): (Vec<_>, Vec<_>) = (state.changes.iter())
            .partition(|it| set.drops(it.name(), it.pass) && !stays_retired(it, set, facts));
        let staying = if dropped.is_empty() { Vec::new() } else { final_edits(staying, facts) };
        let footprints = || dropped.iter().map(|desired| &desired.footprint);
        // For a retired change, only values that survived the upgrade are left to undo.
        let is_there = |it: &ManagedSetting| {
            !facts.read(it.component, &it.setting).is_empty()
                && state.accounts_for_setting(it.component, &it.setting, facts)
        };
        let decided = dropped.iter().flat_map(|desired| {
            desired
                .footprint
                .settings
                .iter()
                .filter(|it| !desired.is_retired(facts) || is_there(it))
        });
        let mut settings: Settings = decided.map(|it| (it.component, it.setting.clone())).collect();
        // A change gets its own volume when another change, whose mount it used, is reverted.
        for edit in dropped.iter().flat_map(|it| it.resolve(facts)).flat_map(|it| it.edits) {
            let own = facts.settings(&edit).unwrap_or_default().into_iter();
            let volumes = own.filter(|setting| matches!(setting.field(), Some(Field::Volume(_))));
            settings.extend(volumes.map(|setting| (edit.component, setting)));
        }
        let blank = dropped.iter().filter(|it| it.footprint.is_empty() && !it.is_retired(facts));
        let mut unrecorded = Settings::new();
        for edit in blank.flat_map(|it| it.resolve(facts)).flat_map(|it| it.edits) {
            unrecorded.extend(edit.named_settings().into_iter().map(|it| (edit.component, it)));
        }
        settings.extend(unrecorded.iter().cloned());
        settings.retain(|(component, _)| !facts.is_certainly_absent(*component));
        let files = footprints().flat_map(|footprint| &footprint.files);
        let files = files.filter_map(|file| Some((&*file.path, state.file(&file.path)?))).collect();
        Self { state, profile, facts, dropped, remaining: staying, settings, unrecorded, files }
    }

    fn original(&self, component: Component, setting: &Setting) -> Option<Vec<String>> {
        match self.state.setting(component, setting) {
            Some(decided) => decided.original.clone(),
            None => (!self.unrecorded.contains(&(component, setting.clone()))).then(Vec::new),
        }
    }

    /// The outer `None` means that the original is not known.
    fn original_file(&self, file: &ManagedFile) -> Option<Option<FileEntry>> {
        let OriginalFile::Present(stored) = &file.original else {
            return (file.original == OriginalFile::Absent).then_some(None);
        };
        let present = self.facts.disk.read_entry(&file.path).ok().flatten();
        let present = present.filter(|entry| super::StoredEntry::of(entry).digest == stored.digest);
        let content = match (&stored.digest, present) {
            (None, _) => None,
            (_, Some(entry)) => entry.content,
            (Some(digest), None) => Some(self.state.backups.contents.get(digest)?.clone()),
        };
        Some(Some(FileEntry { content, mode: stored.mode, uid: stored.uid, gid: stored.gid }))
    }

    /// The parts of the remaining changes that set the same settings or files as the dropped ones.
    fn still_wanted(&self) -> impl Iterator<Item = (&'a DesiredChange, Edit)> {
        let parts = self.remaining.iter().map(|(desired, edit)| {
            let setting = |own: &Setting| {
                self.settings.iter().any(|(c, it)| *c == edit.component && it.overlaps(own))
            };
            let file = |path: &Path| {
                self.facts
                    .disk
                    .resolve_allowed(path)
                    .is_ok_and(|real| self.files.contains_key(&*real))
            };
            (*desired, edit.part(setting, file))
        });
        parts.filter(|(_, part)| !part.is_empty())
    }

    /// `real` is a path whose links have been followed.
    fn has_file(&self, edit: &Edit, real: &Path) -> bool {
        edit.files
            .keys()
            .any(|path| self.facts.disk.resolve_allowed(path).is_ok_and(|it| it == real))
    }

    /// The master as if the dropped changes had never been applied.
    pub fn base(&self) -> Result<Facts, Error> {
        let mut drafts = Drafts::new(self.facts, self.profile);
        set_values(&mut drafts, &self.settings, |component, it| self.original(component, it))?;
        let mut files = self.files.clone();
        for (_, part) in self.still_wanted() {
            drafts.edit(&part)?;
            files.retain(|path, _| !self.has_file(&part, path));
        }
        let originals =
            files.values().filter_map(|f| Some((f.path.clone(), self.original_file(f)?)));
        Ok(drafts.edited.with_files(originals.collect()))
    }

    /// Gives every setting of the dropped changes the value that it has in `base` with `new`
    /// applied. Returns messages about what cannot be reverted.
    pub fn settings(
        &self,
        drafts: &mut Drafts,
        base: &Facts,
        new: &[&Edit],
    ) -> Result<Vec<String>, Error> {
        if self.dropped.is_empty() {
            return Ok(Vec::new());
        }
        let (mut target, mut decided) = (Drafts::new(base, self.profile), Settings::new());
        for edit in new {
            let own = target.edited.settings(edit)?;
            decided.extend(own.into_iter().map(|setting| (edit.component, setting)));
            target.edit(edit)?;
        }
        let (mut due, mut kept) = (Settings::new(), Vec::new());
        for (component, setting) in self.settings.iter().cloned() {
            if decided.iter().any(|(c, it)| *c == component && it.covers(&setting)) {
                continue;
            }
            self.facts.pod(component)?;
            let (now, then) = (self.facts, &target.edited);
            let differs = now.read(component, &setting) != then.read(component, &setting);
            let is_ours = || self.state.accounts_for_setting(component, &setting, self.facts);
            match self.wanted_by(component, &setting) {
                // An upgrade has installed a newer image.
                _ if setting.field() == Some(&Field::Image) && !is_ours() => continue,
                _ if differs && !is_ours() => return Err(edited_by_hand(&setting, component)),
                Some(name) => drafts
                    .hints
                    .push(format!("{setting} of {component} is left as {name} wants it")),
                None if self.original(component, &setting).is_none() && is_ours() => {
                    kept.push(format!("nothing records what {setting} of {component} was before"));
                }
                None => {}
            }
            due.insert((component, setting));
        }
        drafts.settings.extend(due.iter().cloned());
        // A mount and its volume must change in one edit.
        due.extend(decided.into_iter().filter(|(_, setting)| setting.field().is_some()));
        set_values(drafts, &due, |c, setting| Some(target.edited.as_written(c, setting)))?;
        Ok(kept)
    }

    fn wanted_by(&self, component: Component, setting: &Setting) -> Option<&str> {
        let wants = |edit: &Edit| {
            edit.component == component && !edit.part(|it| it.covers(setting), |_| false).is_empty()
        };
        self.remaining.iter().rfind(|(_, edit)| wants(edit)).map(|(desired, _)| desired.name())
    }

    /// Plans reverting the side files. Call it after the new changes' files have been planned.
    /// Returns messages about what cannot be reverted.
    pub fn files(&self, drafts: &mut Drafts) -> Result<Vec<String>, Error> {
        let (facts, mut kept) = (self.facts, Vec::new());
        let due: Vec<_> =
            self.files.values().filter(|f| !drafts.side_files.contains(&f.path)).collect();
        for (desired, part) in self.still_wanted() {
            let is_due = |path: &Path| {
                facts
                    .disk
                    .resolve_allowed(path)
                    .is_ok_and(|real| due.iter().any(|file| file.path == real))
            };
            drafts.restore_files(desired, &part.part(|_| false, is_due))?;
        }
        // Handle a directory's contents before the directory.
        for file in due.into_iter().rev() {
            let ManagedFile { path, readers, secret, .. } = (*file).clone();
            let refuse = |reason| Error::SideFile { path: path.clone(), reason };
            let before = facts.disk.read_entry(&path).map_err(refuse)?;
            let is_ours = |found: &FileEntry| self.state.accounts_for_file(&path, found, facts);
            let is_wanted = self.still_wanted().any(|(_, part)| self.has_file(&part, &path));
            let after = match drafts.side_files.after(&path) {
                Some(planned) => Some(planned.cloned()),
                None if is_wanted => continue,
                None => self.original_file(file),
            };
            match (before, after) {
                (before, Some(after)) if before == after => {}
                (Some(found), None) if is_ours(&found) && !found.is_directory() => {
                    kept.push(format!("nothing records what {} was before", path.display()));
                }
                (_, None) => {}
                (Some(found), _) if !found.is_directory() && !is_ours(&found) => {
                    return Err(Error::Irreversible(manual_edit_message(path.display())));
                }
                _ if drafts.side_files.contains(&path) => {}
                (_, Some(None)) if drafts.side_files.is_in_use(&path) => {
                    let is_needed = self.remaining.iter().map(|(_, edit)| edit.files.keys());
                    if !is_needed.flatten().any(|it| it.starts_with(&path))
                        && !drafts.side_files.has_file_under(&path)
                    {
                        drafts
                            .hints
                            .push(format!("{} stays, since it is not empty", path.display()));
                    }
                }
                (before, Some(after)) => {
                    drafts.side_files.put(SideEdit { path, before, after, secret, readers });
                }
            }
        }
        Ok(kept)
    }

    /// Messages about reverted changes that this master, unlike others, already had before their
    /// rollout, and so keeps.
    pub fn preexisting_changes(&self, set: &ChangeSet) -> Vec<String> {
        let is_kept = |name: &&String| {
            let own = || self.dropped.iter().filter(|desired| desired.name() == *name);
            own().all(|desired| desired.footprint.was_already_set())
                && own()
                    .flat_map(|desired| &desired.peer_footprints)
                    .any(|peer| peer.changed_more_than(&self.facts.elsewhere))
        };
        let kept = set.reverts.iter().filter(|_| set.from_pass == 0).filter(is_kept);
        kept.map(|name| format!("it already had all of {name} before that change was rolled out"))
            .collect()
    }

    /// Refuses to remove a mount or a file that a flag of a remaining change refers to.
    pub fn refuse_if_needed(&self, drafts: &Drafts) -> Result<(), Error> {
        self.refuse_to_orphan_fields(drafts)?;
        for (desired, edit) in &self.remaining {
            let component = edit.component;
            let (Ok(old), Ok(new)) = (self.facts.pod(component), drafts.edited.pod(component))
            else {
                continue;
            };
            for (setting, _) in edit.settings.iter().filter(|(it, _)| it.config().is_some()) {
                let is_decided =
                    drafts.settings.iter().any(|(c, it)| *c == component && it.overlaps(setting));
                if !is_decided
                    && self.facts.read(component, setting) != drafts.edited.read(component, setting)
                {
                    return Err(Error::Irreversible(format!(
                        "{0} needs the file that has {setting}; revert {0} first",
                        desired.name()
                    )));
                }
            }
            for (setting, values) in edit.arguments() {
                let in_use = new.read(component, setting);
                for path in values.iter().filter(|it| it.starts_with('/') && in_use.contains(it)) {
                    let on_host = |pod: &Pod| pod.host_path(pod.container(component)?, path);
                    let is_removed = |it: &PathBuf| drafts.side_files.after(it) == Some(None);
                    if on_host(old).is_some() && on_host(new).is_none_or(|it| is_removed(&it)) {
                        return Err(Error::Irreversible(format!(
                            "{0} needs {path} for {setting} of {component}; revert {0} first, or \
                             declare the volume and the file in it too",
                            desired.name()
                        )));
                    }
                }
            }
        }
        Ok(())
    }

    /// A file that a dropped change created may have been given more fields by hand.
    fn refuse_to_orphan_fields(&self, drafts: &Drafts) -> Result<(), Error> {
        for (component, setting) in &self.settings {
            let kind = setting.config().filter(|field| field.path.first_key() == "kind");
            let Some(Ok(path)) = kind.map(|it| self.facts.document_path(*component, it)) else {
                continue;
            };
            let left = drafts.edited.document_at(&path);
            if let Some(fields) = left.as_object().filter(|fields| !fields.contains_key("kind")) {
                return Err(Error::Irreversible(format!(
                    "{} also has {}, which would no longer be read; remove that first",
                    path.display(),
                    crate::list(fields.keys())
                )));
            }
        }
        Ok(())
    }

    /// If a manifest ends up equivalent to an earlier version, restores that version's exact bytes.
    pub fn restore_original_bytes(&self, drafts: &mut Drafts) -> Result<(), Error> {
        let components = BTreeSet::from_iter(self.settings.iter().map(|(component, _)| *component));
        for component in components.into_iter().filter(|it| !self.facts.services.contains_key(it)) {
            let (source, new) = (self.facts.source(component)?, drafts.edited.source(component)?);
            let (mut text, mut best) = (&source.text, None);
            let mut settings = Settings::from_iter(drafts.settings.iter().cloned());
            let runs = self.state.backups.manifests.iter().filter(|(it, _)| it.path == source.path);
            for (edit, decided) in runs.filter(|_| new.text != source.text) {
                // Stop at a manual edit, because older bytes would undo that too.
                if !rewrite::same(&edit.after, text, self.profile.rewrites()) {
                    break;
                }
                text = &edit.before;
                settings.extend(decided.iter().cloned());
                let means_the_same = |old: Pod| {
                    settings.iter().all(|(c, it)| old.read(*c, it) == new.pod.read(*c, it))
                        && Component::CONTROL_PLANE
                            .iter()
                            .all(|c| old.typos(*c).len() <= new.pod.typos(*c).len())
                };
                best = Pod::parse(text).is_ok_and(means_the_same).then_some(text).or(best);
            }
            best.map_or(Ok(()), |text| drafts.edited.put_manifest(&source.path, text.clone()))?;
        }
        Ok(())
    }
}

/// Whether `set` only redeclares a change that does not apply to this Kubernetes version.
pub fn stays_retired(desired: &DesiredChange, set: &ChangeSet, facts: &Facts) -> bool {
    let is_same = |new: &Change| new.name == desired.name() && new.when == desired.change.when;
    desired.is_retired(facts) && set.changes.iter().any(is_same)
}

/// The master as it would be if no change had ever been applied.
pub fn without_changes(
    state: &DesiredState,
    profile: &Profile,
    facts: &Facts,
) -> Result<Facts, Error> {
    let reverts = state.changes.iter().map(|desired| desired.name().into()).collect();
    Restoration::new(&ChangeSet { reverts, ..ChangeSet::default() }, state, profile, facts).base()
}

/// Sets each setting for which `value` returns one: the fields of files while flags still name those
/// files, then whole flags, and then their entries and all the rest.
fn set_values(
    drafts: &mut Drafts,
    settings: &Settings,
    value: impl Fn(Component, &Setting) -> Option<Vec<String>>,
) -> Result<(), Error> {
    for component in BTreeSet::from_iter(settings.iter().map(|(component, _)| *component)) {
        for turn in 0..3 {
            let (now, mut wants) = (&drafts.edited, DesiredSettings::new());
            now.pod(component)?;
            let turn_of = |it: &Setting| {
                if it.config().is_some() { 0 } else { 2 - u8::from(it.is_whole_flag()) }
            };
            for (_, setting) in
                settings.iter().filter(|(c, it)| *c == component && turn_of(it) == turn)
            {
                let values = value(component, setting);
                let values = values.filter(|values| *values != now.as_written(component, setting));
                let setting = match setting {
                    Setting::Flag(name) => Setting::Repeated(name.clone()),
                    other => other.clone(),
                };
                wants.extend(values.map(|values| (setting, values)));
            }
            if !wants.is_empty() {
                drafts.edit(&Edit::new(component, wants))?;
            }
        }
    }
    Ok(())
}

fn edited_by_hand(setting: &Setting, component: Component) -> Error {
    Error::Irreversible(manual_edit_message(format_args!("{setting} of {component}")))
}

fn manual_edit_message(what: impl std::fmt::Display) -> String {
    format!(
        "{what} has been changed again since, and not by quorate\n\
         To discard that edit, run `quorate sync` first."
    )
}
