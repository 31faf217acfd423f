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
pub enum Task {
    Keep,
    /// An edit for each member that is in the text, with the insertions between them.
    Enter(Vec<Task>),
    Replace(Value),
    Remove,
    /// A new member, with its key if the collection is a mapping.
    Insert(Option<String>, Value),
}

/// A node on the path to an edit.
#[derive(Clone, Copy)]
pub struct Stop<'a> {
    pub key: Option<&'a Node>,
    pub node: &'a Node,
    pub task: &'a Task,
    /// The index of this node's pending edit among its parent's.
    pub slot: usize,
}

impl<'a> Stop<'a> {
    /// Finds a member in the text by its key, or by the index it will have after the pending edits.
    pub fn member(&self, step: &str) -> Option<Stop<'a>> {
        let tasks = match self.task {
            Task::Keep => None,
            Task::Enter(tasks) => Some(tasks),
            _ => return None,
        };
        let index = match self.node.is_mapping() {
            true => self.node.entries().position(|(key, _)| key.text() == Some(step))?,
            false => step.parse().ok()?,
        };
        let (slot, written) = match tasks {
            None => (index, index),
            Some(tasks) if self.node.is_mapping() => (nth(tasks, index, Task::is_written)?, index),
            Some(tasks) => {
                let slot = nth(tasks, index, Task::stays).filter(|at| tasks[*at].is_written())?;
                (slot, tasks[..slot].iter().filter(|task| task.is_written()).count())
            }
        };
        let (key, node) = self.node.member(written)?;
        Some(Stop { key, node, task: tasks.map_or(&Task::Keep, |tasks| &tasks[slot]), slot })
    }

    /// The slot for a new key in a mapping whose keys are sorted.
    pub fn slot_in_order(&self, new: &str) -> usize {
        let mut written = self.node.entries().map(|(key, _)| key.text());
        let Task::Enter(tasks) = self.task else {
            return written.take_while(|key| *key < Some(new)).count();
        };
        let keys = tasks.iter().map(|task| match task {
            Task::Insert(key, _) => key.as_deref(),
            _ => written.next().flatten(),
        });
        keys.take_while(|key| *key < Some(new)).count()
    }
}

/// The slot for a new list item that should end up at `index`.
pub fn slot_for_item(tasks: &[Task], index: usize) -> usize {
    index.checked_sub(1).and_then(|above| nth(tasks, above, Task::stays)).map_or(0, |at| at + 1)
}

fn nth(tasks: &[Task], n: usize, counts: fn(&Task) -> bool) -> Option<usize> {
    (0..tasks.len()).filter(|slot| counts(&tasks[*slot])).nth(n)
}

impl Task {
    /// The pending edits for a collection with this many members, created on first use.
    pub fn enter(&mut self, members: usize) -> &mut Vec<Task> {
        match self {
            Self::Enter(tasks) => tasks,
            _ => {
                *self = Self::Enter(vec![Self::Keep; members]);
                self.enter(members)
            }
        }
    }

    fn is_written(&self) -> bool {
        !matches!(self, Self::Insert(..))
    }

    fn stays(&self) -> bool {
        !matches!(self, Self::Remove)
    }
}

/// The splices computed from one parse, in text order.
pub struct Round<'a> {
    text: &'a str,
    root: &'a Node,
    pub splices: Vec<Splice>,
}

impl<'a> Round<'a> {
    /// Removes the edits that this batch covers from `tasks`. The error is the line number of an
    /// unsupported layout.
    pub fn take(text: &'a str, root: &'a Node, tasks: &mut Task) -> Result<Self, usize> {
        let mut round = Round { text, root, splices: Vec::new() };
        round.gather(None, root, tasks).map(|()| round)
    }

    fn gather(&mut self, key: Option<&Node>, node: &Node, task: &mut Task) -> Result<(), usize> {
        let Task::Enter(tasks) = task else { return Ok(()) };
        let (text, root) = (self.text, self.root);
        let collection = LazyCell::new(|| Collection {
            text,
            yaml_style: YamlStyle::of(text, root, node),
            key,
            node,
        });
        // A new member copies its neighbour's style, so removals wait for it.
        let may_remove = tasks.iter().all(Task::is_written);
        let (mut index, mut removed) = (0, Vec::<usize>::new());
        for run in tasks.chunk_by_mut(|a, b| !a.is_written() && !b.is_written()) {
            let task = &mut run[run.len() / 2];
            let (at, member) = (index, node.member(index));
            index += usize::from(task.is_written());
            let line = member.map_or(node.line, |(key, value)| key.unwrap_or(value).line);
            let splices = match task {
                Task::Insert(key, value) => collection.insert(at, key.as_deref(), value),
                Task::Replace(value) => collection.replace(at, value),
                Task::Remove if may_remove && removed.last().is_none_or(|last| last + 1 < at) => {
                    collection.remove(at)
                }
                Task::Remove | Task::Keep => continue,
                Task::Enter(_) => {
                    let (key, value) = member.ok_or(line)?;
                    self.gather(key, value, task)?;
                    continue;
                }
            };
            let splices = splices.ok_or(line)?;
            if self.splices.last().is_none_or(|(last, _)| last.end < splices[0].0.start) {
                self.splices.extend(splices);
                removed.extend((!task.stays()).then_some(at));
                *task = Task::Keep;
            }
        }
        let mut slots = 0..;
        tasks.retain(|_| slots.next().is_some_and(|slot| removed.binary_search(&slot).is_err()));
        if tasks.iter().all(|task| *task == Task::Keep) {
            *task = Task::Keep;
        }
        Ok(())
    }
}
