//! A file with several changes in it, and the parameters that each of them takes.

use serde::Deserialize;

use crate::yaml;

/// What `render` prints.
#[derive(Deserialize)]
struct List {
    #[serde(rename = "kind")]
    _kind: ListKind,
    items: Vec<serde_json::Value>,
}

#[derive(Deserialize)]
enum ListKind {
    List,
}

pub fn is_list(text: &str) -> bool {
    serde_json::from_str::<List>(text).is_ok()
}

/// The non-empty documents of `text`. Each is padded with leading empty lines, so that line numbers
/// in errors match the file.
pub fn documents(text: &str) -> Vec<String> {
    if let Ok(List { items, .. }) = serde_json::from_str(text) {
        return items.iter().map(|item| format!("{item:#}")).collect();
    }
    let is_marker = |line: &str| {
        let rest = line.strip_prefix("---").or_else(|| line.strip_prefix("..."));
        rest.is_some_and(|rest| rest.chars().next().is_none_or(char::is_whitespace))
    };
    let lines: Vec<_> = yaml::split_bom(text).1.split_inclusive('\n').collect();
    let (mut found, mut before) = (Vec::new(), 0);
    for document in lines.chunk_by(|_, next| !is_marker(next)) {
        let content = |line: &str| {
            let line = if is_marker(line) { &line[3..] } else { line };
            !matches!(line.trim_start().chars().next(), None | Some('#' | '%'))
        };
        if document.iter().copied().any(content) {
            found.push("\n".repeat(before) + &document.concat());
        }
        before += document.len();
        if found.len() > MAX_CHANGES {
            break;
        }
    }
    found
}

/// The maximum number of changes in one set.
pub const MAX_CHANGES: usize = 200;

/// Whether a document declares the parameter named in `pair`, which is `NAME=VALUE`.
pub fn takes_parameter(document: &str, pair: &str) -> bool {
    let name = pair.split('=').next().unwrap_or(pair);
    let root = yaml::tree::parse(document);
    root.is_ok_and(|root| root.get("parameters").is_some_and(|all| all.get(name).is_some()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_documents_do_not_count_and_the_others_keep_their_lines() {
        let text = "\u{feff}# top\r\n---\r\na: |\r\n  ---\r\n...\r\n--- # two\r\nb: 1\r\n---\r\n";
        let expected = ["\n---\r\na: |\r\n  ---\r\n", "\n\n\n\n\n--- # two\r\nb: 1\r\n"];
        assert_eq!(documents(text), expected);
        assert_eq!(documents("--- {a: 1}\n--- {b: 2}").len(), 2);
    }
}
