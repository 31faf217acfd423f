//! Error chains as text.

use std::error::Error;

fn sources<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// The error and each of its causes, outermost first.
pub fn chain(error: &(dyn Error + 'static)) -> String {
    let mut text = String::new();
    for link in sources(error).map(ToString::to_string) {
        // Some libraries repeat their cause in their own message.
        if !text.ends_with(&link) {
            text.push_str(if text.is_empty() { "" } else { ": " });
            text.push_str(&link);
        }
    }
    text
}

/// The innermost cause. In a network error, the outer layers only name libraries.
pub fn root(error: &(dyn Error + 'static)) -> String {
    let text = sources(error).last().map(ToString::to_string).unwrap_or_default();
    match text.split_once(" (os error") {
        Some((reason, _)) => reason.to_lowercase(),
        None => text,
    }
}
