//! Decides which arguments to replace, add and remove. Knows nothing of YAML.

use std::collections::BTreeMap;

use super::has_placeholder;
use crate::change::flags::{FEATURE_GATES, Occurrence, gate_entry, is_value};
use crate::change::{Edit, Flags, Setting};

/// Flags whose repeats add up, so that keeping only one would silently drop the others.
const APPENDING: [&str; 28] = [
    "admission-control",
    "api-audiences",
    "authorization-mode",
    "cipher-suites",
    "controllers",
    "cors-allowed-origins",
    "disable-admission-plugins",
    "disabled-metrics",
    "emulated-version",
    "enable-admission-plugins",
    "etcd-servers",
    "etcd-servers-overrides",
    "feature-gates",
    "kubelet-preferred-address-types",
    "oidc-required-claim",
    "oidc-signing-algs",
    "requestheader-allowed-names",
    "requestheader-extra-headers-prefix",
    "requestheader-group-headers",
    "requestheader-uid-headers",
    "requestheader-username-headers",
    "runtime-config",
    "service-account-api-audiences",
    "service-account-issuer",
    "service-account-key-file",
    "tls-cipher-suites",
    "tls-sni-cert-key",
    "watch-cache-sizes",
];

/// Indices count from the component's first argument, in the list as the earlier steps left it.
#[derive(Debug)]
pub enum Step {
    Replace(usize, String),
    Insert(usize, String),
    Remove(usize),
}

pub struct Refusal {
    pub index: usize,
    pub reason: String,
}

/// The steps after which `edit` holds; none if it already does.
pub fn plan(arguments: &[String], edit: &Edit) -> Result<Vec<Step>, Refusal> {
    let flags = Flags::parse(arguments);
    let mut draft = Draft { arguments, changed: BTreeMap::new(), added: Vec::new() };
    let mut gates = Vec::new();
    for (setting, value) in edit.settings() {
        let current = flags.read(setting);
        let holds = current.iter().map(String::as_str).eq(value);
        match setting {
            // Also when it seems to hold: a placeholder may hide the gate.
            Setting::Gate(name) => {
                refuse_opaque_gates(&flags)?;
                gates.extend((!holds).then_some((name.as_str(), value)));
            }
            Setting::Flag(_) if holds => {}
            Setting::Flag(name) => draft.flag(&flags, name, value, current.len())?,
        }
    }
    draft.gates(&flags, &gates);
    Ok(draft.steps())
}

fn refuse_opaque_gates(flags: &Flags) -> Result<(), Refusal> {
    let opaque = |entry: &str| {
        has_placeholder(entry) || (!entry.trim().is_empty() && gate_entry(entry).is_none())
    };
    match flags.named(FEATURE_GATES).find(|flag| flag.value.split(',').any(opaque)) {
        None => Ok(()),
        Some(flag) => Err(Refusal {
            index: flag.index,
            reason: format!(
                "the gate list {:?} holds a placeholder or an entry that is not NAME=VALUE; \
                 set the gate where the list comes from",
                flag.value
            ),
        }),
    }
}

struct Draft<'a> {
    arguments: &'a [String],
    /// `None` removes the argument.
    changed: BTreeMap<usize, Option<String>>,
    added: Vec<String>,
}

impl Draft<'_> {
    fn flag(
        &mut self,
        flags: &Flags,
        name: &str,
        value: Option<&str>,
        values_now: usize,
    ) -> Result<(), Refusal> {
        let mut found: Vec<_> = flags.named(name).collect();
        if let Some(value) = value {
            match found.pop() {
                Some(last) if values_now > 1 && APPENDING.contains(&name) => {
                    let reason = format!(
                        "--{name} is given {values_now} values that add up, and setting it would \
                         drop them; merge them by hand, or remove the flag first"
                    );
                    return Err(Refusal { index: last.index, reason });
                }
                Some(last) => self.set(last, value),
                None => self.added.push(format!("--{name}={value}")),
            }
        }
        found.into_iter().for_each(|flag| self.remove(flag));
        Ok(())
    }

    fn gates(&mut self, flags: &Flags, wanted: &[(&str, Option<&str>)]) {
        let found: Vec<_> = flags.named(FEATURE_GATES).collect();
        let entries = |flag: &&Occurrence| flag.value.split(',').map(String::from).collect();
        let mut lists: Vec<Vec<String>> = found.iter().map(entries).collect();
        if lists.is_empty() {
            lists.push(Vec::new());
        }
        // Mixing `kube:Gate` with bare `Gate` entries is fatal.
        let prefix = if found.iter().any(|flag| flag.value.contains(':')) { "kube:" } else { "" };
        for (name, value) in wanted {
            merge_gate(&mut lists, name, *value, prefix);
        }
        for (index, list) in lists.iter().enumerate() {
            let value = list.join(",");
            match found.get(index) {
                Some(flag) if flag.value == value => {}
                Some(flag) if !value.contains('=') => self.remove(flag),
                Some(flag) => self.set(flag, &value),
                None if list.is_empty() => {}
                None => self.added.push(format!("--{FEATURE_GATES}={value}")),
            }
        }
    }

    fn set(&mut self, flag: &Occurrence, value: &str) {
        if flag.value == value {
            return;
        }
        if flag.two_items && is_value(value) {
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
        let last = flag.index + usize::from(flag.two_items);
        self.changed.extend((flag.index..=last).map(|index| (index, None)));
    }

    /// Additions go first, while their neighbours are still there to copy the style from; the
    /// rest go from the end backwards, so that no step moves a later step's argument.
    fn steps(self) -> Vec<Step> {
        let end = self.arguments.iter().take_while(|word| *word != "--").count();
        let added = (end..).zip(self.added).map(|(index, word)| Step::Insert(index, word));
        let changed = self.changed.into_iter().rev().map(|(index, word)| match word {
            Some(word) => Step::Replace(index, word),
            None => Step::Remove(index),
        });
        added.chain(changed).collect()
    }
}

fn merge_gate(lists: &mut [Vec<String>], name: &str, value: Option<&str>, prefix: &str) {
    let is_gate = |entry: &str| gate_entry(entry).is_some_and(|(gate, _)| gate == name);
    let Some(value) = value else {
        lists.iter_mut().for_each(|list| list.retain(|entry| !is_gate(entry)));
        return;
    };
    let mut present = false;
    for entry in lists.iter_mut().flatten().filter(|entry| is_gate(entry)) {
        let old = entry.split_once('=').map_or("", |(_, old)| old.trim_start());
        entry.replace_range(entry.len() - old.len().., value);
        present = true;
    }
    if let Some(list) = lists.last_mut().filter(|_| !present) {
        if list == &[""] {
            list.clear();
        }
        let at = list.iter().rposition(|entry| entry.contains('=')).map_or(0, |last| last + 1);
        list.insert(at, format!("{prefix}{name}={value}"));
    }
}
