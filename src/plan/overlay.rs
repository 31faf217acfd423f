//! The host's files as they would be after some had been written.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::{Disk, FileEntry};

pub struct Overlay {
    pub under: Arc<dyn Disk>,
    pub written: BTreeMap<PathBuf, Option<FileEntry>>,
}

impl Disk for Overlay {
    fn resolve_allowed(&self, path: &Path) -> Result<PathBuf, String> {
        self.under.resolve_allowed(path)
    }

    fn resolve(&self, path: &Path) -> Result<PathBuf, String> {
        self.under.resolve(path)
    }

    fn is_in_allowed_directory(&self, real: &Path) -> bool {
        self.under.is_in_allowed_directory(real)
    }

    fn read_entry(&self, path: &Path) -> Result<Option<FileEntry>, String> {
        self.written.get(path).cloned().map_or_else(|| self.under.read_entry(path), Ok)
    }

    fn is_link(&self, path: &Path) -> bool {
        self.under.is_link(path)
    }

    fn children(&self, directory: &Path) -> Vec<PathBuf> {
        let new = self.written.keys().filter(|path| path.parent() == Some(directory)).cloned();
        let old = self.under.children(directory).into_iter();
        let all = old.filter(|path| !self.written.contains_key(path)).chain(new);
        all.filter(|path| self.written.get(path) != Some(&None)).collect()
    }

    fn age(&self, path: &Path) -> Option<Duration> {
        self.under.age(path)
    }

    fn owner(&self, name: &str) -> Result<(u32, Option<u32>), String> {
        self.under.owner(name)
    }
}
