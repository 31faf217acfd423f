//! This master's desired state: the cluster's record of rollouts, plus the changes applied only
//! here.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use super::master::Master;
use crate::change::ChangeSet;
use crate::journal::applied;
use crate::journal::run::Run;
use crate::plan::desired::{Author, Backups, DesiredChange, DesiredState, Provenance};
use crate::plan::footprint::{Footprint, OriginalFile};
use crate::protocol::rollout::{CHANGE_PAYLOAD, Plans, RecordEntry, Rollouts, plans_payload};
use crate::protocol::run::event::{Cause, Fault};
use crate::protocol::run::state::{Outcome, Phase};

pub use crate::journal::merge::{ClusterRecord, merge, runs_in_force};

/// Short, because etcd may be the thing that is being repaired.
const RECORD_TIMEOUT: Duration = Duration::from_secs(5);
/// How many applied runs are searched for earlier versions of a manifest.
const MAX_VERSIONS: usize = 50;

/// The payloads of one rollout.
pub struct Payloads {
    pub set: ChangeSet,
    /// Each master's plans, by the name of its payload.
    pub plans: BTreeMap<String, Plans>,
}

impl Master {
    pub async fn record(&self) -> Result<ClusterRecord, Fault> {
        let cluster_state = self.cluster_state().await?;
        self.record_of(cluster_state.readable_rollouts()?, cluster_state.ever_restored).await
    }

    pub async fn record_of(
        &self,
        rollouts: &Rollouts,
        was_restored: bool,
    ) -> Result<ClusterRecord, Fault> {
        let (mut payloads, mut changes) = (BTreeMap::new(), Vec::new());
        let runs = if rollouts.entries.is_empty() { Vec::new() } else { self.store.changes()? };
        for entry in &rollouts.entries {
            if !payloads.contains_key(&entry.rollout) {
                let folder = self.state_store().await?.payloads(&entry.rollout).await?;
                let found = Payloads {
                    set: folder.payload(CHANGE_PAYLOAD)?,
                    plans: folder.all(&plans_payload("")),
                };
                payloads.insert(&entry.rollout, found);
            }
            changes.extend(changes_of_entry(
                entry,
                &payloads[&entry.rollout],
                &self.settings.node,
                &runs,
            ));
        }
        Ok(ClusterRecord { rollouts: rollouts.clone(), changes, was_restored })
    }

    /// With no record, only this master's own runs count.
    pub fn desired(&self, record: Option<&ClusterRecord>) -> Result<DesiredState, Fault> {
        Ok(DesiredState { changes: merge(&self.store.changes()?, record), ..Default::default() })
    }

    /// The desired state, with the backups that planning `sets` needs. The cluster's record is
    /// required, unless the changes are for this master alone and sync nothing.
    pub async fn desired_for(
        &self,
        sets: &[ChangeSet],
        is_local: bool,
    ) -> Result<DesiredState, Fault> {
        let record = match is_local && sets.iter().all(|set| set.syncs.is_empty()) {
            true => self.record_if_reachable().await.ok(),
            false => Some(self.record().await?),
        };
        let runs = self.store.changes()?;
        let changes = merge(&runs, record.as_ref());
        let drops = changes.iter().any(|it| sets.iter().any(|set| set.drops(it.name(), it.pass)));
        let backups = if drops { backups(&runs, &changes) } else { Backups::default() };
        Ok(DesiredState { changes, backups })
    }

    pub async fn record_if_reachable(&self) -> Result<ClusterRecord, Fault> {
        let late = || Err(Fault::new(Cause::Error, "etcd does not answer"));
        tokio::time::timeout(RECORD_TIMEOUT, self.record()).await.unwrap_or_else(|_| late())
    }
}

/// The desired changes for a record entry: one for each pass that every master has finished.
pub fn changes_of_entry(
    entry: &RecordEntry,
    payloads: &Payloads,
    node: &str,
    runs: &[Run],
) -> Vec<DesiredChange> {
    let (name, own_payload) = (&entry.change, plans_payload(node));
    let author = || Author { by: String::new(), at: entry.at, reason: None };
    let effective = applied::effective_runs(runs);
    let own_runs: Vec<_> = effective.iter().filter(|run| run.is_part_of(&entry.rollout)).collect();
    // A rebuilt host finds the payload of the earlier host with the same name.
    let is_own = |payload: &Plans| {
        payload.footprints.get(name).into_iter().flatten().all(Footprint::was_already_set)
            || runs.iter().any(|run| run.start.goal.concerns(name))
    };
    let provenance = Provenance {
        id: entry.rollout.clone(),
        is_shared: true,
        took_part: payloads.plans.get(&own_payload).is_some_and(is_own) || !own_runs.is_empty(),
        is_complete: entry.passes.is_none(),
        since: entry.at,
        set: entry.set.clone(),
        author: entry.author.clone().unwrap_or_else(author),
        accept: entry.accept.clone(),
    };
    let given = payloads.set.changes.iter().filter(|change| change.name == *name);
    let passes =
        given.flat_map(|whole| whole.passes().into_iter().map(move |pass| (whole, pass.change)));
    let mut all = Vec::new();
    for (pass, (whole, change)) in passes.enumerate().take(entry.passes.unwrap_or(usize::MAX)) {
        let published = |plans: &Plans| plans.footprints.get(name)?.get(pass).cloned();
        let others = payloads.plans.iter().filter(|(payload, _)| **payload != own_payload);
        // A payload written by 0.2.0 does not say which of the conditional edits were made.
        let unknown = || Footprint::unknown(&change);
        let elsewhere = Vec::from_iter(others.map(|(_, it)| published(it).unwrap_or_else(unknown)));
        let mut footprint = (own_runs.iter().rev().find_map(|run| run.footprint(&change)))
            .or_else(|| published(payloads.plans.get(&own_payload)?))
            .or_else(|| Footprint::common(&elsewhere))
            .unwrap_or_else(unknown);
        // An original value that may be secret is stored only in the journal of the run that
        // replaced it.
        for run in effective.iter().rev().filter(|run| run.start.goal.concerns_or_syncs(name)) {
            let changes =
                run.start.goal.set().iter().flat_map(|set| &set.changes).collect::<Vec<_>>();
            if !footprint.is_known() {
                let known = changes.into_iter().filter_map(|change| run.footprint(change));
                let synced = run.synced_footprints().map(|(_, more)| more.clone());
                footprint.fill_unknown_originals(&Vec::from_iter(known.chain(synced)), |_| true);
            }
        }
        footprint.fill_unknown_originals(&elsewhere, |decided| !decided.is_node_specific);
        let mut desired = DesiredChange::new(&change, pass, footprint, provenance.clone());
        (desired.given, desired.peer_footprints) = (whole.clone(), elsewhere);
        all.extend(change.has_lasting_effect().then_some(desired));
    }
    all
}

/// A backup that cannot be read is left out, and what it held is then not known.
fn backups(runs: &[Run], changes: &[DesiredChange]) -> Backups {
    let mut backups = Backups::default();
    let applied = runs.iter().rev().filter(|run| run.state.phase == Phase::Ended(Outcome::Applied));
    for run in applied.take(MAX_VERSIONS) {
        let expects = run.state.planned.iter().flat_map(|planned| &planned.expects);
        let decided: Vec<_> = expects.map(|it| (it.component, it.setting.clone())).collect();
        backups.manifests.extend(run.files().into_iter().flatten().map(|it| (it, decided.clone())));
    }
    for file in changes.iter().flat_map(|desired| &desired.footprint.files) {
        let OriginalFile::Present(stored) = &file.original else { continue };
        let Some(digest) = &stored.digest else { continue };
        let content = runs.iter().rev().find_map(|run| run.replaced_content(digest));
        backups.contents.extend(content.map(|content| (digest.clone(), content)));
    }
    backups
}
