//! Files. Nothing here is async, and nothing is on disk before it is synced.

use std::any::Any;
use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use jiff::Timestamp;

pub trait Fs: Send + Sync {
    fn open(&self, path: &Path, how: Open) -> io::Result<Box<dyn File>>;
    fn metadata(&self, path: &Path) -> io::Result<Metadata>;
    /// As `metadata`, without following a last link.
    fn symlink_metadata(&self, path: &Path) -> io::Result<Metadata>;
    /// The paths of the entries, in no order.
    fn read_dir(&self, path: &Path) -> io::Result<Vec<PathBuf>>;
    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf>;
    fn create_dir(&self, path: &Path, mode: u32) -> io::Result<()>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove_file(&self, path: &Path) -> io::Result<()>;
    fn remove_dir(&self, path: &Path) -> io::Result<()>;
    fn remove_dir_all(&self, path: &Path) -> io::Result<()>;
    /// An error unless this process may do that with the path.
    fn access(&self, path: &Path, access: Access) -> io::Result<()>;
    /// Of the file system that the path is on.
    fn space(&self, path: &Path) -> io::Result<Space>;
    /// The user that this process runs as, who owns the files that it creates.
    fn own_uid(&self) -> u32;
    /// Reports on these paths and their entries, from any thread, until the result is dropped. A
    /// path that cannot be watched is left out.
    fn watch(&self, paths: &[PathBuf], on_event: Box<dyn FnMut(Event) + Send>) -> Box<dyn Any>;
}

/// A file that is created has the mode 0600.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Open {
    /// A file or a directory.
    Read,
    /// As `Read`, but a link is refused, and a pipe does not block.
    ReadNoFollow,
    Write,
    /// An existing file keeps its content.
    WriteOrCreate,
    /// Anything that is there already is an error, a link too.
    CreateNew,
}

#[derive(Debug, Clone, Copy)]
pub enum Access {
    Write,
    Execute,
}

/// An open file or directory.
pub trait File: Read + Write + Seek + Send {
    fn metadata(&self) -> io::Result<Metadata>;
    /// Returns once the content would survive a power cut. For a directory, that is its entries.
    fn sync(&self) -> io::Result<()>;
    /// Leaves the position as it is.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    /// As `sync`, for the content and the length alone.
    fn sync_data(&self) -> io::Result<()>;
    /// Also gives back what `allocate` has taken beyond that length.
    fn set_len(&self, length: u64) -> io::Result<()>;
    fn set_owner(&self, uid: u32, gid: u32) -> io::Result<()>;
    fn set_mode(&self, mode: u32) -> io::Result<()>;
    /// Takes the blocks for a range, and leaves the length as it is. On a file system that cannot
    /// promise space, it does nothing.
    fn allocate(&self, from: u64, bytes: u64) -> io::Result<()>;
    /// The extended attributes.
    fn attributes(&self) -> io::Result<Vec<(OsString, Vec<u8>)>>;
    fn set_attribute(&self, name: &OsStr, value: &[u8]) -> io::Result<()>;
    /// `false` if another open file has the lock. It lasts until this one is closed.
    fn lock(&self, how: Lock) -> io::Result<bool>;
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Lock {
    Exclusive,
    Shared,
    /// As `Exclusive`, and blocks until it is free.
    Wait,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    File,
    Directory,
    Link,
    Other,
}

#[derive(Debug, Clone)]
pub struct Metadata {
    pub kind: Kind,
    pub len: u64,
    /// The permission bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub links: u64,
    pub device: u64,
    /// The last write. A copy or a package can bring an older time along.
    pub modified: Timestamp,
    /// The last change of the inode, which nobody can set.
    pub changed: Timestamp,
}

/// In bytes.
#[derive(Debug, Clone, Copy)]
pub struct Space {
    pub free: u64,
    pub size: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    Opened(PathBuf),
    Closed(PathBuf),
    Changed(PathBuf),
    /// Some events may have been dropped.
    Overflow,
}

impl dyn Fs + '_ {
    pub fn exists(&self, path: &Path) -> bool {
        self.metadata(path).is_ok()
    }

    pub fn is_dir(&self, path: &Path) -> bool {
        self.metadata(path).is_ok_and(|found| found.kind == Kind::Directory)
    }

    pub fn is_file(&self, path: &Path) -> bool {
        self.metadata(path).is_ok_and(|found| found.kind == Kind::File)
    }

    pub fn is_symlink(&self, path: &Path) -> bool {
        self.symlink_metadata(path).is_ok_and(|found| found.kind == Kind::Link)
    }

    pub fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(path, Open::Read)?.read_to_end(&mut bytes).map(|_| bytes)
    }
}
