//! Planning the files and directories that go with a manifest.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Error;
use super::mask::harmless;
use crate::change::{Body, Component, SideFile};

/// Text that marks a file as secret, whether or not the change says so.
const SECRET_MARKERS: [&str; 7] = [
    "private key",
    "encryptionconfig",
    "client-key-data",
    "token:",
    "password",
    "secret:",
    "secret =",
];

/// The host's files, as far as planning needs them. Errors are messages for the operator.
pub trait Disk: Send + Sync {
    /// Resolves the symlinks in a side file's path. Fails if a side file is not allowed there.
    fn resolve_allowed(&self, path: &Path) -> Result<PathBuf, String>;
    /// Resolves the symlinks in any path.
    fn resolve(&self, path: &Path) -> Result<PathBuf, String>;
    /// Whether a path is under `sideFiles`, even if no side file may take its place.
    fn is_in_allowed_directory(&self, real: &Path) -> bool;
    fn read_entry(&self, path: &Path) -> Result<Option<FileEntry>, String>;
    fn is_link(&self, path: &Path) -> bool;
    fn children(&self, directory: &Path) -> Vec<PathBuf>;
    /// The time since a file was written.
    fn age(&self, path: &Path) -> Option<Duration>;
    /// The ids for `USER` or `USER:GROUP`.
    fn owner(&self, name: &str) -> Result<(u32, Option<u32>), String>;
}

#[derive(Debug, Clone, PartialEq)]
pub struct FileEntry {
    /// `None` for a directory.
    pub content: Option<Vec<u8>>,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

/// A file or directory as journals record it. It is a stored format (`docs/developers/formats.md`).
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredEntry {
    /// `None` for a directory.
    pub digest: Option<String>,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

impl StoredEntry {
    pub fn of(&FileEntry { ref content, mode, uid, gid }: &FileEntry) -> Self {
        Self { digest: content.as_deref().map(crate::sha256), mode, uid, gid }
    }
}

/// One path before and after a run. `None` means that it does not exist.
#[derive(Debug, Clone, PartialEq)]
pub struct SideEdit {
    pub path: PathBuf,
    pub before: Option<FileEntry>,
    pub after: Option<FileEntry>,
    pub secret: bool,
    pub readers: BTreeSet<Component>,
}

impl FileEntry {
    pub fn is_directory(&self) -> bool {
        self.content.is_none()
    }

    fn is_private(&self) -> bool {
        self.mode & 0o004 == 0
    }

    pub fn is_harmless(&self) -> bool {
        self.content.as_deref().is_none_or(harmless::file)
    }

    /// Whether other users cannot read it, and it is not known to be free of secrets.
    fn may_be_private_secret(&self) -> bool {
        self.is_private() && (self.is_directory() || !self.is_harmless())
    }

    fn looks_secret(&self) -> bool {
        str::from_utf8(self.content.as_deref().unwrap_or_default()).map_or(true, looks_secret)
    }
}

/// A text file's content, through any link. `None` if it does not exist.
pub fn read_text(disk: &dyn Disk, path: &Path) -> Result<Option<String>, String> {
    let Some(entry) = disk.read_entry(&disk.resolve(path)?)? else { return Ok(None) };
    let content = entry.content.ok_or("it is a directory")?;
    crate::yaml::decode(content).map(Some).map_err(|error| error.to_string())
}

pub fn looks_secret(text: &str) -> bool {
    let lower = text.to_lowercase();
    SECRET_MARKERS.iter().any(|mark| lower.contains(mark)) && !harmless::file(text.as_bytes())
}

/// The side files of one plan, including those that already have the wanted content.
pub struct SideFilePlan<'a> {
    disk: &'a dyn Disk,
    wanted: BTreeMap<PathBuf, SideEdit>,
}

impl<'a> SideFilePlan<'a> {
    pub fn new(disk: &'a dyn Disk) -> Self {
        Self { disk, wanted: BTreeMap::new() }
    }

    /// `user` is the uid that the reading component runs as.
    pub fn want(
        &mut self,
        (reader, user): (Component, u32),
        path: &Path,
        file: Option<&SideFile>,
    ) -> Result<(), Error> {
        let refuse = |reason| Error::SideFile { path: path.into(), reason };
        if file.is_none() && self.disk.is_link(path) {
            return Err(refuse(
                "it is a link; name the file that it leads to, or remove it by hand".into(),
            ));
        }
        let path = self.disk.resolve_allowed(path).map_err(refuse)?;
        let before = self.disk.read_entry(&path).map_err(refuse)?;
        let (after, secret) = match file {
            Some(file) => self
                .entry(file, before.as_ref(), user)
                .map(|(new, secret)| (Some(new), secret))
                .map_err(refuse)?,
            None => (None, false),
        };
        let secret = secret
            || before.as_ref().is_some_and(|old| old.may_be_private_secret() || old.looks_secret());
        let edit = SideEdit { path: path.clone(), before, after, secret, readers: [reader].into() };
        let known = self.wanted.entry(path).or_insert_with(|| edit.clone());
        if known.after != edit.after {
            let advice = "where its readers run as different users, state `mode` and `owner`";
            return Err(refuse(format!(
                "the change defines it twice, with a different content, mode or owner; {advice}"
            )));
        }
        known.readers.insert(reader);
        known.secret |= secret;
        Ok(())
    }

    /// Plans a file in which only some settings are edited. A service's own files are masked line
    /// by line when they are shown, so they do not count as secret.
    pub fn put_edited(
        &mut self,
        path: PathBuf,
        after: Option<FileEntry>,
        readers: BTreeSet<Component>,
        is_service_file: bool,
    ) -> Result<(), Error> {
        let before = self.disk.read_entry(&path);
        let before = before.map_err(|reason| Error::SideFile { path: path.clone(), reason })?;
        let is_secret = |entry: &FileEntry| entry.may_be_private_secret() || entry.looks_secret();
        let secret = !is_service_file && before.iter().chain(&after).any(is_secret);
        self.put(SideEdit { path, before, after, secret, readers });
        Ok(())
    }

    /// The content, mode and owner that `file` will have, and whether it is treated as a secret.
    fn entry(
        &self,
        file: &SideFile,
        old: Option<&FileEntry>,
        user: u32,
    ) -> Result<(FileEntry, bool), String> {
        let (content, private) = content(&file.body, self.disk)?;
        // With the default mode, only its owner can read it.
        let first_owner = if file.mode.is_none() { user } else { 0 };
        let (uid, gid) = old.map_or((first_owner, 0), |old| (old.uid, old.gid));
        let owner = file.owner.as_deref().map(|name| self.disk.owner(name)).transpose()?;
        let (uid, gid) = owner.map_or((uid, gid), |(uid, group)| (uid, group.unwrap_or(gid)));
        let mut new = FileEntry { content, mode: 0, uid, gid };
        let secret = file.secret || private || new.looks_secret();
        new.mode = match (file.mode, old) {
            (_, Some(old)) if old.is_directory() != new.is_directory() => {
                return Err(format!(
                    "it is a {} now",
                    if old.is_directory() { "directory" } else { "file" }
                ));
            }
            (Some(mode), _) => mode,
            (None, Some(old)) if file.secret || secret && old.content != new.content => {
                old.mode & !0o007
            }
            (None, Some(old)) => old.mode,
            (None, None) if !new.is_directory() => 0o600,
            (None, None) if secret => 0o700,
            (None, None) => 0o755,
        };
        Ok((new, secret))
    }

    pub fn get(&self, path: &Path) -> Option<&SideEdit> {
        self.wanted.get(path)
    }

    pub fn contains(&self, path: &Path) -> bool {
        self.wanted.contains_key(path)
    }

    /// What is planned for a path, if anything is.
    pub fn after(&self, path: &Path) -> Option<Option<&FileEntry>> {
        Some(self.wanted.get(path)?.after.as_ref())
    }

    pub fn put(&mut self, edit: SideEdit) {
        self.wanted.insert(edit.path.clone(), edit);
    }

    pub fn has_file_under(&self, directory: &Path) -> bool {
        self.wanted.values().any(|edit| edit.after.is_some() && edit.path.starts_with(directory))
    }

    /// Whether something will be in a directory.
    pub fn is_in_use(&self, directory: &Path) -> bool {
        self.remaining_child(directory).is_some() || self.has_file_under(directory)
    }

    /// Adds the directories that the files need, and refuses to remove one that is not empty.
    pub fn complete(&mut self) -> Result<(), Error> {
        for edit in self.wanted.clone().into_values() {
            let refuse = |reason| Error::SideFile { path: edit.path.clone(), reason };
            if edit.after.is_none() {
                if let Some(child) = self.remaining_child(&edit.path) {
                    return Err(refuse(format!("it still holds {}", child.display())));
                }
                continue;
            }
            for parent in edit.path.ancestors().skip(1) {
                if !self.wanted.contains_key(parent)
                    && self.disk.read_entry(parent).map_err(refuse)?.is_some()
                {
                    break;
                }
                let made = self.wanted.entry(parent.into()).or_insert_with(|| SideEdit {
                    path: parent.into(),
                    before: None,
                    after: Some(FileEntry { content: None, mode: 0o755, uid: 0, gid: 0 }),
                    secret: false,
                    readers: BTreeSet::new(),
                });
                if !made.after.as_ref().is_some_and(FileEntry::is_directory) {
                    return Err(refuse(format!("{} would not be a directory", parent.display())));
                }
                made.readers.extend(&edit.readers);
            }
        }
        Ok(())
    }

    /// Plans the reverse of `done`. Returns messages about the directories that cannot be removed.
    pub fn reverse(&mut self, done: &[SideEdit]) -> Result<Vec<String>, Error> {
        let mut kept = Vec::new();
        for edit in done.iter().rev() {
            let refuse = |reason| Error::SideFile { path: edit.path.clone(), reason };
            let (path, now) =
                (edit.path.display(), self.disk.read_entry(&edit.path).map_err(refuse)?);
            let made_here =
                edit.before.is_none() && now.as_ref().is_some_and(FileEntry::is_directory);
            if now == edit.before {
                continue;
            } else if made_here && self.remaining_child(&edit.path).is_some() {
                kept.push(format!("{path} stays, since it is not empty"));
                continue;
            } else if !made_here && now != edit.after {
                return Err(Error::Irreversible(format!(
                    "{path} has been changed again since; revert that change first"
                )));
            }
            let reverse = SideEdit { before: now, after: edit.before.clone(), ..edit.clone() };
            self.wanted.insert(edit.path.clone(), reverse);
        }
        Ok(kept)
    }

    fn remaining_child(&self, directory: &Path) -> Option<PathBuf> {
        let stays =
            |child: &PathBuf| self.wanted.get(child).is_none_or(|edit| edit.after.is_some());
        self.disk.children(directory).into_iter().find(stays)
    }

    pub fn all(&self) -> impl Iterator<Item = &SideEdit> {
        self.wanted.values()
    }

    /// Each directory comes before what is in it.
    pub fn edits(&self) -> Vec<SideEdit> {
        self.wanted.values().filter(|edit| edit.before != edit.after).cloned().collect()
    }
}

/// A side file's content on this master, and whether it is built from a private file.
pub fn content(body: &Body, disk: &dyn Disk) -> Result<(Option<Vec<u8>>, bool), String> {
    Ok(match body {
        Body::Directory => (None, false),
        Body::Content(text) => (Some(text.clone().into_bytes()), false),
        Body::Template(text, keys) => {
            let fill = |text: String, (placeholder, path): (&String, &PathBuf)| {
                key(path, disk).map(|key| text.replace(placeholder, &key))
            };
            (Some(keys.iter().try_fold(text.clone(), fill)?.into_bytes()), true)
        }
        Body::Source(path) => {
            let source = disk.read_entry(path)?.filter(|source| !source.is_directory());
            let source = source
                .ok_or(format!("its source, {}, is not a file on this master", path.display()))?;
            (source.content.clone(), source.may_be_private_secret())
        }
    })
}

/// Reads a key file. The key must be one word, so that it cannot break the syntax of the file that
/// it goes into and end up in a parser's error.
fn key(path: &Path, disk: &dyn Disk) -> Result<String, String> {
    let wrong = |what: &str| format!("its key, {}, {what}", path.display());
    let file = disk.read_entry(path)?.filter(|file| !file.is_directory());
    let file = file.ok_or_else(|| wrong("is not a file on this master"))?;
    let key = file.content.as_deref().unwrap_or_default().trim_ascii();
    if !file.is_private() {
        Err(wrong("can be read by every user; chmod it to 0600"))
    } else if key.is_empty()
        || !key.iter().all(|c| c.is_ascii_alphanumeric() || b"+/=_.-".contains(c))
    {
        Err(wrong("must be one line of base64 or hex"))
    } else {
        Ok(String::from_utf8_lossy(key).into())
    }
}
