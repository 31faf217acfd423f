//! Small things that every module does with text.

/// Compiles a regular expression that is written in the source.
pub fn pattern(source: &str) -> regex_lite::Regex {
    regex_lite::Regex::new(source).expect("patterns in the source are valid")
}

/// The name that a value has in JSON, so that people and scripts see the same word.
pub fn word(value: impl serde::Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().into()
}

/// In hex.
pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

/// Each text once, with all that it is for, in the order of their first appearance.
pub fn alike<K, T: std::hash::Hash + Eq>(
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
