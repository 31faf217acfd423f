//! Planning the reverse of a finished run.

use super::{Drafts, Error, Expectation, Facts, FileEdit, Plan, rewrite};
use crate::change::{Component, Edit, Flags};
use crate::manifest::Pod;
use crate::profile::Profile;

/// A file that nobody has touched since gets its old bytes back. In any other, only the run's own
/// settings are put back, so that later changes stay.
pub fn revert(
    files: &[FileEdit],
    expects: &[Expectation],
    profile: &Profile,
    facts: &Facts,
) -> Result<Plan, Error> {
    let mut drafts = Drafts::new(facts);
    for component in Component::ALL {
        let settings = expects.iter().filter(|e| e.component == component).map(|e| &e.setting);
        if settings.clone().next().is_none() {
            continue;
        }
        let source = facts.source(component)?;
        let Some(file) = files.iter().find(|file| file.path == source.path) else { continue };
        let flags = |text: &str| {
            let pod = Pod::parse(text)
                .map_err(|source| Error::Edit { path: file.path.clone(), source })?;
            let args = pod.container(component).and_then(|container| container.arguments());
            Ok::<_, Error>(Flags::parse(&args.unwrap_or_default()))
        };
        let (before, after, now) =
            (flags(&file.before)?, flags(&file.after)?, flags(&source.text)?);

        if rewrite::same(&file.after, &source.text, profile.rewrites()) {
            drafts.texts.insert(file.path.clone(), file.before.clone());
            drafts.edited.extend((before != after).then_some(component));
            continue;
        }
        let mut wants = Vec::new();
        for setting in settings.filter(|s| before.read(s) != after.read(s)) {
            if now.read(setting) == after.read(setting) {
                wants.push((setting.clone(), before.read(setting)));
            } else if now.read(setting) != before.read(setting) {
                return Err(Error::Irreversible(format!(
                    "{setting} of {component} has been changed again since; revert that change first"
                )));
            }
        }
        if !wants.is_empty() {
            let edit = Edit::from_wants(component, &wants)
                .map_err(|error| Error::Irreversible(error.to_string()))?;
            drafts.edit(&edit)?;
        }
    }
    drafts.into_plan(expects.iter().map(|e| (e.component, e.setting.clone())), profile)
}
