//! Works out from this master's runs, oldest first, which changes it has.

use std::collections::{BTreeMap, BTreeSet};

use super::run::Run;
use super::store::{LocalLock, RunStore};
use crate::change::{Change, ChangeSet};
use crate::host::Error;
use crate::plan::footprint::Footprint;
use crate::protocol::run::event::{Event, RunOptions};
use crate::protocol::run::goal::Goal;
use crate::protocol::run::state::{Outcome, Phase};

/// The runs that applied or reverted changes, except those that were later undone.
pub fn effective_runs<'a>(runs: impl IntoIterator<Item = &'a Run>) -> Vec<&'a Run> {
    let runs = Vec::from_iter(runs);
    let rolled_back: BTreeSet<&str> = rollbacks(&runs).into_iter().flatten().collect();
    let mut effective: Vec<&Run> = Vec::new();
    for &run in runs.iter().filter(|run| !rolled_back.contains(&*run.start.run)) {
        let is_done = run.state.phase == Phase::Ended(Outcome::Applied) || run.state.recorded;
        let Some(set) = run.start.goal.set().filter(|_| is_done) else { continue };
        match run.undoes().is_some() || run.state.withdrawn {
            // Earlier runs of the same change go too: it was applied again only because it had been
            // lost.
            true => effective.retain(|it| Some(&*it.start.run) != run.undoes() && !it.applies(set)),
            false => effective.push(run),
        }
    }
    effective
}

/// The runs that applied a change, newest first. They include runs that a corrective change took
/// over, which may have left their edit in place.
pub fn applying_runs<'a>(runs: impl IntoIterator<Item = &'a Run>) -> impl Iterator<Item = &'a Run> {
    let runs = Vec::from_iter(runs);
    let cancelled: BTreeSet<&str> = rollbacks(&runs).into_iter().flatten().collect();
    runs.into_iter().rev().filter(move |run| {
        matches!(run.start.goal, Goal::Apply(_))
            && !cancelled.contains(&*run.start.run)
            && matches!(run.state.phase, Phase::Ended(Outcome::Applied | Outcome::Superseded))
    })
}

/// Pairs of ids: a run that its rollout rolled back, and the run that did so. A rollout that rolls
/// back leaves the master as if it had never run there.
pub(super) fn rollbacks<'a>(runs: &[&'a Run]) -> Vec<[&'a str; 2]> {
    let rollout =
        |run: &&'a Run| Some((&*run.start.run, &run.start.rollout_position.as_ref()?.rollout));
    let rollouts: BTreeMap<&str, &String> = runs.iter().filter_map(rollout).collect();
    let pair = |later: &&'a Run| {
        let undone = later.undoes()?;
        let applied = later.state.phase == Phase::Ended(Outcome::Applied);
        (applied && later.is_part_of(rollouts.get(undone)?)).then_some([undone, &*later.start.run])
    };
    runs.iter().filter_map(pair).collect()
}

/// The goal that reverts `name`. If its run was taken over, only that run's backups show what it
/// left.
pub fn revert_goal(runs: &[Run], name: &str, from_pass: usize, is_in_force: bool) -> Goal {
    let last = applying_runs(runs).find(|run| run.start.goal.concerns(name));
    let taken_over = last.filter(|run| run.state.is_superseded() && !is_in_force);
    taken_over
        .and_then(Run::reverse_goal)
        .unwrap_or(Goal::Apply(ChangeSet::reverting(name, from_pass)))
}

impl RunStore {
    /// Records a command that changes the desired state but has nothing to do on the master.
    pub fn record_unchanged(
        &self,
        (node, user): (&str, &str),
        (goal, options): (Goal, RunOptions),
        footprints: BTreeMap<String, Footprint>,
        _: &LocalLock,
    ) -> Result<(), Error> {
        self.begin(node, user, goal, options, None, None)?.record(Event::Recorded { footprints })
    }

    /// Marks a run as undone where undoing it needs no change on the master.
    pub fn withdraw(&self, run: &str, user: &str) -> Result<(), Error> {
        self.run(run)?.record(Event::Withdrawn { user: user.into() })
    }
}

impl Run {
    /// The id of the run that this one exactly reverses.
    pub fn undoes(&self) -> Option<&str> {
        if let Goal::Revert { run, .. } = &self.start.goal { Some(run) } else { None }
    }

    fn applies(&self, set: &ChangeSet) -> bool {
        let own = self.start.goal.set();
        own.is_some_and(|own| {
            !own.changes.is_empty() && own.name == set.name && own.digest() == set.digest()
        })
    }

    /// Whether the run reverted a change for `rollout revert`, and not as part of a rollback.
    pub fn is_rollout_revert(&self) -> bool {
        self.start.goal.is_revert()
            && self.start.rollout_position.is_some()
            && !self.start.options.rolling_back
            && self.state.phase == Phase::Ended(Outcome::Applied)
    }

    /// The goal that reverses this run. `None` if it only restarted, and so has no old files to
    /// restore.
    pub fn reverse_goal(&self) -> Option<Goal> {
        self.state.planned.as_ref()?.paths().next()?;
        Some(Goal::Revert { run: self.start.run.clone(), change: self.start.goal.set()?.clone() })
    }

    /// Runs of 0.2.0 recorded no footprints.
    pub fn has_footprints(&self) -> bool {
        self.state.planned.as_ref().is_some_and(|planned| planned.footprints.is_some())
    }

    /// By change name, what the run added to the footprints of the changes that it only synced.
    pub fn synced_footprints(&self) -> impl Iterator<Item = (&String, &Footprint)> {
        let all = self.state.planned.iter().flat_map(|planned| &planned.footprints).flatten();
        all.filter(|(name, _)| self.start.goal.set().is_some_and(|set| set.only_syncs_change(name)))
    }

    /// `None` unless the run applied exactly this change.
    pub fn footprint(&self, change: &Change) -> Option<Footprint> {
        let own = self.start.goal.set()?.changes.iter();
        own.filter(|own| own.name == change.name).find(|own| own.digest() == change.digest())?;
        match &self.state.planned.as_ref()?.footprints {
            Some(footprints) => footprints.get(&change.name).cloned(),
            None => Some(match self.load_edits() {
                Ok(done) => Footprint::of_backups(change, &done),
                Err(_) => Footprint::unknown(change),
            }),
        }
    }
}
