//! Detects a file's layout conventions, and writes new values in the same style.

use serde_json::Value;

use super::scalar;
use super::text::{column, dash_before, indentation};
use crate::yaml::tree::{Kind, Node, Style};

pub struct YamlStyle {
    /// For JSON, one level of indentation, which is empty if the file is all on one line.
    pub json: Option<String>,
    /// The columns from a key to the keys nested under it.
    mapping_indent: usize,
    /// The columns from a key to the dashes of its list.
    list_indent: usize,
    /// The columns from a dash to its item.
    item_indent: usize,
    /// Whether keys are in alphabetical order, as Go writes them.
    sorted: bool,
    key_style: Style,
    pub style: Style,
}

impl YamlStyle {
    /// New strings are quoted as those in `near` are.
    pub fn of(text: &str, root: &Node, near: &Node) -> YamlStyle {
        let first_key = |node: &Node| Some(column(text, node.children.first()?.span.start));
        let spec = root.get("spec");
        let (key, containers) = spec.and_then(|spec| spec.entry("containers")).unzip();
        let container = containers.and_then(|list| list.children.first());
        let dash = container.and_then(|item| dash_before(text, item.children.first()?.span.start));
        let dash = dash.map(|at| column(text, at));
        let distance = |from: Option<usize>, to: Option<usize>| to?.checked_sub(from?);
        let root_key = root.children.first();
        let key_style = root_key.and_then(Node::style).unwrap_or(Style::Plain);
        let json = root.is_flow() && key_style == Style::Double;
        let level = root_key.map_or("", |key| indentation(text, key.span.start));
        YamlStyle {
            json: json.then(|| level.into()),
            mapping_indent: distance(first_key(root), spec.and_then(first_key))
                .unwrap_or(2)
                .clamp(1, 8),
            list_indent: distance(key.map(|key| column(text, key.span.start)), dash).unwrap_or(0),
            item_indent: distance(dash, container.and_then(first_key)).unwrap_or(2).clamp(2, 8),
            sorted: sorts_keys(root),
            key_style,
            style: usual_style(near).or_else(|| usual_style(root)).unwrap_or(Style::Double),
        }
    }

    pub fn string(&self, value: &str, style: Style, in_flow: bool) -> String {
        scalar::render(value, if self.json.is_some() { Style::Double } else { style }, in_flow)
    }

    pub fn key(&self, key: &str, in_flow: bool) -> String {
        self.string(key, self.key_style, in_flow)
    }

    /// Renders a value inline. Continuation lines, which only JSON has, begin with `indent`.
    pub fn flow(&self, value: &Value, in_flow: bool, indent: &str) -> String {
        let level = self.json.as_deref().unwrap_or_default();
        let inner = format!("{indent}{level}");
        let flow = |value| self.flow(value, true, &inner);
        let (open, members, close): (_, Vec<_>, _) = match value {
            Value::String(text) => return self.string(text, self.style, in_flow),
            Value::Array(items) => ('[', items.iter().map(flow).collect(), ']'),
            Value::Object(_) => {
                let entry = |(key, value)| format!("{}: {}", self.key(key, true), flow(value));
                ('{', self.entries(value).into_iter().map(entry).collect(), '}')
            }
            other => return other.to_string(),
        };
        if level.is_empty() || members.is_empty() {
            return format!("{open}{}{close}", members.join(", "));
        }
        format!("{open}\n{inner}{}\n{indent}{close}", members.join(&format!(",\n{inner}")))
    }

    /// Renders the text after the colon of a block key at `column`.
    pub fn under_key(&self, value: &Value, column: usize) -> String {
        let line = |column, text: String| format!("\n{:column$}{text}", "");
        match value {
            Value::Object(entries) if !entries.is_empty() => {
                line(column + self.mapping_indent, self.item(value, column + self.mapping_indent))
            }
            Value::Array(items) if !items.is_empty() => {
                let (dash, gap) = (column + self.list_indent, self.item_indent);
                let item =
                    |item| line(dash, format!("{:gap$}{}", "-", self.item(item, dash + gap)));
                items.iter().map(item).collect()
            }
            _ => format!(" {}", self.flow(value, false, "")),
        }
    }

    /// Renders a value that starts at `column`, such as a list item after its dash.
    pub fn item(&self, value: &Value, column: usize) -> String {
        let entry =
            |(key, value)| format!("{}:{}", self.key(key, false), self.under_key(value, column));
        match self.entries(value).into_iter().map(entry).collect::<Vec<_>>() {
            lines if lines.is_empty() => self.flow(value, false, ""),
            lines => lines.join(&format!("\n{:column$}", "")),
        }
    }

    fn entries<'v>(&self, value: &'v Value) -> Vec<(&'v str, &'v Value)> {
        let entries = value.as_object().into_iter().flatten();
        let mut entries: Vec<_> = entries.map(|(key, value)| (key.as_str(), value)).collect();
        if self.sorted {
            entries.sort_by_key(|(key, _)| *key);
        }
        entries
    }
}

pub fn sorts_keys(root: &Node) -> bool {
    let container = root.get("spec").and_then(|spec| spec.get("containers")?.children.first());
    container.is_some_and(|node| node.entries().count() > 2 && is_sorted(node))
}

pub fn is_sorted(mapping: &Node) -> bool {
    mapping.entries().map(|(key, _)| key.text()).is_sorted()
}

/// The most common quoting style among the strings that could have been written in any style.
fn usual_style(node: &Node) -> Option<Style> {
    fn gather(node: &Node, styles: &mut Vec<Style>) {
        match &node.kind {
            Kind::Scalar { value, style } if scalar::is_plain_safe(value, false) => {
                styles.push(*style)
            }
            Kind::Mapping { .. } => node.entries().for_each(|(_, value)| gather(value, styles)),
            _ => node.children.iter().for_each(|item| gather(item, styles)),
        }
    }
    let mut styles = Vec::new();
    gather(node, &mut styles);
    let count = |style: &Style| styles.iter().filter(|seen| *seen == style).count();
    [Style::Single, Style::Plain, Style::Double]
        .into_iter()
        .max_by_key(count)
        .filter(|s| count(s) > 0)
}
