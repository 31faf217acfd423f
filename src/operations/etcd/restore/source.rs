//! Finding the backup that the operator names, and unpacking it.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use age::DecryptError;

use crate::checks::health::format_size;
use crate::checks::snapshot_space::HEADROOM;
use crate::host::{eviction, files};
use crate::journal::etcd::backups::{self, BackupId, ENCRYPTED, PROVEN, UNPROVEN};
use crate::observe::master::Master;
use crate::operations::etcd::backup::archive::{self, Contents, ReadError};
use crate::operations::etcd::backup::copies::Destination;
use crate::operations::etcd::explain;
use crate::operations::etcd::keys::Keys;
use crate::operations::etcd::scratch::Scratch;
use crate::ports::Fs;
use crate::ports::fs::Open;

/// A plain snapshot is a bbolt database, which has this number at this offset.
const BOLT_MAGIC: (usize, [u8; 4]) = (16, 0xED0C_DAED_u32.to_le_bytes());
const AGE_HEADER: &[u8] = b"age-encryption.org/";

type Identities = Vec<Box<dyn age::Identity + Send + Sync>>;

/// One name for a backup, whether it is given as an id, a path or a URL.
pub fn name(given: &str) -> String {
    let file = given.rsplit('/').next().unwrap_or(given);
    let id = [ENCRYPTED, PROVEN, UNPROVEN].into_iter().find_map(|suffix| file.strip_suffix(suffix));
    BackupId::parse(id.unwrap_or(file)).map_or_else(|| given.into(), |id| id.to_string())
}

/// Leaves the snapshot in `scratch`, and returns the rest, unless the file is a plain snapshot.
/// `identity` is a file with the private key for a copy.
pub async fn unpack(
    master: &Master,
    keys: &Keys,
    given: &str,
    identity: Option<&Path>,
    scratch: &Scratch,
) -> Result<Option<Contents>, String> {
    let (fs, download) = (master.env.fs, scratch.folder.join("download"));
    let identities = identity.map(|path| read_identities(fs, path)).transpose()?;
    let has_room = |size| require_room(fs, &scratch.folder, size);
    let path = match locate(master, given)? {
        Place::File(path) => {
            has_room(fs.metadata(&path).map_err(|error| error.to_string())?.len)?;
            path
        }
        Place::Copy(..) if identities.is_none() => return Err(NEEDS_IDENTITY.into()),
        Place::Copy(destination, name) => {
            destination.download(&name, &download, has_room).await.map(|()| download.clone())?
        }
    };
    let (keys, snapshot) = (keys.clone(), scratch.snapshot());
    let contents =
        master.env.exec.off_thread(move || read(fs, &path, identities, &keys, &snapshot)).await?;
    files::remove(fs, &download).map_err(explain).map(|()| contents)
}

/// No step holds more than two copies of the database.
pub fn require_room(fs: &dyn Fs, folder: &Path, database: u64) -> Result<(), String> {
    let (needed, show) = (database * 2 + HEADROOM, |bytes: u64| format_size(bytes.cast_signed()));
    match eviction::space(fs, folder) {
        Some([free, _]) if free < needed => Err(format!(
            "a restore needs {} beside the old data, and etcd's disk has {} free",
            show(needed),
            show(free)
        )),
        _ => Ok(()),
    }
}

const NEEDS_IDENTITY: &str = "it is encrypted; pass --identity FILE, with its private key";

enum Place {
    File(PathBuf),
    Copy(Destination, String),
}

fn locate(master: &Master, given: &str) -> Result<Place, String> {
    let (fs, directory) = (master.env.fs, master.settings.backup_directory());
    if let Some((folder, name)) = given.rsplit_once('/').filter(|_| given.starts_with("s3://")) {
        return Ok(Place::Copy(Destination::open(master, folder)?, name.into()));
    } else if fs.is_file(given.as_ref()) {
        return Ok(Place::File(given.into()));
    }
    let unknown = "there is no such file or backup; see `quorate etcd backups`";
    let id = BackupId::parse(&name(given)).filter(|_| !given.contains('/')).ok_or(unknown)?;
    match backups::list(fs, &directory).map_err(explain)?.into_iter().find(|it| it.id == id) {
        Some(local) => Ok(Place::File(local.path)),
        None => Ok(Place::Copy(
            Destination::configured(master).ok_or(unknown)??,
            format!("{id}{ENCRYPTED}"),
        )),
    }
}

/// The error never quotes the file.
fn read_identities(fs: &dyn Fs, path: &Path) -> Result<Identities, String> {
    let text = files::read(fs, path).map_err(explain)?;
    let lines =
        Vec::from_iter(text.trim_start_matches('\u{feff}').lines().map(str::trim)).join("\n");
    let file = age::IdentityFile::from_buffer(lines.as_bytes()).ok();
    let identities = file.and_then(|it| it.into_identities().ok()).filter(|it| !it.is_empty());
    identities.ok_or(format!(
        "{} must have a private key from age-keygen: AGE-SECRET-KEY-...",
        path.display()
    ))
}

fn read(
    fs: &dyn Fs,
    path: &Path,
    identities: Option<Identities>,
    keys: &Keys,
    snapshot: &Path,
) -> Result<Option<Contents>, String> {
    let mut file = BufReader::new(fs.open(path, Open::Read).map_err(|error| error.to_string())?);
    let mut snapshot =
        files::create_fresh(fs, snapshot).map_err(ReadError::Write).map_err(explain)?;
    let start = file.fill_buf().map_err(|error| error.to_string())?;
    if start.get(BOLT_MAGIC.0..).is_some_and(|it| it.starts_with(&BOLT_MAGIC.1)) {
        return std::io::copy(&mut file, &mut snapshot)
            .map(|_| None)
            .map_err(|error| error.to_string());
    } else if !start.starts_with(AGE_HEADER) {
        return archive::read(file, keys, snapshot).map(Some).map_err(explain);
    }
    let identities = identities.ok_or(NEEDS_IDENTITY)?;
    let identities = identities.iter().map(|it| &**it as &dyn age::Identity);
    let plain = age::Decryptor::new_buffered(file).and_then(|it| it.decrypt(identities));
    let plain = plain.map_err(|error| match error {
        DecryptError::NoMatchingKeys => "it was not encrypted to the key in --identity".into(),
        DecryptError::Io(error) => explain(ReadError::from(error)),
        _ => explain(ReadError::Damaged("its encryption header cannot be read".into())),
    })?;
    archive::read(plain, keys, snapshot).map(Some).map_err(|error| match error {
        ReadError::Damaged(_) => "it is truncated or damaged, and does not decrypt".into(),
        other => explain(other),
    })
}
