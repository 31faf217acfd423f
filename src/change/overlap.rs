//! Detects when two changes edit the same setting.

use std::path::Path;

use super::{Change, Edit, Field, Setting, sha256};

impl Setting {
    /// Whether this setting includes all of `other`, as a whole flag includes its entries.
    pub fn covers(&self, other: &Setting) -> bool {
        match (self, other) {
            (Self::Config(own), Self::Config(other)) => {
                own.file == other.file && other.path.starts_with(&own.path)
            }
            _ => self == other || self.is_whole_flag() && self.flag() == other.flag(),
        }
    }

    pub fn overlaps(&self, other: &Setting) -> bool {
        self.covers(other) || other.covers(self)
    }

    pub fn is_same_as(&self, other: &Setting) -> bool {
        self.covers(other) && other.covers(self)
    }

    pub fn is_whole_flag(&self) -> bool {
        matches!(self, Self::Flag(_) | Self::Repeated(_))
    }
}

impl Edit {
    /// The settings that the edit names. In a particular pod it may affect a few more, or fewer.
    pub fn named_settings(&self) -> Vec<Setting> {
        let probes = self.probes.keys().map(|kind| Field::Probe(kind.clone()));
        let volumes = self.volumes.keys().map(|name| Field::Volume(name.clone()));
        let mounts = self.volumes.values().flatten().map(|it| Field::Mount(it.mount_path.clone()));
        let fields = probes.chain(volumes).chain(mounts).map(Setting::Field);
        self.settings.keys().cloned().chain(fields).collect()
    }

    /// The part of the edit for the selected settings and files, with `restart` off.
    pub fn part(&self, setting: impl Fn(&Setting) -> bool, file: impl Fn(&Path) -> bool) -> Edit {
        let (mut part, field) = (self.clone(), |field| setting(&Setting::Field(field)));
        part.settings.retain(|own, _| setting(own));
        part.probes.retain(|kind, _| field(Field::Probe(kind.clone())));
        let kinds = ["liveness", "readiness", "startup"];
        part.probe_host.take_if(|_| !kinds.iter().any(|kind| field(Field::Probe((*kind).into()))));
        part.volumes.retain(|name, volume| {
            field(Field::Volume(name.clone()))
                || volume.as_ref().is_some_and(|it| field(Field::Mount(it.mount_path.clone())))
        });
        part.files.retain(|path, _| file(path));
        Edit { restart: false, ..part }
    }

    /// Whether the edit uses a `${node.*}` variable.
    pub fn uses_node_values(&self) -> bool {
        self.effects().iter().any(|effect| effect.to_string().contains("${node."))
    }

    /// Removes the settings, volumes and files that `later` overrides.
    pub fn remove_overridden_by(&mut self, later: &Edit) {
        self.files.retain(|path, _| !later.files.contains_key(path));
        if later.component == self.component {
            self.settings.retain(|own, _| !later.settings.keys().any(|new| new.covers(own)));
            self.volumes.retain(|name, _| !later.volumes.contains_key(name));
        }
    }

    /// The first setting or file on which the two edits conflict.
    pub fn conflict_with(&self, other: &Edit) -> Option<String> {
        fn differ<K: std::hash::Hash + Eq, V: PartialEq>(
            maps: [&indexmap::IndexMap<K, V>; 2],
        ) -> Option<&K> {
            let differs = |(key, own): &(&K, &V)| maps[1].get(*key).is_some_and(|it| it != *own);
            maps[0].iter().find(differs).map(|(key, _)| key)
        }
        if let Some(path) = differ([&self.files, &other.files]) {
            return Some(path.display().to_string());
        } else if self.component != other.component {
            return None;
        }
        let clashes = |(own, values): &(&Setting, &Vec<String>)| {
            let mut theirs = other.settings.iter().filter(|(it, _)| it.overlaps(own));
            theirs.any(|(it, wanted)| !it.is_same_as(own) || wanted != *values)
        };
        let hosts = self.probe_host.as_ref().zip(other.probe_host.as_ref());
        let what = (self.settings.iter().find(clashes).map(|(setting, _)| setting.to_string()))
            .or(differ([&self.probes, &other.probes]).map(|kind| format!("the {kind} probe")))
            .or(differ([&self.volumes, &other.volumes]).map(|name| format!("volume {name}")))
            .or(hosts.filter(|(own, theirs)| own != theirs).map(|_| "probeHost".into()))?;
        Some(format!("{what} of {}", self.component))
    }
}

impl Change {
    /// The first conflict between the two changes that applies on every master. Conflicts that
    /// depend on the master are found during planning.
    pub fn conflict_with(&self, other: &Change) -> Option<String> {
        let ranges = self.when.kubernetes.as_ref().zip(other.when.kubernetes.as_ref());
        // Two changes with passes are rolled out one after the other, as in a key rotation.
        let follow = self.has_passes() && other.has_passes();
        if follow || ranges.is_some_and(|(own, theirs)| own != theirs) {
            return None;
        }
        let certain = |change: &Change| -> Vec<Edit> {
            let of = |pass: super::passes::Pass| {
                let files = pass.change.written_edits().iter();
                Edit::merge(files.filter(|file| !file.is_conditional())).unwrap_or_default()
            };
            change.passes().into_iter().flat_map(of).collect()
        };
        let theirs = certain(other);
        certain(self).iter().find_map(|own| theirs.iter().find_map(|it| own.conflict_with(it)))
    }

    /// Whether the change has a lasting effect, unlike a restart or a re-encryption.
    pub fn has_lasting_effect(&self) -> bool {
        let edits = self.passes().into_iter().flat_map(|pass| pass.change.edits);
        edits.into_iter().any(|edit| !Edit { restart: false, ..edit }.is_empty())
    }

    /// A digest that is equal for two changes if the later one completely overrides the earlier.
    pub fn scope_digest(&self) -> String {
        let mut blank = self.clone();
        for edit in &mut blank.edits {
            edit.restart = false;
            edit.settings.values_mut().for_each(Vec::clear);
        }
        let when = self.when.kubernetes.as_ref().map(ToString::to_string);
        let passes = self.passes.iter().map(|pass| pass.change.digest());
        let shape = serde_json::json!([blank.digest(), when, Vec::from_iter(passes)]);
        sha256(shape.to_string().as_bytes())
    }
}
