//! Keeps a static pod stopped, also across a reboot, by giving its manifest a name that the kubelet
//! ignores. Unlike a manifest that is set `aside`, nothing puts it back unasked.

use std::path::{Path, PathBuf};

use super::{Error, files};
use crate::ports::Fs;

pub(super) const SUFFIX: &str = ".quorate-stopped";

/// Where the manifest is while it is parked.
pub fn path(manifest: &Path) -> PathBuf {
    files::hidden_path(manifest, SUFFIX)
}

/// If somebody has written the manifest anew, that version replaces the parked one.
pub fn park(fs: &dyn Fs, manifest: &Path) -> Result<(), Error> {
    if fs.exists(manifest) { files::rename(fs, manifest, &path(manifest)) } else { Ok(()) }
}

pub fn unpark(fs: &dyn Fs, manifest: &Path) -> Result<(), Error> {
    match (fs.exists(&path(manifest)), fs.exists(manifest)) {
        (false, _) => Ok(()),
        (true, true) => files::remove(fs, &path(manifest)),
        (true, false) => files::rename(fs, &path(manifest), manifest),
    }
}
