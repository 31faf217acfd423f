//! Both versions of every file that a run writes, kept beside its journal.

use std::path::{Path, PathBuf};

use super::run::Run;
use crate::host::{Error, files, side};
use crate::plan::{AppliedEdits, FileEdit, FileEntry, Plan, SideEdit, StoredEntry};
use crate::protocol::run::event::{Backup, Event, SideBackup};
use crate::sha256;

#[derive(Debug, thiserror::Error)]
#[error("it does not match the digest in the journal")]
struct DigestMismatch;

impl Run {
    pub fn back_up(&self, plan: &Plan) -> Result<(Vec<Backup>, Vec<SideBackup>), Error> {
        let manifest = |(index, edit): (usize, &FileEdit)| {
            let save = |side, text: &str| self.save(index, &edit.path, side, text.as_bytes());
            let (before, after) = (save("before", &edit.before)?, save("after", &edit.after)?);
            Ok::<_, Error>(Backup { path: edit.path.clone(), before, after })
        };
        let side_file = |(index, edit): (usize, &SideEdit)| {
            let save = |side, entry: &Option<FileEntry>| {
                self.save_entry(index, &edit.path, side, entry.clone())
            };
            let (before, after) = (save("before", &edit.before)?, save("after", &edit.after)?);
            let SideEdit { path, secret, readers, .. } = edit.clone();
            Ok::<_, Error>(SideBackup { path, before, after, secret, readers })
        };
        Ok((
            plan.files.iter().enumerate().map(manifest).collect::<Result<_, _>>()?,
            (plan.files.len()..).zip(&plan.side_files).map(side_file).collect::<Result<_, _>>()?,
        ))
    }

    /// Records the side files, as a command has left them, as their new version.
    pub fn adopt_side_files(&mut self) -> Result<(), Error> {
        let Some(mut planned) =
            self.state.planned.clone().filter(|planned| !planned.side_files.is_empty())
        else {
            return Ok(());
        };
        for (index, backup) in (planned.files.len()..).zip(&mut planned.side_files) {
            backup.after = self.save_entry(
                index,
                &backup.path,
                "after",
                side::read_entry(self.env.fs, &backup.path)?,
            )?;
        }
        self.record(Event::Planned(planned.into()))
    }

    /// Restores the old side files and records them as both versions. Used when there is no room to
    /// back up what a command has written.
    pub fn restore_side_files(&mut self) -> Result<(), Error> {
        let Some(planned) = &mut self.state.planned else { return Ok(()) };
        planned.side_files.iter_mut().for_each(|backup| backup.after.clone_from(&backup.before));
        let planned = planned.clone();
        for (_, edit) in self.side_files()? {
            edit.before
                .map_or(Ok(()), |entry| side::write_entry(self.env.fs, &edit.path, &entry))?;
        }
        self.record(Event::Planned(planned.into()))
    }

    /// Both versions of each manifest, checked against their digests.
    pub fn files(&self) -> Result<Vec<FileEdit>, Error> {
        let load = |(index, backup): (usize, &Backup)| {
            let read = |side, digest: &str| {
                let bytes = self.load_backup(index, &backup.path, side, digest)?;
                String::from_utf8(bytes).map_err(Error::content(&backup.path))
            };
            let (before, after) = (read("before", &backup.before)?, read("after", &backup.after)?);
            Ok(FileEdit { path: backup.path.clone(), before, after })
        };
        self.state.planned.iter().flat_map(|planned| &planned.files).enumerate().map(load).collect()
    }

    /// The same for side files, each with the index in its backups' names.
    pub fn side_files(&self) -> Result<Vec<(usize, SideEdit)>, Error> {
        let Some(planned) = &self.state.planned else { return Ok(Vec::new()) };
        let load = |(index, backup): (usize, &SideBackup)| {
            let read = |side, stored: &Option<StoredEntry>| {
                let Some(StoredEntry { digest, mode, uid, gid }) = stored.clone() else {
                    return Ok(None);
                };
                let content = digest.map(|sum| self.load_backup(index, &backup.path, side, &sum));
                Ok::<_, Error>(Some(FileEntry { content: content.transpose()?, mode, uid, gid }))
            };
            let before = read("before", &backup.before)?;
            let same = backup.after == backup.before;
            let after = if same { before.clone() } else { read("after", &backup.after)? };
            let SideBackup { path, secret, readers, .. } = backup.clone();
            Ok((index, SideEdit { path, before, after, secret, readers }))
        };
        (planned.files.len()..).zip(&planned.side_files).map(load).collect()
    }

    /// The old content of a side file that the run replaced, if it had this digest.
    pub fn replaced_content(&self, digest: &str) -> Option<Vec<u8>> {
        let planned = self.state.planned.as_ref()?;
        let (index, backup) =
            (planned.files.len()..).zip(&planned.side_files).find(|(_, backup)| {
                backup.before.as_ref().is_some_and(|old| old.digest.as_deref() == Some(digest))
            })?;
        self.load_backup(index, &backup.path, "before", digest).ok()
    }

    pub fn load_edits(&self) -> Result<AppliedEdits, Error> {
        Ok(AppliedEdits {
            files: self.files()?,
            side_files: self.side_files()?.into_iter().map(|(_, edit)| edit).collect(),
            permissions: self.state.planned.iter().flat_map(|it| it.permissions.clone()).collect(),
            expects: self
                .state
                .planned
                .iter()
                .flat_map(|planned| planned.expects.clone())
                .collect(),
        })
    }

    pub fn backup_path(&self, index: usize, of: &Path, side: &str) -> PathBuf {
        let name = of.file_name().unwrap_or_default().to_string_lossy();
        self.directory.join(format!("{index}-{name}.{side}"))
    }

    fn save_entry(
        &self,
        index: usize,
        of: &Path,
        side: &str,
        entry: Option<FileEntry>,
    ) -> Result<Option<StoredEntry>, Error> {
        let Some(FileEntry { content, mode, uid, gid }) = entry else { return Ok(None) };
        let digest = content.map(|bytes| self.save(index, of, side, &bytes)).transpose()?;
        Ok(Some(StoredEntry { digest, mode, uid, gid }))
    }

    fn save(&self, index: usize, of: &Path, side: &str, bytes: &[u8]) -> Result<String, Error> {
        files::create(self.env.fs, &self.backup_path(index, of, side), bytes, 0o600)
            .map(|()| sha256(bytes))
    }

    fn load_backup(
        &self,
        index: usize,
        of: &Path,
        side: &str,
        digest: &str,
    ) -> Result<Vec<u8>, Error> {
        let path = self.backup_path(index, of, side);
        let bytes = self.env.fs.read(&path).map_err(Error::io("read", &path))?;
        if sha256(&bytes) == digest {
            Ok(bytes)
        } else {
            Err(Error::content(&path)(DigestMismatch))
        }
    }
}
