//! The secret files that a rollout gives to every master before its first pass.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::file::{ChangeFile, DistributeFile, Generate};
use super::{Change, ChangeSet, Error, each, rules, under};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SharedSecret {
    pub path: PathBuf,
    pub origin: SecretOrigin,
}

/// Where a secret comes from if no master has its file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SecretOrigin {
    Nowhere,
    /// 32 random bytes, in base64.
    Random,
    /// The key `PROVIDER:NAME` in the apiserver's encryption file.
    EncryptionKey(String),
    /// A new key of the same kind as the service-account signing key.
    SigningKey,
}

impl TryFrom<&DistributeFile> for SharedSecret {
    type Error = Error;

    fn try_from(file: &DistributeFile) -> Result<Self, Error> {
        let origin = match (file.generate, &file.encryption_key) {
            (None, None) => SecretOrigin::Nowhere,
            (Some(Generate::Random), None) => SecretOrigin::Random,
            (None, Some(key)) if key.contains(':') => SecretOrigin::EncryptionKey(key.clone()),
            (None, Some(key)) => {
                let error = Error::malformed("key", key, "write PROVIDER:NAME");
                return under("encryptionKey", Err(error));
            }
            (Some(_), Some(_)) => {
                return Err(Error::Invalid("give generate or encryptionKey, not both".into()));
            }
        };
        Ok(Self { path: under("path", rules::path(&file.path))?.into(), origin })
    }
}

/// A dry run keeps these files in memory, where only `source` and `secrets` can find them.
pub(super) fn check(file: &ChangeFile) -> Result<(), Error> {
    let edits = file.edits.iter().chain(file.passes.iter().flat_map(|pass| &pass.edits));
    let side_files = edits.flat_map(|edit| &edit.files);
    let sources = side_files.flat_map(|it| it.secrets.values().chain(&it.source));
    let sources = BTreeSet::from_iter(sources.flat_map(|it| rules::path(it)).map(PathBuf::from));
    let mut seen = BTreeSet::new();
    each("distribute", file.distribute.iter().enumerate(), |_, written| {
        let SharedSecret { path, .. } = written.try_into()?;
        let why = if written.path.contains("${node.") {
            "is the same on every master, so its path cannot have a node value"
        } else if !sources.contains(&path) {
            "is not named by `source` or `secrets` of any file in this change"
        } else if !seen.insert(path.clone()) {
            "is listed twice"
        } else {
            return Ok(());
        };
        under("path", Err(Error::Invalid(format!("{} {why}", path.display()))))
    })
}

impl Change {
    fn shared_secrets(&self) -> impl Iterator<Item = SharedSecret> {
        self.written.distribute.iter().flat_map(SharedSecret::try_from)
    }
}

impl ChangeSet {
    pub fn shared_secrets(&self) -> Vec<SharedSecret> {
        self.changes.iter().flat_map(Change::shared_secrets).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn parse(distribute: Value) -> Result<Vec<SharedSecret>, String> {
        let files = json!([{"path": "/etc/kubernetes/a", "source": "/etc/kubernetes//token"}]);
        let change = json!({
            "apiVersion": "quorate/v1", "kind": "Change", "name": "a", "distribute": distribute,
            "edits": [{"component": "kube-apiserver", "files": files}],
        });
        let change: Change = from_value(change).map_err(|error| error.to_string())?;
        Ok(ChangeSet::from(change).shared_secrets())
    }

    #[test]
    fn only_a_file_that_the_change_uses_is_distributed() {
        let path = "/etc/kubernetes/token";
        assert_eq!(
            parse(json!([{"path": path, "generate": "random"}])),
            Ok(vec![SharedSecret { path: path.into(), origin: SecretOrigin::Random }])
        );
        for (list, cause) in [
            (json!([{"path": "/etc/shadow"}]), "is not named by"),
            (json!([{"path": path}, {"path": path}]), "listed twice"),
            (json!([{"path": "/etc/${node.name}"}]), "node value"),
            (json!([{"path": path, "encryptionKey": "key1"}]), "PROVIDER:NAME"),
            (json!([{"path": path, "generate": "random", "encryptionKey": "a:b"}]), "not both"),
        ] {
            let error = parse(list).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
