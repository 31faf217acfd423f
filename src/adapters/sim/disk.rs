//! A file system that keeps no more through a power cut than POSIX promises.
//!
//! A file's content lasts once the file is synced, and its name once its directory is. Of what was
//! not synced, any part may last.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{ErrorKind, Result};
use std::path::{Component, Path, PathBuf};

use jiff::Timestamp;

use crate::ports::fs::{Kind, Lock, Metadata};

const ROOT: usize = 0;
const BLOCK: usize = 4096;

type Entries = BTreeMap<OsString, usize>;

#[derive(Default)]
pub struct Inode {
    pub is_directory: bool,
    /// It is under /run, which is never full and is empty after a boot.
    in_memory: bool,
    pub content: Vec<u8>,
    /// The content at the last sync, if it has changed since.
    synced: Option<Vec<u8>>,
    allocated: usize,
    entries: Entries,
    /// The entries at the last sync, and then before each later change.
    earlier_entries: Vec<Entries>,
    pub mode: u32,
    pub owner: (u32, u32),
    pub attributes: BTreeMap<OsString, Vec<u8>>,
    modified: Timestamp,
    changed: Timestamp,
}

/// A `flock`.
struct Held {
    inode: usize,
    program: usize,
    open_file: u64,
    is_shared: bool,
}

pub struct Disk {
    pub inodes: Vec<Inode>,
    pub is_full: bool,
    /// The time that a change gets.
    pub now: Timestamp,
    locks: Vec<Held>,
}

impl Default for Disk {
    fn default() -> Self {
        let root = Inode { is_directory: true, mode: 0o755, ..Inode::default() };
        Self { inodes: vec![root], is_full: false, now: Timestamp::UNIX_EPOCH, locks: Vec::new() }
    }
}

/// A container's mounts have the same paths as on the host.
fn on_host(path: &Path) -> impl Iterator<Item = &OsStr> {
    let names = path.components().filter(|part| matches!(part, Component::Normal(_)));
    let is_in_container = path.as_os_str().as_encoded_bytes().starts_with(b"/proc/");
    names.map(Component::as_os_str).skip(if is_in_container { 3 } else { 0 })
}

impl Disk {
    pub fn find(&self, path: &Path) -> Result<usize> {
        let mut is_special = path.as_os_str().as_encoded_bytes().starts_with(b"/proc/");
        let found = on_host(path).try_fold(ROOT, |at, name| {
            is_special = false;
            match &self.inodes[at] {
                Inode { is_directory: false, .. } => Err(ErrorKind::NotADirectory),
                directory => directory.entries.get(name).copied().ok_or(ErrorKind::NotFound),
            }
        })?;
        if is_special { Err(ErrorKind::NotFound.into()) } else { Ok(found) }
    }

    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        String::from_utf8(self.inodes[self.find(path.as_ref()).ok()?].content.clone()).ok()
    }

    pub fn list(&self, path: &Path) -> Result<Vec<PathBuf>> {
        match &self.inodes[self.find(path)?] {
            Inode { is_directory: false, .. } => Err(ErrorKind::NotADirectory.into()),
            directory => Ok(directory.entries.keys().map(|name| path.join(name)).collect()),
        }
    }

    /// Whether any power cut would leave the file as it is now.
    pub fn is_durable(&self, path: &Path) -> bool {
        let found = on_host(path).try_fold(ROOT, |at, name| {
            let Inode { entries, earlier_entries, .. } = &self.inodes[at];
            let inode = entries.get(name)?;
            earlier_entries.iter().all(|old| old.get(name) == Some(inode)).then_some(*inode)
        });
        found.is_some_and(|inode| self.inodes[inode].synced.is_none())
    }

    pub fn metadata(&self, inode: usize) -> Metadata {
        let Inode { is_directory, ref content, mode, owner: (uid, gid), modified, changed, .. } =
            self.inodes[inode];
        let kind = if is_directory { Kind::Directory } else { Kind::File };
        Metadata {
            kind,
            len: content.len() as u64,
            mode,
            uid,
            gid,
            links: 1,
            device: 1,
            modified,
            changed,
        }
    }

    fn parent<'a>(&self, path: &'a Path) -> Result<(usize, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::AlreadyExists)?;
        let parent = self.find(parent)?;
        if self.inodes[parent].is_directory {
            Ok((parent, name))
        } else {
            Err(ErrorKind::NotADirectory.into())
        }
    }

    fn change_entries(&mut self, directory: usize, change: impl FnOnce(&mut Entries)) {
        let directory = &mut self.inodes[directory];
        directory.earlier_entries.push(directory.entries.clone());
        (directory.modified, directory.changed) = (self.now, self.now);
        change(&mut directory.entries);
    }

    pub fn create(&mut self, path: &Path, is_directory: bool, mode: u32) -> Result<usize> {
        let ((parent, name), in_memory) = (self.parent(path)?, path.starts_with("/run"));
        if self.inodes[parent].entries.contains_key(name) {
            return Err(ErrorKind::AlreadyExists.into());
        } else if is_directory && self.is_full && !in_memory {
            return Err(ErrorKind::StorageFull.into());
        }
        let (inode, modified, changed) = (self.inodes.len(), self.now, self.now);
        self.inodes.push(Inode {
            is_directory,
            in_memory,
            mode,
            modified,
            changed,
            ..Inode::default()
        });
        self.change_entries(parent, |entries| _ = entries.insert(name.into(), inode));
        Ok(inode)
    }

    pub fn rename(&mut self, from: &Path, to: &Path) -> Result<()> {
        let inode = self.find(from)?;
        let ((source, old), (target, new)) = (self.parent(from)?, self.parent(to)?);
        self.change_entries(source, |entries| _ = entries.remove(old));
        self.inodes[target].entries.insert(new.into(), inode);
        self.inodes[inode].changed = self.now;
        if source != target {
            // A journalling file system never keeps half of a rename.
            [source, target].into_iter().for_each(|directory| self.sync(directory));
        }
        Ok(())
    }

    /// `is_directory` is what the caller expects, and `None` takes a directory with all that is in it.
    pub fn remove(&mut self, path: &Path, is_directory: Option<bool>) -> Result<()> {
        let (inode, (parent, name)) = (&self.inodes[self.find(path)?], self.parent(path)?);
        match (is_directory, inode.is_directory) {
            (Some(false), true) => return Err(ErrorKind::IsADirectory.into()),
            (Some(true) | None, false) => return Err(ErrorKind::NotADirectory.into()),
            (Some(true), true) if !inode.entries.is_empty() => {
                return Err(ErrorKind::DirectoryNotEmpty.into());
            }
            _ => self.change_entries(parent, |entries| _ = entries.remove(name)),
        }
        Ok(())
    }

    pub fn allocate(&mut self, inode: usize, end: usize) -> Result<()> {
        let file = &mut self.inodes[inode];
        if end > file.allocated && self.is_full && !file.in_memory {
            return Err(ErrorKind::StorageFull.into());
        }
        file.allocated = file.allocated.max(end.next_multiple_of(BLOCK));
        Ok(())
    }

    fn change_content(&mut self, inode: usize) -> &mut Vec<u8> {
        let file = &mut self.inodes[inode];
        file.synced.get_or_insert_with(|| file.content.clone());
        (file.modified, file.changed) = (self.now, self.now);
        &mut file.content
    }

    pub fn write(&mut self, inode: usize, at: usize, bytes: &[u8]) -> Result<()> {
        let end = at + bytes.len();
        self.allocate(inode, end)?;
        let content = self.change_content(inode);
        content.resize(content.len().max(end), 0);
        content[at..end].copy_from_slice(bytes);
        Ok(())
    }

    pub fn set_len(&mut self, inode: usize, length: usize) {
        self.inodes[inode].allocated = length.next_multiple_of(BLOCK);
        if self.inodes[inode].content.len() != length {
            self.change_content(inode).resize(length, 0);
        }
    }

    pub fn sync(&mut self, inode: usize) {
        (self.inodes[inode].synced, self.inodes[inode].earlier_entries) = (None, Vec::new());
    }

    /// Writes a file as another program would, with its directories, and keeps it through any power cut.
    pub fn install(&mut self, path: impl AsRef<Path>, content: &str) {
        let inode = self.install_inode(path.as_ref(), false);
        *self.change_content(inode) = content.into();
        self.sync(inode);
    }

    pub fn install_directory(&mut self, path: impl AsRef<Path>) {
        self.install_inode(path.as_ref(), true);
    }

    fn install_inode(&mut self, path: &Path, is_directory: bool) -> usize {
        self.find(path).unwrap_or_else(|_| {
            let parent = self.install_inode(path.parent().unwrap(), true);
            let was_full = std::mem::take(&mut self.is_full);
            let inode = self.create(path, is_directory, 0o755).unwrap();
            self.is_full = was_full;
            self.sync(parent);
            inode
        })
    }

    pub fn lock(&mut self, inode: usize, program: usize, open_file: u64, how: Lock) -> bool {
        let is_shared = how == Lock::Shared;
        let mut others =
            self.locks.iter().filter(|it| it.inode == inode && it.open_file != open_file);
        let is_free = others.all(|other| other.is_shared && is_shared);
        assert!(is_free || how != Lock::Wait, "a lock that is waited for is held across an await");
        self.locks.extend(is_free.then_some(Held { inode, program, open_file, is_shared }));
        is_free
    }

    pub fn close(&mut self, open_file: u64) {
        self.locks.retain(|held| held.open_file != open_file);
    }

    pub fn close_all(&mut self, program: usize) {
        self.locks.retain(|held| held.program != program);
    }

    /// With no `rng`, it is shut down in order, and loses only /run.
    pub fn power_off(&mut self, mut rng: Option<&mut fastrand::Rng>) {
        for inode in &mut self.inodes {
            let (synced, mut earlier) =
                (inode.synced.take(), std::mem::take(&mut inode.earlier_entries));
            let Some(rng) = rng.as_mut() else { continue };
            let kept = rng.usize(..=earlier.len());
            if kept < earlier.len() {
                inode.entries = earlier.swap_remove(kept);
            }
            if let Some(synced) = synced {
                inode.content = torn(synced, std::mem::take(&mut inode.content), rng);
            }
        }
        self.inodes[ROOT].entries.remove(OsStr::new("run"));
        self.install_directory("/run");
    }
}

/// What is left of a file that was being written.
fn torn(synced: Vec<u8>, mut written: Vec<u8>, rng: &mut fastrand::Rng) -> Vec<u8> {
    let same = synced.iter().zip(&written).take_while(|(old, new)| old == new).count();
    let reached = rng.usize(same..=written.len());
    match rng.u8(..4) {
        0 => return synced,
        1 => written.truncate(reached),
        // The new length has lasted, and not all of the data.
        2 => written[reached..].fill(0),
        _ => {}
    }
    written
}
