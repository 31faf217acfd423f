//! The host's files as they would be after some had been written.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::{Disk, Entry};

pub struct Overlay {
    pub under: Arc<dyn Disk>,
    pub written: BTreeMap<PathBuf, Option<Entry>>,
}

impl Disk for Overlay {
    fn place(&self, path: &Path) -> Result<PathBuf, String> {
        self.under.place(path)
    }

    fn look(&self, path: &Path) -> Result<Option<Entry>, String> {
        self.written.get(path).cloned().map_or_else(|| self.under.look(path), Ok)
    }

    fn is_link(&self, path: &Path) -> bool {
        self.under.is_link(path)
    }

    fn children(&self, directory: &Path) -> Vec<PathBuf> {
        let new = self.written.keys().filter(|path| path.parent() == Some(directory)).cloned();
        let all = self.under.children(directory).into_iter().chain(new);
        all.filter(|path| self.written.get(path) != Some(&None)).collect()
    }

    fn age(&self, path: &Path) -> Option<Duration> {
        self.under.age(path)
    }

    fn owner(&self, name: &str) -> Result<(u32, Option<u32>), String> {
        self.under.owner(name)
    }
}
