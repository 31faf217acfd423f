//! Resealing quorate's records in restored data, if their key has been dropped since. It is done
//! before that data serves, because a master that rejoins could not tell how to seal its own records.

use std::path::Path;
use std::rc::Rc;

use super::Restore;
use crate::cluster::Error;
use crate::cluster::etcd::Etcd;
use crate::cluster::last_seen::LastSeenFile;
use crate::cluster::state_store::{StateStore, read_key, sealing_key_of};
use crate::cluster::tenant;
use crate::host::{files, tree};
use crate::operations::etcd::backup::archive::Contents;
use crate::operations::etcd::explain;
use crate::protocol::keyring::Keyring;
use crate::protocol::seal::Key;

const DEAD_TOKENS: &str = "the data is from before a key was dropped, so its Secrets may hold \
    service-account tokens that no longer work; after the restore, `quorate rotate \
    service-account-key --drop-old --dry-run` lists them";

impl Restore<'_> {
    /// Records that this master cannot read cannot act either, so they do not hold the restore up.
    pub(super) async fn reseal_records(
        &self,
        etcd: &Rc<Etcd>,
        backup: Option<&Contents>,
    ) -> Result<(), String> {
        // The scratch folder will not do, since etcd's own user may be able to write there.
        let (fs, settings) = (self.context.master.env.fs, &self.context.master.settings);
        let folder = settings.state_dir.join("etcd/resealing");
        tree::remove(fs, &folder).map_err(explain)?;
        files::create_directory(fs, &folder, 0o700).map_err(explain)?;
        let resealed = self.try_reseal(&folder, etcd, backup).await;
        tree::remove(fs, &folder).map_err(explain)?;
        match resealed {
            Ok(false) => {}
            Ok(true) => self.context.log.note(DEAD_TOKENS),
            Err(error) if error.is_refusal() => self.context.log.note(&explain(error)),
            Err(error) => return Err(explain(error)),
        }
        Ok(())
    }

    async fn try_reseal(
        &self,
        folder: &Path,
        etcd: &Rc<Etcd>,
        backup: Option<&Contents>,
    ) -> Result<bool, Error> {
        let (master, env) = (self.context.master, self.context.master.env);
        let (Some(then), Some(now)) = (self.key_file_of(backup), self.key_file_of(None)) else {
            return Ok(false);
        };
        let then = sealing_key_of(etcd, then).await?;
        let memory = |state_dir: &Path| LastSeenFile { env, state_dir: state_dir.into() };
        let remembered = memory(&master.settings.state_dir).load(env.fs)?;
        let keyring = remembered.as_ref().map_or(Keyring::of(&now), |it| it.keyring.clone());
        if keyring.keys().any(|key| *key == then) {
            return Ok(false);
        }
        // What this master remembers of the live records must not learn from the old ones.
        let copy = memory(folder);
        remembered.inspect(|it| copy.replace(env.fs, None, it));
        let prefix = tenant::recorded_prefix(etcd).await?;
        let store =
            StateStore::open(etcd.clone(), None, keyring.sealing, copy, prefix.as_deref()).await?;
        if store.read().await?.unreadable.is_empty() {
            return Ok(false);
        }
        store.trust_old_key(then);
        store.rekey().await.map(|()| true)
    }

    /// The key file as it was at the time of the data, as far as that is known.
    fn key_file_of(&self, backup: Option<&Contents>) -> Option<Key> {
        let (fs, path) = (self.context.master.env.fs, self.context.master.key_path()?);
        let then = backup.and_then(|it| it.files.get(&path)?.content.as_deref());
        then.map_or_else(|| read_key(fs, &path).ok(), |it| Key::from_file_content(it).ok())
    }
}
