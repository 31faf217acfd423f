//! The state directory: this node's runs, and the lock that allows one at a time.

pub mod prune;
#[cfg(test)]
pub mod tests;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use prune::Pruned;
use serde::{Deserialize, Serialize};

use super::damage::DamagedRun;
use super::id::new_id;
use super::run::{JOURNAL, Run};
use crate::cluster::etcd::Member;
use crate::host::{Error, files};
use crate::ports::fs::{File, Lock, Open};
use crate::ports::{Env, Fs};
use crate::protocol::run::event::{FORMAT, RolloutPosition, RunOptions, Start};
use crate::protocol::run::goal::Goal;
use crate::protocol::run::state::{Outcome, Phase};

/// How many missing end markers are written at a time, since each needs an fsync.
const END_MARKER_BATCH: usize = 200;

pub struct RunStore {
    pub env: Env,
    pub(super) root: PathBuf,
}

/// One reading of all the journals.
pub struct Scan<T> {
    /// What was taken from each run that can be read, oldest first.
    pub runs: Vec<T>,
    pub damaged: Vec<DamagedRun>,
    pub pruned: Pruned,
}

/// An flock that allows one run on this node, or one attempt at a job. The kernel releases it when
/// the process ends.
pub struct LocalLock(#[expect(dead_code, reason = "held for its lock")] Box<dyn File>);

impl LocalLock {
    /// The directory itself is locked, so no lock file has to be written.
    pub fn try_take(fs: &dyn Fs, path: &Path) -> Result<Option<Self>, Error> {
        files::create_directory(fs, path, 0o700)?;
        // Backups become manifests, so whoever can write here is root.
        files::require_trusted(fs, path)?;
        let directory = fs.open(path, Open::Read).map_err(Error::io("open", path))?;
        let is_ours = directory.lock(Lock::Exclusive).map_err(Error::io("lock", path))?;
        Ok(is_ours.then(|| Self(directory)))
    }
}

#[derive(Default, PartialEq)]
pub struct JournalFingerprint(Vec<(PathBuf, u64, Option<Timestamp>)>);

#[derive(Serialize, Deserialize)]
struct CachedMembers {
    format: u32,
    members: Vec<Member>,
}

impl RunStore {
    pub fn new(env: Env, root: PathBuf) -> Self {
        Self { env, root }
    }

    pub fn exists(&self) -> bool {
        self.env.fs.is_dir(&self.root)
    }

    /// `None` while another process holds the local lock.
    pub fn try_local_lock(&self) -> Result<Option<LocalLock>, Error> {
        let local_lock = LocalLock::try_take(self.env.fs, &self.root)?;
        if local_lock.is_some() {
            // Only a killed run leaves a draft snapshot behind, and it contains every Secret.
            let _ = self.env.fs.remove_file(&self.snapshot_draft());
        }
        Ok(local_lock)
    }

    pub fn snapshots(&self) -> PathBuf {
        self.root.join("snapshots")
    }

    pub fn snapshot_draft(&self) -> PathBuf {
        self.snapshots().join(".draft")
    }

    pub fn is_busy(&self) -> bool {
        self.env
            .fs
            .open(&self.root, Open::Read)
            .is_ok_and(|it| !it.lock(Lock::Shared).unwrap_or(false))
    }

    /// The runs that can be read, oldest first.
    #[cfg(test)]
    pub fn runs(&self) -> Result<Vec<Run>, Error> {
        self.filter_map_runs(Some)
    }

    /// The runs that applied or reverted a change, oldest first. Job runs, which may far outnumber
    /// them, are left out. Call `require_intact` before acting on one change.
    pub fn changes(&self) -> Result<Vec<Run>, Error> {
        self.filter_map_runs(|run| run.start.goal.set().is_some().then_some(run))
    }

    /// The newest run that matches. It is an error if a newer damaged run matches by its first
    /// line, so that such a run is not mistaken for no run.
    pub fn newest(&self, wanted: impl Fn(&Run) -> bool) -> Result<Option<Run>, Error> {
        let Scan { mut runs, damaged, .. } = self.scan(|run| wanted(&run).then_some(run))?;
        let newest = runs.pop();
        let is_wanted = |damaged: &&DamagedRun| {
            damaged.sequence() > newest.as_ref().map(|run| run.start.sequence)
                && damaged.without_records(self.env).is_some_and(|run| wanted(&run))
        };
        damaged.iter().rfind(is_wanted).map_or(Ok(newest), |damaged| Err(damaged.into()))
    }

    pub fn damaged(&self) -> Result<Vec<DamagedRun>, Error> {
        Ok(self.scan(|_| None::<()>)?.damaged)
    }

    /// An error if a damaged run may have been the last to affect this change, or may have made it
    /// irreversible.
    pub fn require_intact(&self, name: &str) -> Result<(), Error> {
        let applied = |run: Run| {
            let counts =
                run.start.goal.concerns(name) && run.state.phase == Phase::Ended(Outcome::Applied);
            counts.then(|| (run.start.sequence, run.pass()))
        };
        let Scan { runs, damaged, .. } = self.scan(applied)?;
        let matters = |start: &Start| {
            let (pass, pins) =
                start.rollout_position.as_ref().map_or((0, false), |p| (p.pass, p.irreversible));
            let overtaken = runs.iter().any(|later| later.0 > start.sequence && later.1 <= pass);
            start.goal.concerns(name) && (pins || !overtaken)
        };
        let mut changed = damaged.iter().filter(|damaged| damaged.may_have_changed());
        let unknown = changed.find(|damaged| damaged.start.as_ref().is_some_and(matters));
        unknown.map_or(Ok(()), |damaged| Err(damaged.into()))
    }

    /// What `keep` takes from each run that can be read, oldest first.
    pub fn filter_map_runs<T>(&self, keep: impl Fn(Run) -> Option<T>) -> Result<Vec<T>, Error> {
        Ok(self.scan(keep)?.runs)
    }

    /// Reads the runs one at a time, so that a long history is never all in memory.
    pub fn scan<T>(&self, keep: impl Fn(Run) -> Option<T>) -> Result<Scan<T>, Error> {
        loop {
            let scan = self.scan_once(&keep)?;
            // If pruning ran meanwhile, the scan may have seen only part of the removed runs, so
            // repeat it.
            if scan.pruned == self.pruned() {
                return Ok(scan);
            }
        }
    }

    fn scan_once<T>(&self, keep: &impl Fn(Run) -> Option<T>) -> Result<Scan<T>, Error> {
        let take = |run: Run| {
            let sequence = run.start.sequence;
            Some((sequence, keep(run)?))
        };
        let (pruned, mut newest) = (self.pruned(), NewestRun::default());
        let (mut kept, mut open, mut damaged) = (Vec::new(), Vec::new(), Vec::new());
        let mut superseded = BTreeSet::new();
        for directory in files::list(self.env.fs, &self.root.join("runs"))? {
            if pruned.is_removing(&directory) {
                continue;
            }
            match Run::read(self.env, directory) {
                Ok(None) => {}
                Ok(Some(run)) => {
                    newest.consider(&run.start);
                    if run.state.touched {
                        superseded.extend(run.start.inherits.iter().cloned());
                    }
                    if run.state.is_open() { open.push(run) } else { kept.extend(take(run)) }
                }
                Err(run) => {
                    run.start.iter().for_each(|start| newest.consider(start));
                    damaged.push(*run);
                }
            }
        }
        for mut run in open {
            // Derived from the successor's journal, so that a takeover is one record in one
            // journal.
            if superseded.contains(&run.start.run) {
                run.state.phase = Phase::Ended(Outcome::Superseded);
            } else if newest.shows_ended(&run.start.run, Some(run.start.sequence)) {
                damaged.push(DamagedRun::truncated(run));
                continue;
            }
            kept.extend(take(run));
        }
        for run in &mut damaged {
            run.ended |=
                superseded.contains(&run.id) || newest.shows_ended(&run.id, run.sequence());
        }
        kept.sort_by_key(|(sequence, _)| *sequence);
        damaged.sort_by_key(DamagedRun::sequence);
        Ok(Scan { runs: kept.into_iter().map(|(_, taken)| taken).collect(), damaged, pruned })
    }

    /// Writes the end markers that ended runs lack: runs of 0.2.0, superseded runs, and runs that
    /// were killed just as they ended.
    pub fn write_missing_end_markers(&self, _: &LocalLock) -> Result<(), Error> {
        let lacking = |run: Run| (!run.has_end_marker).then_some((run.start.run, run.state.phase));
        let Scan { runs, damaged, .. } = self.scan(lacking)?;
        // A superseded run may share its spare copies with the open run, so wait until none is
        // open.
        if damaged.iter().any(|run| !run.ended)
            || runs.iter().any(|(_, phase)| !matches!(phase, Phase::Ended(_)))
        {
            return Ok(());
        }
        for (id, phase) in runs.iter().rev().take(END_MARKER_BATCH) {
            let mut run = self.run(id)?;
            run.state.phase = *phase;
            run.release_reserve();
            run.write_end_marker()?;
        }
        Ok(())
    }

    /// Equal for as long as no journal has changed, and far cheaper than reading them.
    pub fn fingerprint(&self) -> JournalFingerprint {
        self.fingerprint_without(&BTreeSet::new())
    }

    /// As `stamp`, but for the `settled` runs only their presence counts.
    pub fn fingerprint_without(&self, settled: &BTreeSet<String>) -> JournalFingerprint {
        let stat = |run: PathBuf| {
            if settled.contains(run.file_name()?.to_str()?) {
                return Some((run, 0, None));
            }
            let journal = self.env.fs.metadata(&run.join(JOURNAL)).ok()?;
            Some((run, journal.len, Some(journal.modified)))
        };
        JournalFingerprint(
            files::list(self.env.fs, &self.root.join("runs"))
                .into_iter()
                .flatten()
                .filter_map(stat)
                .collect(),
        )
    }

    pub fn run(&self, id: &str) -> Result<Run, Error> {
        let directory = self.root.join("runs").join(id);
        Run::load(self.env, directory.clone())?
            .ok_or_else(|| Error::io("read", &directory)(std::io::ErrorKind::NotFound.into()))
    }

    /// The newest run that has not ended. An error if that may be a damaged one.
    pub fn open_run(&self) -> Result<Option<Run>, Error> {
        self.open_runs()?.next_to_recover().map_err(|damaged| (&*damaged).into())
    }

    pub fn open_runs(&self) -> Result<Scan<Run>, Error> {
        let mut scan = self.scan(|run| run.state.is_open().then_some(run))?;
        scan.damaged.retain(|run| !run.ended);
        Ok(scan)
    }

    pub fn begin(
        &self,
        node: &str,
        user: &str,
        goal: Goal,
        options: RunOptions,
        stuck: Option<&Run>,
        part: Option<RolloutPosition>,
    ) -> Result<Run, Error> {
        let at = self.env.now();
        let id = new_id(self.env.clock, at);
        let start = Start {
            format: FORMAT,
            run: id.clone(),
            sequence: self.last_sequence()? + 1,
            at,
            node: node.into(),
            user: user.into(),
            boot: self.env.processes.boot_id(),
            goal,
            options,
            inherits: stuck.map(Run::lineage).unwrap_or_default(),
            rollout_position: part,
        };
        Run::create(self.env, self.root.join("runs").join(id), start)
    }

    fn last_sequence(&self) -> Result<u64, Error> {
        let Scan { runs, damaged, pruned } = self.scan(|run| Some(run.start.sequence))?;
        let damaged = damaged.iter().filter_map(DamagedRun::sequence);
        Ok(runs.into_iter().chain(damaged).fold(pruned.sequence, u64::max))
    }

    /// etcd's members as of the last run. It is only a cache, so a bad file reads as empty.
    pub fn cached_members(&self) -> Vec<Member> {
        let text = files::read(self.env.fs, &self.root.join("members.json")).unwrap_or_default();
        let remembered = serde_json::from_str::<CachedMembers>(&text).ok();
        remembered.filter(|file| file.format == FORMAT).map(|file| file.members).unwrap_or_default()
    }

    pub fn cache_members(&self, members: Vec<Member>) -> Result<(), Error> {
        let text = serde_json::json!(CachedMembers { format: FORMAT, members }).to_string();
        files::create(self.env.fs, &self.root.join("members.json"), &text, 0o600)
    }
}

impl Scan<Run> {
    /// The open run to recover first. An error if that is a damaged one.
    pub fn next_to_recover(mut self) -> Result<Option<Run>, Box<DamagedRun>> {
        let run = self.runs.pop();
        // Only a run that is stuck can have been taken over.
        let is_older = |damaged: &DamagedRun| {
            run.as_ref().is_some_and(|run| {
                !run.state.is_stuck() || run.start.inherits.contains(&damaged.id)
            })
        };
        let damaged = self.damaged.into_iter().rfind(|damaged| !is_older(damaged));
        damaged.map_or(Ok(run), |damaged| Err(damaged.into()))
    }
}

/// The run with the highest sequence number. It began only when every other had ended, except for
/// those that it took over.
#[derive(Default)]
struct NewestRun {
    sequence: u64,
    id: String,
    inherits: Vec<String>,
}

impl NewestRun {
    fn consider(&mut self, start: &Start) {
        if start.sequence > self.sequence {
            let (id, inherits) = (start.run.clone(), start.inherits.clone());
            *self = Self { sequence: start.sequence, id, inherits };
        }
    }

    /// Where the sequence number is lost, the id still tells the second in which the run began.
    fn shows_ended(&self, id: &String, sequence: Option<u64>) -> bool {
        let began = [id, &self.id].map(|id| Some(id.rsplit_once('-')?.0));
        let earlier = matches!(began, [Some(own), Some(newest)] if own < newest);
        sequence.map_or(earlier, |sequence| sequence < self.sequence) && !self.inherits.contains(id)
    }
}
