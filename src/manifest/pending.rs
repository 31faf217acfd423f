//! The edits that a draft has applied to its value but not yet to its text.
//!
//! Computing a splice needs a parse of the text, which takes time proportional to its length. So
//! each parse serves a batch of splices that do not touch each other. A batch writes the middle one
//! of consecutive insertions, and every other one of consecutive removals, so the number of batches
//! is logarithmic in the number of edits.

use std::cell::LazyCell;

use serde_json::Value;

use super::collection::Collection;
use super::text::Splice;
use super::yaml_style::YamlStyle;
use crate::yaml::tree::Node;

/// The pending edit of a node.
#[derive(Clone, PartialEq)]
pub enum PendingEdit {
    Keep,
    /// An edit for each member that is in the text, with the insertions between them.
    EditMembers(Vec<PendingEdit>),
    Replace(Value),
    Remove,
    /// A new member, with its key if the collection is a mapping.
    Insert(Option<String>, Value),
}

/// A node on the path to an edit.
#[derive(Clone, Copy)]
pub struct PathNode<'a> {
    pub key: Option<&'a Node>,
    pub node: &'a Node,
    pub task: &'a PendingEdit,
    /// The index of this node's pending edit among its parent's.
    pub slot: usize,
}

impl<'a> PathNode<'a> {
    /// Finds a member in the text by its key, or by the index it will have after the pending edits.
    pub fn member(&self, step: &str) -> Option<PathNode<'a>> {
        let tasks = match self.task {
            PendingEdit::Keep => None,
            PendingEdit::EditMembers(tasks) => Some(tasks),
            _ => return None,
        };
        let index = match self.node.is_mapping() {
            true => self.node.entries().position(|(key, _)| key.text() == Some(step))?,
            false => step.parse().ok()?,
        };
        let (slot, written) = match tasks {
            None => (index, index),
            Some(tasks) if self.node.is_mapping() => {
                (nth(tasks, index, PendingEdit::is_in_text)?, index)
            }
            Some(tasks) => {
                let slot =
                    nth(tasks, index, PendingEdit::is_kept).filter(|at| tasks[*at].is_in_text())?;
                (slot, tasks[..slot].iter().filter(|task| task.is_in_text()).count())
            }
        };
        let (key, node) = self.node.member(written)?;
        Some(PathNode {
            key,
            node,
            task: tasks.map_or(&PendingEdit::Keep, |tasks| &tasks[slot]),
            slot,
        })
    }

    /// The slot for a new key in a mapping whose keys are sorted.
    pub fn slot_in_order(&self, new: &str) -> usize {
        let mut written = self.node.entries().map(|(key, _)| key.text());
        let PendingEdit::EditMembers(tasks) = self.task else {
            return written.take_while(|key| *key < Some(new)).count();
        };
        let keys = tasks.iter().map(|task| match task {
            PendingEdit::Insert(key, _) => key.as_deref(),
            _ => written.next().flatten(),
        });
        keys.take_while(|key| *key < Some(new)).count()
    }
}

/// The slot for a new list item that should end up at `index`.
pub fn slot_for_item(tasks: &[PendingEdit], index: usize) -> usize {
    index
        .checked_sub(1)
        .and_then(|above| nth(tasks, above, PendingEdit::is_kept))
        .map_or(0, |at| at + 1)
}

fn nth(tasks: &[PendingEdit], n: usize, counts: fn(&PendingEdit) -> bool) -> Option<usize> {
    (0..tasks.len()).filter(|slot| counts(&tasks[*slot])).nth(n)
}

impl PendingEdit {
    /// The pending edits for a collection with this many members, created on first use.
    pub fn member_edits(&mut self, members: usize) -> &mut Vec<PendingEdit> {
        match self {
            Self::EditMembers(tasks) => tasks,
            _ => {
                *self = Self::EditMembers(vec![Self::Keep; members]);
                self.member_edits(members)
            }
        }
    }

    fn is_in_text(&self) -> bool {
        !matches!(self, Self::Insert(..))
    }

    fn is_kept(&self) -> bool {
        !matches!(self, Self::Remove)
    }
}

/// The splices computed from one parse, in text order.
pub struct SpliceBatch<'a> {
    text: &'a str,
    root: &'a Node,
    pub splices: Vec<Splice>,
}

impl<'a> SpliceBatch<'a> {
    /// Removes the edits that this batch covers from `tasks`. The error is the line number of an
    /// unsupported layout.
    pub fn take(text: &'a str, root: &'a Node, tasks: &mut PendingEdit) -> Result<Self, usize> {
        let mut round = SpliceBatch { text, root, splices: Vec::new() };
        round.gather(None, root, tasks).map(|()| round)
    }

    fn gather(
        &mut self,
        key: Option<&Node>,
        node: &Node,
        task: &mut PendingEdit,
    ) -> Result<(), usize> {
        let PendingEdit::EditMembers(tasks) = task else { return Ok(()) };
        let (text, root) = (self.text, self.root);
        let collection = LazyCell::new(|| Collection {
            text,
            yaml_style: YamlStyle::of(text, root, node),
            key,
            node,
        });
        // A new member copies its neighbour's style, so removals wait for it.
        let may_remove = tasks.iter().all(PendingEdit::is_in_text);
        let (mut index, mut removed) = (0, Vec::<usize>::new());
        for run in tasks.chunk_by_mut(|a, b| !a.is_in_text() && !b.is_in_text()) {
            let task = &mut run[run.len() / 2];
            let (at, member) = (index, node.member(index));
            index += usize::from(task.is_in_text());
            let line = member.map_or(node.line, |(key, value)| key.unwrap_or(value).line);
            let splices = match task {
                PendingEdit::Insert(key, value) => collection.insert(at, key.as_deref(), value),
                PendingEdit::Replace(value) => collection.replace(at, value),
                PendingEdit::Remove
                    if may_remove && removed.last().is_none_or(|last| last + 1 < at) =>
                {
                    collection.remove(at)
                }
                PendingEdit::Remove | PendingEdit::Keep => continue,
                PendingEdit::EditMembers(_) => {
                    let (key, value) = member.ok_or(line)?;
                    self.gather(key, value, task)?;
                    continue;
                }
            };
            let splices = splices.ok_or(line)?;
            if self.splices.last().is_none_or(|(last, _)| last.end < splices[0].0.start) {
                self.splices.extend(splices);
                removed.extend((!task.is_kept()).then_some(at));
                *task = PendingEdit::Keep;
            }
        }
        let mut slots = 0..;
        tasks.retain(|_| slots.next().is_some_and(|slot| removed.binary_search(&slot).is_err()));
        if tasks.iter().all(|task| *task == PendingEdit::Keep) {
            *task = PendingEdit::Keep;
        }
        Ok(())
    }
}
