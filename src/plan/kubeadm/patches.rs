//! Patches that kubeadm applies to the manifests that it writes. A patch can only add to a command
//! line.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::Export;
use crate::change::flags::{ACCUMULATING_FLAGS, FEATURE_GATES};
use crate::change::{Component, Field, Setting};
use crate::manifest::Pod;

const KUBELET_PATCH: &str = "kubeletconfiguration-quorate+merge.json";
/// The first minor version whose kubeadm takes a patch for the kubelet.
const KUBELET_PATCHES_FROM: u64 = 25;

/// Whether a file's name is one that quorate gives.
pub fn is_patch(file: &str) -> bool {
    let kind =
        Component::CONTROL_PLANE.iter().find_map(|component| file.strip_prefix(component.name()));
    file == KUBELET_PATCH || matches!(kind, Some("-quorate+json.json" | "-quorate+strategic.json"))
}

impl Export<'_> {
    /// Returns the patches by file name, and the settings that they cannot express.
    pub fn patches(&self) -> (BTreeMap<String, Value>, Vec<String>) {
        let (mut files, mut omitted) = (BTreeMap::new(), Vec::new());
        for (&component, (pod, settings)) in &self.pods {
            let (mut appends, mut merge, mut container) = (Value::Null, Value::Null, Value::Null);
            for setting in settings {
                if let Some(field) = setting.field() {
                    merge_field(&mut merge, &mut container, field, pod.field(component, field));
                    continue;
                }
                let decided =
                    self.changes.iter().find_map(|it| it.footprint.setting(component, setting));
                let original = decided.and_then(|decided| decided.original.as_deref());
                let appended = appended(pod, component, setting).map(|all| {
                    all.into_iter().map(|argument| ("-".to_owned(), argument)).collect()
                });
                match appended.or_else(|| inserted_arguments(pod, component, setting, original?)) {
                    Some(arguments) => arguments.iter().for_each(|(place, argument)| {
                        let path = format!("/spec/containers/0/command/{place}");
                        let operation = json!({"op": "add", "path": path, "value": argument});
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
        files.extend(self.kubelet_patch().map(|patch| (KUBELET_PATCH.into(), patch)));
        (files, omitted)
    }

    /// Only for a kubelet with no drop-ins, since kubeadm leaves those alone.
    fn kubelet_patch(&self) -> Option<Value> {
        let is_needed = self.facts.version.as_ref().ok()?.minor >= KUBELET_PATCHES_FROM
            && self
                .facts
                .pod(Component::Kubelet)
                .ok()?
                .flags(Component::Kubelet)
                .last("config-dir")
                .is_none();
        let own =
            self.outside_pods.iter().filter(|(component, _)| *component == Component::Kubelet);
        let fields =
            own.filter_map(|(_, setting)| setting.config().filter(|it| it.is_in_main_config()));
        // A whole top-level field, because one eviction signal alone would turn off the others.
        let keys = fields.map(|field| field.path.first_key());
        let patch =
            serde_json::Map::from_iter(keys.map(|key| (key.into(), self.kubelet[key].clone())));
        (is_needed && !patch.is_empty()).then_some(patch.into())
    }
}

/// The arguments that produce a setting when appended after kubeadm's own, if that is possible.
fn appended(pod: &Pod, component: Component, setting: &Setting) -> Option<Vec<String>> {
    /// kubeadm sets these flags itself, and a second occurrence would add to its value, not replace
    /// it.
    const SET_BY_KUBEADM: [&str; 9] = [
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
        Setting::Member { member, .. } if ACCUMULATING_FLAGS.contains(&name) => {
            vec![format!("--{name}={member}")]
        }
        Setting::Key { key, .. } if ACCUMULATING_FLAGS.contains(&name) => {
            vec![format!("--{name}={key}={value}")]
        }
        Setting::Member { .. } | Setting::Key { .. } => {
            vec![format!("--{name}={}", pod.flags(component).last(name)?)]
        }
        _ if SET_BY_KUBEADM.contains(&name) => return None,
        _ => values.iter().map(|value| format!("--{name}={value}")).collect(),
    })
}

/// For a flag whose values accumulate: the arguments to insert before and after kubeadm's own, each
/// with its JSON Patch position.
fn inserted_arguments(
    pod: &Pod,
    component: Component,
    setting: &Setting,
    original: &[String],
) -> Option<Vec<(String, String)>> {
    let (name, values) = (setting.flag()?, pod.read(component, setting));
    let start = (0..values.len()).find(|at| values[*at..].starts_with(original))?;
    let before = values[..start].iter().zip(1..).map(|(value, at)| (at.to_string(), value));
    let after = values[start + original.len()..].iter().map(|value| ("-".into(), value));
    Some(before.chain(after).map(|(place, value)| (place, format!("--{name}={value}"))).collect())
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
