//! Side files on this host: where they may go, and reading and writing them.

use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Error, files};
use crate::plan::{Access, Disk, FileEntry};
use crate::ports::fs::{File, Kind, Open};
use crate::ports::{Env, Fs};
use crate::{cause, yaml};

pub struct SideFileDirectories {
    pub env: Env,
    pub allowed: Vec<PathBuf>,
    /// Paths that are forbidden even inside the allowed directories, each with the reason.
    pub reserved: Vec<(PathBuf, &'static str)>,
}

impl Disk for SideFileDirectories {
    fn resolve_allowed(&self, path: &Path) -> Result<PathBuf, String> {
        let real = self.resolve(path)?;
        let is_in = |folder: &Path| {
            resolve(self.env.fs, folder).is_ok_and(|folder| real.starts_with(folder))
        };
        let mut reserved = self.reserved.iter();
        if let Some((folder, reason)) = reserved.find(|(f, _)| is_in(f) || path.starts_with(f)) {
            return Err(format!("{} {reason}", folder.display()));
        }
        if self.is_in_allowed_directory(&real) {
            return Ok(real);
        }
        let allowed: Vec<_> = self.allowed.iter().map(|path| path.display().to_string()).collect();
        let link = if real == path {
            String::new()
        } else {
            format!("it leads to {}, and ", real.display())
        };
        Err(format!(
            "{link}side files may go only under [{}]\n\
             To allow more, set `sideFiles` in /etc/quorate/config.yaml.",
            allowed.join(", ")
        ))
    }

    fn resolve(&self, path: &Path) -> Result<PathBuf, String> {
        resolve(self.env.fs, path).map_err(|error| error.to_string())
    }

    fn is_in_allowed_directory(&self, real: &Path) -> bool {
        self.allowed.iter().flat_map(|folder| self.resolve(folder)).any(|it| real.starts_with(it))
    }

    fn read_entry(&self, path: &Path) -> Result<Option<FileEntry>, String> {
        read_entry(self.env.fs, path).map_err(|error| cause::chain(&error))
    }

    fn is_link(&self, path: &Path) -> bool {
        self.env.fs.is_symlink(path)
    }

    fn children(&self, directory: &Path) -> Vec<PathBuf> {
        self.env.fs.read_dir(directory).unwrap_or_default()
    }

    fn age(&self, path: &Path) -> Option<Duration> {
        self.env.now().duration_since(self.env.fs.metadata(path).ok()?.modified).try_into().ok()
    }

    fn owner(&self, name: &str) -> Result<(u32, Option<u32>), String> {
        let (user, group) = name.split_once(':').map_or((name, None), |(u, g)| (u, Some(g)));
        Ok((
            lookup_id(self.env.fs, "/etc/passwd", user)?,
            group.map(|group| lookup_id(self.env.fs, "/etc/group", group)).transpose()?,
        ))
    }
}

/// Looks a user or group up in the file itself, because a static binary cannot use the host's NSS.
fn lookup_id(fs: &dyn Fs, table: &str, name: &str) -> Result<u32, String> {
    let listed = || {
        let text = files::read(fs, table.as_ref()).ok()?;
        let fields = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
        fields.split(':').nth(1)?.parse().ok()
    };
    let id = name.parse().ok().filter(|id| *id != u32::MAX).or_else(listed);
    id.ok_or(format!("{table} has no `{name}`; give the id as a number"))
}

/// Follows links as far as the path exists.
pub fn resolve(fs: &dyn Fs, path: &Path) -> io::Result<PathBuf> {
    match (fs.canonicalize(path), path.parent().zip(path.file_name())) {
        (Err(error), Some((parent, name))) if error.kind() == ErrorKind::NotFound => {
            if fs.is_symlink(path) {
                return Err(io::Error::other(format!("{} is a dangling link", path.display())));
            }
            Ok(resolve(fs, parent)?.join(name))
        }
        (result, _) => result,
    }
}

pub fn read_entry(fs: &dyn Fs, path: &Path) -> Result<Option<FileEntry>, Error> {
    let read = || {
        // Opening a pipe or a device could block, or have side effects.
        let metadata = fs.metadata(path)?;
        let mut content = None;
        if metadata.kind != Kind::Directory {
            if metadata.kind != Kind::File {
                return Err(io::Error::other("it is neither a file nor a directory"));
            }
            let limit = yaml::MAX_BYTES as u64;
            if fs.open(path, Open::Read)?.take(limit + 1).read_to_end(content.insert(Vec::new()))?
                as u64
                > limit
            {
                return Err(io::Error::other(yaml::Error::TooLarge));
            }
        }
        Ok(FileEntry { content, mode: metadata.mode, uid: metadata.uid, gid: metadata.gid })
    };
    match read() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some).map_err(Error::io("read", path)),
    }
}

/// Writes `entry` at `path`, which had its links resolved when the change was planned.
pub fn write_entry(fs: &dyn Fs, path: &Path, entry: &FileEntry) -> Result<(), Error> {
    let set_owner_and_mode = |file: &dyn File| {
        file.set_owner(entry.uid, entry.gid)?;
        file.set_mode(entry.mode)
    };
    if entry.content.is_some()
        && read_entry(fs, path)?.is_some_and(|it| it.content == entry.content)
    {
        return set_access(fs, path, Access::of(entry));
    }
    let write = || {
        require_not_redirected(fs, path)?;
        let Some(content) = &entry.content else {
            if !fs.is_dir(path) {
                fs.create_dir(path, 0o700)?;
            }
            let directory = fs.open(path, Open::ReadNoFollow)?;
            if directory.metadata()?.kind != Kind::Directory {
                return Err(ErrorKind::NotADirectory.into());
            }
            set_owner_and_mode(&*directory)?;
            directory.sync()?;
            return files::sync_parent(fs, path);
        };
        let old = fs.open(path, Open::Read).ok();
        files::write_atomically(fs, path, content, |new| {
            old.map_or(Ok(()), |old| files::copy_attributes(&*old, new))?;
            set_owner_and_mode(new)
        })
    };
    write().map_err(Error::io("write", path))
}

/// Changes the mode and owner in place, so that the file does not look newly written.
pub fn set_access(fs: &dyn Fs, path: &Path, access: Access) -> Result<(), Error> {
    let set = || {
        require_not_redirected(fs, path)?;
        let file = fs.open(path, Open::ReadNoFollow)?;
        file.set_owner(access.uid, access.gid)?;
        file.set_mode(access.mode)?;
        file.sync()
    };
    set().map_err(Error::io("change the permissions of", path))
}

/// A directory stays if anything is in it: that may be a log which the component has written.
pub fn remove(fs: &dyn Fs, path: &Path) -> Result<(), Error> {
    require_not_redirected(fs, path).map_err(Error::io("remove", path))?;
    if !fs.is_dir(path) {
        return files::remove(fs, path);
    }
    match fs.remove_dir(path) {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
        other => {
            other.and_then(|()| files::sync_parent(fs, path)).map_err(Error::io("remove", path))
        }
    }
}

fn require_not_redirected(fs: &dyn Fs, path: &Path) -> io::Result<()> {
    match resolve(fs, path)? {
        real if real == path => Ok(()),
        real => Err(io::Error::other(format!("it now leads to {}", real.display()))),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::adapters::ENV;

    fn folders() -> (tempfile::TempDir, PathBuf, SideFileDirectories) {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap().join("allowed");
        fs::create_dir_all(root.join("manifests")).unwrap();
        let reserved = vec![(root.join("manifests"), "is the static pod path")];
        (directory, root.clone(), SideFileDirectories { env: ENV, allowed: vec![root], reserved })
    }

    #[test]
    fn a_side_file_goes_only_under_an_allowed_directory_and_never_among_the_manifests() {
        let (outside, root, folders) = folders();
        symlink(root.join("manifests"), root.join("in")).unwrap();
        symlink(outside.path(), root.join("out")).unwrap();
        symlink("/nowhere/at/all", root.join("dangling")).unwrap();
        assert_eq!(
            folders.resolve_allowed(&root.join("new/policy.yaml")),
            Ok(root.join("new/policy.yaml"))
        );
        for (path, reason) in [
            ("allowed/manifests/policy.yaml", "static pod path"),
            ("allowed/in/policy.yaml", "static pod path"),
            ("allowed/out/f", "it leads to"),
            ("allowed/dangling/f", "dangling link"),
            ("allowed-too/f", "only under"),
        ] {
            let message = folders.resolve_allowed(&root.with_file_name(path)).unwrap_err();
            assert!(message.contains(reason), "{path}: {message}");
        }
    }

    #[test]
    fn a_written_entry_reads_back_and_a_directory_is_removed_only_when_empty() {
        let (_outside, root, _) = folders();
        let own = read_entry(ENV.fs, &root).unwrap().unwrap();
        let (directory, file) = (root.join("d"), root.join("d/f"));
        let entries = [(&directory, None, 0o750), (&file, Some(vec![0, 255]), 0o640)];
        for (path, content, mode) in entries {
            let entry = FileEntry { content, mode, ..own.clone() };
            write_entry(ENV.fs, path, &entry).unwrap();
            assert_eq!(read_entry(ENV.fs, path).unwrap(), Some(entry));
        }
        remove(ENV.fs, &directory).unwrap();
        assert!(file.exists());
        remove(ENV.fs, &file).and_then(|()| remove(ENV.fs, &directory)).unwrap();
        assert!(!directory.exists());
    }

    #[test]
    fn a_link_that_appears_after_planning_is_not_followed() {
        let (outside, root, _) = folders();
        let entry =
            FileEntry { content: Some(vec![]), ..read_entry(ENV.fs, &root).unwrap().unwrap() };
        symlink(outside.path(), root.join("d")).unwrap();
        assert!(
            cause::chain(&write_entry(ENV.fs, &root.join("d/f"), &entry).unwrap_err())
                .contains("now leads to")
        );
    }

    #[test]
    fn owners_are_names_or_numbers() {
        let (_, _, folders) = folders();
        assert_eq!(folders.owner("root:12"), Ok((0, Some(12))));
        assert!(folders.owner("no-such-user").is_err());
    }
}
