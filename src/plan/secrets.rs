//! The secrets that a change has in it, and the files that it takes them from.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::mask::{self, mask};
use super::side::looks_secret;
use crate::change::{Body, Change, Edit, Outcome, SideFile};

fn edits(change: &Change) -> impl Iterator<Item = Edit> {
    change.passes().into_iter().flat_map(|pass| pass.change.edits)
}

/// The first part of a change that is evidently a secret, and so must not travel through etcd.
pub fn inline(change: &Change) -> Option<String> {
    let shows = |text: &str| mask(text) != text;
    let holds_one = |file: &SideFile| match &file.body {
        Body::Content(text) => file.secret || looks_secret(text) || shows(text),
        Body::Template(text, keys) => {
            shows(&keys.keys().fold(text.clone(), |text, key| text.replace(key, "true")))
                || text.contains("PRIVATE KEY")
        }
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

/// The files that every master must have alike.
pub fn sources(change: &Change) -> BTreeSet<PathBuf> {
    let files = edits(change).flat_map(|edit| edit.files.into_values().flatten());
    let paths = files.flat_map(|file| match file.body {
        Body::Source(path) => vec![path],
        Body::Template(_, keys) => keys.into_values().collect(),
        Body::Content(_) | Body::Directory => Vec::new(),
    });
    paths.filter(|path| !path.to_string_lossy().contains("${node.")).collect()
}
