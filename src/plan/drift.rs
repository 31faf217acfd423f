//! Comparing the files with the changes that should be in force, by meaning and not by formatting.

use std::collections::BTreeMap;
use std::path::Path;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::desired::{DesiredChange, edited, effective};
use super::{Error, Facts, Resolved, mask, overruled};
use crate::cause;
use crate::change::{Component, Edit, Field, Setting, SideFile};
use crate::manifest::{self, Pod};

/// Ordered by severity. A change has the greatest status of any of its parts.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum DriftStatus {
    /// Its `when` no longer holds.
    #[default]
    Retired,
    Holds,
    /// Nothing has drifted, but a later change or a configuration file overrides part of it.
    Superseded,
    Unknown,
    Drifted,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Drift {
    pub change: String,
    pub state: DriftStatus,
    /// What is not as the change left it, or why that is not known.
    pub details: Vec<String>,
    #[serde(skip)]
    pub drifted: Vec<DriftedItem>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum DriftedItem {
    Setting(Component, Setting),
    File,
}

impl Drift {
    pub fn new(change: &str, state: DriftStatus, detail: String) -> Self {
        Self { change: change.into(), state, details: vec![detail], drifted: Vec::new() }
    }

    pub fn note(&mut self, state: DriftStatus, detail: String) {
        self.state = self.state.max(state);
        if !self.details.contains(&detail) {
            self.details.push(detail);
        }
    }

    fn add_drifted(&mut self, loss: DriftedItem, detail: String) {
        self.drifted.push(loss);
        self.note(DriftStatus::Drifted, detail);
    }

    pub fn needs_attention(&self) -> bool {
        self.state >= DriftStatus::Unknown
    }
}

/// Returns one result for each change name.
pub fn compare(changes: &[DesiredChange], facts: &Facts) -> Vec<Drift> {
    let mut verdicts = IndexMap::new();
    let mut comparison = Comparison { facts, edits: Vec::new(), wanted: BTreeMap::new() };
    for desired in changes {
        let fresh = || Drift { change: desired.name().into(), ..Drift::default() };
        let verdict = verdicts.entry(desired.name()).or_insert_with(fresh);
        let when = &desired.change.when;
        match (&when.kubernetes, facts.version.as_ref().map(|version| when.check(version))) {
            (Some(_), Err(reason)) => verdict.note(DriftStatus::Unknown, reason.clone()),
            (_, Ok(Err(reason))) => verdict.note(DriftStatus::Retired, reason),
            _ => match comparison.add(desired) {
                Ok(refusals) => {
                    verdict.state = verdict.state.max(DriftStatus::Holds);
                    refusals
                        .into_iter()
                        .for_each(|reason| verdict.note(DriftStatus::Drifted, reason));
                }
                Err(error) => verdict.note(DriftStatus::Unknown, cause::chain(&error)),
            },
        }
    }
    for (index, made) in comparison.edits.iter().enumerate() {
        comparison.check_edit(
            made,
            &comparison.edits[index + 1..],
            &mut verdicts[made.desired.name()],
        );
    }
    verdicts.into_values().collect()
}

struct Comparison<'a> {
    facts: &'a Facts,
    edits: Vec<AppliedEdit<'a>>,
    /// Each pod with all the edits made.
    wanted: BTreeMap<Component, Pod>,
}

struct AppliedEdit<'a> {
    desired: &'a DesiredChange,
    edit: Edit,
    /// The pod as it is on disk. The next field has it with the edits up to and including this one.
    found: &'a Pod,
    after_edit: Pod,
    settings: Vec<Setting>,
}

impl<'a> Comparison<'a> {
    /// Returns the reasons for which the change would now be refused.
    fn add(&mut self, desired: &'a DesiredChange) -> Result<Vec<String>, Error> {
        let Resolved { edits, refusals, .. } = desired.resolve(self.facts)?;
        for edit in edits {
            let source = self.facts.source(edit.component)?;
            let pod = self.wanted.entry(edit.component).or_insert_with(|| source.pod.clone());
            let settings = manifest::settings(pod, &edit);
            *pod = edited(pod, &edit)
                .map_err(|error| Error::Edit { path: source.path.clone(), source: error })?;
            self.edits.push(AppliedEdit {
                desired,
                edit,
                found: &source.pod,
                after_edit: pod.clone(),
                settings,
            });
        }
        Ok(refusals)
    }

    fn check_edit(&self, made: &AppliedEdit, later: &[AppliedEdit], verdict: &mut Drift) {
        let (component, name) = (made.edit.component, made.desired.name());
        for setting in &made.settings {
            let [is, own, should] = [made.found, &made.after_edit, &self.wanted[&component]]
                .map(|pod| effective(pod, component, setting));
            let deciding =
                later.iter().filter(|it| it.edit.component == component).flat_map(|it| {
                    it.settings
                        .iter()
                        .filter(|it| it.overlaps(setting))
                        .map(|s| (it.desired.name(), s))
                });
            let deciding: Vec<_> = deciding.collect();
            if let Some((by, _)) = deciding.last().filter(|(by, _)| *by != name && own != should) {
                let detail = format!("{setting} of {component} is set by {by}");
                verdict.note(DriftStatus::Superseded, detail);
            }
            // Edits to a probe are merged key by key, so a later one never replaces an earlier one.
            let is_probe = matches!(setting.field(), Some(Field::Probe(_)));
            let is_covered = !is_probe && deciding.iter().any(|(_, it)| it.covers(setting));
            let show = |values| mask::values(&setting.to_string(), values);
            if is != should && (!is_covered || own == should) {
                let (is, should) = (show(&is), show(&should));
                let detail = format!("{setting} of {component} is {is} and should be {should}");
                verdict.add_drifted(DriftedItem::Setting(component, setting.clone()), detail);
            } else if let Some(file) = overruled::overriding_file(self.facts, component, setting) {
                let detail = format!("{setting} of {component} is overruled by {file}");
                verdict.note(DriftStatus::Superseded, detail);
            }
        }
        for (path, file) in &made.edit.files {
            match later.iter().rfind(|it| it.edit.files.contains_key(path)) {
                Some(it) if it.desired.name() != name && it.edit.files[path] != *file => {
                    let detail = format!("{} is set by {}", path.display(), it.desired.name());
                    verdict.note(DriftStatus::Superseded, detail);
                }
                Some(it) if it.desired.name() == name && it.edit.component == component => {}
                _ => self.check_file(made.desired, path, file.as_ref(), verdict),
            }
        }
    }

    fn check_file(
        &self,
        desired: &DesiredChange,
        path: &Path,
        file: Option<&SideFile>,
        verdict: &mut Drift,
    ) {
        let (disk, say) = (&self.facts.disk, |how: &str| format!("{} {how}", path.display()));
        let how = match (file, disk.resolve_allowed(path).and_then(|path| disk.read_entry(&path))) {
            (_, Err(reason)) => format!("cannot be read: {reason}"),
            (None, Ok(None)) => return,
            (None, Ok(Some(_))) => "exists and should be absent".into(),
            (Some(_), Ok(None)) => "is missing".into(),
            (Some(file), Ok(Some(found))) => {
                match desired.matches_file(path, file, &found, self.facts) {
                    Some(true) if file.allows_mode(found.mode) => return,
                    Some(true) => format!("has the wrong mode, {:04o}", found.mode),
                    Some(false) => "has other content".into(),
                    None => {
                        let how = "cannot be compared, because its source file cannot be read";
                        return verdict.note(DriftStatus::Unknown, say(how));
                    }
                }
            }
        };
        verdict.add_drifted(DriftedItem::File, say(&how));
    }
}
