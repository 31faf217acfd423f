//! The fields of a pod other than its command line: locating, comparing and writing them.

use serde_json::{Value, json};

use super::Pod;
use super::draft::{Draft, Refusal};
use super::pod::normalise;
use crate::change::{Component, Field, Setting, quantity};

pub const HANDLERS: [&str; 4] = ["httpGet", "tcpSocket", "exec", "grpc"];

/// Where a field is written.
struct FieldLocation<'f> {
    parent: Vec<String>,
    slot: Slot<'f>,
}

enum Slot<'f> {
    Key(String),
    /// The list items that have this name under this key. If there are several, the last one wins.
    Item(&'static str, &'f str),
}

impl<'f> FieldLocation<'f> {
    fn of(field: &'f Field, container: usize) -> Self {
        let key = |name: &str| Slot::Key(name.into());
        let (parent, slot) = match field {
            Field::Image => ("spec/containers/*", key("image")),
            Field::Probe(kind) => ("spec/containers/*", key(&format!("{kind}Probe"))),
            Field::Env(name) => ("spec/containers/*/env", Slot::Item("name", name)),
            Field::Mount(path) => ("spec/containers/*/volumeMounts", Slot::Item("mountPath", path)),
            Field::Request(name) => ("spec/containers/*/resources/requests", key(name)),
            Field::Limit(name) => ("spec/containers/*/resources/limits", key(name)),
            Field::Volume(name) => ("spec/volumes", Slot::Item("name", name)),
            Field::Label(name) => ("metadata/labels", key(name)),
            Field::Annotation(name) => ("metadata/annotations", key(name)),
        };
        let parent = parent.replace('*', &container.to_string());
        FieldLocation { parent: parent.split('/').map(String::from).collect(), slot }
    }

    /// The keys or indices that the field has in its parent, with their values.
    fn found<'v>(&self, parent: Option<&'v Value>) -> Vec<(String, &'v Value)> {
        match &self.slot {
            Slot::Key(key) => Vec::from_iter(parent.and_then(|p| Some((key.clone(), p.get(key)?)))),
            Slot::Item(key, name) => {
                let is_named = |text: &str| match *key {
                    "mountPath" => normalise(text) == normalise(name),
                    _ => text == *name,
                };
                let items = parent.and_then(Value::as_array).into_iter().flatten().enumerate();
                let items = items.filter(|(_, item)| item[key].as_str().is_some_and(is_named));
                items.map(|(index, item)| (index.to_string(), item)).collect()
            }
        }
    }
}

impl Pod {
    pub(super) fn index(&self, component: Component) -> Option<usize> {
        self.containers.iter().position(|container| container.component == Some(component))
    }

    /// A field as it is written.
    pub fn field(&self, component: Component, field: &Field) -> Option<&Value> {
        let place = FieldLocation::of(field, self.index(component)?);
        let parent = self.document().pointer(&format!("/{}", place.parent.join("/")));
        place.found(parent).pop().map(|(_, value)| value).filter(|value| !value.is_null())
    }

    /// The names of all entries in the mapping or list that `field` belongs to.
    pub(super) fn siblings(&self, component: Component, field: &Field) -> Vec<&str> {
        let place = FieldLocation::of(field, self.index(component).unwrap_or_default());
        match (self.document().pointer(&format!("/{}", place.parent.join("/"))), place.slot) {
            (Some(Value::Object(entries)), _) => entries.keys().map(String::as_str).collect(),
            (Some(Value::Array(items)), Slot::Item(key, _)) => {
                items.iter().filter_map(|item| item[key].as_str()).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The fields of a component's container, other than its command line.
    pub fn fields(&self, component: Component) -> Vec<Field> {
        let kinds: [fn(String) -> Field; 4] =
            [Field::Env, Field::Mount, Field::Request, Field::Limit];
        let named = kinds.into_iter().flat_map(|kind| {
            let names = self.siblings(component, &kind(String::new())).into_iter();
            Vec::from_iter(names.map(|name| kind(name.into())))
        });
        named
            .chain(super::Probe::KINDS.map(|kind| Field::Probe(kind.into())))
            .chain([Field::Image])
            .collect()
    }

    /// A setting's values, in a form that is equal exactly when the kubelet sees no difference.
    pub fn read(&self, component: Component, setting: &Setting) -> Vec<String> {
        let Some(field) = setting.field() else { return self.flags(component).read(setting) };
        let written = self.field(component, field).or_else(|| match field {
            Field::Request(name) => self.field(component, &Field::Limit(name.clone())),
            _ => None,
        });
        Vec::from_iter(written.map(|value| normalised_value(field, value)))
    }

    pub fn pull_policy(&self, component: Component) -> Option<&str> {
        self.document()["spec"]["containers"][self.index(component)?]["imagePullPolicy"].as_str()
    }
}

pub fn normalised_value(field: &Field, value: &Value) -> String {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    match field {
        Field::Image | Field::Label(_) | Field::Annotation(_) => text(value),
        Field::Request(_) | Field::Limit(_) => {
            quantity(&text(value)).map_or_else(|| text(value), |amount| format!("{amount}m"))
        }
        Field::Env(_) if value["valueFrom"].is_null() => {
            value.get("value").filter(|value| !value.is_null()).map(text).unwrap_or_default()
        }
        // The kubelet fills it in.
        Field::Env(name) => format!("$({name}) from {}", value["valueFrom"]),
        Field::Mount(_) | Field::Volume(_) | Field::Probe(_) => without_defaults(value).to_string(),
    }
}

fn without_defaults(value: &Value) -> Value {
    let Value::Object(entries) = value else { return value.clone() };
    let defaults = json!({
        "timeoutSeconds": 1, "periodSeconds": 10, "successThreshold": 1, "failureThreshold": 3,
        "scheme": "HTTP", "path": "/",
    });
    let stated = entries.iter().filter(|(key, value)| {
        let zero = [json!(null), json!(0), json!(""), json!(false)].contains(value);
        !zero && defaults[key] != **value && *key != "mountPath"
    });
    let mut stated: Value = stated.map(|(key, value)| (key, without_defaults(value))).collect();
    stated.sort_all_objects();
    stated
}

/// Merges `patch` into a probe. A handler in the patch replaces the probe's other handlers.
pub fn patched_probe(old: Option<&Value>, patch: &Value) -> Value {
    let mut probe = old.and_then(Value::as_object).cloned().unwrap_or_default();
    for (key, value) in patch.as_object().into_iter().flatten() {
        if HANDLERS.contains(&key.as_str()) {
            probe.retain(|other, _| other == key || !HANDLERS.contains(&other.as_str()));
        }
        match (probe.get_mut(key), value) {
            (Some(Value::Object(old)), Value::Object(new)) => old.extend(new.clone()),
            _ => drop(probe.insert(key.clone(), value.clone())),
        }
    }
    probe.into()
}

/// Sets or removes a field, unless it already has an equivalent value.
pub fn write(
    draft: &mut Draft,
    container: usize,
    field: &Field,
    wanted: Option<&Value>,
) -> Result<(), Refusal> {
    let place = FieldLocation::of(field, container);
    let parent: Vec<_> = place.parent.iter().map(String::as_str).collect();
    let found = place.found(draft.get(&parent));
    let now = found.last().map(|(_, value)| *value).filter(|value| !value.is_null());
    if now.map(|value| normalised_value(field, value))
        == wanted.map(|value| normalised_value(field, value))
    {
        return Ok(());
    }
    let mut spare: Vec<_> = found.into_iter().map(|(key, _)| key).collect();
    match (wanted, &place.slot) {
        (None, _) => {}
        (Some(value), Slot::Key(key)) => {
            return draft.assign(&[&parent, &[&**key][..]].concat(), value);
        }
        (Some(value), Slot::Item(..)) => match spare.pop() {
            Some(index) => draft.assign(&[&parent, &[&*index][..]].concat(), value)?,
            None => {
                let length = draft.get(&parent).and_then(Value::as_array).map_or(0, Vec::len);
                draft.insert(&parent, length, value)?;
            }
        },
    }
    spare.iter().rev().try_for_each(|key| draft.remove(&[&parent, &[&**key][..]].concat()))?;
    draft.remove_if_empty(&parent)
}

/// A refusal with the line of the field, or of its nearest existing ancestor.
pub fn refusal(draft: &Draft, container: usize, field: &Field, reason: String) -> Refusal {
    let place = FieldLocation::of(field, container);
    let mut path: Vec<_> = place.parent.iter().map(String::as_str).collect();
    let found = place.found(draft.get(&path));
    path.extend(found.last().map(|(key, _)| key.as_str()));
    draft.refusal(&path, reason)
}
