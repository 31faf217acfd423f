//! Hiding secret-looking values in text that leaves the root-only journal.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use super::Expectation;
use crate::pattern;

const MASK: &str = "<masked>";
const SECRET_NAME: &str =
    r"(?i)(password|passwd|secret|token|credential|api[-_]?key|access[-_]?key)s?$";

static NAME: LazyLock<Regex> = LazyLock::new(|| pattern(SECRET_NAME));
/// `name=value`, and the same as a YAML pair or as two items of a list.
static PAIR: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r#"([\w-]+)(=|["']?(?:,?\s*\n\s*(?:- |"?value"?: )|, *"?value"?: ?)["']?)"#,
        r#"([^\s"'-][^\s"']*)"#
    ))
});
/// `name: value` at the start of a line, as an annotation has it.
static KEYED: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"(?m)^([ \t-]*"?([\w./-]+)"?: +["']?)([^\s"'{\[][^\r\n"']*)"#));
static URL_PASSWORD: LazyLock<Regex> = LazyLock::new(|| pattern(r"(://[^/\s:@]+:)[^/\s]+@"));
static BLOB: LazyLock<Regex> = LazyLock::new(|| pattern(r"[A-Za-z0-9+/]{100,}={0,2}"));

/// Paths and switches are no secrets, whatever the flag is called.
fn is_secret(name: &str, value: &str) -> bool {
    NAME.is_match(name) && !value.starts_with('/') && !matches!(value, "true" | "false")
}

/// Keeps the lines of `text`, so that a masked diff still lines up.
pub fn mask(text: &str) -> String {
    let mut masked = String::new();
    let mut rest = text;
    // A harmless pair's value may hold the next name, as in `--extra=token=abc`.
    while let Some(pair) = PAIR.captures(rest) {
        let Some(value) = pair.get(3) else { break };
        masked.push_str(&rest[..value.start()]);
        if is_secret(&pair[1], value.as_str()) {
            masked.push_str(MASK);
            // A variable's value may have several words.
            let line = rest[value.end()..].find(['\r', '\n', '"', '\'', '}']);
            let more = line.unwrap_or(rest.len() - value.end());
            rest = &rest[value.end() + if pair[2].contains("value") { more } else { 0 }..];
        } else {
            rest = &rest[value.start()..];
        }
    }
    masked.push_str(rest);
    let masked = KEYED.replace_all(&masked, |pair: &Captures| {
        format!("{}{}", &pair[1], if is_secret(&pair[2], &pair[3]) { MASK } else { &pair[3] })
    });
    let masked = URL_PASSWORD.replace_all(&masked, |url: &Captures| format!("{}{MASK}@", &url[1]));
    BLOB.replace_all(&masked, MASK).into_owned()
}

/// Hides the secret values of these settings wherever they stand in `text`.
pub fn hide<'a>(text: &str, expects: impl IntoIterator<Item = &'a Expectation>) -> String {
    let mut text = text.to_owned();
    for Expectation { setting, before, after, .. } in expects {
        let values = before.iter().chain(after).flatten().filter(|value| !value.is_empty());
        for secret in values.filter(|value| is_secret(&setting.to_string(), value)) {
            text = text.replace(secret, MASK);
        }
    }
    text
}

/// The same for the secret values among a component's flags.
pub fn hide_flags(text: &str, flags: &crate::change::Flags) -> String {
    let secrets = flags
        .all()
        .iter()
        .filter(|flag| !flag.value.is_empty() && is_secret(&flag.name, &flag.value));
    secrets.fold(text.into(), |text: String, flag| text.replace(&flag.value, MASK))
}

/// A setting's values as they may be shown.
pub fn values(name: &str, values: &[String]) -> String {
    let show = |value: &String| if is_secret(name, value) { MASK.into() } else { mask(value) };
    match values {
        [] => "unset".into(),
        _ => values.iter().map(show).collect::<Vec<_>>().join(", "),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_in_flags_variables_and_urls_are_masked() {
        for text in [
            "+    - \"--oidc-client-secret=hunter2\"",
            "+    - --extra=token=hunter2",
            "     - --password\n     - hunter2",
            "     - name: DB_PASSWORD\n       value: \"hunter2\"",
            "    env: [{name: DB_PASSWORD, value: hunter2}]",
            "     - name: DB_PASSWORD\n       value: two hunter2",
            "    example.com/api-token: hunter2",
            "       value: http://bob:hunter2@proxy:3128",
        ] {
            assert!(!mask(text).contains("hunter2"), "{text}");
            assert_eq!(mask(text).lines().count(), text.lines().count());
        }
        assert_eq!(mask(&"Ab9+".repeat(40)), MASK);
    }

    #[test]
    fn a_secret_that_a_component_quotes_by_itself_is_hidden() {
        let expectation = Expectation {
            component: crate::change::Component::Apiserver,
            setting: crate::change::Setting::Flag("x-token".into()),
            before: Some(vec![]),
            after: Some(vec!["hunter2".into()]),
        };
        assert_eq!(
            hide("invalid argument \"hunter2\"", [&expectation]),
            "invalid argument \"<masked>\""
        );
    }

    #[test]
    fn paths_switches_and_ordinary_values_stay() {
        let text = "- --token-auth-file=/etc/t.csv\n- --use-service-account-credentials=true\n\
                    - --authentication-token-webhook-cache-ttl=2m\n- --etcd-servers=https://a:1\n";
        assert_eq!(mask(text), text);
    }
}
