//! The apiserver's EncryptionConfiguration: which key writes each resource, and which keys read it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::yaml;

pub const FLAG: &str = "encryption-provider-config";
pub const RELOAD_FLAG: &str = "encryption-provider-config-automatic-reload";
const ENCRYPTED: &str = "k8s:enc:";

/// The keys, in order, for each resource or wildcard. The default is an apiserver with no file.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Config(BTreeMap<Resource, Vec<Key>>);

/// As the file has it: `secrets`, `deployments.apps`, `*.apps`, `*.` or `*.*`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Resource(String);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Key {
    pub prefix: Prefix,
    /// Empty for `identity`, and for a KMS provider, which keeps its own.
    secret: String,
}

/// The prefix of the etcd values that a key wrote. It is empty for unencrypted values.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Prefix(String);

static IDENTITY: [Key; 1] = [Key { prefix: Prefix(String::new()), secret: String::new() }];

impl Config {
    /// Returns no error text, because a parser's message could quote a key.
    pub fn parse(content: &[u8]) -> Option<Self> {
        let file: Value = yaml::read(str::from_utf8(content).ok()?).ok()?;
        file["kind"].as_str().filter(|kind| kind.starts_with("EncryptionConfig"))?;
        let mut config = Self::default();
        for entry in file["resources"].as_array()? {
            let providers = entry["providers"].as_array()?.iter().map(keys_of);
            let keys = providers.collect::<Option<Vec<_>>>()?.concat();
            keys.first()?;
            for name in entry["resources"].as_array()? {
                config.0.entry(name.as_str()?.into()).or_default().extend(keys.clone());
            }
        }
        Some(config)
    }

    /// Replaces each secret with `name` of it, so that keys can be compared but not used.
    pub fn with_hashed_secrets(mut self, name: impl Fn(&str) -> String) -> Self {
        for key in self.0.values_mut().flatten().filter(|key| !key.secret.is_empty()) {
            key.secret = name(&format!("encryption key\n{}", key.secret));
        }
        self
    }

    pub fn readers(&self, resource: &Resource) -> &[Key] {
        let patterns =
            [resource.clone(), Resource(format!("*.{}", resource.group())), "*.*".into()];
        patterns.iter().find_map(|pattern| self.0.get(pattern)).map_or(&IDENTITY, Vec::as_slice)
    }

    pub fn writer(&self, resource: &Resource) -> &Key {
        self.readers(resource).first().unwrap_or(&IDENTITY[0])
    }

    pub fn reads(&self, resource: &Resource, key: &Key) -> bool {
        self.readers(resource).contains(key)
    }

    pub fn reads_prefix(&self, resource: &Resource, prefix: &Prefix) -> bool {
        self.readers(resource).iter().any(|key| key.prefix == *prefix)
    }

    /// Each resource whose writing key `other` lacks, with that key.
    pub fn unreadable_by(&self, other: &Self) -> Vec<(Resource, &Key)> {
        let writers = resources([self, other]).into_iter().map(|r| (self.writer(&r), r));
        writers.filter(|(key, r)| !other.reads(r, key)).map(|(key, r)| (r, key)).collect()
    }

    /// The secret of the key `PROVIDER:NAME`.
    pub fn secret_of(&self, key: &str) -> Result<Option<String>, String> {
        let is_it = |it: &&Key| it.prefix.provider_and_name() == key.split_once(':');
        let secrets = self.0.values().flatten().filter(is_it).map(|it| it.secret.clone());
        let mut secrets = BTreeSet::from_iter(secrets);
        match (secrets.pop_first(), secrets.is_empty()) {
            (only, true) => Ok(only),
            _ => Err(format!(
                "the encryption file has different keys under the one name {key}\n\
                 Rotate with a change of your own once, to keys with different names."
            )),
        }
    }

    pub fn prefixes(&self) -> impl Iterator<Item = &Prefix> {
        self.0.values().flatten().map(|key| &key.prefix)
    }

    /// A line for each resource and each key. `secret` gives the text shown for a key's secret.
    pub fn outline(&self, secret: impl Fn(&str) -> &str) -> String {
        let line = |(index, key): (usize, &Key)| {
            let role = if index == 0 { "write" } else { "read " };
            match &*key.secret {
                "" => format!("  {role} {}\n", key.prefix),
                text => format!("  {role} {}: {}\n", key.prefix, secret(text)),
            }
        };
        let block = |(resource, keys): (&Resource, &Vec<Key>)| {
            format!("{resource}:\n{}", keys.iter().enumerate().map(line).collect::<String>())
        };
        self.0.iter().map(block).collect()
    }
}

/// Every resource that any of the configurations names.
pub fn resources<'a>(configs: impl IntoIterator<Item = &'a Config>) -> BTreeSet<Resource> {
    configs.into_iter().flat_map(|config| config.0.keys().cloned()).collect()
}

fn keys_of(provider: &Value) -> Option<Vec<Key>> {
    let (kind, settings) = provider.as_object()?.iter().find(|(_, it)| it.is_object())?;
    let key = |version: &str, item: &Value| {
        let prefix = Prefix(format!("{ENCRYPTED}{kind}:{version}:{}:", item["name"].as_str()?));
        let secret = item["secret"].as_str().unwrap_or_default().split_whitespace().collect();
        Some(Key { prefix, secret })
    };
    match &**kind {
        "identity" => Some(IDENTITY.to_vec()),
        "kms" => Some(vec![key(settings["apiVersion"].as_str().unwrap_or("v1"), settings)?]),
        _ => settings["keys"].as_array()?.iter().map(|item| key("v1", item)).collect(),
    }
}

impl Resource {
    pub fn name(&self) -> &str {
        self.0.split_once('.').map_or(&self.0, |(name, _)| name)
    }

    /// Empty for the core group.
    pub fn group(&self) -> &str {
        self.0.split_once('.').map_or("", |(_, group)| group)
    }

    pub fn is_wildcard(&self) -> bool {
        self.name() == "*"
    }
}

impl From<&str> for Resource {
    fn from(text: &str) -> Self {
        Self(if text == "*." { text } else { text.trim_end_matches('.') }.into())
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Prefix {
    /// A key's name may have a colon in it, so the keys that are `known` are tried first.
    pub fn of(value: &[u8], known: &BTreeSet<Prefix>) -> Self {
        if !value.starts_with(ENCRYPTED.as_bytes()) {
            return Self::default();
        }
        let fits =
            |prefix: &&Self| !prefix.is_plaintext() && value.starts_with(prefix.0.as_bytes());
        known.iter().rfind(fits).cloned().unwrap_or_else(|| {
            let parts = value.split_inclusive(|byte| *byte == b':').take(5).flatten();
            Self(parts.take_while(|c| c.is_ascii_graphic()).map(|c| char::from(*c)).collect())
        })
    }

    /// `None` for plaintext and for a KMS.
    pub fn provider_and_name(&self) -> Option<(&str, &str)> {
        let named = self.0.strip_prefix(ENCRYPTED)?.strip_suffix(':').filter(|_| !self.is_kms());
        named?.split_once(":v1:")
    }

    pub fn is_kms(&self) -> bool {
        self.0.starts_with("k8s:enc:kms:")
    }

    pub fn is_plaintext(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.trim_end_matches(':').splitn(5, ':').collect::<Vec<_>>()[..] {
            [""] => f.write_str("identity (no encryption)"),
            [_, _, "kms", version, name] => write!(f, "kms {version} provider {name}"),
            [_, _, kind, _, name] => write!(f, "{kind} key {name}"),
            _ => f.write_str(&self.0),
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// From lines such as `secrets: k1 k2=OTHER identity`. A key's secret is by default its name.
    pub fn file(entries: &str) -> String {
        let provider = |word: &str| match word.split_once('=').unwrap_or((word, word)) {
            ("identity", _) => "{identity: {}}".into(),
            ("kms", _) => "{kms: {name: vault}}".into(),
            (name, secret) => {
                format!("{{aescbc: {{keys: [{{name: '{name}', secret: S{secret}}}]}}}}")
            }
        };
        let entry = |line: &str| {
            let (resource, keys) = line.split_once(": ").unwrap();
            let providers = crate::list(keys.split(' ').map(provider));
            format!("{{resources: ['{resource}'], providers: [{providers}]}}")
        };
        let entries = crate::list(entries.lines().map(entry));
        format!("{{kind: EncryptionConfiguration, resources: [{entries}]}}")
    }

    pub fn config(entries: &str) -> Config {
        Config::parse(file(entries).as_bytes()).unwrap()
    }

    #[test]
    fn a_resource_takes_its_own_entry_then_its_groups_and_then_the_one_for_all() {
        let config = config("events.: identity\n*.apps: a\n*.: b\n*.*: c");
        let writer = |name: &str| config.writer(&name.into()).prefix.to_string();
        assert_eq!(
            ["events", "deployments.apps", "secrets", "jobs.batch"].map(writer),
            ["identity (no encryption)", "aescbc key a", "aescbc key b", "aescbc key c"]
        );
    }

    #[test]
    fn a_blinded_configuration_tells_keys_apart_and_holds_none() {
        let key = crate::protocol::seal::Key::derive(b"masters");
        let blinded = |entries| config(entries).with_hashed_secrets(|text| key.keyed_hash(text));
        assert!(blinded("secrets: k=hunter2") == blinded("secrets: k=hunter2"));
        assert!(blinded("secrets: k=hunter2") != blinded("secrets: k=hunter3"));
        assert!(!serde_json::json!(blinded("secrets: k=hunter2")).to_string().contains("hunter"));
    }

    #[test]
    fn a_values_prefix_names_the_key_that_wrote_it() {
        let known = config("secrets: a:1 a:2 identity").prefixes().cloned().collect();
        let name = |value: &[u8]| Prefix::of(value, &known).to_string();
        assert_eq!(name(b"k8s:enc:aescbc:v1:a:2:\xff:"), "aescbc key a:2");
        assert_eq!(name(b"k8s:enc:kms:v2:vault:\x0a:"), "kms v2 provider vault");
        assert_eq!([name(b"k8s\0:"), name(b"{}")], ["identity (no encryption)"; 2]);
    }
}
