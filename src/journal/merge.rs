//! Merges the cluster's record and this master's runs into one ordered list of desired changes.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::applied;
use super::run::Run;
use crate::change::{Change, ChangeSet};
use crate::plan::desired::{Author, DesiredChange, Provenance};
use crate::plan::footprint::Footprint;
use crate::protocol::rollout::Rollouts;

/// The cluster's record of rolled-out changes, as it applies to this master.
#[derive(Default)]
pub struct ClusterRecord {
    pub rollouts: Rollouts,
    /// Oldest first.
    pub changes: Vec<DesiredChange>,
    /// etcd has been restored from a snapshot at some time.
    pub was_restored: bool,
}

enum Event<'a> {
    Cleared(&'a str),
    RolledOut(&'a DesiredChange),
    Ran(&'a Run, &'a ChangeSet),
}

struct Layer<'a> {
    desired: DesiredChange,
    run: Option<&'a Run>,
    /// A local version overrides this change on this master, until that version is reverted.
    is_hidden: bool,
}

/// What should be in force, oldest first. `runs` come oldest first too.
pub fn merge(runs: &[Run], record: Option<&ClusterRecord>) -> Vec<DesiredChange> {
    let layers = layers(runs, record, |run, change| run.footprint(change).unwrap_or_default());
    layers.into_iter().filter(|layer| !layer.is_hidden).map(|layer| layer.desired).collect()
}

/// The runs whose changes are in force, judged by the journals alone. It reads no backup.
pub fn runs_in_force<'a>(runs: impl IntoIterator<Item = &'a Run>) -> Vec<&'a Run> {
    let layers = layers(runs, None, |_, _| Footprint::default());
    let runs = layers.iter().filter_map(|layer| layer.run).map(|run| (run.start.sequence, run));
    BTreeMap::from_iter(runs).into_values().collect()
}

fn layers<'a>(
    runs: impl IntoIterator<Item = &'a Run>,
    record: Option<&'a ClusterRecord>,
    footprint: impl Fn(&Run, &Change) -> Footprint,
) -> Vec<Layer<'a>> {
    let mut layers = Vec::new();
    for event in events(runs, record) {
        match event {
            Event::Cleared(name) => layers.retain(|it: &Layer| it.desired.name() != name),
            Event::RolledOut(desired) => {
                add(&mut layers, Layer { desired: desired.clone(), run: None, is_hidden: false });
            }
            Event::Ran(run, set) => {
                let is_unrecorded =
                    |name: &str| record.is_none_or(|record| !record.includes(run, name));
                // A restored etcd snapshot lacks the rollouts that came after it, so the journal
                // wins.
                let overrides_record = run.start.rollout_position.is_some()
                    && record.is_some_and(|it| it.was_restored);
                layers.retain_mut(|Layer { desired, is_hidden, .. }| {
                    if !set.drops(desired.name(), desired.pass) {
                        return true;
                    } else if !is_unrecorded(desired.name()) {
                        return desired.provenance.is_shared;
                    }
                    *is_hidden = !set.reverts.contains(desired.name());
                    desired.provenance.is_shared && !overrides_record
                });
                for (name, more) in run.synced_footprints() {
                    let last = layers.iter_mut().rfind(|it| it.desired.name() == name);
                    last.into_iter().for_each(|layer| layer.desired.extend(more));
                }
                for change in set
                    .changes
                    .iter()
                    .filter(|it| it.has_lasting_effect() && is_unrecorded(&it.name))
                {
                    let (pass, provenance) = (run.pass(), provenance(run, set));
                    let desired =
                        DesiredChange::new(change, pass, footprint(run, change), provenance);
                    add(&mut layers, Layer { desired, run: Some(run), is_hidden: false });
                }
            }
        }
    }
    layers
}

fn events<'a>(
    runs: impl IntoIterator<Item = &'a Run>,
    record: Option<&'a ClusterRecord>,
) -> Vec<Event<'a>> {
    let (mut events, runs) = (Vec::new(), Vec::from_iter(runs));
    if let Some(ClusterRecord { rollouts, changes, was_restored }) = record {
        events.extend(rollouts.cleared.iter().map(|(name, at)| (*at, Event::Cleared(name))));
        // The record's own order holds, whatever the masters' clocks said.
        let mut latest = Timestamp::MIN;
        for desired in changes {
            let (name, since) = (desired.name(), desired.provenance.since);
            latest = latest.max(since).max(rollouts.cleared.get(name).copied().unwrap_or(since));
            // A rollout may come to this master long after it began.
            let own = runs.iter().find(|run| run.is_part_of(&desired.provenance.id));
            latest = own.map_or(latest, |run| latest.max(run.start.at));
            events.push((latest, Event::RolledOut(desired)));
        }
        let undone = runs.iter().filter(|run| *was_restored && run.is_rollout_revert());
        let undone = undone.filter(|run| run.undoes().is_some());
        events.extend(undone.map(|run| (run.start.at, Event::Cleared(run.name()))));
    }
    let mut latest = Timestamp::MIN;
    for run in applied::effective_runs(runs) {
        latest = latest.max(run.start.at);
        events.extend(run.start.goal.set().map(|set| (latest, Event::Ran(run, set))));
    }
    events.sort_by_key(|(at, _)| *at);
    events.into_iter().map(|(_, event)| event).collect()
}

fn add<'a>(layers: &mut Vec<Layer<'a>>, mut new: Layer<'a>) {
    if new.desired.footprint.is_from_backups {
        for old in layers.iter().rev() {
            new.desired.footprint.take_originals(&old.desired.footprint);
        }
    }
    let mut index = 0;
    while let Some(old) = layers.get_mut(index) {
        let is_shared = old.desired.provenance.is_shared && !new.desired.provenance.is_shared;
        match new.desired.replaces(&old.desired) {
            // A rolled-out change that is applied again locally still belongs to the cluster's
            // record.
            true if is_shared && old.desired.change.digest() == new.desired.change.digest() => {
                let (id, pass) = (old.desired.provenance.id.clone(), old.desired.pass);
                let is_later = |it: &DesiredChange| {
                    it.name() == new.desired.name() && it.provenance.id == id && it.pass > pass
                };
                // Repeating a pass does not undo later passes that the cluster has finished.
                if layers.iter().any(|layer| is_later(&layer.desired)) {
                    return;
                }
                let mut shared = layers.remove(index);
                for file in &mut shared.desired.footprint.files {
                    let renewed = new.desired.footprint.file(&file.path);
                    file.digest = renewed.unwrap_or(file).digest.clone();
                }
                new = Layer { is_hidden: false, ..shared };
            }
            true if is_shared => (old.is_hidden, index) = (true, index + 1),
            // 0.2.0 did not carry original values forward, so only the first of its runs knows
            // them.
            true if old.run.is_some_and(Run::has_footprints) => _ = layers.remove(index),
            _ => index += 1,
        }
    }
    layers.push(new);
}

fn provenance(run: &Run, set: &ChangeSet) -> Provenance {
    let start = &run.start;
    Provenance {
        id: start.rollout_position.as_ref().map_or(&start.run, |part| &part.rollout).clone(),
        is_shared: false,
        took_part: true,
        is_complete: false,
        since: start.at,
        set: set.is_named.then(|| set.name.clone()),
        author: Author {
            by: start.user.clone(),
            at: start.at,
            reason: start.options.reason.clone(),
        },
        accept: start.options.accept.clone(),
    }
}

impl ClusterRecord {
    /// Whether the cluster's record already includes what a run did to a change.
    fn includes(&self, run: &Run, name: &str) -> bool {
        let Some(id) = run.start.rollout_position.as_ref().map(|part| &part.rollout) else {
            return false;
        };
        // A pass that not every master finished counts as local to those that did.
        let is_whole = |passes: Option<usize>| passes.is_none_or(|finished| run.pass() < finished);
        self.rollouts
            .entries
            .iter()
            .any(|it| it.rollout == *id && it.change == name && is_whole(it.passes))
            || self.rollouts.get(id).is_some_and(|rollout| rollout.is_recorded())
    }
}
