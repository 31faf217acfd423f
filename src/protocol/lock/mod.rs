//! The lock protocol, as pure functions from the cluster state to the writes of one transaction.
//!
//! The lock has no lease. If it expired, the next master would start while this one is broken.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::records::{
    Claimant, ClusterState, Failure, HealthProof, Holder, LOCK, Lock, Override, Write,
};

const MAX_FAILURES: usize = 100;
const MAX_OVERRIDES: usize = 20;

#[derive(Debug, Clone)]
pub struct LockClaim {
    pub who: Claimant,
    /// Runs on this node that need a person, and whose lock this run takes over.
    pub inherits: Vec<String>,
}

/// What a run leaves for the other masters as it ends or gives up.
#[derive(Debug, Default)]
pub struct ReleaseRecord {
    pub proof: Option<HealthProof>,
    /// The change's keyed hash, with its failure, or with `None` if it has now succeeded.
    pub verdict: Option<(String, Option<Failure>)>,
    pub broke_glass: Option<Override>,
}

impl LockClaim {
    pub fn holder<'a>(&self, cluster_state: &'a ClusterState) -> Option<&'a Holder> {
        let Lock::Held(holder) = &cluster_state.lock else { return None };
        (holder.who.run == self.who.run || self.inherits.contains(&holder.who.run))
            .then_some(holder)
    }

    /// Takes the lock if it is free and this run is first in the queue, or says what blocks it.
    pub fn take(
        &self,
        cluster_state: &ClusterState,
        step: &str,
        now: Timestamp,
    ) -> Result<Vec<Write>, String> {
        if self.holder(cluster_state).is_some() {
            return Ok(Vec::new());
        }
        if cluster_state.lock != Lock::Free {
            return Err(describe(cluster_state, now));
        }
        match cluster_state.live_runs.first() {
            Some(first) if first.run != self.who.run => {
                Err(format!("{} is ahead in the queue, with {}", first.node, first.change))
            }
            _ => {
                let (who, step) = (self.who.clone(), step.into());
                Ok(vec![Write::Lock(Holder { who, step, since: now, needs_person: false })])
            }
        }
    }

    /// Puts the current step on the lock. `None` if the lock is no longer this run's.
    pub fn update_step(
        &self,
        cluster_state: &ClusterState,
        step: &str,
        needs_person: bool,
    ) -> Option<Vec<Write>> {
        let old = self.holder(cluster_state)?;
        let who = Claimant { address: self.who.address.or(old.who.address), ..self.who.clone() };
        let new = Holder { who, step: step.into(), since: old.since, needs_person };
        Some(if new == *old { Vec::new() } else { vec![Write::Lock(new)] })
    }

    /// Releases the lock. This also acknowledges a forced release: the run will not act again.
    pub fn release(
        &self,
        cluster_state: &ClusterState,
        release_record: &ReleaseRecord,
    ) -> Vec<Write> {
        let mut writes = release_record.writes(cluster_state);
        // If the lock is free, deleting its key makes any attempt of ours that is still in flight
        // fail.
        if self.holder(cluster_state).is_some() || cluster_state.lock == Lock::Free {
            writes.push(Write::Unlock);
        }
        writes.push(Write::ClearDown { node: self.who.node.clone() });
        writes
    }

    /// Keeps the lock, and marks it as needing a person.
    pub fn hold_for_person(
        &self,
        cluster_state: &ClusterState,
        step: &str,
        release_record: &ReleaseRecord,
    ) -> Vec<Write> {
        let mut writes = release_record.writes(cluster_state);
        writes.extend(self.update_step(cluster_state, step, true).into_iter().flatten());
        writes
    }
}

impl ReleaseRecord {
    pub fn writes(&self, cluster_state: &ClusterState) -> Vec<Write> {
        let mut writes: Vec<_> = self.proof.iter().cloned().map(Write::PublishProof).collect();
        match self.verdict.clone() {
            Some((change, Some(failure))) => {
                let others = cluster_state.failures.iter().filter(|(other, _)| **other != change);
                let oldest = others.min_by_key(|(_, failure)| failure.at);
                let surplus = oldest.filter(|_| cluster_state.failures.len() >= MAX_FAILURES);
                writes.extend(surplus.map(|(old, _)| Write::ClearFailure { change: old.clone() }));
                writes.push(Write::RecordFailure { change, failure });
            }
            Some((change, None)) => writes.push(Write::ClearFailure { change }),
            None => {}
        }
        writes.extend(
            self.broke_glass.iter().flat_map(|record| record_override(cluster_state, record)),
        );
        writes
    }
}

/// For a node whose runs have all ended: clears its down marker, and frees a lock that one of those
/// runs acquired without receiving etcd's reply.
pub fn acknowledge(
    cluster_state: &ClusterState,
    node: &str,
    ended: &BTreeSet<String>,
) -> Vec<Write> {
    let marked = cluster_state.down.iter().any(|who| who.node == node)
        && cluster_state.unreadable_down_marker(node).is_none();
    let orphaned =
        matches!(&cluster_state.lock, Lock::Held(holder) if ended.contains(&holder.who.run));
    let writes =
        [marked.then(|| Write::ClearDown { node: node.into() }), orphaned.then_some(Write::Unlock)];
    writes.into_iter().flatten().collect()
}

/// Frees the lock by force. The holder may only be paused, so it counts as down until it
/// acknowledges, unless the operator declares it fenced.
pub fn force_release(cluster_state: &ClusterState, record: &Override, fenced: bool) -> Vec<Write> {
    let mut writes = record_override(cluster_state, record);
    if let Lock::Unreadable(_) = cluster_state.lock {
        writes.push(Write::SetAside { key: LOCK.into() });
    }
    writes.push(Write::Unlock);
    writes.extend(record.subject.clone().filter(|_| !fenced).map(Write::MarkDown));
    writes
}

/// Stops counting a former holder as down, because the operator has declared it fenced.
pub fn fence(cluster_state: &ClusterState, record: &Override) -> Vec<Write> {
    let mut writes = record_override(cluster_state, record);
    writes.extend(record.subject.iter().map(|who| {
        match cluster_state.unreadable_down_marker(&who.node) {
            Some(marker) => Write::SetAside { key: marker.key.clone() },
            None => Write::ClearDown { node: who.node.clone() },
        }
    }));
    writes
}

pub fn record_override(cluster_state: &ClusterState, record: &Override) -> Vec<Write> {
    if cluster_state.overrides.contains(record) {
        return Vec::new();
    }
    let surplus = (cluster_state.overrides.len() + 1).saturating_sub(MAX_OVERRIDES);
    let forgotten = cluster_state.overrides[..surplus].iter().cloned().map(Write::DeleteOverride);
    forgotten.chain([Write::RecordOverride(record.clone())]).collect()
}

/// Who holds the lock, at which step, and whether that run is alive.
pub fn describe(cluster_state: &ClusterState, now: Timestamp) -> String {
    let holder = match &cluster_state.lock {
        Lock::Free => return "the lock is free".into(),
        Lock::Unreadable(why) => {
            return format!("the lock has a record that cannot be trusted: {why}");
        }
        Lock::Held(holder) => holder,
    };
    let Claimant { node, run, change, .. } = &holder.who;
    let state = match (cluster_state.is_run_alive(run), holder.needs_person) {
        (true, _) => "running",
        (false, true) => "it failed and needs a person",
        (false, false) => "its process is gone",
    };
    // Whole minutes, so that a waiter's progress line does not change on every poll.
    let held = match now.duration_since(holder.since).as_mins() {
        ..1 => String::new(),
        minutes => format!(" for {minutes} min"),
    };
    format!("{node} holds the lock{held}: {change}, run {run}, step {} ({state})", holder.step)
}

/// How to free a lock that will not come free by itself.
pub fn advice(cluster_state: &ClusterState) -> Option<String> {
    const FORCE: &str = "`quorate lock release --force --reason TEXT`";
    match &cluster_state.lock {
        Lock::Held(Holder { who, .. }) if !cluster_state.is_run_alive(&who.run) => Some(format!(
            "Run `quorate recover` on {}. If that master is lost for good, use {FORCE}.",
            who.node
        )),
        Lock::Unreadable(_) => Some(format!(
            "Check that all masters have the same key file and quorate version. \
             If no run is under way, use {FORCE}."
        )),
        _ => None,
    }
}
