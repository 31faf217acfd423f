//! Detecting typos and suggesting the word that was meant.

/// Edit distance takes quadratic time, and longer text is unlikely to be a mistyped name.
const MAX_WORD_LENGTH: usize = 128;

/// The known word that `word` is most likely a mistyping of.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    if word.len() > MAX_WORD_LENGTH {
        return None;
    }
    let word = word.to_lowercase();
    known
        .into_iter()
        .filter(|candidate| candidate.len() <= MAX_WORD_LENGTH)
        .filter_map(|candidate| {
            let lower = candidate.to_lowercase();
            let distance = strsim::damerau_levenshtein(&word, &lower);
            let close = distance <= (word.len() / 3).max(1);
            (close || (word.len() >= 4 && lower.contains(&word))).then_some((distance, candidate))
        })
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
}

/// Whether `typed` is `name` with a typo. This is far stricter than `nearest`, because real names
/// are often similar: `etcd-cafile` and `etcd-keyfile`, or `etcd-1` and `etcd-2`.
pub fn is_typo(typed: &str, name: &str) -> bool {
    let digits = |text: &str| text.replace(|c: char| !c.is_ascii_digit(), "");
    let longer = typed.len().max(name.len());
    if typed == name || longer > MAX_WORD_LENGTH || digits(typed) != digits(name) {
        return false;
    }
    let (mut a, mut b) = (&words(typed)[..], &words(name)[..]);
    while a.first().is_some_and(|word| Some(word) == b.first()) {
        (a, b) = (&a[1..], &b[1..]);
    }
    while a.last().is_some_and(|word| Some(word) == b.last()) {
        (a, b) = (&a[..a.len() - 1], &b[..b.len() - 1]);
    }
    let (a, b) = (a.concat(), b.concat());
    a == b || !are_opposites(&a, &b) && are_close(&a, &b)
}

/// Splits a name such as `a-b`, `A_B` or `aB` into lower-case words.
fn words(name: &str) -> Vec<String> {
    let letters: Vec<_> = name.chars().collect();
    let runs = letters.split(|c| !c.is_alphanumeric());
    let words = runs.flat_map(|run| run.chunk_by(|a, b| !(a.is_lowercase() && b.is_uppercase())));
    words.map(|word| String::from_iter(word).to_lowercase()).collect()
}

fn are_opposites(a: &str, b: &str) -> bool {
    let root = |word| ["un", "in", "ex"].iter().find_map(|prefix| str::strip_prefix(word, prefix));
    root(a).unwrap_or(a) == root(b).unwrap_or(b)
        || matches!((a.min(b), a.max(b)), ("http", "https") | ("abac", "rbac") | ("pv", "pvc"))
}

fn are_close(a: &str, b: &str) -> bool {
    let letters = |word: &str| word.chars().filter(|c| c.is_alphabetic()).count();
    let stem = |word| ["ing", "ion", "e"].iter().find_map(|end| str::strip_suffix(word, end));
    let max_distance = match letters(a).max(letters(b)) {
        ..3 => return false,
        3..6 => 1,
        _ => 2,
    };
    strsim::osa_distance(a, b) <= max_distance || stem(a).unwrap_or(a) == stem(b).unwrap_or(b)
}

/// The message that `word` is not a known `what`, with the closest match and all known values.
pub fn unknown(what: &str, word: &str, known: &[&str]) -> String {
    let hint = nearest(word, known.iter().copied())
        .map(|near| format!("; did you mean `{near}`?"))
        .unwrap_or_default();
    format!("unknown {what} `{}`{hint} (known: {})", word.escape_debug(), known.join(", "))
}

/// Replaces whole words only: `192.0.2.1` does not match in `192.0.2.11`.
pub fn replace_word(text: &str, word: &str, with: &str) -> String {
    let (mut replaced, mut done) = (String::new(), 0);
    for (at, _) in text.match_indices(word).filter(|_| !word.is_empty()) {
        let before = text[..at].chars().last().filter(|_| word.starts_with(char::is_alphanumeric));
        let around = [before, text[at + word.len()..].chars().next()];
        if !around.into_iter().flatten().any(char::is_alphanumeric) {
            replaced += &text[done..at];
            replaced += with;
            done = at + word.len();
        }
    }
    replaced + &text[done..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn common_typos_are_detected() {
        for (typed, name) in [
            ("profilng", "profiling"),
            ("profile", "profiling"),
            ("event-tll", "event-ttl"),
            ("audit-log-max-age", "audit-log-maxage"),
            ("authorisation-mode", "authorization-mode"),
            ("leader-election", "leader-elect"),
            ("enable-admission-plugin", "enable-admission-plugins"),
            ("noderestriction", "NodeRestriction"),
            ("CronJobControlerV2", "CronJobControllerV2"),
        ] {
            assert!(is_typo(typed, name), "{typed}");
        }
    }

    #[test]
    fn similar_real_names_are_not_typos_of_each_other() {
        for (a, b) in [
            ("tls-cert-file", "tls-private-key-file"),
            ("audit-log-maxage", "audit-log-maxsize"),
            ("etcd-cafile", "etcd-keyfile"),
            ("insecure-port", "secure-port"),
            ("tls-min-version", "tls-max-version"),
            ("peer-crl-file", "peer-cert-file"),
            ("concurrent-gc-syncs", "concurrent-rc-syncs"),
            ("node-cidr-mask-size-ipv4", "node-cidr-mask-size-ipv6"),
            ("webhook-cache-authorized-ttl", "webhook-cache-unauthorized-ttl"),
            ("enable-admission-plugins", "disable-admission-plugins"),
            ("etcd-servers", "etcd-servers-overrides"),
            ("https://10.0.0.2:2379", "https://10.0.0.3:2379"),
            ("https://etcd-a:2379", "https://etcd-b:2379"),
            ("http://127.0.0.1:2379", "https://127.0.0.1:2379"),
            ("InternalIP", "ExternalIP"),
            ("ABAC", "RBAC"),
            ("pv-protection", "pvc-protection"),
            ("RS256", "ES256"),
        ] {
            assert!(!is_typo(a, b) && !is_typo(b, a), "{a}");
        }
    }
}
