//! The files with the service-account keys on a master, and what each step makes of them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::pem::SigningKey;
use crate::change::Component::{self, Apiserver, ControllerManager};
use crate::host::manifests::Manifests;
use crate::plan::kubeadm::paths_in;
use crate::plan::{Disk, FileEntry, SideEdit};
use crate::protocol::run::goal::SigningKeyStep;

const TRUST_FLAG: &str = "service-account-key-file";
const SIGN_FLAGS: [(Component, &str); 2] = [
    (Apiserver, "service-account-signing-key-file"),
    (ControllerManager, "service-account-private-key-file"),
];

pub struct KeyFile {
    entry: FileEntry,
    keys: Vec<SigningKey>,
    /// The components that sign with its first private key.
    pub signers: BTreeSet<Component>,
    /// The apiserver accepts the tokens of all its keys.
    is_trusted: bool,
}

/// By resolved path. One file may both sign and be trusted.
pub struct KeyFiles(pub BTreeMap<PathBuf, KeyFile>);

impl KeyFiles {
    pub fn read(live: &Manifests, disk: &dyn Disk) -> Result<Self, String> {
        let (mut files, mut others) = (BTreeMap::new(), Vec::new());
        for component in Component::CONTROL_PLANE {
            let Some((pod, container)) = live.find(component) else { continue };
            for flag in pod.flags(component).all() {
                let signs = SIGN_FLAGS.contains(&(component, &flag.name));
                let trusts = (component, &*flag.name) == (Apiserver, TRUST_FLAG);
                for named in paths_in(std::slice::from_ref(&flag.value)) {
                    let path =
                        pod.host_path(container, named).and_then(|it| disk.resolve(&it).ok());
                    if !signs && !trusts {
                        others.extend(path.map(|path| (path, flag.name.clone())));
                        continue;
                    }
                    let path = path.ok_or(format!("{named} is not mounted from the host"))?;
                    let fresh = KeyFile::read(disk, &path)?;
                    let file = files.entry(path).or_insert(fresh);
                    file.signers.extend(signs.then_some(component));
                    file.is_trusted |= trusts;
                }
            }
        }
        if let Some((path, flag)) = others.iter().find(|(path, _)| files.contains_key(path)) {
            return Err(format!(
                "{} is also the file of --{flag}\nGive the service accounts a copy of their own first.",
                path.display()
            ));
        }
        Ok(Self(files))
    }

    /// The key that this master signs with.
    pub fn signing_key(&self) -> Result<SigningKey, String> {
        let mut keys = Vec::new();
        for (path, file) in self.0.iter().filter(|(_, file)| !file.signers.is_empty()) {
            let key = SigningKey::first_private_in(file.content());
            keys.push(key.map_err(|why| format!("{}: {why}", path.display()))?);
        }
        let key = keys.pop().ok_or("no manifest names a service-account signing key")?;
        if keys.iter().any(|other| other.id() != key.id()) {
            Err("the apiserver and the controller-manager sign with different keys".into())
        } else if !self.trusted_ids().contains(&key.id()) {
            Err(format!("no file of --{TRUST_FLAG} has the key that this master signs with"))
        } else {
            Ok(key)
        }
    }

    pub fn trusted_ids(&self) -> BTreeSet<String> {
        let trusted = self.0.values().filter(|file| file.is_trusted);
        trusted.flat_map(|file| file.keys.iter().map(SigningKey::id)).collect()
    }

    /// The keys that stay trusted once the old ones are dropped. A file without the signing key is
    /// somebody else's, and is left alone.
    pub fn kept_ids(&self) -> Result<BTreeSet<String>, String> {
        let own = self.signing_key()?;
        let others = self.0.values().filter(|file| file.is_trusted && !file.has(&own));
        let ids = others.flat_map(|file| &file.keys).chain([&own]).map(SigningKey::id);
        Ok(ids.collect())
    }

    /// An edit for each file that the step concerns, even if the file is right already. `next` is
    /// the key to move to.
    pub fn edits(&self, step: SigningKeyStep, next: &SigningKey) -> Result<Vec<SideEdit>, String> {
        let own = self.signing_key()?;
        if step == SigningKeyStep::Sign && !self.trusted_ids().contains(&next.id()) {
            return Err("this master does not trust the new key yet".into());
        }
        let edit = |(path, file): (&PathBuf, &KeyFile)| {
            let (trusts, signs) = (file.is_trusted && file.has(&own), !file.signers.is_empty());
            let content = match step {
                SigningKeyStep::Trust if trusts => (!file.has(next)).then(|| file.with(next)),
                SigningKeyStep::Sign if signs => (own != *next).then(|| file.signing_with(next)),
                SigningKeyStep::DropOld if trusts => {
                    let only = if signs { own.private_pem().into() } else { own.public_pem() };
                    file.keys.iter().any(|key| key.id() != own.id()).then(|| only.into())
                }
                _ => return None,
            };
            let content = content.or_else(|| file.entry.content.clone());
            let readers = match step {
                SigningKeyStep::Sign => file.signers.clone(),
                _ => [Apiserver].into(),
            };
            let (before, after) = (file.entry.clone(), FileEntry { content, ..file.entry.clone() });
            let (before, after) = (Some(before), Some(after));
            Some(SideEdit { path: path.clone(), before, after, secret: true, readers })
        };
        Ok(self.0.iter().filter_map(edit).collect())
    }
}

impl KeyFile {
    fn read(disk: &dyn Disk, path: &Path) -> Result<Self, String> {
        let bad = |why: String| format!("cannot use {}: {why}", path.display());
        let entry = disk.read_entry(path)?.ok_or_else(|| bad("it is missing".into()))?;
        let keys = SigningKey::all_in(entry.content.as_deref().unwrap_or_default()).map_err(bad)?;
        Ok(Self { entry, keys, signers: BTreeSet::new(), is_trusted: false })
    }

    fn content(&self) -> &[u8] {
        self.entry.content.as_deref().unwrap_or_default()
    }

    fn has(&self, key: &SigningKey) -> bool {
        self.keys.iter().any(|own| own.id() == key.id())
    }

    fn with(&self, key: &SigningKey) -> Vec<u8> {
        [self.content().trim_ascii_end(), b"\n", key.public_pem().as_bytes()].concat()
    }

    /// If the file is trusted too, it keeps the public half of each other key.
    fn signing_with(&self, key: &SigningKey) -> Vec<u8> {
        let others = self.keys.iter().filter(|it| self.is_trusted && it.id() != key.id());
        (key.private_pem().to_owned() + &String::from_iter(others.map(SigningKey::public_pem)))
            .into()
    }
}

#[cfg(test)]
mod tests {
    use super::super::pem::tests::new_key;
    use super::*;

    /// Each file has its content, whether it signs, and whether it is trusted.
    fn files(all: &[(String, bool, bool)]) -> KeyFiles {
        let file = |(index, (text, signs, is_trusted)): (usize, &(String, bool, bool))| {
            let entry =
                FileEntry { content: Some(text.clone().into()), mode: 0o600, uid: 0, gid: 0 };
            let keys = SigningKey::all_in(text.as_bytes()).unwrap();
            let signers = BTreeSet::from_iter(signs.then_some(Apiserver));
            (index.to_string().into(), KeyFile { entry, keys, signers, is_trusted: *is_trusted })
        };
        KeyFiles(all.iter().enumerate().map(file).collect())
    }

    fn take(files: &mut KeyFiles, step: SigningKeyStep, next: &SigningKey) {
        for edit in files.edits(step, next).unwrap() {
            let file = files.0.get_mut(&edit.path).unwrap();
            file.entry = edit.after.unwrap();
            file.keys = SigningKey::all_in(file.content()).unwrap();
        }
        assert!(files.edits(step, next).unwrap().iter().all(|edit| edit.before == edit.after));
    }

    #[test]
    fn both_keys_are_trusted_until_the_old_is_dropped_and_a_foreign_file_is_left_alone() {
        let (old, new, foreign) = (new_key(), new_key(), new_key());
        let ids = |keys: &[&SigningKey]| BTreeSet::from_iter(keys.iter().map(|key| key.id()));
        let (private, other) = (old.private_pem().to_owned(), (foreign.public_pem(), false, true));
        let unfinished_line = old.public_pem().trim_end().to_owned();
        for mut files in [
            files(&[(private.clone(), true, false), (unfinished_line, false, true), other.clone()]),
            files(&[(private, true, true), other]),
        ] {
            assert!(files.edits(SigningKeyStep::Sign, &new).is_err());
            for (step, signer, trusted) in [
                (SigningKeyStep::Trust, &old, ids(&[&old, &new, &foreign])),
                (SigningKeyStep::Sign, &new, ids(&[&old, &new, &foreign])),
                (SigningKeyStep::DropOld, &new, ids(&[&new, &foreign])),
            ] {
                take(&mut files, step, &new);
                assert_eq!(files.signing_key().unwrap().id(), signer.id());
                assert_eq!(files.trusted_ids(), trusted);
            }
            assert_eq!(files.kept_ids().unwrap(), files.trusted_ids());
        }
    }
}
