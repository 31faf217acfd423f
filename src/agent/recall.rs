//! Giving up a change that another master has found to kill the leader. `apply` passes such a change
//! wherever the copy only stands by.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::notice::Notice;
use super::{Agent, LOCK_WAIT, never_cancelled};
use crate::cluster::records::{Board, Failure};
use crate::list;
use crate::run::applied;
use crate::run::event::{Cause, Consent, Fault};
use crate::run::goal::Goal;
use crate::run::journal::Run;
use crate::run::master::Master;
use crate::run::order::{Order, Outcomes, Task, await_turn};
use crate::run::report::Silent;
use crate::run::review::Review;
use crate::run::state::{Outcome, Phase};

const USER: &str = "agent:recall";
const PERIOD: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_secs(10);
const LONGEST_RETRY: Duration = Duration::from_secs(3600);

pub(super) async fn keep(agent: &Agent) {
    // The journals are read once for each failure, and again only while a revert is owed.
    let (mut seen, mut retry) = (BTreeMap::new(), None::<(Instant, Duration)>);
    loop {
        tokio::time::sleep(PERIOD).await;
        let Some(fatal) = agent.picture.borrow().board.as_ref().map(fatal_changes) else {
            continue;
        };
        if fatal != seen {
            (seen, retry) = (fatal, None);
        } else if retry.is_none_or(|(since, pause)| since.elapsed() < pause) {
            continue;
        }
        let mut owed = false;
        for (change, failure) in &seen {
            let Err(fault) = give_up(agent, change).await else { continue };
            let (name, node) = (&failure.who.change, &failure.who.node);
            let message = format!(
                "{name} killed the leader on {node}, and cannot be reverted here: {}",
                fault.message
            );
            match retry {
                None => Notice::warning("RecallFailed", name, &message).send(agent),
                Some(_) => tracing::warn!("{message}"),
            }
            owed = true;
        }
        let pause = retry.map_or(FIRST_RETRY, |(_, pause)| LONGEST_RETRY.min(pause * 2));
        retry = owed.then(|| (Instant::now(), pause));
    }
}

/// By pseudonym.
fn fatal_changes(board: &Board) -> BTreeMap<String, Failure> {
    let fatal = board.failures.iter().filter(|(_, failure)| failure.kills_leader.is_some());
    fatal.map(|(change, failure)| (change.clone(), failure.clone())).collect()
}

/// Whether every master is meant to have the change. It has then led and held, and what happens on
/// one master later is that master's own trouble.
fn is_rolled_out(board: &Board, name: &str) -> bool {
    board.rollouts.standing.iter().any(|standing| standing.change == name)
}

/// The run that put the change here. What a rollout applied is for that rollout to revert.
fn applied_by_hand(runs: &[Run], is_fatal: impl Fn(&Goal) -> bool) -> Option<&Run> {
    let standing = applied::standing(runs).into_iter();
    standing.rev().find(|run| run.start.part.is_none() && is_fatal(&run.start.goal))
}

/// It is a rollback, so no window or blocker holds it back.
async fn give_up(agent: &Agent, change: &str) -> Result<(), Fault> {
    let master = &agent.master()?;
    let (ledger, runs) = (master.ledger().await?, master.store.changes()?);
    let is_fatal = |goal: &Goal| ledger.key.pseudonym(&goal.identity()) == change;
    let Some(run) = applied_by_hand(&runs, is_fatal) else { return Ok(()) };
    master.store.require_intact(run.name())?;
    // Somebody may get it through with `--retry` while this waits.
    let still_stands = async || {
        let board = ledger.read().await?;
        // What a person applied after the rollout is another change under the same name.
        let standing =
            board.rollouts.standing.iter().find(|standing| standing.change == run.name());
        let proven =
            standing.is_some_and(|s| s.at > run.start.at || run.start.user == super::reapply::USER);
        let stands = fatal_changes(&board).contains_key(change) && !proven;
        Ok::<_, Fault>(stands)
    };
    let (Some(goal), true) = (run.reverse(), still_stands().await?) else { return Ok(()) };
    tracing::warn!("reverting {}, which killed the leader on another master", run.name());
    let admit = async || match still_stands().await {
        Ok(false) => Err("the change no longer counts as failed".into()),
        Ok(true) | Err(_) => Ok(()),
    };
    revert(agent, master, goal, admit).await
}

async fn revert(
    agent: &Agent,
    master: &Master,
    goal: Goal,
    admit: impl AsyncFn() -> Result<(), String>,
) -> Result<(), Fault> {
    let turn = await_turn(master, LOCK_WAIT, &Silent, &never_cancelled()).await?;
    let consent = Consent { after_failure: true, rolling_back: true, ..Consent::default() };
    let review = Review::new(master, goal, consent, false, None).await?;
    if review.proposal.plan.is_empty() {
        return Ok(applied::withdraw(&master.store, review.goal.name(), USER)?);
    }
    review.refusal().map_or(Ok(()), Err)?;
    let task =
        Task::Begin { goal: review.goal.into(), consent: review.consent, stuck: None, part: None };
    let order = Order { task, user: USER.into(), lock_wait: LOCK_WAIT, outcomes: Outcomes::Skip };
    let ended = agent.work_if(admit, master, order, turn, Rc::default(), never_cancelled()).await;
    let ending = ended.map_err(|mishap| Fault::new(Cause::Error, mishap.message()))?;
    let state = master.store.run(&ending.run)?.state;
    match state.phase {
        Phase::Ended(Outcome::Unchanged | Outcome::Cancelled) => Ok(()),
        _ => state.fault.or(state.later_fault).map_or(Ok(()), Err),
    }
}

/// For whoever found a failure: what becomes of the other masters that have the change.
pub fn advice(board: &Board, is_own: impl Fn(&Failure) -> bool) -> Vec<String> {
    let mut lines = Vec::new();
    for (change, failure) in fatal_changes(board).iter().filter(|(_, failure)| is_own(failure)) {
        let name = &failure.who.change;
        let Some(component) = failure.kills_leader.filter(|_| !is_rolled_out(board, name)) else {
            continue;
        };
        lines.push(format!("The change kills {component} once it leads."));
        let holders = board.proofs.iter().filter(|proof| proof.changes.contains(change));
        let others = holders.map(|proof| &proof.node).filter(|node| **node != failure.who.node);
        let (attended, unattended): (Vec<_>, Vec<_>) =
            others.partition(|node| board.has_agent(node));
        if !attended.is_empty() {
            let nodes = list(attended);
            lines.push(format!(
                "It was applied earlier on {nodes}, where the agent now reverts it."
            ));
        }
        lines.extend(unattended.iter().map(|node| {
            format!("{node} has it too, and no agent: run `quorate revert {name}` there.")
        }));
    }
    lines
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use serde_json::{from_value, json};

    use super::*;
    use crate::change::Component;
    use crate::change::tests::recipe;
    use crate::cluster::rollout::Standing;
    use crate::run::event::Part;
    use crate::run::store::Store;

    /// The change failed on m1. m2 and m3 have it, m4 does not, and m3 has no agent.
    fn board(kills_leader: Option<Component>) -> Board {
        let at = Timestamp::UNIX_EPOCH;
        let who = from_value(json!({"node": "m1", "run": "r", "change": "cidr"})).unwrap();
        let proof = |(node, change)| {
            from_value(json!({"node": node, "at": at, "healthy": [], "changes": [change]})).unwrap()
        };
        let agent = |node| from_value(json!({"node": node, "version": ""})).unwrap();
        Board {
            failures: [("x".into(), Failure { who, reason: String::new(), at, kills_leader })]
                .into(),
            proofs: [("m2", "x"), ("m3", "x"), ("m4", "y")].map(proof).into(),
            agents: ["m1", "m2", "m4"].map(agent).into(),
            ..Board::default()
        }
    }

    #[test]
    fn a_master_that_has_the_change_and_no_agent_is_named_with_the_command_for_it() {
        assert_eq!(
            advice(&board(Some(Component::Scheduler)), |_| true),
            [
                "The change kills kube-scheduler once it leads.",
                "It was applied earlier on m2, where the agent now reverts it.",
                "m3 has it too, and no agent: run `quorate revert cidr` there.",
            ]
        );
    }

    #[test]
    fn neither_a_local_failure_nor_one_of_a_change_that_was_rolled_out_concerns_the_others() {
        assert!(fatal_changes(&board(None)).is_empty());
        let mut proven = board(Some(Component::Scheduler));
        let at = Timestamp::UNIX_EPOCH;
        proven.rollouts.standing.push(Standing { change: "cidr".into(), rollout: "r".into(), at });
        assert!(advice(&proven, |_| true).is_empty());
    }

    #[test]
    fn only_a_change_that_apply_made_and_that_still_stands_is_given_up() {
        let folder = tempfile::tempdir().unwrap();
        let (store, change) = (Store::new(folder.path().into()), recipe("cronjob-controller-v2"));
        let applied = |goal: &Goal, part| {
            let mut run =
                store.begin("m2", "root", goal.clone(), Consent::default(), None, part).unwrap();
            run.state.phase = Phase::Ended(Outcome::Applied);
            run
        };
        let (apply, revert) =
            (Goal::Apply(change.clone()), Goal::Revert { run: String::new(), change });
        let part = Part { rollout: "r".into(), round: 0, pass: 0, irreversible: false };
        let gives_up = |runs: &[Run]| applied_by_hand(runs, |goal| *goal == apply).is_some();
        assert!(gives_up(&[applied(&apply, None)]));
        assert!(!gives_up(&[applied(&apply, None), applied(&revert, None)]));
        assert!(!gives_up(&[applied(&apply, Some(part))]));
        assert!(applied_by_hand(&[applied(&apply, None)], |_| false).is_none());
    }
}
