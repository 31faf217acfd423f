//! Tracks which drift was caused by an installer and not by a person. It is stored in
//! `dropped.json` (`docs/developers/formats.md`): a field may be added if it has a default, and
//! none may change.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::file_watch::InstallerWrites;
use crate::change::{Component, Field, Setting};
use crate::host::{Error, files};
use crate::manifest::Pod;
use crate::observe::master::Master;
use crate::plan::desired::DesiredChange;
use crate::plan::drift::{Drift, DriftStatus, DriftedItem};
use crate::plan::{Facts, read_text};

const FORMAT: u32 = 1;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct DroppedSettings {
    format: u32,
    /// Each lost setting that is still as an installer left it, with a digest of that value.
    settings: Vec<(Component, Setting, String)>,
    /// The changes that were rolled out before this master joined, and that it has had at some
    /// time.
    #[serde(rename = "had")]
    ever_applied: BTreeSet<String>,
}

impl DroppedSettings {
    /// A file that cannot be read counts as empty, and the drift in it is then only reported.
    pub fn update(
        master: &Master,
        changes: &[DesiredChange],
        verdicts: &[Drift],
        facts: Option<&Facts>,
        written: &InstallerWrites,
    ) -> Result<Self, Error> {
        let path = master.settings.state_dir.join("dropped.json");
        let old = files::read(master.env.fs, &path)
            .ok()
            .and_then(|text| serde_json::from_str(&text).ok());
        let old: Self = old.unwrap_or_default();
        let new = facts
            .map(|facts| old.after_scan(changes, verdicts, facts, written))
            .unwrap_or_default();
        if (&new.settings, &new.ever_applied) != (&old.settings, &old.ever_applied)
            && old.format <= FORMAT
        {
            files::create_directory(master.env.fs, &master.settings.state_dir, 0o700)?;
            files::create(
                master.env.fs,
                &path,
                serde_json::json!(Self { format: FORMAT, ..new.clone() }).to_string(),
                0o600,
            )?;
        }
        Ok(new)
    }

    fn after_scan(
        &self,
        changes: &[DesiredChange],
        verdicts: &[Drift],
        facts: &Facts,
        written: &InstallerWrites,
    ) -> Self {
        let mut new = Self::default();
        let installed: Vec<_> = written.values().flat_map(|text| Pod::parse(text)).collect();
        let is_installed = |path: &PathBuf| {
            written.get(path).is_some_and(|text| {
                read_text(&*facts.disk, path).ok().flatten().as_ref() == Some(text)
            })
        };
        for loss in verdicts.iter().flat_map(|drift| &drift.drifted) {
            let DriftedItem::Setting(component, setting) = loss.clone() else { continue };
            let value = facts.read(component, &setting);
            let mut pods = installed.iter().filter(|pod| pod.container(component).is_some());
            let is_installers = match &setting {
                Setting::Permissions(path) => is_installed(&path.into()),
                _ if let Ok(service) = facts.service(component) => {
                    service.launch.files.iter().any(is_installed)
                }
                Setting::Config(field) => {
                    facts.document_path(component, field).is_ok_and(|it| is_installed(&it))
                }
                _ => pods.any(|pod| pod.read(component, &setting) == value),
            };
            let entry = (component, setting, crate::sha256(value.join("\n").as_bytes()));
            new.settings.extend((is_installers || self.settings.contains(&entry)).then_some(entry));
        }
        if verdicts.iter().any(|drift| drift.state == DriftStatus::Unknown) {
            let unjudged = self.settings.iter().filter(|entry| !new.settings.contains(entry));
            let is_lost = |c: &Component, s: &Setting| {
                verdicts
                    .iter()
                    .any(|drift| drift.drifted.contains(&DriftedItem::Setting(*c, s.clone())))
            };
            new.settings
                .extend(Vec::from_iter(unjudged.filter(|(c, s, _)| !is_lost(c, s)).cloned()));
        }
        for drift in verdicts.iter().filter(|drift| predates_master(changes, drift)) {
            let has_it = matches!(drift.state, DriftStatus::Holds | DriftStatus::Superseded)
                || drift.state == DriftStatus::Drifted && !can_be_repaired(drift);
            new.ever_applied.extend(
                (has_it || self.ever_applied.contains(&drift.change)).then(|| drift.change.clone()),
            );
        }
        new
    }

    /// Whether an installer dropped everything that the change has lost, or this master has never
    /// had the change.
    pub fn explains(&self, changes: &[DesiredChange], drift: &Drift) -> bool {
        let is_dropped = |loss: &DriftedItem| {
            is_image(loss)
                || self
                    .settings
                    .iter()
                    .any(|(c, s, _)| *loss == DriftedItem::Setting(*c, s.clone()))
        };
        predates_master(changes, drift) && !self.ever_applied.contains(&drift.change)
            || drift.drifted.iter().all(is_dropped)
    }
}

fn predates_master(changes: &[DesiredChange], drift: &Drift) -> bool {
    changes.iter().any(|it| it.name() == drift.change && !it.provenance.took_part)
}

fn is_image(loss: &DriftedItem) -> bool {
    matches!(loss, DriftedItem::Setting(_, Setting::Field(Field::Image)))
}

/// An image is never restored, because the current one comes from an upgrade.
pub fn can_be_repaired(drift: &Drift) -> bool {
    drift.state == DriftStatus::Drifted && !drift.drifted.iter().all(is_image)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::tests::change_of;
    use crate::plan::drift::compare;
    use crate::plan::tests::{KCM, desired, facts, pod};

    /// Each step has the manifest's flags, and whether an installer has just written it.
    fn is_repaired_after(took_part: bool, steps: &[(&str, bool)]) -> bool {
        let mut changes = desired(&[&change_of(KCM, "flags: {set: {a: 1, b: 1}}")]);
        changes[0].provenance.took_part = took_part;
        let (mut dropped, mut is_repaired) = (DroppedSettings::default(), false);
        for (flags, by_installer) in steps {
            let facts = facts(&pod(KCM, flags), &[]);
            let written = by_installer.then(|| (std::path::PathBuf::new(), pod(KCM, flags)));
            let verdicts = compare(&changes, &facts);
            dropped =
                dropped.after_scan(&changes, &verdicts, &facts, &written.into_iter().collect());
            is_repaired = can_be_repaired(&verdicts[0]) && dropped.explains(&changes, &verdicts[0]);
        }
        is_repaired
    }

    #[test]
    fn drift_from_an_installer_is_repaired_and_a_manual_edit_is_not() {
        assert!(is_repaired_after(true, &[("--a=1", true), ("--a=1, --other=1", false)]));
        assert!(!is_repaired_after(true, &[("--a=1", false)]));
        assert!(!is_repaired_after(true, &[("--a=1", true), ("--a=1, --b=2", false)]));
        assert!(!is_repaired_after(true, &[("--a=1", true), ("--v=1", false)]));
        let again = [("--a=1", true), ("--a=1, --b=1", false), ("--a=1", false)];
        assert!(!is_repaired_after(true, &again));
    }

    #[test]
    fn a_new_master_is_given_what_it_has_never_had() {
        assert!(is_repaired_after(false, &[("--v=1", false)]));
        assert!(!is_repaired_after(false, &[("--a=1, --b=1", false), ("--v=1", false)]));
    }

    #[test]
    fn an_image_alone_is_never_repaired() {
        let changes = desired(&[&change_of(KCM, "image: older")]);
        assert!(!can_be_repaired(&compare(&changes, &facts(&pod(KCM, "--v=1"), &[]))[0]));
    }
}
