//! The change that turns encryption on or rotates its key. It is made from this master's encryption
//! file, so whatever state an earlier rotation was left in is a valid start.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::retired::key_path;
use crate::change::Component::Apiserver;
use crate::change::{Change, ChangeSet, go_bool};
use crate::host::files;
use crate::observe::encryption::files::Location;
use crate::observe::encryption::stored::Storage;
use crate::observe::master::Master;
use crate::observe::proposal::running_version;
use crate::plan::desired::DesiredChange;
use crate::plan::encryption::{Config, FLAG, RELOAD_FLAG, Resource};
use crate::plan::reload::FIRST_MINOR;
use crate::{cause, yaml};

pub const CHANGE: &str = "encryption-key";
const DEFAULT_FILE: &str = "/etc/kubernetes/encryption/config.yaml";
const VOLUME: &str = "encryption";
const DEFAULT_PROVIDER: &str = "secretbox";

#[derive(Clone, PartialEq)]
enum Provider {
    Identity,
    Key { kind: String, name: String },
}

/// One item of the file's `resources`.
#[derive(Clone)]
struct Entry {
    resources: Vec<String>,
    providers: Vec<Provider>,
}

/// How the apiserver is given the file, where quorate has set that up.
#[derive(Clone, Copy)]
struct Mount {
    reloads: bool,
}

pub async fn change(master: &Master) -> Result<Change, String> {
    let node = master.node().await;
    let (pod, _) = node.live_manifests.find(Apiserver).ok_or("this host runs no apiserver")?;
    let installers_file = master.profile().installer.encryption_file.as_ref();
    let (path, text, mount) = match Location::live(master.env.fs, &node.live_manifests) {
        Location::Container(path) => return Err(format!("{path} is not mounted from the host")),
        Location::None => {
            let reloads = running_version(&node).await?.minor >= FIRST_MINOR;
            (DEFAULT_FILE.into(), None, Some(Mount { reloads }))
        }
        Location::Host(path) if installers_file.is_some_and(|name| path.ends_with(name)) => {
            return Err(format!(
                "{} writes {} again at each run, and would rename the new key\n\
                 No Secret could be read then. Have the apiserver use a copy under another name first.",
                master.profile().name,
                path.display()
            ));
        }
        Location::Host(path) => {
            let text = files::read(master.env.fs, &path).map_err(|error| cause::chain(&error))?;
            let flags = pod.flags(Apiserver);
            let volumes = pod.document()["spec"]["volumes"].as_array().into_iter().flatten();
            let is_ours = flags.last(FLAG) == Some(DEFAULT_FILE)
                && volumes.into_iter().any(|it| {
                    it["name"] == VOLUME && it["hostPath"]["path"] == json!(default_folder())
                });
            let reloads = flags.last(RELOAD_FLAG).and_then(go_bool) == Some(true);
            (
                if is_ours { DEFAULT_FILE.into() } else { path },
                Some(text),
                is_ours.then_some(Mount { reloads }),
            )
        }
    };
    let entries = text.as_deref().map_or(Ok(Vec::new()), parse);
    let entries = entries.map_err(|why| format!("{}: {why}", path.display()))?;
    let name = format!("key-{}", master.env.now().strftime("%Y%m%d-%H%M%S"));
    let (change, storage) = (build(&path, entries, &name, mount)?, Storage::of(&node)?);
    for pass in change.passes() {
        for resource in pass.change.reencrypts() {
            storage.etcd_prefixes(&resource.as_str().into())?;
        }
    }
    Ok(change)
}

/// A directory of changes may still list the one that first turned encryption on. That can never be
/// reverted, and must not bring its key back after a rotation.
pub fn without_outdated(mut set: ChangeSet, in_force: &[DesiredChange]) -> ChangeSet {
    let rotated = in_force.iter().rposition(|it| it.name() == CHANGE).unwrap_or(0);
    let is_outdated = |change: &Change| {
        change.keeps_encryption()
            && change.name != CHANGE
            && in_force[..rotated].iter().any(|it| it.given == *change)
    };
    if !set.changes.iter().all(is_outdated) {
        set.changes.retain(|change| !is_outdated(change));
    }
    set
}

fn default_folder() -> Option<&'static Path> {
    Path::new(DEFAULT_FILE).parent()
}

/// The error never quotes the file.
fn parse(text: &str) -> Result<Vec<Entry>, String> {
    let invalid = "it is not a valid EncryptionConfiguration";
    let config = Config::parse(text.as_bytes()).ok_or(invalid)?;
    if let Some(kms) = config.prefixes().find(|prefix| prefix.is_kms()) {
        return Err(format!(
            "it has the {kms}, whose keys are in the KMS\n\
             Rotate the key there. Then add the provider again under a new name, move it to first \
             place, and rewrite with a `reencrypt` pass."
        ));
    }
    let file: Value = yaml::read(text).map_err(|_| invalid)?;
    let list = |it: &Value| it.as_array().cloned().unwrap_or_default();
    let text_of = |it: &Value| it.as_str().unwrap_or_default().to_owned();
    let keys = |provider: Value| {
        let mut kinds = provider.as_object().into_iter().flatten();
        match kinds.find(|(_, settings)| settings.is_object()) {
            Some((kind, settings)) if kind != "identity" => {
                let key =
                    |it: &Value| Provider::Key { kind: kind.clone(), name: text_of(&it["name"]) };
                list(&settings["keys"]).iter().map(key).collect()
            }
            _ => vec![Provider::Identity],
        }
    };
    let entry = |it: &Value| Entry {
        resources: list(&it["resources"]).iter().map(text_of).collect(),
        providers: list(&it["providers"]).into_iter().flat_map(keys).collect(),
    };
    Ok(list(&file["resources"]).iter().map(entry).collect())
}

impl Entry {
    fn has(&self, resource: &str) -> bool {
        self.resources.iter().any(|it| Resource::from(it.as_str()) == resource.into())
    }

    /// Other resources that are stored in plaintext stay so.
    fn gets_new_key(&self) -> bool {
        self.providers.first() != Some(&Provider::Identity) || self.has("secrets")
    }
}

fn build(
    path: &Path,
    mut entries: Vec<Entry>,
    name: &str,
    mount: Option<Mount>,
) -> Result<Change, String> {
    if !entries.iter().any(|it| ["secrets", "*.", "*.*"].iter().any(|name| it.has(name))) {
        entries
            .push(Entry { resources: vec!["secrets".into()], providers: vec![Provider::Identity] });
    }
    let rotated = || entries.iter().filter(|entry| entry.gets_new_key());
    let resources = rotated().flat_map(|it| &it.resources).map(|it| Resource::from(it.as_str()));
    let resources = indexmap::IndexSet::<_>::from_iter(resources.map(|it| it.to_string()));
    if resources.is_empty() || resources.iter().any(|it| it.starts_with('*')) {
        return Err(format!(
            "{} covers resources with a wildcard, so quorate cannot list what to rewrite\n\
             Name the resources there, or rotate with a change of your own.",
            path.display()
        ));
    }
    let kind = rotated().flat_map(|it| &it.providers).find_map(|provider| match provider {
        Provider::Key { kind, .. } => Some(kind.as_str()),
        Provider::Identity => None,
    });
    let new = Provider::Key { kind: kind.unwrap_or(DEFAULT_PROVIDER).into(), name: name.into() };
    if entries.iter().any(|entry| entry.providers.contains(&new)) {
        return Err(format!("{} has a key named {name} already; check the clock", path.display()));
    }
    let version = |arrange: &dyn Fn(&mut Vec<Provider>)| {
        let mut entries = entries.clone();
        entries.iter_mut().filter(|it| it.gets_new_key()).for_each(|it| arrange(&mut it.providers));
        side_file(path, &entries)
    };
    let added = version(&|all| all.insert(1, new.clone()))?;
    let promoted = version(&|all| all.insert(0, new.clone()))?;
    // `identity` stays, since it is all that reads a backup from before encryption was on.
    let retired = version(&|all| {
        all.retain(|it| *it == Provider::Identity);
        all.insert(0, new.clone());
    })?;

    let edit = |file: &Value| json!({"component": Apiserver, "files": [file]});
    let mut first = edit(&added);
    if let Some(Mount { reloads }) = mount {
        first["flags"]["set"][FLAG] = DEFAULT_FILE.into();
        if reloads {
            first["flags"]["set"][RELOAD_FLAG] = "true".into();
        }
        first["volumes"] = json!([
            {"name": VOLUME, "hostPath": default_folder(), "pathType": "Directory", "readOnly": true},
        ]);
    }
    let passes = json!([
        {"name": "add", "edits": [first]},
        {"name": "write", "irreversible": true, "edits": [edit(&promoted)]},
        {"name": "rewrite", "reencrypt": Vec::from_iter(resources)},
        {"name": "retire", "edits": [edit(&retired)]},
    ]);
    let keys = entries.iter().flat_map(|entry| &entry.providers).chain([&new]);
    let distribute = BTreeMap::from_iter(keys.filter_map(|provider| {
        let Provider::Key { kind, name } = provider else { return None };
        let path = key_path(kind, name);
        Some((
            path.clone(),
            match *provider == new {
                true => json!({"path": path, "generate": "random"}),
                false => json!({"path": path, "encryptionKey": format!("{kind}:{name}")}),
            },
        ))
    }));
    let change = json!({
        "apiVersion": "quorate/v1",
        "kind": "Change",
        "name": CHANGE,
        "description": "Made by `quorate rotate encryption-key`.",
        "keepEncryption": true,
        "distribute": Vec::from_iter(distribute.into_values()),
        "passes": passes,
    });
    serde_json::from_value(change).map_err(|error| error.to_string())
}

/// The encryption file as an item of `files`, with a placeholder for each secret.
fn side_file(path: &Path, entries: &[Entry]) -> Result<Value, String> {
    // In a change, `${` would begin a variable.
    let quoted = |text: &str| json!(text).to_string().replace('$', "\\u0024");
    let mut secrets = indexmap::IndexSet::<PathBuf>::new();
    let mut content =
        "apiVersion: apiserver.config.k8s.io/v1\nkind: EncryptionConfiguration\nresources:\n"
            .to_owned();
    for Entry { resources, providers } in entries {
        let resources = crate::list(resources.iter().map(|it| quoted(it)));
        content += &format!("  - resources: [{resources}]\n    providers:\n");
        for provider in providers {
            let Provider::Key { kind, name } = provider else {
                content += "      - identity: {}\n";
                continue;
            };
            if !["aescbc", "aesgcm", "secretbox"].contains(&kind.as_str()) {
                return Err(format!("{} has an unknown provider", path.display()));
            }
            let (number, _) = secrets.insert_full(key_path(kind, name));
            content += &format!(
                "      - {kind}:\n          keys:\n            - name: {}\n              \
                 secret: \"${{secret.key{number}}}\"\n",
                quoted(name)
            );
        }
    }
    let secrets = secrets.iter().enumerate().map(|(number, path)| (format!("key{number}"), path));
    Ok(json!({"path": path, "secrets": BTreeMap::from_iter(secrets), "content": content}))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::Body;
    use crate::plan::encryption::tests::file;

    fn rotate(entries: &str) -> Result<Change, String> {
        let entries = if entries.is_empty() { Vec::new() } else { parse(&file(entries))? };
        build(DEFAULT_FILE.as_ref(), entries, "new", None)
    }

    /// For each pass, the names of the keys that read the resource, or what it rewrites.
    fn passes(entries: &str, resource: &str) -> Vec<String> {
        let describe = |change: Change| {
            let Some(edit) = change.edits.first() else { return crate::list(change.reencrypts()) };
            let Body::Template(text, _) = &edit.files[0].as_ref().unwrap().body else { panic!() };
            let config = Config::parse(text.as_bytes()).unwrap();
            let readers = config.readers(&resource.into()).iter().map(|it| it.prefix.to_string());
            crate::list(readers).replace(" (no encryption)", "").replace("aescbc key ", "")
        };
        rotate(entries).unwrap().passes().into_iter().map(|pass| describe(pass.change)).collect()
    }

    #[test]
    fn a_key_reads_before_it_writes_and_old_keys_go_only_after_the_rewrite() {
        let new = "secretbox key new";
        assert_eq!(
            passes("", "secrets"),
            [
                format!("identity, {new}"),
                format!("{new}, identity"),
                "secrets".into(),
                format!("{new}, identity")
            ]
        );
        assert_eq!(passes("secrets: a b", "secrets"), ["a, new, b", "new, a, b", "secrets", "new"]);
        assert_eq!(passes("secrets: identity a", "secrets")[3], "new, identity");
    }

    #[test]
    fn every_encrypted_resource_is_rotated_and_one_in_plaintext_keeps_its_keys() {
        let entries = "configmaps: a\nevents: identity b";
        assert_eq!(passes(entries, "configmaps")[2..], ["configmaps, secrets", "new"]);
        assert_eq!(passes(entries, "events")[3], "identity, b");
    }

    #[test]
    fn the_change_names_each_key_and_holds_none() {
        let change = rotate("secrets: a=hunter2 ../${node.name}=hunter3").unwrap();
        assert!(!json!(change).to_string().contains("hunter"));
        assert_eq!(crate::plan::secrets::inline(&change), None);
        let shared = ChangeSet::from(change).shared_secrets();
        assert_eq!(shared.len(), 3);
        assert!(shared.iter().all(|it| it.path.parent() == key_path("a", "b").parent()));
        assert_eq!(passes("secrets: ${node.name}=a", "secrets")[0], "${node.name}, new");
    }

    #[test]
    fn a_kms_and_a_wildcard_are_refused() {
        for (entries, cause) in
            [("secrets: a kms", "in the KMS"), ("*.*: a", "wildcard"), ("*.: identity", "wildcard")]
        {
            assert!(rotate(entries).unwrap_err().contains(cause), "{entries}");
        }
    }
}
