//! Typed reads, with errors worded for the person who wrote the file.

use std::borrow::Cow;

use serde::de::{Deserialize, DeserializeOwned, Deserializer};
use serde_saphyr::Error as Cause;
use serde_saphyr::budget::BudgetBreach;

use super::{Error, MAX_BYTES, MAX_DEPTH, MAX_NODES, split_bom, tree};
use crate::spelling::unknown;

pub(super) const EXPECTED_LIST: &str = "expected a list";

pub fn decode(bytes: Vec<u8>) -> Result<String, Error> {
    if bytes.len() > MAX_BYTES {
        return Err(Error::TooLarge);
    }
    // Without a byte-order mark, UTF-16 shows as a zero beside the first ASCII character.
    if matches!(
        bytes[..],
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, 1..=127, ..] | [1..=127, 0, ..]
    ) {
        return Err(Error::Utf16);
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        Error::NotUtf8 { line: 1 + valid.iter().filter(|byte| **byte == b'\n').count() }
    })
}

pub fn read<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    let (_, text) = split_bom(text);
    tree::parse(text)?;
    deserialize(text)
}

/// `text` must already have been parsed as a tree. That checks every limit without expanding
/// aliases, so only alias expansion can exceed a budget here.
pub(super) fn deserialize<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_nodes: MAX_NODES,
            max_total_scalar_bytes: 2 * MAX_BYTES,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MAX_NODES },
        emit_comments: false,
        legacy_octal_numbers: true,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::AsString,
        with_snippet: false,
    };
    serde_saphyr::from_str_with_options(&without_stray_markers(text), options)
        .map_err(|error| reword(&error))
}

/// For `deserialize_with`: reads null as empty, which is what a key becomes once everything under
/// it is commented out.
pub fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// Whether a reader that takes only a file's first document, as the kubelet does, finds nothing.
pub fn opens_with_empty_document(text: &str) -> bool {
    markers(split_bom(text).1.split_inclusive('\n')).filter(|(marker, _)| *marker == "---").count()
        > 1
}

/// The document markers before any content, each with the byte length of the lines up to its end.
fn markers<'a>(lines: impl Iterator<Item = &'a str>) -> impl Iterator<Item = (&'a str, usize)> {
    let contents = lines.scan(0, |length, line| {
        *length += line.len();
        Some((line.split('#').next().unwrap_or_default().trim_end(), *length))
    });
    contents
        .take_while(|(content, _)| matches!(*content, "" | "---" | "..."))
        .filter(|(content, _)| !content.is_empty())
}

/// Drops the empty documents at both ends, and keeps the numbers of the lines between them.
fn without_stray_markers(text: &str) -> Cow<'_, str> {
    let tail = markers(text.split_inclusive('\n').rev()).last().map_or(0, |(_, length)| length);
    let text = &text[..text.len() - tail];
    match markers(text.split_inclusive('\n')).last() {
        Some((_, head)) => ("\n".repeat(text[..head].lines().count()) + &text[head..]).into(),
        None => text.into(),
    }
}

fn reword(error: &Cause) -> Error {
    let place = error.location().map(|at| (at.line() as usize, at.column() as usize));
    let line = place.map_or(1, |(line, _)| line);
    let message = match error.original_error() {
        Cause::Budget { breach: BudgetBreach::Depth { .. }, .. } => return Error::TooDeep { line },
        Cause::MultipleDocuments { .. } => return Error::SeveralDocuments { line },
        Cause::Budget { .. }
        | Cause::AliasReplayLimitExceeded { .. }
        | Cause::AliasExpansionLimitExceeded { .. }
        | Cause::AliasReplayStackDepthExceeded { .. } => return Error::AliasExpansion,
        Cause::SerdeUnknownField { field, expected, .. } => unknown("key", field, expected),
        Cause::SerdeUnknownVariant { variant, expected, .. } if variant == "~" => {
            format!("a value is missing here (known: {})", expected.join(", "))
        }
        Cause::SerdeUnknownVariant { variant, expected, .. } => unknown("value", variant, expected),
        Cause::DuplicateMappingKey { key: Some(key), .. } => {
            format!("duplicate key `{}`", key.escape_debug())
        }
        Cause::Unexpected { expected: "mapping start", .. } => "expected `key: value` pairs".into(),
        Cause::Unexpected { expected: "sequence start", .. } => EXPECTED_LIST.into(),
        Cause::Unexpected { expected: "string scalar", .. } => {
            "expected a single value, not a list or `key: value` pairs; a value that ends in a \
             colon needs quotes"
                .into()
        }
        Cause::ExternallyTaggedEnumExpectedScalarOrMapping { .. }
        | Cause::ExpectedStringKeyForExternallyTaggedEnum { .. }
        | Cause::UnexpectedValueForUnitEnumVariant { .. } => "expected a single name".into(),
        Cause::ExpectedMappingEndAfterEnumVariantValue { .. } => {
            "expected one key in this item; start another item with `- `".into()
        }
        Cause::InvalidScalar { ty: "boolean", .. } => "expected true or false, unquoted".into(),
        Cause::InvalidScalar { ty: "u16", .. } => {
            "expected a whole number from 0 to 65535, unquoted".into()
        }
        Cause::InvalidScalar { ty, .. } if ty.starts_with(['u', 'i']) => {
            "expected a whole number of 0 or more, unquoted".into()
        }
        Cause::NullIntoString { .. } => "a value is missing here".into(),
        Cause::SerdeMissingField { field, .. } => format!("the key `{field}` is missing"),
        Cause::DuplicateMappingKey { .. } => "duplicate key".into(),
        Cause::MergeValueNotMapOrSeqOfMaps { .. } => "`<<` takes `key: value` pairs".into(),
        // Messages from quorate or the YAML parser. The library's other messages describe Rust
        // types.
        Cause::Message { msg, .. } | Cause::ExternalMessage { msg, .. } => msg.clone(),
        _ => "this kind of value does not belong here".into(),
    };
    match place {
        Some((line, column)) => Error::At { line, column, message },
        None => Error::Invalid(message),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn refusal(text: &str) -> String {
        read::<Value>(text).unwrap_err().to_string()
    }

    #[test]
    fn a_bom_crlf_and_a_stray_document_marker_change_nothing() {
        let value: Value = read("\u{feff}---\r\nmode: 0644\r\n---\r\n").unwrap();
        assert_eq!(value, json!({"mode": 420}));
    }

    #[test]
    fn empty_documents_are_ignored_and_line_numbers_are_kept() {
        let head = "---\n# licence\n...\n--- # one\n\n---\n";
        assert_eq!(read::<Value>(&format!("{head}a: 1\n...\n---\n")).unwrap(), json!({"a": 1}));
        assert!(refusal(&format!("{head}a: 1\na: 2\n")).starts_with("line 8, "));
        assert!(opens_with_empty_document(head) && !opens_with_empty_document("# a\n---\nb:\n---"));
    }

    #[test]
    fn each_limit_is_refused_by_name() {
        assert!(refusal(&"#".repeat(MAX_BYTES + 1)).contains("size limit"));
        assert!(refusal(&"[".repeat(5000)).contains("nesting limit"));
        assert!(refusal(&format!("{}x", "- ".repeat(65))).contains("nesting limit"));
        assert!(refusal(&"- x\n".repeat(MAX_NODES)).contains("node limit"));
        let mut bomb = "a0: &a0 [x]\n".to_string();
        for level in 1..12 {
            bomb += &format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(8));
        }
        assert!(refusal(&bomb).contains("alias expansion"));
    }

    #[test]
    fn duplicate_keys_and_second_documents_are_refused_with_their_line() {
        assert_eq!(refusal("a: 1\na: 2\n"), "line 2, column 1: duplicate key `a`");
        assert!(refusal("a: 1\n---\nb: 2\n").starts_with("line 3: a second"));
        assert!(refusal("a:\u{a0}1\nb: 2\n").contains("line 1 has a no-break space"));
        assert_eq!(refusal("# nothing\n"), "the file is empty");
    }

    #[test]
    fn other_encodings_are_named() {
        assert!(matches!(decode(vec![0xff, 0xfe, b'a', 0]), Err(Error::Utf16)));
        assert!(matches!(decode(b"a\0:\0".to_vec()), Err(Error::Utf16)));
        assert!(matches!(decode(b"a: 1\n# caf\xe9\n".to_vec()), Err(Error::NotUtf8 { line: 2 })));
    }
}
