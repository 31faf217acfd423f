//! Removing the runs that nothing needs any more.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{LocalLock, RunStore};
use crate::host::{Error, files};
use crate::journal::damage::DamagedRun;
use crate::journal::run::Run;
use crate::journal::{applied, merge};
use crate::ports::Fs;
use crate::ports::fs::Open;
use crate::protocol::records::{ClusterState, Lock};
use crate::protocol::rollout::Rollout;
use crate::protocol::run::goal::Goal;
use crate::protocol::run::state::{Outcome, Phase};

const FORMAT: u32 = 1;
/// This many of the newest runs are kept for `history`, whatever they did.
const KEPT_RECENT_RUNS: usize = 100;
/// How many runs of one change are kept: enough for the agent to count its attempts to reapply it.
const KEPT_RUNS_PER_CHANGE: usize = 5;
/// How many earlier values of one flag can be restored by reverting one change after another.
const KEPT_VALUES_PER_FLAG: usize = 20;

/// A summary of the runs that have been pruned.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pruned {
    format: u32,
    /// The highest sequence number that any of them had.
    pub sequence: u64,
    pub outcomes: BTreeMap<String, u64>,
    /// Runs that count as removed, though their directories may still exist. Some runs make sense
    /// only together, so all are removed in one step.
    removing: BTreeSet<String>,
}

impl Pruned {
    pub fn is_removing(&self, directory: &Path) -> bool {
        directory.file_name().is_some_and(|id| self.removing.contains(&*id.to_string_lossy()))
    }

    fn add(&mut self, sequence: Option<u64>, outcome: Option<Outcome>) {
        self.sequence = self.sequence.max(sequence.unwrap_or_default());
        if let Some(outcome) = outcome {
            *self.outcomes.entry(crate::word(outcome)).or_default() += 1;
        }
    }
}

impl RunStore {
    /// Only counters depend on it, so a bad file reads as empty.
    pub(super) fn pruned(&self) -> Pruned {
        let text = files::read(self.env.fs, &self.pruned_path()).unwrap_or_default();
        serde_json::from_str(&text).unwrap_or_default()
    }

    fn pruned_path(&self) -> PathBuf {
        self.root.join("pruned.json")
    }

    fn save(&self, pruned: &mut Pruned) -> Result<(), Error> {
        pruned.format = FORMAT;
        files::create(
            self.env.fs,
            &self.pruned_path(),
            serde_json::json!(pruned).to_string(),
            0o600,
        )
    }

    pub fn may_need_pruning(&self) -> bool {
        files::list(self.env.fs, &self.root.join("runs"))
            .is_ok_and(|runs| runs.len() > KEPT_RECENT_RUNS)
    }

    pub fn prune(&self, cluster_state: &ClusterState, _: &LocalLock) -> Result<(), Error> {
        let scan = self.scan(|run| Some(Run { records: Vec::new(), ..run }))?;
        let (needed, mut pruned) =
            (needed(self.env.fs, &scan.runs, &scan.damaged, cluster_state), scan.pruned);
        for run in scan.runs.iter().filter(|run| !needed.contains(&*run.start.run)) {
            let Phase::Ended(outcome) = run.state.phase else { continue };
            pruned.add(Some(run.start.sequence), Some(outcome));
            pruned.removing.extend(run.directory.file_name().map(|id| id.to_string_lossy().into()));
        }
        if pruned.removing.is_empty() || pruned.format > FORMAT {
            return Ok(());
        }
        self.save(&mut pruned)?;
        for id in std::mem::take(&mut pruned.removing) {
            let directory = self.root.join("runs").join(id);
            match self.env.fs.remove_dir_all(&directory) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                other => other.map_err(Error::io("remove", &directory))?,
            }
        }
        let synced =
            self.env.fs.open(&self.root.join("runs"), Open::Read).and_then(|runs| runs.sync());
        synced.map_err(Error::io("sync", &self.root))?;
        self.save(&mut pruned)
    }

    /// Takes a damaged run out of the history. Its backups may be needed, so it is not deleted.
    pub fn set_aside(&self, run: &DamagedRun) -> Result<PathBuf, Error> {
        let (folder, mut pruned) = (self.root.join("abandoned"), self.pruned());
        files::create_directory(self.env.fs, &folder, 0o700)?;
        let target = folder.join(&run.id);
        let moved = self
            .env
            .fs
            .rename(&run.directory, &target)
            .and_then(|()| files::sync_parent(self.env.fs, &target));
        moved.map_err(Error::io("move", &run.directory))?;
        pruned.add(run.sequence(), run.outcome);
        self.save(&mut pruned).map(|()| target)
    }
}

/// By id, the runs that must stay. `runs` come oldest first.
fn needed<'a>(
    fs: &dyn Fs,
    runs: &'a [Run],
    damaged: &[DamagedRun],
    cluster_state: &'a ClusterState,
) -> BTreeSet<&'a str> {
    let mut kept: Vec<&Run> = runs.iter().rev().take(KEPT_RECENT_RUNS).collect();
    kept.extend(in_use(runs, damaged, cluster_state));
    // If the active rollout rolls back, the changes from before it are in force again.
    let before = |active: &Rollout| runs.iter().filter(|run| !run.is_part_of(&active.id)).collect();
    let views = [Some(Vec::from_iter(runs)), cluster_state.rollouts.active().map(before)];
    kept.extend(views.iter().flatten().flat_map(|view| in_effect(view, cluster_state)));
    let is_irreversible =
        |run: &&Run| run.start.rollout_position.as_ref().is_some_and(|part| part.irreversible);
    kept.extend(newest_of_each(runs.iter().filter(is_irreversible)));
    // A job looks for the run of its open attempt, which is its newest.
    kept.extend(newest_of_each(runs.iter().filter(|run| run.start.goal.job_action().is_some())));
    kept.extend(runs_with_unique_backups(runs));
    // A restored etcd snapshot holds the lock of the run that saved it, and changes that were
    // reverted since. Both kinds of run are needed to sort that out.
    kept.extend(
        runs.iter().filter(|run| run.state.snapshot.as_ref().is_some_and(|path| fs.exists(path))),
    );
    kept.extend(newest_of_each(runs.iter().filter(|run| run.is_rollout_revert())));

    // If a change's run is kept, keep the run that ended it too, or it would be in force again.
    let mut count = 0;
    while count != kept.len() {
        count = kept.len();
        for ending_run in views.iter().flatten().flat_map(|view| ending_runs(view)) {
            let ends = |run: &&Run| ends(ending_run, run);
            if !kept.iter().any(|run| std::ptr::eq(*run, ending_run)) && kept.iter().any(ends) {
                kept.push(ending_run);
            }
        }
    }
    let mut ids: BTreeSet<&str> = kept.iter().map(|run| &*run.start.run).collect();
    for pair in applied::rollbacks(&Vec::from_iter(runs)) {
        if pair.iter().any(|id| ids.contains(id)) {
            ids.extend(pair);
        }
    }
    ids
}

/// The runs that a recovery, the lock or a rollout refers to.
fn in_use<'a>(
    runs: &'a [Run],
    damaged: &[DamagedRun],
    cluster_state: &ClusterState,
) -> Vec<&'a Run> {
    let mut ids: BTreeSet<String> = damaged.iter().flat_map(DamagedRun::lineage).collect();
    // Until a superseded run has its end marker, only its successor's journal shows that it has
    // ended.
    let unmarked = runs.iter().filter(|run| run.state.is_superseded() && !run.has_end_marker);
    ids.extend(unmarked.map(|run| run.start.run.clone()));
    for run in runs.iter().filter(|run| run.state.is_open()) {
        ids.extend(run.lineage());
        if let Goal::Revert { run, .. } = &run.start.goal {
            ids.insert(run.clone());
        }
    }
    if let Lock::Held(holder) = &cluster_state.lock {
        ids.insert(holder.who.run.clone());
    }
    let is_used = |run: &&Run| {
        ids.contains(&run.start.run)
            // It may be what shows that an older run was superseded.
            || run.start.inherits.iter().any(|id| ids.contains(id))
            || cluster_state.rollouts.recent.iter().any(|rollout| run.is_part_of(&rollout.id))
    };
    runs.iter().filter(is_used).collect()
}

/// The runs that can end an earlier change: for each name, the last that cleared it, the last that
/// undid each version of it, and the last that applied each shape (see `Change::shape`).
fn ending_runs<'a>(runs: &[&'a Run]) -> Vec<&'a Run> {
    let (mut last, effective) = (BTreeMap::new(), applied::effective_runs(runs.iter().copied()));
    for &run in &effective {
        let Some(set) = run.start.goal.set() else { continue };
        let cleared = set.names().filter(|name| set.drops(name, usize::MAX));
        last.extend(cleared.map(|name| ((name, set.from_pass.to_string()), run)));
        last.extend(set.changes.iter().map(|change| ((&change.name, change.scope_digest()), run)));
    }
    let rolled_back = BTreeSet::from_iter(applied::rollbacks(runs).into_iter().flatten());
    for &run in runs.iter().filter(|run| !rolled_back.contains(&*run.start.run)) {
        let undoes = run.undoes().is_some() && run.state.phase == Phase::Ended(Outcome::Applied);
        let set = run.start.goal.set().filter(|_| undoes || run.state.withdrawn);
        last.extend(set.map(|set| ((&set.name, format!("undo {}", set.digest())), run)));
    }
    last.into_values().collect()
}

fn ends(later: &Run, earlier: &Run) -> bool {
    let mut names = earlier.start.goal.set().into_iter().flat_map(|set| set.names());
    earlier.start.sequence < later.start.sequence && names.any(|it| later.start.goal.concerns(it))
}

/// The runs that `drift`, `revert` and the agent read for the changes that this master has or
/// should have.
fn in_effect<'a>(runs: &[&'a Run], cluster_state: &'a ClusterState) -> Vec<&'a Run> {
    let mut kept = without_overridden(merge::runs_in_force(runs.iter().copied()));
    let superseded =
        applied::applying_runs(runs.iter().copied()).filter(|it| it.state.is_superseded());
    kept.extend(newest_of_each(Vec::from_iter(superseded).into_iter().rev()));
    let entries = &cluster_state.rollouts.entries;
    let is_recorded = |run: &&&Run| entries.iter().any(|entry| run.is_part_of(&entry.rollout));
    kept.extend(runs.iter().filter(is_recorded));

    // 0.2.0 did not carry original values forward, so only an earlier run of it may know them.
    let is_old = |run: &&Run| run.state.planned.is_some() && !run.has_footprints();
    let newest = kept.iter().copied().filter(is_old).map(|run| run.start.sequence).max();
    let applied = applied::applying_runs(runs.iter().copied()).filter(is_old);
    kept.extend(applied.filter(|run| Some(run.start.sequence) < newest));

    let own = kept.iter().filter_map(|run| run.start.goal.set()).flat_map(|set| set.names());
    let names: BTreeSet<&String> = own.chain(entries.iter().map(|entry| &entry.change)).collect();
    let has_originals = |run: &&&Run| run.synced_footprints().any(|(it, _)| names.contains(it));
    kept.extend(runs.iter().filter(has_originals));
    let mut counts: BTreeMap<(&str, bool), usize> = BTreeMap::new();
    for run in runs.iter().rev() {
        for name in names.iter().filter(|name| run.start.goal.concerns_or_syncs(name)) {
            let count = counts.entry((name, run.state.touched)).or_default();
            *count += 1;
            kept.extend((*count <= KEPT_RUNS_PER_CHANGE).then_some(*run));
        }
    }
    kept
}

/// Leaves out the changes that only set flags, each of which many later changes have set again.
/// Nothing of those is in force, and `drift` has nothing to compare.
fn without_overridden(in_force: Vec<&Run>) -> Vec<&Run> {
    let (mut later, mut kept) = (HashMap::new(), Vec::new());
    for run in in_force.into_iter().rev() {
        let Some(set) = run.start.goal.set() else { continue };
        let mut overridden = true;
        for (change, edit) in
            set.changes.iter().flat_map(|it| it.edits.iter().map(move |e| (it, e)))
        {
            overridden &= edit.is_only_arguments();
            for (setting, _) in edit.arguments() {
                let count: &mut usize = later.entry((edit.component, setting)).or_default();
                overridden &= *count >= KEPT_VALUES_PER_FLAG;
                // A change that a Kubernetes upgrade may retire, or that may not have applied, does
                // not override earlier ones permanently.
                *count += usize::from(change.when.kubernetes.is_none() && !edit.if_present);
            }
        }
        kept.extend((!overridden).then_some(run));
    }
    kept
}

/// The newest run of each change or job, in each pass. `runs` come oldest first.
fn newest_of_each<'a>(runs: impl IntoIterator<Item = &'a Run>) -> impl Iterator<Item = &'a Run> {
    let by_name = runs.into_iter().map(|run| ((run.name(), run.pass()), run));
    by_name.collect::<BTreeMap<_, _>>().into_values()
}

/// The newest run that holds each replaced version of a side file, and each version of a secret
/// one. A key that was in use only briefly may be the only one that decrypts some data.
fn runs_with_unique_backups(runs: &[Run]) -> impl Iterator<Item = &Run> {
    let mut by_digest = BTreeMap::new();
    for run in runs.iter().filter(|run| run.state.touched) {
        for file in run.state.planned.iter().flat_map(|planned| &planned.side_files) {
            let versions = file.before.iter().chain(file.after.iter().filter(|_| file.secret));
            by_digest.extend(versions.filter_map(|stored| Some((stored.digest.as_ref()?, run))));
        }
    }
    by_digest.into_values()
}
