//! Which settings can go into the ClusterConfiguration that all the masters share.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::configuration::{self, Configuration, OwnedSetting};
use super::{Export, is_public, mounts_under};
use crate::change::flags::{entry_value, takes_one_entry};
use crate::change::{Component, Edit, Field, Flags, Setting};
use crate::manifest::{self, Pod, has_placeholder};
use crate::plan::desired::{DesiredChange, edited};
use crate::plan::footprint::{names_master, values_as_written};
use crate::plan::{Error, Facts};

/// This flag is always exported: an apiserver that cannot start is better than one that writes
/// secrets unencrypted.
const ENCRYPTION: &str = "encryption-provider-config";
/// The flags that decide whether a probe gets its answer.
const PROBE_FLAGS: [&str; 5] = [
    "anonymous-auth",
    "authentication-config",
    "bind-address",
    "listen-metrics-urls",
    "secure-port",
];

/// A setting that is the same on every master, and that a ClusterConfiguration can hold.
#[derive(Debug, Clone, PartialEq)]
pub struct SharedSetting {
    pub component: Component,
    /// A flag or one of its entries, a variable, or a volume with its mount.
    pub setting: Setting,
    /// For a variable or a volume, this is an item of kubeadm's list, in JSON.
    pub values: Vec<String>,
    /// For an entry, what kubeadm itself puts in that list. An extra argument would replace that.
    pub defaults: Vec<String>,
}

/// The settings that the ConfigMap should have. If a change edits a manifest that cannot be read,
/// its components keep their current settings there, and the other components are still updated.
pub fn shared_settings<'a>(
    changes: impl Iterator<Item = &'a DesiredChange>,
    others: &[DesiredChange],
    facts: &'a Facts,
    stored: Option<&Configuration>,
    owned: &[OwnedSetting],
) -> Result<Vec<SharedSetting>, Error> {
    let (readable, broken): (Vec<_>, Vec<_>) =
        changes.partition(|desired| Export::new([*desired], facts).is_ok());
    let edits = broken.iter().flat_map(|desired| &desired.change.edits);
    let frozen = BTreeSet::from_iter(edits.map(|edit| edit.component));
    let mut shared = Export::new(readable, facts)?.shared(others, stored);
    shared.retain(|it| !frozen.contains(&it.component));
    let kept =
        owned.iter().filter(|it| frozen.contains(&it.component) && !it.is_default_list).cloned();
    let kept = kept.map(|OwnedSetting { component, setting, written, .. }| SharedSetting {
        component,
        setting,
        values: written,
        defaults: Vec::new(),
    });
    Ok(kept.chain(shared).collect())
}

impl Export<'_> {
    /// Removes the settings that `shared` already covers.
    pub fn leave_out_shared(&mut self, shared: &[SharedSetting]) {
        self.leave_out(|component, setting, pod| {
            let own = as_shared(pod, component, setting);
            let last = shared.iter().rfind(|it| {
                it.component == component && own.as_ref().is_some_and(|(s, _)| it.setting == *s)
            });
            // A removal there can only drop an extra argument, not one of kubeadm's own.
            last.zip(own).is_some_and(|(last, (_, values))| {
                last.values == values && (!values.is_empty() || setting.entry().is_some())
            })
        });
    }

    /// The settings that can go into the ClusterConfiguration. `others` are changes that are also
    /// in force, and must not leak into the result. `stored` is the configuration that kubeadm will
    /// generate the manifests from, if known.
    pub fn shared(
        &self,
        others: &[DesiredChange],
        stored: Option<&Configuration>,
    ) -> Vec<SharedSetting> {
        let (mut all, mut pods) = (Vec::<SharedSetting>::new(), BTreeMap::new());
        for desired in &self.changes {
            for edit in desired.resolve(self.facts).map(|it| it.edits).unwrap_or_default() {
                let component = edit.component;
                let Ok(source) = self.facts.source(component) else { continue };
                let pod = pods.entry(component).or_insert_with(|| source.pod.clone());
                let settings = manifest::settings(pod, &edit);
                let Ok(new) = edited(pod, &edit) else { continue };
                *pod = new;
                for setting in settings {
                    let shared = self.share(desired, pod, component, &setting, others);
                    let decided = shared.as_ref().map_or(&setting, |it| &it.setting);
                    if shared.is_some() || setting.flag() != Some(ENCRYPTION) {
                        all.retain(|it| it.component != component || !decided.covers(&it.setting));
                    }
                    all.extend(shared.map(|mut shared| {
                        let flag = shared.setting.flag().unwrap_or_default();
                        // Without `stored`, entries may come from the inventory, so keep all.
                        shared
                            .defaults
                            .retain(|it| stored.is_none() || is_kubeadms_entry(flag, it));
                        shared
                    }));
                }
            }
        }
        let works = |it: &&SharedSetting| {
            it.setting.flag() == Some(ENCRYPTION)
                || !self.needs_other_probes(it) && self.is_mounted(it, &all, others, stored)
        };
        let mut all: Vec<_> = all.iter().filter(works).cloned().collect();
        all.sort_by_cached_key(|shared| self.rank(shared, stored));
        all
    }

    /// Sorts by name, and a list's entries in their stored order, or else in the manifest's.
    /// Declaring a change again moves it after the others, and that alone must not change the
    /// result.
    fn rank(&self, shared: &SharedSetting, stored: Option<&Configuration>) -> impl Ord + use<> {
        let SharedSetting { component, setting, .. } = shared;
        let position = |flags: Option<Flags>| {
            let flags = flags.filter(|_| setting.entry().is_some())?;
            let lists = flags.effective(setting.flag()?);
            let mut entries = lists.iter().flat_map(|flag| flag.entries());
            entries.position(|entry| entry_value(setting, entry).is_some())
        };
        (
            *component,
            setting.flag().map_or_else(|| setting.to_string(), Into::into),
            setting.entry().is_some(),
            position(stored.map(|it| it.flags(*component))).unwrap_or(usize::MAX),
            position(self.pods.get(component).map(|(pod, _)| pod.flags(*component))),
            setting.entry().map(str::to_owned),
        )
    }

    /// A ClusterConfiguration has no place for probes, and kubeadm's own would fail.
    fn needs_other_probes(&self, shared: &SharedSetting) -> bool {
        let mut decided = self.pods.get(&shared.component).into_iter().flat_map(|(_, all)| all);
        shared.setting.flag().is_some_and(|flag| PROBE_FLAGS.contains(&flag))
            && decided.any(|setting| matches!(setting.field(), Some(Field::Probe(_))))
    }

    /// Whether kubeadm will mount each path that a flag names. The component needs that to start.
    fn is_mounted(
        &self,
        shared: &SharedSetting,
        all: &[SharedSetting],
        others: &[DesiredChange],
        stored: Option<&Configuration>,
    ) -> bool {
        let component = shared.component;
        let Some((pod, _)) = self.pods.get(&component) else { return true };
        mounts_under(pod, component, &shared.values).into_iter().all(|mount| {
            let volume = Setting::Field(Field::Volume(mount.name.clone()));
            let is_made = |it: &DesiredChange| {
                it.footprint
                    .setting(component, &volume)
                    .is_some_and(|decided| !decided.was_already_set)
            };
            let is_kubeadms = |stored: &Configuration| stored.mounts(component, &mount.name);
            all.iter().any(|it| it.component == component && it.setting == volume)
                || !self.changes.iter().copied().chain(others).any(is_made)
                    && stored.is_none_or(is_kubeadms)
        })
    }

    fn share(
        &self,
        desired: &DesiredChange,
        pod: &Pod,
        component: Component,
        setting: &Setting,
        others: &[DesiredChange],
    ) -> Option<SharedSetting> {
        let part = |edit: &Edit| edit.part(|own| own == setting, |_| false);
        let unresolved = desired.change.edits.iter().find(|edit| edit.component == component);
        let is_alike = unresolved
            .map(part)
            .is_some_and(|it| !it.is_empty() && !it.uses_node_values())
            && desired.peer_footprints.iter().all(|footprint| footprint.has(component, setting));
        let (setting, values) = as_shared(pod, component, setting).filter(|_| is_alike)?;
        let defaults = match setting {
            Setting::Member { .. } | Setting::Key { .. } => original_entries(
                pod,
                component,
                &setting,
                self.changes.iter().copied().chain(others),
            ),
            _ => Vec::new(),
        };
        let is_plain = |value: &String| !has_placeholder(value);
        let is_fit = values.iter().all(is_plain)
            && defaults.iter().all(|it| is_plain(it) && !names_master(it, &self.facts.node))
            && is_public(pod, component, &setting);
        is_fit.then_some(SharedSetting { component, setting, values, defaults })
    }
}

/// A setting in the form that a ClusterConfiguration has for it, if there is one.
fn as_shared(pod: &Pod, component: Component, setting: &Setting) -> Option<(Setting, Vec<String>)> {
    let values = values_as_written(pod, component, setting);
    match (setting, setting.field()) {
        // kubeadm sorts the values of a repeated flag.
        (Setting::Repeated(_), _) if values.len() > 1 => None,
        (Setting::Flag(name) | Setting::Repeated(name), _) => {
            Some((Setting::Flag(name.clone()), values))
        }
        (_, None) => (!takes_one_entry(setting.flag()?)).then(|| (setting.clone(), values)),
        (_, Some(Field::Env(_))) => Some((setting.clone(), values)),
        (_, Some(Field::Mount(_) | Field::Volume(_))) if component != Component::Etcd => {
            let mut mounts = pod.container(component)?.mounts.iter();
            let mount = mounts.find(|mount| match setting.field() {
                Some(Field::Mount(at)) => mount.mount_path == *at,
                other => other == Some(&Field::Volume(mount.name.clone())),
            })?;
            let volume = Field::Volume(mount.name.clone());
            let host: &Value = &pod.field(component, &volume)?["hostPath"];
            let (path, at) = (&host["path"], &mount.mount_path);
            let mut item = json!({"hostPath": path, "mountPath": at, "name": mount.name});
            if let Some(kind) = host["type"].as_str().filter(|kind| !kind.is_empty()) {
                item["pathType"] = kind.into();
            }
            if mount.is_read_only() {
                item["readOnly"] = true.into();
            }
            Some((Setting::Field(volume), vec![item.to_string()]))
        }
        _ => None,
    }
}

/// The entries that a list flag would have without any of `changes`.
fn original_entries<'a>(
    pod: &Pod,
    component: Component,
    setting: &Setting,
    changes: impl Iterator<Item = &'a DesiredChange>,
) -> Vec<String> {
    let flags = pod.flags(component);
    let occurrences = flags.effective(setting.flag().unwrap_or_default());
    let entries = occurrences.iter().flat_map(|flag| flag.entries()).filter(|it| !it.is_empty());
    let mut entries: Vec<String> = entries.map(Into::into).collect();
    for decided in changes.flat_map(|desired| &desired.footprint.settings) {
        if decided.component == component
            && decided.setting.flag() == setting.flag()
            && decided.setting.entry().is_some()
        {
            let original = decided.original.clone().unwrap_or_default();
            configuration::set_entry(&mut entries, &decided.setting, &original);
        }
    }
    entries
}

/// Whether kubeadm itself puts this entry in the list. Any other entry is a manual edit, which must
/// not spread to the other masters.
fn is_kubeadms_entry(flag: &str, entry: &str) -> bool {
    match flag {
        "enable-admission-plugins" => entry == "NodeRestriction",
        "controllers" => ["*", "bootstrapsigner", "tokencleaner"].contains(&entry),
        "feature-gates" => entry.starts_with("InitialCorruptCheck="),
        flag => !["disable-admission-plugins", "runtime-config"].contains(&flag),
    }
}
