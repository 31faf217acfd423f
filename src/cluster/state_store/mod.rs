//! Reading the records from etcd, and changing them by compare-and-swap.

#[cfg(test)]
pub mod in_memory;
mod maintenance;
#[cfg(test)]
mod tests;
mod transaction;
mod view;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use futures_util::StreamExt;
use futures_util::stream::LocalBoxStream;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Error;
use super::etcd::{Etcd, Listing};
use super::last_seen::LastSeenFile;
use super::tenant::Tenant;
use crate::ports::Fs;
use crate::protocol::records::{ClusterState, PREFIX, Write};
use crate::protocol::restore_detection::Epoch;
use crate::protocol::rollout::Rollouts;
use crate::protocol::seal::Key;
pub use maintenance::sealing_key_of;
use transaction::Target;
use view::View;

/// The prefix for each rollout's payloads, which are too large to fetch on every read.
const PAYLOADS: &str = "/quorate/rollouts/";
const MAX_ATTEMPTS: usize = 20;

pub struct StateStore {
    pub etcd: Rc<Etcd>,
    /// The key for keyed hashes. It is not used for sealing.
    pub key: Key,
    key_file: Option<PathBuf>,
    /// The key in the key file, as last read.
    configured_key: RefCell<Key>,
    /// An old key that only this process trusts, during `records rekey`.
    old_key: RefCell<Option<Key>>,
    last_seen: LastSeenFile,
    pub(super) tenant: Tenant,
}

impl StateStore {
    pub async fn open(
        etcd: Rc<Etcd>,
        key_file: Option<PathBuf>,
        configured: Key,
        memory: LastSeenFile,
        etcd_prefix: Option<&str>,
    ) -> Result<Self, Error> {
        let tenant = Tenant::new(etcd_prefix, configured.id());
        tenant.require_no_other_cluster(&etcd).await?;
        let (key, configured) = (configured.clone(), configured.into());
        let state_store = Self {
            etcd,
            key,
            key_file,
            configured_key: configured,
            old_key: None.into(),
            last_seen: memory,
            tenant,
        };
        Ok(Self { key: state_store.view().await?.keyring.hashing, ..state_store })
    }

    /// Writes nothing, here or in etcd.
    pub async fn read(&self) -> Result<ClusterState, Error> {
        Ok(self.view().await?.cluster_state())
    }

    /// As `read`, and also brings the key and the epoch up to date, here and in etcd.
    pub async fn sync(&self) -> Result<ClusterState, Error> {
        Ok(self.synced_view().await?.cluster_state())
    }

    /// Commits the writes that `decide` returns for the cluster state, provided that neither the
    /// lock nor any key it writes has changed since; otherwise calls it again. `decide` must
    /// recognise its own writes, because a transaction can commit and its reply be lost.
    pub async fn update<T>(
        &self,
        mut decide: impl FnMut(&ClusterState) -> (Vec<Write>, T),
    ) -> Result<T, Error> {
        for _ in 0..MAX_ATTEMPTS {
            let view = self.synced_view().await?;
            let cluster_state = view.cluster_state();
            let (writes, answer) = decide(&cluster_state);
            if self.commit(&view, &view.targets(&cluster_state, &writes)?).await? {
                return Ok(answer);
            }
        }
        Err(Error::Contended)
    }

    /// As `update`, for the rollouts record only. Removing a rollout also deletes its payloads.
    pub async fn update_rollouts<T>(
        &self,
        mut decide: impl FnMut(&mut Rollouts, &ClusterState) -> T,
    ) -> Result<T, Error> {
        let decide = |cluster_state: &ClusterState| {
            let mut rollouts = cluster_state.rollouts.clone();
            let answer = decide(&mut rollouts, cluster_state);
            let dropped = &cluster_state.rollouts.ids() - &rollouts.ids();
            (
                Vec::from_iter(
                    (rollouts != cluster_state.rollouts).then_some(Write::Rollouts(rollouts)),
                ),
                (answer, dropped),
            )
        };
        let (answer, dropped) = self.update(decide).await?;
        for id in dropped {
            self.delete_payloads(&id).await;
        }
        Ok(answer)
    }

    pub async fn put_payload(
        &self,
        rollout: &str,
        name: &str,
        payload: &impl Serialize,
    ) -> Result<(), Error> {
        let key = payload_key(rollout, name);
        for _ in 0..MAX_ATTEMPTS {
            let view = self.view_with_payloads(rollout).await?;
            view.open::<serde_json::Value>(&key).transpose()?;
            if self.commit(&view, &[view.put_payload(&key, payload)]).await? {
                return Ok(());
            }
        }
        Err(Error::Contended)
    }

    pub async fn payload<T: DeserializeOwned>(
        &self,
        rollout: &str,
        name: &str,
    ) -> Result<T, Error> {
        self.payloads(rollout).await?.payload(name)
    }

    pub async fn payloads(&self, rollout: &str) -> Result<StoredPayloads, Error> {
        Ok(StoredPayloads {
            view: self.view_with_payloads(rollout).await?,
            prefix: payload_key(rollout, ""),
        })
    }

    /// Deletes a rollout's payloads. Leftover payloads do no harm, so a failure is not reported.
    pub async fn delete_payloads(&self, rollout: &str) {
        let folder = payload_key(rollout, "");
        if self.view_with_payloads(rollout).await.is_ok_and(|view| view.opens_all_under(&folder)) {
            let _ = self.etcd.delete_prefix(&folder).await;
        }
    }

    pub async fn watch(&self) -> Result<Watch, Error> {
        Ok(Watch(self.etcd.watch(PREFIX).await?))
    }

    async fn view(&self) -> Result<View, Error> {
        if let Some(Ok(key)) = self.key_file.as_deref().map(|path| read_key(self.etcd.env.fs, path))
        {
            self.configured_key.replace(key);
        }
        // Load this before reading etcd, so that the saved state is never newer than the listing.
        let memory = self.last_seen.load(self.etcd.env.fs)?;
        let listing = self.etcd.listing(PREFIX).await?;
        let (configured, old_key) = (self.configured_key.borrow(), self.old_key.borrow());
        Ok(View::new(listing, configured.clone(), old_key.clone(), memory))
    }

    async fn view_with_payloads(&self, rollout: &str) -> Result<View, Error> {
        let mut view = self.view().await?;
        view.add(self.etcd.list(&payload_key(rollout, "")).await?);
        Ok(view)
    }

    async fn synced_view(&self) -> Result<View, Error> {
        for _ in 0..MAX_ATTEMPTS {
            let view = self.view().await?;
            self.last_seen.replace(
                self.etcd.env.fs,
                view.last_seen.as_ref(),
                &view.next_last_seen(),
            );
            let first = match view.needs_first_epoch() {
                true => Some(self.new_epoch(String::new()).await?),
                false => None,
            };
            let updates = view.keyring_and_epoch_updates(first);
            match self.commit(&view, &updates).await {
                Ok(_) if updates.is_empty() => return Ok(view),
                // A full etcd still accepts the deletion that releases the lock.
                Err(Error::NoSpace) => return Ok(view),
                other => other?,
            };
        }
        Err(Error::Contended)
    }

    /// The raft index is read before the revision, so other clients' writes can only lower the
    /// difference between them.
    async fn new_epoch(&self, salt: String) -> Result<Epoch, Error> {
        let Listing { raft_index, .. } = self.etcd.listing(PREFIX).await?;
        let Listing { revision, .. } = self.etcd.listing(PREFIX).await?;
        Ok(Epoch::new(self.etcd.env.now(), raft_index - revision, salt))
    }

    /// `false` means that the caller must read again and retry.
    async fn commit(&self, view: &View, targets: &[Target]) -> Result<bool, Error> {
        let (transaction, complete) = view.transaction(targets);
        Ok(transaction.success.is_empty() || self.etcd.commit(&transaction).await? && complete)
    }
}

fn payload_key(rollout: &str, name: &str) -> String {
    format!("{PAYLOADS}{rollout}/{name}")
}

/// The payloads of one rollout, from a single read.
pub struct StoredPayloads {
    view: View,
    prefix: String,
}

impl StoredPayloads {
    pub fn payload<T: DeserializeOwned>(&self, name: &str) -> Result<T, Error> {
        Ok(self.view.payload(&format!("{}{name}", self.prefix))?)
    }

    /// The readable payloads whose names begin with `start`, by name.
    pub fn all<T: DeserializeOwned>(&self, start: &str) -> BTreeMap<String, T> {
        let names = self.view.oldest_first().filter_map(|key| key.strip_prefix(&self.prefix));
        let chosen = names.filter(|name| name.starts_with(start));
        chosen.filter_map(|name| Some((name.into(), self.payload(name).ok()?))).collect()
    }
}

/// A hint that the cluster state has changed. It does not replace periodic reads.
pub struct Watch(LocalBoxStream<'static, ()>);

impl Watch {
    /// `false` once the watch has broken.
    pub async fn changed(&mut self) -> bool {
        self.0.next().await.is_some()
    }
}

pub fn read_key(fs: &dyn Fs, path: &Path) -> Result<Key, Error> {
    let bytes = fs.read(path).map_err(Error::credentials(path))?;
    Key::from_file_content(&bytes).map_err(Error::credentials(path))
}
