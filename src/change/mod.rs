//! Changes: what to edit, on which Kubernetes versions, and which outcomes to verify.

mod compile;
mod component;
mod conditions;
pub mod config;
mod distribute;
mod documents;
mod edit;
pub mod field_path;
pub mod file;
pub mod flags;
mod guard;
mod inline;
mod outcome;
mod overlap;
mod passes;
mod print;
mod quantity;
mod read;
mod recipe;
mod rules;
mod set;
mod setting;
#[cfg(test)]
pub mod tests;
mod typos;
mod upload;
mod variables;
mod when;

use std::collections::BTreeSet;
use std::fmt::Display;

use regex_lite::Regex;
use serde::{Deserialize, Serialize};

use crate::sha256;
use crate::yaml::{self, tree};

pub use component::Component;
pub use config::{ConfigField, Permissions, WantedField};
pub use distribute::{SecretOrigin, SharedSecret};
pub use documents::{MAX_CHANGES, documents, is_list, takes_parameter};
pub use edit::{Body, Edit, SideFile, Volume};
pub use field_path::FieldPath;
pub use flags::{Flags, go_bool};
pub use guard::Guard;
pub use inline::Inline;
pub use outcome::Outcome;
pub use quantity::quantity;
pub use recipe::Recipe;
pub use set::{ChangeSet, SetPass};
pub use setting::{DesiredSettings, Field, Setting};
pub use variables::{NodeValues, ParameterSource};
pub use when::{When, parse_version};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Yaml(#[from] yaml::Error),
    #[error("{0}")]
    Invalid(String),
    #[error("{what} `{}` is not valid: {rule}", .text.escape_debug())]
    Malformed { what: &'static str, text: String, rule: &'static str },
    /// An error with the key path of its cause in the file, innermost key first.
    #[error("{cause}")]
    AtKey { keys: Vec<String>, cause: Box<Error> },
    #[error(
        "--{0} has no value; write `true` for a flag that takes none, \"\" for an empty value, \
         or list it under `remove`"
    )]
    NoValue(String),
    #[error("the change has no edits")]
    NoEdits,
    #[error("the edit of {0} changes nothing")]
    EmptyEdit(Component),
    #[error("{what} of {component} is edited twice, with different values; keep one")]
    Contradiction { component: Component, what: String },
    #[error("--{flag} of {component} is edited in two ways, such as whole and by entry; keep one")]
    FlagEditedTwoWays { component: Component, flag: String },
    #[error("the change uses ${{node.{0}}}, which is not known here")]
    NoNodeValue(String),
}

impl Error {
    fn malformed(what: &'static str, text: &str, rule: &'static str) -> Self {
        Self::Malformed { what, text: text.chars().take(80).collect(), rule }
    }

    pub fn lacks_node_value(&self) -> bool {
        match self {
            Self::AtKey { cause, .. } => cause.lacks_node_value(),
            other => matches!(other, Self::NoNodeValue(_)),
        }
    }

    fn under(self, key: impl ToString) -> Self {
        let (mut keys, cause) = match self {
            Self::AtKey { keys, cause } => (keys, cause),
            cause => (Vec::new(), Box::new(cause)),
        };
        keys.push(key.to_string());
        Self::AtKey { keys, cause }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "file::ChangeFile", into = "file::ChangeFile")]
pub struct Change {
    pub name: String,

    pub when: When,
    /// One for each component, in the order of [`Component::ALL`]. Conditions may leave parts out.
    pub edits: Vec<Edit>,
    /// If there are passes, `edits` is empty.
    passes: Vec<passes::Pass>,
    pub verify: Vec<Outcome>,
    written: Box<file::ChangeFile>,
}

impl From<Change> for file::ChangeFile {
    fn from(change: Change) -> Self {
        *change.written
    }
}

impl Change {
    pub fn accepts(&self) -> &BTreeSet<Guard> {
        &self.written.accept
    }

    /// Whether the change should survive an installer, such as kubeadm, rewriting the manifests.
    pub fn persists(&self) -> bool {
        self.written.persist != Some(false)
    }

    /// Returns the part of the change that applies to one manifest, and the components left out. If
    /// no part applies, the change is returned whole, so that the editor refuses it.
    pub fn narrowed(mut self, has: impl Fn(Component) -> bool) -> (Change, Vec<Component>) {
        if !self.edits.iter().any(|edit| has(edit.component)) {
            return (self, Vec::new());
        }
        self.written.edits.retain(|edit| has(edit.component));
        let others = self.edits.extract_if(.., |edit| !has(edit.component));
        let others = others.map(|edit| edit.component).collect();
        (self, others)
    }

    /// Identifies what the change does, whatever it is called and however it is written.
    ///
    /// Digests are stored. Each effect is one line, so a new kind of edit adds lines of its own and
    /// leaves the digests of existing changes alone.
    pub fn digest(&self) -> String {
        let effects = self.edits.iter().flat_map(Edit::effects).chain(self.conditional_effects());
        let mut lines: Vec<_> = effects.map(|effect| format!("{effect}\n")).collect();
        lines.sort();
        sha256(lines.concat().as_bytes())
    }
}

pub fn under<T>(key: impl Display, result: Result<T, Error>) -> Result<T, Error> {
    result.map_err(|error| error.under(key))
}

/// Visits the entries of one section of the file.
pub fn each<K: Display, V>(
    section: impl Display,
    entries: impl IntoIterator<Item = (K, V)>,
    mut visit: impl FnMut(&K, V) -> Result<(), Error>,
) -> Result<(), Error> {
    let visit = |(key, value): (K, V)| under(&key, visit(&key, value));
    under(section, entries.into_iter().try_for_each(visit))
}

pub fn locate(text: &str, root: &tree::Node, error: Error) -> Error {
    let Error::AtKey { keys, cause } = error else { return error };
    let (mut blamed, mut node) = (root, root);
    for key in keys.iter().rev() {
        let item = || node.item(key).map(|item| (item, item));
        let Some(next) = node.entry(key).or_else(item) else { break };
        (blamed, node) = next;
    }
    blamed.error(text, cause.to_string()).into()
}

/// Compiles a regular expression that must match a whole value.
pub fn full_match_regex(pattern: &str) -> Result<Regex, Error> {
    Regex::new(&format!("^(?:{pattern})$"))
        .map_err(|error| Error::Invalid(format!("not a regular expression: {error}")))
}

pub fn no_uploads(_: &std::path::Path) -> std::io::Result<Box<dyn std::io::Read>> {
    Err(std::io::ErrorKind::NotFound.into())
}
