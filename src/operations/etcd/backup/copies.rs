//! Copies of backups in a directory or a bucket, encrypted with age.

use std::cell::RefCell;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use object_store::path::Path as Key;
use object_store::{MultipartUpload, ObjectStore, ObjectStoreExt};
use tokio::time::timeout;

use super::credentials::Credentials;
use crate::cluster::certificates::CA_BUNDLES;
use crate::host::files;
use crate::journal::etcd::backups::{BackupId, ENCRYPTED};
use crate::observe::master::Master;
use crate::operations::etcd::explain;
use crate::ports::fs::Open;
use crate::ports::{Env, S3Access, StoreAccess};
use crate::profile::backup::bucket_and_key;

/// S3 takes parts of 5 MiB or more, and 10,000 of them.
const PART_BYTES: usize = 5 << 20;
/// For a server that stops in the middle of its reply.
const STALL_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Destination {
    env: Env,
    store: Arc<dyn ObjectStore>,
    prefix: Key,
    url: String,
}

pub struct Copy {
    pub id: BackupId,
    pub url: String,
    pub size: u64,
}

impl Destination {
    pub fn configured(master: &Master) -> Option<Result<Self, String>> {
        Some(Self::open(master, master.settings.backup.copy_to.as_ref()?))
    }

    /// `url` is a directory, or `s3://BUCKET/PREFIX`.
    pub fn open(master: &Master, url: &str) -> Result<Self, String> {
        let env = master.env;
        let (access, prefix) = match bucket_and_key(url) {
            Some((bucket, prefix)) => {
                (StoreAccess::S3(s3_access(master, bucket)?), Key::parse(prefix).map_err(explain)?)
            }
            // It is never created, since its file system may only be unmounted.
            None if !env.fs.is_dir(url.as_ref()) => return Err(format!("{url} is no directory")),
            None => (StoreAccess::Directory(url.into()), Key::default()),
        };
        let store = env.clients.for_store(&access).map_err(explain)?;
        Ok(Self { env, store, prefix, url: url.trim_end_matches('/').into() })
    }

    fn key(&self, name: &str) -> Key {
        Key::from_iter(self.prefix.parts().chain([name.into()]))
    }

    fn fail(&self, error: object_store::Error) -> String {
        let text = match &error {
            object_store::Error::NotFound { path, .. } => format!("it has no {path}"),
            _ => crate::cause::root(&error),
        };
        // A server's error is an XML document, of which the message is for people.
        let message = text.split_once("<Message>").and_then(|(_, rest)| rest.split_once('<'));
        format!("{}: {}", self.url, message.map_or(&*text, |(message, _)| message))
    }

    /// Oldest first.
    pub async fn list(&self) -> Result<Vec<Copy>, String> {
        let listing =
            timeout(STALL_TIMEOUT, self.store.list_with_delimiter(Some(&self.prefix))).await;
        let listing = listing.map_err(|_| format!("{} does not answer", self.url))?;
        let copy = |object: &object_store::ObjectMeta| {
            let name = object.location.filename()?;
            let id = BackupId::parse(name.strip_suffix(ENCRYPTED)?)?;
            Some(Copy { id, url: format!("{}/{name}", self.url), size: object.size })
        };
        let mut copies =
            Vec::from_iter(listing.map_err(|it| self.fail(it))?.objects.iter().filter_map(copy));
        copies.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(copies)
    }

    /// Returns the copy's URL. It appears only once it is whole.
    pub async fn upload(
        &self,
        id: &BackupId,
        archive: &Path,
        recipients: &[Box<dyn age::Recipient>],
    ) -> Result<String, String> {
        if recipients.is_empty() {
            return Err(
                "a copy is always encrypted, so backup.copyTo needs backup.recipients".into()
            );
        }
        let encryptor =
            age::Encryptor::with_recipients(recipients.iter().map(|it| &**it)).map_err(explain)?;
        let name = format!("{id}{ENCRYPTED}");
        let mut upload =
            self.store.put_multipart(&self.key(&name)).await.map_err(|it| self.fail(it))?;
        let sent = self.send(&mut *upload, archive, encryptor).await;
        if sent.is_err() {
            let _ = upload.abort().await;
        }
        sent.map(|()| format!("{}/{name}", self.url))
    }

    async fn send(
        &self,
        upload: &mut dyn MultipartUpload,
        archive: &Path,
        encryptor: age::Encryptor,
    ) -> Result<(), String> {
        let unreadable = |error: io::Error| format!("{}: {error}", archive.display());
        let mut file = self.env.fs.open(archive, Open::Read).map_err(unreadable)?;
        let (pending, mut block) = (RefCell::new(Vec::new()), vec![0; 1 << 18]);
        let mut encrypted = encryptor.wrap_output(Pending(&pending)).map_err(unreadable)?;
        while let count @ 1.. = file.read(&mut block).map_err(unreadable)? {
            encrypted.write_all(&block[..count]).map_err(unreadable)?;
            // Some servers want every part but the last to have one size.
            if pending.borrow().len() > PART_BYTES {
                let part = Vec::from_iter(pending.borrow_mut().drain(..PART_BYTES));
                upload.put_part(part.into()).await.map_err(|it| self.fail(it))?;
            }
        }
        encrypted.finish().map_err(unreadable)?;
        upload.put_part(pending.take().into()).await.map_err(|it| self.fail(it))?;
        upload.complete().await.map(drop).map_err(|it| self.fail(it))
    }

    /// Keeps this master's newest `keep` copies.
    pub async fn prune(&self, newest: &BackupId, keep: usize) -> Result<(), String> {
        let copies = self.list().await?;
        for id in newest.surplus(copies.iter().map(|it| &it.id), keep) {
            self.store
                .delete(&self.key(&format!("{id}{ENCRYPTED}")))
                .await
                .map_err(|it| self.fail(it))?;
        }
        Ok(())
    }

    /// `has_room` is asked about the size first.
    pub async fn download(
        &self,
        name: &str,
        to: &Path,
        has_room: impl FnOnce(u64) -> Result<(), String>,
    ) -> Result<(), String> {
        let object = self.store.get(&self.key(name)).await.map_err(|it| self.fail(it))?;
        has_room(object.meta.size)?;
        let unwritable = |error: io::Error| format!("cannot write {}: {error}", to.display());
        let (mut file, mut parts) =
            (files::create_fresh(self.env.fs, to).map_err(unwritable)?, object.into_stream());
        let stalled = |_| format!("{} has stopped sending", self.url);
        while let Some(part) = timeout(STALL_TIMEOUT, parts.next()).await.map_err(stalled)? {
            file.write_all(&part.map_err(|it| self.fail(it))?).map_err(unwritable)?;
        }
        Ok(())
    }
}

fn s3_access(master: &Master, bucket: &str) -> Result<S3Access, String> {
    let (fs, settings) = (master.env.fs, master.settings.backup.s3.clone());
    let path =
        settings.credentials.ok_or("S3 needs backup.s3.credentials, a file with its keys")?;
    let text = files::read(fs, &path).map_err(explain)?;
    let Credentials { key_id, secret, token } =
        Credentials::parse(&text).map_err(|reason| format!("{}: {reason}", path.display()))?;
    Ok(S3Access {
        bucket: bucket.into(),
        endpoint: settings.endpoint,
        region: settings.region.unwrap_or("us-east-1".into()),
        key_id,
        secret,
        token,
        ca: settings
            .ca
            .or_else(|| CA_BUNDLES.into_iter().map(PathBuf::from).find(|it| fs.is_file(it))),
    })
}

/// What has been encrypted and not yet sent.
struct Pending<'a>(&'a RefCell<Vec<u8>>);

impl Write for Pending<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.borrow_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
