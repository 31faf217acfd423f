//! Edits of a file's mode and owner, which leave its content alone and restart nothing.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Error, Facts, FileEntry, read_text};
use crate::change::{Component, Edit, Permissions, Setting};

/// It is a stored format (`docs/developers/formats.md`).
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PermissionEdit {
    pub path: PathBuf,
    pub before: Access,
    pub after: Access,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Access {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

impl Access {
    pub fn of(entry: &FileEntry) -> Self {
        Self { mode: entry.mode, uid: entry.uid, gid: entry.gid }
    }

    pub fn given_to(self, entry: FileEntry) -> FileEntry {
        FileEntry { content: entry.content, mode: self.mode, uid: self.uid, gid: self.gid }
    }

    /// A user's groups are not known, so it may be in any group but root's.
    fn may_let_read(self, user: u32) -> bool {
        let group = if self.gid == 0 { 0 } else { 0o040 };
        user == 0 || self.mode & if self.uid == user { 0o400 } else { group | 0o004 } != 0
    }
}

impl std::fmt::Display for Access {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "mode {:04o}, owner {}:{}", self.mode, self.uid, self.gid)
    }
}

fn current(facts: &Facts, path: &str) -> Option<Access> {
    let real = facts.disk.resolve(path.as_ref()).ok()?;
    Some(Access::of(&facts.disk.read_entry(&real).ok()??))
}

pub(super) fn describe(facts: &Facts, path: &str) -> Option<String> {
    current(facts, path).map(|access| access.to_string())
}

pub(super) fn as_written(facts: &Facts, path: &str) -> Option<String> {
    let Access { mode, uid, gid } = current(facts, path)?;
    let (mode, owner) = (Some(mode), Some(format!("{uid}:{gid}")));
    Some(
        serde_json::json!(Permissions { mode, at_most: None, owner, if_present: true }).to_string(),
    )
}

/// Returns the paths whose permissions have changed.
pub(super) fn edit(facts: &mut Facts, edit: &Edit) -> Result<Vec<PathBuf>, Error> {
    let mut written = std::collections::BTreeMap::new();
    for (setting, values) in &edit.settings {
        let wanted = values.first().and_then(|json| serde_json::from_str(json).ok());
        if let (Setting::Permissions(path), Some(wanted)) = (setting, wanted) {
            let refuse = |reason| Error::SideFile { path: path.into(), reason };
            let edited = edited(facts, edit.component, path.as_ref(), &wanted).map_err(refuse)?;
            written.extend(edited.map(|(path, entry)| (path, Some(entry))));
        }
    }
    let paths = written.keys().cloned().collect();
    facts.write(written);
    Ok(paths)
}

fn edited(
    facts: &Facts,
    component: Component,
    path: &Path,
    wanted: &Permissions,
) -> Result<Option<(PathBuf, FileEntry)>, String> {
    let real = facts.disk.resolve(path)?;
    let Some(entry) = facts.disk.read_entry(&real)? else {
        let missing = "it does not exist; to skip it on such a master, add `ifPresent: true`";
        return if wanted.if_present { Ok(None) } else { Err(missing.into()) };
    };
    let old = Access::of(&entry);
    let owner = wanted.owner.as_deref().map(|name| facts.disk.owner(name)).transpose()?;
    let new = Access {
        mode: wanted.mode.unwrap_or(old.mode) & wanted.at_most.map_or(!0, |most| most | !0o777),
        uid: owner.map_or(old.uid, |(uid, _)| uid),
        gid: owner.and_then(|(_, gid)| gid).unwrap_or(old.gid),
    };
    if new == old {
        return Ok(None);
    } else if !facts.disk.is_in_allowed_directory(&real) && !facts.uses(component, &real) {
        return Err(format!("it is not under `sideFiles`, and is not a file of {component}"));
    }
    let is_shut_out = |reader: &Component| {
        let user = facts.user(*reader);
        old.may_let_read(user) && !new.may_let_read(user) && facts.uses(*reader, &real)
    };
    match Component::ALL.into_iter().find(is_shut_out) {
        Some(reader) => Err(format!("{reader} does not run as root, and could no longer read it")),
        None => Ok(Some((real, new.given_to(entry)))),
    }
}

impl Facts {
    /// Whether `real` defines the component, or is or holds a file that one of its flags names.
    fn uses(&self, component: Component, real: &Path) -> bool {
        let Ok(pod) = self.pod(component) else { return false };
        let flags = self.flags(pod, component);
        let named = flags.all().iter().filter(|flag| flag.value.starts_with('/'));
        let named = named.filter_map(|flag| pod.host_path(pod.container(component)?, &flag.value));
        // etcd may have its flags in a file.
        let settings =
            flags.last("config-file").and_then(|it| read_text(&*self.disk, it.as_ref()).ok()?);
        let settings = settings.unwrap_or_default();
        let words = settings.split(|c: char| c.is_whitespace() || "\"',".contains(c));
        let named = named.chain(words.filter(|word| word.starts_with('/')).map(PathBuf::from));
        let own = self.service(component).into_iter().flat_map(|it| it.launch.files.clone());
        let manifest = self.source(component).into_iter().map(|source| source.path.clone());
        let mut paths = named.chain(own).chain(manifest).flat_map(|path| self.disk.resolve(&path));
        paths.any(|path| {
            path == real || path.starts_with(real) && self.disk.is_in_allowed_directory(real)
        })
    }
}
