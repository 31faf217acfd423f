//! Sets a manifest aside for a moment, under a name that the kubelet ignores. The hidden file is
//! always the old version, so any process may put it back, with no journal, lock or free space.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::files::{self, rename};
use super::{Error, parked};
use crate::ports::Fs;

const SUFFIX: &str = ".quorate-aside";

/// Puts the file back when it is dropped.
pub struct Aside<'a> {
    fs: &'a dyn Fs,
    path: &'a Path,
}

impl<'a> Aside<'a> {
    pub fn take(fs: &'a dyn Fs, path: &'a Path) -> Result<Self, Error> {
        let aside = Self { fs, path };
        rename(fs, path, &files::hidden_path(path, SUFFIX)).map(|()| aside)
    }

    /// Writes the next version, unless somebody has edited the file or written another.
    pub fn replace(self, before: &str, after: &str) -> Result<(), Error> {
        let (fs, path, old) = (self.fs, self.path, files::hidden_path(self.path, SUFFIX));
        if files::read(fs, &old)? == before && !fs.exists(path) {
            files::write_with_metadata_of(fs, &old, path, after)
                .map_err(Error::io("write", path))?;
        }
        put_back(fs, path)
    }
}

impl Drop for Aside<'_> {
    fn drop(&mut self) {
        // If this fails, `restore` is tried before the next step, and says why.
        let _ = put_back(self.fs, self.path);
    }
}

/// If a file exists at `path`, it is kept, whoever wrote it, and the hidden one is removed.
fn put_back(fs: &dyn Fs, path: &Path) -> Result<(), Error> {
    let old = files::hidden_path(path, SUFFIX);
    match (fs.exists(&old), fs.exists(path)) {
        (false, _) => Ok(()),
        (true, true) => files::remove(fs, &old),
        (true, false) => rename(fs, &old, path),
    }
}

/// The original paths of the manifests that are set aside.
pub fn find(fs: &dyn Fs, directory: &Path) -> Vec<PathBuf> {
    hidden_with(fs, directory, &[SUFFIX])
}

fn hidden_with(fs: &dyn Fs, directory: &Path, suffixes: &[&str]) -> Vec<PathBuf> {
    let path = |entry: PathBuf| {
        let name = entry.file_name()?.to_str()?.strip_prefix('.')?;
        Some(directory.join(suffixes.iter().find_map(|suffix| name.strip_suffix(suffix))?))
    };
    fs.read_dir(directory).into_iter().flatten().filter_map(path).collect()
}

/// Puts back every manifest that it can. The caller must hold the local lock.
pub fn restore(fs: &dyn Fs, directory: &Path) -> Result<(), Error> {
    find(fs, directory)
        .iter()
        .map(|path| put_back(fs, path))
        .collect::<Vec<_>>()
        .into_iter()
        .collect()
}

/// Like `files::list`, but includes the files that are set aside or parked.
pub fn list(fs: &dyn Fs, directory: &Path) -> Result<Vec<PathBuf>, Error> {
    // A file may be set aside or put back between two listings.
    let hidden = || hidden_with(fs, directory, &[SUFFIX, parked::SUFFIX]);
    let paths = [hidden(), files::list(fs, directory)?, hidden()].concat();
    Ok(BTreeSet::from_iter(paths).into_iter().collect())
}

/// Like `files::read`, but also finds a file that is set aside or parked.
pub fn read(fs: &dyn Fs, path: &Path) -> Result<String, Error> {
    match files::read(fs, path) {
        Err(error) if error.is_not_found() => files::read(fs, &files::hidden_path(path, SUFFIX))
            .or_else(|_| files::read(fs, &parked::path(path)))
            .or_else(|_| files::read(fs, path)),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::adapters::ENV;

    /// What the file holds once `end` has dealt with it.
    fn after(end: impl Fn(Aside, &Path)) -> String {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kube-scheduler.yaml");
        files::create(ENV.fs, &path, "old", 0o440).unwrap();
        let aside = Aside::take(ENV.fs, &path).unwrap();
        assert!(files::list(ENV.fs, folder.path()).unwrap().is_empty());
        assert_eq!(read(ENV.fs, &list(ENV.fs, folder.path()).unwrap()[0]).unwrap(), "old");
        end(aside, &path);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o440);
        files::read(ENV.fs, &path).unwrap()
    }

    #[test]
    fn a_file_comes_back_as_its_next_version_unless_somebody_has_written_it() {
        assert_eq!(after(|aside, _| aside.replace("old", "new").unwrap()), "new");
        assert_eq!(after(|aside, _| aside.replace("older", "new").unwrap()), "old");
        let theirs = after(|aside, path| {
            files::create(ENV.fs, path, "theirs", 0o440).unwrap();
            aside.replace("old", "new").unwrap();
        });
        assert_eq!(theirs, "theirs");
    }

    #[test]
    fn the_old_version_is_back_after_a_stop_or_a_crash() {
        assert_eq!(after(|aside, _| drop(aside)), "old");
        let crashed = after(|aside, path| {
            std::mem::forget(aside);
            restore(ENV.fs, path.parent().unwrap()).unwrap();
        });
        assert_eq!(crashed, "old");
    }
}
