//! Parameters in values that are not strings, such as a feature gate's. Deserializing would reject
//! `${params.NAME}` there, so they are first substituted in the file's text.

use super::Values;
use crate::change::Error;
use crate::yaml::tree::{Node, Style};

/// Where such values are in an edit. `*` is every entry or item.
const IN_AN_EDIT: [&str; 17] = [
    "component",
    "ifPresent",
    "restart",
    "featureGates/*",
    "probes/*/httpGet/scheme",
    "probes/*/initialDelaySeconds",
    "probes/*/periodSeconds",
    "probes/*/timeoutSeconds",
    "probes/*/successThreshold",
    "probes/*/failureThreshold",
    "volumes/*/readOnly",
    "volumes/*/pathType",
    "volumes/*/absent",
    "files/*/directory",
    "files/*/absent",
    "files/*/secret",
    "permissions/*/ifPresent",
];
/// Under these, a value may have any type. An unquoted parameter is text unless it is a number or
/// a boolean.
const DOCUMENTS: [&str; 2] = ["config", "configFiles/*/fields"];

pub struct Use<'a> {
    key: &'a Node,
    node: &'a Node,
    name: &'a str,
    may_be_text: bool,
}

/// Each entry whose whole value is a parameter, in file order.
pub fn uses(root: &Node) -> Vec<Use<'_>> {
    let in_edits = |paths: &'static [&str]| {
        let edits = ["edits/*", "passes/*/edits/*"].into_iter();
        edits.flat_map(move |edit| paths.iter().map(move |path| format!("{edit}/{path}")))
    };
    let paths = in_edits(&IN_AN_EDIT).chain(["onDrift", "passes/*/irreversible"].map(Into::into));
    let typed = paths.flat_map(|path| select(root, &path)).map(|entry| (entry, false));
    let documents = in_edits(&DOCUMENTS).flat_map(|path| select(root, &path));
    let fields = documents.flat_map(|(_, node)| node.descendants()).flat_map(Node::entries);
    let fields = fields.filter(|(_, node)| node.style() == Some(Style::Plain));
    let mut uses: Vec<_> = (typed.chain(fields.map(|entry| (entry, true))))
        .filter_map(|((key, node), may_be_text)| {
            let name = node.text()?.strip_prefix("${params.")?.strip_suffix('}')?;
            (!may_be_text || !name.contains('}')).then_some(Use { key, node, name, may_be_text })
        })
        .collect();
    uses.sort_by_key(|it| it.key.span.start);
    uses
}

/// Each node at `path`, with its key. A list's item is its own key.
fn select<'a>(root: &'a Node, path: &str) -> Vec<(&'a Node, &'a Node)> {
    path.split('/').fold(vec![(root, root)], |found, step| {
        let below = |(_, node): (_, &'a Node)| {
            let items =
                node.children.iter().filter(|_| !node.is_mapping()).map(|item| (item, item));
            node.entries().chain(items)
        };
        let wanted = |(key, _): &(&Node, _)| step == "*" || key.text() == Some(step);
        found.into_iter().flat_map(below).filter(wanted).collect()
    })
}

/// An example value of the type that this key takes.
fn example_value(key: &Node) -> &'static str {
    match key.text().unwrap_or_default() {
        "component" => "kube-apiserver",
        "scheme" => "HTTP",
        "pathType" => "Directory",
        "onDrift" => "report",
        "absent" | "directory" => "false",
        number if number.ends_with("Seconds") || number.ends_with("Threshold") => "1",
        _ => "true",
    }
}

fn is_number_or_boolean(text: &str) -> bool {
    let value = serde_json::from_str::<serde_json::Value>(text);
    value.is_ok_and(|value| value.is_number() || value.is_boolean()) && text.trim() == text
}

/// Lines keep their numbers. An entry whose optional parameter is left out becomes blank.
pub fn fill(text: &str, uses: &[Use], values: &Values) -> Result<String, Error> {
    let (mut filled, mut done) = (String::new(), 0);
    for &Use { key, node, name, may_be_text } in uses {
        let is_in_word = |c: char| c.is_ascii_alphanumeric() || c == '-';
        let at = |message| Error::from(node.error(text, message));
        let guess = values.guessed.contains(name).then(|| example_value(key).into());
        match guess.or(values.get(name).map_err(|error| at(error.to_string()))?) {
            Some(value) if may_be_text && !is_number_or_boolean(&value) => {}
            Some(value)
                if may_be_text
                    || value.starts_with(char::is_alphanumeric)
                        && value.chars().all(is_in_word) =>
            {
                filled += &text[done..node.span.start];
                filled += &value;
                done = node.span.end;
            }
            Some(_) => return Err(at(format!("parameter {name} must be one word or number here"))),
            None => {
                let comma = text[node.span.end..].trim_start().strip_prefix(',');
                let end = comma.map_or(node.span.end, |rest| text.len() - rest.len());
                filled += &text[done..key.span.start];
                filled += &text[key.span.start..end].replace(|c| c != '\n', " ");
                done = end;
            }
        }
    }
    Ok(filled + &text[done..])
}
