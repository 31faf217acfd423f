//! Text functions that are used throughout the crate.

use std::cell::RefCell;
use std::collections::VecDeque;

/// Compiles a regular expression that is written in the source.
pub fn pattern(source: &str) -> regex_lite::Regex {
    regex_lite::Regex::new(source).expect("patterns in the source are valid")
}

/// The name that a value has in JSON, so that people and scripts see the same word.
pub fn word(value: impl serde::Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().into()
}

/// The SHA-256 digest, in hex.
pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

/// Groups the keys by their text, in order of first appearance.
pub fn group_by_text<K, T: std::hash::Hash + Eq>(
    texts: impl IntoIterator<Item = (K, T)>,
) -> indexmap::IndexMap<T, Vec<K>> {
    let mut groups = indexmap::IndexMap::<_, Vec<_>>::new();
    texts.into_iter().for_each(|(key, text)| groups.entry(text).or_default().push(key));
    groups
}

pub fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// The host of a URL without the brackets that an IPv6 address has there.
pub fn unbracket(host: &str) -> &str {
    host.trim_matches(['[', ']'])
}

/// A cache of the parse results for the most recently used short texts.
pub struct ParseCache<T>(RefCell<VecDeque<(String, T)>>);

impl<T: Clone> ParseCache<T> {
    const MAX_ENTRIES: usize = 48;
    const MAX_TEXT_BYTES: usize = 32 << 10;

    pub const fn new() -> Self {
        Self(RefCell::new(VecDeque::new()))
    }

    pub fn get_or_parse<E>(
        &self,
        text: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, E> {
        let place = self.0.borrow().iter().position(|(known, _)| known == text);
        let entry = match place.and_then(|place| self.0.borrow_mut().remove(place)) {
            Some(entry) => entry,
            None if text.len() > Self::MAX_TEXT_BYTES => return parse(text),
            None => (text.into(), parse(text)?),
        };
        let (mut recent, parsed) = (self.0.borrow_mut(), entry.1.clone());
        recent.push_front(entry);
        recent.truncate(Self::MAX_ENTRIES);
        Ok(parsed)
    }
}
