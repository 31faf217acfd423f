//! Which Kubernetes cluster owns quorate's records in etcd. Several clusters may share one etcd,
//! each under its own `--etcd-prefix`, but quorate's keys can serve only one of them.

use serde::{Deserialize, Serialize};

use super::Error;
use super::etcd::Etcd;

const KEY: &str = "/quorate/cluster";

/// A stored format. It is not sealed, since the cluster that must read it has another key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Tenant {
    format: u32,
    prefix: String,
    key_id: String,
}

impl Tenant {
    pub fn new(prefix: Option<&str>, key_id: String) -> Self {
        let prefix = format!("/{}", prefix.unwrap_or("registry").trim_matches('/'));
        Self { format: 1, prefix, key_id }
    }

    /// Both must differ: one cluster may replace its key, and one of its masters may have a wrong
    /// prefix.
    fn is_different_cluster(&self, other: &Self) -> bool {
        self.prefix != other.prefix && self.key_id != other.key_id
    }

    pub async fn require_no_other_cluster(&self, etcd: &Etcd) -> Result<(), Error> {
        match recorded(etcd).await? {
            Some(other) if other.is_different_cluster(self) && other.exists(etcd).await? => {
                Err(Error::SharedEtcd { prefix: other.prefix })
            }
            _ => Ok(()),
        }
    }

    /// Records this cluster as the owner. Call it only on a master that can read every record.
    pub async fn record(&self, etcd: &Etcd) -> Result<(), Error> {
        if recorded(etcd).await?.as_ref() == Some(self) {
            return Ok(());
        }
        self.require_no_other_cluster(etcd).await?;
        etcd.put(KEY, serde_json::json!(self).to_string().into()).await
    }

    async fn exists(&self, etcd: &Etcd) -> Result<bool, Error> {
        let namespace = format!("{}/namespaces/kube-system", self.prefix.trim_end_matches('/'));
        Ok(etcd.get(&namespace).await?.is_some())
    }
}

pub async fn recorded_prefix(etcd: &Etcd) -> Result<Option<String>, Error> {
    Ok(recorded(etcd).await?.map(|tenant| tenant.prefix))
}

pub async fn recorded_key_id(etcd: &Etcd) -> Result<Option<String>, Error> {
    Ok(recorded(etcd).await?.map(|tenant| tenant.key_id))
}

async fn recorded(etcd: &Etcd) -> Result<Option<Tenant>, Error> {
    Ok(etcd.get(KEY).await?.and_then(|value| serde_json::from_slice(&value).ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_cluster_has_both_another_prefix_and_another_key() {
        let stored = r#"{"format":1,"prefix":"/registry","keyId":"a"}"#;
        let recorded: Tenant = serde_json::from_str(stored).unwrap();
        let is_another =
            |prefix, key: &str| recorded.is_different_cluster(&Tenant::new(prefix, key.into()));
        assert!(is_another(Some("/second"), "b"));
        assert!(!is_another(Some("/second"), "a"));
        assert!(!is_another(None, "b") && !is_another(Some("registry/"), "b"));
    }
}
