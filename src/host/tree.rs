//! Work on a directory with all that is in it. Links are not followed.

use std::io;
use std::path::{Path, PathBuf};

use super::{Error, files};
use crate::ports::Fs;
use crate::ports::fs::{Kind, Metadata, Open};

/// The files and directories at and under `root`, each directory before its entries.
pub fn walk(fs: &dyn Fs, root: &Path) -> Result<Vec<(PathBuf, Metadata)>, Error> {
    let (mut found, mut pending) = (Vec::new(), vec![root.to_owned()]);
    while let Some(path) = pending.pop() {
        let about = fs.symlink_metadata(&path).map_err(Error::io("read", &path))?;
        if about.kind == Kind::Directory {
            pending.extend(fs.read_dir(&path).map_err(Error::io("list", &path))?);
        }
        if matches!(about.kind, Kind::Directory | Kind::File) {
            found.push((path, about));
        }
    }
    Ok(found)
}

/// Only root can read the copy.
pub fn copy(fs: &dyn Fs, from: &Path, to: &Path) -> Result<(), Error> {
    walk(fs, from)?.iter().try_for_each(|(path, about)| {
        let target = PathBuf::from_iter(to.iter().chain(path.iter().skip(from.iter().count())));
        let copy = || match about.kind {
            Kind::Directory => fs.create_dir(&target, 0o700),
            _ => {
                let (mut from, mut to) =
                    (fs.open(path, Open::Read)?, fs.open(&target, Open::CreateNew)?);
                io::copy(&mut from, &mut to).map(drop)
            }
        };
        copy().map_err(Error::io("copy", path))
    })
}

/// Gives everything the owner of `model`, and returns once it would survive a power cut.
pub fn hand_over(fs: &dyn Fs, root: &Path, model: &Path) -> Result<(), Error> {
    let Metadata { uid, gid, .. } = fs.metadata(model).map_err(Error::io("read", model))?;
    walk(fs, root)?.iter().try_for_each(|(path, _)| {
        let finish = || {
            let file = fs.open(path, Open::ReadNoFollow)?;
            file.set_owner(uid, gid).and_then(|()| file.sync())
        };
        finish().map_err(Error::io("write", path))
    })
}

/// A power cut does not bring it back.
pub fn remove(fs: &dyn Fs, root: &Path) -> Result<(), Error> {
    if fs.exists(root) {
        fs.remove_dir_all(root)
            .and_then(|()| files::sync_parent(fs, root))
            .map_err(Error::io("remove", root))
    } else {
        Ok(())
    }
}
