//! quorate changes a Kubernetes control plane one master at a time. Its interface is the command
//! line; `docs/architecture.md` is the map of these modules.

mod agent;
mod cause;
mod change;
mod cli;
mod cluster;
mod health;
mod host;
mod jobs;
mod manifest;
mod plan;
mod profile;
mod run;
mod spelling;
#[cfg(test)]
mod stored_formats;
mod yaml;

pub use cli::main;

/// Compiles a regular expression that is written in the source.
fn pattern(source: &str) -> regex_lite::Regex {
    regex_lite::Regex::new(source).expect("patterns in the source are valid")
}

/// The name that a value has in JSON, so that people and scripts see the same word.
pub(crate) fn word(value: impl serde::Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().into()
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
