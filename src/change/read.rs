//! Reading a change file, with every error placed at its line and column.

use std::path::Path;

use super::file::ChangeFile;
use super::variables::{self, Given};
use super::{Change, Error};
use crate::yaml::{self, tree};

/// The sections of an edit in which null removes something.
const REMOVING: [&str; 7] =
    ["featureGates", "env", "labels", "annotations", "probes", "resources/*", "flags/keys/*"];

impl Change {
    /// A relative `source` starts at `directory`.
    pub fn read(text: &str, given: Given, directory: &Path) -> Result<Change, Error> {
        let mut file: ChangeFile = yaml::read(text)?;
        let text = yaml::split_bom(text).1;
        let root = tree::parse(text)?;
        let compile = || {
            refuse_omitted_values(text, &root)?;
            file = variables::bind(file, given)?;
            let in_passes = file.passes.iter_mut().flat_map(|pass| &mut pass.edits);
            let files = file.edits.iter_mut().chain(in_passes).flat_map(|edit| &mut edit.files);
            for source in files.filter_map(|file| file.source.as_mut()) {
                *source = directory.join(&source).to_string_lossy().into_owned();
            }
            file.try_into()
        };
        compile().map_err(|error| locate(text, &root, error))
    }
}

/// YAML reads a forgotten value as null, which would remove something or lift the version check.
fn refuse_omitted_values(text: &str, root: &tree::Node) -> Result<(), Error> {
    let passes = root.get("passes").into_iter().flat_map(|passes| &passes.children);
    let edits =
        passes.chain([root]).filter_map(|node| node.get("edits")).flat_map(|edits| &edits.children);
    let sections = edits.flat_map(|edit| REMOVING.into_iter().flat_map(|path| select(edit, path)));
    let sections = sections.map(|section| (section, "give it one, or write null to remove it"));
    let when = root.get("when").map(|when| (when, "write a range such as \">=1.20, <1.21\""));
    for (section, advice) in sections.chain(when) {
        if let Some((key, _)) = section.entries().find(|(_, value)| value.is_omitted(text)) {
            let message = format!("`{}` has no value; {advice}", key.text().unwrap_or_default());
            return Err(key.error(text, message).into());
        }
    }
    Ok(())
}

fn select<'a>(node: &'a tree::Node, path: &str) -> Vec<&'a tree::Node> {
    path.split('/').fold(vec![node], |nodes, step| {
        let entries = nodes.into_iter().flat_map(|node| node.entries());
        let chosen = entries.filter(|(key, _)| step == "*" || key.text() == Some(step));
        chosen.map(|(_, value)| value).collect()
    })
}

fn locate(text: &str, root: &tree::Node, error: Error) -> Error {
    let Error::Under { keys, cause } = error else { return error };
    let (mut blamed, mut node) = (root, root);
    for key in keys.iter().rev() {
        let item = || node.item(key).map(|item| (item, item));
        let Some(next) = node.entry(key).or_else(item) else { break };
        (blamed, node) = next;
    }
    blamed.error(text, cause.to_string()).into()
}
