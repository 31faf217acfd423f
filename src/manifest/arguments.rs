//! Decides which arguments to replace, add and remove, independently of YAML.

use std::collections::{BTreeMap, VecDeque};

use super::{Refusal, is_placeholder, lists, typos};
use crate::change::flags::{ACCUMULATING_FLAGS, Occurrence, go_bool, is_value};
use crate::change::{Edit, Flags, Setting};

/// Indices count from the component's first argument, before any step.
#[derive(Debug)]
pub enum Step {
    Replace(usize, String),
    Insert(usize, Vec<String>),
    Remove(usize),
}

/// The steps that apply `edit`; empty if it is already applied.
pub fn plan(arguments: &[String], edit: &Edit) -> Result<Vec<Step>, Refusal> {
    let repaired = typos::repaired(arguments, edit)?;
    let flags = Flags::parse(&repaired);
    let repairs = (0..repaired.len()).filter(|index| repaired[*index] != arguments[*index]);
    let changed = repairs.map(|index| (index, Some(repaired[index].clone()))).collect();
    let mut line = CommandLine { arguments: &repaired, changed, added: BTreeMap::new() };
    let mut entries = BTreeMap::<_, Vec<_>>::new();
    for (setting, values) in edit.arguments() {
        let (current, value) = (flags.read(setting), values.first().map(String::as_str));
        match (setting, setting.flag()) {
            (Setting::Flag(_) | Setting::Repeated(_), _) if current == *values => {}
            (Setting::Flag(name), _) => line.flag(&flags, name, value, current.len())?,
            (Setting::Repeated(name), _) => line.repeat(&flags, name, values),
            (_, name) => {
                entries.entry(name.unwrap_or_default()).or_default().push((setting, value))
            }
        }
    }
    for (name, wanted) in entries {
        line.list(&flags, name, lists::merge(&flags, name, &wanted)?);
    }
    Ok(line.steps())
}

/// A command line and the changes planned for it.
struct CommandLine<'a> {
    arguments: &'a [String],
    /// `None` removes the argument.
    changed: BTreeMap<usize, Option<String>>,
    /// New arguments, keyed by the index of the argument that they go before.
    added: BTreeMap<usize, Vec<String>>,
}

impl CommandLine<'_> {
    fn flag(
        &mut self,
        flags: &Flags,
        name: &str,
        value: Option<&str>,
        values_now: usize,
    ) -> Result<(), Refusal> {
        let mut found: Vec<_> = flags.named(name).collect();
        let may_be_boolean = value.is_none_or(|value| matches!(value, "true" | "false"));
        let unclear = |flag: &&&Occurrence| flag.has_separate_value && is_placeholder(&flag.value);
        if let Some(flag) = found.iter().find(unclear).filter(|_| may_be_boolean) {
            let reason =
                format!("the placeholder after --{name} may be its value, or further flags");
            return Err(Refusal { index: flag.index, reason });
        }
        if let Some(value) = value {
            match found.pop() {
                Some(last) if values_now > 1 && ACCUMULATING_FLAGS.contains(&name) => {
                    let reason = format!(
                        "--{name} is given {values_now} values that add up, and setting it would \
                         drop them; list all that it should have under `repeat`, or edit its members"
                    );
                    return Err(Refusal { index: last.index, reason });
                }
                Some(last) => self.set(last, value),
                None => self.add(None, name, value),
            }
        }
        found.into_iter().for_each(|flag| self.remove(flag));
        Ok(())
    }

    /// Gives the flag one occurrence for each value, keeping those that are already in order.
    fn repeat(&mut self, flags: &Flags, name: &str, values: &[String]) {
        let mut found: VecDeque<_> = flags.named(name).collect();
        let behind = found.back().map(|last| last.index + 1 + usize::from(last.has_separate_value));
        for (index, value) in values.iter().enumerate() {
            if let Some(at) = found.iter().position(|flag| flag.value == *value) {
                found.drain(..=at).take(at).for_each(|flag| self.remove(flag));
            } else if let Some(spare) = found.pop_front_if(|f| !values[index..].contains(&f.value))
            {
                self.set(spare, value);
            } else {
                self.add(found.front().map(|next| next.index).or(behind), name, value);
            }
        }
        found.into_iter().for_each(|flag| self.remove(flag));
    }

    /// `values` has an item for each effective occurrence, followed by any occurrences to add.
    fn list(&mut self, flags: &Flags, name: &str, values: Vec<Option<String>>) {
        let found = flags.effective(name);
        let behind = found.last().map(|last| last.index + 1 + usize::from(last.has_separate_value));
        for (index, value) in values.iter().enumerate() {
            match (found.get(index), value) {
                (Some(flag), Some(value)) => self.set(flag, value),
                (Some(flag), None) if ACCUMULATING_FLAGS.contains(&name) => self.remove(flag),
                // Remove all occurrences, or an earlier, overridden one would take effect.
                (Some(_), None) => flags.named(name).for_each(|flag| self.remove(flag)),
                (None, Some(value)) => self.add(behind, name, value),
                (None, None) => {}
            }
        }
    }

    /// Always writes `--name=value`, because a boolean flag cannot take a separate value.
    fn add(&mut self, before: Option<usize>, name: &str, value: &str) {
        let end = self.arguments.iter().take_while(|word| *word != "--").count();
        self.added.entry(before.unwrap_or(end)).or_default().push(format!("--{name}={value}"));
    }

    fn set(&mut self, flag: &Occurrence, value: &str) {
        if flag.value == value {
            return;
        }
        // A boolean flag cannot take its value as a separate argument.
        if flag.has_separate_value
            && is_value(value)
            && go_bool(value).is_none_or(|_| value.len() == 1)
        {
            self.changed.insert(flag.index + 1, Some(value.into()));
            return;
        }
        let word = &self.arguments[flag.index];
        let spelling = match word.split_once('=') {
            Some((spelling, _)) => spelling,
            None if flag.name == "v" && !word.starts_with("--") => "-v",
            None => word,
        };
        self.remove(flag);
        self.changed.insert(flag.index, Some(format!("{spelling}={value}")));
    }

    fn remove(&mut self, flag: &Occurrence) {
        let last = flag.index + usize::from(flag.has_separate_value);
        self.changed.extend((flag.index..=last).map(|index| (index, None)));
    }

    /// The steps run from the last argument to the first, so that no step shifts a later step's
    /// index, and a new argument's neighbour is still there to copy the style from.
    fn steps(mut self) -> Vec<Step> {
        let mut steps = Vec::new();
        for index in (0..=self.arguments.len()).rev() {
            steps.extend(self.changed.remove(&index).map(|word| match word {
                Some(word) => Step::Replace(index, word),
                None => Step::Remove(index),
            }));
            steps.extend(self.added.remove(&index).map(|words| Step::Insert(index, words)));
        }
        steps
    }
}
