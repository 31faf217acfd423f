//! Writing a string so that Kubernetes, which reads YAML 1.1, reads the same string back.

use crate::yaml::tree::Style;

/// `value` in the preferred style if that is safe, and otherwise in double quotes.
pub fn render(value: &str, preferred: Style, in_flow: bool) -> String {
    match preferred {
        _ if value.contains(needs_escape) => double_quoted(value),
        Style::Plain | Style::Block if is_plain_safe(value, in_flow) => value.into(),
        Style::Single => format!("'{}'", value.replace('\'', "''")),
        _ => double_quoted(value),
    }
}

fn needs_escape(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

fn is_plain_safe(value: &str, in_flow: bool) -> bool {
    const KEYWORDS: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    // Whatever starts otherwise may be a number, a date or an indicator.
    let word = value.strip_prefix("--").or(value.strip_prefix('-')).unwrap_or(value);
    let misread = KEYWORDS.iter().any(|keyword| value.eq_ignore_ascii_case(keyword))
        || value.ends_with(|c: char| c == ':' || c.is_whitespace())
        || value.contains(": ")
        || value.contains(" #")
        || (in_flow && value.contains([',', '[', ']', '{', '}', '?', ':']));
    word.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/') && !misread
}

/// Uses only the escapes that YAML and JSON share.
fn double_quoted(value: &str) -> String {
    let mut text = String::from('"');
    for c in value.chars() {
        match c {
            '"' | '\\' => text.extend(['\\', c]),
            _ if needs_escape(c) => text.push_str(&format!("\\u{:04x}", u32::from(c))),
            _ => text.push(c),
        }
    }
    text.push('"');
    text
}
