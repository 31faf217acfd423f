//! A backup's file: a plain tar archive. It is a stored format (`docs/developers/formats.md`).

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tar::{Archive, Builder, EntryType, Header};

use crate::cluster::etcd::Peer;
use crate::operations::etcd::keys::Keys;
use crate::plan::FileEntry;
use crate::ports::fs::File;

pub const FORMAT: u32 = 1;
const DESCRIPTION: &str = "backup.json";
/// The host's files are under this folder, at their own paths.
const FILES: &str = "files";
const SUMS: &str = "SHA256SUMS";
const SNAPSHOT: &str = "snapshot.db";
const SEAL: &str = "seal.json";
const PURPOSE: &str = "backup";
/// For all but the snapshot, since the rest is read into memory.
pub const MAX_FILE_BYTES: u64 = 48 << 20;
/// etcd ends a snapshot with the SHA-256 of the rest.
const DIGEST_BYTES: usize = 32;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Description {
    pub format: u32,
    pub id: String,
    pub node: String,
    pub at: Timestamp,
    pub key_ids: Vec<String>,
    pub cluster_id: u64,
    pub etcd_version: String,
    /// The snapshot has at least this revision, at which etcd had `keys` keys.
    pub revision: i64,
    pub keys: i64,
    pub members: Vec<Peer>,
    pub encryption_file: Option<PathBuf>,
}

/// All that a backup has beside its snapshot.
pub struct Contents {
    pub description: Description,
    /// By their paths on the host.
    pub files: BTreeMap<PathBuf, FileEntry>,
    /// The text of each change in force, by its name. Reading a backup leaves them out.
    pub changes: BTreeMap<String, String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("it is not a backup that quorate took, nor a snapshot of etcd")]
    NotABackup,
    #[error("it has format {0}, from a newer quorate")]
    Newer(u64),
    #[error("it is truncated")]
    Truncated,
    #[error("it is damaged: {0}")]
    Damaged(String),
    #[error("it is a backup of another cluster: it was not taken with this master's key")]
    Foreign,
    #[error("cannot write its snapshot: {0}")]
    Write(io::Error),
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Truncated,
            _ => {
                Self::Damaged(error.to_string().chars().filter(char::is_ascii).take(200).collect())
            }
        }
    }
}

/// Writes the archive. `save` writes the snapshot, of which nothing is held in memory.
pub async fn write(
    file: Box<dyn File>,
    contents: &Contents,
    keys: &Keys,
    save: impl AsyncFnOnce(&mut dyn Write) -> Result<(), String>,
) -> io::Result<Box<dyn File>> {
    let (mut archive, mut sums) = (Builder::new(file), String::new());
    let header = |size: usize, (mode, uid, gid): (u32, u32, u32)| {
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::Regular);
        header.set_size(size as u64);
        header.set_mode(mode);
        header.set_uid(uid.into());
        header.set_gid(gid.into());
        header.set_mtime(contents.description.at.as_second().unsigned_abs());
        header
    };
    let (private, description) =
        ((0o600, 0, 0), format!("{:#}\n", serde_json::json!(contents.description)));
    let files = contents.files.iter().map(|(path, FileEntry { content, mode, uid, gid })| {
        let name = PathBuf::from_iter([FILES.as_ref()].into_iter().chain(path.iter().skip(1)));
        (name, content.as_deref().unwrap_or_default(), (*mode, *uid, *gid))
    });
    let changes = contents
        .changes
        .iter()
        .map(|(name, text)| (format!("changes/{name}.yaml").into(), text.as_bytes(), private));
    for (name, bytes, access) in [(DESCRIPTION.into(), description.as_bytes(), private)]
        .into_iter()
        .chain(files)
        .chain(changes)
    {
        archive.append_data(&mut header(bytes.len(), access), &name, bytes)?;
        sums += &sum_line(&name, bytes);
    }
    archive.append_data(&mut header(sums.len(), private), SUMS, sums.as_bytes())?;

    let tail = {
        let mut header = header(0, private);
        let mut snapshot = WithTail::new(archive.append_writer(&mut header, SNAPSHOT)?);
        save(&mut snapshot).await.map_err(io::Error::other)?;
        snapshot.inner.finish().map(|()| snapshot.tail)?
    };

    let seal =
        serde_json::json!(keys.with_first().sign(PURPOSE, &sealed_text(&sums, &tail))).to_string();
    archive.append_data(&mut header(seal.len(), private), SEAL, seal.as_bytes())?;
    archive.into_inner()
}

/// Reads a whole archive, and writes its snapshot to `snapshot`. The seal covers the snapshot's own
/// checksum, which is left for etcd's tool to check.
pub fn read(reader: impl Read, keys: &Keys, snapshot: impl Write) -> Result<Contents, ReadError> {
    let (mut archive, mut snapshot) = (Archive::new(reader), WithTail::new(snapshot));
    let mut entries = archive.entries()?;
    let (description, first) = read_first(&mut entries)?;
    let (mut sums, mut room) = (sum_line(DESCRIPTION.as_ref(), &first), MAX_FILE_BYTES * 2);
    let (mut files, mut listed, mut seal) = (BTreeMap::new(), None, None);
    for entry in entries {
        let mut entry = entry.map_err(cut_short)?;
        let name = entry.path()?.into_owned();
        if name == Path::new(SNAPSHOT) && snapshot.tail.is_empty() {
            copy_exactly(entry.size(), &mut entry, &mut snapshot)?;
            continue;
        }
        room = room
            .checked_sub(entry.size())
            .ok_or(ReadError::Damaged("its files are too large".into()))?;
        let mut bytes = Vec::new();
        copy_exactly(entry.size(), &mut entry, &mut bytes)?;
        match name.to_str() {
            Some(SUMS) => listed = Some(bytes),
            Some(SEAL) => seal = Some(bytes),
            _ => {
                sums += &sum_line(&name, &bytes);
                let file = FileEntry { content: Some(bytes), mode: 0o600, uid: 0, gid: 0 };
                files.extend(
                    name.strip_prefix(FILES).ok().map(|path| (Path::new("/").join(path), file)),
                );
            }
        }
    }
    // Decryption checks its last part only when that is read.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;

    let seal: Vec<String> =
        serde_json::from_slice(&seal.ok_or(ReadError::Truncated)?).unwrap_or_default();
    let keys = keys.with_first();
    if listed.as_deref() != Some(sums.as_bytes()) {
        Err(ReadError::Damaged("a file in it does not match its checksum".into()))
    } else if keys.has_signed(PURPOSE, &sealed_text(&sums, &snapshot.tail), &seal) {
        Ok(Contents { description, files, changes: BTreeMap::new() })
    } else if keys.ids().iter().any(|id| description.key_ids.contains(id)) {
        Err(ReadError::Damaged("it does not match its seal".into()))
    } else {
        Err(ReadError::Foreign)
    }
}

fn read_first<R: Read>(entries: &mut tar::Entries<R>) -> Result<(Description, Vec<u8>), ReadError> {
    let mut first = match entries.next() {
        Some(Ok(entry))
            if entry.path()? == Path::new(DESCRIPTION) && entry.size() <= MAX_FILE_BYTES =>
        {
            entry
        }
        Some(Err(error)) if error.kind() != io::ErrorKind::Other => return Err(error.into()),
        _ => return Err(ReadError::NotABackup),
    };
    let mut bytes = Vec::new();
    copy_exactly(first.size(), &mut first, &mut bytes)?;
    let unreadable = |_| ReadError::Damaged(format!("its {DESCRIPTION} cannot be read"));
    let value: serde_json::Value = serde_json::from_slice(&bytes).map_err(unreadable)?;
    match value["format"].as_u64() {
        Some(format) if format > FORMAT.into() => Err(ReadError::Newer(format)),
        _ => Ok((serde_json::from_value(value).map_err(unreadable)?, bytes)),
    }
}

/// `tar` has no error kind for an archive that ends between two entries' contents.
fn cut_short(error: io::Error) -> ReadError {
    let text = error.to_string();
    if text.contains("unexpected EOF") || text.contains("entire block") {
        ReadError::Truncated
    } else {
        error.into()
    }
}

/// Unlike `io::copy`, it tells a bad archive from a full disk.
fn copy_exactly(mut size: u64, from: &mut impl Read, to: &mut impl Write) -> Result<(), ReadError> {
    let mut block = vec![0; size.min(1 << 20) as usize];
    while size > 0 {
        let part = &mut block[..size.min(1 << 20) as usize];
        from.read_exact(part)?;
        to.write_all(part).map_err(ReadError::Write)?;
        size -= part.len() as u64;
    }
    Ok(())
}

/// As `sha256sum` writes it.
fn sum_line(name: &Path, bytes: &[u8]) -> String {
    format!("{}  {}\n", crate::sha256(bytes), name.display())
}

fn sealed_text(sums: &str, snapshot_digest: &[u8]) -> String {
    format!("{sums}{}", hex::encode(snapshot_digest))
}

/// Keeps the last bytes that were written.
struct WithTail<W> {
    inner: W,
    tail: Vec<u8>,
}

impl<W> WithTail<W> {
    fn new(inner: W) -> Self {
        Self { inner, tail: Vec::new() }
    }
}

impl<W: Write> Write for WithTail<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        self.tail.extend(&bytes[count.saturating_sub(DIGEST_BYTES)..count]);
        self.tail.drain(..self.tail.len().saturating_sub(DIGEST_BYTES));
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
