//! Disk space that is reserved in advance. It is written in place and never freed first, because
//! whatever has filled the disk would take it at once.

use std::io::{self, Write};
use std::path::Path;

use super::Error;
use super::files::{self, open_matching_spare, spare_path};
use crate::ports::Fs;
use crate::ports::fs::{File, Open};

/// Opens or creates one of quorate's own files, without truncating it, so it keeps its blocks.
pub fn open(fs: &dyn Fs, path: &Path) -> io::Result<Box<dyn File>> {
    fs.open(path, Open::WriteOrCreate)
}

/// Lets a file grow by `bytes` on a full disk. Its length and content stay as they are.
pub fn for_appending(fs: &dyn Fs, path: &Path, bytes: u64) -> Result<(), Error> {
    let allocate = || {
        let file = open(fs, path)?;
        file.allocate(file.metadata()?.len, bytes)
    };
    allocate().map_err(Error::io("set space aside for", path))
}

/// Frees the unused part of what `for_appending` reserved. An empty file is removed.
pub fn release(fs: &dyn Fs, path: &Path) -> io::Result<()> {
    match fs.metadata(path)?.len {
        0 => fs.remove_file(path),
        length => open(fs, path)?.set_len(length),
    }
}

/// Lets `create` write up to `bytes` on a full disk.
pub fn for_creating(fs: &dyn Fs, path: &Path, bytes: u64) -> Result<(), Error> {
    for_appending(fs, &files::hidden_path(path, ""), bytes)
}

/// Like `files::create`, but uses the space that `for_creating` reserved, if any.
pub fn create(fs: &dyn Fs, path: &Path, content: &[u8]) -> Result<(), Error> {
    let draft = files::hidden_path(path, "");
    let write = || {
        let mut file = open(fs, &draft)?;
        file.write_all(content)?;
        file.set_len(content.len() as u64)?;
        files::sync_and_rename(fs, &*file, &draft, path)
    };
    write().map_err(Error::io("write", path))
}

/// Keeps a hidden copy of `content` beside `path`. Writing that content there is then a rename.
pub fn keep_spare(fs: &dyn Fs, path: &Path, content: &[u8]) -> Result<(), Error> {
    if open_matching_spare(fs, path, content).is_some() {
        return Ok(());
    }
    let spare = spare_path(fs, path);
    let write = || {
        let mut file = files::create_fresh(fs, &spare)?;
        file.write_all(content)?;
        file.sync()
    };
    write().map_err(Error::io("set space aside for", path))
}

/// Returns whether there was a spare copy. It may hold a secret, so the removal is synced to
/// survive a power cut.
pub fn discard_spare(fs: &dyn Fs, path: &Path) -> bool {
    let spare = spare_path(fs, path);
    fs.remove_file(&spare).inspect(|()| _ = files::sync_parent(fs, &spare)).is_ok()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::adapters::ENV;

    #[test]
    fn restoring_the_old_content_uses_the_spare_copy_and_writing_new_content_does_not() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("etcd.yaml");
        files::create(ENV.fs, &path, "old", 0o440).unwrap();
        keep_spare(ENV.fs, &path, b"old").unwrap();
        let spare = spare_path(ENV.fs, &path).metadata().unwrap();
        assert_eq!(spare.mode() & 0o777, 0o600);

        files::replace(ENV.fs, &path, "new").unwrap();
        files::replace(ENV.fs, &path, "old").unwrap();
        let restored = path.metadata().unwrap();
        assert_eq!((restored.ino(), restored.mode() & 0o777), (spare.ino(), 0o440));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_link_is_never_taken_for_a_spare() {
        let folder = tempfile::tempdir().unwrap();
        let (path, other) = (folder.path().join("etcd.yaml"), folder.path().join("other"));
        fs::write(&other, "old").unwrap();
        std::os::unix::fs::symlink(&other, spare_path(ENV.fs, &path)).unwrap();
        assert!(open_matching_spare(ENV.fs, &path, b"old").is_none());
    }
}
