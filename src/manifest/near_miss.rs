//! Finds names in an edit that nearly match a name in the pod. Removing something absent is not an
//! error, so a mistyped name would look like success. Adding a mistyped key is not an error either,
//! and the component may not validate it.

use std::collections::HashSet;
use std::fmt;

use super::{Container, Pod, typos};
use crate::change::flags::{Occurrence, entry_name};
use crate::change::{Component, Edit, Field, Flags, Setting};
use crate::spelling;

/// Limits the names that each name is compared with. Real pods have under a tenth as many of a
/// kind.
const MAX_CANDIDATES: usize = 1000;

#[derive(Clone, Debug, PartialEq)]
pub struct NearMiss {
    pub component: Component,
    /// The kind of thing that is missing, such as `feature gate`. Empty for a flag.
    pub kind: String,
    pub name: String,
    pub suggestion: String,
    /// Whether the edit is a removal, and the two names differ only by a likely typo.
    pub is_typo: bool,
}

impl NearMiss {
    /// Finds the name in `present` that is closest to `name`, unless `name` itself is present.
    pub fn of(component: Component, kind: &str, name: &str, present: &[&str]) -> Option<Self> {
        let others = || present.iter().copied().take(MAX_CANDIDATES);
        let typo = others().find(|other| spelling::is_typo(name, other));
        let near = typo.or_else(|| spelling::nearest(name, others()));
        let near = near.filter(|_| !present.contains(&name))?.into();
        Some(Self {
            component,
            kind: kind.into(),
            name: name.into(),
            suggestion: near,
            is_typo: typo.is_some(),
        })
    }
}

impl Pod {
    pub fn near_misses(&self, edit: &Edit) -> Vec<NearMiss> {
        near_misses(self, edit)
    }
}

impl fmt::Display for NearMiss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { component, kind, name, suggestion: near, .. } = self;
        let missing = format!("{kind} {name}");
        write!(f, "{component} has no {}; did you mean {near}?", missing.trim_start())
    }
}

fn near_misses(pod: &Pod, edit: &Edit) -> Vec<NearMiss> {
    let component = edit.component;
    let arguments = pod.container(component).and_then(Container::arguments).unwrap_or_default();
    let flags = Flags::parse(&typos::repaired(&arguments, edit).unwrap_or(arguments));
    let dashed: Vec<_> = flags.names().map(|name| format!("--{name}")).collect();
    // A name that the edit also uses is not suggested as a correction for another.
    let named: HashSet<_> =
        edit.settings.keys().flat_map(names).chain(edit.volumes.keys().cloned()).collect();
    let closest = |kind: &str, name: &str, mut present: Vec<&str>| {
        if present.contains(&name) {
            return None;
        }
        present.truncate(MAX_CANDIDATES);
        present.retain(|other| !named.contains(*other));
        NearMiss::of(component, kind, name, &present)
    };
    let look_for_flag =
        |flag: &str| closest("", &format!("--{flag}"), dashed.iter().map(String::as_str).collect());
    let look_for_field = |kind: &str, field: &Field, name: &str| {
        let mut present = pod.siblings(component, field);
        // Programs read different `*_proxy` variables, so pods set several similar ones on purpose.
        let is_proxy = |name: &str| name.to_lowercase().ends_with("_proxy");
        present.retain(|other| *other == name || !(is_proxy(name) && is_proxy(other)));
        closest(kind, name, present).filter(|miss| miss.is_typo)
    };
    let miss = |(setting, values): (&Setting, &Vec<String>)| {
        let (flag, entry) = (setting.flag(), setting.entry());
        let look_for_entry = |kind: &str| {
            let entries = flags.named(flag?).flat_map(Occurrence::entries);
            closest(kind, entry?, entries.map(|entry| entry_name(setting, entry)).collect())
        };
        match setting {
            Setting::Key { flag, .. } if !values.is_empty() => {
                let miss = look_for_entry(&format!("--{flag} key"))?;
                Some(NearMiss { is_typo: false, ..miss })
            }
            _ if !values.is_empty() => None,
            Setting::Flag(flag) | Setting::Repeated(flag) => look_for_flag(flag),
            Setting::Member { flag, .. } | Setting::Key { flag, .. }
                if flags.last(flag).is_none() =>
            {
                look_for_flag(flag).filter(|miss| miss.is_typo)
            }
            Setting::Member { flag, .. } => look_for_entry(&format!("--{flag} member")),
            Setting::Key { flag, .. } => look_for_entry(&format!("--{flag} key")),
            Setting::Gate(_) => look_for_entry("feature gate"),
            Setting::Field(field @ Field::Env(name)) => look_for_field("variable", field, name),
            Setting::Field(field @ Field::Label(name)) => look_for_field("label", field, name),
            Setting::Field(field @ Field::Annotation(name)) => {
                look_for_field("annotation", field, name)
            }
            Setting::Field(_) | Setting::Config(_) | Setting::Permissions(_) => None,
        }
    };
    let volumes = edit.volumes.iter().filter(|(_, volume)| volume.is_none());
    let volumes = volumes
        .filter_map(|(name, _)| look_for_field("volume", &Field::Volume(name.clone()), name));
    let mut misses: Vec<_> = edit.settings.iter().filter_map(miss).chain(volumes).collect();
    misses.dedup();
    misses
}

fn names(setting: &Setting) -> impl Iterator<Item = String> {
    let own = match setting.field() {
        Some(Field::Env(name) | Field::Label(name) | Field::Annotation(name)) => {
            Some(name.as_str())
        }
        _ => setting.entry(),
    };
    setting.flag().map(|flag| format!("--{flag}")).into_iter().chain(own.map(Into::into))
}
