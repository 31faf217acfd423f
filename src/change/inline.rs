//! A change given on the command line.

use super::field_path::{Step, split_assignment};
use super::file::{ChangeFile, EditFile, Text};
use super::flags::go_bool;
use super::{Change, Component, Error, Setting, typos};
use crate::yaml;

#[derive(Debug, Default)]
pub struct Inline<'a> {
    pub name: Option<&'a str>,
    pub gates: &'a [String],
    pub set: &'a [String],
    pub remove: &'a [String],
    pub add_members: &'a [String],
    pub remove_members: &'a [String],
    pub set_config: &'a [String],
    pub remove_config: &'a [String],
    pub restart: bool,
}

impl Inline<'_> {
    pub fn change(&self, component: Component) -> Result<Change, Error> {
        // An edit for each argument, so that two which disagree are noticed.
        let mut edits = Vec::new();
        let mut add = |fill: &dyn Fn(&mut EditFile)| {
            let mut edit = EditFile::new(component);
            fill(&mut edit);
            edits.push(edit);
        };
        for entry in self.gates.iter().flat_map(|list| list.split(',')) {
            let rule = "write NAME=true, NAME=false, or NAME=null to remove the gate";
            let malformed = || Error::malformed("feature gate", entry, rule);
            let (gate, value) = entry.split_once('=').ok_or_else(malformed)?;
            let value = Some(value.trim()).filter(|value| *value != "null");
            let on = value.map(|value| go_bool(value).ok_or_else(malformed)).transpose()?;
            add(&|edit| edit.feature_gates = [(gate.trim().into(), on)].into());
        }
        for entry in self.set {
            // Never written bare: a flag that does need a value would swallow the next argument.
            let (flag, value) = entry.split_once('=').unwrap_or((entry, "true"));
            if let Some((name, _)) = flag.trim_start().split_once([' ', ':']) {
                let name = name.escape_debug();
                let message =
                    format!("--set-flag takes NAME=VALUE; write {name}=VALUE, with no space");
                return Err(Error::Invalid(message));
            }
            add(&|edit| edit.flags.set = [(flag.into(), Some(Text(value.into())))].into());
        }
        for flag in self.remove {
            add(&|edit| edit.flags.remove = vec![flag.clone()]);
        }
        for (entries, adding) in [(self.add_members, true), (self.remove_members, false)] {
            for entry in entries {
                let malformed = || Error::malformed("list member", entry, "write FLAG=MEMBER");
                let (flag, members) = entry.split_once('=').ok_or_else(malformed)?;
                add(&|edit| {
                    let flags = &mut edit.flags;
                    let lists =
                        if adding { &mut flags.add_members } else { &mut flags.remove_members };
                    lists.insert(flag.into(), vec![Text(members.into())]);
                });
            }
        }
        for entry in self.set_config {
            let (path, value) = config_assignment(entry)?;
            add(&|edit| edit.config = [(path.into(), value.clone())].into());
        }
        for path in self.remove_config {
            add(&|edit| edit.config = [(path.clone(), serde_json::Value::Null)].into());
        }
        add(&|edit| edit.restart = self.restart);

        let mut file = ChangeFile { name: "inline".into(), edits, ..ChangeFile::default() };
        typos::check(&file)?;
        file.name = match self.name {
            Some(name) => name.into(),
            None => default_name(&file.clone().try_into()?),
        };
        file.try_into()
    }
}

/// The value is YAML, so `200` is a number, `[a, b]` a list and `"200"` text.
fn config_assignment(entry: &str) -> Result<(&str, serde_json::Value), Error> {
    let rule = "write FIELD=VALUE, such as maxPods=200";
    let (path, text) = split_assignment(entry)
        .filter(|(_, text)| !text.trim().is_empty())
        .ok_or_else(|| Error::malformed("--set-config", entry, rule))?;
    let value = yaml::read(text)
        .map_err(|error| Error::Invalid(format!("the value of {path} is not YAML: {error}")))?;
    Ok((path, value))
}

/// Uses a setting's name and never its value, since change names are visible to everyone and stored
/// in etcd.
fn default_name(change: &Change) -> String {
    let settings = change.edits.iter().flat_map(|edit| edit.settings.keys());
    let names = settings.filter_map(|setting| match setting {
        Setting::Gate(name) => Some((1, name.as_str())),
        Setting::Config(field) => field.path.0.iter().find_map(|step| match step {
            Step::Key(key) if key.chars().all(|c| c.is_ascii_alphanumeric()) => Some((0, &**key)),
            _ => None,
        }),
        other => Some((0, other.flag()?)),
    });
    let first = names.min().map_or("restart", |(_, name)| name);
    let words = first.split(['-', '.']).filter(|word| !word.is_empty());
    let name = ["inline"].into_iter().chain(words).collect::<Vec<_>>().join("-").to_lowercase();
    name.chars().take(63).collect::<String>().trim_end_matches('-').into()
}
