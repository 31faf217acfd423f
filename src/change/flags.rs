//! A component's arguments, read as the component reads them.

use std::sync::Arc;

use indexmap::IndexMap;

use super::Setting;

pub const FEATURE_GATES: &str = "feature-gates";

/// ASCII and typographic quotes.
pub const QUOTES: [char; 6] = ['"', '\'', '“', '”', '‘', '’'];

/// Flags whose repeated values accumulate, so that keeping only one would silently drop the others.
/// For etcd's list flags, the last occurrence always wins.
pub const ACCUMULATING_FLAGS: [&str; 31] = [
    "admission-control",
    "allow-metric-labels",
    "api-audiences",
    "authorization-always-allow-paths",
    "authorization-mode",
    "controllers",
    "cors-allowed-origins",
    "disable-admission-plugins",
    "disabled-metrics",
    "emulated-version",
    "enable-admission-plugins",
    "etcd-servers",
    "etcd-servers-overrides",
    "feature-gates",
    "kubelet-preferred-address-types",
    "oidc-required-claim",
    "oidc-signing-algs",
    "requestheader-allowed-names",
    "requestheader-extra-headers-prefix",
    "requestheader-group-headers",
    "requestheader-uid-headers",
    "requestheader-username-headers",
    "runtime-config",
    "service-account-api-audiences",
    "service-account-issuer",
    "service-account-key-file",
    "strict-transport-security-directives",
    "tls-cipher-suites",
    "tls-sni-cert-key",
    "volume-host-cidr-denylist",
    "watch-cache-sizes",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flags {
    all: Arc<[Occurrence]>,
    /// For each flag name, its indices in `all`.
    indices: Arc<IndexMap<String, Vec<usize>>>,
}

/// One appearance of a flag among the arguments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Occurrence {
    pub name: String,
    pub value: String,
    pub index: usize,
    /// Whether the value is the next argument.
    pub has_separate_value: bool,
}

impl Flags {
    pub fn parse(args: &[String]) -> Flags {
        let mut found = Vec::new();
        let mut words = args.iter().take_while(|word| *word != "--").enumerate().peekable();
        while let Some((index, word)) = words.next() {
            if is_value(word) {
                continue;
            }
            let verbosity = word.strip_prefix("-v").filter(|level| level.parse::<u32>().is_ok());
            let joined = verbosity.map(|level| ("v", level)).or_else(|| word.split_once('='));
            let (name, value, two_items) = match joined {
                Some((name, value)) => (name, value, false),
                // No component takes positional arguments, so such a word can only be a value.
                None => match words.next_if(|(_, next)| is_value(next)) {
                    Some((_, value)) => (word.as_str(), value.as_str(), true),
                    None => (word.as_str(), "true", false),
                },
            };
            found.push(Occurrence {
                name: canonical(name),
                value: value.into(),
                index,
                has_separate_value: two_items,
            });
        }
        let mut places = IndexMap::<_, Vec<_>>::new();
        for (place, flag) in found.iter().enumerate() {
            places.entry(flag.name.clone()).or_default().push(place);
        }
        Flags { all: found.into(), indices: places.into() }
    }

    /// A flag's values in order, or an entry's effective value. Empty when it is absent.
    pub fn read(&self, setting: &Setting) -> Vec<String> {
        let Some(name) = setting.flag() else { return Vec::new() };
        if setting.entry().is_none() {
            let mut values: Vec<_> = self.named(name).map(|flag| flag.value.clone()).collect();
            values.dedup();
            return values;
        }
        let entries = self.effective(name).into_iter().flat_map(Occurrence::entries);
        let value = entries.filter_map(|entry| entry_value(setting, entry)).last();
        Vec::from_iter(value.map(|value| match (setting, go_bool(value)) {
            (Setting::Gate(_), Some(on)) => on.to_string(),
            _ => value.into(),
        }))
    }

    /// The occurrences that take effect: all of them if they accumulate, and otherwise the last.
    pub fn effective(&self, name: &str) -> Vec<&Occurrence> {
        let mut found: Vec<_> = self.named(name).collect();
        if !ACCUMULATING_FLAGS.contains(&name) {
            found.drain(..found.len().saturating_sub(1));
        }
        found
    }

    pub fn last(&self, name: &str) -> Option<&str> {
        self.named(name).last().map(|flag| flag.value.as_str())
    }

    /// Each flag's name once, in order of first appearance.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.indices.keys().map(String::as_str)
    }

    pub fn all(&self) -> &[Occurrence] {
        &self.all
    }

    pub fn named<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a Occurrence> + use<'a> {
        self.indices.get(&canonical(name)).into_iter().flatten().map(|place| &self.all[*place])
    }
}

/// Whether `word`, after a flag with no `=`, is that flag's value rather than another flag.
pub fn is_value(word: &str) -> bool {
    let bare = word.trim_start().trim_start_matches(QUOTES);
    let is_mistyped_flag = bare.starts_with(is_typographic_dash) || bare.starts_with("--");
    let rest = word.strip_prefix('-');
    !is_mistyped_flag
        && rest.is_none_or(|rest| rest.chars().next().is_none_or(|c| c.is_ascii_digit()))
}

impl Occurrence {
    pub fn entries(&self) -> impl Iterator<Item = &str> {
        self.value.splitn(if takes_one_entry(&self.name) { 1 } else { usize::MAX }, ',')
    }
}

/// Whether each occurrence of a flag is a single entry, even if it contains commas.
pub fn takes_one_entry(flag: &str) -> bool {
    matches!(
        flag,
        "oidc-required-claim"
            | "service-account-issuer"
            | "service-account-key-file"
            | "tls-sni-cert-key"
    )
}

/// Whether an entry may hold a comma, and is then put in double quotes.
pub fn takes_quoted_entries(flag: &str) -> bool {
    matches!(flag, "cors-allowed-origins" | "requestheader-allowed-names")
}

/// Whether `c` is a dash that a word processor substitutes for `-` or `--`.
pub fn is_typographic_dash(c: char) -> bool {
    matches!(c, '\u{2010}'..='\u{2015}' | '\u{2212}')
}

/// The offsets at which other flags start within what should be one argument.
pub fn joined_flags(word: &str) -> impl Iterator<Item = usize> {
    word.match_indices("--").map(|(at, _)| at).filter(|at| {
        word[..*at].trim_end_matches(QUOTES).ends_with(char::is_whitespace)
            && word[at + 2..].starts_with(|c: char| c.is_ascii_lowercase())
    })
}

/// The name of a list entry, for comparing with `setting`. `kube:Name` is the same gate as `Name`.
pub fn entry_name<'a>(setting: &Setting, entry: &'a str) -> &'a str {
    let key = entry.split_once('=').map_or(entry, |(key, _)| key).trim();
    match setting {
        Setting::Member { .. } => entry.trim(),
        Setting::Gate(_) => key.trim_start_matches("kube:"),
        _ => key,
    }
}

/// The value that a list's entry gives `setting`, if it is that setting's entry.
pub fn entry_value<'a>(setting: &Setting, entry: &'a str) -> Option<&'a str> {
    (Some(entry_name(setting, entry)) == setting.entry()).then(|| match setting {
        Setting::Member { .. } => "true",
        _ => entry.split_once('=').map_or("", |(_, value)| value.trim()),
    })
}

pub fn canonical(name: &str) -> String {
    name.trim_start_matches('-').replace('_', "-")
}

pub fn go_bool(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}
