//! Stops a rollout from waiting forever for a master whose agent is down. Every agent times the
//! absence by its own clock, so clocks need not agree.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::Agent;
use super::rollout_worker::update_rollout;
use crate::protocol::records::ClusterState;

const POLL_INTERVAL: Duration = Duration::from_secs(2);

pub(super) async fn run_loop(agent: &Agent) {
    let mut absences = Absences::default();
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let longest =
            absences.observe(agent.status.borrow().cluster_state.as_ref(), Instant::now());
        if let Some(Absence { rollout, node, length }) = longest
            && let Ok(master) = agent.master()
            && length >= master.settings.timeouts.verify
        {
            let limit = master.settings.timeouts.verify;
            // If the write fails, the next poll tries again.
            let _ = update_rollout(agent, &master, &rollout, |rollout, cluster_state| {
                if !cluster_state.has_agent(&node) {
                    rollout.give_up_on(&node, limit);
                }
            })
            .await;
        }
    }
}

#[derive(Debug, PartialEq)]
struct Absence {
    rollout: String,
    node: String,
    length: Duration,
}

/// For each master, when the rollout began to wait for its absent agent.
#[derive(Default)]
struct Absences(BTreeMap<String, Instant>);

impl Absences {
    /// The longest absence that blocks the rollout. While etcd is unreachable, no agent counts as
    /// absent.
    fn observe(&mut self, cluster_state: Option<&ClusterState>, now: Instant) -> Option<Absence> {
        let Some((cluster_state, rollout)) =
            cluster_state.and_then(|state| Some((state, state.rollouts.active()?)))
        else {
            self.0.clear();
            return None;
        };
        self.0.retain(|node, _| !cluster_state.has_agent(node));
        let nodes = rollout.nodes.iter().map(|status| &status.node);
        let missed =
            nodes.filter(|node| rollout.is_waiting_for(node) && !cluster_state.has_agent(node));
        let absence = |node: &String| Absence {
            rollout: rollout.id.clone(),
            node: node.clone(),
            length: now - *self.0.entry(node.clone()).or_insert(now),
        };
        missed.map(absence).max_by_key(|absence| absence.length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::records::AgentRegistration;
    use crate::protocol::rollout::{NodeStatus, Phase, Rollout};

    fn cluster_state(phase: Phase, agents: &[&str]) -> ClusterState {
        let nodes = ["m1", "m2"]
            .map(|node| NodeStatus { node: node.into(), ..NodeStatus::default() })
            .into();
        let registration = |node: &&str| -> AgentRegistration {
            serde_json::from_value(serde_json::json!({"node": node, "version": ""})).unwrap()
        };
        let mut cluster_state = ClusterState {
            agents: agents.iter().map(registration).collect(),
            ..ClusterState::default()
        };
        cluster_state.rollouts.recent.push(Rollout { phase, nodes, ..Rollout::default() });
        cluster_state
    }

    /// Observes one cluster state per second, and returns how long m2 has been absent at the end.
    fn missed_for(cluster_states: &[Option<&ClusterState>]) -> Option<u64> {
        let (mut absences, start) = (Absences::default(), Instant::now());
        let observations = (0..).zip(cluster_states).map(|(second, cluster_state)| {
            absences.observe(*cluster_state, start + Duration::from_secs(second))
        });
        observations.collect::<Vec<_>>().pop()?.map(|absence| absence.length.as_secs())
    }

    #[test]
    fn an_absence_counts_from_when_the_master_is_needed_and_only_while_it_is_unbroken() {
        let (gone, back) =
            (cluster_state(Phase::Verify, &["m1"]), cluster_state(Phase::Verify, &["m1", "m2"]));
        let not_needed = cluster_state(Phase::Change, &["m1"]);
        assert_eq!(missed_for(&[Some(&gone); 3]), Some(2));
        assert_eq!(missed_for(&[Some(&not_needed); 3]), None);
        for between in [Some(&back), None] {
            assert_eq!(missed_for(&[Some(&gone), between, Some(&gone)]), Some(0));
        }
    }
}
