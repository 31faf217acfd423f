//! The folder with every encryption key that a rotation has made or retired. quorate never deletes
//! one, since it cannot know of every snapshot that needs it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::change::Component::Apiserver;
use crate::cluster::etcd::Etcd;
use crate::host::manifests::Manifests;
use crate::host::{self, files};
use crate::observe::encryption::files::Location;
use crate::observe::encryption::stored::Storage;
use crate::observe::master::Master;
use crate::plan::encryption::{Config, Prefix, Resource, resources};
use crate::ports::Fs;
use crate::yaml;

pub const FOLDER: &str = "/etc/kubernetes/encryption-keys";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

pub fn key_path(provider: &str, name: &str) -> PathBuf {
    let [provider, name] = [provider, name].map(|it| utf8_percent_encode(it, ESCAPED));
    Path::new(FOLDER).join(format!("{provider}.{name}.key"))
}

pub fn key_paths(fs: &dyn Fs) -> Vec<PathBuf> {
    let all = files::list(fs, FOLDER.as_ref()).unwrap_or_default();
    all.into_iter().filter(|path| path.extension().is_some_and(|it| it == "key")).collect()
}

/// The text of an encryption file, with the kept key for `prefix` as the last reader of `resource`.
/// `None` if this master has no such key.
fn with_key(fs: &dyn Fs, text: &str, resource: &Resource, prefix: &Prefix) -> Option<String> {
    let (provider, name) = prefix.provider_and_name()?;
    let secret = files::read(fs, &key_path(provider, name)).ok()?;
    let mut file: Value = yaml::read(text).ok()?;
    let names = |entry: &&mut Value| {
        let names = entry["resources"].as_array().into_iter().flatten().filter_map(Value::as_str);
        names.map(Resource::from).any(|it| it == *resource)
    };
    let entry = file["resources"].as_array_mut()?.iter_mut().find(names)?;
    let key = json!({provider: {"keys": [{"name": name, "secret": secret.trim()}]}});
    entry["providers"].as_array_mut()?.push(key);
    serde_saphyr::to_string(&file).ok()
}

/// An encryption file with the retired keys that some data needs.
pub struct Reinstated {
    pub path: PathBuf,
    pub text: String,
    pub keys: BTreeSet<Prefix>,
    /// The data needs these too, and this master does not have them.
    pub missing: BTreeSet<Prefix>,
}

impl Reinstated {
    /// `None` if this host has no valid encryption file.
    pub async fn find(master: &Master, etcd: &Rc<Etcd>) -> Result<Option<Self>, String> {
        let (fs, live) = (master.env.fs, Manifests::live(master.env.fs, master.profile()));
        let Location::Host(path) = Location::live(fs, &live) else { return Ok(None) };
        let text = files::read(fs, &path).unwrap_or_default();
        let Some(config) = Config::parse(text.as_bytes()) else { return Ok(None) };
        let storage = Storage::new(etcd.clone(), &live.flags(Apiserver));
        // A rotation refuses a wildcard, and a resource that is in another etcd.
        let mut rotated = resources([&config]);
        rotated.retain(|it| !it.name().starts_with('*') && storage.etcd_prefixes(it).is_ok());
        let counts = storage.count(&rotated, &[&config], 0).await?;
        let mut found = Self { path, text, keys: BTreeSet::new(), missing: BTreeSet::new() };
        for (resource, prefix) in counts.into_keys() {
            if config.reads_prefix(&resource, &prefix) {
                continue;
            } else if let Some(text) = with_key(fs, &found.text, &resource, &prefix) {
                found.text = text;
                found.keys.insert(prefix);
            } else {
                found.missing.insert(prefix);
            }
        }
        Ok(Some(found))
    }

    pub fn write(&self, fs: &dyn Fs) -> Result<(), host::Error> {
        if self.keys.is_empty() { Ok(()) } else { files::replace(fs, &self.path, &self.text) }
    }

    pub fn describe_missing(&self) -> Option<String> {
        (!self.missing.is_empty()).then(|| {
            format!(
                "etcd has data under {}, which this master cannot read\nIf another master or a \
                 backup has it in {FOLDER}, copy that file here, and run `quorate rotate \
                 encryption-key --reinstate`. Otherwise add it to the encryption file by hand.",
                crate::list(&self.missing)
            )
        })
    }
}
