//! A document as a tree that knows where each scalar is in the text.

use std::collections::HashSet;
use std::ops::Range;

use granit_parser::{Event, Parser, ScalarStyle, StructureStyle};

use super::{Error, MAX_BYTES, MAX_DEPTH, MAX_NODES};

#[derive(Debug)]
pub struct Node {
    pub kind: Kind,
    /// A scalar's bytes, with its quotes but without a block header, or a flow collection's with
    /// its brackets. It is meaningless for a block collection.
    pub span: Range<usize>,
    pub line: usize,
    anchor: Option<usize>,
    /// Whether an alias repeats it elsewhere.
    pub is_aliased: bool,
    pub tag: Option<Box<Tag>>,
    /// A list's items, or a mapping's keys and values, alternating.
    pub children: Vec<Node>,
}

#[derive(Debug)]
pub struct Tag {
    pub written: String,
    /// Whether YAML itself gives it a meaning, as it does `!!str`.
    pub standard: bool,
}

#[derive(Debug, PartialEq)]
pub enum Kind {
    Scalar { value: String, style: Style },
    List { flow: bool },
    Mapping { flow: bool },
    Alias,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    Plain,
    Single,
    Double,
    Block,
}

impl Node {
    pub fn entries(&self) -> impl Iterator<Item = (&Node, &Node)> {
        let children = if self.is_mapping() { &self.children[..] } else { &[] };
        children.as_chunks().0.iter().map(|[key, value]| (key, value))
    }

    /// This node and all its descendants, in text order.
    pub fn descendants(&self) -> impl Iterator<Item = &Node> {
        let mut waiting = vec![self];
        std::iter::from_fn(move || {
            waiting.pop().inspect(|node| waiting.extend(node.children.iter().rev()))
        })
    }

    pub fn entry(&self, name: &str) -> Option<(&Node, &Node)> {
        self.entries().find(|(key, _)| key.text() == Some(name))
    }

    pub fn get(&self, name: &str) -> Option<&Node> {
        self.entry(name).map(|(_, value)| value)
    }

    /// A list's item, by its index as text.
    pub fn item(&self, index: &str) -> Option<&Node> {
        self.children.get(index.parse::<usize>().ok()?).filter(|_| !self.is_mapping())
    }

    /// An item, or a key with its value.
    pub fn member(&self, index: usize) -> Option<(Option<&Node>, &Node)> {
        match self.is_mapping() {
            true => Some((self.children.get(2 * index), self.children.get(2 * index + 1)?)),
            false => Some((None, self.children.get(index)?)),
        }
    }

    pub fn member_count(&self) -> usize {
        self.children.len() / if self.is_mapping() { 2 } else { 1 }
    }

    pub fn is_mapping(&self) -> bool {
        matches!(self.kind, Kind::Mapping { .. })
    }

    pub fn is_flow(&self) -> bool {
        matches!(self.kind, Kind::List { flow: true } | Kind::Mapping { flow: true })
    }

    pub fn error(&self, text: &str, message: String) -> Error {
        let before = text.get(..self.span.start).unwrap_or_default();
        let column = 1 + before.chars().rev().take_while(|c| *c != '\n').count();
        Error::At { line: self.line, column, message }
    }

    fn mark_shared(&mut self, aliased: &HashSet<usize>) {
        self.is_aliased = self.anchor.is_some_and(|anchor| aliased.contains(&anchor));
        self.children.iter_mut().for_each(|child| child.mark_shared(aliased));
    }

    pub fn text(&self) -> Option<&str> {
        match &self.kind {
            Kind::Scalar { value, .. } => Some(value),
            _ => None,
        }
    }

    pub fn style(&self) -> Option<Style> {
        match self.kind {
            Kind::Scalar { style, .. } => Some(style),
            _ => None,
        }
    }

    /// Whether nothing at all was written here, as opposed to an explicit `null` or `~`.
    pub fn is_omitted(&self, text: &str) -> bool {
        self.style() == Some(Style::Plain)
            && matches!(self.text(), Some("" | "~"))
            && text.get(self.span.clone()) != Some("~")
    }
}

#[cfg(test)]
thread_local! {
    pub static PARSES: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// Parses the one document of `text`, which must have no byte-order mark.
pub fn parse(text: &str) -> Result<Node, Error> {
    if text.len() > MAX_BYTES {
        return Err(Error::TooLarge);
    }
    #[cfg(test)]
    PARSES.set(PARSES.get() + 1);
    let mut open: Vec<Node> = Vec::new();
    let mut root = None;
    let (mut nodes, mut aliased) = (0, HashSet::new());
    let options = granit_parser::options! { emit_comments: false };
    for event in Parser::new_from_str_with_options(text, options) {
        let (event, span) = event.map_err(|error| scan_error(text, error))?;
        let line = span.start.line();
        let node = |kind| Node {
            kind,
            span: span.byte_range().unwrap_or_default(),
            line,
            anchor: event.anchor_id().filter(|id| *id != 0),
            is_aliased: false,
            tag: event.tag().map(|tag| {
                let written = format!("{}{}", tag.original_handle(), tag.suffix());
                let standard =
                    tag.is_yaml_core_schema() || matches!(&*written, "!!binary" | "!!merge");
                Box::new(Tag { written, standard })
            }),
            children: Vec::new(),
        };
        nodes += usize::from(event.is_node());
        if nodes > MAX_NODES {
            return Err(Error::TooManyNodes { line });
        }
        let finished = match &event {
            Event::Scalar { value, style, .. } => {
                Some(node(Kind::Scalar { value: value.to_string(), style: style_of(*style) }))
            }
            Event::Alias { .. } => {
                aliased.extend(event.alias_id());
                Some(node(Kind::Alias))
            }
            Event::SequenceStart { style, .. } => {
                open.push(node(Kind::List { flow: *style == StructureStyle::Flow }));
                None
            }
            Event::MappingStart { style, .. } => {
                open.push(node(Kind::Mapping { flow: *style == StructureStyle::Flow }));
                None
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => open.pop().map(|mut closed| {
                // The closing token's span includes the whitespace and comment after it.
                closed.span.end =
                    span.byte_range().unwrap_or_default().start + usize::from(closed.is_flow());
                closed
            }),
            _ => None,
        };
        if open.len() > MAX_DEPTH {
            return Err(Error::TooDeep { line });
        }
        match (finished, open.last_mut()) {
            (None, _) => {}
            (Some(node), Some(parent)) => parent.children.push(node),
            // A stray `---` opens a document with nothing in it.
            (Some(node), None) if node.is_omitted(text) => {}
            (Some(node), None) if root.is_some() => {
                return Err(Error::SeveralDocuments { line: node.line });
            }
            (Some(node), None) => root = Some(node),
        }
    }
    let mut root = root.ok_or(Error::Empty)?;
    root.mark_shared(&aliased);
    Ok(root)
}

fn style_of(style: ScalarStyle) -> Style {
    match style {
        ScalarStyle::Plain { .. } => Style::Plain,
        ScalarStyle::SingleQuoted { .. } => Style::Single,
        ScalarStyle::DoubleQuoted { .. } => Style::Double,
        _ => Style::Block,
    }
}

fn scan_error(text: &str, error: granit_parser::ScanError) -> Error {
    let line = error.marker().line();
    // The scanner looks ahead through flow collections, so it can hit its own limit before ours.
    if matches!(error.kind(), granit_parser::ErrorKind::RecursionLimitExceeded) {
        return Error::TooDeep { line };
    }
    let mut message = error.info();
    // An unquoted version range, `>=1.20`, ends up here.
    if message.contains("block scalar, did not find expected comment") {
        message = "a value that starts with `>` or `|` needs quotes".into();
    }
    // A no-break space pasted from a web page looks normal, and breaks that line or the next.
    let mut near = text.lines().zip(1..).take(line).skip(line.saturating_sub(2));
    if let Some((_, number)) = near.find(|(text, _)| text.contains('\u{a0}')) {
        message +=
            &format!("; line {number} has a no-break space, which is not whitespace in YAML");
    }
    if message.contains("anchor or alias") {
        message += "; a value that starts with `*` or `&` needs quotes";
    }
    Error::At { line, column: error.marker().col() + 1, message }
}
