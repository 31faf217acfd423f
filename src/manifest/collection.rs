//! Computes the splices that edit a list or a mapping in its existing style. A member is a list
//! item, or a key with its value.
//!
//! Each method returns its splices in order, or `None` for an unsupported layout. The caller parses
//! the result again to verify it.

use std::ops::Range;

use serde_json::Value;

use super::text::{
    Splice, begins_line, column, dash_before, indentation, line_end, line_start,
    with_line_endings_of,
};
use super::yaml_style::YamlStyle;
use crate::yaml::tree::{Kind, Node, Style};

pub struct Collection<'a> {
    pub text: &'a str,
    pub yaml_style: YamlStyle,
    /// The key whose value this collection is.
    pub key: Option<&'a Node>,
    pub node: &'a Node,
}

/// A member of a flow collection that is alone on its lines, apart from a comma and a comment.
struct OwnLine {
    comma: bool,
}

impl Collection<'_> {
    pub fn replace(&self, index: usize, value: &Value) -> Option<Vec<Splice>> {
        let (key, old) = self.node.member(index)?;
        let (span, flow) = (self.span(index)?, self.node.is_flow());
        if let (Some(style), Some(new)) = (old.style(), value.as_str())
            && !old.is_omitted(self.text)
        {
            let mut start = old.span.start;
            if style == Style::Block {
                let header = &self.text[span.start..line_end(self.text, span.start)];
                start = span.start + header.rfind(['|', '>']).filter(|_| !header.contains('#'))?;
            }
            return self.splices([(start..span.end, self.yaml_style.string(new, style, flow))]);
        }
        let Some(key) = key.filter(|_| !flow) else {
            let start = old.span.start.min(span.end);
            let new = self.yaml_style.flow(value, flow, indentation(self.text, span.start));
            return self.splices([(start..span.end, new)]);
        };
        let old = self.after_colon(key)?..span.end;
        let new = self.yaml_style.under_key(value, column(self.text, span.start));
        if !new.starts_with('\n') {
            return self.splices([(old, new)]);
        }
        // A comment on the key's line stays on it.
        let end = line_end(self.text, span.end);
        self.splices([(old, String::new()), (end..end, new)])
    }

    pub fn insert(&self, index: usize, key: Option<&str>, value: &Value) -> Option<Vec<Splice>> {
        if self.node.is_flow() {
            return self.insert_in_flow(index, key, value);
        }
        let neighbour = index.saturating_sub(1);
        let (span, (_, like)) = (self.span(neighbour)?, self.node.member(neighbour)?);
        let at = column(self.text, span.start);
        let new = match key {
            Some(key) => {
                format!(
                    "{}:{}",
                    self.yaml_style.key(key, false),
                    self.yaml_style.under_key(value, at)
                )
            }
            None => {
                let gap = self.text.get(span.start + 1..start(like)?);
                let gap = gap.filter(|gap| gap.trim_matches(' ').is_empty()).unwrap_or(" ");
                match like.is_flow() {
                    true => format!("-{gap}{}", self.yaml_style.flow(value, false, "")),
                    false => format!("-{gap}{}", self.yaml_style.item(value, at + 1 + gap.len())),
                }
            }
        };
        if index == 0 {
            return self.splices([(span.start..span.start, format!("{new}\n{:at$}", ""))]);
        }
        let mut end = line_end(self.text, span.end);
        if key.is_some() || value.is_object() {
            end = self.past_comments_of_member(end, at, key.is_some());
        }
        self.splices([(end..end, format!("\n{:at$}{new}", ""))])
    }

    fn insert_in_flow(
        &self,
        index: usize,
        key: Option<&str>,
        value: &Value,
    ) -> Option<Vec<Splice>> {
        let member = |at: usize| {
            let key = key.map(|key| self.yaml_style.key(key, true) + ": ").unwrap_or_default();
            key + &self.yaml_style.flow(value, true, indentation(self.text, at))
        };
        if self.node.children.is_empty() {
            let at = self.node.span.start + 1;
            return self.splices([(at..at, member(at))]);
        }
        let neighbour = index.saturating_sub(1);
        let span = self.span(neighbour)?;
        let (new, indent) = (member(span.start), indentation(self.text, span.start));
        let own_line = self.own_line(neighbour);
        if index == 0 {
            let gap = own_line.map_or(" ".into(), |_| format!("\n{indent}"));
            return self.splices([(span.start..span.start, format!("{new},{gap}"))]);
        }
        let after = span.end..span.end;
        if let Some(OwnLine { comma }) = own_line {
            let (before, behind) = if comma { ("", ",") } else { (",", "") };
            let (end, line) = (line_end(self.text, span.end), format!("\n{indent}{new}{behind}"));
            return self.splices([(after, before.into()), (end..end, line)]);
        }
        let separator = self.gap_before(neighbour).map_or(", ", |gap| &self.text[gap]);
        self.splices([(after, separator.replace('\r', "") + &new)])
    }

    pub fn remove(&self, index: usize) -> Option<Vec<Splice>> {
        let span = self.span(index)?;
        let cut = |range: Range<usize>| (range, String::new());
        if !self.node.is_flow() {
            // The first key of a list's item shares its line with the dash.
            if !begins_line(self.text, span.start) {
                let next = self.span(index + 1)?.start;
                let commented = self.text.get(line_end(self.text, span.end)..next)?.contains('#');
                return self.splices([cut(span.start..if commented { span.end } else { next })]);
            }
            let lines = cut(self.lines(span)?);
            if index > 0 || self.node.member(1).is_some() {
                return self.splices([lines]);
            }
            // A key with nothing under it is null, and would leave nothing to add to later.
            let at = self.after_colon(self.key?)?;
            let empty = if self.node.is_mapping() { " {}" } else { " []" };
            return self.splices([(at..at, empty.into()), lines]);
        }
        if let Some(OwnLine { comma }) = self.own_line(index) {
            let lines = cut(self.lines(span)?);
            if comma || index == 0 {
                return self.splices([lines]);
            }
            // JSON forbids the trailing comma that would be left.
            let at = self.comma_after(index - 1)?;
            return self.splices([cut(at..at + 1), lines]);
        }
        let range = match (self.gap_before(index), self.gap_before(index + 1)) {
            (Some(before), _) => before.start..span.end,
            (None, Some(after)) => span.start..after.end,
            (None, None) => span.start..self.comma_after(index).map_or(span.end, |at| at + 1),
        };
        self.splices([cut(range)])
    }

    fn splices<const N: usize>(&self, splices: [Splice; N]) -> Option<Vec<Splice>> {
        let with_breaks = |(range, new): Splice| {
            self.text.get(range.clone())?;
            Some((range.clone(), with_line_endings_of(self.text, range.start, &new)))
        };
        splices.into_iter().map(with_breaks).collect()
    }

    /// From a member's key, dash or first byte to its last byte.
    fn span(&self, index: usize) -> Option<Range<usize>> {
        let (key, value) = self.node.member(index)?;
        let mut first = start(key.unwrap_or(value))?;
        if self.node.kind == (Kind::List { flow: false }) {
            first = dash_before(self.text, first)?;
        }
        Some(first..self.end(key, value)?).filter(|span| self.text.get(span.clone()).is_some())
    }

    fn end(&self, key: Option<&Node>, value: &Node) -> Option<usize> {
        match value.kind {
            Kind::Mapping { flow: false } => {
                value.entries().last().and_then(|(key, value)| self.end(Some(key), value))
            }
            Kind::List { flow: false } => self.end(None, value.children.last()?),
            _ if value.is_omitted(self.text) => self.after_colon(key?),
            _ => {
                // A block scalar's span includes the blank lines after it.
                let written = self.text.get(value.span.clone())?;
                let written = written.trim_end_matches([' ', '\t', '\r', '\n']);
                (!written.is_empty()).then(|| value.span.start + written.len())
            }
        }
    }

    fn after_colon(&self, key: &Node) -> Option<usize> {
        let rest = self.text.get(key.span.end..)?.trim_start_matches([' ', '\t']);
        rest.starts_with(':').then(|| self.text.len() - rest.len() + 1)
    }

    /// Skips the commented-out lines that belong to a member: those indented deeper, and list items
    /// under a key.
    fn past_comments_of_member(&self, mut end: usize, column: usize, keyed: bool) -> usize {
        while let Some(next) = self.text[end..].find('\n').map(|offset| end + offset + 1) {
            let line = &self.text[next..line_end(self.text, next)];
            let content = line.trim_start_matches([' ', '#']);
            let deeper = line.len() - content.len() > column + 2;
            if !line.trim_start().starts_with('#') || !(deeper || keyed && content.starts_with('-'))
            {
                break;
            }
            end = next + line.len();
        }
        end
    }

    fn own_line(&self, index: usize) -> Option<OwnLine> {
        let span = self.span(index)?;
        let rest = self.text[span.end..line_end(self.text, span.end)].trim_start();
        let comma = rest.starts_with(',');
        let rest = rest.strip_prefix(',').unwrap_or(rest).trim_start();
        let alone =
            begins_line(self.text, span.start) && (rest.is_empty() || rest.starts_with('#'));
        (alone && (comma || self.node.member(index + 1).is_none())).then_some(OwnLine { comma })
    }

    /// What separates a flow member from the one before, unless a comment is part of it.
    fn gap_before(&self, index: usize) -> Option<Range<usize>> {
        let gap = self.span(index.checked_sub(1)?)?.end..self.span(index)?.start;
        (self.text.get(gap.clone())?.trim() == ",").then_some(gap)
    }

    fn comma_after(&self, index: usize) -> Option<usize> {
        let rest = self.text[self.span(index)?.end..].trim_start();
        rest.starts_with(',').then(|| self.text.len() - rest.len())
    }

    /// The span's whole lines and the line break before them, so that a missing final newline stays
    /// missing.
    fn lines(&self, span: Range<usize>) -> Option<Range<usize>> {
        // The first line has no break before it, so it takes its own.
        let Some(above) = self.text[..line_start(self.text, span.start)].strip_suffix('\n') else {
            return Some(0..span.end + self.text[span.end..].find('\n')? + 1);
        };
        Some(above.strip_suffix('\r').unwrap_or(above).len()..line_end(self.text, span.end))
    }
}

fn start(node: &Node) -> Option<usize> {
    match node.kind {
        Kind::Mapping { flow: false } | Kind::List { flow: false } => start(node.children.first()?),
        _ => Some(node.span.start),
    }
}
