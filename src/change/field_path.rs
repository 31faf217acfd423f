//! The path of a field in a YAML or JSON document, such as `jwt[issuer.url=https://a].audiences`.

use std::fmt;
use std::str::FromStr;

use serde_json::Value;

use super::Error;

const MAX_STEPS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FieldPath(pub Vec<Step>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    Key(String),
    /// The list entry that has `value` under the dotted path `key`.
    Entry {
        key: String,
        value: String,
    },
}

impl Step {
    /// The index of each entry of `list` that this step selects.
    pub fn matches<'a>(&'a self, list: &'a Value) -> impl Iterator<Item = usize> + 'a {
        let entries = list.as_array().into_iter().flatten().enumerate();
        entries.filter(|(_, entry)| self.selects(entry)).map(|(index, _)| index)
    }

    pub fn selects(&self, entry: &Value) -> bool {
        let Self::Entry { key, value } = self else { return false };
        match key.split('.').fold(entry, |inner, key| &inner[key]) {
            Value::String(text) => text == value,
            Value::Null => false,
            other => serde_json::from_str::<Value>(value).is_ok_and(|value| value == *other),
        }
    }
}

impl FieldPath {
    /// A path without list entries, whose keys have no dots.
    pub fn dotted(keys: &str) -> Self {
        Self(keys.split('.').map(|key| Step::Key(key.into())).collect())
    }

    /// A null counts as absent.
    pub fn get<'v>(&self, document: &'v Value) -> Option<&'v Value> {
        let found = self.0.iter().try_fold(document, |value, step| match step {
            Step::Key(key) => value.get(key),
            Step::Entry { .. } => value.get(step.matches(value).next()?),
        });
        found.filter(|value| !value.is_null())
    }

    /// For a list entry, its index in the list.
    pub fn position(&self, document: &Value) -> Option<usize> {
        let (last, parent) = self.0.split_last()?;
        last.matches(Self(parent.to_vec()).get(document)?).next()
    }

    pub fn join(&self, key: &str) -> Self {
        Self([&self.0[..], &[Step::Key(key.into())]].concat())
    }

    pub fn starts_with(&self, outer: &Self) -> bool {
        self.0.starts_with(&outer.0)
    }

    pub fn first_key(&self) -> &str {
        if let Some(Step::Key(key)) = self.0.first() { key } else { "" }
    }
}

impl FromStr for FieldPath {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let rule = "write keys with `.` between them, a list entry as `LIST[KEY=VALUE]`, and a key \
                    that has a dot in double quotes";
        let steps = parse(text).filter(|steps| steps.len() <= MAX_STEPS);
        steps.map(Self).ok_or_else(|| Error::malformed("field", text, rule))
    }
}

fn parse(text: &str) -> Option<Vec<Step>> {
    let (mut rest, mut steps) = (Some(text).filter(|it| !it.contains(char::is_control))?, vec![]);
    loop {
        let key;
        (key, rest) = match rest.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => rest.split_at(rest.find(needs_quotes).unwrap_or(rest.len())),
        };
        steps.push(Step::Key(Some(key).filter(|key| !key.is_empty())?.into()));
        if let Some(inside) = rest.strip_prefix('[') {
            let end = closing_bracket(inside)?;
            let (key, value) = inside[..end].split_once('=')?;
            if key.split('.').any(|key| key.is_empty() || key.contains(needs_quotes)) {
                return None;
            }
            steps.push(Step::Entry { key: key.into(), value: value.into() });
            rest = &inside[end + 1..];
        }
        if rest.is_empty() {
            return Some(steps);
        }
        rest = rest.strip_prefix('.')?;
    }
}

fn needs_quotes(c: char) -> bool {
    ".[]=\"".contains(c) || c.is_whitespace()
}

/// A URL may have brackets of its own, around an IPv6 address.
fn closing_bracket(text: &str) -> Option<usize> {
    let mut depth = 1;
    text.find(|c| {
        depth += i32::from(c == '[') - i32::from(c == ']');
        depth == 0
    })
}

/// Splits `PATH=VALUE` at the first `=` that is not in the path.
pub fn split_assignment(text: &str) -> Option<(&str, &str)> {
    let mut signs = text.match_indices('=').map(|(at, _)| (&text[..at], &text[at + 1..]));
    signs.find(|(path, _)| parse(path).is_some())
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(index, step)| {
            let dot = if index == 0 { "" } else { "." };
            match step {
                Step::Key(key) if key.contains(needs_quotes) => write!(f, "{dot}\"{key}\""),
                Step::Key(key) => write!(f, "{dot}{key}"),
                Step::Entry { key, value } => write!(f, "[{key}={value}]"),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_path_finds_its_field_and_prints_as_it_was_written() {
        let document = json!({
            "a": {"b.c": 1},
            "jwt": [{"issuer": {"url": "x"}}, {"issuer": {"url": "https://[::1]/a=b"}, "n": 2}],
        });
        for (text, found) in [
            (r#"a."b.c""#, Some(json!(1))),
            ("jwt[issuer.url=https://[::1]/a=b].n", Some(json!(2))),
            ("jwt[n=2].n", Some(json!(2))),
            ("jwt[issuer.url=y].n", None),
            ("a[b=c]", None),
        ] {
            let path: FieldPath = text.parse().unwrap();
            assert_eq!((path.get(&document), path.to_string()), (found.as_ref(), text.into()));
        }
    }

    #[test]
    fn a_malformed_path_is_refused() {
        for text in ["", "a.", ".a", "a..b", "a[0]", "a[=b]", "a[b=c", "a[b=c]d", "a b", "\"a"] {
            assert!(text.parse::<FieldPath>().is_err(), "{text}");
        }
    }

    #[test]
    fn an_assignment_splits_after_the_whole_path() {
        assert_eq!(split_assignment("a[b=c].d=e=f"), Some(("a[b=c].d", "e=f")));
        assert_eq!(split_assignment("a[b=c]"), None);
    }
}
