//! Keeping the fields that a later release has added to a record, when this one rewrites it.

use serde_json::Value;

/// The fields that tell one part of a record from another, in order of preference.
const IDENTITY: [&str; 5] = ["id", "attempt", "run", "rollout", "node"];

/// Copies into `new` what `stored` has and `known` lacks. `known` is `stored` as this release read
/// it. A part that `new` has dropped or replaced takes its fields with it.
pub fn keep(stored: &Value, known: &Value, new: &mut Value) {
    if identity(known) != identity(new) {
        return;
    }
    match (stored, known, new) {
        (Value::Object(stored), Value::Object(known), Value::Object(new)) => {
            for (name, value) in stored {
                match (known.get(name), new.get_mut(name)) {
                    (Some(known), Some(new)) => keep(value, known, new),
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
                new.iter_mut().find(is_same).into_iter().for_each(|new| keep(stored, known, new));
            }
        }
        _ => {}
    }
}

fn identity(part: &Value) -> Option<&str> {
    IDENTITY.iter().find_map(|name| part.get(name)?.as_str())
}
