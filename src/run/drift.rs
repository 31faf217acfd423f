//! Comparing this master with the changes that it should have.

use jiff::Timestamp;

use super::applied;
use super::event::Fault;
use super::goal::Goal;
use super::journal::Run;
use super::master::Master;
use super::state::{Outcome, Phase};
use crate::change::Change;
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
    let (mut own, mut wanted) = (applied::standing(&runs), Vec::new());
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
    Ok(wanted)
}

/// A snapshot of etcd knows nothing of a `rollout revert` that came after it.
fn reverts(run: &Run, standing: &Standing) -> bool {
    let start = &run.start;
    matches!(&start.goal, Goal::Revert { change, .. } if change.name == standing.change)
        && start.part.is_some()
        && !start.consent.rolling_back
        && start.at > standing.at
        && run.state.phase == Phase::Ended(Outcome::Applied)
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
    use crate::run::store::Store;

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
