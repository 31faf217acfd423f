//! 0.2.0 kept only the last rollout of each name in the cluster's record. The earlier ones are
//! still in force, and can be found in the journals.

use crate::change::ChangeSet;
use crate::observe::desired::ClusterRecord;
use crate::observe::master::Master;
use crate::plan::desired::DesiredChange;
use crate::protocol::rollout::{CHANGE_PAYLOAD, RecordEntry, Rollouts};
use crate::protocol::run::event::Fault;

/// Adds the earlier rollouts to the record, so that a new master gets their changes too.
pub async fn share_earlier_rollouts(
    master: &Master,
    record: &ClusterRecord,
    changes: &[DesiredChange],
) -> Result<(), Fault> {
    let hidden = |it: &&DesiredChange| is_hidden_by_later_rollout(&record.rollouts, it, changes);
    let earlier: Vec<_> = changes.iter().filter(hidden).collect();
    for passes in earlier.chunk_by(|a, b| a.provenance.id == b.provenance.id) {
        let (name, provenance) = (passes[0].name(), &passes[0].provenance);
        // Skip a change made by `apply`, whose provenance names a run and not a rollout.
        if master.store.run(&provenance.id).is_ok() {
            continue;
        }
        let state_store = master.state_store().await?;
        if state_store.payloads(&provenance.id).await?.payload::<ChangeSet>(CHANGE_PAYLOAD).is_err()
        {
            let changes = passes.iter().map(|pass| pass.given.clone()).collect();
            let set = ChangeSet { name: name.into(), changes, ..ChangeSet::default() };
            state_store.put_payload(&provenance.id, CHANGE_PAYLOAD, &set).await?;
        }
        let entry = RecordEntry {
            change: name.into(),
            rollout: provenance.id.clone(),
            at: provenance.since,
            author: Some(provenance.author.clone()),
            ..RecordEntry::default()
        };
        let insert = |all: &mut Rollouts, _: &_| {
            if is_hidden_by_later_rollout(all, passes[0], changes) {
                let at = all.entries.iter().position(|it| it.at > entry.at);
                all.entries.insert(at.unwrap_or(all.entries.len()), entry.clone());
            }
        };
        state_store.update_rollouts(insert).await?;
    }
    Ok(())
}

fn is_hidden_by_later_rollout(
    all: &Rollouts,
    desired: &DesiredChange,
    changes: &[DesiredChange],
) -> bool {
    let (provenance, mut named) =
        (&desired.provenance, all.entries.iter().filter(|it| it.change == desired.name()));
    !provenance.is_shared
        && named.clone().all(|entry| entry.rollout != provenance.id)
        && named.any(|entry| entry.content.is_empty() && entry.at > provenance.since)
        && all.get(&provenance.id).is_none_or(|rollout| rollout.has_reached_all())
        && !changes
            .iter()
            .any(|later| later.provenance.since > provenance.since && later.replaces(desired))
}
