//! Resealing quorate's records in restored data, if their key has been dropped since. It is done
//! in the scratch folder, because a master that rejoins could not tell how to seal its own records.

use std::rc::Rc;

use super::Restore;
use crate::cluster::Error;
use crate::cluster::etcd::Etcd;
use crate::cluster::last_seen::LastSeenFile;
use crate::cluster::state_store::{read_key, sealing_key_of};
use crate::observe::master::Master;
use crate::operations::etcd::backup::archive::Contents;
use crate::operations::etcd::explain;
use crate::operations::etcd::scratch::Scratch;
use crate::protocol::seal::Key;

const DEAD_TOKENS: &str = "the data is from before a key was dropped, so its Secrets may hold \
    service-account tokens that no longer work; after the restore, `quorate rotate \
    service-account-key --drop-old --dry-run` lists them";

impl Restore<'_> {
    /// Records that this master cannot read cannot act either, so they do not hold the restore up.
    pub(super) async fn reseal_records(
        &self,
        scratch: &Scratch,
        etcd: &Rc<Etcd>,
        backup: Option<&Contents>,
    ) -> Result<(), String> {
        match self.try_reseal(scratch, etcd, backup).await {
            Ok(false) => {}
            Ok(true) => self.context.log.note(DEAD_TOKENS),
            Err(error) if error.is_refusal() => self.context.log.note(&explain(error)),
            Err(error) => return Err(explain(error)),
        }
        Ok(())
    }

    async fn try_reseal(
        &self,
        scratch: &Scratch,
        etcd: &Rc<Etcd>,
        backup: Option<&Contents>,
    ) -> Result<bool, Error> {
        let (master, env) = (self.context.master, self.context.master.env);
        let Some(key_file) = self.key_file_of(backup) else { return Ok(false) };
        let then = sealing_key_of(etcd, key_file).await?;
        let memory = |state_dir| LastSeenFile { env, state_dir };
        let remembered = memory(master.settings.state_dir.clone()).load(env.fs)?;
        if remembered.iter().flat_map(|it| it.keyring.keys()).any(|key| *key == then) {
            return Ok(false);
        }
        // What this master remembers of the live records must not learn from the old ones.
        remembered.inspect(|it| memory(scratch.folder.clone()).replace(env.fs, None, it));
        let mut settings = master.settings.clone();
        settings.state_dir = scratch.folder.clone();
        let store = Master::new(env, settings).with_etcd(etcd.clone()).state_store().await?;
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
