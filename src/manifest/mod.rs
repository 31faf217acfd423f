//! Static-pod manifests: reading them, and editing them while leaving all other bytes unchanged.

mod arguments;
mod collection;
mod command;
pub mod document;
mod draft;
mod editor;
mod fields;
pub mod image;
mod launch;
mod lists;
mod near_miss;
mod pending;
mod pod;
mod probe;
mod scalar;
mod service;
mod shell;
#[cfg(test)]
mod tests;
mod text;
mod typos;
mod validation;
mod volumes;
mod yaml_style;

pub use editor::{edit, fields_match, settings};
pub use launch::by_binary as find_component;
pub use near_miss::NearMiss;
pub use pod::{Container, Mount, Pod};
pub use probe::{Probe, ProbeAction};
pub use service::edit_arguments;
pub use shell::quote as shell_word;
pub use typos::Typo;
pub use validation::etcd_variable;

use crate::change::Component;
use crate::yaml;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Yaml(#[from] yaml::Error),
    #[error("not a pod manifest: {0}")]
    NotAPod(String),
    #[error("line {line}: this is an unrendered template; edit the file that it renders to")]
    Template { line: usize },
    #[error("the manifest does not run {component}; it has {present}")]
    Absent { component: Component, present: String },
    #[error("more than one container runs {component}: {containers}")]
    Ambiguous { component: Component, containers: String },
    #[error("line {line}: cannot edit {component} safely: {reason}")]
    Unsafe { line: usize, component: Component, reason: String },
}

impl Error {
    /// Whether the edit was refused, as opposed to the input being unreadable.
    pub fn is_refusal(&self) -> bool {
        match self {
            Self::Yaml(error) => matches!(error, yaml::Error::SeveralDocuments { .. }),
            Self::NotAPod(_) => false,
            Self::Template { .. }
            | Self::Absent { .. }
            | Self::Ambiguous { .. }
            | Self::Unsafe { .. } => true,
        }
    }
}

/// Sets values at the given paths in any YAML document, and leaves its other bytes unchanged.
pub fn assign(text: &str, parts: &[(&[&str], serde_json::Value)]) -> Result<String, String> {
    let explain = |it: draft::Refusal| format!("line {}: {}", it.line, it.reason);
    let mut draft = draft::Draft::new(text).map_err(|error| error.to_string())?;
    parts.iter().try_for_each(|(path, value)| draft.assign(path, value)).map_err(explain)?;
    draft.finish().map_err(explain)?.ok_or("the edited text would not read back as intended".into())
}

/// Whether `value` has a placeholder: `__NAME__`, filled in by nodelet, or `$(VAR)`, by the
/// kubelet.
pub fn has_placeholder(value: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
    };
    let pieces: Vec<_> = value.split("__").collect();
    let enclosed = pieces.get(1..pieces.len() - 1).unwrap_or_default();
    // `$$` is the kubelet's escape for a literal dollar.
    let unescaped = value.replace("$$", " ");
    let mut variables = unescaped.split("$(").skip(1).filter_map(|rest| rest.split_once(')'));
    enclosed.iter().any(|name| is_name(name)) || variables.any(|(name, _)| is_name(name))
}

/// Whether a placeholder may stand for all of `value`, and not just for a part.
fn is_placeholder(value: &str) -> bool {
    has_placeholder(value) && value.trim().starts_with(['_', '$'])
}

fn has_template_markup(text: &str) -> bool {
    text.contains("{{") || text.contains("{%")
}

/// Whether the process gets something other than what is written. The kubelet reads `$$` as `$`.
pub fn is_expanded(value: &str) -> bool {
    has_placeholder(value) || value.contains("$$")
}

pub struct Refusal {
    pub index: usize,
    pub reason: String,
}
