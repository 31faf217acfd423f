//! Bounded reads, and writes that survive a power cut.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;

use xattr::FileExt;

use super::{Error, reserve};
use crate::yaml;

pub fn read(path: &Path) -> Result<String, Error> {
    read_from(File::open(path).map_err(Error::io("read", path))?, path)
}

/// Stops just past the size limit, so that an endless stream is refused too.
pub fn read_from(reader: impl Read, name: &Path) -> Result<String, Error> {
    let mut bytes = Vec::new();
    let mut reader = reader.take(yaml::MAX_BYTES as u64 + 1);
    reader.read_to_end(&mut bytes).map_err(Error::io("read", name))?;
    yaml::decode(bytes).map_err(Error::content(name))
}

pub fn read_if_present(path: &Path) -> Result<Option<String>, Error> {
    match read(path) {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}

/// The end of a log.
pub fn tail(path: &Path) -> io::Result<String> {
    // A Go program's last words can be followed by the stack of every goroutine.
    const MOST: u64 = 4 << 20;
    let mut file = File::open(path)?;
    file.seek(io::SeekFrom::Start(file.metadata()?.len().saturating_sub(MOST)))?;
    let mut bytes = Vec::new();
    file.take(MOST).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// A directory's entries by name, without the hidden ones. A missing directory has none.
pub fn list(directory: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.and_then(Iterator::collect::<io::Result<Vec<_>>>),
    };
    let mut paths: Vec<_> = entries
        .map_err(Error::io("list", directory))?
        .into_iter()
        .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    Ok(paths)
}

/// By the inode's time, since `mv`, `cp -p` and a package bring the time of an older file along.
pub fn unchanged_for(path: &Path) -> Option<Duration> {
    let file = path.metadata().ok()?;
    let changed = Timestamp::new(file.ctime(), file.ctime_nsec().try_into().ok()?).ok()?;
    Timestamp::now().duration_since(changed).try_into().ok()
}

/// Refuses a file that anyone but root could have written or swapped.
pub fn require_trusted(path: &Path) -> Result<(), Error> {
    let real = fs::canonicalize(path).map_err(Error::io("read", path))?;
    let given = std::path::absolute(path).map_err(Error::io("read", path))?;
    for part in real.ancestors().chain(given.ancestors()) {
        let metadata = fs::metadata(part).map_err(Error::io("read", part))?;
        let sticky = metadata.is_dir() && metadata.mode() & 0o1000 != 0;
        if metadata.uid() != 0 || (metadata.mode() & 0o022 != 0 && !sticky) {
            return Err(Error::Untrusted(part.into()));
        }
    }
    Ok(())
}

/// Replaces a file's content in one step, keeping its owner, mode and extended attributes.
pub fn replace(path: &Path, content: &str) -> Result<(), Error> {
    let write = || fs::canonicalize(path).and_then(|path| write_like(&path, &path, content));
    write().map_err(Error::io("write", path))
}

pub(super) fn write_like(model: &Path, path: &Path, content: &str) -> io::Result<()> {
    let old = File::open(model)?;
    swap_in(path, content.as_bytes(), |new| {
        let metadata = old.metadata()?;
        fchown(new, Some(metadata.uid()), Some(metadata.gid()))?;
        copy_attributes(&old, new)?;
        new.set_permissions(metadata.permissions())
    })
}

pub(super) fn hidden(path: &Path, ending: &str) -> PathBuf {
    let mut name = OsString::from(".");
    name.extend([path.file_name().unwrap_or_default(), ending.as_ref()]);
    path.with_file_name(name)
}

/// Writes a file of quorate's own in one step.
pub fn create(path: &Path, content: impl AsRef<[u8]>, mode: u32) -> Result<(), Error> {
    swap_in(path, content.as_ref(), |new| new.set_permissions(Permissions::from_mode(mode)))
        .map_err(Error::io("write", path))
}

pub fn create_directory(path: &Path, mode: u32) -> Result<(), Error> {
    if path.is_dir() {
        return Ok(());
    }
    path.parent().map_or(Ok(()), |parent| create_directory(parent, mode))?;
    DirBuilder::new()
        .recursive(true)
        .mode(mode)
        .create(path)
        .and_then(|()| sync_parent(path))
        .map_err(Error::io("create", path))
}

pub fn remove(path: &Path) -> Result<(), Error> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.and_then(|()| sync_parent(path)).map_err(Error::io("remove", path)),
    }
}

/// The kubelet passes over dot files, and nodelet over names that do not end in `.yaml`.
fn draft_of(path: &Path) -> PathBuf {
    hidden(path, ".quorate")
}

/// Removes what a crash has left of a write to `path`. Nothing reads that, so a failure only warns.
pub fn discard_draft(path: &Path) {
    let draft = draft_of(&fs::canonicalize(path).unwrap_or_else(|_| path.into()));
    // A read-only disk refuses to remove even what is not there.
    if draft.symlink_metadata().is_ok()
        && let Err(error) = remove(&draft)
    {
        tracing::warn!("{}", crate::cause::chain(&error));
    }
}

pub(super) fn swap_in(
    path: &Path,
    content: &[u8],
    finish: impl FnOnce(&File) -> io::Result<()>,
) -> io::Result<()> {
    if let Some((file, spare)) = reserve::spare_with(path, content) {
        return finish(&file).and_then(|()| move_in(&file, &spare, path));
    }
    let draft = draft_of(path);
    let write = || {
        let mut file = create_anew(&draft)?;
        file.write_all(content)?;
        finish(&file)?;
        move_in(&file, &draft, path)
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// What a crash has left is removed, not opened: it could be a link to anywhere.
pub(super) fn create_anew(path: &Path) -> io::Result<File> {
    let _ = fs::remove_file(path);
    OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)
}

pub(super) fn move_in(file: &File, from: &Path, to: &Path) -> io::Result<()> {
    file.sync_all()?;
    fs::rename(from, to)?;
    sync_parent(to)
}

pub(super) fn copy_attributes(old: &File, new: &File) -> io::Result<()> {
    let names = match old.list_xattr() {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => return Ok(()),
        other => other?,
    };
    for name in names {
        if let Some(value) = old.get_xattr(&name)? {
            new.set_xattr(&name, &value)?;
        }
    }
    Ok(())
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replaced_file_keeps_its_read_only_mode_and_no_draft_is_left() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("master.yaml");
        create(&path, "old", 0o440).unwrap();
        fs::write(directory.path().join(".master.yaml.quorate"), "left by a crash").unwrap();
        replace(&path, "new").unwrap();
        assert_eq!(read(&path).unwrap(), "new");
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o440);
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_draft_is_discarded_beside_a_file_a_links_target_or_a_file_that_never_came() {
        let directory = tempfile::tempdir().unwrap();
        let at = |name| directory.path().join(name);
        create(&at("real"), "old", 0o600).unwrap();
        std::os::unix::fs::symlink(at("real"), at("link")).unwrap();
        for (path, draft) in
            [("real", ".real.quorate"), ("link", ".real.quorate"), ("new", ".new.quorate")]
        {
            fs::write(at(draft), "left by a crash").unwrap();
            discard_draft(&at(path));
            assert!(!at(draft).exists(), "{path}");
        }
        assert_eq!(read(&at("link")).unwrap(), "old");
    }

    #[test]
    fn a_reader_never_sees_half_a_file_and_extended_attributes_stay() {
        // Beside the test's binary, since an older tmpfs takes no extended attributes.
        let directory =
            tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        let path = directory.path().join("etcd.yaml");
        create(&path, "old", 0o600).unwrap();
        xattr::set(&path, "user.label", b"kept").unwrap();
        let reader = File::open(&path).unwrap();
        replace(&path, "new").unwrap();
        assert_eq!(read_from(reader, &path).unwrap(), "old");
        assert_eq!(xattr::get(&path, "user.label").unwrap().unwrap(), b"kept");

        let while_writing = |_: &File| {
            assert_eq!(
                (list(directory.path()).unwrap(), read(&path).unwrap()),
                (vec![path.clone()], "new".into())
            );
            Ok(())
        };
        swap_in(&path, b"newer", while_writing).unwrap();
    }

    #[test]
    fn a_link_stays_a_link() {
        let directory = tempfile::tempdir().unwrap();
        let (real, link) = (directory.path().join("real"), directory.path().join("link"));
        create(&real, "old", 0o600).unwrap();
        std::os::unix::fs::symlink(&real, &link).unwrap();
        replace(&link, "new").unwrap();
        assert!(link.is_symlink());
        assert_eq!(read(&real).unwrap(), "new");
    }

    #[test]
    fn a_file_that_others_can_write_is_not_trusted() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("config.yaml");
        create(&path, "", 0o666).unwrap();
        assert!(matches!(require_trusted(&path), Err(Error::Untrusted(_))));
    }

    #[test]
    fn an_endless_stream_is_refused() {
        let error = read_from(io::repeat(b'a'), Path::new("-")).unwrap_err();
        assert!(crate::cause::chain(&error).contains("10 MiB"));
    }
}
