//! Planning a set of changes on a master, beside those that are in force there.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::desired::{DesiredChange, DesiredState, final_edits};
use super::drafts::Drafts;
use super::footprint::{Footprint, ManagedFile, ManagedSetting, OriginalFile, names_master};
use super::restore::{Restoration, stays_retired};
use super::{
    ConditionContext, Disk, Error, Facts, Plan, Resolved, SideEdit, Stage, StoredEntry, overruled,
};
use crate::change::file::{ChangeFile, EditFile};
use crate::change::{Change, ChangeSet, Component, Edit, Field, Flags, Setting};
use crate::manifest::NearMiss;
use crate::profile::Profile;

/// Plans one set of changes. A multi-pass change must already have been split into its passes.
pub fn update(
    set: &ChangeSet,
    state: &DesiredState,
    profile: &Profile,
    facts: &Facts,
) -> Result<Plan, Error> {
    let restoration = Restoration::new(set, state, profile, facts);
    // A change's conditions must not see what its own earlier version wrote.
    let base = restoration.base()?;
    let (mut drafts, mut plan) = (Drafts::new(facts, profile), Plan::default());
    let mut new: Vec<(&Change, Edit)> = Vec::new();
    for (change, resolved) in resolve_all(set, state, profile, facts, &base)? {
        let Resolved { edits, kept, exempt, .. } = resolved;
        refuse_disagreement(&new, change, &edits)?;
        new.extend(edits.into_iter().map(|edit| (change, edit)));
        drafts.hints.extend(kept);
        plan.exempt.extend(exempt);
    }
    let new_edits: Vec<_> = new.iter().map(|(_, edit)| edit).collect();
    plan.not_reverted = restoration.settings(&mut drafts, &base, &new_edits)?;
    let mut synced = Vec::new();
    for (desired, mut edit) in to_sync(set, state, facts)? {
        new_edits.iter().for_each(|later| edit.remove_overridden_by(later));
        let settings = apply_edit(&mut drafts, &edit)?;
        drafts.restore_files(desired, &edit)?;
        synced.push((desired, edit, settings));
    }
    let mut decided = Vec::new();
    for edit in &new_edits {
        plan.near_misses.extend(base.near_misses(edit)?);
        plan.near_misses.extend(mistyped_side_files(edit, &*base.disk));
        decided.push(apply_edit(&mut drafts, edit)?);
        for (path, file) in &edit.files {
            drafts.side_files.want(
                (edit.component, facts.user(edit.component)),
                path,
                file.as_ref(),
            )?;
        }
    }
    refuse_mixed_edits(set, state, &drafts.edited, &new_edits)?;
    drafts.add_edited_files()?;
    plan.not_reverted.extend(restoration.files(&mut drafts)?);
    plan.not_reverted.extend(restoration.preexisting_changes(set));
    drafts.side_files.complete()?;
    restoration.refuse_if_needed(&drafts)?;
    restoration.restore_original_bytes(&mut drafts)?;
    overruled::refuse(&mut drafts, facts, &new_edits)?;

    let recorder = FootprintRecorder { state, facts, base: &base, drafts: &drafts };
    for change in &set.changes {
        let mut footprint = Footprint::default();
        for ((_, edit), settings) in
            new.iter().zip(&decided).filter(|((of, _), _)| of.name == change.name)
        {
            recorder.add(&mut footprint, edit, settings)?;
        }
        let added = DesiredChange::new(change, 0, Footprint::default(), Default::default());
        for old in &state.changes {
            let is_replaced = added.replaces(old) && !set.drops(old.name(), old.pass);
            if is_replaced || old.name() == change.name && stays_retired(old, set, facts) {
                footprint.inherit(&old.footprint);
            }
        }
        plan.footprints.insert(change.name.clone(), footprint);
    }
    // A sync may apply edits that the change's version range or conditions ruled out at first.
    for (desired, edit, settings) in synced.iter().filter(|it| set.only_syncs_change(it.0.name())) {
        let mut more = Footprint::default();
        recorder.add(&mut more, edit, settings)?;
        more.settings.retain(|it| desired.footprint.setting(it.component, &it.setting).is_none());
        more.files.retain(|file| desired.footprint.file(&file.path).is_none());
        if !more.is_empty() {
            plan.footprints.entry(desired.name().into()).or_default().add_missing(&more);
        }
    }
    let Plan { near_misses, exempt, not_reverted: keeps, footprints, .. } = plan;
    Ok(Plan { near_misses, exempt, not_reverted: keeps, footprints, ..drafts.into_plan()? })
}

/// Resolves the changes, and returns them in the set's order. A condition sees the effect of all
/// unconditional changes, and of the conditional ones before it.
fn resolve_all<'a>(
    set: &'a ChangeSet,
    state: &DesiredState,
    profile: &Profile,
    facts: &Facts,
    base: &Facts,
) -> Result<Vec<(&'a Change, Resolved)>, Error> {
    let mut order = Vec::from_iter(set.changes.iter().enumerate());
    order.sort_by_key(|(_, change)| change.written_edits().iter().any(|it| it.is_conditional()));
    let (mut seen, mut all) = (Drafts::new(base, profile), BTreeMap::new());
    for (index, change) in order {
        let mut resolved = resolve(change, &seen.edited, set.is_named || set.changes.len() > 1)?;
        // `base` lacks the change's earlier version, so files left by that would look like someone
        // else's.
        for old in state.changes.iter().filter(|old| old.name() == change.name) {
            let refusals =
                |change, facts| ConditionContext::Master(facts).resolve(change).map(|r| r.refusals);
            if let (Ok(passed), Ok(now)) = (refusals(&old.change, base), refusals(change, facts)) {
                resolved.refusals.retain(|it| !passed.contains(it) || now.contains(it));
            }
        }
        let resolved = resolved.unless_refused()?;
        // An edit that cannot be made is refused when it is planned.
        resolved.edits.iter().for_each(|edit| _ = seen.edit(edit));
        all.insert(index, (change, resolved));
    }
    Ok(all.into_values().collect())
}

/// In a set, a change for other Kubernetes versions is recorded but not applied.
fn resolve(change: &Change, facts: &Facts, may_retire: bool) -> Result<Resolved, Error> {
    if change.when.kubernetes.is_some()
        && (facts.version.is_ok() || !facts.is_all_elsewhere(change))
    {
        let name = || change.name.clone();
        let version = facts.version.as_ref();
        let version =
            version.map_err(|why| Error::NoVersion { name: name(), reason: why.clone() })?;
        match change.when.check(version).map_err(|reason| Error::When { name: name(), reason }) {
            Err(error) if may_retire => {
                return Ok(Resolved { kept: vec![error.to_string()], ..Resolved::default() });
            }
            other => other?,
        }
    }
    let mut resolved = ConditionContext::Master(facts).resolve(change)?;
    let is_skipped = |edit: &Edit| facts.skips(edit.component, edit.if_present);
    // If no host would make any edit, keep them, so that the missing component is refused.
    if !change.edits.iter().all(|it| is_skipped(it) && !facts.elsewhere.contains(&it.component)) {
        let skipped = resolved.edits.extract_if(.., |edit| is_skipped(edit));
        resolved.kept.extend(skipped.map(|Edit { component, .. }| {
            match facts.unmanaged.get(&component) {
                Some(reason) => format!("the edit of {component} is skipped: {reason}"),
                None => format!("{component} does not run here, so its edit is skipped"),
            }
        }));
    }
    Ok(resolved)
}

fn refuse_disagreement(
    earlier: &[(&Change, Edit)],
    change: &Change,
    edits: &[Edit],
) -> Result<(), Error> {
    let found = earlier.iter().find_map(|(other, theirs)| {
        let what = edits.iter().find_map(|own| own.conflict_with(theirs))?;
        Some(format!("{} and {} disagree about {what} on this master", other.name, change.name))
    });
    found.map_or(Ok(()), |reason| Err(Error::Refused(vec![reason])))
}

/// A file that one change writes whole, and another edits field by field, would always have drifted
/// from one of them.
fn refuse_mixed_edits(
    set: &ChangeSet,
    state: &DesiredState,
    facts: &Facts,
    new: &[&Edit],
) -> Result<(), Error> {
    let whole = |edit: &Edit| {
        Vec::from_iter(edit.files.keys().flat_map(|path| facts.disk.resolve_allowed(path)))
    };
    let in_part = |edit: &Edit| {
        let fields = edit.config_fields();
        Vec::from_iter(fields.flat_map(|(field, _)| facts.document_path(edit.component, field)))
    };
    if new.iter().all(|edit| edit.files.is_empty() && edit.config_fields().next().is_none()) {
        return Ok(());
    }
    let staying = state.changes.iter().filter(|it| !set.drops(it.name(), it.pass));
    for (desired, old) in final_edits(staying, facts) {
        let name = desired.name();
        for (theirs, own, how) in new.iter().flat_map(|edit| {
            [
                (whole(&old), in_part(edit), "writes all of it"),
                (in_part(&old), whole(edit), "edits fields of it"),
            ]
        }) {
            if let Some(path) = own.into_iter().find(|path| theirs.contains(path)) {
                let reason =
                    format!("{name} {how}; make this edit in {name}, or revert that first");
                return Err(Error::SideFile { path, reason });
            }
        }
    }
    Ok(())
}

/// The edits of the changes to sync, and what later changes add to the same flags.
fn to_sync<'a>(
    set: &ChangeSet,
    state: &'a DesiredState,
    facts: &Facts,
) -> Result<Vec<(&'a DesiredChange, Edit)>, Error> {
    if set.syncs.is_empty() {
        return Ok(Vec::new());
    }
    let staying = || state.changes.iter().filter(|it| !set.drops(it.name(), it.pass));
    for desired in staying().filter(|it| set.syncs(it.name()) && !it.is_retired(facts)) {
        if let (Some(_), Err(reason)) = (&desired.change.when.kubernetes, &facts.version)
            && !facts.is_all_elsewhere(&desired.change)
        {
            return Err(Error::NoVersion { name: desired.name().into(), reason: reason.clone() });
        }
        let resolved = desired.resolve(facts)?;
        // The change's refusals do not apply to a master that has already had it.
        if !desired.provenance.took_part {
            resolved.unless_refused()?;
        }
    }
    let mut chosen: Vec<(&DesiredChange, Edit)> = Vec::new();
    for (desired, edit) in final_edits(staying(), facts) {
        let is_named = set.syncs(desired.name());
        let is_due = |own: &Setting| {
            let mut earlier = chosen.iter().filter(|(_, it)| it.component == edit.component);
            let adds = earlier.any(|(_, it)| it.named_settings().iter().any(|it| it.overlaps(own)));
            (is_named || adds) && !(set.skips_images && own.field() == Some(&Field::Image))
        };
        let part = edit.part(is_due, |_| is_named);
        chosen.extend((!part.is_empty()).then_some((desired, part)));
    }
    Ok(chosen)
}

/// Makes the edit, and returns the settings that the edit sets.
fn apply_edit(drafts: &mut Drafts, edit: &Edit) -> Result<Vec<Setting>, Error> {
    let settings = drafts.edited.settings(edit)?;
    drafts.edit(edit)?;
    for setting in &settings {
        drafts.settings.retain(|(c, it)| *c != edit.component || !it.is_same_as(setting));
        drafts.settings.push((edit.component, setting.clone()));
    }
    drafts.requested_restarts.extend(edit.restart.then_some(edit.component));
    drafts.refuse_overrides(edit)?;
    drafts.refuse_hidden_files(edit)?;
    Ok(settings)
}

/// Likely typos: side files to remove that do not exist, next to one with a similar name.
fn mistyped_side_files(edit: &Edit, disk: &dyn Disk) -> Vec<NearMiss> {
    let miss = |path: &PathBuf| {
        let siblings = disk.children(disk.resolve_allowed(path).ok()?.parent()?);
        let names = siblings.iter().filter_map(|sibling| sibling.file_name()?.to_str());
        let is_edited = |name: &str| edit.files.contains_key(&path.with_file_name(name));
        let own = path.file_name()?.to_str()?;
        // An editor's backup outlives the file.
        let names = names.filter(|name| *name == own || !is_edited(name) && !name.ends_with('~'));
        NearMiss::of(edit.component, "side file", own, &Vec::from_iter(names))
    };
    let absent = edit.files.iter().filter(|(_, file)| file.is_none());
    absent.filter_map(|(path, _)| miss(path)).filter(|miss| miss.is_typo).collect()
}

/// Records what each new change replaces. If a change in force already knows an original value,
/// that value is carried over.
struct FootprintRecorder<'a> {
    state: &'a DesiredState,
    facts: &'a Facts,
    base: &'a Facts,
    drafts: &'a Drafts<'a>,
}

impl FootprintRecorder<'_> {
    fn add(
        &self,
        footprint: &mut Footprint,
        edit: &Edit,
        settings: &[Setting],
    ) -> Result<(), Error> {
        let component = edit.component;
        let (old, new) = (self.base, &self.drafts.edited);
        // A volume that an earlier version removed has no mount any more.
        let mut settings = indexmap::IndexSet::<_>::from_iter(settings.iter().cloned());
        settings.extend(old.settings(edit)?);
        let known = self.state.changes.iter().flat_map(|desired| &desired.footprint.settings);
        let entries = known.filter(|it| it.component == component && it.setting.entry().is_some());
        let covered = entries.filter(|entry| settings.iter().any(|own| own.covers(&entry.setting)));
        settings.extend(Vec::from_iter(covered.map(|entry| entry.setting.clone())));
        for setting in settings {
            let original = self.original(component, &setting);
            let was_so = original.as_ref() == Some(&new.as_written(component, &setting));
            let is_own = original.iter().flatten().any(|it| names_master(it, &self.facts.node));
            footprint.settings.push(ManagedSetting {
                component,
                setting,
                original,
                was_already_set: was_so,
                is_node_specific: is_own,
                is_inherited: false,
            });
        }
        for named in edit.files.keys() {
            let Ok(path) = self.facts.disk.resolve_allowed(named) else { continue };
            let files = path.ancestors().map_while(|it| self.file(it, it == path, component));
            let files = files.map(|file| {
                let named = (file.path == path && path != *named).then(|| named.clone());
                ManagedFile { named, is_inherited: false, ..file }
            });
            footprint.add_missing(&Footprint { files: files.collect(), ..Footprint::default() });
        }
        Ok(())
    }

    fn original(&self, component: Component, setting: &Setting) -> Option<Vec<String>> {
        let present = self.facts.as_written(component, setting);
        let is_ours = || self.state.accounts_for_setting(component, setting, self.facts);
        if let Some(known) = self.state.setting(component, setting) {
            // Never revert to an image from before an upgrade.
            let is_stale = known.original.is_none() || setting.field() == Some(&Field::Image);
            return if is_stale && !is_ours() { Some(present) } else { known.original.clone() };
        }
        let flag = setting.flag().unwrap_or_default();
        let whole = self.state.setting(component, &Setting::Flag(flag.into()));
        whole.map_or(Some(present), |whole| {
            let arguments = whole.original.as_ref()?.iter().map(|it| format!("--{flag}={it}"));
            Some(Flags::parse(&Vec::from_iter(arguments)).read(setting))
        })
    }

    /// Returns `None` for a parent directory that no change created.
    fn file(&self, path: &Path, is_named: bool, reader: Component) -> Option<ManagedFile> {
        let (planned, known) = (self.drafts.side_files.get(path), self.state.file(path));
        let Some(edit) = planned.filter(|edit| is_named || edit.before.is_none()) else {
            return known.cloned();
        };
        let original = match known.map(|file| &file.original) {
            Some(OriginalFile::Unknown) if edit.before.is_none() => OriginalFile::Absent,
            Some(original) => original.clone(),
            None => edit.before.as_ref().map(StoredEntry::of).into(),
        };
        let digest = edit.after.as_ref().and_then(|entry| StoredEntry::of(entry).digest);
        let (readers, secret) = (&edit.readers | &[reader].into(), edit.secret);
        let secret = secret || known.is_some_and(|file| file.secret);
        Some(ManagedFile {
            path: path.into(),
            original,
            digest,
            readers,
            secret,
            named: None,
            is_inherited: false,
        })
    }
}

/// A plan that writes files which belong to no change, and restarts those of the components that
/// this master has.
pub fn rewrite_files(
    files: Vec<SideEdit>,
    restarts: BTreeSet<Component>,
    profile: &Profile,
    facts: &Facts,
) -> Result<Plan, Error> {
    let edit = |component| EditFile { if_present: true, restart: true, ..EditFile::new(component) };
    let edits = Vec::from_iter(restarts.into_iter().map(edit));
    let mut plan = Plan::default();
    if !edits.is_empty() {
        let file = ChangeFile { name: "restart".into(), edits, ..ChangeFile::default() };
        plan = update(&Change::try_from(file)?.into(), &DesiredState::default(), profile, facts)?;
    }
    if plan.stages.is_empty() && !files.is_empty() {
        plan.stages.push(Stage::default());
    }
    if let Some(first) = plan.stages.first_mut() {
        first.paths.extend(files.iter().map(|file| file.path.clone()));
    }
    Ok(Plan { side_files: files, ..plan })
}
