//! The disk space that a run sets aside for its rollback, before it touches anything.

use std::path::PathBuf;

use super::damage::DamagedRun;
use super::end_marker::END_MARKER;
use super::lines;
use super::run::{JOURNAL, Run};
use crate::cause;
use crate::host::{Error, files, reserve, side};
use crate::ports::Fs;
use crate::profile::Profile;
use crate::protocol::run::event::{Direction, Event, Fault, Record};

/// A run with its rollback writes about 6 kB, and each further try half of that.
const JOURNAL_RESERVE_BYTES: u64 = 256 << 10;
const LOG_RESERVE_BYTES: u64 = 1 << 20;

/// Turns a full disk into a refusal. Use it only before anything is touched.
pub fn refuse_if_disk_full(error: Error) -> Fault {
    if !error.is_disk_full() {
        return error.into();
    }
    let why = cause::chain(&error);
    Fault::refusal(format!("there is no room for a rollback: {why}\nMake room there."))
}

impl Run {
    pub(super) fn reserve_journal(&self) -> Result<(), Error> {
        // The plan may be recorded a second time, and the end marker repeats the first line.
        reserve::for_appending(
            self.env.fs,
            &self.directory.join(JOURNAL),
            JOURNAL_RESERVE_BYTES + self.length,
        )?;
        reserve::for_creating(self.env.fs, &self.directory.join(END_MARKER), self.length + 1024)
    }

    pub fn reserve(&self, profile: &Profile) -> Result<(), Error> {
        self.reserve_journal()?;
        let done = self.load_edits()?;
        for file in &done.files {
            reserve::keep_spare(self.env.fs, &file.path, file.before.as_bytes())?;
        }
        for file in &done.side_files {
            if let Some(content) = file.before.as_ref().and_then(|entry| entry.content.as_ref()) {
                reserve::keep_spare(self.env.fs, &file.path, content)?;
            }
        }
        // Logs for this attempt's restart, the rollback's, and one more after a reboot.
        let restarts = (0..3).map(|later| format!("restart-{}.log", self.state.attempt + later));
        let restarts = restarts.filter(|_| profile.restart.is_some());
        let mut logs = restarts.chain(profile.agents.check.as_ref().map(|_| "check.log".into()));
        logs.try_for_each(|log| {
            reserve::for_appending(self.env.fs, &self.directory.join(log), LOG_RESERVE_BYTES)
        })
    }

    /// Frees the reserved space once no rollback can follow. The journal keeps its own until the
    /// run ends.
    pub fn release_reserve(&self) {
        let logs = files::list(self.env.fs, &self.directory).unwrap_or_default();
        for log in logs.iter().filter(|path| path.extension().is_some_and(|end| end == "log")) {
            let _ = reserve::release(self.env.fs, log);
        }
        let Some(planned) = &self.state.planned else { return };
        let spared: Vec<&PathBuf> =
            planned.paths().filter(|path| reserve::discard_spare(self.env.fs, path)).collect();
        if self.state.direction == Direction::Forward && !self.state.is_superseded() {
            // A spare copy inside a directory has kept the run from removing it, so remove it now.
            let removed = planned.side_files.iter().rev().filter(|entry| entry.after.is_none());
            for entry in removed.filter(|entry| self.env.fs.is_dir(&entry.path)) {
                if spared.iter().any(|file| file.starts_with(&entry.path)) {
                    let _ = side::remove(self.env.fs, &entry.path);
                }
            }
        }
    }
}

impl DamagedRun {
    /// Removes the spare copies of the files that the journal's readable lines name.
    pub fn discard_spares(&self, fs: &dyn Fs) {
        let journal = fs.read(&self.directory.join(JOURNAL)).unwrap_or_default();
        for record in lines::split(&journal).filter_map(lines::decode::<Record>) {
            if let Event::Planned(planned) = record.event {
                planned.paths().for_each(|path| _ = reserve::discard_spare(fs, path));
            }
        }
    }
}
