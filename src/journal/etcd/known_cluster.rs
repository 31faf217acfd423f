//! The etcd that this master last saw in good order. Members that lose their data can start again
//! as an empty cluster, with the same names and ids, and only this tells the two apart.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::cluster::etcd::Peer;
use crate::host::Error;
use crate::ports::Fs;
use crate::ports::etcd::wire::KeyValue;

/// The file is written again once the revision has grown by this much.
const REVISION_STEP: i64 = 1_000_000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KnownCluster {
    /// Of a key that this master had then. A cluster that was built anew has another.
    pub key_id: String,
    pub cluster_id: u64,
    pub identity: ClusterIdentity,
    pub revision: i64,
    pub members: Vec<Peer>,
}

/// Of the `kube-system` namespace, which lasts as long as the cluster does.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ClusterIdentity {
    /// `None` if namespaces are encrypted.
    uid: Option<String>,
    /// The revision that created it.
    created: i64,
}

impl ClusterIdentity {
    pub fn of(namespace: &KeyValue) -> Self {
        let text = String::from_utf8_lossy(&namespace.value);
        let uid = crate::pattern("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}").find(&text);
        let uid = uid.filter(|_| !text.starts_with("k8s:enc:")).map(|it| it.as_str().into());
        Self { uid, created: namespace.create_revision }
    }

    pub fn matches(&self, other: &Self) -> bool {
        match (&self.uid, &other.uid) {
            (Some(own), Some(theirs)) => own == theirs,
            _ => self.created == other.created,
        }
    }
}

impl KnownCluster {
    pub fn path(state_dir: &Path) -> PathBuf {
        state_dir.join("etcd/cluster.json")
    }

    /// A damaged file counts as missing, since the next look at etcd writes it again.
    pub fn load(fs: &dyn Fs, state_dir: &Path) -> Option<Self> {
        super::load(fs, &Self::path(state_dir)).ok()?
    }

    /// Writes nothing if little has changed.
    pub fn save(&self, fs: &dyn Fs, state_dir: &Path) -> Result<(), Error> {
        let is_alike = |old: Self| {
            self.revision - old.revision < REVISION_STEP
                && Self { revision: self.revision, ..old } == *self
        };
        match Self::load(fs, state_dir).is_some_and(is_alike) {
            true => Ok(()),
            false => super::save(fs, &Self::path(state_dir), self),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_is_the_same_after_it_has_been_encrypted_and_not_after_it_has_been_made_again() {
        let of = |value: &str, create_revision| {
            ClusterIdentity::of(&KeyValue {
                value: value.into(),
                create_revision,
                ..KeyValue::default()
            })
        };
        let plain = of("k8s\0kube-system*$11111111-2222-3333-4444-555555555555", 4);
        let encrypted = "k8s:enc:kms:v2:99999999-2222-3333-4444-555555555555:";
        assert!(plain.matches(&of(encrypted, 4)) && !plain.matches(&of(encrypted, 9)));
        assert!(!plain.matches(&of("k8s\0kube-system*$aaaaaaaa-2222-3333-4444-555555555555", 4)));
    }
}
