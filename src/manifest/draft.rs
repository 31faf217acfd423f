//! A document under edit. Every step is taken twice, in the text and in the value that the text
//! should come to, and the two are compared at the end.

use std::ops::Range;

use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::collection::Collection;
use super::house::{House, is_sorted};
use super::scalar;
use super::text::line_end;
use crate::yaml;
use crate::yaml::tree::{self, Kind, Node, Style};

/// Each step parses the text again, so this bounds the time that a degenerate file can take.
pub const MAX_STEPS: usize = 500;
const UNUSUAL: &str = "the layout here is unusual; edit it by hand";

/// Keys, and indices as text, from the root.
pub type Path<'a> = &'a [&'a str];

pub struct Refusal {
    pub line: usize,
    pub reason: String,
}

pub struct Draft {
    text: String,
    root: Node,
    intended: Value,
    was_json: bool,
    steps: usize,
}

impl Draft {
    pub fn new(text: &str) -> Result<Draft, yaml::Error> {
        let (root, intended) = (tree::parse(text)?, yaml::read(text)?);
        Ok(Draft { text: text.into(), root, intended, was_json: is_json(text), steps: 0 })
    }

    /// The text, if it reads back as intended.
    pub fn finish(self) -> Option<String> {
        let as_intended = yaml::read::<Value>(&self.text).is_ok_and(|read| read == self.intended);
        (as_intended && (!self.was_json || is_json(&self.text))).then_some(self.text)
    }

    pub fn get(&self, path: Path) -> Option<&Value> {
        path.iter().try_fold(&self.intended, |value, key| match value {
            Value::Array(items) => items.get(key.parse::<usize>().ok()?),
            _ => value.get(key),
        })
    }

    /// Blames the node at `path`, or the nearest one above it.
    pub fn refusal(&self, path: Path, reason: impl Into<String>) -> Refusal {
        Refusal { line: self.line(path), reason: reason.into() }
    }

    pub fn line(&self, path: Path) -> usize {
        self.trail(path).last().map_or(1, |(key, node)| key.unwrap_or(node).line)
    }

    /// The line of a byte of the string at `path`.
    pub fn line_within(&self, path: Path, at: usize) -> usize {
        let source =
            self.node(path).ok().and_then(|(_, node)| scalar::locate(&self.text, node, at..at + 1));
        source.map_or_else(
            || self.line(path),
            |source| 1 + self.text[..source.start].matches('\n').count(),
        )
    }

    /// Makes `path` hold `value`, touching no part of it that is right already.
    pub fn assign(&mut self, path: Path, value: &Value) -> Result<(), Refusal> {
        let Some((last, parent)) = path.split_last() else {
            return Err(self.refusal(path, UNUSUAL));
        };
        match (self.get(path).cloned(), value) {
            (Some(old), _) if old == *value => Ok(()),
            (Some(Value::Object(old)), Value::Object(new)) if !old.is_empty() => {
                new.iter()
                    .try_for_each(|(key, value)| self.assign(&[path, &[key]].concat(), value))?;
                let mut stale = old.keys().filter(|key| !new.contains_key(*key));
                stale.try_for_each(|key| self.remove(&[path, &[key]].concat()))
            }
            (Some(Value::Array(old)), Value::Array(new)) if !old.is_empty() => {
                for (index, item) in new.iter().enumerate() {
                    match index < old.len() {
                        true => self.assign(&[path, &[&index.to_string()]].concat(), item)?,
                        false => self.insert(path, index, item)?,
                    }
                }
                (new.len()..old.len())
                    .rev()
                    .try_for_each(|index| self.remove(&[path, &[&index.to_string()]].concat()))
            }
            (Some(_), _) => {
                let (collection, index) = self.member(path)?;
                let text = collection.replace(index, value);
                self.step(path, text, path, |old| *old = value.clone())
            }
            (None, _) if self.get(parent).is_none_or(is_empty) && !self.holds_comment(parent) => {
                self.assign(parent, &json!({*last: value}))
            }
            (None, _) => {
                let collection = self.collection(parent)?;
                let in_order = collection.house.sorted && is_sorted(collection.node);
                let keys = collection.node.entries().map(|(key, _)| key.text());
                let index = keys.take_while(|key| !in_order || *key < Some(last)).count();
                let text = collection.insert(index, Some(last), value);
                self.step(
                    parent,
                    text.filter(|_| collection.node.is_mapping()),
                    parent,
                    |mapping| {
                        mapping[last] = value.clone();
                    },
                )
            }
        }
    }

    pub fn insert(&mut self, list: Path, index: usize, value: &Value) -> Result<(), Refusal> {
        let items = match self.get(list) {
            Some(Value::Array(items))
                if !items.is_empty() || value.is_string() || self.holds_comment(list) =>
            {
                items.len()
            }
            Some(other) if !is_empty(other) => return Err(self.refusal(list, "this is not a list")),
            _ => return self.assign(list, &json!([value])),
        };
        let text = self.collection(list)?.insert(index, None, value).filter(|_| index <= items);
        self.step(list, text, list, |list| {
            list.as_array_mut().into_iter().for_each(|items| items.insert(index, value.clone()));
        })
    }

    pub fn remove(&mut self, path: Path) -> Result<(), Refusal> {
        let Some((last, parent)) = path.split_last().filter(|_| self.get(path).is_some()) else {
            return Ok(());
        };
        let (collection, index) = self.member(path)?;
        let text = collection.remove(index);
        self.step(path, text, parent, |parent| match parent {
            Value::Array(items) => drop(items.remove(index)),
            Value::Object(entries) => drop(entries.shift_remove(*last)),
            _ => {}
        })
    }

    /// Replaces a part of a string, and leaves the rest as it is folded and quoted.
    pub fn splice(&mut self, path: Path, range: Range<usize>, new: &str) -> Result<(), Refusal> {
        let text = scalar::splice(&self.text, self.node(path)?.1, range.clone(), new);
        let whole = self.get(path).and_then(Value::as_str).unwrap_or_default();
        let value = whole.get(..range.start).zip(whole.get(range.end..));
        let value = value.map(|(head, tail)| format!("{head}{new}{tail}"));
        let in_flow = self.member(path)?.0.node.is_flow();
        if let (Some(Style::Plain), Some(value)) = (self.node(path)?.1.style(), &value)
            && !scalar::is_plain_safe(value, in_flow)
        {
            return self.assign(path, &value.as_str().into());
        }
        self.step(path, text.filter(|_| value.is_some()), path, |old| *old = value.into())
    }

    /// Removes a key whose collection has been emptied, unless that would take a comment along.
    pub fn prune(&mut self, path: Path) -> Result<(), Refusal> {
        if !self.get(path).is_some_and(is_empty) || self.holds_comment(path) {
            return Ok(());
        }
        let (key, node) = self.node(path)?;
        let start = key.unwrap_or(node).span.start;
        let commented = self.text[start..line_end(&self.text, start)].contains('#');
        if commented && !self.member(path)?.0.node.is_flow() { Ok(()) } else { self.remove(path) }
    }

    fn holds_comment(&self, path: Path) -> bool {
        let brackets = self.node(path).ok().filter(|(_, node)| node.is_flow());
        brackets
            .and_then(|(_, node)| self.text.get(node.span.clone()))
            .is_some_and(|inside| inside.contains('#'))
    }

    fn step(
        &mut self,
        blamed: Path,
        text: Option<String>,
        changed: Path,
        change: impl FnOnce(&mut Value),
    ) -> Result<(), Refusal> {
        self.steps += 1;
        if self.steps > MAX_STEPS {
            return Err(self.refusal(blamed, format!("it takes more than {MAX_STEPS} edits")));
        }
        let unusual = self.refusal(blamed, UNUSUAL);
        let parsed = text.and_then(|text| Some((tree::parse(&text).ok()?, text)));
        if parsed
            .as_ref()
            .is_some_and(|(root, text)| ends_open(root, text) != ends_open(&self.root, &self.text))
        {
            return Err(self.refusal(
                blamed,
                "the file ends in a block of text with no final newline, which would \
                 change; add one",
            ));
        }
        let value = changed.iter().try_fold(&mut self.intended, |value, key| match value {
            Value::Array(items) => items.get_mut(key.parse::<usize>().ok()?),
            _ => value.get_mut(key),
        });
        let (parsed, value) = parsed.zip(value).ok_or(unusual)?;
        (self.root, self.text) = parsed;
        change(value);
        Ok(())
    }

    /// The keys and nodes from the root along `path`, as far as they are written out.
    fn trail(&self, path: Path) -> Vec<(Option<&Node>, &Node)> {
        let mut trail = vec![(None, &self.root)];
        for step in path {
            let (_, node) = trail[trail.len() - 1];
            let entry = node.entry(step).map(|(key, value)| (Some(key), value));
            let Some(next) = entry.or_else(|| Some((None, node.item(step)?))) else { break };
            trail.push(next);
        }
        trail
    }

    /// The node at `path`, if it is written there and nowhere else.
    fn node(&self, path: Path) -> Result<(Option<&Node>, &Node), Refusal> {
        let trail = self.trail(path);
        let (key, last) = trail[trail.len() - 1];
        let whole = trail.len() > path.len();
        let obstacle = trail.iter().find_map(|(key, node)| {
            let line = key.unwrap_or(node).line;
            match node.kind {
                Kind::Alias => Some((line, "an alias")),
                _ if node.shared => Some((line, "an anchor that other places share")),
                _ => node.tag.as_ref().map(|_| (line, "a tag")),
            }
        });
        let merged = last.entry("<<").filter(|_| !whole).map(|(key, _)| (key.line, "a merge key"));
        match obstacle.or(merged) {
            Some((line, what)) => Err(Refusal {
                line,
                reason: format!(
                    "{what} is on the way to the edit, which could then mean more than it says; \
                     write that part out plainly"
                ),
            }),
            None if whole => Ok((key, last)),
            None => Err(self.refusal(path, UNUSUAL)),
        }
    }

    fn collection(&self, path: Path) -> Result<Collection<'_>, Refusal> {
        let (key, node) = self.node(path)?;
        let house = House::of(&self.text, &self.root, node);
        Ok(Collection { text: &self.text, house, key, node })
    }

    /// The collection that holds `path`, and the place in it.
    fn member(&self, path: Path) -> Result<(Collection<'_>, usize), Refusal> {
        let (_, node) = self.node(path)?;
        let collection = self.collection(&path[..path.len() - 1])?;
        let child = collection.node.children.iter().position(|child| std::ptr::eq(child, node));
        let index = child.ok_or_else(|| self.refusal(path, UNUSUAL))?;
        let per_member = if collection.node.is_mapping() { 2 } else { 1 };
        Ok((collection, index / per_member))
    }
}

/// Parsers differ on whether such a block ends in a newline. To Kubernetes it does not, until a
/// line follows it.
fn ends_open(root: &Node, text: &str) -> bool {
    let last =
        std::iter::successors(Some(root), |node| node.children.last()).last().unwrap_or(root);
    last.style() == Some(Style::Block)
        && last.text().is_some_and(|value| value.ends_with('\n'))
        && text.get(last.span.end..).is_some_and(|rest| rest.is_empty())
        && !text.ends_with('\n')
}

fn is_empty(value: &Value) -> bool {
    value.is_null() || *value == json!({}) || *value == json!([])
}

fn is_json(text: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(text).is_ok()
}
