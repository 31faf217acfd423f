//! The kernel's file systems, and inotify.

use std::any::Any;
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, OFlag, fallocate};
use nix::sys::statvfs::statvfs;
use nix::unistd::{AccessFlags, geteuid};
use notify::event::AccessKind;
use notify::{Config, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use xattr::FileExt;

use super::Linux;
use crate::ports::fs::{Access, Event, File, Fs, Kind, Lock, Metadata, Open, Space};

impl Fs for Linux {
    fn open(&self, path: &Path, how: Open) -> io::Result<Box<dyn File>> {
        let mut options = fs::File::options();
        match how {
            Open::Read => options.read(true),
            Open::ReadNoFollow => {
                options.read(true).custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits())
            }
            Open::Write => options.write(true),
            Open::WriteOrCreate => options.write(true).create(true).truncate(false),
            Open::CreateNew => options.write(true).create_new(true),
        };
        Ok(Box::new(options.mode(0o600).open(path)?))
    }

    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        fs::metadata(path).map(convert)
    }

    fn symlink_metadata(&self, path: &Path) -> io::Result<Metadata> {
        fs::symlink_metadata(path).map(convert)
    }

    fn read_dir(&self, path: &Path) -> io::Result<Vec<PathBuf>> {
        fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect()
    }

    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf> {
        fs::canonicalize(path)
    }

    fn create_dir(&self, path: &Path, mode: u32) -> io::Result<()> {
        DirBuilder::new().mode(mode).create(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir(path)
    }

    fn remove_dir_all(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir_all(path)
    }

    fn access(&self, path: &Path, access: Access) -> io::Result<()> {
        let flags = match access {
            Access::Write => AccessFlags::W_OK,
            Access::Execute => AccessFlags::X_OK,
        };
        Ok(nix::unistd::access(path, flags)?)
    }

    fn space(&self, path: &Path) -> io::Result<Space> {
        let disk = statvfs(path)?;
        let [free, size] =
            [disk.blocks_available(), disk.blocks()].map(|n| n * disk.fragment_size());
        Ok(Space { free, size })
    }

    fn own_uid(&self) -> u32 {
        geteuid().as_raw()
    }

    fn watch(&self, paths: &[PathBuf], mut on_event: Box<dyn FnMut(Event) + Send>) -> Box<dyn Any> {
        let translate = move |event: notify::Result<notify::Event>| {
            let Ok(notify::Event { kind, paths, .. }) = event else {
                return on_event(Event::Overflow);
            };
            let event = match kind {
                EventKind::Access(AccessKind::Close(_)) => Event::Closed,
                EventKind::Access(_) => Event::Opened,
                _ => Event::Changed,
            };
            paths.into_iter().map(event).for_each(&mut on_event);
        };
        let config = Config::default().with_event_kinds(EventKindMask::ALL);
        Box::new(RecommendedWatcher::new(translate, config).map(|mut watcher| {
            paths.iter().for_each(|path| _ = watcher.watch(path, RecursiveMode::NonRecursive));
            watcher
        }))
    }
}

impl File for fs::File {
    fn metadata(&self) -> io::Result<Metadata> {
        fs::File::metadata(self).map(convert)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_all()
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        std::os::unix::fs::FileExt::write_all_at(self, bytes, offset)
    }

    fn sync_data(&self) -> io::Result<()> {
        std::fs::File::sync_data(self)
    }

    fn set_len(&self, length: u64) -> io::Result<()> {
        fs::File::set_len(self, length)
    }

    fn set_owner(&self, uid: u32, gid: u32) -> io::Result<()> {
        fchown(self, Some(uid), Some(gid))
    }

    fn set_mode(&self, mode: u32) -> io::Result<()> {
        self.set_permissions(Permissions::from_mode(mode))
    }

    fn allocate(&self, from: u64, bytes: u64) -> io::Result<()> {
        let flags = FallocateFlags::FALLOC_FL_KEEP_SIZE;
        match fallocate(self, flags, from.cast_signed(), bytes.cast_signed()) {
            Err(Errno::EOPNOTSUPP) => Ok(()),
            other => Ok(other?),
        }
    }

    fn attributes(&self) -> io::Result<Vec<(OsString, Vec<u8>)>> {
        let names = match self.list_xattr() {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => return Ok(Vec::new()),
            other => other?,
        };
        let read = |name| Some(self.get_xattr(&name).transpose()?.map(|value| (name, value)));
        names.filter_map(read).collect()
    }

    fn set_attribute(&self, name: &OsStr, value: &[u8]) -> io::Result<()> {
        self.set_xattr(name, value)
    }

    fn lock(&self, how: Lock) -> io::Result<bool> {
        let tried = match how {
            Lock::Exclusive => self.try_lock(),
            Lock::Shared => self.try_lock_shared(),
            Lock::Wait => return fs::File::lock(self).map(|()| true),
        };
        match tried {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

fn convert(found: fs::Metadata) -> Metadata {
    let time = |seconds, nanos| Timestamp::new(seconds, nanos as i32).unwrap_or_default();
    Metadata {
        kind: match found.file_type() {
            kind if kind.is_file() => Kind::File,
            kind if kind.is_dir() => Kind::Directory,
            kind if kind.is_symlink() => Kind::Link,
            _ => Kind::Other,
        },
        len: found.len(),
        mode: found.mode() & 0o7777,
        uid: found.uid(),
        gid: found.gid(),
        links: found.nlink(),
        device: found.dev(),
        modified: time(found.mtime(), found.mtime_nsec()),
        changed: time(found.ctime(), found.ctime_nsec()),
    }
}
