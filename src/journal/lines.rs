//! Lines of JSON that end in their own checksum, so that a wrong byte is never taken for a record.

use crate::sha256;
use serde::Serialize;
use serde::de::DeserializeOwned;

const KEY: &str = r#","sum":""#;
const DIGITS: usize = 8;
const END: &str = "\"}\n";

/// `value` must be an object with at least one field.
pub fn encode(value: &impl Serialize) -> serde_json::Result<String> {
    let json = serde_json::to_string(value)?;
    let fields = json.strip_suffix('}').unwrap_or(&json);
    Ok(format!("{fields}{KEY}{}{END}", &sha256(fields.as_bytes())[..DIGITS]))
}

/// `None` for a damaged line. A line from 0.2.0 has no checksum, and is accepted if it parses.
pub fn decode<T: DeserializeOwned>(line: &[u8]) -> Option<T> {
    let matches =
        |(fields, claimed): (&[u8], &[u8])| sha256(fields).as_bytes().starts_with(claimed);
    serde_json::from_slice(line).ok().filter(|_| checksum(line).is_none_or(matches))
}

pub fn has_checksum(line: &[u8]) -> bool {
    checksum(line).is_some()
}

pub fn split(bytes: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    bytes.split_inclusive(|byte| *byte == b'\n')
}

/// What the checksum covers, and the checksum.
fn checksum(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let (rest, claimed) = line.strip_suffix(END.as_bytes())?.split_last_chunk::<DIGITS>()?;
    Some((rest.strip_suffix(KEY.as_bytes())?, claimed))
}
