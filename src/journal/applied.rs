//! What this master's runs, oldest first, say about the changes that it has.

use std::collections::{BTreeMap, BTreeSet};

use super::run::Run;
use super::store::{LocalLock, RunStore};
use crate::change::{Change, ChangeSet};
use crate::host::Error;
use crate::plan::footprint::Footprint;
use crate::protocol::run::event::{Event, RunOptions};
use crate::protocol::run::goal::Goal;
use crate::protocol::run::state::{Outcome, Phase};

/// The runs that applied or took back changes, but for those that were undone.
pub fn effective<'a>(runs: impl IntoIterator<Item = &'a Run>) -> Vec<&'a Run> {
    let runs = Vec::from_iter(runs);
    let rolled_back: BTreeSet<&str> = rollbacks(&runs).into_iter().flatten().collect();
    let mut effective: Vec<&Run> = Vec::new();
    for &run in runs.iter().filter(|run| !rolled_back.contains(&*run.start.run)) {
        let is_done = run.state.phase == Phase::Ended(Outcome::Applied) || run.state.recorded;
        let Some(set) = run.start.goal.set().filter(|_| is_done) else { continue };
        match run.undoes().is_some() || run.state.withdrawn {
            // An earlier run of the very same change was made again only because it had been lost.
            true => effective.retain(|it| Some(&*it.start.run) != run.undoes() && !it.applies(set)),
            false => effective.push(run),
        }
    }
    effective
}

/// Newest first. A run that a corrective change took over may have left its edit in place.
pub fn applying<'a>(runs: impl IntoIterator<Item = &'a Run>) -> impl Iterator<Item = &'a Run> {
    let runs = Vec::from_iter(runs);
    let cancelled: BTreeSet<&str> = rollbacks(&runs).into_iter().flatten().collect();
    runs.into_iter().rev().filter(move |run| {
        matches!(run.start.goal, Goal::Apply(_))
            && !cancelled.contains(&*run.start.run)
            && matches!(run.state.phase, Phase::Ended(Outcome::Applied | Outcome::Superseded))
    })
}

/// By id, each run that a rollout took back, with the run that did so. A rollout that turns round
/// leaves the master as if it had never come.
pub(super) fn rollbacks<'a>(runs: &[&'a Run]) -> Vec<[&'a str; 2]> {
    let rollout = |run: &&'a Run| Some((&*run.start.run, &run.start.part.as_ref()?.rollout));
    let rollouts: BTreeMap<&str, &String> = runs.iter().filter_map(rollout).collect();
    let pair = |later: &&'a Run| {
        let undone = later.undoes()?;
        let applied = later.state.phase == Phase::Ended(Outcome::Applied);
        (applied && later.is_part_of(rollouts.get(undone)?)).then_some([undone, &*later.start.run])
    };
    runs.iter().filter_map(pair).collect()
}

/// The goal that takes `name` back. What a run that was taken over has left, only its backups show.
pub fn revert_goal(runs: &[Run], name: &str, from_pass: usize, is_in_force: bool) -> Goal {
    let last = applying(runs).find(|run| run.start.goal.concerns(name));
    let taken_over = last.filter(|run| run.state.is_superseded() && !is_in_force);
    taken_over.and_then(Run::reverse).unwrap_or(Goal::Apply(ChangeSet::reverting(name, from_pass)))
}

impl RunStore {
    /// For a command that alters what should be in force, and has nothing to do on the master.
    pub fn record_unchanged(
        &self,
        (node, user): (&str, &str),
        (goal, options): (Goal, RunOptions),
        footprints: BTreeMap<String, Footprint>,
        _: &LocalLock,
    ) -> Result<(), Error> {
        self.begin(node, user, goal, options, None, None)?.record(Event::Recorded { footprints })
    }

    /// For an undoing with nothing to do.
    pub fn withdraw(&self, run: &str, user: &str) -> Result<(), Error> {
        self.run(run)?.record(Event::Withdrawn { user: user.into() })
    }
}

impl Run {
    /// The run that it is the exact reverse of.
    pub fn undoes(&self) -> Option<&str> {
        if let Goal::Revert { run, .. } = &self.start.goal { Some(run) } else { None }
    }

    fn applies(&self, set: &ChangeSet) -> bool {
        let own = self.start.goal.set();
        own.is_some_and(|own| {
            !own.changes.is_empty() && own.name == set.name && own.digest() == set.digest()
        })
    }

    /// Whether it took a change back for `rollout revert`, and not in a rollback.
    pub fn is_rollout_revert(&self) -> bool {
        self.start.goal.is_revert()
            && self.start.part.is_some()
            && !self.start.options.rolling_back
            && self.state.phase == Phase::Ended(Outcome::Applied)
    }

    /// A run that only restarted has no old bytes to go back to.
    pub fn reverse(&self) -> Option<Goal> {
        self.state.planned.as_ref()?.paths().next()?;
        Some(Goal::Revert { run: self.start.run.clone(), change: self.start.goal.set()?.clone() })
    }

    /// A run of 0.2.0 has none.
    pub fn has_footprints(&self) -> bool {
        self.state.planned.as_ref().is_some_and(|planned| planned.footprints.is_some())
    }

    /// By name, what it made of the changes that it only brought back, where that was new.
    pub fn synced_footprints(&self) -> impl Iterator<Item = (&String, &Footprint)> {
        let all = self.state.planned.iter().flat_map(|planned| &planned.footprints).flatten();
        all.filter(|(name, _)| self.start.goal.set().is_some_and(|set| set.only_syncs_of(name)))
    }

    /// `None` unless it applied that very change.
    pub fn footprint(&self, change: &Change) -> Option<Footprint> {
        let own = self.start.goal.set()?.changes.iter();
        own.filter(|own| own.name == change.name).find(|own| own.digest() == change.digest())?;
        match &self.state.planned.as_ref()?.footprints {
            Some(footprints) => footprints.get(&change.name).cloned(),
            None => Some(match self.done() {
                Ok(done) => Footprint::of_backups(change, &done),
                Err(_) => Footprint::unknown(change),
            }),
        }
    }
}
