//! Editing kubeadm's ClusterConfiguration, in the version that it is stored in.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::SharedSetting;
use crate::change::flags::{entry_value, takes_one_entry};
use crate::change::{Component, Field, Flags, Setting};

/// A setting that quorate has written to the ClusterConfiguration. A list of these is stored in an
/// annotation of the ConfigMap (`docs/developers/formats.md`): a field may be added if it has a
/// default, and none may change.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OwnedSetting {
    pub component: Component,
    pub setting: Setting,
    pub original: Vec<String>,
    pub written: Vec<String>,
    /// This is a list flag filled with kubeadm's default entries, so that others can be added to
    /// it.
    #[serde(default, rename = "isSeed", skip_serializing_if = "std::ops::Not::not")]
    pub is_default_list: bool,
}

/// The volumes that kubeadm writes by itself, where the host has their directories.
const KUBEADM_VOLUMES: [&str; 13] = [
    "ca-certs",
    "etc-ca-certificates",
    "etc-pki",
    "etc-pki-ca-trust",
    "etc-pki-tls-certs",
    "etcd-certs",
    "etcd-certs-0",
    "etcd-data",
    "flexvolume-dir",
    "k8s-certs",
    "kubeconfig",
    "usr-local-share-ca-certificates",
    "usr-share-ca-certificates",
];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Configuration(pub Value);

impl Configuration {
    /// An empty configuration, in the API version that this minor version of kubeadm uses.
    pub fn new(minor: u64) -> Self {
        let api = match minor {
            ..22 => "v1beta2",
            22..31 => "v1beta3",
            31.. => "v1beta4",
        };
        Self(json!({"apiVersion": format!("kubeadm.k8s.io/{api}"), "kind": "ClusterConfiguration"}))
    }

    /// Before v1beta4, `extraArgs` is a map and there is no `extraEnvs`.
    fn has_lists(&self) -> bool {
        let version = self.0["apiVersion"].as_str().unwrap_or_default();
        !["v1beta1", "v1beta2", "v1beta3"].iter().any(|old| version.ends_with(old))
    }

    /// Rejects a configuration that kubeadm could not read either. Call it before editing.
    pub fn validate_structure(&self) -> Result<(), String> {
        for component in Component::CONTROL_PLANE {
            let (section, keys) = (self.section(component), path(component));
            let is_mapping = |value: &Value| value.is_object() || value.is_null();
            let is_list = |value: &Value| is_mapping(value) || value.is_array();
            if ![&self.0[keys[0]], section].into_iter().all(is_mapping)
                || !["extraArgs", "extraEnvs", "extraVolumes"]
                    .iter()
                    .all(|it| is_list(&section[it]))
            {
                return Err(format!(
                    "`{}` does not have the structure that kubeadm expects",
                    keys.join(".")
                ));
            }
        }
        Ok(())
    }

    pub fn can_hold(&self, shared: &SharedSetting) -> bool {
        (self.has_lists() || !matches!(shared.setting.field(), Some(Field::Env(_))))
            && (shared.component != Component::Etcd || self.0["etcd"]["external"].is_null())
    }

    /// Reverts what quorate wrote before, unless somebody has changed it since, and writes
    /// `wanted`.
    pub fn update(
        &mut self,
        owned: &[OwnedSetting],
        wanted: &[SharedSetting],
    ) -> Vec<OwnedSetting> {
        let mut draft = self.clone();
        for OwnedSetting { component, setting, original, written, .. } in owned.iter().rev() {
            if draft.read(*component, setting) == *written {
                draft.write(*component, setting, original);
            }
        }
        let mut now_owned = Vec::new();
        let mut own =
            |draft: &mut Self, component, setting: &Setting, written: &[String], is_seed| {
                let original = draft.read(component, setting);
                draft.write(component, setting, written);
                let (setting, written) = (setting.clone(), written.to_vec());
                now_owned.push(OwnedSetting {
                    component,
                    setting,
                    original,
                    written,
                    is_default_list: is_seed,
                });
            };
        for SharedSetting { component, setting, values, defaults } in
            wanted.iter().filter(|it| self.can_hold(it))
        {
            let whole = whole_flag(setting);
            // Keep the defaults that the first master wrote, or the masters would keep overwriting
            // them.
            let seeds = owned.iter().filter(|it| it.is_default_list && setting.entry().is_some());
            let mut earlier =
                seeds.filter(|it| (it.component, &it.setting) == (*component, &whole));
            let fresh = (!defaults.is_empty()).then(|| vec![defaults.join(",")]);
            if let Some(seed) = earlier.next().map(|it| it.written.clone()).or(fresh)
                && draft.read(*component, &whole).is_empty()
            {
                own(&mut draft, *component, &whole, &seed, true);
            }
            own(&mut draft, *component, setting, values, false);
        }
        // Copy from the draft, so that unchanged settings keep their position.
        for OwnedSetting { component, setting, .. } in owned.iter().chain(&now_owned) {
            self.write(
                *component,
                &whole_flag(setting),
                &draft.read(*component, &whole_flag(setting)),
            );
        }
        now_owned
    }

    /// What quorate has written here, and somebody has changed since.
    pub fn overwritten<'a>(&self, owned: &'a [OwnedSetting]) -> Vec<&'a OwnedSetting> {
        let is_lost = |(index, it): &(usize, &OwnedSetting)| {
            let is_over = |later: &OwnedSetting| {
                later.component == it.component && later.setting.overlaps(&it.setting)
            };
            !owned[index + 1..].iter().any(is_over)
                && self.read(it.component, &it.setting) != it.written
        };
        owned.iter().enumerate().filter(is_lost).map(|(_, it)| it).collect()
    }

    /// Whether kubeadm gives the component a volume of this name.
    pub fn mounts(&self, component: Component, volume: &str) -> bool {
        KUBEADM_VOLUMES.contains(&volume)
            || self.items(component, "extraVolumes").iter().any(|item| item["name"] == volume)
    }

    /// The extra arguments, as a command line.
    pub fn flags(&self, component: Component) -> Flags {
        let argument = |item: Value| {
            format!("--{}={}", item["name"].as_str().unwrap_or_default(), text(&item["value"]))
        };
        Flags::parse(&Vec::from_iter(self.items(component, "extraArgs").into_iter().map(argument)))
    }

    pub fn section(&self, component: Component) -> &Value {
        path(component).iter().fold(&self.0, |value, key| &value[key])
    }

    /// The items of a list, or the entries of a map as items with `name` and `value`.
    fn items(&self, component: Component, list: &str) -> Vec<Value> {
        match &self.section(component)[list] {
            Value::Object(map) => map.iter().map(|(k, v)| json!({"name": k, "value": v})).collect(),
            other => other.as_array().cloned().unwrap_or_default(),
        }
    }

    fn read(&self, component: Component, setting: &Setting) -> Vec<String> {
        let (list, name) = list_and_name(setting);
        let named = self.items(component, list).into_iter().filter(|item| item["name"] == name);
        let sorted = |mut item: Value| {
            item.sort_all_objects();
            item.to_string()
        };
        match setting.field() {
            Some(_) => named.map(sorted).collect(),
            None => self.flags(component).read(setting),
        }
    }

    fn write(&mut self, component: Component, setting: &Setting, values: &[String]) {
        if self.read(component, setting) == values {
            return;
        }
        let ((list, name), mut values) = (list_and_name(setting), values.to_vec());
        if setting.entry().is_some() {
            let old = self.read(component, &whole_flag(setting));
            let most = if takes_one_entry(name) { 1 } else { usize::MAX };
            let entries = old.iter().flat_map(|value| value.splitn(most, ','));
            let mut entries = entries.filter(|it| !it.is_empty()).map(Into::into).collect();
            set_entry(&mut entries, setting, &values);
            values = Vec::from_iter((!entries.is_empty()).then(|| entries.join(",")));
        }
        let new = values.iter().map(|value| match setting.field() {
            Some(_) => serde_json::from_str(value).unwrap_or_default(),
            None => json!({"name": name, "value": value}),
        });
        let mut items = self.items(component, list);
        let at = items.iter().position(|item| item["name"] == name).unwrap_or(items.len());
        items.retain(|item| item["name"] != name);
        items.splice(at..at, new);

        let is_map = list == "extraArgs" && !self.has_lists();
        let section = path(component).iter().fold(&mut self.0, |value, key| &mut value[key]);
        let pair = |item: &Value| (text(&item["name"]), item["value"].clone());
        section[list] = if is_map { items.iter().map(pair).collect() } else { json!(items) };
        if let Some(section) = section.as_object_mut().filter(|_| items.is_empty()) {
            section.shift_remove(list);
        }
    }

    /// Each component's part that differs from `old`, with the keys that lead to it.
    pub fn differences(&self, old: &Self) -> Vec<(&'static [&'static str], Value)> {
        let changed = Component::CONTROL_PLANE.into_iter();
        let changed = changed.filter(|c| self.section(*c) != old.section(*c));
        changed.map(|component| (path(component), self.section(component).clone())).collect()
    }
}

pub(super) fn set_entry(entries: &mut Vec<String>, setting: &Setting, values: &[String]) {
    let is_it = |entry: &String| entry_value(setting, entry).is_some();
    let at = entries.iter().position(is_it).unwrap_or(entries.len());
    entries.retain(|entry| !is_it(entry));
    let name = setting.entry().unwrap_or_default();
    let new = values.first().map(|value| match setting {
        Setting::Member { .. } => name.into(),
        _ => format!("{name}={value}"),
    });
    entries.splice(at..at, new);
}

fn whole_flag(setting: &Setting) -> Setting {
    setting.flag().map_or(setting.clone(), |flag| Setting::Flag(flag.into()))
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

fn path(component: Component) -> &'static [&'static str] {
    match component {
        Component::Etcd => &["etcd", "local"],
        Component::Apiserver => &["apiServer"],
        Component::ControllerManager => &["controllerManager"],
        Component::Scheduler => &["scheduler"],
        Component::Kubelet => &["kubelet"],
    }
}

/// The list that has a setting, and its name there.
fn list_and_name(setting: &Setting) -> (&'static str, &str) {
    match setting.field() {
        Some(Field::Env(name)) => ("extraEnvs", name),
        Some(Field::Volume(name)) => ("extraVolumes", name),
        _ => ("extraArgs", setting.flag().unwrap_or_default()),
    }
}
