//! Translates the volumes in a change into one pod's `volumeMounts` and `volumes`.

use std::path::Path;

use indexmap::IndexMap;
use serde_json::{Value, json};

use super::pod::normalise;
use super::{Container, Pod};
use crate::change::{Edit, Field, Volume};

/// Each field with its new value. `None` removes it.
pub type Fields = IndexMap<Field, Option<Value>>;
/// The field that conflicts with the change, and why.
pub type Conflict = (Field, String);

pub fn fields(pod: &Pod, container: &Container, edit: &Edit) -> Result<Fields, Conflict> {
    let mut fields = Fields::new();
    for (name, _) in edit.volumes.iter().filter(|(_, volume)| volume.is_none()) {
        let own = || container.mounts.iter().filter(|mount| mount.name == *name);
        fields.extend(own().map(|mount| (mount_at(&mount.mount_path), None)));
        if mounts_in(pod).filter(|mount| mount["name"] == *name).count() == own().count() {
            fields.insert(Field::Volume(name.clone()), None);
        }
    }
    for (name, volume) in &edit.volumes {
        let Some(volume) = volume else { continue };
        let place = mount_at(&volume.mount_path);
        let existing = match fields.get(&place) {
            Some(Some(_)) => {
                return Err((place, format!("two volumes would be at {}", volume.mount_path)));
            }
            Some(None) => None,
            None => pod.field(edit.component, &place),
        };
        let mut mount = json!({"name": name, "mountPath": volume.mount_path});
        if let Some(existing) = existing {
            refuse_other_mount(pod, container, name, volume, existing)
                .map_err(|why| (place.clone(), why))?;
            mount = existing.clone();
        }
        if let Some(read_only) = volume.read_only.filter(|on| *on || mount["readOnly"] == true) {
            mount["readOnly"] = read_only.into();
        }
        // A matching mount under another name is used as it is.
        if mount["name"] == *name {
            let field = Field::Volume(name.clone());
            let source = source(pod.field(edit.component, &field), name, volume);
            fields.insert(field.clone(), Some(source.map_err(|why| (field, why))?));
        }
        fields.insert(place, Some(mount));
    }
    Ok(fields)
}

fn mount_at(path: &str) -> Field {
    Field::Mount(normalise(path).to_string_lossy().into())
}

fn mounts_in(pod: &Pod) -> impl Iterator<Item = &Value> {
    let lists = ["containers", "initContainers"].map(|key| pod.document()["spec"][key].as_array());
    let containers = lists.into_iter().flatten().flatten();
    containers.filter_map(|container| container["volumeMounts"].as_array()).flatten()
}

fn refuse_other_mount(
    pod: &Pod,
    container: &Container,
    name: &str,
    wanted: &Volume,
    existing: &Value,
) -> Result<(), String> {
    let (at, other) = (&wanted.mount_path, existing["name"].as_str().unwrap_or_default());
    let difference = match pod.host_path(container, at) {
        Some(path) if path != Path::new(&wanted.host_path) => format!("from {}", path.display()),
        None => "not from a hostPath".into(),
        Some(_) if other == name || wanted.read_only != Some(existing["readOnly"] != true) => {
            return Ok(());
        }
        Some(_) => if wanted.read_only == Some(true) { "for writing" } else { "read-only" }.into(),
    };
    Err(format!(
        "volume {other} is already mounted at {at}, {difference}, and a second mount there would \
         make the pod invalid; match it, or remove it in the same change"
    ))
}

fn source(existing: Option<&Value>, name: &str, wanted: &Volume) -> Result<Value, String> {
    let new = || json!({"name": name, "hostPath": {"path": wanted.host_path}});
    let mut volume = existing.cloned().unwrap_or_else(new);
    if volume["hostPath"]["path"].as_str().map(normalise) != Some(normalise(&wanted.host_path)) {
        let path = &wanted.host_path;
        return Err(format!("the pod has a volume {name} that is not {path}; choose another name"));
    }
    if let Some(kind) = wanted.path_type {
        volume["hostPath"]["type"] = json!(kind);
    }
    Ok(volume)
}
