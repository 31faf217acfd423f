//! Finds the run that needs recovery, if any. Where a journal is unclear, the records in etcd
//! decide.

#[cfg(test)]
mod tests;

use std::path::PathBuf;

use jiff::Timestamp;

use crate::cause;
use crate::host::{Error, agents};
use crate::journal::damage::DamagedRun;
use crate::journal::run::Run;
use crate::journal::store::{LocalLock, RunStore};
use crate::observe::desired;
use crate::observe::master::Master;
use crate::protocol::lock;
use crate::protocol::records::{ClusterState, Lock};
use crate::protocol::run::event::{Fault, Step};
use crate::protocol::run::state::{Outcome, Phase};

pub enum OpenRun {
    None,
    Interrupted(Box<Run>),
    /// It may have ended long ago, so only a person may resume it.
    Unconfirmed(Box<Run>),
    Damaged(Box<DamagedRun>),
}

/// What shows whether a run has ended, apart from the journals.
struct Evidence {
    /// `None` while etcd does not answer.
    cluster_state: Option<ClusterState>,
    agents_held: bool,
}

impl Evidence {
    /// Whether one of these runs may still be open: the host agents are held, or the lock or a
    /// record of its forced release names the run.
    fn shows_open(&self, lineage: &[String]) -> bool {
        let in_etcd = |cluster_state: &ClusterState| {
            let holder = match &cluster_state.lock {
                Lock::Free => None,
                Lock::Held(holder) => Some(&holder.who),
                Lock::Unreadable(_) => return true,
            };
            let forced =
                cluster_state.overrides.iter().filter(|record| record.action != "break-glass");
            let forced = forced.filter_map(|record| record.subject.as_ref());
            holder
                .into_iter()
                .chain(&cluster_state.down)
                .chain(forced)
                .any(|who| lineage.contains(&who.run))
        };
        self.agents_held || self.cluster_state.as_ref().is_some_and(in_etcd)
    }

    /// Whether a journal from 0.2.0 reads as open only because it was truncated. A master publishes
    /// a proof when it releases the lock, so a proof newer than the last record shows that the run
    /// ended.
    fn shows_truncated(&self, run: &Run) -> bool {
        let last: Timestamp = run.records.last().map_or(run.start.at, |record| record.at);
        let mut proofs = self.cluster_state.iter().flat_map(|cluster_state| &cluster_state.proofs);
        run.predates_end_markers
            && !matches!(run.state.phase, Phase::At(Step::Hold | Step::Release))
            && !self.shows_open(&run.lineage())
            && proofs.any(|proof| proof.node == run.start.node && proof.at > last)
    }

    fn shows_ended(&self, run: &DamagedRun) -> bool {
        let needs_lock = run.start.as_ref().is_none_or(|start| start.options.break_glass.is_none());
        self.cluster_state.is_some() && needs_lock && !self.shows_open(&run.lineage())
    }

    fn allows_resuming(&self, run: &Run) -> bool {
        // A run that has restarted something is finished, not undone. That restart may also be why
        // etcd does not answer.
        let undoes_nothing = run.state.disrupted
            || run.state.phase == Phase::At(Step::Release)
            || self.cluster_state.is_some() && !run.state.touched;
        !run.predates_end_markers || undoes_nothing || self.shows_open(&run.lineage())
    }
}

pub async fn find_open_run(master: &Master, local_lock: &LocalLock) -> Result<OpenRun, Error> {
    let open = master.store.open_runs()?;
    let in_doubt = !open.damaged.is_empty() || open.runs.iter().any(|run| run.predates_end_markers);
    let cluster_state = if in_doubt { master.cluster_state().await.ok() } else { None };
    classify_open_run(
        &master.store,
        &Evidence { cluster_state, agents_held: !held_agents(master).is_empty() },
        local_lock,
    )
}

fn classify_open_run(
    store: &RunStore,
    evidence: &Evidence,
    _: &LocalLock,
) -> Result<OpenRun, Error> {
    let open = store.open_runs()?;
    let truncated = open.runs.into_iter().filter(|run| evidence.shows_truncated(run));
    let ended = open.damaged.into_iter().filter(|run| evidence.shows_ended(run));
    for run in truncated.map(DamagedRun::truncated).chain(ended) {
        tracing::warn!("{run}");
        run.write_end_marker(store.env.fs)?;
    }
    Ok(match store.open_runs()?.next_to_recover() {
        Ok(None) => OpenRun::None,
        Ok(Some(run)) if evidence.allows_resuming(&run) => OpenRun::Interrupted(run.into()),
        Ok(Some(run)) => OpenRun::Unconfirmed(run.into()),
        Err(damaged) => OpenRun::Damaged(damaged),
    })
}

pub fn unconfirmed_message(run: &Run) -> String {
    format!(
        "run {} was either interrupted, or its journal was cut short after it had ended, and etcd \
         does not tell which\nSee `quorate history {0}`, then run `quorate recover` with --undo or \
         --finish.",
        run.start.run
    )
}

pub fn held_agents(master: &Master) -> Vec<&str> {
    let units = master.profile().agents.units.iter().map(String::as_str);
    units.filter(|unit| agents::is_held(master.env.fs, unit)).collect()
}

/// Writes missing end markers and prunes old runs. A failure is only logged.
pub async fn clean_up_journals(master: &Master, local_lock: &LocalLock) {
    let mut pruned = Ok(());
    // Only etcd knows which rollouts still need their runs.
    if master.store.may_need_pruning()
        && let Ok(cluster_state) = master.cluster_state().await
        && cluster_state.unreadable.is_empty()
        && !cluster_state.restored
    {
        pruned = master.store.prune(&cluster_state, local_lock);
    }
    for error in [pruned, master.store.write_missing_end_markers(local_lock)]
        .into_iter()
        .filter_map(Result::err)
    {
        tracing::warn!("cannot clean up the journals: {}", cause::chain(&error));
    }
}

/// Abandons every damaged run, and returns where each directory was moved. If one may still be
/// open, the master must be healthy; the lock and the hold on the host agents are then released.
pub async fn abandon(
    master: &Master,
    user: &str,
    local_lock: &LocalLock,
) -> Result<Vec<PathBuf>, Fault> {
    let store = &master.store;
    if let OpenRun::Damaged(_) = find_open_run(master, local_lock).await? {
        require_healthy(master).await?;
        let open = store.open_runs()?;
        let held = held_agents(master);
        if !held.is_empty() {
            agents::release_hold(master.env, &held).await?;
        }
        let lineages = open.damaged.iter().flat_map(DamagedRun::lineage);
        let ids = lineages.chain(open.runs.iter().flat_map(Run::lineage)).collect();
        let release =
            |cluster_state: &_| (lock::acknowledge(cluster_state, &master.settings.node, &ids), ());
        master.state_store().await?.update(release).await?;
        for mut run in open.runs {
            run.state.phase = Phase::Ended(Outcome::Superseded);
            run.release_reserve();
            run.write_end_marker()?;
        }
        for run in &open.damaged {
            run.discard_spares(master.env.fs);
            run.write_end_marker(master.env.fs)?;
        }
    }
    Ok(set_aside_damaged_runs(store, user)?)
}

/// Moves the damaged runs that have ended out of the history. Older runs of the same change may be
/// out of date, so they are withdrawn and no longer checked for drift.
fn set_aside_damaged_runs(store: &RunStore, user: &str) -> Result<Vec<PathBuf>, Error> {
    let (runs, mut moved) = (store.changes()?, Vec::new());
    for damaged in store.damaged()?.iter().filter(|run| run.ended) {
        let is_outdated = |run: &&Run| {
            damaged.may_have_changed()
                && damaged.goal().is_some_and(|goal| goal.name() == run.name())
                && Some(run.start.sequence) < damaged.sequence()
        };
        for run in desired::runs_in_force(&runs).into_iter().filter(is_outdated) {
            store.withdraw(&run.start.run, user)?;
        }
        moved.push(store.set_aside(damaged)?);
    }
    Ok(moved)
}

async fn require_healthy(master: &Master) -> Result<(), Fault> {
    let (node, mut reasons) = (master.node().await, Vec::new());
    for component in node.components() {
        let problem = node.component_status(component).await.check_running_as_intended().err();
        reasons.extend(problem.map(|reason| format!("{component}: {reason}")));
    }
    if node.live_manifests.sources.is_empty() {
        reasons.push(format!("there is no pod in {}", master.profile().manifests.display()));
    }
    if reasons.is_empty() {
        return Ok(());
    }
    let message = format!(
        "the lock is kept until {} is healthy\n{}\nRepair the files by hand, then run this again.",
        master.settings.node,
        reasons.join("\n")
    );
    Err(Fault::refusal(message))
}
