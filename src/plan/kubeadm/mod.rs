//! Changes in kubeadm's own terms, so that it keeps them when it writes the manifests again.

mod configuration;
mod kubespray;
mod patches;
mod shared;

use std::collections::BTreeMap;

use indexmap::IndexSet;
use semver::Version;
use serde_json::Value;

use super::desired::{DesiredChange, edited, final_edits};
use super::{Error, Facts, mask};
use crate::change::{Component, Field, Setting};
use crate::manifest::{self, Mount, Pod};
pub use configuration::{Configuration, OwnedSetting};
pub use kubespray::inventory;
pub use patches::is_patch;
pub use shared::{SharedSetting, shared_settings};

/// The settings that a list of changes sets on this master, for export to an installer.
pub struct Export<'a> {
    facts: &'a Facts,
    changes: Vec<&'a DesiredChange>,
    /// Each edited component's pod with the changes applied, and the settings that they set.
    pods: BTreeMap<Component, (Pod, IndexSet<Setting>)>,
    /// The settings that are in a service's files or in a configuration file.
    outside_pods: IndexSet<(Component, Setting)>,
    /// The kubelet's configuration files, merged, with the changes applied.
    kubelet: Value,
}

impl DesiredChange {
    /// Whether the change should be exported to an installer: it must still apply after the next
    /// minor upgrade.
    pub fn survives_upgrade(&self, version: &Version) -> bool {
        let next = Version::new(version.major, version.minor + 1, 0);
        self.change.persists() && [version, &next].iter().all(|v| self.change.when.check(v).is_ok())
    }
}

/// The mounts that contain the paths in a flag's values.
fn mounts_under<'p>(pod: &'p Pod, component: Component, values: &[String]) -> Vec<&'p Mount> {
    let container = pod.container(component);
    paths_in(values).filter_map(|path| Some(container?.mount_containing(path)?.0)).collect()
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
        let (mut outside_pods, mut edited_services) = (IndexSet::new(), facts.clone());
        for (_, edit) in final_edits(changes.iter().copied(), facts) {
            let is_service = facts.pod(edit.component)?.is_service();
            let outside = edit
                .settings
                .keys()
                .filter(|it| it.config().is_some() || is_service && it.is_in_pod());
            outside_pods.extend(outside.map(|setting| (edit.component, setting.clone())));
            if is_service {
                edited_services.edit(&edit)?;
                continue;
            }
            let source = facts.source(edit.component)?;
            let (pod, settings) =
                pods.entry(edit.component).or_insert_with(|| (source.pod.clone(), IndexSet::new()));
            settings.extend(manifest::settings(pod, &edit));
            *pod = edited(pod, &edit)
                .map_err(|error| Error::Edit { path: source.path.clone(), source: error })?;
        }
        let kubelet =
            edited_services.service(Component::Kubelet).map(|it| it.launch.config_files.clone());
        Ok(Self { facts, changes, pods, outside_pods, kubelet: kubelet.unwrap_or_default() })
    }

    /// The names of the settings that are in no manifest.
    pub fn outside_pods(&self) -> Vec<String> {
        self.outside_pods
            .iter()
            .map(|(component, setting)| format!("{setting} of {component}"))
            .collect()
    }

    /// Removes the settings that `unwanted` selects, and returns their names.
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

    /// A flag in a patch needs its mount there too, unless kubeadm makes that from `stored`.
    pub fn add_mounts(&mut self, stored: &Configuration) {
        for (&component, (pod, settings)) in &mut self.pods {
            let flags = settings.iter().filter(|setting| setting.flag().is_some());
            let values = Vec::from_iter(flags.flat_map(|setting| pod.read(component, setting)));
            for mount in mounts_under(pod, component, &values) {
                let fields =
                    [Field::Volume(mount.name.clone()), Field::Mount(mount.mount_path.clone())];
                let is_kubeadms = stored.mounts(component, &mount.name);
                settings.extend(fields.into_iter().filter(|_| !is_kubeadms).map(Setting::Field));
            }
        }
    }

    /// An image in a patch would override the one that an upgrade installs.
    pub fn leave_out_images(&mut self) -> Vec<String> {
        self.leave_out(|_, setting, _| setting.field() == Some(&Field::Image))
    }

    pub fn withhold_secrets(&mut self) -> Vec<String> {
        self.leave_out(|component, setting, pod| !is_public(pod, component, setting))
    }
}

/// Checks the whole flag, because one entry of a list may be exported with all the others.
fn is_public(pod: &Pod, component: Component, setting: &Setting) -> bool {
    let whole = setting.flag().map_or(setting.clone(), |flag| Setting::Flag(flag.into()));
    mask::is_public(&whole.to_string(), &pod.read(component, &whole))
}
