//! Preserves the fields that a newer release added to a record, when this release rewrites it.

use serde_json::Value;

/// The fields that identify an object within a record, in order of preference.
const IDENTITY_FIELDS: [&str; 5] = ["id", "attempt", "run", "rollout", "node"];

/// Copies into `new` the fields that `stored` has and `known` lacks. `known` is `stored` as this
/// release parsed it. An object that `new` has dropped or replaced loses its unknown fields.
pub fn preserve(stored: &Value, known: &Value, new: &mut Value) {
    if identity(known) != identity(new) {
        return;
    }
    match (stored, known, new) {
        (Value::Object(stored), Value::Object(known), Value::Object(new)) => {
            for (name, value) in stored {
                match (known.get(name), new.get_mut(name)) {
                    (Some(known), Some(new)) => preserve(value, known, new),
                    (None, None) => drop(new.insert(name.clone(), value.clone())),
                    _ => {}
                }
            }
        }
        (Value::Array(stored), Value::Array(known), Value::Array(new)) => {
            for (stored, known) in stored.iter().zip(known).filter(|(a, b)| a != b) {
                let is_same = |new: &&mut Value| match identity(known) {
                    None => *new == known,
                    named => identity(new) == named,
                };
                new.iter_mut()
                    .find(is_same)
                    .into_iter()
                    .for_each(|new| preserve(stored, known, new));
            }
        }
        _ => {}
    }
}

fn identity(part: &Value) -> Option<&str> {
    IDENTITY_FIELDS.iter().find_map(|name| part.get(name)?.as_str())
}
