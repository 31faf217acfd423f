//! The secrets that a change has in it, and the files that it takes them from.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde_json::Value;

use super::mask::{self, harmless, mask};
use super::side::looks_secret;
use crate::change::file::SideFileFile;
use crate::change::{Body, Change, Edit, Outcome, SideFile};

fn edits(change: &Change) -> impl Iterator<Item = Edit> {
    change.passes().into_iter().flat_map(|pass| pass.change.edits)
}

/// The first part of a change that is evidently a secret, and so must not travel through etcd.
pub fn inline(change: &Change) -> Option<String> {
    let shows = |text: &str| mask(text) != text;
    let holds_one = |file: &SideFile| match &file.body {
        Body::Content(text) => file.secret || looks_secret(text) || shows(text),
        Body::Template(text, keys) => !template_is_plain(text, keys.keys().cloned()),
        Body::Source(_) | Body::Directory => false,
    };
    let in_edit = |edit: Edit| {
        let settings = edit.settings.iter().filter(|(setting, values)| {
            values.iter().any(|value| mask::is_secret(&setting.to_string(), value) || shows(value))
        });
        let probes =
            edit.probes.iter().filter(|(_, probe)| shows(&serde_json::json!(probe).to_string()));
        let files = edit.files.iter().filter(|(_, file)| file.as_ref().is_some_and(holds_one));
        settings
            .map(|(setting, _)| setting.to_string())
            .chain(probes.map(|(kind, _)| format!("the {kind} probe")))
            .chain(files.map(|(path, _)| format!("the content of {}", path.display())))
            .next()
    };
    let in_url = |outcome: &Outcome| matches!(outcome, Outcome::HttpAnswers(url) if shows(url));
    edits(change).find_map(in_edit).or(change
        .verify
        .iter()
        .any(in_url)
        .then(|| "a URL under `verify`".into()))
}

/// The change as a document, with the same masking as a diff.
pub fn masked_document(change: &Change) -> Value {
    let mut document = change.as_document();
    hide(&mut document, "");
    document
}

/// `name` is the key above `value`, and for a variable `env NAME`.
fn hide(value: &mut Value, name: &str) {
    match value {
        Value::String(text) if name != "content" => {
            *text = mask::values(name, std::slice::from_ref(text))
        }
        Value::Array(items) => items.iter_mut().for_each(|item| hide(item, name)),
        Value::Object(keys) if name == "files" => {
            let file = serde_json::from_value::<SideFileFile>(Value::Object(keys.clone())).ok();
            let Some((text, file)) = file.and_then(|it| Some((it.text().ok()??, it))) else {
                return;
            };
            let is_shown = match file.secrets.is_empty() {
                true => !file.secret && harmless::file(text.as_bytes()),
                false => template_is_plain(
                    &text,
                    file.secrets.keys().map(|it| format!("${{secret.{it}}}")),
                ),
            };
            // In `content`, text that looks like `${...}` would be expanded, so keep that as
            // base64.
            if !is_shown || file.base64.is_none() || !text.contains("${") {
                keys.shift_remove("base64");
                keys.insert(
                    "content".into(),
                    if is_shown { text } else { mask::MASK.into() }.into(),
                );
            }
        }
        Value::Object(keys) => keys.iter_mut().for_each(|(key, value)| match name {
            "env" => hide(value, &format!("env {key}")),
            _ => hide(value, key),
        }),
        _ => {}
    }
}

fn template_is_plain(text: &str, placeholders: impl Iterator<Item = String>) -> bool {
    let blank = placeholders.fold(text.to_owned(), |text, key| text.replace(&key, "true"));
    mask(&blank) == blank && !text.contains("PRIVATE KEY")
}

/// The source files that must be identical on every master.
pub fn sources(change: &Change) -> BTreeSet<PathBuf> {
    let files = edits(change).flat_map(|edit| edit.files.into_values().flatten());
    let paths = files.flat_map(|file| match file.body {
        Body::Source(path) => vec![path],
        Body::Template(_, keys) => keys.into_values().collect(),
        Body::Content(_) | Body::Directory => Vec::new(),
    });
    paths.filter(|path| !path.to_string_lossy().contains("${node.")).collect()
}
