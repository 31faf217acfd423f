//! Changes in kubeadm's own terms, so that it keeps them when it writes the manifests again.

mod configuration;
mod kubespray;
mod patches;

use std::collections::BTreeMap;

use indexmap::IndexSet;
use semver::Version;
use serde_json::{Value, json};

use super::desired::{DesiredChange, edited, final_edits};
use super::footprint::{names_master, written};
use super::{Error, Facts, mask};
use crate::change::flags::{entry_value, holds_one_entry};
use crate::change::{Component, Edit, Field, Setting};
use crate::manifest::{self, Mount, Pod, has_placeholder};
pub use configuration::{Configuration, Owned};
pub use kubespray::inventory;
pub use patches::is_patch;

/// It is never held back. An apiserver that cannot start is better than one that writes in clear.
const ENCRYPTION: &str = "encryption-provider-config";
/// The flags that decide whether a probe gets its answer.
const PROBED: [&str; 5] = [
    "anonymous-auth",
    "authentication-config",
    "bind-address",
    "listen-metrics-urls",
    "secure-port",
];

/// What some changes decide on this master.
pub struct Export<'a> {
    facts: &'a Facts,
    changes: Vec<&'a DesiredChange>,
    /// Each edited component's pod with the changes made, and what they decide in it.
    pods: BTreeMap<Component, (Pod, IndexSet<Setting>)>,
}

/// A setting that is the same on every master, and that a ClusterConfiguration can hold.
#[derive(Debug, Clone, PartialEq)]
pub struct Shared {
    pub component: Component,
    /// A flag or one of its entries, a variable, or a volume with its mount.
    pub setting: Setting,
    /// For the last two, an item of kubeadm's list, in JSON.
    pub values: Vec<String>,
    /// For an entry, what kubeadm itself puts in that list. An extra argument would replace that.
    pub defaults: Vec<String>,
}

impl DesiredChange {
    /// Whether an installer should be told of it. After an upgrade, it must still be wanted.
    pub fn outlasts(&self, version: &Version) -> bool {
        let next = Version::new(version.major, version.minor + 1, 0);
        self.change.persists() && [version, &next].iter().all(|v| self.change.when.check(v).is_ok())
    }
}

/// What the ConfigMap should have. A change whose manifest cannot be read keeps what it has there,
/// and holds no other back.
pub fn shared_of<'a>(
    changes: impl Iterator<Item = &'a DesiredChange>,
    others: &[DesiredChange],
    facts: &'a Facts,
    stored: Option<&Configuration>,
    owned: &[Owned],
) -> Result<Vec<Shared>, Error> {
    let (readable, broken): (Vec<_>, Vec<_>) =
        changes.partition(|desired| Export::new([*desired], facts).is_ok());
    let shared = Export::new(readable, facts)?.shared(others, stored);
    let stays = |it: &&Owned| {
        broken.iter().any(|desired| desired.footprint.has(it.component, &it.setting))
            && !shared
                .iter()
                .any(|new| new.component == it.component && new.setting.covers(&it.setting))
    };
    let kept =
        owned.iter().filter(stays).cloned().map(|Owned { component, setting, written, .. }| {
            Shared { component, setting, values: written, defaults: Vec::new() }
        });
    Ok(kept.chain(shared.iter().cloned()).collect())
}

/// The mounts that the paths among a flag's values are on.
fn mounts_under<'p>(pod: &'p Pod, component: Component, values: &[String]) -> Vec<&'p Mount> {
    let container = pod.container(component);
    paths_in(values).filter_map(|path| Some(container?.mount_over(path)?.0)).collect()
}

pub fn paths_in(values: &[String]) -> impl Iterator<Item = &str> {
    let parts = values.iter().flat_map(|value| value.split([',', ':']));
    parts.filter(|part| part.starts_with('/') && !part.starts_with("//"))
}

impl<'a> Export<'a> {
    pub fn new(
        changes: impl IntoIterator<Item = &'a DesiredChange>,
        facts: &'a Facts,
    ) -> Result<Self, Error> {
        let (changes, mut pods) = (Vec::from_iter(changes), BTreeMap::new());
        for desired in &changes {
            desired.resolve(facts)?;
        }
        for (_, edit) in final_edits(changes.iter().copied(), facts) {
            let source = facts.source(edit.component)?;
            let (pod, settings) =
                pods.entry(edit.component).or_insert_with(|| (source.pod.clone(), IndexSet::new()));
            settings.extend(manifest::settings(pod, &edit));
            *pod = edited(pod, &edit)
                .map_err(|error| Error::Edit { path: source.path.clone(), source: error })?;
        }
        Ok(Self { facts, changes, pods })
    }

    /// Takes out the settings that `unwanted` picks, and names them.
    pub fn leave_out(
        &mut self,
        unwanted: impl Fn(Component, &Setting, &Pod) -> bool,
    ) -> Vec<String> {
        let mut names = Vec::new();
        for (&component, (pod, settings)) in &mut self.pods {
            let taken = settings.extract_if(.., |setting| unwanted(component, setting, pod));
            names.extend(taken.map(|setting| format!("{setting} of {component}")));
        }
        names
    }

    /// A flag in a patch needs its mount there too, even one that was made by hand.
    pub fn add_mounts(&mut self) {
        for (&component, (pod, settings)) in &mut self.pods {
            let flags = settings.iter().filter(|setting| setting.flag().is_some());
            let values = Vec::from_iter(flags.flat_map(|setting| pod.read(component, setting)));
            for mount in mounts_under(pod, component, &values) {
                let fields =
                    [Field::Volume(mount.name.clone()), Field::Mount(mount.mount_path.clone())];
                let is_kubeadms = configuration::OWN_VOLUMES.contains(&&*mount.name);
                settings.extend(fields.into_iter().filter(|_| !is_kubeadms).map(Setting::Field));
            }
        }
    }

    /// In a patch, an image would outlast the upgrade.
    pub fn leave_out_images(&mut self) -> Vec<String> {
        self.leave_out(|_, setting, _| setting.field() == Some(&Field::Image))
    }

    pub fn withhold_secrets(&mut self) -> Vec<String> {
        self.leave_out(|component, setting, pod| !is_public(pod, component, setting))
    }

    /// Leaves only what `shared` does not bring about.
    pub fn leave_out_shared(&mut self, shared: &[Shared]) {
        self.leave_out(|component, setting, pod| {
            let own = as_shared(pod, component, setting);
            let last = shared.iter().rfind(|it| {
                it.component == component && own.as_ref().is_some_and(|(s, _)| it.setting == *s)
            });
            // A removal only ends an extra argument, and not one of kubeadm's own.
            last.zip(own).is_some_and(|(last, (_, values))| {
                last.values == values && (!values.is_empty() || setting.entry().is_some())
            })
        });
    }

    /// `others` are changes that are in force too, and must leave no trace. `stored` is
    /// what kubeadm will make the manifests from, if that is known.
    pub fn shared(&self, others: &[DesiredChange], stored: Option<&Configuration>) -> Vec<Shared> {
        let (mut all, mut pods) = (Vec::<Shared>::new(), BTreeMap::new());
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
                        // Elsewhere they may be the inventory's, and the export must be whole.
                        shared
                            .defaults
                            .retain(|it| stored.is_none() || is_kubeadms_entry(flag, it));
                        shared
                    }));
                }
            }
        }
        let works = |it: &&Shared| {
            it.setting.flag() == Some(ENCRYPTION)
                || !self.needs_other_probes(it) && self.is_mounted(it, &all, others, stored)
        };
        let mut all: Vec<_> = all.iter().filter(works).cloned().collect();
        all.sort_by_cached_key(|shared| self.rank(shared));
        all
    }

    /// By name, and a list's entries as the manifest has them. To declare a change again moves it
    /// behind the others, and that alone must alter nothing.
    fn rank(&self, Shared { component, setting, .. }: &Shared) -> impl Ord + use<> {
        let position = self.pods.get(component).zip(setting.entry()).map(|((pod, _), name)| {
            let flags = pod.flags(*component);
            let lists = flags.effective(setting.flag().unwrap_or_default());
            let mut entries = lists.iter().flat_map(|flag| flag.entries());
            (entries.position(|entry| entry_value(setting, entry).is_some()), name.to_owned())
        });
        (*component, setting.flag().map_or_else(|| setting.to_string(), Into::into), position)
    }

    /// A ClusterConfiguration has no place for probes, and kubeadm's own would fail.
    fn needs_other_probes(&self, shared: &Shared) -> bool {
        let mut decided = self.pods.get(&shared.component).into_iter().flat_map(|(_, all)| all);
        shared.setting.flag().is_some_and(|flag| PROBED.contains(&flag))
            && decided.any(|setting| matches!(setting.field(), Some(Field::Probe(_))))
    }

    /// Whether kubeadm will mount each path that a flag names. The component needs that to start.
    fn is_mounted(
        &self,
        shared: &Shared,
        all: &[Shared],
        others: &[DesiredChange],
        stored: Option<&Configuration>,
    ) -> bool {
        let component = shared.component;
        let Some((pod, _)) = self.pods.get(&component) else { return true };
        mounts_under(pod, component, &shared.values).into_iter().all(|mount| {
            let volume = Setting::Field(Field::Volume(mount.name.clone()));
            let is_made = |it: &DesiredChange| {
                it.footprint.setting(component, &volume).is_some_and(|decided| !decided.was_so)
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
    ) -> Option<Shared> {
        let part = |edit: &Edit| edit.part(|own| own == setting, |_| false);
        let unresolved = desired.change.edits.iter().find(|edit| edit.component == component);
        let is_alike = unresolved.map(part).is_some_and(|it| !it.is_empty() && !it.names_node())
            && desired.elsewhere.iter().all(|footprint| footprint.has(component, setting));
        let (setting, values) = as_shared(pod, component, setting).filter(|_| is_alike)?;
        let defaults = match setting {
            Setting::Member { .. } | Setting::Key { .. } => {
                own_entries(pod, component, &setting, self.changes.iter().copied().chain(others))
            }
            _ => Vec::new(),
        };
        let is_plain = |value: &String| !has_placeholder(value);
        let is_fit = values.iter().all(is_plain)
            && defaults.iter().all(|it| is_plain(it) && !names_master(it, &self.facts.node))
            && is_public(pod, component, &setting);
        is_fit.then_some(Shared { component, setting, values, defaults })
    }
}

/// One entry of a list may be exported with all the others.
fn is_public(pod: &Pod, component: Component, setting: &Setting) -> bool {
    let whole = setting.flag().map_or(setting.clone(), |flag| Setting::Flag(flag.into()));
    mask::is_public(&whole.to_string(), &pod.read(component, &whole))
}

/// A setting in the form that a ClusterConfiguration has for it, if there is one.
fn as_shared(pod: &Pod, component: Component, setting: &Setting) -> Option<(Setting, Vec<String>)> {
    let values = written(pod, component, setting);
    match (setting, setting.field()) {
        // kubeadm sorts the values of a repeated flag.
        (Setting::Repeated(_), _) if values.len() > 1 => None,
        (Setting::Flag(name) | Setting::Repeated(name), _) => {
            Some((Setting::Flag(name.clone()), values))
        }
        (_, None) => (!holds_one_entry(setting.flag()?)).then(|| (setting.clone(), values)),
        (_, Some(Field::Env(_))) => Some((setting.clone(), values)),
        (_, Some(Field::Mount(_) | Field::Volume(_))) if component != Component::Etcd => {
            let mut mounts = pod.container(component)?.mounts.iter();
            let mount = mounts.find(|mount| match setting.field() {
                Some(Field::Mount(at)) => mount.mount_path == *at,
                other => other == Some(&Field::Volume(mount.name.clone())),
            })?;
            let volume = Field::Volume(mount.name.clone());
            let host: &Value = &pod.field(component, &volume)?["hostPath"];
            let mut item = json!({"hostPath": host["path"], "mountPath": mount.mount_path, "name": mount.name});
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

/// The entries that a list would have without any of `changes`.
fn own_entries<'a>(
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

/// Anything else in such a list is somebody's edit, which must not spread to the other masters.
fn is_kubeadms_entry(flag: &str, entry: &str) -> bool {
    match flag {
        "enable-admission-plugins" => entry == "NodeRestriction",
        "controllers" => ["*", "bootstrapsigner", "tokencleaner"].contains(&entry),
        "feature-gates" => entry.starts_with("InitialCorruptCheck="),
        flag => !["disable-admission-plugins", "runtime-config"].contains(&flag),
    }
}
