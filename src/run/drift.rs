//! Comparing this master with the changes that it should have.

use jiff::Timestamp;

use super::applied;
use super::event::Fault;
use super::master::Master;
use crate::change::Change;
use crate::cluster::records::Board;
use crate::cluster::rollout::{CHANGE, Paper};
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
    for standing in board.iter().flat_map(|board| &board.rollouts.standing) {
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

pub async fn compare(master: &Master, wanted: &[Wanted]) -> Result<Vec<Drift>, Fault> {
    let changes: Vec<_> = wanted.iter().map(|wanted| &wanted.change).collect();
    let mut verdicts = match changes.is_empty() {
        true => Vec::new(),
        false => drift::compare(&changes, &proposal::facts(master).await?),
    };
    master.store.damaged()?.iter().for_each(|run| run.add_doubt(&mut verdicts));
    Ok(verdicts)
}
