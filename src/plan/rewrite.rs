//! Telling a host's own rewrite of a template from somebody's edit.

/// Whether `current` is `known`, allowing only for the listed placeholders having been filled in.
pub fn same(known: &str, current: &str, placeholders: &[String]) -> bool {
    let mut known = known.to_owned();
    // In the order in which they appear, so that the text before each is already settled.
    let mut placeholders: Vec<_> =
        placeholders.iter().filter_map(|name| Some((known.find(name)?, name))).collect();
    placeholders.sort();
    for (_, placeholder) in placeholders {
        if let Some(value) = filled_in(&known, current, placeholder) {
            known = known.replace(placeholder, value);
        }
    }
    known == current
}

/// The text in `current` at the position where `known` first has the placeholder.
fn filled_in<'a>(known: &str, current: &'a str, placeholder: &str) -> Option<&'a str> {
    let (head, tail) = known.split_once(placeholder)?;
    let rest_of_line = tail.lines().next().unwrap_or_default();
    let landmark = rest_of_line.split("__").next().unwrap_or_default();
    let line = current.strip_prefix(head)?.lines().next()?;
    let value = if landmark.is_empty() { line } else { &line[..line.rfind(landmark)?] };
    (!value.contains(char::is_whitespace)).then_some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    const KNOWN: &str = "a: \"__REG__/api:__VER__\"\nb: \"__REG__/sched:__VER__\"\nc: 1\n";

    fn is_same(current: &str) -> bool {
        same(KNOWN, current, &["__REG__".into()])
    }

    #[test]
    fn a_declared_placeholder_may_be_filled_in() {
        assert!(is_same(KNOWN));
        assert!(is_same(&KNOWN.replace("__REG__", "reg.example:5000/api")));
    }

    #[test]
    fn anything_more_is_an_edit() {
        assert!(!is_same(&KNOWN.replace("__VER__", "v1")));
        assert!(!is_same(&KNOWN.replacen("__REG__", "x", 1)));
        assert!(!is_same(&KNOWN.replace("__REG__", "x").replace("c: 1", "c: 2")));
        assert!(!same(KNOWN, &KNOWN.replace("__REG__", "x"), &[]));
    }
}
