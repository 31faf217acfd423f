//! Changes in kubeadm's own terms, so that it keeps them when it writes the manifests again.

use std::collections::BTreeMap;

use indexmap::IndexSet;
use serde_json::{Value, json};

use super::{Current, Error, Facts, mask};
use crate::change::flags::{APPENDING, FEATURE_GATES};
use crate::change::{Change, Component, Field, Setting};
use crate::manifest::{self, Pod};

/// Each edited component's pod with the changes made, and what they decide in it.
pub struct Export(BTreeMap<Component, (Pod, IndexSet<Setting>)>);

impl Export {
    pub fn new(changes: &[&Change], facts: &Facts) -> Result<Self, Error> {
        let (mut pods, mut texts) = (BTreeMap::new(), BTreeMap::new());
        for change in changes {
            for edit in Current::Master(facts).resolve(change)?.edits {
                if edit.if_present && facts.surely_lacks(edit.component) {
                    continue;
                }
                let source = facts.source(edit.component)?;
                let blame = |error| Error::Edit { path: source.path.clone(), source: error };
                let text = texts.entry(edit.component).or_insert_with(|| source.text.clone());
                let (pod, settings) = pods
                    .entry(edit.component)
                    .or_insert_with(|| (source.pod.clone(), IndexSet::new()));
                settings.extend(manifest::settings(pod, &edit));
                *text = manifest::edit(text, &[edit]).map_err(blame)?;
                *pod = Pod::parse(text).map_err(blame)?;
            }
        }
        Ok(Self(pods))
    }

    /// Takes out each setting that may hold a secret, and names them.
    pub fn withhold_secrets(&mut self) -> Vec<String> {
        let mut withheld = Vec::new();
        for (&component, (pod, settings)) in &mut self.0 {
            settings.retain(|setting| {
                // One entry of a list may be exported with all the others.
                let whole = setting.flag().map_or(setting.clone(), |f| Setting::Flag(f.into()));
                let public = mask::is_public(&whole.to_string(), &pod.read(component, &whole));
                withheld.extend((!public).then(|| format!("{setting} of {component}")));
                public
            });
        }
        withheld
    }

    /// The part of a ClusterConfiguration to merge into the cluster's, and what it cannot say.
    pub fn configuration(&self, minor: u64) -> (Value, Vec<String>) {
        let api = match minor {
            ..22 => "v1beta2",
            22..31 => "v1beta3",
            31.. => "v1beta4",
        };
        let mut document =
            json!({"apiVersion": format!("kubeadm.k8s.io/{api}"), "kind": "ClusterConfiguration"});
        let mut omitted = Vec::new();
        for (&component, (pod, settings)) in &self.0 {
            let mut section = json!({});
            let mut omit = |what: String| omitted.push(format!("{what} of {component}"));
            let flags = pod.flags(component);
            for name in settings.iter().filter_map(Setting::flag).collect::<IndexSet<_>>() {
                let values: Vec<_> =
                    flags.effective(name).iter().map(|flag| flag.value.as_str()).collect();
                match (&values[..], minor) {
                    ([], _) => omit(format!("the removal of --{name}")),
                    (_, 31..) => values.iter().for_each(|value| {
                        push(&mut section["extraArgs"], json!({"name": name, "value": value}))
                    }),
                    ([_, _, ..], _) if crate::change::flags::holds_one_entry(name) => {
                        omit(format!("the repeats of --{name}"))
                    }
                    _ => section["extraArgs"][name] = values.join(",").into(),
                }
            }
            for field in settings.iter().filter_map(Setting::field) {
                match (field, pod.field(component, field)) {
                    (Field::Env(_), Some(variable)) if minor >= 31 => {
                        push(&mut section["extraEnvs"], variable.clone())
                    }
                    (Field::Volume(_), Some(_)) if component != Component::Etcd => {}
                    (Field::Mount(_), Some(mount)) if component != Component::Etcd => {
                        let name = mount["name"].as_str().unwrap_or_default();
                        let host = &pod
                            .field(component, &Field::Volume(name.into()))
                            .unwrap_or(&Value::Null)["hostPath"];
                        push(
                            &mut section["extraVolumes"],
                            json!({
                                "name": name,
                                "hostPath": host["path"],
                                "mountPath": mount["mountPath"],
                                "readOnly": mount["readOnly"] == true,
                                "pathType": host["type"].as_str().unwrap_or_default(),
                            }),
                        );
                    }
                    (_, Some(_)) => omit(field.to_string()),
                    (_, None) => omit(format!("the removal of {field}")),
                }
            }
            match component {
                _ if section == json!({}) => {}
                Component::Etcd => document["etcd"]["local"] = section,
                Component::Apiserver => document["apiServer"] = section,
                Component::ControllerManager => document["controllerManager"] = section,
                Component::Scheduler => document["scheduler"] = section,
            }
        }
        (document, omitted)
    }

    pub fn is_patch(file: &str) -> bool {
        let kind = Component::ALL.iter().find_map(|component| file.strip_prefix(component.name()));
        matches!(kind, Some("-quorate+json.json" | "-quorate+strategic.json"))
    }

    /// Patches by file name, and what they cannot say. A patch can only add to a command line.
    pub fn patches(&self) -> (BTreeMap<String, Value>, Vec<String>) {
        let (mut files, mut omitted) = (BTreeMap::new(), Vec::new());
        for (&component, (pod, settings)) in &self.0 {
            let (mut appends, mut merge, mut container) = (Value::Null, Value::Null, Value::Null);
            for setting in settings {
                if let Some(field) = setting.field() {
                    merge_field(&mut merge, &mut container, field, pod.field(component, field));
                    continue;
                }
                match appended(pod, component, setting) {
                    Some(arguments) => arguments.iter().for_each(|argument| {
                        let operation = json!({
                            "op": "add",
                            "path": "/spec/containers/0/command/-",
                            "value": argument,
                        });
                        if !appends.as_array().is_some_and(|known| known.contains(&operation)) {
                            push(&mut appends, operation);
                        }
                    }),
                    None => omitted.push(format!("{setting} of {component}")),
                }
            }
            if !container.is_null() {
                container["name"] = component.name().into();
                merge["spec"]["containers"] = json!([container]);
            }
            let patches = [("json", appends), ("strategic", merge)]
                .into_iter()
                .filter(|(_, patch)| !patch.is_null());
            files.extend(
                patches.map(|(kind, patch)| (format!("{component}-quorate+{kind}.json"), patch)),
            );
        }
        (files, omitted)
    }
}

/// The arguments that bring a setting about when they follow kubeadm's own, if any do.
fn appended(pod: &Pod, component: Component, setting: &Setting) -> Option<Vec<String>> {
    /// kubeadm gives these values of its own, to which a second occurrence would only add.
    const KUBEADMS: [&str; 9] = [
        "authorization-mode",
        "controllers",
        "enable-admission-plugins",
        "etcd-servers",
        "kubelet-preferred-address-types",
        "requestheader-allowed-names",
        "requestheader-group-headers",
        "service-account-issuer",
        "service-account-key-file",
    ];
    let (name, values) = (setting.flag()?, pod.read(component, setting));
    let value = values.last()?;
    Some(match setting {
        Setting::Gate(gate) => vec![format!("--{FEATURE_GATES}={gate}={value}")],
        Setting::Member { member, .. } if APPENDING.contains(&name) => {
            vec![format!("--{name}={member}")]
        }
        Setting::Key { key, .. } if APPENDING.contains(&name) => {
            vec![format!("--{name}={key}={value}")]
        }
        Setting::Member { .. } | Setting::Key { .. } => {
            vec![format!("--{name}={}", pod.flags(component).last(name)?)]
        }
        _ if KUBEADMS.contains(&name) => return None,
        _ => values.iter().map(|value| format!("--{name}={value}")).collect(),
    })
}

fn merge_field(pod: &mut Value, container: &mut Value, field: &Field, value: Option<&Value>) {
    let item = |key: &str, name: &str| {
        value.cloned().unwrap_or_else(|| json!({key: name, "$patch": "delete"}))
    };
    match field {
        Field::Image => container["image"] = json!(value),
        Field::Env(name) => push(&mut container["env"], item("name", name)),
        Field::Mount(path) => push(&mut container["volumeMounts"], item("mountPath", path)),
        Field::Volume(name) => push(&mut pod["spec"]["volumes"], item("name", name)),
        Field::Request(name) => container["resources"]["requests"][name] = json!(value),
        Field::Limit(name) => container["resources"]["limits"][name] = json!(value),
        Field::Label(key) => pod["metadata"]["labels"][key] = json!(value),
        Field::Annotation(key) => pod["metadata"]["annotations"][key] = json!(value),
        Field::Probe(kind) => {
            let probe = &mut container[format!("{kind}Probe")];
            *probe = json!(value);
            // A merge would leave kubeadm's handler beside another.
            for handler in ["httpGet", "tcpSocket", "exec"].into_iter().filter(|_| value.is_some())
            {
                probe[handler] = probe[handler].take();
            }
        }
    }
}

fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}
