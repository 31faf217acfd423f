//! Reading YAML within fixed limits: as typed values, or as a tree of byte spans.

mod input;
mod read;
pub mod tree;

pub use input::{flow_list, if_safe_to_show, parse_input, read_input};
pub use read::{decode, opens_with_empty_document, or_default, read};

pub const MAX_BYTES: usize = 10 * 1024 * 1024;
const MAX_DEPTH: usize = 64;
const MAX_NODES: usize = 100_000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the file is over the size limit of 10 MiB")]
    TooLarge,
    #[error("line {line}: over the nesting limit of {MAX_DEPTH} levels")]
    TooDeep { line: usize },
    #[error("line {line}: over the node limit of {MAX_NODES} keys and values")]
    TooManyNodes { line: usize },
    #[error("over the limit on alias expansion; write the repeated parts out")]
    AliasExpansion,
    #[error("the file is UTF-16; save it as UTF-8")]
    Utf16,
    #[error("line {line}: the file is not valid UTF-8; save it as UTF-8")]
    NotUtf8 { line: usize },
    #[error("the file is empty")]
    Empty,
    #[error("line {line}: a second YAML document starts here; keep one document in a file")]
    SeveralDocuments { line: usize },
    #[error("line {line}, column {column}: {message}")]
    At { line: usize, column: usize, message: String },
    #[error("{0}")]
    Invalid(String),
}

/// Splits off the byte-order mark, if there is one.
pub fn split_bom(text: &str) -> (&str, &str) {
    text.split_at(if text.starts_with('\u{feff}') { '\u{feff}'.len_utf8() } else { 0 })
}
