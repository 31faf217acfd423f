//! Converts a change back to a change file.

use serde_json::{Value, json};

use super::Change;

impl Change {
    /// The change with its parameters filled in, and without keys that have their default value.
    pub fn as_document(&self) -> Value {
        let mut document = json!(self);
        tidy_edits(&mut document);
        items(&mut document, "passes").for_each(tidy_edits);
        document
    }
}

fn items<'a>(parent: &'a mut Value, key: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    parent.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten()
}

fn tidy_edits(parent: &mut Value) {
    for edit in items(parent, "edits") {
        for list in ["if", "unless", "files", "volumes"] {
            items(edit, list).for_each(tidy);
        }
        let probes = edit.get_mut("probes").and_then(Value::as_object_mut);
        probes.into_iter().flat_map(|probes| probes.values_mut()).for_each(tidy);
    }
}

fn tidy(item: &mut Value) {
    let Some(keys) = item.as_object_mut() else { return };
    keys.retain(|key, value| {
        let is_default = value.is_null() || *value == false && key != "readOnly";
        // Conditions on parameters have already been evaluated.
        !is_default && !matches!(key.as_str(), "given" | "notGiven")
    });
    keys.values_mut().for_each(tidy);
}
