//! Edits the fields of any YAML or JSON document, and leaves its other bytes unchanged.

use serde_json::Value;

use super::draft::{Draft, Refusal};
use crate::change::field_path::Step;
use crate::change::{FieldPath, WantedField};
use crate::yaml::split_bom;

/// Applies all of `fields` or none. `None` means that no field is left in the document.
pub fn edit(text: &str, fields: &[WantedField]) -> Result<Option<String>, String> {
    if text.contains('\r') && !text.contains('\n') {
        return Ok(edit(&text.replace('\r', "\n"), fields)?.map(|it| it.replace('\n', "\r")));
    }
    let explain = |it: Refusal| format!("line {}: {}", it.line, it.reason);
    let (bom, body) = split_bom(text);
    let mut draft = Draft::new(body).map_err(|error| error.to_string())?;
    if !draft.get(&[]).is_some_and(Value::is_object) {
        return Err("line 1: expected `key: value` pairs".into());
    }
    let mut fields = Vec::from_iter(fields);
    // An entry's position counts all the entries before it, and none that has to go.
    if fields.iter().any(|field| field.position.is_some()) {
        fields.sort_by_key(|field| (field.value.is_some(), field.position.unwrap_or(usize::MAX)));
    }
    fields.iter().try_for_each(|field| write(&mut draft, field)).map_err(explain)?;
    if draft.get(&[]).and_then(Value::as_object).is_some_and(|fields| fields.is_empty()) {
        return Ok(None);
    }
    let body = draft.finish().map_err(explain)?;
    Ok(Some(bom.to_owned() + &body.ok_or("the edited text would not read back as intended")?))
}

fn write(draft: &mut Draft, field: &WantedField) -> Result<(), Refusal> {
    let (steps, mut path) = (&field.path.0, Vec::<String>::new());
    for (depth, step) in steps.iter().enumerate() {
        let (at, outer) = (borrowed(&path), FieldPath(steps[..depth].to_vec()));
        let parent = draft.get(&at).unwrap_or(&Value::Null);
        let next = match step {
            Step::Key(key) if parent.is_object() || parent.is_null() => key.clone(),
            Step::Key(_) => return Err(draft.refusal(&at, format!("{outer} is not a mapping"))),
            Step::Entry { .. } if !parent.is_array() && !parent.is_null() => {
                return Err(draft.refusal(&at, format!("{outer} is not a list")));
            }
            Step::Entry { key, value } => match Vec::from_iter(step.matches(parent))[..] {
                [index] => index.to_string(),
                [] if field.value.is_none() => return Ok(()),
                [] => {
                    let length = parent.as_array().map_or(0, Vec::len);
                    let index = field.position.unwrap_or(length).min(length);
                    let missing = format!("{outer} has no entry whose {key} is {value}");
                    return match field.value.as_ref().filter(|_| depth + 1 == steps.len()) {
                        Some(entry) => draft.insert(&at, index, entry),
                        None => Err(draft.refusal(&at, missing)),
                    };
                }
                _ => {
                    let reason = format!("{outer} has several entries whose {key} is {value}");
                    return Err(draft.refusal(&at, reason));
                }
            },
        };
        path.push(next);
    }
    let path = borrowed(&path);
    match &field.value {
        Some(value) => draft.assign(&path, value),
        None if draft.get(&path).is_none() => Ok(()),
        // An empty text could not be parsed again, so the last field goes in one step.
        None if (0..path.len()).all(|end| has_one_key(draft.get(&path[..end]))) => {
            draft.remove(&path[..1])
        }
        None => {
            draft.remove(&path)?;
            let parents = (1..path.len()).rev();
            let mut keys = parents.take_while(|end| matches!(steps[end - 1], Step::Key(_)));
            keys.try_for_each(|end| draft.remove_if_empty(&path[..end]))
        }
    }
}

fn has_one_key(value: Option<&Value>) -> bool {
    value.and_then(Value::as_object).is_some_and(|fields| fields.len() == 1)
}

fn borrowed(path: &[String]) -> Vec<&str> {
    path.iter().map(String::as_str).collect()
}

/// The line of a field, or of the innermost part of its path that the document has.
pub fn line_of(text: &str, field: &FieldPath) -> Option<usize> {
    let (draft, mut path) = (Draft::new(split_bom(text).1).ok()?, Vec::new());
    for step in &field.0 {
        let index = draft.get(&borrowed(&path)).and_then(|list| step.matches(list).next());
        match (step, index) {
            (Step::Key(key), _) => path.push(key.clone()),
            (_, Some(index)) => path.push(index.to_string()),
            _ => break,
        }
    }
    Some(draft.line(&borrowed(&path)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const FILE: &str = "\
# Who may sign in.
kind: A
jwt:
- issuer: {url: a} # the first
  n: 1
- issuer:
    url: b
";

    fn with(text: &str, path: &str, value: Value) -> Result<Option<String>, String> {
        let (path, value) = (&path.parse().unwrap(), Some(value).filter(|it| !it.is_null()));
        edit(text, &[WantedField { path, value, position: None }])
    }

    #[test]
    fn an_edit_and_its_reverse_leave_every_byte_however_the_file_was_saved() {
        let json = "{\n  \"kind\": \"A\",\n  \"jwt\": [\n    {\n      \"n\": 1\n    }\n  ]\n}\n";
        let saved = [FILE.replace('\n', "\r\n"), format!("\u{feff}{FILE}"), json.into()];
        for text in saved.iter().map(String::as_str).chain([FILE, FILE.trim_end()]) {
            for (path, value) in [
                ("x.y.z", json!(true)),
                ("jwt[issuer.url=c]", json!({"issuer": {"url": "c"}})),
                ("more[name=c]", json!({"name": "c"})),
                ("jwt[n=1].m", json!(["yes", "1"])),
            ] {
                let edited = with(text, path, value.clone()).unwrap().unwrap();
                let document = crate::yaml::read(&edited).unwrap();
                assert_eq!(path.parse::<FieldPath>().unwrap().get(&document), Some(&value));
                assert_eq!(with(&edited, path, Value::Null).unwrap().unwrap(), text, "{path}");
            }
        }
    }

    #[test]
    fn an_entry_goes_back_where_it_was() {
        let path = &"jwt[issuer.url=c]".parse().unwrap();
        let value = Some(json!({"issuer": {"url": "c"}}));
        let edited = edit(FILE, &[WantedField { path, value, position: Some(1) }]);
        assert_eq!(path.position(&crate::yaml::read(&edited.unwrap().unwrap()).unwrap()), Some(1));
    }

    #[test]
    fn several_entries_go_back_in_their_order() {
        let paths = ["b", "a", "new"].map(|name| format!("l[name={name}]").parse().unwrap());
        let back = |at: usize, name: &str, position| WantedField {
            path: &paths[at],
            value: Some(json!({"name": name})),
            position: Some(position),
        };
        let gone = WantedField { path: &paths[2], value: None, position: None };
        let edited =
            edit("l:\n- name: new\n- name: c\n", &[back(0, "b", 1), back(1, "a", 0), gone]);
        assert_eq!(edited.unwrap().unwrap(), "l:\n- name: a\n- name: b\n- name: c\n");
    }

    #[test]
    fn what_cannot_be_edited_safely_is_refused_with_its_line() {
        let twice = format!("{FILE}- issuer: {{url: b}}\n");
        for (text, path, message) in [
            (FILE, "kind.x", "line 2: kind is not a mapping"),
            (FILE, "kind[a=b].c", "line 2: kind is not a list"),
            (FILE, "jwt[issuer.url=c].n", "line 3: jwt has no entry whose issuer.url is c"),
            (&twice, "jwt[issuer.url=b].n", "line 3: jwt has several entries"),
            ("a: &x {b: 1}\nc: *x\n", "a.b", "line 1: an anchor"),
            ("a: 1\n---\nb: 2\n", "a", "line 3: a second YAML document"),
        ] {
            let error = with(text, path, json!(2)).unwrap_err();
            assert!(error.starts_with(message), "{error}");
        }
    }

    #[test]
    fn the_field_on_the_first_line_can_be_removed() {
        assert_eq!(with("a: 1\r\nb: 2\r\n", "a", Value::Null).unwrap().unwrap(), "b: 2\r\n");
    }

    #[test]
    fn a_document_without_fields_is_gone() {
        let paths = ["a", "b.c", "b.d"].map(FieldPath::dotted);
        for order in [[0, 1, 2], [1, 2, 0], [1, 0, 2]] {
            let fields =
                order.map(|at| WantedField { path: &paths[at], value: None, position: None });
            assert_eq!(edit("a: 1\nb:\n  c: 2\n  d:\n  - 3\n", &fields), Ok(None));
        }
    }
}
