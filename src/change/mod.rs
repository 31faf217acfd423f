//! Changes: what to edit, on which versions, and what should follow.

mod component;
mod edit;
mod file;
pub mod flags;
mod inline;
mod outcome;
mod recipe;
#[cfg(test)]
mod tests;
mod when;

use serde::{Deserialize, Serialize};

pub use component::Component;
pub use edit::{Edit, Setting};
pub use flags::Flags;
pub use outcome::Outcome;
pub use recipe::recipe;
pub use when::{When, parse_version};

use crate::yaml;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Yaml(#[from] yaml::Error),
    #[error("{0}")]
    Unknown(String),
    #[error("{what} `{}` is not valid: {rule}", .text.escape_debug())]
    Malformed { what: &'static str, text: String, rule: &'static str },
    #[error("line {line}: `{key}` has no value; {advice}")]
    Omitted { line: usize, key: String, advice: &'static str },
    #[error(
        "--{0} has no value; write `true` for a flag that takes none, \"\" for an empty value, \
         or list it under `remove`"
    )]
    NoValue(String),
    #[error("the change has no edits")]
    NoEdits,
    #[error("the edit of {0} changes nothing; give it a flag or a feature gate")]
    EmptyEdit(Component),
    #[error("{setting} of {component} is both {first} and {second}; keep one")]
    Contradiction { component: Component, setting: Setting, first: String, second: String },
    #[error("{0} has both the whole --feature-gates flag and single gates edited; keep one")]
    GatesTwice(Component),
    #[error("{0} would need several values, and an edit can give it only one")]
    SeveralValues(Setting),
}

impl Error {
    fn malformed(what: &'static str, text: &str, rule: &'static str) -> Self {
        Self::Malformed { what, text: text.chars().take(80).collect(), rule }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "file::ChangeFile", into = "file::ChangeFile")]
pub struct Change {
    pub name: String,
    pub description: Option<String>,
    pub when: When,
    /// One for each component, in the order of [`Component::ALL`].
    pub edits: Vec<Edit>,
    pub verify: Vec<Outcome>,
}

impl Change {
    pub fn parse(text: &str) -> Result<Change, Error> {
        file::parse(text)
    }

    /// Identifies what the change does, whatever it is called and however it is written.
    ///
    /// Digests are stored. Each effect is one line, so a new kind of edit adds lines of its own and
    /// leaves the digests of existing changes alone.
    pub fn digest(&self) -> String {
        let mut lines = Vec::new();
        for edit in &self.edits {
            for (setting, values) in edit.wants() {
                lines.push(format!("{}\n", serde_json::json!([edit.component, setting, values])));
            }
        }
        lines.sort();
        hex::encode(ring::digest::digest(&ring::digest::SHA256, lines.concat().as_bytes()))
    }
}

fn check_name(what: &'static str, name: &str) -> Result<(), Error> {
    let inner = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let label = |part: &str| {
        !part.is_empty() && part.chars().all(inner) && part.trim_matches('-').len() == part.len()
    };
    if name.len() <= 63 && name.split('.').all(label) {
        return Ok(());
    }
    let rule = "use at most 63 lower-case letters and digits, with `-` or `.` between them";
    Err(Error::malformed(what, name, rule))
}
