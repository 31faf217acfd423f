//! Reverts a change that another master has found to crash the leader. `apply` succeeds with such a
//! change on any master where the component is only a standby.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use super::notifications::Notification;
use super::{Agent, LOCK_TIMEOUT, never_cancelled};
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
use crate::protocol::rollout::CHANGE_PAYLOAD;
use crate::protocol::run::event::{Cause, Fault, RunOptions};
use crate::protocol::run::goal::Goal;
use crate::protocol::run::state::{Outcome, Phase};

const USER: &str = "agent:recall";
const POLL_INTERVAL: Duration = Duration::from_secs(2);
const MIN_RETRY_INTERVAL: Duration = Duration::from_secs(10);
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(3600);

pub(super) async fn run_loop(agent: &Agent) {
    // The journals are read once for each failure, and again only to retry a revert that failed.
    let (mut seen, mut retry) = (BTreeMap::new(), None::<(Instant, Duration)>);
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let Some(fatal) = agent.status.borrow().cluster_state.as_ref().map(fatal_changes) else {
            continue;
        };
        if fatal != seen {
            (seen, retry) = (fatal, None);
        } else if retry.is_none_or(|(since, pause)| since.elapsed() < pause) {
            continue;
        }
        let mut needs_retry = false;
        for (change, failure) in &seen {
            let Err(fault) = revert_if_applied(agent, change).await else { continue };
            let (name, node) = (&failure.who.change, &failure.who.node);
            let message = format!(
                "{name} killed the leader on {node}, and cannot be reverted here: {}",
                fault.message
            );
            match retry {
                None => Notification::warning("RecallFailed", name, &message).send(agent),
                Some(_) => tracing::warn!("{message}"),
            }
            needs_retry = true;
        }
        let pause =
            retry.map_or(MIN_RETRY_INTERVAL, |(_, pause)| MAX_RETRY_INTERVAL.min(pause * 2));
        retry = needs_retry.then(|| (Instant::now(), pause));
    }
}

/// The shared failures that crashed a leader, by the keyed hash of the change.
fn fatal_changes(cluster_state: &ClusterState) -> BTreeMap<String, Failure> {
    let fatal = cluster_state.failures.iter().filter(|(_, failure)| failure.kills_leader.is_some());
    fatal.map(|(change, failure)| (change.clone(), failure.clone())).collect()
}

/// The leader-crashing changes that the other masters must revert. A change that was rolled out is
/// excluded: it has been tested as leader, so a later crash is a problem of that one master.
fn changes_to_revert(
    cluster_state: &ClusterState,
    rolled_out: &[String],
) -> BTreeMap<String, Failure> {
    fatal_changes(cluster_state)
        .into_iter()
        .filter(|(change, _)| !rolled_out.contains(change))
        .collect()
}

/// The keyed hashes of the changes that were rolled out. Names would not do, since two changes may
/// have had the same name.
async fn rolled_out(
    state_store: &StateStore,
    cluster_state: &ClusterState,
) -> Result<Vec<String>, Error> {
    let mut changes = Vec::new();
    for rollout in
        BTreeSet::from_iter(cluster_state.rollouts.entries.iter().map(|entry| &entry.rollout))
    {
        let passes = match state_store.payload::<ChangeSet>(rollout, CHANGE_PAYLOAD).await {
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

/// The run that applied the change here, outside any rollout. A rollout reverts its own runs.
fn applied_outside_rollout(runs: &[Run], is_fatal: impl Fn(&Goal) -> bool) -> Option<&Run> {
    let in_force = desired::runs_in_force(runs).into_iter();
    in_force.rev().find(|run| run.start.rollout_position.is_none() && is_fatal(&run.start.goal))
}

/// This is a rollback, so it does not wait for a maintenance window or the blocker command.
async fn revert_if_applied(agent: &Agent, change: &str) -> Result<(), Fault> {
    let master = &agent.master()?;
    let (state_store, runs) = (master.state_store().await?, master.store.changes()?);
    let is_fatal = |goal: &Goal| state_store.key.keyed_hash(&goal.identity()) == change;
    let Some(run) = applied_outside_rollout(&runs, is_fatal) else { return Ok(()) };
    master.store.require_intact(run.name())?;
    // Someone may clear the failure with a successful `--retry` while this waits for the lock.
    let is_still_failed = async || {
        let cluster_state = state_store.read().await?;
        // A drift repair restores what a rollout changed here. That may be only part of the
        // rolled-out change, and then has a different hash.
        let repairs_rollout = run.start.user == super::drift::repair::USER
            && cluster_state.rollouts.entries.iter().any(|entry| entry.change == run.name());
        let recalled =
            changes_to_revert(&cluster_state, &rolled_out(&state_store, &cluster_state).await?);
        Ok::<_, Fault>(recalled.contains_key(change) && !repairs_rollout)
    };
    let (Some(goal), true) = (run.reverse_goal(), is_still_failed().await?) else { return Ok(()) };
    tracing::warn!("reverting {}, which killed the leader on another master", run.name());
    let admit = async || match is_still_failed().await {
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
    let local_lock = await_local_lock(master, LOCK_TIMEOUT, &Silent, &never_cancelled()).await?;
    let options = RunOptions { after_failure: true, rolling_back: true, ..RunOptions::default() };
    let review = Review::new(master, goal, options, false, None).await?;
    if let (Goal::Revert { run, .. }, true) = (&review.goal, review.proposal.plan.is_empty()) {
        return Ok(master.store.withdraw(run, USER)?);
    }
    review.refusal().map_or(Ok(()), Err)?;
    let task = Task::begin(review.goal, review.options);
    let request = ExecutionRequest::new(task, USER, LOCK_TIMEOUT);
    let ended = agent
        .execute_if_admitted(admit, master, request, local_lock, Rc::default(), never_cancelled())
        .await;
    let ending = ended.map_err(|run_error| Fault::new(Cause::Error, run_error.message()))?;
    let state = master.store.run(&ending.run)?.state;
    match state.phase {
        Phase::Ended(Outcome::Unchanged | Outcome::Cancelled) => Ok(()),
        _ => state.fault.or(state.cleanup_fault).map_or(Ok(()), Err),
    }
}

/// Tells the operator who hit a failure what happens on the other masters that have the change.
pub async fn advice(
    master: &Master,
    cluster_state: &ClusterState,
    is_own: impl Fn(&Failure) -> bool,
) -> Vec<String> {
    if !fatal_changes(cluster_state).values().any(&is_own) {
        return Vec::new();
    }
    let rolled_out = async { rolled_out(&*master.state_store().await?, cluster_state).await };
    let mut failures = changes_to_revert(cluster_state, &rolled_out.await.unwrap_or_default());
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
        let (with_agent, without_agent): (Vec<_>, Vec<_>) =
            others.partition(|node| cluster_state.has_agent(node));
        if !with_agent.is_empty() {
            let nodes = list(with_agent);
            lines.push(format!(
                "It was applied earlier on {nodes}, where the agent now reverts it."
            ));
        }
        lines.extend(without_agent.iter().map(|node| {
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
    use crate::protocol::run::event::RolloutPosition;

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
    fn a_failure_that_crashed_no_leader_is_not_reverted_on_other_masters() {
        assert!(changes_to_revert(&cluster_state(None), &[]).is_empty());
    }

    #[test]
    fn a_rolled_out_change_is_kept_and_another_with_the_same_name_is_reverted() {
        let cluster_state = cluster_state(Some(Component::Scheduler));
        assert!(changes_to_revert(&cluster_state, &["x".into()]).is_empty());
        assert!(changes_to_revert(&cluster_state, &["y".into()]).contains_key("x"));
    }

    #[test]
    fn only_a_change_made_by_apply_and_still_in_force_is_reverted() {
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
        let part = RolloutPosition { rollout: "r".into(), round: 0, pass: 0, irreversible: false };
        let reverts = |runs: &[Run]| applied_outside_rollout(runs, |goal| *goal == apply).is_some();
        assert!(reverts(&[applied(&apply, None)]));
        assert!(!reverts(&[applied(&apply, None), applied(&revert, None)]));
        assert!(!reverts(&[applied(&apply, Some(part))]));
        assert!(applied_outside_rollout(&[applied(&apply, None)], |_| false).is_none());
    }
}
