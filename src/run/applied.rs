//! What this master's runs, oldest first, say about the changes that it has.

use std::collections::{BTreeMap, BTreeSet};

use super::event::Event;
use super::goal::Goal;
use super::journal::Run;
use super::state::{Outcome, Phase};
use super::store::Store;
use crate::host::Error;

/// The runs whose change should still hold.
pub fn standing<'a>(runs: impl IntoIterator<Item = &'a Run>) -> Vec<&'a Run> {
    let mut by_name: BTreeMap<&str, Vec<&Run>> = BTreeMap::new();
    for run in effective(runs) {
        let passes = by_name.entry(run.name()).or_default();
        passes.retain(|old| old.pass() < run.pass());
        passes.extend(Some(run).filter(|_| matches!(run.start.goal, Goal::Apply(_))));
    }
    let mut standing: Vec<_> = by_name.into_values().flatten().collect();
    standing.retain(|run| !run.state.withdrawn);
    standing.sort_by_key(|run| run.start.sequence);
    standing
}

/// The runs that applied or reverted a change, but for those of a rollout that turned round.
pub(super) fn effective<'a>(runs: impl IntoIterator<Item = &'a Run>) -> Vec<&'a Run> {
    let mut runs = Vec::from_iter(runs);
    let cancelled: BTreeSet<&str> = rollbacks(&runs).into_iter().flatten().collect();
    runs.retain(|run| {
        run.start.goal.change().is_some()
            && run.state.phase == Phase::Ended(Outcome::Applied)
            && !cancelled.contains(&*run.start.run)
    });
    runs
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
        let Goal::Revert { run, .. } = &later.start.goal else { return None };
        let applied = later.state.phase == Phase::Ended(Outcome::Applied);
        (applied && later.is_part_of(rollouts.get(&**run)?)).then_some([&**run, &*later.start.run])
    };
    runs.iter().filter_map(pair).collect()
}

/// For a revert with nothing to do.
pub fn withdraw(store: &Store, name: &str, user: &str) -> Result<(), Error> {
    for run in standing(&store.changes()?).into_iter().filter(|run| run.name() == name) {
        store.run(&run.start.run)?.record(Event::Withdrawn { user: user.into() })?;
    }
    Ok(())
}

impl Run {
    /// Whether it took a change back for `rollout revert`, and not in a rollback.
    pub fn is_rollout_revert(&self) -> bool {
        matches!(self.start.goal, Goal::Revert { .. })
            && self.start.part.is_some()
            && !self.start.consent.rolling_back
            && self.state.phase == Phase::Ended(Outcome::Applied)
    }
    /// A run that only restarted has no old bytes to go back to.
    pub fn reverse(&self) -> Option<Goal> {
        self.state.planned.as_ref()?.paths().next()?;
        Some(Goal::Revert {
            run: self.start.run.clone(),
            change: self.start.goal.change()?.clone(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::tests::recipe;
    use crate::run::event::Part;

    #[test]
    fn a_rollout_that_turned_round_leaves_the_earlier_version_standing() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::new(folder.path().into());
        let applied = |goal, rollout: Option<&str>| {
            let part = rollout.map(|id| Part {
                rollout: id.into(),
                round: 0,
                pass: 0,
                irreversible: false,
            });
            let mut run = store.begin("m1", "root", goal, Default::default(), None, part).unwrap();
            run.state.phase = Phase::Ended(Outcome::Applied);
            run
        };
        let change = || recipe("cronjob-controller-v2");
        let own = applied(Goal::Apply(change()), None);
        let rolled_out = applied(Goal::Apply(change()), Some("r"));
        let back = Goal::Revert { run: rolled_out.start.run.clone(), change: change() };
        let runs = [own, rolled_out, applied(back, Some("r"))];
        let ids =
            |runs: &[Run]| Vec::from_iter(standing(runs).iter().map(|run| run.start.run.clone()));
        assert_eq!(ids(&runs[..2]), [&*runs[1].start.run]);
        assert_eq!(ids(&runs), [&*runs[0].start.run]);
    }
}
