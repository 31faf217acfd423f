//! How one pod differs from another, and the change that would make the second like the first.

use indexmap::IndexSet;

use super::footprint::{names_master, values_as_written};
use super::mask;
use super::settings::last_wins;
use crate::change::file::{EditFile, Text, VolumeFile};
use crate::change::flags::{FEATURE_GATES, entry_name, takes_one_entry};
use crate::change::{Component, Field, Flags, NodeValues, Setting, go_bool};
use crate::manifest::{Pod, is_expanded};

/// Flags that only record how each etcd member joined, and so may differ between masters.
pub const ETCD_BOOTSTRAP_FLAGS: [&str; 2] = ["initial-cluster", "initial-cluster-state"];

/// A command line's settings. Lists that changes edit by entry are taken apart.
pub fn settings_of(flags: &Flags) -> IndexSet<Setting> {
    let mut settings = IndexSet::new();
    for name in flags.names().filter(|name| !ETCD_BOOTSTRAP_FLAGS.contains(name)) {
        let entry = |entry: &str| {
            let (flag, key) =
                (name.to_owned(), entry_name(&Setting::Gate(String::new()), entry).to_owned());
            match name {
                FEATURE_GATES => Setting::Gate(key),
                "runtime-config" => Setting::Key { flag, key },
                _ if name.ends_with("-admission-plugins") => Setting::Member { flag, member: key },
                _ => Setting::Flag(flag),
            }
        };
        let entries = flags.effective(name).into_iter().flat_map(|flag| flag.entries());
        settings.extend(entries.map(entry).filter(|setting| setting.entry() != Some("")));
    }
    settings
}

/// A pod, and the master that it is on.
#[derive(Clone, Copy)]
pub struct PodOnNode<'a> {
    pub pod: &'a Pod,
    pub node: &'a NodeValues,
}

/// Values that differ only in naming their own master do not count.
pub fn differences(component: Component, model: PodOnNode, other: PodOnNode) -> IndexSet<Setting> {
    let all = |pod: &Pod| {
        let fields = pod.fields(component).into_iter().map(Setting::Field);
        settings_of(&pod.flags(component)).into_iter().chain(fields)
    };
    let differs = |setting: &Setting| {
        let read = |it: PodOnNode| {
            let mut values = last_wins(setting, it.pod.read(component, setting));
            if let Some(Field::Mount(at)) = setting.field() {
                let host = it.pod.container(component).and_then(|own| it.pod.host_path(own, at));
                values = Vec::from_iter(host.map(|path| path.display().to_string()));
            }
            let neutral =
                Vec::from_iter(values.iter().map(|value| it.node.replace_with_variables(value)));
            (values, neutral)
        };
        let (ours, theirs) = (read(model), read(other));
        ours.0 != theirs.0 && ours.1 != theirs.1
    };
    all(model.pod).chain(all(other.pod)).filter(differs).collect()
}

/// Adds to `edit` what gives every master the value that `model` has. Returns `false` if no edit
/// can express that, or if the value may be a secret.
pub fn copy_setting(
    edit: &mut EditFile,
    setting: &Setting,
    model: PodOnNode,
    others: &[NodeValues],
) -> bool {
    let (component, pod) = (edit.component, model.pod);
    let values = last_wins(setting, pod.read(component, setting));
    if !mask::is_public(&setting.to_string(), &values) || values.iter().any(|it| is_expanded(it)) {
        return false;
    }
    // A list of all the masters is the same on each.
    let neutral = |value: &String| match others.iter().any(|other| names_master(value, other)) {
        true => Text(value.clone()),
        false => Text(model.node.replace_with_variables(value)),
    };
    let (first, flags) = (values.first().map(neutral), &mut edit.flags);
    match setting.clone() {
        Setting::Flag(name) | Setting::Repeated(name) => match &values[..] {
            [] => flags.remove.push(name),
            [_, _, ..] if takes_one_entry(&name) => {
                _ = flags.repeat.insert(name, values.iter().map(neutral).collect())
            }
            _ => _ = flags.set.insert(name, Some(neutral(&values.join(",")))),
        },
        Setting::Gate(name) => {
            _ = edit.feature_gates.insert(name, values.first().and_then(|it| go_bool(it)))
        }
        Setting::Member { flag, member } => {
            let lists =
                if values.is_empty() { &mut flags.remove_members } else { &mut flags.add_members };
            lists.entry(flag).or_default().push(Text(member));
        }
        Setting::Key { flag, key } => _ = flags.keys.entry(flag).or_default().insert(key, first),
        Setting::Field(Field::Env(name)) => _ = edit.env.insert(name, first),
        Setting::Field(ref field @ (Field::Request(ref name) | Field::Limit(ref name))) => {
            let amounts = if matches!(field, Field::Limit(_)) {
                &mut edit.resources.limits
            } else {
                &mut edit.resources.requests
            };
            let amount = values_as_written(pod, component, setting).pop();
            amounts.insert(name.clone(), amount.map(|json| Text(json.trim_matches('"').into())));
        }
        Setting::Field(Field::Mount(at)) => {
            let Some(volume) = volume(pod, component, &at) else { return false };
            edit.volumes.push(volume);
        }
        Setting::Field(_) | Setting::Config(_) | Setting::Permissions(_) => return false,
    }
    true
}

fn volume(pod: &Pod, component: Component, at: &str) -> Option<VolumeFile> {
    let container = pod.container(component)?;
    let (mount, _) =
        container.mount_containing(at).filter(|(_, rest)| rest.as_os_str().is_empty())?;
    let path_type = pod.path_type(mount).and_then(|kind| serde_json::from_value(kind.into()).ok());
    Some(VolumeFile {
        name: mount.name.clone(),
        host_path: Some(pod.host_path(container, at)?.display().to_string()),
        mount_path: Some(at.into()),
        read_only: Some(mount.is_read_only()),
        path_type,
        absent: false,
    })
}
