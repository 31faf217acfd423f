//! Comparing the files with the changes that should be in force, by meaning and not by formatting.

use std::path::Path;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::desired::DesiredChange;
use super::{Error, Facts, Resolved, mask, overruled};
use crate::cause;
use crate::change::{Component, Edit, Field, Setting, SideFile};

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
    let mut comparison = Comparison { facts, edits: Vec::new(), wanted: facts.clone() };
    for desired in changes {
        let fresh = || Drift { change: desired.name().into(), ..Drift::default() };
        let verdict = verdicts.entry(desired.name()).or_insert_with(fresh);
        let when = &desired.change.when;
        match (&when.kubernetes, facts.version.as_ref().map(|version| when.check(version))) {
            (Some(_), Err(reason)) if !facts.is_all_elsewhere(&desired.change) => {
                verdict.note(DriftStatus::Unknown, reason.clone())
            }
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
    /// The master with all the edits made.
    wanted: Facts,
}

struct AppliedEdit<'a> {
    desired: &'a DesiredChange,
    edit: Edit,
    /// Each setting of the edit, with its values after the edits up to and including this one.
    settings: Vec<(Setting, Vec<String>)>,
}

impl<'a> Comparison<'a> {
    /// Returns the reasons for which the change would now be refused.
    fn add(&mut self, desired: &'a DesiredChange) -> Result<Vec<String>, Error> {
        let Resolved { edits, refusals, .. } = desired.resolve(self.facts)?;
        for edit in edits {
            let settings = self.wanted.settings(&edit)?;
            self.wanted.edit(&edit)?;
            let values = |setting: Setting| {
                let values = self.wanted.effective(edit.component, &setting);
                (setting, values)
            };
            let settings = settings.into_iter().map(values).collect();
            self.edits.push(AppliedEdit { desired, edit, settings });
        }
        Ok(refusals)
    }

    fn check_edit(&self, made: &AppliedEdit, later: &[AppliedEdit], verdict: &mut Drift) {
        let (component, name) = (made.edit.component, made.desired.name());
        for (setting, own) in &made.settings {
            let [is, should] =
                &[self.facts, &self.wanted].map(|it| it.effective(component, setting));
            let deciding =
                later.iter().filter(|it| it.edit.component == component).flat_map(|it| {
                    let overlapping = it.settings.iter().filter(|(it, _)| it.overlaps(setting));
                    overlapping.map(|(setting, _)| (it.desired.name(), setting))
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
                let (is, should) = (show(is), show(should));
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
