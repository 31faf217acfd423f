//! A YAML document being edited. Each step is applied both to the text and to the value that the
//! text should parse to, and the two are compared at the end.

use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::pending::{PathNode, PendingEdit, SpliceBatch, slot_for_item};
use super::scalar::{self, ScalarSource};
use super::text::{Splice, line_end, spliced};
use super::yaml_style::{is_sorted, sorts_keys};
use crate::yaml;
use crate::yaml::tree::{self, Kind, Node, Style};

/// Each step searches one collection, so this bounds the time that a degenerate file can take.
pub const MAX_STEPS: usize = 500;
const UNUSUAL_LAYOUT: &str = "the layout here is unusual; edit it by hand";

/// A path from the root: mapping keys, and list indices as strings.
pub type Path<'a> = &'a [&'a str];

pub struct Refusal {
    pub line: usize,
    pub reason: String,
}

pub struct Draft {
    text: String,
    root: Node,
    /// The edits not yet applied to `text` and `root`.
    pending: PendingEdit,
    intended: Value,
    was_json: bool,
    steps: usize,
}

impl Draft {
    pub fn new(text: &str) -> Result<Draft, yaml::Error> {
        let (root, intended) = (tree::parse(text)?, yaml::read(text)?);
        let (pending, was_json) = (PendingEdit::Keep, is_json(text));
        Ok(Draft { text: text.into(), root, pending, intended, was_json, steps: 0 })
    }

    /// The edited text, or `None` if it does not parse to the intended value.
    pub fn finish(mut self) -> Result<Option<String>, Refusal> {
        self.write_pending()?;
        let as_intended = self.steps == 0
            || yaml::read::<Value>(&self.text).is_ok_and(|read| read == self.intended);
        Ok((as_intended && (!self.was_json || is_json(&self.text))).then_some(self.text))
    }

    pub fn get(&self, path: Path) -> Option<&Value> {
        path.iter().try_fold(&self.intended, |value, key| match value {
            Value::Array(items) => items.get(key.parse::<usize>().ok()?),
            _ => value.get(key),
        })
    }

    /// A refusal with the line of the node at `path`, or of its nearest existing ancestor.
    pub fn refusal(&self, path: Path, reason: impl Into<String>) -> Refusal {
        Refusal { line: self.line(path), reason: reason.into() }
    }

    pub fn line(&self, path: Path) -> usize {
        self.nodes_along(path).last().map_or(1, |stop| stop.key.unwrap_or(stop.node).line)
    }

    /// The line number of byte `at` of the string at `path`.
    pub fn line_within(&self, path: Path, at: usize) -> usize {
        let written =
            self.editable_node(path).ok().and_then(|stop| ScalarSource::of(&self.text, stop.node));
        let source = written.and_then(|written| written.locate(at..at + 1));
        source.map_or_else(
            || self.line(path),
            |source| 1 + self.text[..source.start].matches('\n').count(),
        )
    }

    /// Sets `path` to `value`, without rewriting the parts that already match.
    pub fn assign(&mut self, path: Path, value: &Value) -> Result<(), Refusal> {
        let Some((last, parent)) = path.split_last() else {
            return Err(self.refusal(path, UNUSUAL_LAYOUT));
        };
        if self.get(path) == Some(value) {
            return Ok(());
        }
        self.write_pending_if_needed(path)?;
        match (self.get(path).cloned(), value) {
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
                let slot = self.editable_node(path)?.slot;
                self.pending_members(parent)?[slot] = PendingEdit::Replace(value.clone());
                self.update_intended(path, |old| *old = value.clone())
            }
            (None, _)
                if self.get(parent).is_none_or(is_empty) && !self.contains_comment(parent) =>
            {
                self.assign(parent, &json!({*last: value}))
            }
            (None, _) => {
                let mapping = self.editable_node(parent)?;
                if !mapping.node.is_mapping() {
                    return Err(self.refusal(parent, UNUSUAL_LAYOUT));
                }
                let in_order = sorts_keys(&self.root) && is_sorted(mapping.node);
                let slot = in_order.then(|| mapping.slot_in_order(last));
                let (tasks, new) = (self.pending_members(parent)?, Some((*last).into()));
                tasks.insert(slot.unwrap_or(tasks.len()), PendingEdit::Insert(new, value.clone()));
                self.update_intended(parent, |mapping| mapping[last] = value.clone())
            }
        }
    }

    pub fn insert(&mut self, list: Path, index: usize, value: &Value) -> Result<(), Refusal> {
        self.write_pending_if_needed(&[list, &["new"]].concat())?;
        let items = match self.get(list) {
            Some(Value::Array(items))
                if !items.is_empty() || value.is_string() || self.contains_comment(list) =>
            {
                items.len()
            }
            Some(other) if !is_empty(other) => return Err(self.refusal(list, "this is not a list")),
            _ => return self.assign(list, &json!([value])),
        };
        if index > items {
            return Err(self.refusal(list, UNUSUAL_LAYOUT));
        }
        let tasks = self.pending_members(list)?;
        tasks.insert(slot_for_item(tasks, index), PendingEdit::Insert(None, value.clone()));
        self.update_intended(list, |list| {
            list.as_array_mut().into_iter().for_each(|items| items.insert(index, value.clone()));
        })
    }

    pub fn remove(&mut self, path: Path) -> Result<(), Refusal> {
        let Some((last, parent)) = path.split_last().filter(|_| self.get(path).is_some()) else {
            return Ok(());
        };
        self.write_pending_if_needed(path)?;
        let slot = self.editable_node(path)?.slot;
        self.pending_members(parent)?[slot] = PendingEdit::Remove;
        self.update_intended(parent, |parent| match (parent, last.parse()) {
            (Value::Array(items), Ok(index)) => drop(items.remove(index)),
            (Value::Object(entries), _) => drop(entries.shift_remove(*last)),
            _ => {}
        })
    }

    /// Replaces parts of a string, in order, and keeps the folding and quoting of the rest.
    pub fn splice(&mut self, path: Path, parts: &[Splice]) -> Result<(), Refusal> {
        self.write_pending()?;
        let (node, line) = (self.editable_node(path)?.node, self.line(path));
        let value = node.text().and_then(|whole| spliced(whole, parts.iter().cloned()));
        let value = value.ok_or_else(|| unusual_layout(line))?;
        let in_flow = self.editable_node(&path[..path.len() - 1])?.node.is_flow();
        if node.style() == Some(Style::Plain) && !scalar::is_plain_safe(&value, in_flow) {
            return self.assign(path, &value.into());
        }
        let written = ScalarSource::of(&self.text, node).ok_or_else(|| unusual_layout(line))?;
        let splices: Option<_> = parts.iter().map(|part| written.splice(part)).collect();
        self.write(splices.ok_or_else(|| unusual_layout(line))?)?;
        self.update_intended(path, |old| *old = value.into())
    }

    /// Removes a key whose collection is empty, unless that would also remove a comment.
    pub fn remove_if_empty(&mut self, path: Path) -> Result<(), Refusal> {
        if !self.get(path).is_some_and(is_empty) {
            return Ok(());
        }
        self.write_pending_if_needed(path)?;
        if self.contains_comment(path) {
            return Ok(());
        }
        let PathNode { key, node, .. } = self.editable_node(path)?;
        let start = key.unwrap_or(node).span.start;
        let commented = self.text[start..line_end(&self.text, start)].contains('#');
        let in_flow = self.editable_node(&path[..path.len() - 1])?.node.is_flow();
        if commented && !in_flow { Ok(()) } else { self.remove(path) }
    }

    fn contains_comment(&self, path: Path) -> bool {
        let brackets = self.editable_node(path).ok().filter(|stop| stop.node.is_flow());
        brackets
            .and_then(|stop| self.text.get(stop.node.span.clone()))
            .is_some_and(|inside| inside.contains('#'))
    }

    /// Applies one step to the intended value.
    fn update_intended(
        &mut self,
        changed: Path,
        change: impl FnOnce(&mut Value),
    ) -> Result<(), Refusal> {
        self.steps += 1;
        if self.steps > MAX_STEPS {
            return Err(self.refusal(changed, format!("it takes more than {MAX_STEPS} edits")));
        }
        let value = changed.iter().try_fold(&mut self.intended, |value, key| match value {
            Value::Array(items) => items.get_mut(key.parse::<usize>().ok()?),
            _ => value.get_mut(key),
        });
        value.map(change).ok_or_else(|| self.refusal(changed, UNUSUAL_LAYOUT))
    }

    /// The pending edits for the members of the collection at `path`.
    fn pending_members(&mut self, path: Path) -> Result<&mut Vec<PendingEdit>, Refusal> {
        self.editable_node(path)?;
        let trail = self.nodes_along(path);
        let route: Vec<_> =
            trail[1..].iter().map(|stop| (stop.slot, stop.node.member_count())).collect();
        let top = self.pending.member_edits(self.root.member_count());
        Ok(route.into_iter().fold(top, |tasks, (slot, members)| tasks[slot].member_edits(members)))
    }

    /// Writes the pending edits to the text, if a step at `path` depends on their result.
    fn write_pending_if_needed(&mut self, path: Path) -> Result<(), Refusal> {
        let trail = self.nodes_along(path);
        let reached = trail.len() - 1;
        let depends = match trail[reached].task {
            PendingEdit::Keep => false,
            PendingEdit::EditMembers(_) if reached < path.len() => {
                let is_new = self.get(&path[..=reached]).is_some();
                is_new || self.get(&path[..reached]).is_some_and(is_empty)
            }
            _ => true,
        };
        if depends { self.write_pending() } else { Ok(()) }
    }

    fn write_pending(&mut self) -> Result<(), Refusal> {
        while self.pending != PendingEdit::Keep {
            let round = SpliceBatch::take(&self.text, &self.root, &mut self.pending)
                .map_err(unusual_layout)?;
            self.write(round.splices)?;
        }
        Ok(())
    }

    fn write(&mut self, splices: Vec<Splice>) -> Result<(), Refusal> {
        let above = splices.first().and_then(|(range, _)| self.text.get(..range.start));
        let line = 1 + above.unwrap_or_default().matches('\n').count();
        let text = spliced(&self.text, splices).ok_or_else(|| unusual_layout(line))?;
        let root = tree::parse(&text).map_err(|error| match error {
            yaml::Error::TooLarge | yaml::Error::TooManyNodes { .. } => {
                Refusal { line, reason: format!("with this change, {error}") }
            }
            _ => unusual_layout(line),
        })?;
        if ends_in_unterminated_block(&root, &text)
            != ends_in_unterminated_block(&self.root, &self.text)
        {
            let reason = "the file ends in a block scalar with no final newline, and the edit \
                          would change its value; add the newline";
            return Err(Refusal { line, reason: reason.into() });
        }
        (self.root, self.text) = (root, text);
        Ok(())
    }

    /// The nodes from the root along `path`, as far as they exist in the text.
    fn nodes_along(&self, path: Path) -> Vec<PathNode<'_>> {
        let root = PathNode { key: None, node: &self.root, task: &self.pending, slot: 0 };
        let mut steps = path.iter();
        std::iter::successors(Some(root), |stop| stop.member(steps.next()?)).collect()
    }

    /// The node at `path`. Refuses if the path involves an alias, shared anchor, tag or merge key.
    fn editable_node(&self, path: Path) -> Result<PathNode<'_>, Refusal> {
        let trail = self.nodes_along(path);
        let last = trail[trail.len() - 1];
        let whole = trail.len() > path.len();
        let obstacle = trail.iter().find_map(|PathNode { key, node, .. }| {
            let line = key.unwrap_or(node).line;
            match node.kind {
                Kind::Alias => Some((line, "an alias")),
                _ if node.is_aliased => Some((line, "an anchor that other places share")),
                _ => node.tag.as_ref().map(|_| (line, "a tag")),
            }
        });
        let merged = || Some((last.node.entry("<<").filter(|_| !whole)?.0.line, "a merge key"));
        match obstacle.or_else(merged) {
            Some((line, what)) => Err(Refusal {
                line,
                reason: format!(
                    "{what} is on the path to the edit, so the edit could affect other values; \
                     rewrite that part without it"
                ),
            }),
            None if whole => Ok(last),
            None => Err(self.refusal(path, UNUSUAL_LAYOUT)),
        }
    }
}

fn unusual_layout(line: usize) -> Refusal {
    Refusal { line, reason: UNUSUAL_LAYOUT.into() }
}

/// Whether the text ends in a block scalar with no final newline. Parsers disagree on whether its
/// value ends in a newline. For Kubernetes it does not, until another line follows.
fn ends_in_unterminated_block(root: &Node, text: &str) -> bool {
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
