//! The `Fs` port, on a master's simulated disk.

use std::any::Any;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use super::disk::Disk;
use super::machine::Watch;
use super::{Port, with};
use crate::ports::fs::{Access, Event, File, Fs, Lock, Metadata, Open, Space};

const DISK_SIZE: u64 = 100 << 30;

impl Port {
    fn read_disk<T>(self, look: impl FnOnce(&mut Disk) -> io::Result<T>) -> io::Result<T> {
        self.query(|world, master| look(&mut world.masters[master].disk)).unwrap_or_else(dead)
    }

    /// `paths` are those whose entry or content it changes.
    fn write_disk<T>(
        self,
        name: &str,
        paths: &[&Path],
        act: impl FnOnce(&mut Disk) -> io::Result<T>,
    ) -> io::Result<T> {
        let result = self.effect(name, |world, master| {
            world.masters[master].disk.now = world.wall_clock(master);
            let result = act(&mut world.masters[master].disk)?;
            paths.iter().for_each(|path| world.masters[master].report_change(path));
            world.check_write(self.0, paths);
            Ok(result)
        });
        result.unwrap_or_else(dead)
    }
}

fn dead<T>() -> io::Result<T> {
    Err(io::Error::other("the process is dead"))
}

impl Fs for Port {
    fn open(&self, path: &Path, how: Open) -> io::Result<Box<dyn File>> {
        let inode = match (self.read_disk(|disk| disk.find(path)), how) {
            (Err(_), Open::WriteOrCreate) | (_, Open::CreateNew) => {
                self.write_disk("create", &[path], |disk| disk.create(path, false, 0o600))?
            }
            (found, _) => found?,
        };
        let id = self.query(|world, master| world.masters[master].next_id()).unwrap_or_default();
        Ok(Box::new(OpenFile { port: *self, id, inode, path: path.into(), position: 0 }))
    }

    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        self.read_disk(|disk| Ok(disk.metadata(disk.find(path)?)))
    }

    fn symlink_metadata(&self, path: &Path) -> io::Result<Metadata> {
        self.metadata(path)
    }

    fn read_dir(&self, path: &Path) -> io::Result<Vec<PathBuf>> {
        self.read_disk(|disk| disk.list(path))
    }

    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf> {
        self.metadata(path).map(|_| path.components().collect())
    }

    fn create_dir(&self, path: &Path, mode: u32) -> io::Result<()> {
        self.write_disk("mkdir", &[path], |disk| disk.create(path, true, mode).map(drop))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.write_disk("rename", &[from, to], |disk| disk.rename(from, to))
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.metadata(path)?;
        self.write_disk("unlink", &[path], |disk| disk.remove(path, Some(false)))
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.write_disk("rmdir", &[path], |disk| disk.remove(path, Some(true)))
    }

    fn remove_dir_all(&self, path: &Path) -> io::Result<()> {
        self.write_disk("rmdir", &[path], |disk| disk.remove(path, None))
    }

    fn access(&self, path: &Path, access: Access) -> io::Result<()> {
        match (self.metadata(path)?.mode & 0o111, access) {
            (0, Access::Execute) => Err(ErrorKind::PermissionDenied.into()),
            _ => Ok(()),
        }
    }

    fn space(&self, path: &Path) -> io::Result<Space> {
        let free = |disk: &Disk| if disk.is_full { 0 } else { DISK_SIZE / 2 };
        self.read_disk(|disk| disk.find(path).map(|_| Space { free: free(disk), size: DISK_SIZE }))
    }

    fn own_uid(&self) -> u32 {
        0
    }

    fn watch(&self, paths: &[PathBuf], on_event: Box<dyn FnMut(Event) + Send>) -> Box<dyn Any> {
        let id = self.query(|world, master| {
            let machine = &mut world.masters[master];
            let paths =
                paths.iter().filter(|path| machine.disk.find(path).is_ok()).cloned().collect();
            let id = machine.next_id();
            machine.watches.push(Watch {
                id,
                program: self.0,
                paths,
                events: Vec::new(),
                on_event: Some(on_event),
            });
            id
        });
        Box::new(Watching(*self, id))
    }
}

struct Watching(Port, Option<u64>);

impl Drop for Watching {
    fn drop(&mut self) {
        self.0.query(|world, master| {
            world.masters[master].watches.retain(|it| Some(it.id) != self.1)
        });
    }
}

/// A watch's callback makes calls of its own, so it is taken out of the world while it runs.
pub(super) fn deliver_events() {
    for master in with(|world| world.all()) {
        while let Some((id, events, mut on_event)) = with(|world| {
            let watch =
                world.masters[master].watches.iter_mut().find(|it| !it.events.is_empty())?;
            Some((watch.id, std::mem::take(&mut watch.events), watch.on_event.take()?))
        }) {
            events.into_iter().for_each(&mut on_event);
            with(|world| {
                let watch = world.masters[master].watches.iter_mut().find(|it| it.id == id)?;
                watch.on_event.replace(on_event)
            });
        }
    }
}

struct OpenFile {
    port: Port,
    id: u64,
    inode: usize,
    path: PathBuf,
    position: usize,
}

impl OpenFile {
    fn change(&self, name: &str, act: impl FnOnce(&mut Disk)) -> io::Result<()> {
        self.port.write_disk(name, &[], |disk| {
            act(disk);
            Ok(())
        })
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        self.port.query(|world, master| world.masters[master].disk.close(self.id));
    }
}

impl Read for OpenFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.port.read_disk(|disk| match &disk.inodes[self.inode] {
            directory if directory.is_directory => Err(ErrorKind::IsADirectory.into()),
            file => file.content.get(self.position..).unwrap_or_default().read(buffer),
        })?;
        self.position += count;
        Ok(count)
    }
}

impl Write for OpenFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_at(bytes, self.position as u64)?;
        self.position += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for OpenFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::Current(by) => (self.position as u64).saturating_add_signed(by),
            SeekFrom::End(by) => self.metadata()?.len.saturating_add_signed(by),
        };
        self.position = position as usize;
        Ok(position)
    }
}

impl File for OpenFile {
    fn metadata(&self) -> io::Result<Metadata> {
        self.port.read_disk(|disk| Ok(disk.metadata(self.inode)))
    }

    fn sync(&self) -> io::Result<()> {
        self.change("sync", |disk| disk.sync(self.inode))
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.port.write_disk("write", &[&self.path], |disk| {
            disk.write(self.inode, offset as usize, bytes)
        })
    }

    fn sync_data(&self) -> io::Result<()> {
        self.sync()
    }

    fn set_len(&self, length: u64) -> io::Result<()> {
        self.change("truncate", |disk| disk.set_len(self.inode, length as usize))
    }

    fn set_owner(&self, uid: u32, gid: u32) -> io::Result<()> {
        self.change("chown", |disk| disk.inodes[self.inode].owner = (uid, gid))
    }

    fn set_mode(&self, mode: u32) -> io::Result<()> {
        self.change("chmod", |disk| disk.inodes[self.inode].mode = mode)
    }

    fn allocate(&self, from: u64, bytes: u64) -> io::Result<()> {
        self.port
            .write_disk("allocate", &[], |disk| disk.allocate(self.inode, (from + bytes) as usize))
    }

    fn attributes(&self) -> io::Result<Vec<(OsString, Vec<u8>)>> {
        self.port.read_disk(|disk| Ok(Vec::from_iter(disk.inodes[self.inode].attributes.clone())))
    }

    fn set_attribute(&self, name: &OsStr, value: &[u8]) -> io::Result<()> {
        self.change("setxattr", |disk| {
            _ = disk.inodes[self.inode].attributes.insert(name.into(), value.into())
        })
    }

    fn lock(&self, how: Lock) -> io::Result<bool> {
        self.port.read_disk(|disk| Ok(disk.lock(self.inode, self.port.0, self.id, how)))
    }
}
