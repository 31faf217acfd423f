//! The written shape of a change, and the way between it and the validated types.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::flags::canonical;
use super::{Change, Component, Edit, Error, Outcome, Setting, When, check_name};
use crate::yaml::{self, tree};

#[derive(Serialize, Deserialize)]
enum ApiVersion {
    #[serde(rename = "quorate/v1")]
    V1,
}

#[derive(Serialize, Deserialize)]
enum Kind {
    Change,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ChangeFile {
    api_version: ApiVersion,
    kind: Kind,
    name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    description: Option<String>,
    #[serde(default, deserialize_with = "yaml::or_default", skip_serializing_if = "is_default")]
    when: When,
    edits: Vec<Edit>,
    #[serde(default, deserialize_with = "yaml::or_default", skip_serializing_if = "Vec::is_empty")]
    verify: Vec<Outcome>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct EditFile {
    component: Component,
    #[serde(default, deserialize_with = "yaml::or_default", skip_serializing_if = "is_default")]
    flags: FlagsFile,
    #[serde(
        default,
        deserialize_with = "yaml::or_default",
        skip_serializing_if = "BTreeMap::is_empty"
    )]
    feature_gates: BTreeMap<String, Option<bool>>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct FlagsFile {
    #[serde(deserialize_with = "yaml::or_default", skip_serializing_if = "BTreeMap::is_empty")]
    set: BTreeMap<String, Option<String>>,
    #[serde(deserialize_with = "yaml::or_default", skip_serializing_if = "Vec::is_empty")]
    remove: Vec<String>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub fn parse(text: &str) -> Result<Change, Error> {
    let file: ChangeFile = yaml::read(text)?;
    refuse_omitted_values(yaml::split_bom(text).1)?;
    file.try_into()
}

/// YAML reads a forgotten value as null, which would remove a gate or lift the version check.
fn refuse_omitted_values(text: &str) -> Result<(), Error> {
    let root = tree::parse(text)?;
    let edits = root.get("edits").into_iter().flat_map(|edits| &edits.children);
    let gates = edits
        .filter_map(|edit| edit.get("featureGates"))
        .map(|gates| (gates, "write true, false, or null to remove the gate"));
    let when = root.get("when").map(|when| (when, "write a range such as \">=1.20, <1.21\""));
    for (mapping, advice) in gates.chain(when) {
        if let Some((key, _)) = mapping.entries().find(|(_, value)| value.is_omitted(text)) {
            let name = key.text().unwrap_or_default().into();
            return Err(Error::Omitted { line: key.line, key: name, advice });
        }
    }
    Ok(())
}

impl TryFrom<ChangeFile> for Change {
    type Error = Error;

    fn try_from(file: ChangeFile) -> Result<Self, Error> {
        let ChangeFile { name, description, when, edits, verify, .. } = file;
        check_name("change name", &name)?;
        if let Some(text) = &description
            && text.contains(|c: char| c.is_control() && c != '\n')
        {
            return Err(Error::malformed("description", text, "it holds a control character"));
        }
        if edits.is_empty() {
            return Err(Error::NoEdits);
        }
        Ok(Change { name, description, when, edits: Edit::merge(edits)?, verify })
    }
}

impl From<Change> for ChangeFile {
    fn from(change: Change) -> Self {
        let Change { name, description, when, edits, verify } = change;
        let (api_version, kind) = (ApiVersion::V1, Kind::Change);
        ChangeFile { api_version, kind, name, description, when, edits, verify }
    }
}

impl TryFrom<EditFile> for Edit {
    type Error = Error;

    fn try_from(file: EditFile) -> Result<Self, Error> {
        let mut wanted = Vec::new();
        for (name, value) in file.flags.set {
            let value = value.ok_or_else(|| Error::NoValue(canonical(&name)))?;
            wanted.push((Setting::Flag(name), Some(value)));
        }
        wanted.extend(file.flags.remove.into_iter().map(|name| (Setting::Flag(name), None)));
        for (name, on) in file.feature_gates {
            wanted.push((Setting::Gate(name), on.map(|on| on.to_string())));
        }
        Edit::new(file.component, wanted)
    }
}

impl From<Edit> for EditFile {
    fn from(edit: Edit) -> Self {
        let mut flags = FlagsFile::default();
        let mut feature_gates = BTreeMap::new();
        for (setting, value) in edit.settings() {
            match (setting.clone(), value) {
                (Setting::Flag(name), None) => flags.remove.push(name),
                (Setting::Flag(name), Some(value)) => {
                    flags.set.insert(name, Some(value.into()));
                }
                (Setting::Gate(name), value) => {
                    feature_gates.insert(name, value.map(|on| on == "true"));
                }
            }
        }
        EditFile { component: edit.component, flags, feature_gates }
    }
}
