//! Splices in a list of strings, in the list's own style.
//!
//! Each method returns the whole new text, or `None` for a layout it does not know. None of them
//! is trusted: the editor re-reads the result.

use std::ops::Range;

use super::scalar;
use crate::yaml::tree::{Kind, Node, Style};

pub struct List<'a> {
    text: &'a str,
    key: &'a Node,
    node: &'a Node,
    flow: bool,
}

/// A flow item with a line to itself, apart from its comma and a comment.
struct OwnLine {
    comma: bool,
}

impl<'a> List<'a> {
    pub fn new(text: &'a str, key: &'a Node, node: &'a Node) -> Option<Self> {
        let Kind::List { flow } = node.kind else { return None };
        Some(List { text, key, node, flow })
    }

    pub fn replace(&self, index: usize, value: &str) -> Option<String> {
        let item = self.node.children.get(index)?;
        let style = item.style()?;
        let mut span = self.span(index)?;
        if style == Style::Block {
            let dash = self.dash(index)?;
            let header = &self.text[dash..self.line_end(dash)];
            if header.contains('#') {
                return None;
            }
            span.start = dash + header.find(['|', '>'])?;
        }
        Some(self.spliced([(span, self.render(value, style))]))
    }

    pub fn insert(&self, index: usize, value: &str) -> Option<String> {
        let new = self.render(value, self.usual_style());
        let Some(previous) = index.checked_sub(1) else {
            let at = self.node.span.start + 1;
            let empty = self.flow && self.node.children.is_empty();
            return empty.then(|| self.spliced([(at..at, new)]));
        };
        let span = self.span(previous)?;
        let end = self.line_end(span.end);
        let newline = self.newline(end);
        if !self.flow {
            let dash = self.dash(previous)?;
            let indent = &self.text[self.line_start(dash)..dash];
            let gap = self.text.get(dash + 1..span.start).filter(|gap| is_blank(gap));
            let line = format!("{newline}{indent}-{}{new}", gap.unwrap_or(" "));
            return Some(self.spliced([(end..end, line)]));
        }
        let after = span.end..span.end;
        if let Some(OwnLine { comma }) = self.own_line(previous) {
            let indent = &self.text[self.line_start(span.start)..span.start];
            let (before, behind) = if comma { ("", ",") } else { (",", "") };
            let line = format!("{newline}{indent}{new}{behind}");
            return Some(self.spliced([(after, before.into()), (end..end, line)]));
        }
        let separator = self.gap_before(previous).map_or(", ", |gap| &self.text[gap]);
        Some(self.spliced([(after, format!("{separator}{new}"))]))
    }

    pub fn remove(&self, index: usize) -> Option<String> {
        let span = self.span(index)?;
        let cut = |range: Range<usize>| (range, String::new());
        if !self.flow {
            let lines = cut(self.lines(self.dash(index)?..span.end)?);
            if self.node.children.len() > 1 {
                return Some(self.spliced([lines]));
            }
            // A key with nothing under it is null, and would leave no list to add to later.
            let at = self.key.span.end + self.text[self.key.span.end..].find(':')? + 1;
            return Some(self.spliced([(at..at, " []".into()), lines]));
        }
        if let Some(OwnLine { comma }) = self.own_line(index) {
            let lines = cut(self.lines(span)?);
            if comma || index == 0 {
                return Some(self.spliced([lines]));
            }
            // JSON forbids the trailing comma that would be left.
            let at = self.comma_after(index - 1)?;
            return Some(self.spliced([cut(at..at + 1), lines]));
        }
        let range = match (self.gap_before(index), self.gap_before(index + 1)) {
            (Some(before), _) => before.start..span.end,
            (None, Some(after)) => span.start..after.end,
            (None, None) => span.start..self.comma_after(index).map_or(span.end, |at| at + 1),
        };
        Some(self.spliced([cut(range)]))
    }

    /// The ranges must be in order and must not overlap.
    fn spliced<const N: usize>(&self, splices: [(Range<usize>, String); N]) -> String {
        let mut text = self.text.to_string();
        for (range, new) in splices.into_iter().rev() {
            text.replace_range(range, &new);
        }
        text
    }

    fn render(&self, value: &str, style: Style) -> String {
        let json = self.text.trim_start().starts_with('{');
        scalar::render(value, if json { Style::Double } else { style }, self.flow)
    }

    /// By majority, because the nearest item may be quoted only out of need.
    fn usual_style(&self) -> Style {
        let count = |style: &Style| {
            self.node.children.iter().filter(|item| item.style() == Some(*style)).count()
        };
        let styles = [Style::Single, Style::Plain, Style::Double];
        styles.into_iter().max_by_key(count).unwrap_or(Style::Double)
    }

    /// Without the blank lines that a block scalar's span runs on into.
    fn span(&self, index: usize) -> Option<Range<usize>> {
        let span = &self.node.children.get(index)?.span;
        let written = self.text.get(span.clone())?.trim_end_matches([' ', '\t', '\r', '\n']);
        (!written.is_empty()).then(|| span.start..span.start + written.len())
    }

    /// The `-` of a block item, which may be lines above its text.
    fn dash(&self, index: usize) -> Option<usize> {
        let mut end = self.span(index)?.start;
        loop {
            let start = self.line_start(end);
            let line = self.text[start..end].trim_start_matches(' ');
            if line.starts_with('-') {
                return Some(end - line.len());
            }
            end = start.checked_sub(1)?;
        }
    }

    fn own_line(&self, index: usize) -> Option<OwnLine> {
        let span = self.span(index)?;
        let rest = self.text[span.end..self.line_end(span.end)].trim_start();
        let comma = rest.starts_with(',');
        let rest = rest.strip_prefix(',').unwrap_or(rest).trim_start();
        let alone = is_blank(&self.text[self.line_start(span.start)..span.start])
            && (rest.is_empty() || rest.starts_with('#'));
        (alone && (comma || index + 1 == self.node.children.len())).then_some(OwnLine { comma })
    }

    /// What separates a flow item from the one before, unless a comment is part of it.
    fn gap_before(&self, index: usize) -> Option<Range<usize>> {
        let gap = self.span(index.checked_sub(1)?)?.end..self.span(index)?.start;
        (self.text.get(gap.clone())?.trim() == ",").then_some(gap)
    }

    fn comma_after(&self, index: usize) -> Option<usize> {
        let rest = self.text[self.span(index)?.end..].trim_start();
        rest.starts_with(',').then(|| self.text.len() - rest.len())
    }

    /// Whole lines with the break before them, so that a missing final newline stays missing.
    fn lines(&self, span: Range<usize>) -> Option<Range<usize>> {
        Some(self.line_end(self.line_start(span.start).checked_sub(1)?)..self.line_end(span.end))
    }

    fn line_start(&self, at: usize) -> usize {
        self.text[..at].rfind('\n').map_or(0, |newline| newline + 1)
    }

    fn line_end(&self, at: usize) -> usize {
        let end = self.text[at..].find('\n').map_or(self.text.len(), |offset| at + offset);
        end - usize::from(self.text[..end].ends_with('\r'))
    }

    fn newline(&self, line_end: usize) -> &'static str {
        let crlf = match &self.text[line_end..] {
            "" => self.text.contains("\r\n"),
            rest => rest.starts_with('\r'),
        };
        if crlf { "\r\n" } else { "\n" }
    }
}

fn is_blank(text: &str) -> bool {
    text.chars().all(|c| c == ' ' || c == '\t')
}
