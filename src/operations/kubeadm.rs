//! Keeping kubeadm's ConfigMap and the patch directory in step with the changes in force.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::host::files;
use crate::observe::master::Master;
use crate::observe::proposal::refused;
use crate::plan::desired::DesiredChange;
use crate::plan::drift::{Drift, DriftStatus};
use crate::plan::kubeadm::{
    Configuration, Export, OwnedSetting, SharedSetting, is_patch, shared_settings,
};
use crate::plan::{Facts, FileEdit};
use crate::ports::Fs;
use crate::protocol::run::event::{Cause, Fault};
use crate::{cluster, manifest, yaml};

const KEY: &str = "ClusterConfiguration";
const ANNOTATION: &str = "quorate/owned";
const FORMAT: u32 = 1;

/// The annotation's value.
#[derive(Serialize, Deserialize)]
struct Ownership {
    format: u32,
    settings: Vec<OwnedSetting>,
}

/// The ConfigMap, as it was read and as it should be.
pub struct ConfigUpdate {
    /// Keeps the `resourceVersion` that was read, so the write fails after a concurrent update.
    map: Value,
    edit: FileEdit,
    owned: [Vec<OwnedSetting>; 2],
    pub stored: Configuration,
    /// What the ConfigMap has, once it is written.
    pub shared: Vec<SharedSetting>,
}

fn error(message: impl std::fmt::Display) -> Fault {
    Fault::refusal(format!("cannot edit the ConfigMap kubeadm-config: {message}"))
}

/// A permission error is a refusal, since retrying will not help.
fn refuse_if_denied(cause: cluster::Error) -> Fault {
    if matches!(cause, cluster::Error::Denied { .. }) { error(cause) } else { cause.into() }
}

/// Returns the configuration as text and parsed, and the settings that quorate has written there.
fn read(map: &Value) -> Result<(String, Configuration, Vec<OwnedSetting>), Fault> {
    let before =
        map["data"][KEY].as_str().ok_or_else(|| error(format!("it has no {KEY}")))?.to_owned();
    let old = Configuration(Value::Object(yaml::read(&before).map_err(error)?));
    let owned = match map["metadata"]["annotations"][ANNOTATION].as_str().map(serde_json::from_str)
    {
        None => Vec::new(),
        Some(Ok(Ownership { format: FORMAT, settings })) => settings,
        Some(_) => {
            return Err(error(format!(
                "its annotation {ANNOTATION} is damaged, or from a newer quorate"
            )));
        }
    };
    old.validate_structure().map_err(error)?;
    Ok((before, old, owned))
}

/// Notes in the verdicts each setting that the ConfigMap has lost, or that it could not be read.
pub async fn note_config_map_drift(
    master: &Master,
    changes: &[DesiredChange],
    verdicts: &mut [Drift],
    within: Duration,
) {
    if !master.profile().installer.kubeadm_config || changes.is_empty() {
        return;
    }
    let map = async { master.api().await?.kubeadm_config().await };
    match tokio::time::timeout(within, map).await {
        Ok(Ok(None)) => {}
        Ok(Ok(Some(map))) => compare(&map, changes, verdicts),
        _ => {
            let detail = "kubeadm-config could not be read from the API, so it was not compared";
            note_for_all(changes, verdicts, DriftStatus::Holds, detail);
        }
    }
}

fn note_for_all(
    changes: &[DesiredChange],
    verdicts: &mut [Drift],
    state: DriftStatus,
    detail: &str,
) {
    let is_kept = |it: &&DesiredChange| it.provenance.is_shared && it.change.persists();
    for verdict in verdicts.iter_mut().filter(|verdict| verdict.state != DriftStatus::Retired) {
        if changes.iter().filter(is_kept).any(|it| it.name() == verdict.change) {
            verdict.note(state, detail.into());
        }
    }
}

fn compare(map: &Value, changes: &[DesiredChange], verdicts: &mut [Drift]) {
    let (_, stored, owned) = match read(map) {
        Ok(all) => all,
        Err(_) if map["metadata"]["annotations"][ANNOTATION].is_null() => return,
        Err(fault) => return note_for_all(changes, verdicts, DriftStatus::Drifted, &fault.message),
    };
    for OwnedSetting { component, setting, .. } in stored.overwritten(&owned) {
        let from = changes.iter().rfind(|it| it.footprint.has(*component, setting));
        let is_it = |drift: &&mut Drift| from.is_some_and(|it| it.name() == drift.change);
        let Some(verdict) = verdicts.iter_mut().find(is_it) else { continue };
        if verdict.state != DriftStatus::Retired {
            let detail = format!("kubeadm-config has lost {setting} of {component}");
            verdict.note(DriftStatus::Drifted, detail);
        }
    }
}

fn has_same_items<T: PartialEq>(one: &[T], other: &[T]) -> bool {
    one.len() == other.len() && one.iter().all(|item| other.contains(item))
}

impl ConfigUpdate {
    /// `rolled_out` is the cluster's record, and `here` is every change on this master. Returns
    /// `None` if the manifests are not generated from kubeadm's ConfigMap.
    pub async fn plan(
        master: &Master,
        rolled_out: &[DesiredChange],
        here: &[DesiredChange],
        facts: &Facts,
    ) -> Result<Option<Self>, Fault> {
        if !master.profile().installer.kubeadm_config {
            return Ok(None);
        }
        let Some(map) = master.api().await?.kubeadm_config().await.map_err(refuse_if_denied)?
        else {
            return Ok(None);
        };
        let is_involved = map["metadata"]["annotations"][ANNOTATION].is_string();
        let version = facts.known_version().map_err(|why| Fault::new(Cause::Error, why))?;
        let lasting = rolled_out.iter().filter(|desired| desired.survives_upgrade(version));
        let (stored, owned) = read(&map).ok().map(|(_, stored, owned)| (stored, owned)).unzip();
        let others = [rolled_out, here].concat();
        let shared =
            shared_settings(lasting, &others, facts, stored.as_ref(), &owned.unwrap_or_default())
                .map_err(|error| refused(&error))?;
        let is_involved = is_involved || !shared.is_empty();
        Self::new(map, shared)
            .map(Some)
            .or_else(|fault| if is_involved { Err(fault) } else { Ok(None) })
    }

    fn new(mut map: Value, mut shared: Vec<SharedSetting>) -> Result<Self, Fault> {
        let (before, old, owned) = read(&map)?;
        shared.retain(|shared| old.can_hold(shared));
        let mut configuration = old.clone();
        let settings = configuration.update(&owned, &shared);
        let after = manifest::assign(&before, &configuration.differences(&old)).map_err(error)?;

        map["data"][KEY] = after.clone().into();
        let owned = [owned, settings.clone()];
        if settings.is_empty() {
            map["metadata"]["annotations"].as_object_mut().map(|all| all.remove(ANNOTATION));
        } else {
            let ownership = json!(Ownership { format: FORMAT, settings });
            map["metadata"]["annotations"][ANNOTATION] = ownership.to_string().into();
        }
        let edit = FileEdit { path: "configmap/kubeadm-config".into(), before, after };
        Ok(Self { map, edit, owned, stored: old, shared })
    }

    /// Adds to `apiServer.certSANs`, from which the certificate of a later master gets its names.
    pub async fn adding_names(master: &Master, names: &[String]) -> Result<Option<Self>, Fault> {
        let map = master.api().await?.kubeadm_config().await.map_err(refuse_if_denied)?;
        map.map(|map| Self::with_names(map, names)).transpose()
    }

    fn with_names(mut map: Value, names: &[String]) -> Result<Self, Fault> {
        let (before, stored, owned) = read(&map)?;
        let mut new = stored.clone();
        for name in names.iter().map(|name| json!(name)) {
            let list = &mut new.0["apiServer"]["certSANs"];
            match list {
                Value::Null => *list = json!([name]),
                Value::Array(all) if all.contains(&name) => {}
                Value::Array(all) => all.push(name),
                _ => return Err(error("its apiServer.certSANs is not a list")),
            }
        }
        let after = manifest::assign(&before, &new.differences(&stored)).map_err(error)?;
        map["data"][KEY] = after.clone().into();
        let edit = FileEdit { path: "configmap/kubeadm-config".into(), before, after };
        Ok(Self { map, edit, owned: [owned.clone(), owned], stored, shared: Vec::new() })
    }

    pub fn is_needed(&self) -> bool {
        self.edit.before != self.edit.after || !has_same_items(&self.owned[0], &self.owned[1])
    }

    /// Whether the desired settings have changed since quorate last wrote the ConfigMap.
    pub fn is_outdated(&self) -> bool {
        let [old, new] = self.owned.each_ref().map(|all| {
            Vec::from_iter(all.iter().map(|it| (it.component, &it.setting, &it.written)))
        });
        !has_same_items(&old, &new)
    }

    pub fn diff(&self) -> String {
        self.edit.masked_diff()
    }

    /// Returns `false` if somebody has updated the ConfigMap since it was read.
    pub async fn write(&self, master: &Master, dry_run: bool) -> Result<bool, Fault> {
        Ok(!self.is_needed()
            || master
                .api()
                .await?
                .replace_kubeadm_config(&self.map, dry_run)
                .await
                .map_err(refuse_if_denied)?)
    }
}

/// The patches, by file name, for every setting that the ConfigMap does not cover.
pub fn patches<'a>(
    changes: impl IntoIterator<Item = &'a DesiredChange>,
    config: Option<&ConfigUpdate>,
    facts: &'a Facts,
) -> Result<BTreeMap<String, Value>, Fault> {
    let mut export = Export::new(changes, facts).map_err(|error| refused(&error))?;
    export.add_mounts(config.map_or(&Configuration::default(), |config| &config.stored));
    export.leave_out_shared(config.map_or(&[], |config| &config.shared));
    export.leave_out_images();
    Ok(export.patches().0)
}

/// Skips files that are already correct. Returns the paths that it wrote.
pub fn write_patches(
    fs: &dyn Fs,
    folder: &Path,
    patches: &BTreeMap<String, Value>,
) -> Result<Vec<PathBuf>, Fault> {
    let mut written = Vec::new();
    for (name, patch) in patches {
        let (path, text) = (folder.join(name), format!("{patch:#}\n"));
        if files::read_if_present(fs, &path)?.as_ref() != Some(&text) {
            files::create_directory(fs, folder, 0o700)?;
            files::create(fs, &path, text, 0o600)?;
            written.push(path);
        }
    }
    Ok(written)
}

/// A stale patch would bring back a reverted change. Returns the paths that it removed.
pub fn remove_other_patches(
    fs: &dyn Fs,
    folder: &Path,
    patches: &BTreeMap<String, Value>,
) -> Result<Vec<PathBuf>, Fault> {
    let mut old = files::list(fs, folder)?;
    old.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        is_patch(&name) && !patches.contains_key(&*name)
    });
    old.iter().try_for_each(|path| files::remove(fs, path))?;
    Ok(old)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::{Component, Setting};

    fn map(text: &str) -> Value {
        json!({"metadata": {"resourceVersion": "7"}, "data": {KEY: text}})
    }

    fn shared(setting: &str, value: &str, defaults: &[&str]) -> SharedSetting {
        SharedSetting {
            component: Component::Apiserver,
            setting: Setting::try_from(setting.to_owned()).unwrap(),
            values: Vec::from_iter((!value.is_empty()).then(|| value.into())),
            defaults: defaults.iter().map(ToString::to_string).collect(),
        }
    }

    fn wanted() -> Vec<SharedSetting> {
        vec![
            shared("--v", "3", &[]),
            shared("gate:A", "true", &[]),
            shared("member:enable-admission-plugins=Pull", "true", &["NodeRestriction"]),
            shared("volume:a", r#"{"hostPath":"/a","mountPath":"/a","name":"a"}"#, &[]),
        ]
    }

    fn arguments(update: &ConfigUpdate) -> String {
        let flags =
            Configuration(yaml::read(&update.edit.after).unwrap()).flags(Component::Apiserver);
        crate::list(flags.all().iter().map(|flag| format!("{}={}", flag.name, flag.value)))
    }

    #[test]
    fn each_api_version_is_written_in_its_own_format_and_reverts_to_the_original_bytes() {
        for (text, written) in [
            ("apiServer: {}\napiVersion: kubeadm.k8s.io/v1beta4\n", "- name: v\n"),
            (
                "apiServer:\n  extraArgs:\n    v: \"1\" # why\napiVersion: kubeadm.k8s.io/v1beta3\n",
                "v: \"3\"",
            ),
        ] {
            let update = ConfigUpdate::new(map(text), wanted()).unwrap();
            assert!(update.edit.after.contains(written), "{}", update.edit.after);
            assert_eq!(
                arguments(&update),
                "v=3, feature-gates=A=true, enable-admission-plugins=NodeRestriction,Pull"
            );
            assert_eq!(update.map["metadata"]["resourceVersion"], "7");
            assert!(!ConfigUpdate::new(update.map.clone(), wanted()).unwrap().is_needed());
            let undone = ConfigUpdate::new(update.map, Vec::new()).unwrap();
            assert_eq!(undone.edit.after, text);
            assert!(undone.map["metadata"]["annotations"][ANNOTATION].is_null());
        }
    }

    #[test]
    fn a_name_joins_the_certificates_other_names_once() {
        let add = |map| ConfigUpdate::with_names(map, &["a.example".into(), "::1".into()]);
        for (text, before) in [
            ("kind: C\n", 0),
            ("apiServer: {}\n", 0),
            ("apiServer:\n  certSANs:\n  - old # why\n", 1),
        ] {
            let update = add(map(text)).unwrap();
            let after: Value = yaml::read(&update.edit.after).unwrap();
            assert_eq!(
                after["apiServer"]["certSANs"].as_array().unwrap()[before..],
                ["a.example", "::1"]
            );
            assert!(!add(update.map).unwrap().is_needed());
        }
        assert!(add(map("apiServer: {certSANs: old}\n")).is_err());
    }

    #[test]
    fn hand_edits_to_the_config_map_are_kept() {
        let text = "apiServer: {}\napiVersion: kubeadm.k8s.io/v1beta4\n";
        let mut edited = ConfigUpdate::new(map(text), wanted()).unwrap().map;
        let by_hand = edited["data"][KEY].as_str().unwrap().replace("A=true", "A=true,B=false");
        edited["data"][KEY] = by_hand.replace('3', "9").into();
        let (_, stored, owned) = read(&edited).unwrap();
        assert_eq!(crate::list(stored.overwritten(&owned).iter().map(|it| &it.setting)), "--v");
        assert!(!ConfigUpdate::new(edited.clone(), wanted()).unwrap().is_outdated());
        assert_eq!(
            arguments(&ConfigUpdate::new(edited, Vec::new()).unwrap()),
            "v=9, feature-gates=B=false"
        );
    }

    #[test]
    fn the_diff_shows_arguments_and_hides_variables() {
        let mut all = wanted();
        all.push(shared("env:ANY", r#"{"name":"ANY","value":"hunter2"}"#, &[]));
        let text =
            "apiServer: {extraArgs: [{name: x-token, value: hunter2}]}\napiVersion: v1beta4\n";
        let diff = ConfigUpdate::new(map(text), all).unwrap().diff();
        assert!(diff.contains("NodeRestriction,Pull") && !diff.contains("hunter2"), "{diff}");
    }

    #[test]
    fn a_list_is_seeded_once_and_never_with_the_value_of_a_reverted_change() {
        let text = "apiServer: {}\napiVersion: kubeadm.k8s.io/v1beta4\n";
        let entry = |defaults| shared("member:list=new", "true", defaults);
        let first = ConfigUpdate::new(map(text), vec![entry(&["own"])]).unwrap().map;
        assert!(!ConfigUpdate::new(first, vec![entry(&[])]).unwrap().is_needed());
        let both = vec![shared("--list", "gone", &[]), entry(&["own"])];
        let both = ConfigUpdate::new(map(text), both).unwrap().map;
        assert_eq!(
            arguments(&ConfigUpdate::new(both, vec![entry(&["own"])]).unwrap()),
            "list=own,new"
        );
    }

    #[test]
    fn a_damaged_configuration_counts_as_drift_only_if_quorate_has_written_to_it() {
        let change = crate::change::tests::change_of(Component::Apiserver, "flags: {set: {v: 3}}");
        let mut changes = crate::plan::tests::desired(&[&change]);
        changes[0].provenance.is_shared = true;
        let state = |map: &Value| {
            let mut verdicts = [Drift::new(&change.name, DriftStatus::Holds, String::new())];
            compare(map, &changes, &mut verdicts);
            verdicts[0].state
        };
        let mut written = ConfigUpdate::new(map("apiServer: {}\n"), wanted()).unwrap().map;
        assert_eq!([state(&written), state(&map("apiServer: [a]\n"))], [DriftStatus::Holds; 2]);
        written["data"][KEY] = "apiServer: [a]\n".into();
        assert_eq!(state(&written), DriftStatus::Drifted);
    }

    #[test]
    fn a_configuration_with_an_unexpected_structure_is_refused() {
        for text in ["- a\n", "apiServer: [a]\n", "etcd: x\n", "apiServer: {extraArgs: 3}\n"] {
            assert!(ConfigUpdate::new(map(text), wanted()).is_err(), "{text}");
        }
    }
}
