//! Merges feature gates, members and keys into flags whose value is a comma-separated list.

use super::shell::EXPANSION;
use super::{Refusal, has_placeholder, is_placeholder};
use crate::change::flags::{Occurrence, QUOTES, entry_value, takes_one_entry};
use crate::change::{Flags, Setting};

/// List flags with a non-empty default. Adding a member when the flag is absent would replace the
/// default, and removing the last member would bring the default back.
const LISTS_WITH_DEFAULTS: [&str; 15] = [
    "advertise-client-urls",
    "api-audiences",
    "authorization-mode",
    "cipher-suites",
    "controllers",
    "initial-advertise-peer-urls",
    "kubelet-preferred-address-types",
    "listen-client-urls",
    "listen-peer-urls",
    "log-outputs",
    "oidc-signing-algs",
    "requestheader-allowed-names",
    "service-account-key-file",
    "service-cluster-ip-range",
    "tls-cipher-suites",
];

/// Returns the new value for each effective occurrence of the flag (`None` removes it), followed by
/// the values of any occurrences to add.
pub fn merge(
    flags: &Flags,
    name: &str,
    wanted: &[(&Setting, Option<&str>)],
) -> Result<Vec<Option<String>>, Refusal> {
    let found = flags.effective(name);
    // Checked even if the edit seems to be applied already: a placeholder may hide the entry.
    refuse_unreadable_entries(&found, wanted[0].0)?;
    let entries = |flag: &&Occurrence| flag.entries().map(String::from).collect();
    let mut lists: Vec<Vec<String>> = found.iter().map(entries).collect();
    // The component exits if `kube:Gate` entries are mixed with bare `Gate` entries.
    let prefix = if found.iter().any(|flag| flag.value.contains(':')) { "kube:" } else { "" };
    for (setting, value) in wanted {
        if !flags.read(setting).iter().map(String::as_str).eq(*value) {
            merge_entry(&mut lists, setting, *value, prefix);
        }
    }
    let value = |(index, list): (usize, &Vec<String>)| {
        let untouched = |value: &String| found.get(index).is_some_and(|flag| flag.value == *value);
        Some(list.join(","))
            .filter(|value| !value.trim_matches([',', ' ']).is_empty() || untouched(value))
    };
    let values: Vec<_> = lists.iter().enumerate().map(value).collect();
    // If --controllers has both `x` and `-x`, the first wins.
    let members = lists.iter().flatten().filter(|_| name == "controllers");
    let mut added = wanted.iter().filter_map(|(setting, value)| value.and(setting.entry()));
    if let Some(member) = added.find(|new| {
        members
            .clone()
            .any(|old| old != new && old.trim_start_matches('-') == new.trim_start_matches('-'))
    }) {
        let reason =
            format!("--{name} also has the opposite of {member}; remove that in the same change");
        return Err(Refusal { index: found.first().map_or(0, |flag| flag.index), reason });
    }
    if LISTS_WITH_DEFAULTS.contains(&name)
        && (found.is_empty() || values.iter().all(Option::is_none))
    {
        let reason = format!(
            "without --{name} the component uses a default that the manifest does not show; \
             set or remove the whole flag"
        );
        return Err(Refusal { index: found.first().map_or(0, |flag| flag.index), reason });
    }
    Ok(values)
}

fn refuse_unreadable_entries(found: &[&Occurrence], setting: &Setting) -> Result<(), Refusal> {
    let quoted = |entry: &str| entry.trim_start().starts_with(QUOTES);
    if let Some(flag) = found.iter().find(|flag| flag.entries().any(quoted)) {
        let reason = format!(
            "--{} has quotes in its list, which hide where the entries begin and end; set the \
             whole flag",
            flag.name
        );
        return Err(Refusal { index: flag.index, reason });
    }
    let opaque = |entry: &str| match setting {
        Setting::Gate(_) => {
            has_placeholder(entry) || !(entry.trim().is_empty() || entry.contains('='))
        }
        _ => is_placeholder(entry) || entry.contains(EXPANSION),
    };
    let Some(flag) = found.iter().find(|flag| flag.entries().any(opaque)) else { return Ok(()) };
    let reason = format!(
        "--{} has a placeholder or an entry that cannot be read, so {setting} may be hidden in \
         it; make the change where the list comes from",
        flag.name
    );
    Err(Refusal { index: flag.index, reason })
}

fn merge_entry(lists: &mut Vec<Vec<String>>, setting: &Setting, value: Option<&str>, prefix: &str) {
    let is_ours = |entry: &str| entry_value(setting, entry).is_some();
    let Some(value) = value else {
        return lists.iter_mut().for_each(|list| list.retain(|entry| !is_ours(entry)));
    };
    let mut present = false;
    for entry in lists.iter_mut().flatten().filter(|entry| is_ours(entry)) {
        *entry = match entry.split_once('=') {
            Some((_, old)) => format!("{}{value}", &entry[..entry.len() - old.trim_start().len()]),
            None => format!("{entry}={value}"),
        };
        present = true;
    }
    let new = match (setting, setting.entry().unwrap_or_default()) {
        (Setting::Member { .. }, member) => member.into(),
        (Setting::Gate(_), gate) => format!("{prefix}{gate}={value}"),
        (_, key) => format!("{key}={value}"),
    };
    match lists.last_mut().filter(|_| !setting.flag().is_some_and(takes_one_entry)) {
        _ if present => {}
        Some(list) if list == &[""] => *list = vec![new],
        Some(list) => {
            let last = list.iter().rposition(|entry| !entry.trim().is_empty());
            list.insert(last.map_or(0, |last| last + 1), new);
        }
        None => lists.push(vec![new]),
    }
}
