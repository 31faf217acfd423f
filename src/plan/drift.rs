//! Comparing the files with the changes that were applied. Meaning counts, and layout does not.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{Current, Entry, Facts, Resolved};
use crate::cause;
use crate::change::flags::APPENDING;
use crate::change::{Body, Change, Component, Edit, Setting};
use crate::manifest::{self, Pod};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Standing {
    Holds,
    /// Its `when` no longer holds.
    Retired,
    Unknown,
    Drifted,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Drift {
    pub change: String,
    pub state: Standing,
    /// What is not as the change left it, or why that is not known.
    pub details: Vec<String>,
    /// A later change decides some of the same, so applying this one again would undo that.
    #[serde(skip)]
    pub overridden: bool,
}

/// One verdict for each change. They come oldest first, each with its passes in a row.
pub fn compare(changes: &[&Change], facts: &Facts) -> Vec<Drift> {
    let mut later = BTreeSet::new();
    let mut verdicts: Vec<_> =
        changes.iter().rev().map(|change| one(change, facts, &mut later)).collect();
    verdicts.reverse();
    verdicts.dedup_by(|pass, whole| {
        let same = pass.change == whole.change;
        if same {
            whole.state = whole.state.max(pass.state);
            whole.details.append(&mut pass.details);
            whole.details.dedup();
        }
        same
    });
    verdicts
}

fn one(change: &Change, facts: &Facts, later: &mut BTreeSet<Subject>) -> Drift {
    let verdict =
        |state, details| Drift { change: change.name.clone(), state, details, overridden: false };
    match (
        &change.when.kubernetes,
        facts.version.as_ref().map(|version| change.when.check(version)),
    ) {
        (Some(_), Err(reason)) => return verdict(Standing::Unknown, vec![reason.clone()]),
        (_, Ok(Err(reason))) => return verdict(Standing::Retired, vec![reason]),
        _ => {}
    }
    let decided = Current::Master(facts).resolve(change).and_then(|resolved| {
        let Resolved { mut edits, refusals, .. } = resolved;
        edits.retain(|edit| !(edit.if_present && facts.surely_lacks(edit.component)));
        let decided = edits.iter().map(|edit| decided(edit, facts));
        Ok((decided.collect::<Result<Vec<_>, _>>()?.concat(), refusals))
    });
    let (decided, refusals) = match decided {
        Ok(found) => found,
        Err(error) => return verdict(Standing::Unknown, vec![cause::chain(&error)]),
    };
    let (overridden, own): (Vec<_>, Vec<_>) = decided
        .into_iter()
        .partition(|(subject, _)| later.iter().any(|other| subject.overlaps(other)));
    let (subjects, lost): (Vec<_>, Vec<_>) = own.into_iter().unzip();
    later.extend(subjects);
    let lost: Vec<_> = lost.into_iter().flatten().chain(refusals).collect();
    let state = if lost.is_empty() { Standing::Holds } else { Standing::Drifted };
    Drift { overridden: overridden.iter().any(|(_, lost)| lost.is_some()), ..verdict(state, lost) }
}

/// A flag or one entry of it, a field, or a file.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Subject {
    component: Option<Component>,
    name: String,
    entry: Option<String>,
}

impl Subject {
    fn overlaps(&self, other: &Self) -> bool {
        (self.component, &self.name) == (other.component, &other.name)
            && self
                .entry
                .as_ref()
                .zip(other.entry.as_ref())
                .is_none_or(|(ours, theirs)| ours == theirs)
    }
}

/// All that an edit decides, each with how it has been lost, if it has.
fn decided(edit: &Edit, facts: &Facts) -> Result<Vec<(Subject, Option<String>)>, super::Error> {
    let (component, source) = (edit.component, facts.source(edit.component)?);
    let wanted =
        manifest::edit(&source.text, std::slice::from_ref(edit)).and_then(|text| Pod::parse(&text));
    let wanted =
        wanted.map_err(|error| super::Error::Edit { path: source.path.clone(), source: error })?;
    let settings = manifest::settings(&source.pod, edit).into_iter().map(|setting| {
        let [is, should] = [&source.pod, &wanted].map(|pod| effective(pod, component, &setting));
        let show = |values| super::mask::values(&setting.to_string(), values);
        let lost = (is != should).then(|| {
            format!("{setting} of {component} is {} and should be {}", show(&is), show(&should))
        });
        let name = setting.flag().map_or_else(|| setting.to_string(), Into::into);
        (Subject { component: Some(component), name, entry: setting.entry().map(Into::into) }, lost)
    });
    let files = edit.files.iter().map(|(path, file)| {
        let found = facts.disk.place(path).and_then(|path| facts.disk.look(&path));
        let lost = match (file.as_ref().map(|file| &file.body), found) {
            (_, Err(reason)) => Some(format!("cannot be read: {reason}")),
            (None, Ok(Some(_))) => Some("is back".into()),
            (Some(_), Ok(None)) => Some("is missing".into()),
            (Some(body), Ok(Some(found))) if !fits(body, &found) => {
                Some("has other content".into())
            }
            _ => None,
        };
        let name = path.display().to_string();
        let lost = lost.map(|how| format!("{name} {how}"));
        (Subject { component: None, name, entry: None }, lost)
    });
    Ok(settings.chain(files).collect())
}

/// The file that a source or a key came from may be gone, so any content will do for it.
fn fits(body: &Body, found: &Entry) -> bool {
    let content = String::from_utf8_lossy(found.content.as_deref().unwrap_or_default());
    match body {
        Body::Content(text) => content == *text,
        Body::Template(text, keys) => {
            let any_key =
                |pattern: String, key: &String| pattern.replace(&regex_lite::escape(key), r"\S+");
            let pattern = keys.keys().fold(regex_lite::escape(text), any_key);
            regex_lite::Regex::new(&format!("^{pattern}$"))
                .ok()
                .is_none_or(|pattern| pattern.is_match(&content))
        }
        Body::Source(_) | Body::Directory => true,
    }
}

/// A kubeadm patch adds a flag after kubeadm's own, and the last one counts.
fn effective(pod: &Pod, component: Component, setting: &Setting) -> Vec<String> {
    let mut values = pod.read(component, setting);
    if matches!(setting, Setting::Flag(name) if !APPENDING.contains(&name.as_str())) {
        values.drain(..values.len().saturating_sub(1));
    }
    values
}
