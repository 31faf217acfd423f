//! Watches the cluster state in etcd, and runs one rollout worker for each of this master's
//! assignments.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use super::answers::Answers;
use super::notifications::Notification;
use super::rollout_worker::{RolloutWorker, update_rollout};
use super::{Agent, drift, participants, socket};
use crate::cluster::presence::Presence;
use crate::observe::master::Master;
use crate::protocol::records::{
    AgentRegistration, ClusterState, RecordError, UnreadableRecord, Write,
};
use crate::protocol::rollout::{Assignment, Report, Rollout, Task};
use crate::protocol::run::event::Fault;

/// The agent reconnects this often, to pick up new configuration and certificates.
const RECONNECT_INTERVAL: Duration = Duration::from_secs(600);

struct RunningWorker {
    rollout: String,
    assignment: Assignment,
    handle: JoinHandle<()>,
    cancel: watch::Sender<bool>,
}

#[derive(Default)]
struct StateWatcher {
    workers: Vec<RunningWorker>,
    reported: Vec<UnreadableRecord>,
    restored: bool,
    answers: Answers,
}

pub(super) async fn run_loop(agent: &Rc<Agent>) {
    let (mut follower, mut warned) = (StateWatcher::default(), false);
    loop {
        if let Err(fault) = follower.watch_until_reconnect(agent).await {
            if agent.status.borrow_mut().cluster_state.take().is_some() || !warned {
                tracing::warn!("cannot follow rollouts: {}", fault.message);
                warned = true;
            }
            sleep(Duration::from_secs(2)).await;
        }
    }
}

impl StateWatcher {
    async fn watch_until_reconnect(&mut self, agent: &Rc<Agent>) -> Result<(), Fault> {
        let (master, began) = (agent.master()?, Instant::now());
        let state_store = master.state_store().await?;
        // With the member list saved, the agent can reach etcd after a restart even if the local
        // member is down. A run saves the list too.
        if master.store.cached_members() != state_store.etcd.members()
            && let Ok(Some(_local_lock)) = master.try_local_lock()
        {
            let _ = master.store.cache_members(state_store.etcd.members());
        }
        let (mut watch, key_path) = (state_store.watch().await?, master.key_path());
        while began.elapsed() < RECONNECT_INTERVAL {
            let mut cluster_state = state_store.sync().await?;
            let old = agent.status.borrow_mut().cluster_state.replace(cluster_state.clone());
            if old.as_ref().map(drift::scan_version) != Some(drift::scan_version(&cluster_state)) {
                agent.rescan.notify_one();
            }
            self.report_rejected(agent, &cluster_state);
            self.report_restore(agent, &cluster_state);
            if cluster_state.current_rollouts().is_err() {
                cluster_state.rollouts = Default::default();
            }
            self.dispatch(agent, &master.settings.node, &cluster_state);
            self.answers.update(agent, &cluster_state.questions);
            register_agent(agent, &master, &cluster_state).await;
            drift::publish(agent, &master).await;
            skip_absent_masters(agent, &master, &cluster_state).await?;
            report_version_mismatch(agent, &master, &cluster_state).await?;
            let period =
                Duration::from_secs(if cluster_state.rollouts.active().is_some() { 2 } else { 15 });
            match timeout(period, watch.changed()).await {
                Ok(true) => {}
                Err(_) if agent.master()?.key_path() == key_path => {}
                _ => break,
            }
        }
        sleep(Duration::from_millis(250)).await;
        Ok(())
    }

    fn report_rejected(&mut self, agent: &Agent, cluster_state: &ClusterState) {
        let new: Vec<_> = cluster_state
            .unreadable
            .iter()
            .filter(|record| !self.reported.contains(record))
            .collect();
        if let Some(first) = new.first() {
            let more =
                if new.len() > 1 { format!(", and {} more", new.len() - 1) } else { String::new() };
            Notification::warning("RecordRejected", "", &format!("cannot read {first}{more}"))
                .send(agent);
        }
        self.reported.clone_from(&cluster_state.unreadable);
    }

    fn report_restore(&mut self, agent: &Agent, cluster_state: &ClusterState) {
        if cluster_state.restored && !self.restored {
            Notification::warning("EtcdRestored", "", &RecordError::Restored.to_string())
                .send(agent);
        }
        self.restored = cluster_state.restored;
    }

    fn dispatch(&mut self, agent: &Rc<Agent>, node: &str, cluster_state: &ClusterState) {
        self.workers.retain(|worker| !worker.handle.is_finished());
        for worker in &self.workers {
            let rollout = cluster_state
                .rollouts
                .get(&worker.rollout)
                .filter(|rollout| rollout.assignment(node) == Some(worker.assignment));
            match (worker.assignment.task, rollout) {
                // A run is cancelled, never aborted, and it stops only if it has not yet touched
                // the master.
                (Task::Run, _)
                    if rollout.is_none_or(|r| r.aborted_by.is_some() && !r.rolling_back) =>
                {
                    worker.cancel.send_replace(true);
                }
                (_, None) => worker.handle.abort(),
                (_, Some(rollout)) if version_mismatch(cluster_state, rollout, node).is_some() => {
                    worker.handle.abort();
                }
                _ => {}
            }
        }
        for rollout in &cluster_state.rollouts.recent {
            let is_new = |assignment: &Assignment| {
                !self.workers.iter().any(|w| w.rollout == rollout.id && w.assignment == *assignment)
            };
            let Some(assignment) = rollout.assignment(node).filter(is_new) else { continue };
            if version_mismatch(cluster_state, rollout, node).is_some() {
                continue;
            }
            let Ok(master) = agent.master() else { continue };
            let (cancel, cancelled) = watch::channel(false);
            let worker = RolloutWorker {
                agent: agent.clone(),
                master,
                rollout: rollout.clone(),
                assignment,
                cancelled,
                set: Default::default(),
                unwritten_secrets: Default::default(),
            };
            self.workers.push(RunningWorker {
                rollout: rollout.id.clone(),
                assignment,
                handle: spawn_local(worker.run()),
                cancel,
            });
        }
    }
}

/// Registers this agent in etcd. Errors are ignored: an etcd that is out of space grants no lease,
/// but must still be watched.
async fn register_agent(agent: &Agent, master: &Master, cluster_state: &ClusterState) {
    let (node, key_id) = (&master.settings.node, Some(cluster_state.key_id.clone()));
    let is_own = |who: &AgentRegistration| who.node == *node && who.key_id == key_id;
    if cluster_state.agents.iter().any(is_own) && agent.presence.borrow().is_some() {
        return;
    }
    let who = AgentRegistration {
        node: node.clone(),
        address: master.node().await.address(),
        version: socket::VERSION.into(),
        key_id,
        etcd_only: master.profile().etcd_only,
    };
    let record = move |lease| Write::RegisterAgent { who: who.clone(), lease };
    if let Ok(presence) =
        async { Presence::announce(master.state_store().await?, record).await }.await
    {
        agent.presence.replace(Some(presence));
    }
}

async fn skip_absent_masters(
    agent: &Agent,
    master: &Master,
    cluster_state: &ClusterState,
) -> Result<(), Fault> {
    for rollout in &cluster_state.rollouts.recent {
        let mut without = rollout.clone();
        without.handle_missing_agents(|node| {
            node == master.settings.node || cluster_state.has_agent(node)
        });
        if without != *rollout {
            update_rollout(agent, master, &rollout.id, |rollout, cluster_state| {
                rollout.handle_missing_agents(|node| {
                    node == master.settings.node || cluster_state.has_agent(node)
                });
            })
            .await?;
        }
    }
    Ok(())
}

/// Why this master must not begin its turn yet: the agents have different versions of quorate. A
/// rollback does not wait.
fn version_mismatch(cluster_state: &ClusterState, rollout: &Rollout, node: &str) -> Option<String> {
    rollout
        .assignment(node)
        .filter(|assignment| assignment.task == Task::WaitToStart && !rollout.rolling_back)?;
    participants::mixed_versions(&cluster_state.agents, socket::VERSION)
}

async fn report_version_mismatch(
    agent: &Agent,
    master: &Master,
    cluster_state: &ClusterState,
) -> Result<(), Fault> {
    let node = &master.settings.node;
    if let Some(rollout) = cluster_state.rollouts.active()
        && let Some((assignment, reason)) =
            rollout.assignment(node).zip(version_mismatch(cluster_state, rollout, node))
    {
        let waits = |rollout: &mut Rollout, _: &ClusterState| {
            rollout.record_report(node, assignment, Report::Waiting(reason.clone()));
        };
        update_rollout(agent, master, &rollout.id, waits).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::rollout::{NodeStatus, Phase};

    #[test]
    fn mixed_agent_versions_delay_the_next_turn_but_not_a_rollback() {
        let nodes = vec![NodeStatus { node: "m1".into(), ..NodeStatus::default() }];
        let mut rollout = Rollout { nodes, phase: Phase::Change, ..Rollout::default() };
        let older = AgentRegistration {
            node: "m2".into(),
            version: "0.2.0".into(),
            ..AgentRegistration::default()
        };
        let cluster_state = ClusterState { agents: vec![older], ..ClusterState::default() };
        assert!(
            version_mismatch(&cluster_state, &rollout, "m1")
                .unwrap()
                .contains("upgrade m2 (0.2.0)")
        );
        assert_eq!(version_mismatch(&ClusterState::default(), &rollout, "m1"), None);
        rollout.rolling_back = true;
        assert_eq!(version_mismatch(&cluster_state, &rollout, "m1"), None);
    }
}
