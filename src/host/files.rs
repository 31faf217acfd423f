//! Bounded reads, and writes that survive a power cut.

use std::ffi::OsString;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Error, files};
use crate::ports::fs::{File, Kind, Open};
use crate::ports::{Env, Fs};
use crate::yaml;

pub fn read(fs: &dyn Fs, path: &Path) -> Result<String, Error> {
    read_from(fs.open(path, Open::Read).map_err(Error::io("read", path))?, path)
}

/// Stops just past the size limit, so that an endless stream is refused too.
pub fn read_from(reader: impl Read, name: &Path) -> Result<String, Error> {
    let mut bytes = Vec::new();
    let mut reader = reader.take(yaml::MAX_BYTES as u64 + 1);
    reader.read_to_end(&mut bytes).map_err(Error::io("read", name))?;
    yaml::decode(bytes).map_err(Error::content(name))
}

pub fn read_if_present(fs: &dyn Fs, path: &Path) -> Result<Option<String>, Error> {
    match read(fs, path) {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}

/// The end of a log.
pub fn tail(fs: &dyn Fs, path: &Path) -> io::Result<String> {
    // A Go program's fatal message can be followed by the stack of every goroutine.
    const MAX_TAIL_BYTES: u64 = 4 << 20;
    let mut file = fs.open(path, Open::Read)?;
    file.seek(io::SeekFrom::Start(file.metadata()?.len.saturating_sub(MAX_TAIL_BYTES)))?;
    let mut bytes = Vec::new();
    file.take(MAX_TAIL_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// A directory's entries by name, without the hidden ones. A missing directory has none.
pub fn list(fs: &dyn Fs, directory: &Path) -> Result<Vec<PathBuf>, Error> {
    let mut paths = match fs.read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.map_err(Error::io("list", directory))?,
    };
    paths.retain(|path| !path.file_name().unwrap_or_default().as_encoded_bytes().starts_with(b"."));
    paths.sort();
    Ok(paths)
}

/// Uses the inode's ctime, because `mv`, `cp -p` and package installs keep an older mtime.
pub fn unchanged_for(env: Env, path: &Path) -> Option<Duration> {
    env.now().duration_since(env.fs.metadata(path).ok()?.changed).try_into().ok()
}

/// Refuses a file that anyone but root could have written or swapped.
pub fn require_trusted(fs: &dyn Fs, path: &Path) -> Result<(), Error> {
    let real = fs.canonicalize(path).map_err(Error::io("read", path))?;
    let given = std::path::absolute(path).map_err(Error::io("read", path))?;
    for part in real.ancestors().chain(given.ancestors()) {
        let metadata = fs.metadata(part).map_err(Error::io("read", part))?;
        let sticky = metadata.kind == Kind::Directory && metadata.mode & 0o1000 != 0;
        if metadata.uid != 0 || (metadata.mode & 0o022 != 0 && !sticky) {
            return Err(Error::Untrusted(part.into()));
        }
    }
    Ok(())
}

/// Replaces a file's content in one step, keeping its owner, mode and extended attributes.
pub fn replace(fs: &dyn Fs, path: &Path, content: &str) -> Result<(), Error> {
    let write =
        || fs.canonicalize(path).and_then(|path| write_with_metadata_of(fs, &path, &path, content));
    write().map_err(Error::io("write", path))
}

pub(super) fn write_with_metadata_of(
    fs: &dyn Fs,
    model: &Path,
    path: &Path,
    content: &str,
) -> io::Result<()> {
    let old = fs.open(model, Open::Read)?;
    write_atomically(fs, path, content.as_bytes(), |new| {
        let metadata = old.metadata()?;
        new.set_owner(metadata.uid, metadata.gid)?;
        copy_attributes(&*old, new)?;
        new.set_mode(metadata.mode)
    })
}

pub(super) fn hidden_path(path: &Path, ending: &str) -> PathBuf {
    let mut name = OsString::from(".");
    name.extend([path.file_name().unwrap_or_default(), ending.as_ref()]);
    path.with_file_name(name)
}

/// Writes a file of quorate's own in one step.
pub fn create(fs: &dyn Fs, path: &Path, content: impl AsRef<[u8]>, mode: u32) -> Result<(), Error> {
    write_atomically(fs, path, content.as_ref(), |new| new.set_mode(mode))
        .map_err(Error::io("write", path))
}

pub fn create_directory(fs: &dyn Fs, path: &Path, mode: u32) -> Result<(), Error> {
    if fs.is_dir(path) {
        return Ok(());
    }
    path.parent().map_or(Ok(()), |parent| create_directory(fs, parent, mode))?;
    match fs.create_dir(path, mode) {
        // Another process may have come first.
        Err(_) if fs.is_dir(path) => Ok(()),
        other => other,
    }
    .and_then(|()| sync_parent(fs, path))
    .map_err(Error::io("create", path))
}

pub fn remove(fs: &dyn Fs, path: &Path) -> Result<(), Error> {
    match fs.remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.and_then(|()| sync_parent(fs, path)).map_err(Error::io("remove", path)),
    }
}

pub fn rename(fs: &dyn Fs, from: &Path, to: &Path) -> Result<(), Error> {
    fs.rename(from, to).and_then(|()| sync_parent(fs, to)).map_err(Error::io("rename", from))
}

/// The temporary file for a write to `path`. The kubelet ignores dot files, and nodelet ignores
/// names that do not end in `.yaml`.
fn temp_path(path: &Path) -> PathBuf {
    hidden_path(path, ".quorate")
}

/// Removes the temporary file of an interrupted write to `path`. Nothing reads that file, so a
/// failure is only a warning.
pub fn remove_temp_file(fs: &dyn Fs, path: &Path) {
    let draft = temp_path(&fs.canonicalize(path).unwrap_or_else(|_| path.into()));
    // On a read-only disk, removal fails even for a file that does not exist.
    if fs.symlink_metadata(&draft).is_ok()
        && let Err(error) = remove(fs, &draft)
    {
        tracing::warn!("{}", crate::cause::chain(&error));
    }
}

pub(super) fn write_atomically(
    fs: &dyn Fs,
    path: &Path,
    content: &[u8],
    finish: impl FnOnce(&dyn File) -> io::Result<()>,
) -> io::Result<()> {
    if let Some((file, spare)) = open_matching_spare(fs, path, content) {
        return finish(&*file).and_then(|()| sync_and_rename(fs, &*file, &spare, path));
    }
    let draft = temp_path(path);
    let write = || {
        let mut file = create_fresh(fs, &draft)?;
        file.write_all(content)?;
        finish(&*file)?;
        sync_and_rename(fs, &*file, &draft, path)
    };
    write().inspect_err(|_| drop(fs.remove_file(&draft)))
}

/// Removes any existing file instead of opening it: it could be a link to anywhere.
pub fn create_fresh(fs: &dyn Fs, path: &Path) -> io::Result<Box<dyn File>> {
    let _ = fs.remove_file(path);
    fs.open(path, Open::CreateNew)
}

pub(super) fn sync_and_rename(
    fs: &dyn Fs,
    file: &dyn File,
    from: &Path,
    to: &Path,
) -> io::Result<()> {
    file.sync()?;
    fs.rename(from, to)?;
    sync_parent(fs, to)
}

pub(super) fn copy_attributes(old: &dyn File, new: &dyn File) -> io::Result<()> {
    old.attributes()?.iter().try_for_each(|(name, value)| new.set_attribute(name, value))
}

pub fn sync_parent(fs: &dyn Fs, path: &Path) -> io::Result<()> {
    fs.open(path.parent().unwrap_or(path), Open::Read)?.sync()
}

pub fn spare_path(fs: &dyn Fs, path: &Path) -> PathBuf {
    files::hidden_path(&fs.canonicalize(path).unwrap_or_else(|_| path.into()), ".quorate-spare")
}

/// The spare copy of `path`, if it holds `content` and nobody else can have made it.
pub fn open_matching_spare(
    fs: &dyn Fs,
    path: &Path,
    content: &[u8],
) -> Option<(Box<dyn File>, PathBuf)> {
    let spare = spare_path(fs, path);
    let mut file = fs.open(&spare, Open::ReadNoFollow).ok()?;
    let (about, mut held) = (file.metadata().ok()?, Vec::new());
    let is_ours = about.kind == Kind::File && about.links == 1 && about.uid == fs.own_uid();
    let fits = is_ours && about.len == content.len() as u64;
    (fits && file.read_to_end(&mut held).is_ok() && held == content).then_some((file, spare))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::adapters::ENV;

    #[test]
    fn a_replaced_file_keeps_its_read_only_mode_and_no_temporary_file_is_left() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("master.yaml");
        create(ENV.fs, &path, "old", 0o440).unwrap();
        fs::write(directory.path().join(".master.yaml.quorate"), "left by a crash").unwrap();
        replace(ENV.fs, &path, "new").unwrap();
        assert_eq!(read(ENV.fs, &path).unwrap(), "new");
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o440);
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_temporary_file_is_removed_beside_a_file_a_links_target_or_a_missing_file() {
        let directory = tempfile::tempdir().unwrap();
        let at = |name| directory.path().join(name);
        create(ENV.fs, &at("real"), "old", 0o600).unwrap();
        std::os::unix::fs::symlink(at("real"), at("link")).unwrap();
        for (path, draft) in
            [("real", ".real.quorate"), ("link", ".real.quorate"), ("new", ".new.quorate")]
        {
            fs::write(at(draft), "left by a crash").unwrap();
            remove_temp_file(ENV.fs, &at(path));
            assert!(!at(draft).exists(), "{path}");
        }
        assert_eq!(read(ENV.fs, &at("link")).unwrap(), "old");
    }

    #[test]
    fn a_reader_never_sees_half_a_file_and_extended_attributes_stay() {
        // Beside the test's binary, since an older tmpfs takes no extended attributes.
        let directory =
            tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        let path = directory.path().join("etcd.yaml");
        create(ENV.fs, &path, "old", 0o600).unwrap();
        xattr::set(&path, "user.label", b"kept").unwrap();
        let reader = std::fs::File::open(&path).unwrap();
        replace(ENV.fs, &path, "new").unwrap();
        assert_eq!(read_from(reader, &path).unwrap(), "old");
        assert_eq!(xattr::get(&path, "user.label").unwrap().unwrap(), b"kept");

        let while_writing = |_: &dyn File| {
            assert_eq!(
                (list(ENV.fs, directory.path()).unwrap(), read(ENV.fs, &path).unwrap()),
                (vec![path.clone()], "new".into())
            );
            Ok(())
        };
        write_atomically(ENV.fs, &path, b"newer", while_writing).unwrap();
    }

    #[test]
    fn a_link_stays_a_link() {
        let directory = tempfile::tempdir().unwrap();
        let (real, link) = (directory.path().join("real"), directory.path().join("link"));
        create(ENV.fs, &real, "old", 0o600).unwrap();
        std::os::unix::fs::symlink(&real, &link).unwrap();
        replace(ENV.fs, &link, "new").unwrap();
        assert!(link.is_symlink());
        assert_eq!(read(ENV.fs, &real).unwrap(), "new");
    }

    #[test]
    fn a_file_that_others_can_write_is_not_trusted() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("config.yaml");
        create(ENV.fs, &path, "", 0o666).unwrap();
        assert!(matches!(require_trusted(ENV.fs, &path), Err(Error::Untrusted(_))));
    }

    #[test]
    fn an_endless_stream_is_refused() {
        let error = read_from(io::repeat(b'a'), Path::new("-")).unwrap_err();
        assert!(crate::cause::chain(&error).contains("10 MiB"));
    }
}
