//! Disk space that is taken before it is needed. It is used where it lies and never freed first,
//! because whatever has filled the disk would take it at once.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, OFlag, fallocate};
use nix::unistd::geteuid;

use super::{Error, files};

/// Opens a file of quorate's own with the blocks that it has, or creates it.
pub fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// Lets a file grow by `bytes` on a full disk. Its length and content stay as they are.
pub fn for_appending(path: &Path, bytes: u64) -> Result<(), Error> {
    let allocate = || {
        let file = open(path)?;
        let (from, flags) = (file.metadata()?.len(), FallocateFlags::FALLOC_FL_KEEP_SIZE);
        match fallocate(&file, flags, from.cast_signed(), bytes.cast_signed()) {
            // Such a file system cannot promise space to anyone, and is no reason to refuse.
            Err(Errno::EOPNOTSUPP) => Ok(()),
            other => Ok(other?),
        }
    };
    allocate().map_err(Error::io("set space aside for", path))
}

/// Gives back what `for_appending` took and nothing has used. An empty file goes.
pub fn release(path: &Path) -> io::Result<()> {
    match path.metadata()?.len() {
        0 => fs::remove_file(path),
        length => open(path)?.set_len(length),
    }
}

/// Lets `create` write up to `bytes` on a full disk.
pub fn for_creating(path: &Path, bytes: u64) -> Result<(), Error> {
    for_appending(&files::hidden(path, ""), bytes)
}

/// As `files::create`, in the space that `for_creating` took, if it did.
pub fn create(path: &Path, content: &[u8]) -> Result<(), Error> {
    let draft = files::hidden(path, "");
    let write = || {
        let mut file = open(&draft)?;
        file.write_all(content)?;
        file.set_len(content.len() as u64)?;
        files::move_in(&file, &draft, path)
    };
    write().map_err(Error::io("write", path))
}

fn spare_of(path: &Path) -> PathBuf {
    files::hidden(&fs::canonicalize(path).unwrap_or_else(|_| path.into()), ".quorate-spare")
}

/// Keeps a hidden copy of `content` beside `path`. Writing that content there is then a rename.
pub fn keep_spare(path: &Path, content: &[u8]) -> Result<(), Error> {
    if spare_with(path, content).is_some() {
        return Ok(());
    }
    let spare = spare_of(path);
    let write = || {
        let mut file = files::create_anew(&spare)?;
        file.write_all(content)?;
        file.sync_all()
    };
    write().map_err(Error::io("set space aside for", path))
}

/// The spare copy of `path`, if it holds `content` and nobody else can have made it.
pub(super) fn spare_with(path: &Path, content: &[u8]) -> Option<(File, PathBuf)> {
    let (spare, flags) = (spare_of(path), OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK);
    let mut file = File::options().read(true).custom_flags(flags.bits()).open(&spare).ok()?;
    let (about, mut held) = (file.metadata().ok()?, Vec::new());
    let is_ours = about.is_file() && about.nlink() == 1 && about.uid() == geteuid().as_raw();
    let fits = is_ours && about.len() == content.len() as u64;
    (fits && file.read_to_end(&mut held).is_ok() && held == content).then_some((file, spare))
}

/// Whether there was one. It may hold a secret, so it must not come back after a power cut.
pub fn discard_spare(path: &Path) -> bool {
    let spare = spare_of(path);
    fs::remove_file(&spare).inspect(|()| _ = files::sync_parent(&spare)).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_old_bytes_come_back_in_the_blocks_that_were_set_aside_and_new_ones_leave_those_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("etcd.yaml");
        files::create(&path, "old", 0o440).unwrap();
        keep_spare(&path, b"old").unwrap();
        let spare = spare_of(&path).metadata().unwrap();
        assert_eq!(spare.mode() & 0o777, 0o600);

        files::replace(&path, "new").unwrap();
        files::replace(&path, "old").unwrap();
        let restored = path.metadata().unwrap();
        assert_eq!((restored.ino(), restored.mode() & 0o777), (spare.ino(), 0o440));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_link_is_never_taken_for_a_spare() {
        let folder = tempfile::tempdir().unwrap();
        let (path, other) = (folder.path().join("etcd.yaml"), folder.path().join("other"));
        fs::write(&other, "old").unwrap();
        std::os::unix::fs::symlink(&other, spare_of(&path)).unwrap();
        assert!(spare_with(&path, b"old").is_none());
    }
}
