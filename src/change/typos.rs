//! Finds typos in a newly written change that would pass every later check. Stored changes skip
//! these checks, so that they can always be read. No message shows a value, which may be a secret.

use serde_json::{Value, json};

use super::file::ChangeFile;
use super::flags::{self, ACCUMULATING_FLAGS, canonical, takes_one_entry};
use super::{Error, quantity, under};

pub fn check(file: &ChangeFile) -> Result<(), Error> {
    visit(&json!(file), &mut Vec::new())
}

fn visit<'a>(value: &'a Value, path: &mut Vec<&'a str>) -> Result<(), Error> {
    let refuse = |typo: Option<String>| typo.map_or(Ok(()), |typo| Err(Error::Invalid(typo)));
    match value {
        Value::String(text) => refuse(find_typo(path, text)),
        Value::Array(items) => {
            items.iter().enumerate().try_for_each(|(index, item)| under(index, visit(item, path)))
        }
        Value::Object(entries) => entries.iter().try_for_each(|(key, value)| {
            under(key, refuse(pasted_character(key).map(|typo| format!("this name {typo}"))))?;
            path.push(key);
            under(key, visit(value, path)).map(|()| _ = path.pop())
        }),
        _ => Ok(()),
    }
}

/// `path` has the keys that lead to `text`.
fn find_typo(path: &[&str], text: &str) -> Option<String> {
    let in_edit = path.strip_prefix(&["passes"]).unwrap_or(path).strip_prefix(&["edits"])?;
    let (subject, typo) = match *in_edit {
        ["flags", "remove"] => ("this name".into(), pasted_character(text)),
        ["flags", "set" | "repeat" | "keys", flag, ..] => {
            let flag = canonical(flag);
            (format!("the value of --{flag}"), flag_value_typo(&flag, text))
        }
        // `removeMembers` is not checked: it must match the manifest, typos included.
        ["flags", "addMembers", flag] => {
            let typo = text.split(',').find_map(|member| literal_typo(member.trim_matches(' ')));
            (format!("a member of --{}", canonical(flag)), typo)
        }
        ["env", name] => (format!("the value of {name}"), literal_typo(text)),
        ["volumes", key @ ("hostPath" | "mountPath")]
        | ["files", key @ ("path" | "source")]
        | ["probes", _, _, key @ ("path" | "host")] => (key.into(), literal_typo(text)),
        ["config", .., key] | ["configFiles", "fields", .., key] => {
            (format!("the value of {key}"), pasted_character(text))
        }
        ["resources", _, name] => {
            let likely = likely_amount(name, text)?;
            return Some(format!("`{name}: {text}` is probably a mistake; did you mean {likely}?"));
        }
        _ => return None,
    };
    Some(format!("{subject} {}", typo?))
}

fn flag_value_typo(flag: &str, value: &str) -> Option<String> {
    let has_comma_in_quotes = value.contains(',') && flags::takes_quoted_entries(flag);
    if has_comma_in_quotes || is_json(value) && !value.contains("{{") {
        return pasted_character(value);
    }
    let is_list = ACCUMULATING_FLAGS.contains(&flag) && !takes_one_entry(flag)
        || matches!(flag, "initial-cluster" | "cipher-suites");
    if flags::joined_flags(&format!(" {value}")).next().is_some() {
        Some("contains another flag; give each flag its own line or its own --set-flag".into())
    } else if is_list && !trims_entries(flag) && (value.contains(", ") || value.contains(" ,")) {
        Some("has a space beside a comma, which would become a part of an entry".into())
    } else {
        literal_typo(value).or_else(|| value.split([',', '=']).find_map(stray_quotes))
    }
}

/// Whether the spaces that folding a value over several lines leaves in it do no harm.
pub fn may_be_folded(flag: &str, value: &str) -> bool {
    let value = value.trim_end();
    !value.contains(char::is_whitespace)
        || is_json(value)
        || trims_entries(flag) && !value.replace(", ", ",").contains(char::is_whitespace)
}

fn trims_entries(flag: &str) -> bool {
    matches!(flag, "feature-gates" | "runtime-config") || flag.ends_with("-urls")
}

fn is_json(value: &str) -> bool {
    value.starts_with('{') && serde_json::from_str::<serde::de::IgnoredAny>(value).is_ok()
}

/// Finds a typo in text that a program will use literally.
fn literal_typo(text: &str) -> Option<String> {
    if text.starts_with(' ') || text.ends_with(' ') {
        let end = if text.starts_with(' ') { "starts" } else { "ends" };
        return Some(format!("{end} with a space; take it out"));
    }
    if let Some(markup) = ["{{", "{%"].into_iter().find(|markup| text.contains(markup)) {
        return Some(format!(
            "contains `{markup}`, which looks like an unrendered template; render it first, or use \
             ${{params.NAME}}"
        ));
    }
    pasted_character(text).or_else(|| stray_quotes(text))
}

fn stray_quotes(text: &str) -> Option<String> {
    let quote = text.chars().next().filter(|c| "\"'`".contains(*c))?;
    let is_phrase = text[1..].contains(quote) && !text.ends_with(quote);
    (!is_phrase).then(|| format!("has quotes ({quote}) that would be a part of it; take them out"))
}

/// Finds a character pasted from a word processor or a web page. Typographic dashes and apostrophes
/// are allowed in prose.
fn pasted_character(text: &str) -> Option<String> {
    let is_prose = text.contains(' ');
    text.char_indices().filter(|(_, c)| !c.is_ascii()).find_map(|(at, c)| {
        let what = match c {
            '’' if at > 0 && at + c.len_utf8() < text.len() => return None,
            '‘'..='‟' | '«' | '»' => format!("a typographic quote, {c}"),
            _ if flags::is_typographic_dash(c) && !is_prose => format!("a typographic dash, {c}"),
            _ if c.is_whitespace() => "a non-ASCII space".into(),
            '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' => INVISIBLE.into(),
            '\u{2060}'..='\u{206f}' | '\u{feff}' => INVISIBLE.into(),
            _ => return None,
        };
        let place = 1 + text[..at].chars().count();
        Some(format!("has {what} (U+{:04X}) as character {place}; retype it", u32::from(c)))
    })
}

const INVISIBLE: &str = "an invisible character";

/// Suggests a correction for a quantity that is valid but implausible for a master.
fn likely_amount(resource: &str, text: &str) -> Option<String> {
    let whole = quantity(text).filter(|thousandths| *thousandths > 0)?.div_ceil(1000);
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = match (resource, &text[number.len()..]) {
        ("cpu", "m") => return None,
        // 128 or 192 can be a real CPU count, but 100 or 250 almost certainly lacks its `m`.
        ("cpu", "") if whole <= 1024 && (whole < 100 || !whole.is_multiple_of(50)) => return None,
        ("cpu", _) if number.len() == 1 => "",
        ("cpu", _) => "m",
        _ if whole >= 1_000_000 => return None,
        (_, "") if whole <= 64 => "Gi",
        _ => "Mi",
    };
    Some(format!("{number}{unit}"))
}
