//! Reads a file written by a person. YAML silently accepts many typos, and reports others
//! obscurely, so this adds checks and explanations. Stored data skips them, so that it can always
//! be read.

use std::sync::LazyLock;

use regex_lite::Regex;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::read::{EXPECTED_LIST, deserialize};
use super::tree::{self, Kind, Node, Style};
use super::{Error, split_bom};
use crate::pattern;

/// What comes before an unquoted value on its line, and the value.
static UNQUOTED: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"^ *((?:- +)*[\w./-]+: +|(?:- +)+)([^"'#\s].*?)(?:\s+#.*|\s*)$"#));

static SECRET: LazyLock<Regex> = LazyLock::new(|| pattern("(?i)pass|token|secret|key|auth|://.*@"));

pub fn read_input<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    let text = split_bom(text).1;
    let root = parse_input(text)?;
    deserialize(text).map_err(|error| match error {
        Error::At { line, column, mut message } if message == EXPECTED_LIST => {
            message
                .extend(as_list(text, &root, line, column).map(|form| format!("; write `{form}`")));
            Error::At { line, column, message }
        }
        other => other,
    })
}

/// `text` must have no byte-order mark.
pub fn parse_input(text: &str) -> Result<Node, Error> {
    let root = tree::parse(text).map_err(|error| match error {
        Error::At { line, column, message } => {
            Error::At { line, column, message: explain(text, line).unwrap_or(message) }
        }
        other => other,
    })?;
    root.descendants().try_for_each(|node| refuse_typo(text, node))?;
    Ok(root)
}

/// `example`, unless it may hold a secret or is too long to read.
pub fn if_safe_to_show(example: String) -> Option<String> {
    Some(example).filter(|text| text.len() <= 300 && !SECRET.is_match(text))
}

fn refuse_typo(text: &str, node: &Node) -> Result<(), Error> {
    if let Some(tag) = node.tag.as_ref().filter(|tag| !tag.standard) {
        let message = format!(
            "unsupported YAML tag `{}`; write the value itself, in quotes if it starts with `!`",
            tag.written
        );
        return Err(node.error(text, message));
    }
    if node.is_flow() && text.get(node.span.clone()).is_some_and(|source| source.starts_with("{{"))
    {
        return Err(node.error(text, "this is a template; render it first".into()));
    }
    let items = if node.kind == (Kind::List { flow: false }) { &node.children[..] } else { &[] };
    for item in items.iter().filter(|item| item.style() == Some(Style::Plain)) {
        let lines = text.get(item.span.clone()).unwrap_or_default().lines().zip(item.line..);
        if let Some((written, line)) =
            lines.skip(1).find(|(written, _)| written.trim_start().starts_with("- "))
        {
            let message = "this item is indented deeper than the one above, so YAML joins the \
                           two; line them up";
            return Err(Error::At { line, column: indent(written) + 1, message: message.into() });
        }
    }
    Ok(())
}

/// Why the parser stopped at line `number`, if that line shows it.
fn explain(text: &str, number: usize) -> Option<String> {
    let mut lines: Vec<_> = text.lines().take(number).collect();
    let line = lines.pop().filter(|line| line.len() <= 4096 && !line.contains('\u{a0}'))?;
    if line.trim_start().starts_with("```") {
        return Some("this line is a Markdown code fence, not YAML; remove it".into());
    }
    if line[..indent(line)].contains('\t') {
        return Some("this line is indented with a tab; YAML takes only spaces".into());
    }
    let found = UNQUOTED.captures(line)?;
    let (head, value) = (&found[1], &found[2]);
    if tree::parse(line).is_ok() {
        let above = lines.iter().rfind(|line| !matches!(line.trim().get(..1), None | Some("#")))?;
        let whole = UNQUOTED.captures(above).filter(|found| !found[2].starts_with(['|', '>']))?;
        let key_column =
            indent(above) + whole[1].len() - whole[1].trim_start_matches(['-', ' ']).len();
        let deeper = whole[1].contains(':') && indent(line) > key_column;
        return deeper
            .then(|| "this line is indented deeper than the one above; line them up".into());
    }
    let quoted = format!("{head}{}", json!(value));
    // A bracket most likely opens a collection, whose mistake is further on.
    (!value.starts_with(['[', '{']) || value.starts_with("[::")).then(|| {
        let example = if_safe_to_show(quoted).unwrap_or_else(|| format!("{head}\"...\""));
        format!("this value needs quotes; write `{example}`")
    })
}

/// Rewrites the single value at this position as a list, to suggest in an error message.
fn as_list(text: &str, root: &Node, line: usize, column: usize) -> Option<String> {
    let above: usize = text.split_inclusive('\n').take(line.checked_sub(1)?).map(str::len).sum();
    let start = above + text[above..].char_indices().nth(column.checked_sub(1)?)?.0;
    let entries = root.descendants().flat_map(Node::entries);
    let mut here = entries.filter(|(_, value)| value.span.start == start);
    let (key, value) = here.find_map(|(key, value)| key.text().zip(value.text()))?;
    let items =
        if value.starts_with('/') { value.split_whitespace().collect() } else { vec![value] };
    if_safe_to_show(format!("{key}: {}", flow_list(items)))
}

/// A list as it would be typed on one line.
pub fn flow_list<'a>(items: impl IntoIterator<Item = &'a str>) -> String {
    let quoted: Vec<_> = items.into_iter().map(|item| json!(item).to_string()).collect();
    format!("[{}]", quoted.join(", "))
}

fn indent(line: &str) -> usize {
    line.len() - line.trim_start().len()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::Value;

    use super::*;

    fn refusal(text: &str) -> String {
        read_input::<Value>(text).unwrap_err().to_string()
    }

    #[test]
    fn a_value_that_needs_quotes_is_shown_with_them() {
        for value in ["*/5 * * * *", "oidc:", "::", "-", "@daily", ">=1.20", "a: b", "[::]:80"] {
            let message = refusal(&format!("x:\n  a: 1\n  b-c: {value} # why\n  d: 2\n"));
            assert!(message.starts_with("line 3, "), "{value}: {message}");
            assert!(message.ends_with(&format!("write `b-c: \"{value}\"`")), "{message}");
        }
        assert!(refusal("a:\n- *\n").ends_with("write `- \"*\"`"));
    }

    #[test]
    fn a_value_that_may_be_a_secret_is_not_shown() {
        assert!(refusal("DB_PASSWORD: *hunter2\n").ends_with("write `DB_PASSWORD: \"...\"`"));
    }

    #[test]
    fn a_tag_is_refused_unless_yaml_itself_defines_it() {
        assert!(
            refusal("a: 1\nb: !env ID\n").contains("line 2, column 9: unsupported YAML tag `!env`")
        );
        assert!(refusal("a: !vault {b: c}\n").contains("`!vault`"));
        assert_eq!(
            read_input::<Value>("a: !!str 1\nb: '!x'").unwrap(),
            json!({"a": "1", "b": "!x"})
        );
    }

    #[test]
    fn an_over_indented_line_is_reported() {
        assert!(refusal("a:\n- b\n - c\n").starts_with("line 3, column 2: this item is indented"));
        let message = refusal("a:\n  b: 1\n   c: 2\n");
        assert!(message.starts_with("line 3") && message.contains("indented deeper"), "{message}");
        assert!(read_input::<Value>("a:\n- b - c\n- |\n  x\n  - y\n").is_ok());
    }

    #[test]
    fn tabs_markdown_fences_and_template_markup_are_reported() {
        assert!(refusal("a:\n\tb: 1\n").contains("with a tab"));
        assert!(refusal("```yaml\na: 1\n```\n").contains("Markdown"));
        assert!(refusal("a: {{ b }}\n").contains("render it first"));
    }

    #[test]
    fn a_single_value_is_shown_as_the_list_that_was_expected() {
        let refusal =
            |text| read_input::<BTreeMap<String, Vec<String>>>(text).unwrap_err().to_string();
        assert!(refusal("command: /bin/rm -f x").ends_with(r#"`command: ["/bin/rm", "-f", "x"]`"#));
        assert!(refusal("verify:\n  a: b").ends_with(EXPECTED_LIST));
    }
}
