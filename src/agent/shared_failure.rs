//! Giving up a change that another master has found to kill the leader. `apply` passes such a change
//! wherever the copy only stands by.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use super::notifications::Notice;
use super::{Agent, LOCK_WAIT, never_cancelled};
use crate::change::ChangeSet;
use crate::cluster::Error;
use crate::cluster::state_store::StateStore;
use crate::engine::progress_log::Silent;
use crate::journal::run::Run;
use crate::list;
use crate::observe::desired;
use crate::observe::master::Master;
use crate::operations::request::{ExecutionRequest, Task, await_local_lock};
use crate::operations::review::Review;
use crate::protocol::records::{ClusterState, Failure, RecordError};
use crate::protocol::rollout::CHANGE;
use crate::protocol::run::event::{Cause, Fault, RunOptions};
use crate::protocol::run::goal::Goal;
use crate::protocol::run::state::{Outcome, Phase};

const USER: &str = "agent:recall";
const PERIOD: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_secs(10);
const LONGEST_RETRY: Duration = Duration::from_secs(3600);

pub(super) async fn keep(agent: &Agent) {
    // The journals are read once for each failure, and again only while a revert is owed.
    let (mut seen, mut retry) = (BTreeMap::new(), None::<(Instant, Duration)>);
    loop {
        tokio::time::sleep(PERIOD).await;
        let Some(fatal) = agent.status.borrow().cluster_state.as_ref().map(fatal_changes) else {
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
fn fatal_changes(cluster_state: &ClusterState) -> BTreeMap<String, Failure> {
    let fatal = cluster_state.failures.iter().filter(|(_, failure)| failure.kills_leader.is_some());
    fatal.map(|(change, failure)| (change.clone(), failure.clone())).collect()
}

/// Those of them that the other masters give up. One that was rolled out has led and held, and what
/// happens on one master later is that master's own trouble.
fn recalled(cluster_state: &ClusterState, rolled_out: &[String]) -> BTreeMap<String, Failure> {
    fatal_changes(cluster_state)
        .into_iter()
        .filter(|(change, _)| !rolled_out.contains(change))
        .collect()
}

/// By pseudonym, since another change may have had the same name.
async fn rolled_out(
    state_store: &StateStore,
    cluster_state: &ClusterState,
) -> Result<Vec<String>, Error> {
    let mut changes = Vec::new();
    for rollout in
        BTreeSet::from_iter(cluster_state.rollouts.entries.iter().map(|entry| &entry.rollout))
    {
        let passes = match state_store.payload::<ChangeSet>(rollout, CHANGE).await {
            Ok(set) => set.passes(),
            Err(Error::Record(RecordError::Unreadable(_))) => continue,
            Err(error) => return Err(error),
        };
        let alone = passes.iter().flat_map(|pass| pass.set.changes.clone()).map(ChangeSet::from);
        let goals = alone.chain(passes.iter().map(|pass| pass.set.clone())).map(Goal::Apply);
        changes.extend(goals.map(|goal| state_store.key.keyed_hash(&goal.identity())));
    }
    Ok(changes)
}

/// The run that put the change here. What a rollout applied is for that rollout to revert.
fn applied_by_hand(runs: &[Run], is_fatal: impl Fn(&Goal) -> bool) -> Option<&Run> {
    let in_force = desired::of_runs(runs).into_iter();
    in_force.rev().find(|run| run.start.part.is_none() && is_fatal(&run.start.goal))
}

/// It is a rollback, so no window or blocker holds it back.
async fn give_up(agent: &Agent, change: &str) -> Result<(), Fault> {
    let master = &agent.master()?;
    let (state_store, runs) = (master.state_store().await?, master.store.changes()?);
    let is_fatal = |goal: &Goal| state_store.key.keyed_hash(&goal.identity()) == change;
    let Some(run) = applied_by_hand(&runs, is_fatal) else { return Ok(()) };
    master.store.require_intact(run.name())?;
    // Somebody may get it through with `--retry` while this waits.
    let still_stands = async || {
        let cluster_state = state_store.read().await?;
        // A repair of drift puts back what the rollout made here, which may be only a part of it.
        let repairs_rollout = run.start.user == super::drift::repair::USER
            && cluster_state.rollouts.entries.iter().any(|entry| entry.change == run.name());
        let recalled = recalled(&cluster_state, &rolled_out(&state_store, &cluster_state).await?);
        Ok::<_, Fault>(recalled.contains_key(change) && !repairs_rollout)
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
    let turn = await_local_lock(master, LOCK_WAIT, &Silent, &never_cancelled()).await?;
    let options = RunOptions { after_failure: true, rolling_back: true, ..RunOptions::default() };
    let review = Review::new(master, goal, options, false, None).await?;
    if let (Goal::Revert { run, .. }, true) = (&review.goal, review.proposal.plan.is_empty()) {
        return Ok(master.store.withdraw(run, USER)?);
    }
    review.refusal().map_or(Ok(()), Err)?;
    let task = Task::begin(review.goal, review.options);
    let order = ExecutionRequest::new(task, USER, LOCK_WAIT);
    let ended = agent.work_if(admit, master, order, turn, Rc::default(), never_cancelled()).await;
    let ending = ended.map_err(|run_error| Fault::new(Cause::Error, run_error.message()))?;
    let state = master.store.run(&ending.run)?.state;
    match state.phase {
        Phase::Ended(Outcome::Unchanged | Outcome::Cancelled) => Ok(()),
        _ => state.fault.or(state.later_fault).map_or(Ok(()), Err),
    }
}

/// For whoever found a failure: what becomes of the other masters that have the change.
pub async fn advice(
    master: &Master,
    cluster_state: &ClusterState,
    is_own: impl Fn(&Failure) -> bool,
) -> Vec<String> {
    if !fatal_changes(cluster_state).values().any(&is_own) {
        return Vec::new();
    }
    let rolled_out = async { rolled_out(&*master.state_store().await?, cluster_state).await };
    let mut failures = recalled(cluster_state, &rolled_out.await.unwrap_or_default());
    failures.retain(|_, failure| is_own(failure));
    describe(cluster_state, &failures)
}

fn describe(cluster_state: &ClusterState, failures: &BTreeMap<String, Failure>) -> Vec<String> {
    let mut lines = Vec::new();
    for (change, failure) in failures {
        let name = &failure.who.change;
        let Some(component) = failure.kills_leader else { continue };
        lines.push(format!("The change kills {component} once it leads."));
        let holders = cluster_state.proofs.iter().filter(|proof| proof.changes.contains(change));
        let others = holders.map(|proof| &proof.node).filter(|node| **node != failure.who.node);
        let (attended, unattended): (Vec<_>, Vec<_>) =
            others.partition(|node| cluster_state.has_agent(node));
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
    use crate::adapters::ENV;
    use crate::change::Component;
    use crate::change::tests::recipe;
    use crate::journal::store::RunStore;
    use crate::protocol::run::event::Part;

    /// The change failed on m1. m2 and m3 have it, m4 does not, and m3 has no agent.
    fn cluster_state(kills_leader: Option<Component>) -> ClusterState {
        let at = Timestamp::UNIX_EPOCH;
        let who = from_value(json!({"node": "m1", "run": "r", "change": "cidr"})).unwrap();
        let proof = |(node, change)| {
            from_value(json!({"node": node, "at": at, "healthy": [], "changes": [change]})).unwrap()
        };
        let agent = |node| from_value(json!({"node": node, "version": ""})).unwrap();
        ClusterState {
            failures: [("x".into(), Failure { who, reason: String::new(), at, kills_leader })]
                .into(),
            proofs: [("m2", "x"), ("m3", "x"), ("m4", "y")].map(proof).into(),
            agents: ["m1", "m2", "m4"].map(agent).into(),
            ..ClusterState::default()
        }
    }

    #[test]
    fn a_master_that_has_the_change_and_no_agent_is_named_with_the_command_for_it() {
        let cluster_state = cluster_state(Some(Component::Scheduler));
        assert_eq!(
            describe(&cluster_state, &fatal_changes(&cluster_state)),
            [
                "The change kills kube-scheduler once it leads.",
                "It was applied earlier on m2, where the agent now reverts it.",
                "m3 has it too, and no agent: run `quorate revert cidr` there.",
            ]
        );
    }

    #[test]
    fn a_local_failure_does_not_concern_the_others() {
        assert!(recalled(&cluster_state(None), &[]).is_empty());
    }

    #[test]
    fn a_change_that_was_rolled_out_stays_and_another_of_its_name_is_given_up() {
        let cluster_state = cluster_state(Some(Component::Scheduler));
        assert!(recalled(&cluster_state, &["x".into()]).is_empty());
        assert!(recalled(&cluster_state, &["y".into()]).contains_key("x"));
    }

    #[test]
    fn only_a_change_that_apply_made_and_that_still_stands_is_given_up() {
        let folder = tempfile::tempdir().unwrap();
        let (store, change) =
            (RunStore::new(ENV, folder.path().into()), recipe("cronjob-controller-v2"));
        let applied = |goal: &Goal, part| {
            let mut run =
                store.begin("m2", "root", goal.clone(), RunOptions::default(), None, part).unwrap();
            run.state.phase = Phase::Ended(Outcome::Applied);
            run
        };
        let (apply, revert) = (
            Goal::Apply(change.clone().into()),
            Goal::Revert { run: String::new(), change: change.into() },
        );
        let part = Part { rollout: "r".into(), round: 0, pass: 0, irreversible: false };
        let gives_up = |runs: &[Run]| applied_by_hand(runs, |goal| *goal == apply).is_some();
        assert!(gives_up(&[applied(&apply, None)]));
        assert!(!gives_up(&[applied(&apply, None), applied(&revert, None)]));
        assert!(!gives_up(&[applied(&apply, Some(part))]));
        assert!(applied_by_hand(&[applied(&apply, None)], |_| false).is_none());
    }
}
