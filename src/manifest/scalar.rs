//! Writing a string so that Kubernetes, which reads YAML 1.1, reads the same string back.

use std::ops::Range;

use super::text::{Splice, indentation, with_line_endings_of};
use crate::yaml::tree::{Node, Style};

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

pub fn is_plain_safe(value: &str, in_flow: bool) -> bool {
    const KEYWORDS: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    // A value that does not start with a letter or `/` may be a number, a date or a YAML indicator.
    let word = value.strip_prefix("--").or(value.strip_prefix('-')).unwrap_or(value);
    let misread = KEYWORDS.iter().any(|keyword| value.eq_ignore_ascii_case(keyword))
        || value.ends_with(|c: char| c == ':' || c.is_whitespace())
        || value.contains(": ")
        || value.contains(" #")
        || (in_flow && value.contains([',', '[', ']', '{', '}', '?', ':']));
    // YAML does not read a quantity with a unit, or an IPv4 address, as a number.
    let unit = value.trim_start_matches(|c: char| c.is_ascii_digit());
    let quantity = unit != value && ["m", "M", "G", "Ki", "Mi", "Gi", "Ti"].contains(&unit);
    let textual = word.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/');
    (textual || quantity || value.parse::<std::net::Ipv4Addr>().is_ok()) && !misread
}

/// Uses only the escapes that YAML and JSON share.
fn double_quoted(value: &str) -> String {
    let mut text = String::from('"');
    for c in value.chars() {
        match c {
            '"' | '\\' => text.extend(['\\', c]),
            '\n' => text.push_str("\\n"),
            _ if needs_escape(c) => text.push_str(&format!("\\u{:04x}", u32::from(c))),
            _ => text.push(c),
        }
    }
    text.push('"');
    text
}

/// Maps a string's value to its source text. Folding only changes whitespace, so the other
/// characters of the value and of the source correspond one to one.
pub struct ScalarSource<'a> {
    text: &'a str,
    value: &'a str,
    style: Style,
    in_value: Vec<usize>,
    in_text: Vec<Range<usize>>,
}

impl<'a> ScalarSource<'a> {
    pub fn of(text: &'a str, node: &'a Node) -> Option<Self> {
        let (value, style, in_text) =
            (node.text()?, node.style()?, non_whitespace_spans(text, node)?);
        let shown = value.char_indices().filter(|(_, c)| !c.is_ascii_whitespace());
        Some(Self { text, value, style, in_value: shown.map(|(at, _)| at).collect(), in_text })
    }

    /// Converts a splice of the value to a splice of the source text. The range must end just after
    /// a non-whitespace character.
    pub fn splice(&self, (part, new): &Splice) -> Option<Splice> {
        let source = self.locate(part.clone())?;
        let new = match self.style {
            Style::Double => double_quoted(new).strip_prefix('"')?.strip_suffix('"')?.into(),
            _ if new.contains(|c| needs_escape(c) && !c.is_ascii_whitespace()) => return None,
            Style::Single => new.replace('\'', "''"),
            Style::Plain => new.into(),
            Style::Block => {
                let first = self.in_text.first()?.start;
                new.replace('\n', &format!("\n{}", indentation(self.text, first)))
            }
        };
        Some((source.clone(), with_line_endings_of(self.text, source.start, &new)))
    }

    pub fn locate(&self, part: Range<usize>) -> Option<Range<usize>> {
        let count = |end| self.in_value.partition_point(|at| *at < end);
        let behind = |count: usize| Some(self.in_text.get(count.checked_sub(1)?)?.end);
        let is_visible = |c: char| !c.is_ascii_whitespace();
        let start = match self.value.get(part.clone())?.starts_with(is_visible) {
            true => self.in_text.get(count(part.start))?.start,
            false => behind(count(part.start))?,
        };
        Some(start..behind(count(part.end))?)
    }
}

/// The source range of each non-whitespace character of a string.
fn non_whitespace_spans(text: &str, node: &Node) -> Option<Vec<Range<usize>>> {
    let style = node.style()?;
    let quote = usize::from(matches!(style, Style::Single | Style::Double));
    let (mut at, end) = (node.span.start + quote, node.span.end.checked_sub(quote)?);
    let mut found = Vec::new();
    while let Some(next) = text.get(at..end)?.chars().next() {
        let (length, blank) = match (style, next, text.as_bytes().get(at + 1)) {
            (Style::Single, '\'', _) => (2, false),
            (Style::Double, '\\', Some(kind @ (b'x' | b'u' | b'U'))) => {
                let digits = match kind {
                    b'x' => 2,
                    b'u' => 4,
                    _ => 8,
                };
                let code = u8::from_str_radix(text.get(at + 2..at + 2 + digits)?, 16);
                (2 + digits, code.is_ok_and(|code| code.is_ascii_whitespace()))
            }
            (Style::Double, '\\', Some(kind)) => (2, b"nrtf \t\r\n".contains(kind)),
            _ => (next.len_utf8(), next.is_ascii_whitespace()),
        };
        found.extend((!blank).then_some(at..at + length));
        at += length;
    }
    Some(found)
}
