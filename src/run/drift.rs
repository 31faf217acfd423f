//! Comparing this master with the changes that it should have.

use std::path::Path;

use jiff::Timestamp;

use super::applied;
use super::event::{Fault, Planned};

use super::journal::Run;
use super::master::Master;

use crate::change::{Change, Edit, Setting};
use crate::cluster::records::Board;
use crate::cluster::rollout::{CHANGE, Paper, Standing};
use crate::plan::drift::{self, Drift};
use crate::run::proposal;

pub struct Wanted {
    pub change: Change,
    pub since: Timestamp,
}

/// Oldest first: what was rolled out, unless this master has a later version of its own, and what
/// was applied here alone. A change in passes is there once for each.
pub async fn wanted(master: &Master, board: Option<&Board>) -> Result<Vec<Wanted>, Fault> {
    let runs = master.store.changes()?;
    let applied = applied::standing(&runs);
    let (mut own, mut wanted) = (applied.clone(), Vec::new());
    let rollouts = board.map(Board::known_rollouts).transpose()?;
    let was_restored = board.is_some_and(|board| board.ever_restored);
    for standing in rollouts.iter().flat_map(|rollouts| &rollouts.standing) {
        if was_restored && runs.iter().any(|run| reverts(run, standing)) {
            continue;
        }
        own.retain(|run| {
            run.name() != standing.change
                || !run.is_part_of(&standing.rollout) && run.start.at > standing.at
        });
        if own.iter().all(|run| run.name() != standing.change) {
            let paper: Paper = master.ledger().await?.paper(&standing.rollout, CHANGE).await?;
            let passes = paper.passes().into_iter();
            wanted.extend(passes.map(|pass| Wanted { change: pass.change, since: standing.at }));
        }
    }
    wanted.extend(own.iter().filter_map(|run| {
        Some(Wanted { change: run.start.goal.change()?.clone(), since: run.start.at })
    }));
    wanted.sort_by_key(|wanted| wanted.since);
    for Wanted { change, .. } in &mut wanted {
        let made = applied
            .iter()
            .filter(|run| run.start.goal.change().is_some_and(|c| c.digest() == change.digest()));
        if let Some(planned) = made.filter_map(|run| run.state.planned.as_ref()).next_back() {
            *change = as_made(change, planned);
        }
    }
    Ok(wanted)
}

fn as_made(change: &Change, planned: &Planned) -> Change {
    let was_made = |edit: &Edit| {
        let was_set = |(setting, values): (&Setting, &Vec<String>)| {
            planned.expects.iter().any(|e| {
                (e.component, &e.setting, e.after.as_ref())
                    == (edit.component, setting, Some(values))
                    && e.before != e.after
            })
        };
        edit.arguments().next().is_some() && edit.arguments().all(was_set)
    };
    change.as_made(was_made, |path| planned.side.iter().any(|file| file.path == Path::new(path)))
}

/// A snapshot of etcd knows nothing of a `rollout revert` that came after it.
fn reverts(run: &Run, standing: &Standing) -> bool {
    run.is_rollout_revert() && run.name() == standing.change && run.start.at > standing.at
}

pub async fn compare(master: &Master, wanted: &[Wanted]) -> Result<Vec<Drift>, Fault> {
    let changes: Vec<_> = wanted.iter().map(|wanted| &wanted.change).collect();
    let mut verdicts = match changes.is_empty() {
        true => Vec::new(),
        false => drift::compare(&changes, &proposal::facts(master).await?),
    };
    master.store.damaged()?.iter().for_each(|run| run.add_doubt(&mut verdicts));
    Ok(verdicts)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::tests::recipe;
    use crate::run::event::Part;
    use crate::run::goal::Goal;
    use crate::run::state::{Outcome, Phase};
    use crate::run::store::Store;

    #[test]
    fn a_default_that_a_recipe_wrote_is_watched_and_a_value_that_it_kept_is_not() {
        let set = |flag: &str, value: &str| crate::plan::Expectation {
            component: crate::change::Component::Apiserver,
            setting: Setting::Flag(flag.into()),
            before: Some(vec![]),
            after: Some(vec![value.into()]),
        };
        let planned =
            Planned { expects: vec![set("audit-log-maxage", "30")], ..Planned::default() };
        let change = as_made(&recipe("audit-logging"), &planned);
        let plain = change.written_edits().iter().filter(|file| !file.is_conditional());
        let watched = Edit::merge(plain).unwrap();
        let watched: Vec<_> = watched[0].settings.keys().filter_map(Setting::flag).collect();
        assert_eq!(watched, ["audit-log-maxage"]);
    }

    #[test]
    fn only_a_later_rollout_revert_outranks_a_standing_change_from_a_snapshot() {
        let (folder, change) = (tempfile::tempdir().unwrap(), recipe("cronjob-controller-v2"));
        let at = Timestamp::UNIX_EPOCH;
        let standing = Standing { change: change.name.clone(), rollout: "first".into(), at };
        let part = Part { rollout: "second".into(), round: 0, pass: 0, irreversible: false };
        let (store, goal) =
            (Store::new(folder.path().into()), Goal::Revert { run: String::new(), change });
        let mut run = store.begin("m1", "", goal, Default::default(), None, Some(part)).unwrap();
        run.state.phase = Phase::Ended(Outcome::Applied);
        assert!(reverts(&run, &standing));
        assert!(!reverts(&run, &Standing { at: Timestamp::MAX, ..standing.clone() }));
        run.start.consent.rolling_back = true;
        assert!(!reverts(&run, &standing));
    }
}
