//! Encryption at rest in a rollout. A `reencrypt` pass edits no file. Its work is done in its
//! review, which begins only after every master has verified the earlier passes.

use std::cell::Cell;
use std::convert::Infallible;

use super::{POLL_INTERVAL, RolloutWorker};
use crate::change::ChangeSet;
use crate::checks::preflight;
use crate::checks::preflight::encryption::check_passes;
use crate::observe::encryption::running;
use crate::observe::encryption::stored::Storage;
use crate::observe::master::Master;
use crate::operations::encryption::plaintext::PlaintextCleanup;
use crate::operations::encryption::reencrypt::{self, Shard};
use crate::plan::Plan;
use crate::plan::encryption::Resource;
use crate::protocol::records::Claimant;
use crate::protocol::rollout::{NodePhase, Report, Rollout};
use crate::protocol::run::event::Fault;

impl RolloutWorker {
    /// Publishes which keys this master has, for the other masters' reviews. Returns a refusal if
    /// the passes can already be seen to be unsafe.
    pub(super) async fn review_encryption(&self, plans: &[Plan]) -> Result<Option<Fault>, Fault> {
        if self.master.profile().etcd_only {
            return Ok(None);
        }
        running::publish_if_encrypting(&self.master).await;
        let set = self.set().await?;
        let change = set.with_passes().or(set.changes.first()).filter(|_| self.rollout.pass == 0);
        let Some(change) = change.filter(|it| it.has_passes() || set.changes.len() == 1) else {
            return Ok(None);
        };
        let (mut options, node) = (self.options(), self.master.node().await);
        options.accept.extend(change.accepts());
        let own = &plans[plans.len().saturating_sub(change.passes().len())..];
        let check = check_passes(&node, change, own, self.rollout.masters().count() == 1);
        let check = check.map(|check| options.apply_accepted_guards(check));
        Ok(preflight::refusal(check.iter().filter(|check| check.blocks())))
    }

    /// The diffs of all passes, with a description in place of the diff for a `reencrypt` pass.
    pub(super) async fn describe_reencryption(
        &self,
        mut diffs: Vec<String>,
    ) -> Result<Vec<String>, Fault> {
        for (diff, resources) in diffs.iter_mut().zip(self.to_reencrypt().await?) {
            if !resources.is_empty() {
                *diff = format!(
                    "All {} that are not stored with the current key are rewritten.\nIf etcd still \
                     has unencrypted copies, it is compacted and defragmented, and snapshots that \
                     contain them are replaced.\n",
                    crate::list(resources)
                );
            }
        }
        Ok(diffs)
    }

    /// Whether this pass rewrote or removed anything that is stored, and the etcd prefixes under
    /// which all is now encrypted.
    pub(super) async fn reencrypt(&self) -> Result<(bool, Vec<String>), Fault> {
        let resources =
            self.to_reencrypt().await?.into_iter().nth(self.rollout.pass).unwrap_or_default();
        if resources.is_empty() || self.rollout.options.dry_run {
            return Ok(Default::default());
        }
        let (rewrote, prefixes) = match self.master.profile().etcd_only {
            true => (false, self.await_rewritten().await),
            false => self.rewrite(&resources).await.map_err(Fault::refusal)?,
        };
        let removed = !prefixes.is_empty()
            && self.remove_plaintext(&prefixes).await.map_err(Fault::refusal)?;
        Ok((rewrote || removed, prefixes))
    }

    /// A host with no apiserver learns the prefixes from the masters, once those have finished.
    async fn await_rewritten(&self) -> Vec<String> {
        loop {
            let rollout = self.latest_rollout().filter(|it| it.round == self.assignment.round);
            let masters = Vec::from_iter(rollout.iter().flat_map(Rollout::masters));
            if masters.iter().any(|master| master.phase == NodePhase::Failed) {
                return Vec::new();
            } else if let Some(first) = masters.first()
                && masters.iter().all(|master| master.phase == NodePhase::Done)
            {
                return first.review.encrypted_prefixes.clone();
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// The resources to re-encrypt in each pass.
    async fn to_reencrypt(&self) -> Result<Vec<Vec<Resource>>, Fault> {
        let resources = |set: &ChangeSet| {
            let names = set.changes.iter().flat_map(|change| change.reencrypts());
            names.map(|name| name.as_str().into()).collect()
        };
        Ok(self.pass_change_sets().await?.iter().map(resources).collect())
    }

    async fn rewrite(&self, resources: &[Resource]) -> Result<(bool, Vec<String>), String> {
        let (master, rollout) = (&self.master, &self.rollout);
        self.await_admission().await;
        self.send_report(Report::Waiting(format!("rewriting {}", crate::list(resources)))).await;
        let config = reencrypt::common_config(master, resources).await?;
        let node = master.node().await;
        // These clients are its own, since it keeps their connections open.
        let api = Master::new(master.env, master.settings.clone()).node().await.api?;
        let (storage, rewritten) = (Storage::of(&node)?, Cell::new(0));
        let index = rollout.masters().position(|status| status.node == self.node());
        let share = Shard { index: index.unwrap_or_default(), count: rollout.masters().count() };
        let (mut changed, mut folders) = (false, Vec::new());
        for resource in resources {
            let rewrite =
                reencrypt::rewrite((&storage, &api), &config, resource, share, &rewritten);
            changed |= tokio::select! {
                biased;
                result = rewrite => result?,
                never = self.report_progress(resource, &rewritten) => match never {},
            };
            if !config.writer(resource).prefix.is_plaintext() {
                folders.extend(storage.etcd_prefixes(resource)?);
            }
        }
        Ok((changed, folders))
    }

    async fn report_progress(&self, resource: &Resource, rewritten: &Cell<usize>) -> Infallible {
        loop {
            tokio::time::sleep(POLL_INTERVAL * 5).await;
            let note = format!("rewriting {resource}: {} objects by this master", rewritten.get());
            self.send_report(Report::Waiting(note)).await;
        }
    }

    async fn remove_plaintext(&self, prefixes: &[String]) -> Result<bool, String> {
        let (master, rollout) = (&self.master, &self.rollout);
        self.await_admission().await;
        self.send_report(Report::Waiting("removing old unencrypted copies".into())).await;
        let (run, change, address) =
            (rollout.id.clone(), rollout.title(), master.node().await.address());
        let claimant = Claimant { node: self.node().into(), address, run, change };
        let lock_wait = rollout.options.lock_wait.max(master.settings.timeouts.verify);
        let (prefixes, options) = (prefixes.to_vec(), self.options());
        PlaintextCleanup { master, prefixes, claimant, lock_wait, options }.run().await
    }
}
