//! Edits of the fields in a component's configuration files, and of files' permissions.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::field_path::{FieldPath, Step};
use super::file::{ConfigFileFile, EditFile, Fields, PermissionsFile, Text};
use super::{Component, Edit, Error, Setting, each, rules, under};

/// The flag that names the file that `config` edits.
pub const CONFIG_FLAG: &str = "config";

/// The kubelet's maps of eviction signals, whose names have a dot.
const EVICTION_MAPS: [&str; 4] =
    ["evictionHard", "evictionSoft", "evictionSoftGracePeriod", "evictionMinimumReclaim"];
/// Its other fields whose values are text, although they may look like numbers.
const KUBELET_TEXT: [&str; 4] =
    ["kubeReserved", "systemReserved", "reservedSystemCPUs", "containerLogMaxSize"];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ConfigField {
    /// A path on the host, or the flag that names the file.
    pub file: String,
    pub path: FieldPath,
}

/// What an edit wants of a file's mode and owner.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Permissions {
    pub mode: Option<u32>,
    pub at_most: Option<u32>,
    pub owner: Option<String>,
    pub if_present: bool,
}

/// A field's desired values are its JSON text and, for a list entry that is put back, its index.
pub struct WantedField<'a> {
    pub path: &'a FieldPath,
    pub value: Option<Value>,
    pub position: Option<usize>,
}

impl ConfigField {
    pub fn is_in_main_config(&self) -> bool {
        self.file == CONFIG_FLAG
    }

    pub fn wanted(&self, values: &[String]) -> WantedField<'_> {
        WantedField {
            path: &self.path,
            value: values.first().and_then(|json| serde_json::from_str(json).ok()),
            position: values.get(1).and_then(|index| index.parse().ok()),
        }
    }
}

impl fmt::Display for ConfigField {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.file {
            CONFIG_FLAG => write!(f, "{}", self.path),
            path if path.starts_with('/') => write!(f, "{} in {path}", self.path),
            flag => write!(f, "{} in the --{flag} file", self.path),
        }
    }
}

impl Edit {
    pub fn config_fields(&self) -> impl Iterator<Item = (&ConfigField, &Vec<String>)> {
        self.settings.iter().filter_map(|(setting, values)| Some((setting.config()?, values)))
    }

    pub(super) fn add_config(&mut self, file: &EditFile) -> Result<(), Error> {
        let component = self.component;
        if !file.config.is_empty()
            && !matches!(component, Component::Kubelet | Component::Scheduler)
        {
            let message = format!("{component} has no --config; name its file under `configFiles`");
            return under("config", Err(Error::Invalid(message)));
        }
        self.add_document("config", CONFIG_FLAG, &file.config)?;
        each("configFiles", file.config_files.iter().enumerate(), |_, written| {
            self.add_document("fields", &file_name(written)?, &written.fields)
        })?;
        each("permissions", &file.permissions, |path, written| {
            let wanted = serde_json::json!(permissions(written)?).to_string();
            self.add_setting(Setting::Permissions(rules::path(path)?), [wanted])
        })
    }

    fn add_document(&mut self, section: &str, file: &str, fields: &Fields) -> Result<(), Error> {
        each(section, fields, |path, value| self.add_field(file, path.parse()?, value.clone()))
    }

    /// A mapping is merged key by key, unless it is a whole list entry.
    fn add_field(
        &mut self,
        file: &str,
        mut path: FieldPath,
        mut value: Value,
    ) -> Result<(), Error> {
        match (path.0.last(), &value) {
            (_, Value::Null) => {}
            (Some(step @ Step::Entry { .. }), _) => value = entry_with_key(step, value)?,
            (_, Value::Object(entries)) => {
                return entries.iter().try_for_each(|(key, value)| {
                    let inner = path.join(key).to_string().parse();
                    under(key, inner.and_then(|inner| self.add_field(file, inner, value.clone())))
                });
            }
            _ => {}
        }
        if self.component == Component::Kubelet && file == CONFIG_FLAG {
            as_the_kubelet_takes_it(&mut path, &mut value)?;
        }
        let setting = Setting::Config(ConfigField { file: file.into(), path });
        if let Some(other) =
            self.settings.keys().find(|it| it.overlaps(&setting) && **it != setting)
        {
            return Err(Error::Invalid(format!(
                "{other} is edited too, and they overlap; keep one"
            )));
        }
        self.add_setting(setting, (!value.is_null()).then(|| value.to_string()))
    }
}

fn file_name(written: &ConfigFileFile) -> Result<String, Error> {
    match (&written.flag, &written.path) {
        (Some(flag), None) => under("flag", rules::flag(flag)),
        (None, Some(path)) => under("path", rules::path(path)),
        _ => Err(Error::Invalid("a configuration file takes one of flag and path".into())),
    }
}

/// An entry may leave out the key that its path already gives.
fn entry_with_key(step: &Step, mut entry: Value) -> Result<Value, Error> {
    let Step::Entry { key, value } = step else { return Ok(entry) };
    let slot = key.split('.').try_fold(&mut entry, |inner, key| {
        if inner.is_null() {
            *inner = serde_json::json!({});
        }
        let entries = inner.as_object_mut()?;
        if !entries.contains_key(key) {
            entries.shift_insert(0, key.into(), Value::Null);
        }
        entries.get_mut(key)
    });
    slot.filter(|slot| slot.is_null()).into_iter().for_each(|slot| *slot = value.clone().into());
    match step.selects(&entry) {
        true => Ok(entry),
        false => {
            Err(Error::Invalid(format!("this entry must be a mapping whose {key} is {value}")))
        }
    }
}

fn as_the_kubelet_takes_it(path: &mut FieldPath, value: &mut Value) -> Result<(), Error> {
    let first = path.first_key().to_owned();
    if matches!(&*first, "apiVersion" | "kind") {
        return Err(Error::Invalid(format!("{first} is not a setting; leave it out")));
    }
    let is_eviction = EVICTION_MAPS.contains(&&*first);
    if let (true, [map, Step::Key(resource), Step::Key(measure)]) = (is_eviction, &path.0[..]) {
        path.0 = vec![map.clone(), Step::Key(format!("{resource}.{measure}"))];
    }
    if value.is_number() && (is_eviction || KUBELET_TEXT.contains(&&*first)) {
        *value = value.to_string().into();
    }
    Ok(())
}

fn permissions(file: &PermissionsFile) -> Result<Permissions, Error> {
    let mode = |key, text: &Option<Text>| {
        under(key, text.as_ref().map(|Text(text)| rules::mode(text, false)).transpose())
    };
    let owner = file.owner.as_ref().map(|Text(text)| rules::OWNER.check(text)).transpose();
    match (mode("mode", &file.mode)?, mode("atMost", &file.at_most)?, under("owner", owner)?) {
        (Some(_), Some(_), _) | (None, None, None) => {
            Err(Error::Invalid("give an owner, one of mode and atMost, or both".into()))
        }
        (mode, at_most, owner) => {
            Ok(Permissions { mode, at_most, owner, if_present: file.if_present })
        }
    }
}
