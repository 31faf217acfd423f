//! Publishes a master's job state to the job's record in etcd. It is safe to repeat, and never runs
//! the job.

use super::state::JobState;
use super::store::JobStore;
use super::{Job, schedule};
use crate::observe::master::Master;
use crate::protocol::job_record::JobRecord;
use crate::protocol::records::{ClusterState, Write};
use crate::protocol::run::event::Fault;
use crate::protocol::run::goal::job_identity;

pub fn has_unpublished_state(job_state: &JobState, node: &str, shared: Option<&JobRecord>) -> bool {
    let mut published = shared.cloned().unwrap_or_default();
    job_state.merge_into(node, &mut published);
    job_state.unpublished || Some(&published) != shared
}

/// Also picks the values for `R`, unless a master already has. If `job` is given, the local state
/// is then updated from the record.
pub async fn publish(
    master: &Master,
    job_store: &JobStore,
    job: Option<&Job>,
) -> Result<(), Fault> {
    publish_and_update(master, job_store, job, |_, _, _| ()).await.map(drop)
}

/// Publishes, and lets `decide` change the record in the same transaction.
pub(super) async fn publish_and_update<T>(
    master: &Master,
    job_store: &JobStore,
    job: Option<&Job>,
    decide: impl Fn(&JobState, &mut JobRecord, &ClusterState) -> T,
) -> Result<(JobRecord, T), Fault> {
    let (state_store, random) =
        (master.state_store().await?, [(); 6].map(|()| master.env.clock.random()));
    let attempt = |cluster_state: &ClusterState| {
        // Read after the cluster state, so that the job state already has the attempt behind any
        // claim that this master holds there.
        let (mut job_state, old) = (job_store.read()?, cluster_state.jobs.get(&job_store.name));
        if job_state.resolved.is_none() {
            let mut random = random.into_iter();
            let pick = |range: std::ops::RangeInclusive<u32>| {
                range.start() + random.next().unwrap_or(0) % (range.end() - range.start() + 1)
            };
            job_state.resolved = Some(schedule::resolve(&job_state.expression, pick));
        }
        let mut shared = old.cloned().unwrap_or_default();
        job_state.merge_into(&master.settings.node, &mut shared);
        let (answer, mut writes) = (decide(&job_state, &mut shared, cluster_state), Vec::new());
        if old != Some(&shared) {
            writes.push(Write::Job { name: job_store.name.clone(), shared: shared.clone().into() });
        }
        if job_state.unpublished && job_state.switch.suspended_by.is_none() {
            writes.push(Write::ClearFailure {
                change: state_store.key.keyed_hash(&job_identity(&job_store.name)),
            });
        }
        Ok::<_, Fault>((writes, (shared, answer)))
    };
    let written = state_store.update(|cluster_state| match attempt(cluster_state) {
        Ok((writes, answer)) => (writes, Ok(answer)),
        Err(fault) => (Vec::new(), Err(fault)),
    });
    let (shared, answer) = written.await??;
    job_store.update(|job_state| match job {
        Some(job) => job_state.update_from(job, Some(&shared), master.env.now()),
        None => job_state.unpublished &= job_state.switch != shared.suspension,
    })?;
    Ok((shared, answer))
}
