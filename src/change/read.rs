//! Reads a change file, and gives every error a line and column.

use std::path::Path;

use super::file::ChangeFile;
use super::flags::{canonical, takes_one_entry};
use super::upload::{self, OpenUpload};
use super::variables::{self, ParameterSource};
use super::{Change, Error, each, locate, typos};
use crate::yaml::{self, tree};

/// The sections of an edit in which null removes something.
const SECTIONS_WHERE_NULL_REMOVES: [&str; 7] =
    ["featureGates", "env", "labels", "annotations", "probes", "resources/*", "flags/keys/*"];

impl Change {
    #[cfg(test)]
    pub fn read(text: &str, given: ParameterSource, directory: &Path) -> Result<Change, Error> {
        Self::read_with_uploads(text, given, directory, &super::no_uploads)
    }

    /// A relative `source` or `upload` is resolved against `directory`.
    pub fn read_with_uploads(
        text: &str,
        given: ParameterSource,
        directory: &Path,
        open: OpenUpload,
    ) -> Result<Change, Error> {
        let text = &variables::fill_typed(yaml::split_bom(text).1, given)?;
        let root = yaml::parse_input(text)?;
        edits(&root).try_for_each(|edit| refuse_pod_syntax(text, edit))?;
        let mut file: ChangeFile = yaml::read_input(text)?;
        let compile = || {
            refuse_omitted_values(text, &root)?;
            edits(&root).try_for_each(|edit| refuse_folded_values(text, edit))?;
            let is_example =
                matches!(given, ParameterSource::Examples) && !file.parameters.is_empty();
            file = variables::bind(file, given)?;
            typos::check(&file)?;
            upload::embed(&mut file.edits, directory, open, is_example)?;
            each("passes", file.passes.iter_mut().enumerate(), |_, pass| {
                upload::embed(&mut pass.edits, directory, open, is_example)
            })?;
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

fn edits(root: &tree::Node) -> impl Iterator<Item = &tree::Node> {
    let passes = root.get("passes").into_iter().flat_map(|passes| &passes.children);
    passes.chain([root]).filter_map(|node| node.get("edits")).flat_map(|edits| &edits.children)
}

/// Refuses syntax copied from a pod or a kubeadm file, and shows how a change writes the same
/// thing.
fn refuse_pod_syntax(text: &str, edit: &tree::Node) -> Result<(), yaml::Error> {
    let is_list = |node: &tree::Node| matches!(node.kind, tree::Kind::List { .. });
    let refuse = |key: &tree::Node, advice: String| Err(key.error(text, advice));
    let mut flags = select(edit, "flags/set").into_iter().flat_map(tree::Node::entries);
    if let Some((key, list)) = flags.find(|(_, value)| is_list(value)) {
        let flag = canonical(key.text().unwrap_or_default());
        let items: Vec<_> = list.children.iter().filter_map(tree::Node::text).collect();
        let joined = yaml::if_safe_to_show(format!("{flag}: \"{}\"", items.join(",")));
        let form = match takes_one_entry(&flag) {
            true => "put this list under `repeat`".into(),
            false => format!("write `{}`", joined.unwrap_or(format!("{flag}: A,B"))),
        };
        return refuse(key, format!("under `set`, a flag has one value; {form}"));
    }
    let volumes = edit.get("volumes").into_iter().flat_map(|volumes| &volumes.children);
    if let Some((key, source)) =
        volumes.filter_map(|volume| volume.entry("hostPath")).find(|(_, value)| value.is_mapping())
    {
        let part = |name| source.get(name).and_then(tree::Node::text);
        let kind = part("type").map(|kind| format!(" and `pathType: {kind}`")).unwrap_or_default();
        let path = part("path").unwrap_or("/PATH");
        return refuse(key, format!("hostPath is the path itself; write `hostPath: {path}`{kind}"));
    }
    let pairs = [
        (edit.entry("env"), "NAME: VALUE"),
        (edit.entry("featureGates"), "NAME: true"),
        (edit.get("flags").and_then(|flags| flags.entry("set")), "NAME: VALUE"),
        (edit.entry("flags"), "set: {NAME: VALUE}"),
    ];
    for ((key, value), form) in pairs.into_iter().filter_map(|(entry, form)| Some((entry?, form))) {
        if is_list(value) && !value.children.is_empty()
            || value.text().is_some_and(|t| t.contains('='))
        {
            return refuse(
                key,
                format!("expected `key: value` pairs under this, such as `{form}`"),
            );
        }
    }
    Ok(())
}

/// YAML joins a value's lines with spaces, and treats an over-indented line as part of the value.
fn refuse_folded_values(text: &str, edit: &tree::Node) -> Result<(), yaml::Error> {
    let refuse = |what: String, node: &tree::Node, may_be_folded: &dyn Fn(&str) -> bool| {
        let is_folded = |node: &&tree::Node| {
            node.text().is_some_and(|value| !may_be_folded(value))
                && text.get(node.span.clone()).is_some_and(|written| written.trim().contains('\n'))
        };
        let Some(folded) = node.descendants().find(is_folded) else { return Ok(()) };
        let message = format!(
            "{what} continues on the next line, which YAML joins to it with a space; write the \
             value on one line"
        );
        Err(folded.error(text, message))
    };
    let sections = ["flags/set", "flags/repeat", "flags/keys"].map(|path| select(edit, path));
    for (key, values) in sections.into_iter().flatten().flat_map(tree::Node::entries) {
        let flag = canonical(key.text().unwrap_or_default());
        refuse(format!("the value of --{flag}"), values, &|v| typos::may_be_folded(&flag, v))?;
    }
    // Elsewhere, a value in quotes or a block may be meant to have several lines.
    let lists = ["volumes", "files"].into_iter().filter_map(|key| edit.get(key));
    let items = lists.flat_map(|list| &list.children).chain(edit.get("env"));
    for (key, value) in items.flat_map(tree::Node::entries) {
        let key = key.text().unwrap_or_default();
        if value.style() == Some(tree::Style::Plain) && key != "content" {
            refuse(format!("the value of {key}"), value, &|_| false)?;
        }
    }
    Ok(())
}

/// YAML reads a forgotten value as null, which would remove a setting or disable the version check.
fn refuse_omitted_values(text: &str, root: &tree::Node) -> Result<(), Error> {
    let sections = edits(root).flat_map(|edit| {
        SECTIONS_WHERE_NULL_REMOVES.into_iter().flat_map(|path| select(edit, path))
    });
    let documents = edits(root).flat_map(|edit| {
        let files = edit.get("configFiles").into_iter().flat_map(|files| &files.children);
        files.filter_map(|file| file.get("fields")).chain(edit.get("config"))
    });
    let sections = sections.chain(documents.flat_map(tree::Node::descendants));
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
