//! What a change wants of one component.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::file::EditFile;
use super::flags::{FEATURE_GATES, canonical, go_bool};
use super::{Component, Error, Flags};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Setting {
    /// A flag's name, without dashes.
    Flag(String),
    Gate(String),
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(name) => write!(f, "--{name}"),
            Self::Gate(name) => write!(f, "feature gate {name}"),
        }
    }
}

impl From<Setting> for String {
    fn from(setting: Setting) -> String {
        match setting {
            Setting::Flag(name) => format!("--{name}"),
            Setting::Gate(name) => format!("gate:{name}"),
        }
    }
}

impl TryFrom<String> for Setting {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let flag = text.strip_prefix("--").map(|name| Self::Flag(name.into()));
        flag.or_else(|| text.strip_prefix("gate:").map(|name| Self::Gate(name.into())))
            .ok_or_else(|| Error::malformed("setting", &text, "write --NAME or gate:NAME"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "EditFile", into = "EditFile")]
pub struct Edit {
    pub component: Component,
    /// `None` removes the setting.
    settings: BTreeMap<Setting, Option<String>>,
}

impl Edit {
    /// Each touched setting, with the values it should read as afterwards. Empty means absent.
    pub fn wants(&self) -> Vec<(Setting, Vec<String>)> {
        self.settings()
            .map(|(setting, value)| (setting.clone(), Vec::from_iter(value.map(String::from))))
            .collect()
    }

    pub fn from_wants(
        component: Component,
        wants: &[(Setting, Vec<String>)],
    ) -> Result<Edit, Error> {
        let single = |(setting, values): &(Setting, Vec<String>)| match values.len() {
            0 | 1 => Ok((setting.clone(), values.first().cloned())),
            _ => Err(Error::SeveralValues(setting.clone())),
        };
        Edit::new(component, wants.iter().map(single).collect::<Result<_, _>>()?)
    }

    pub fn holds(&self, flags: &Flags) -> bool {
        self.wants().iter().all(|(setting, values)| flags.read(setting) == *values)
    }

    pub fn settings(&self) -> impl Iterator<Item = (&Setting, Option<&str>)> {
        self.settings.iter().map(|(setting, value)| (setting, value.as_deref()))
    }

    /// Every edit is made here, so none is empty, malformed or at odds with itself.
    pub(super) fn new(
        component: Component,
        wanted: Vec<(Setting, Option<String>)>,
    ) -> Result<Edit, Error> {
        let mut settings = BTreeMap::new();
        for (setting, value) in wanted {
            let (setting, value) = match setting {
                Setting::Flag(name) => checked_flag(&name, value)?,
                Setting::Gate(name) => checked_gate(name, value)?,
            };
            let earlier = settings.insert(setting.clone(), value.clone());
            if let Some(earlier) = earlier.filter(|earlier| *earlier != value) {
                let [first, second] = [earlier, value]
                    .map(|value| value.map_or("removed".into(), |text| format!("set to `{text}`")));
                return Err(Error::Contradiction { component, setting, first, second });
            }
        }
        if settings.is_empty() {
            return Err(Error::EmptyEdit(component));
        }
        if settings.contains_key(&Setting::Flag(FEATURE_GATES.into()))
            && settings.keys().any(|setting| matches!(setting, Setting::Gate(_)))
        {
            return Err(Error::GatesTwice(component));
        }
        Ok(Edit { component, settings })
    }

    pub(super) fn merge(edits: Vec<Edit>) -> Result<Vec<Edit>, Error> {
        let mut merged: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for edit in edits {
            merged.entry(edit.component).or_default().extend(edit.settings);
        }
        merged.into_iter().map(|(component, wanted)| Edit::new(component, wanted)).collect()
    }
}

fn checked_flag(typed: &str, value: Option<String>) -> Result<(Setting, Option<String>), Error> {
    let name = canonical(typed);
    if !name.starts_with(|c: char| c.is_ascii_alphabetic())
        || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
    {
        let rule = "give the name alone: a letter, then letters, digits, `-`, `_` or `.`";
        return Err(Error::malformed("flag name", typed, rule));
    }
    if value.as_ref().is_some_and(|value| value.contains(char::is_control)) {
        let rule = "it holds a line break or another control character";
        return Err(Error::malformed("the value of flag", &name, rule));
    }
    Ok((Setting::Flag(name), value))
}

fn checked_gate(name: String, value: Option<String>) -> Result<(Setting, Option<String>), Error> {
    if !name.starts_with(|c: char| c.is_ascii_alphabetic())
        || !name.chars().all(|c| c.is_ascii_alphanumeric())
    {
        return Err(Error::malformed("feature gate", &name, "use letters and digits only"));
    }
    let on = |text: String| {
        let rule = "write true, false, or null to remove the gate";
        let invalid = || Error::malformed("feature gate", &format!("{name}={text}"), rule);
        go_bool(&text).map(|on| on.to_string()).ok_or_else(invalid)
    };
    let value = value.map(on).transpose()?;
    Ok((Setting::Gate(name), value))
}
