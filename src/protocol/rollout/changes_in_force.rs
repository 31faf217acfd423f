//! The cluster's record: the changes that every master should have, and the recent rollouts. These
//! types are a stored format (`docs/developers/formats.md`): a field may be added if it has a
//! default, and none may change.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{End, Phase, Rollout, is_default};
use crate::change::{Change, ChangeSet, Guard};
use crate::plan::desired::Author;
use crate::protocol::seal::Key;

/// How many rollouts that touched a master are kept.
const MAX_RECENT_ROLLOUTS: usize = 20;
/// How many other rollouts, such as dry runs, are kept.
const MAX_NO_OP_ROLLOUTS: usize = 5;

/// All rollouts are in one etcd key, so that one compare-and-swap keeps two from starting at once.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Rollouts {
    /// Oldest first.
    pub recent: Vec<Rollout>,
    /// The changes that every master should have, oldest first. Several may have the same name.
    #[serde(rename = "standing")]
    pub entries: Vec<RecordEntry>,
    /// The names of the changes that have a pass that must never be undone.
    #[serde(rename = "pinned")]
    pub irreversible: BTreeSet<String>,
    /// When each name was last declared or reverted. Anything that a master applied under that name
    /// before then no longer counts.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cleared: BTreeMap<String, Timestamp>,
}

/// One change in the cluster's record. Its content is in the payloads of its rollout.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RecordEntry {
    pub change: String,
    pub rollout: String,
    pub at: Timestamp,
    /// Keyed hashes of the whole change, and of its shape. 0.2.0 wrote neither.
    #[serde(default, skip_serializing_if = "is_default")]
    pub content: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub shape: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub set: Option<String>,
    /// How many passes every master finished, if not all.
    #[serde(default, skip_serializing_if = "is_default")]
    pub passes: Option<usize>,
    /// Who first rolled this content out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub author: Option<Author>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub accept: BTreeSet<Guard>,
}

/// What a rollout does to the record. It is emptied once the rollout has ended.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RecordUpdate {
    pub clears: BTreeSet<String>,
    pub adds: Vec<RecordEntry>,
    /// The multi-pass change, and the index of its first pass among the rollout's passes.
    #[serde(rename = "withPasses")]
    pub multi_pass_change: Option<(String, usize)>,
}

impl RecordUpdate {
    pub fn of(set: &ChangeSet, key: &Key) -> Self {
        let entry = |change: &Change| RecordEntry {
            change: change.name.clone(),
            content: key.keyed_hash(&serde_json::json!(change).to_string()),
            shape: key.keyed_hash(&change.scope_digest()),
            set: set.is_named.then(|| set.name.clone()),
            ..RecordEntry::default()
        };
        let first_pass = |change: &Change| set.passes().len() - change.passes().len();
        Self {
            clears: set.names().filter(|name| set.drops(name, usize::MAX)).cloned().collect(),
            adds: set
                .changes
                .iter()
                .filter(|change| change.has_lasting_effect())
                .map(entry)
                .collect(),
            multi_pass_change: set
                .with_passes()
                .map(|change| (change.name.clone(), first_pass(change))),
        }
    }
}

impl Rollout {
    /// A rollout of 0.2.0 added its one change, or reverted it.
    fn effect(&self) -> RecordUpdate {
        let entry = RecordEntry { change: self.change.clone(), ..RecordEntry::default() };
        self.effect.clone().unwrap_or_else(|| match self.reverts {
            true => RecordUpdate { clears: [entry.change].into(), ..RecordUpdate::default() },
            false => RecordUpdate { adds: vec![entry], ..RecordUpdate::default() },
        })
    }

    /// Whether the rollout is active, and applies or reverts the named change.
    pub fn concerns(&self, name: &str) -> bool {
        let RecordUpdate { clears, adds, .. } = self.effect();
        self.is_active() && (clears.contains(name) || adds.iter().any(|it| it.change == name))
    }

    /// Whether the cluster's record includes everything that this rollout did.
    pub fn is_recorded(&self) -> bool {
        self.effect.is_some() && self.has_reached_all()
    }

    pub fn has_reached_all(&self) -> bool {
        matches!(self.phase, Phase::Outcomes | Phase::Ended(End::Done | End::Unchanged))
    }

    /// The name of the change that the irreversible pass belongs to.
    fn irreversible_change_name(&self) -> String {
        self.effect().multi_pass_change.map_or(self.change.clone(), |(name, _)| name)
    }
}

impl Rollouts {
    pub fn active(&self) -> Option<&Rollout> {
        self.recent.iter().find(|rollout| rollout.is_active())
    }

    /// The active rollout, unless it is a dry run.
    pub fn active_unless_dry_run(&self) -> Option<&Rollout> {
        self.active().filter(|rollout| !rollout.options.dry_run)
    }

    pub fn get(&self, id: &str) -> Option<&Rollout> {
        self.recent.iter().find(|rollout| rollout.id == id)
    }

    /// The ids of the rollouts whose payloads must be kept.
    pub fn ids(&self) -> BTreeSet<String> {
        let recorded = self.entries.iter().map(|entry| &entry.rollout);
        self.recent.iter().map(|rollout| &rollout.id).chain(recorded).cloned().collect()
    }

    /// A hash that changes whenever the changes that the masters should have do.
    pub fn version(&self) -> String {
        crate::sha256(serde_json::json!([self.entries, self.cleared]).to_string().as_bytes())
    }

    /// Like `version`, but it also changes after a rollout that changed a master and not the
    /// record, such as a sync.
    pub fn report_version(&self) -> String {
        let last = self.recent.iter().rfind(|it| it.has_touched() && !it.is_active());
        self.version() + last.map_or("", |rollout| &rollout.id)
    }

    /// Adds a rollout. The error is the active rollout that blocks it.
    pub fn start(&mut self, rollout: &Rollout) -> Result<(), Box<Rollout>> {
        match (self.get(&rollout.id), self.active()) {
            (Some(_), _) => {}
            (None, Some(active)) => return Err(active.clone().into()),
            (None, None) => {
                let last = rollout.passes.iter().rposition(|pass| pass.irreversible);
                let last = last
                    .filter(|_| self.irreversible.contains(&rollout.irreversible_change_name()));
                self.prune_oldest(Rollout::has_touched, MAX_RECENT_ROLLOUTS);
                self.prune_oldest(|rollout| !rollout.has_touched(), MAX_NO_OP_ROLLOUTS);
                let pinned = last.map_or(0, |last| last + 1);
                let mut rollout = Rollout { irreversible_passes: pinned, ..rollout.clone() };
                rollout.passes[..pinned].iter_mut().for_each(|pass| pass.irreversible = true);
                self.recent.push(rollout);
            }
        }
        Ok(())
    }

    fn prune_oldest(&mut self, is_of_kind: fn(&Rollout) -> bool, most: usize) {
        let mut surplus =
            self.recent.iter().filter(|it| is_of_kind(it)).count().saturating_sub(most);
        self.recent.retain(|rollout| {
            let goes = surplus > 0 && is_of_kind(rollout);
            surplus -= usize::from(goes);
            !goes
        });
    }

    /// Modifies one rollout, and records its lasting effects in the same write.
    pub fn update<T>(&mut self, id: &str, amend: impl FnOnce(&mut Rollout) -> T) -> Option<T> {
        let rollout = self.recent.iter_mut().find(|rollout| rollout.id == id)?;
        let (was_active, answer) = (rollout.is_active(), amend(rollout));
        self.irreversible.extend(
            (was_active && rollout.irreversible_passes > 0)
                .then(|| rollout.irreversible_change_name()),
        );
        if was_active && !rollout.is_active() {
            let ended = rollout.clone();
            rollout.effect.iter_mut().for_each(|effect| *effect = RecordUpdate::default());
            match ended.phase {
                _ if ended.options.dry_run => {}
                Phase::Ended(End::Abandoned) => self.record_finished_passes(&ended, ended.pass),
                _ if ended.has_reached_all() => {
                    self.record_finished_passes(&ended, ended.passes.len())
                }
                _ => {}
            }
        }
        Some(answer)
    }

    /// Records what a rollout has done, given that every master has completed `finished` passes.
    pub fn record_finished_passes(&mut self, rollout: &Rollout, finished: usize) {
        let (effect, is_whole) = (rollout.effect(), finished >= rollout.passes.len());
        if !is_whole && (finished == 0 || effect.multi_pass_change.is_none()) {
            return;
        }
        let old = self.entries.clone();
        self.entries.retain(|entry| !effect.clears.contains(&entry.change));
        self.cleared.extend(effect.clears.into_iter().map(|name| (name, rollout.at)));
        for mut entry in effect.adds {
            let mut earlier = old.iter().filter(|it| it.change == entry.change);
            let same = earlier.clone().find(|it| it.content == entry.content);
            let own_passes =
                effect.multi_pass_change.as_ref().filter(|(name, _)| *name == entry.change);
            entry.passes = own_passes.filter(|_| !is_whole).map(|(_, first)| finished - first);
            // Repeating a change's passes must not lower the number recorded as finished.
            let is_further = |it: &RecordEntry| {
                (it.shape == entry.shape || it.shape.is_empty())
                    && it.passes.is_none_or(|passes| Some(passes) > entry.passes)
            };
            if entry.passes.is_some_and(|passes| passes == 0 || earlier.clone().any(is_further)) {
                continue;
            }
            let author =
                Author { by: rollout.by.clone(), at: rollout.at, reason: rollout.reason.clone() };
            entry.author = same.and_then(|it| it.author.clone()).or(Some(author));
            entry.accept =
                &rollout.options.accept | &same.map(|it| it.accept.clone()).unwrap_or_default();
            entry.set = entry.set.or_else(|| earlier.next_back()?.set.clone());
            self.entries.retain(|it| (&it.change, &it.shape) != (&entry.change, &entry.shape));
            self.entries.push(RecordEntry { rollout: rollout.id.clone(), at: rollout.at, ..entry });
        }
    }

    /// Whether the effect would change the record's content, and not only who last rolled it out.
    pub fn is_changed_by(&self, effect: &RecordUpdate) -> bool {
        let is_same = |old: &RecordEntry, new: &RecordEntry| {
            (&old.change, &old.content, old.passes) == (&new.change, &new.content, None)
                && (new.set.is_none() || new.set == old.set)
        };
        let mut cleared = self.entries.iter().filter(|entry| effect.clears.contains(&entry.change));
        cleared.any(|old| !effect.adds.iter().any(|new| is_same(old, new)))
            || effect.adds.iter().any(|new| !self.entries.iter().any(|old| is_same(old, new)))
    }
}
