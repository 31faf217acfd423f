//! Planning the exact reverse of one finished run, as a rollback needs.

use super::drafts::Drafts;
use super::{Access, Error, Expectation, Facts, FileEdit, PermissionEdit, Plan, SideEdit, rewrite};
use crate::change::{Component, DesiredSettings, Edit, Setting};
use crate::manifest::Pod;
use crate::profile::Profile;

/// What a run did.
#[derive(Debug, Default)]
pub struct AppliedEdits {
    pub files: Vec<FileEdit>,
    pub side_files: Vec<SideEdit>,
    pub permissions: Vec<PermissionEdit>,
    pub expects: Vec<Expectation>,
}

/// A file that nobody has touched since gets its old bytes back. In any other, only the run's own
/// settings are put back, so that later changes stay.
pub fn revert(done: &AppliedEdits, profile: &Profile, facts: &Facts) -> Result<Plan, Error> {
    let mut drafts = Drafts::new(facts, profile);
    for component in Component::CONTROL_PLANE {
        let expects = done.expects.iter().filter(|e| e.component == component);
        let settings: Vec<_> = expects.map(|e| &e.setting).filter(|it| it.is_in_pod()).collect();
        if settings.is_empty() || facts.pod(component)?.is_service() {
            continue;
        }
        let source = facts.source(component)?;
        let Some(file) = done.files.iter().find(|file| file.path == source.path) else { continue };
        if rewrite::same(&file.after, &source.text, profile.rewrites()) {
            drafts.edited.put_manifest(&file.path, file.before.clone())?;
            continue;
        }
        let wants = old_values(file, &source.pod, component, &settings)?;
        if !wants.is_empty() {
            drafts.edit(&Edit::new(component, wants))?;
        }
    }
    drafts.settings = done.expects.iter().map(|e| (e.component, e.setting.clone())).collect();
    drafts.hints = drafts.side_files.reverse(&done.side_files)?;
    for PermissionEdit { path, before, after } in &done.permissions {
        let found = facts.disk.read_entry(path);
        let found = found.map_err(|reason| Error::SideFile { path: path.clone(), reason })?;
        // A file that has been replaced since, or given other permissions, stays as it is.
        if let Some(entry) = found.filter(|entry| Access::of(entry) == *after) {
            drafts.put_permissions(path, before.given_to(entry));
        }
    }
    drafts.into_plan()
}

fn old_values(
    file: &FileEdit,
    now: &Pod,
    component: Component,
    settings: &[&Setting],
) -> Result<DesiredSettings, Error> {
    let parse =
        |text| Pod::parse(text).map_err(|source| Error::Edit { path: file.path.clone(), source });
    let (before, after, mut wants) =
        (parse(&file.before)?, parse(&file.after)?, DesiredSettings::new());
    for &setting in settings {
        let [old, new, current] = [&before, &after, now].map(|pod| pod.read(component, setting));
        if old == new || current == old {
            continue;
        } else if current != new {
            return Err(Error::Irreversible(format!(
                "{setting} of {component} has been changed again since; revert that change first"
            )));
        }
        match setting {
            Setting::Flag(name) => wants.insert(Setting::Repeated(name.clone()), old),
            Setting::Field(field) => {
                let written = before.field(component, field).map(ToString::to_string);
                wants.insert(setting.clone(), Vec::from_iter(written))
            }
            _ => wants.insert(setting.clone(), old),
        };
    }
    Ok(wants)
}
