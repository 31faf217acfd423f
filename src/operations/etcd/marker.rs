//! The record that a restore leaves in the data that it restores. It is a stored format
//! (`docs/developers/formats.md`).

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::keys::Keys;
use crate::cluster::Error;
use crate::cluster::etcd::Etcd;

const KEY: &str = "/quorate/restore";
const FORMAT: u32 = 1;
const PURPOSE: &str = "restore";

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RestoreMarker {
    /// The marker says nothing about a cluster that is restored from this one by other means.
    pub cluster_id: u64,
    /// The clusters that must never serve again.
    pub replaces: BTreeSet<u64>,
    pub node: String,
    pub at: Timestamp,
    /// A backup's id, or none for that master's own data.
    pub source: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Signed {
    format: u32,
    body: String,
    signatures: Vec<String>,
}

impl RestoreMarker {
    /// Of two restores that have not heard of each other, the later one counts.
    pub fn supersedes(&self, other: &Self) -> bool {
        !other.replaces.contains(&self.cluster_id) && self.at > other.at
    }

    /// `None` unless a master of this cluster has written it.
    pub async fn read(etcd: &Etcd, keys: &Keys) -> Result<Option<Self>, Error> {
        let open = |value: Vec<u8>| {
            let Signed { format, body, signatures } = serde_json::from_slice(&value).ok()?;
            let is_ours =
                format == FORMAT && keys.with_first().has_signed(PURPOSE, &body, &signatures);
            serde_json::from_str(is_ours.then_some(&body)?).ok()
        };
        Ok(etcd.get(KEY).await?.and_then(open))
    }

    pub async fn write(&self, etcd: &Etcd, keys: &Keys) -> Result<(), Error> {
        let body = json!(self).to_string();
        let signatures = keys.with_first().sign(PURPOSE, &body);
        etcd.put(KEY, json!(Signed { format: FORMAT, body, signatures }).to_string().into()).await
    }
}
