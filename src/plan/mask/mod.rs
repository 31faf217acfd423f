//! Hiding secrets in text that leaves the root-only journal, in time linear in the text.

pub mod harmless;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::LazyLock;

use regex_lite::Regex;

use super::Expectation;
use crate::change::{Component, Field};
use crate::manifest::Pod;
use crate::pattern;
use crate::yaml::{self, tree};

pub const MASK: &str = "<masked>";
const SECRET_NAME: &str = "(?:password|passwd|passphrase|_pass|secret|token|credential|url-header\
    |(?:api|access|secret|private)[-_]?key)s?";
/// A run of base64 this long is taken for a key.
const MIN_BASE64_KEY_LEN: usize = 100;
/// A shorter value would appear in most messages by chance, so it is not searched for.
const MIN_SEARCHED_SECRET_LEN: usize = 4;

static NAME: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("(?i){SECRET_NAME}$")));
/// Each has a name as its first group, and the secret as its second.
static SECRET_PATTERNS: LazyLock<[Regex; 8]> = LazyLock::new(|| {
    [
        r#"(\w*NAME)=["']?([^\s"']+)"#,
        // A flag and its value as two items of a list.
        r#"(--[\w-]*NAME)["']?,?\s*\n\s*- ["']?([^\s"'-][^\s"']*)"#,
        // A variable, whose value may have several words.
        r#"(\w*NAME)["']?(?:,?\s*\n\s*|, *)"?value"?: ?["']?([^\s"'][^\r\n"'}]*)"#,
        r#"(?m)^[ \t-]*["']?([\w./-]*NAME)["']?: +["']?([^\s"'{\[][^\r\n"']*)"#,
        r#"(NAME)"\s*:\s*"([^"\r\n]+)"#,
        r#"(authorization)["']?[:=] *["']?(?:bearer|basic) +([^\s"']+)"#,
        r"(://[^/\s:@]+):([^/\s]+)@",
        // `user:password@host` with no scheme, as a proxy setting allows.
        r#"((?:^|[\s"'=])[\w.%-]+):([^/\s@"']+)@"#,
    ]
    .map(|shape| pattern(&format!("(?i){}", shape.replace("NAME", SECRET_NAME))))
});

/// Whether the name of a flag, a variable or a setting suggests a secret.
pub(super) fn is_secret_name(name: &str) -> bool {
    // A field's name is followed by its file's.
    let name = name.split(" in ").next().unwrap_or(name);
    (NAME.is_match(name) || name.starts_with("staticPodURLHeader"))
        && !harmless::NAMES.contains(&name.trim_start_matches("env "))
}

fn is_boolean(value: &str) -> bool {
    matches!(value, "true" | "false")
}

pub(super) fn is_secret(name: &str, value: &str) -> bool {
    is_secret_name(name) && !is_boolean(value)
}

/// Whether a setting is a variable that is not known to be harmless.
fn is_unknown_variable(setting: &str, value: &str) -> bool {
    setting.strip_prefix("env ").is_some_and(|name| !harmless::name(name)) && !is_boolean(value)
}

/// Hides what looks like a secret. It keeps the lines of `text`, so that a diff still lines up.
pub fn mask(text: &str) -> String {
    mask_spans(text, secret_spans(text))
}

/// For a pod or a part of one: also hides each variable and header that is not known harmless.
pub fn manifest(text: &str) -> String {
    let (bom, text) = yaml::split_bom(text);
    let spans = match tree::parse(text) {
        Ok(root) => {
            let values = hidden_values(&root).into_iter().map(|value| value.span.clone());
            values.chain(secret_spans(text)).collect()
        }
        Err(_) => Vec::from_iter(Some(0..text.len())),
    };
    format!("{bom}{}", mask_spans(text, spans))
}

/// For a unit or an environment file: hides each line that is not known to hold flags or settings.
pub fn service_file(text: &str) -> String {
    static SHOWN: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r#"^\s*(?:\[\w+\]\s*$|# quorate |["']?--|ExecStart=|(?:Environment=["']?)?(\w+)=(.*))"#,
        )
    });
    static SEPARATE_VALUE: LazyLock<Regex> = LazyLock::new(|| {
        pattern(&format!(r#"(?i)--[\w-]*{SECRET_NAME}["']?[\s\\]+([^\s\\-]\S*)"#))
    });
    static SECOND_VARIABLE: LazyLock<Regex> =
        LazyLock::new(|| pattern(r#"^\s*Environment=.*\s["']?\w+="#));
    let is_shown = |line: &str| {
        SHOWN.captures(line).is_some_and(|found| match (found.get(1), found.get(2)) {
            (Some(name), Some(value)) => {
                let (name, value) = (name.as_str(), value.as_str());
                let has_flags = value.trim_start_matches(['"', '\'']).starts_with("--");
                has_flags || name.ends_with("_ARGS") || harmless::name(name) && !value.contains(' ')
            }
            _ => true,
        })
    };
    let (mut spans, mut start) = (secret_spans(text), 0);
    spans.extend(SEPARATE_VALUE.captures_iter(text).filter_map(|it| Some(it.get(1)?.range())));
    for line in text.split_inclusive('\n') {
        let is_hidden = !is_shown(line) || SECOND_VARIABLE.is_match(line);
        spans.extend(is_hidden.then_some(start..start + line.len()));
        start += line.len();
    }
    mask_spans(text, spans)
}

/// What looks like a secret in `text`.
pub fn secrets(text: &str) -> BTreeSet<&str> {
    secret_spans(text).into_iter().map(|span| &text[span]).collect()
}

fn secret_spans(text: &str) -> Vec<Range<usize>> {
    let pairs = SECRET_PATTERNS.iter().flat_map(|shape| shape.captures_iter(text));
    let is_plain = |value: &str| is_boolean(value.split(" #").next().unwrap_or(value).trim_end());
    let pairs = pairs.filter(|pair| !is_plain(&pair[2]) && !harmless::NAMES.contains(&&pair[1]));
    let spans = pairs.filter_map(|pair| Some(pair.get(2)?.range()));
    // `image:tag@sha256:...` looks like `user:password@host`, but is not a secret.
    let mut spans: Vec<_> =
        spans.filter(|span| !text[span.end..].starts_with("@sha256:")).collect();
    let mut start = 0;
    for run in text.as_bytes().split(|c| !c.is_ascii_alphanumeric() && !b"+/".contains(c)) {
        spans.extend((run.len() >= MIN_BASE64_KEY_LEN).then_some(start..start + run.len()));
        start += run.len() + 1;
    }
    spans
}

/// The `value` of each name/value pair that is not known to be harmless, and each scalar that a
/// YAML alias may refer to. kubeadm's `extraArgs` are flags, and are hidden only if their name
/// suggests a secret.
fn hidden_values(root: &tree::Node) -> Vec<&tree::Node> {
    let (mut hidden, mut open) = (Vec::new(), vec![(root, false)]);
    while let Some((node, is_flag)) = open.pop() {
        let name = node.get("name").and_then(tree::Node::text).unwrap_or_default();
        let is_hidden = if is_flag { is_secret_name(name) } else { !harmless::name(name) };
        let value = node.get("value").filter(|_| is_hidden);
        let scalars = value.into_iter().chain(node.is_aliased.then_some(node));
        hidden.extend(scalars.filter(|it| it.text().is_some_and(|text| !is_boolean(text))));
        let are_flags = |child| node.get("extraArgs").is_some_and(|it| std::ptr::eq(it, child));
        open.extend(node.children.iter().map(|child| (child, is_flag || are_flags(child))));
    }
    hidden
}

/// Puts the mask over each line of each span.
fn mask_spans(text: &str, mut spans: Vec<Range<usize>>) -> String {
    spans.sort_by_key(|span| span.start);
    spans.dedup_by(|next, first| {
        let overlaps = next.start <= first.end;
        first.end = if overlaps { first.end.max(next.end) } else { first.end };
        overlaps
    });
    let (mut covered, mut done) = (String::new(), 0);
    for span in spans {
        covered += &text[done..span.start];
        for line in text[span.clone()].split_inclusive('\n') {
            let content = line.trim();
            covered += &if content.is_empty() { line.into() } else { line.replace(content, MASK) };
        }
        done = span.end;
    }
    covered + &text[done..]
}

/// Hides the secret values of these settings wherever they appear in `text`.
pub fn hide<'a>(text: &str, expects: impl IntoIterator<Item = &'a Expectation>) -> String {
    let mut secrets = BTreeSet::new();
    for Expectation { setting, before, after, .. } in expects {
        let name = setting.to_string();
        for value in before.iter().chain(after).flatten() {
            if is_secret(&name, value)
                || is_unknown_variable(&name, value) && value.len() >= MIN_SEARCHED_SECRET_LEN
            {
                secrets.insert(value.clone());
            } else if let Some(Field::Probe(_)) = setting.field() {
                secrets.extend(hidden_in(value));
            }
        }
    }
    hide_all(text, &secrets)
}

/// Hides the secrets from a component's flags and pod wherever they appear in `text`.
pub fn hide_pod_secrets(text: &str, pod: &Pod, component: Component) -> String {
    let flags = pod.flags(component);
    let flags = flags.all().iter().filter(|flag| is_secret(&flag.name, &flag.value));
    hide_all(text, &flags.map(|flag| flag.value.clone()).chain(hidden_in(pod.text())).collect())
}

fn hidden_in(document: &str) -> Vec<String> {
    let Ok(root) = tree::parse(yaml::split_bom(document).1) else { return Vec::new() };
    let values = hidden_values(&root).into_iter().filter_map(tree::Node::text);
    values.filter(|value| value.len() >= MIN_SEARCHED_SECRET_LEN).map(Into::into).collect()
}

fn hide_all(text: &str, secrets: &BTreeSet<String>) -> String {
    let found = secrets.iter().filter(|s| !s.is_empty()).flat_map(|s| text.match_indices(&**s));
    mask_spans(text, found.map(|(at, secret)| at..at + secret.len()).collect())
}

/// A setting's values as they may be shown. A probe reads as JSON.
pub fn values(name: &str, values: &[String]) -> String {
    let show = |value: &String| match value.starts_with("{\"") {
        _ if is_secret(name, value) || is_unknown_variable(name, value) => MASK.into(),
        true => manifest(value),
        false => mask(value),
    };
    match values {
        [] => "unset".into(),
        _ => values.iter().map(show).collect::<Vec<_>>().join(", "),
    }
}

/// Whether nothing of a setting's values has to be hidden.
pub fn is_public(name: &str, all: &[String]) -> bool {
    all.is_empty() || values(name, all) == all.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::Setting;

    const PROBE: &str = r#"{"httpGet":{"httpHeaders":[{"name":"X-Any","value":"/hunter2"}]}}"#;

    #[test]
    fn a_services_file_shows_its_flags_and_no_secret() {
        for text in [
            "  --initial-cluster-token hunter2 \\",
            "  --discovery-password \\\n  --b=1 --discovery-password 'hunter2'",
            "Environment=\"KUBELET_EXTRA_ARGS=--v=2\" \"VAULT_ROLE_ID=hunter2\"",
            "KUBELET_EXTRA_ARGS=\"--manifest-url-header=X-Auth:hunter2\"",
            "ETCD_INITIAL_CLUSTER_TOKEN=hunter2",
            "ANYTHING=hunter2",
        ] {
            assert!(!service_file(text).contains("hunter2"), "{text}");
        }
        let plain = "Environment=\"A_ARGS=--a=1 --b=2\"\nETCD_NAME=m1\n  --name m1 \\\n";
        assert_eq!(service_file(plain), plain);
    }

    #[test]
    fn secrets_in_flags_variables_and_urls_are_masked() {
        for text in [
            "+    - \"--oidc-client-secret=hunter2\"",
            "+    - --extra=token=hunter2",
            "--client-secret=/hunter2",
            "--client-secret='-hunter2'",
            "OS_PASS=hunter2",
            "     - --password\n     - hunter2",
            "     - name: DB_PASSWORD\n       value: \"hunter2\"",
            "    env: [{name: DB_PASSWORD, value: hunter2}]",
            "     - name: DB_PASSWORD\n       value: two hunter2",
            "    example.com/api-token: hunter2",
            "       value: http://bob:hunter2@proxy:3128",
            "       value: bob:hunter2@proxy:3128",
            r#"{"tenantId": "t", "aadClientSecret": "hunter2"}"#,
            "curl -H 'Authorization: Bearer hunter2'",
        ] {
            assert!(!mask(text).contains("hunter2"), "{text}");
            assert_eq!(mask(text).lines().count(), text.lines().count());
        }
        assert_eq!(mask(&"Ab9+".repeat(40)), MASK);
    }

    #[test]
    fn a_variable_or_header_is_hidden_whatever_it_is_called_and_however_it_is_written() {
        for text in [
            "env:\n- name: ANY\n  value: hunter2\n",
            "env:\n- value: 'é hunter2'\n  name: ANY\n",
            "env:\n- name: ANY\n  value: |\n    hunter2\n\n    hunter2\nimage: i\n",
            "\u{feff}env: [{name: ANY, value: \"a\n  hunter2\"}]\n",
            "x: &x hunter2\nenv: [{name: ANY, value: *x}]\n",
            "httpHeaders:\n- {name: X-Auth, value: Bearer hunter2}\n",
            "env: [{name: HTTPS_PROXY, value: 'http://bob:hunter2@proxy'}]",
            "env: [{name: ETCD_INITIAL_CLUSTER_TOKEN, value: hunter2}]",
            "not: yaml: hunter2\n",
        ] {
            assert!(!manifest(text).contains("hunter2"), "{text}");
            assert_eq!(manifest(text).lines().count(), text.lines().count(), "{text}");
        }
        assert_eq!(values("env ANY", &["hunter2".into()]), MASK);
        assert!(!values("the startup probe", &[PROBE.into()]).contains("hunter2"));
    }

    #[test]
    fn a_secret_that_a_component_quotes_by_itself_is_hidden() {
        for (setting, value) in [
            (Setting::Flag("x-token".into()), "/hunter2"),
            (Setting::Field(Field::Env("ANY".into())), "/hunter2"),
            (Setting::Field(Field::Probe("startup".into())), PROBE),
        ] {
            let (before, after) = (Some(vec![]), Some(vec![value.into()]));
            let expected = Expectation { component: Component::Apiserver, setting, before, after };
            assert_eq!(hide("invalid \"/hunter2\"", [&expected]), "invalid \"<masked>\"");
        }
    }

    #[test]
    fn paths_switches_and_ordinary_values_stay() {
        let text = "- --token-auth-file=/etc/t.csv\n- --use-service-account-credentials=true\n\
                    - --authentication-token-webhook-cache-ttl=2m\n- --etcd-servers=https://a:1\n\
                    - secrets\n- image: etcd:3.5@sha256:0f\n- {name: GOMAXPROCS, value: '4'}\n\
                    - {name: ETCD_MAX_WALS, value: '6'}\n\
                    - {name: GOOGLE_APPLICATION_CREDENTIALS, value: /etc/g.json}\n";
        assert_eq!(manifest(text), text);
    }

    /// Scanning the rest of the line again for each pair would take minutes.
    #[test]
    fn a_line_of_many_pairs_is_masked() {
        let line: String = (0..8000).map(|n| format!("key{n}=1,")).collect();
        assert_eq!(mask(&format!("{line}token=hunter2")), format!("{line}token={MASK}"));
    }
}
