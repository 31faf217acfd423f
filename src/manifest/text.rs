//! Lines and columns around a byte offset.

use std::ops::Range;

/// A byte range and its replacement.
pub type Splice = (Range<usize>, String);

/// Applies the splices. Returns `None` if they are out of order or overlap.
pub fn spliced(text: &str, splices: impl IntoIterator<Item = Splice>) -> Option<String> {
    let (mut result, mut done) = (String::with_capacity(text.len()), 0);
    for (range, new) in splices {
        text.get(range.clone())?;
        result += text.get(done..range.start)?;
        result += &new;
        done = range.end;
    }
    Some(result + &text[done..])
}

pub fn line_start(text: &str, at: usize) -> usize {
    text[..at].rfind('\n').map_or(0, |newline| newline + 1)
}

/// The offset of the line's break, whether that is LF or CRLF.
pub fn line_end(text: &str, at: usize) -> usize {
    let end = text[at..].find('\n').map_or(text.len(), |offset| at + offset);
    end - usize::from(text[at..end].ends_with('\r'))
}

pub fn column(text: &str, at: usize) -> usize {
    at - line_start(text, at)
}

/// The whitespace that begins the line.
pub fn indentation(text: &str, at: usize) -> &str {
    let line = &text[line_start(text, at)..at];
    &line[..line.len() - line.trim_start_matches([' ', '\t']).len()]
}

pub fn begins_line(text: &str, at: usize) -> bool {
    indentation(text, at).len() == column(text, at)
}

/// The `-` of a block item, which may be lines above the item's text.
pub fn dash_before(text: &str, item: usize) -> Option<usize> {
    let mut end = item;
    loop {
        let start = line_start(text, end);
        let line = text[start..end].trim_start_matches(' ');
        if line.starts_with('-') {
            return Some(end - line.len());
        }
        end = start.checked_sub(1)?;
    }
}

/// Converts `new` to the line ending (LF or CRLF) that `text` uses at `at`.
pub fn with_line_endings_of(text: &str, at: usize, new: &str) -> String {
    if !new.contains('\n') {
        return new.into();
    }
    let crlf = match &text[line_end(text, at)..] {
        "" => text.contains("\r\n"),
        rest => rest.starts_with('\r'),
    };
    if crlf { new.replace('\n', "\r\n") } else { new.into() }
}
