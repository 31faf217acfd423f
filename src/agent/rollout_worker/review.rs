//! Planning, rehearsing and checking a pass, before any master is touched by it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use tokio::time::Instant;

use super::secrets::keyed_hash;
use super::{POLL_INTERVAL, RolloutWorker};
use crate::change::Component;
use crate::checks::{Check, Verdict, preflight};
use crate::engine::steps::working_components;
use crate::host::side;
use crate::journal::run::Run;
use crate::observe::election::LeaderEvidence;
use crate::observe::leader;
use crate::observe::local::Node;
use crate::observe::proposal::Proposal;
use crate::operations::procedure;
use crate::operations::review::{self, Review};
use crate::plan::mask::mask;
use crate::plan::{Plan, diff, secrets};
use crate::protocol::rollout::{self, Plans, Report, plans_payload};
use crate::protocol::run::event::{Cause, Fault};
use crate::protocol::run::goal::Goal;
use crate::protocol::seal::Key;

/// In characters, so that ten passes fit into one of etcd's requests.
const MAX_DIFF_CHARS: usize = 30_000;

impl RolloutWorker {
    pub(super) async fn review(&self) -> Result<Report, Fault> {
        let (master, rollout) = (&self.master, &self.rollout);
        let refuse = |message: String| Err(Fault::refusal(message));
        let open = master.store.open_run()?;
        if let Some(run) = open.as_ref().filter(|run| run.state.is_stuck()) {
            return refuse(format!(
                "run {} needs a person; see `quorate status` there",
                run.start.run
            ));
        }
        let state_store = self.retry_while_unavailable(async || master.state_store().await).await?;
        let new_secrets = Box::pin(self.exchange_secrets()).await?;
        let plans = self.plans().await?;
        let first = plans.first().filter(|plan| !plan.is_empty());
        let (mut warnings, mut refusal) = (Vec::new(), self.review_encryption(&plans).await?);
        if refusal.is_none()
            && let Some(plan) = first
            && let Some(goal) = self.goal().await?
        {
            let review = self.review_until_conclusive(goal, plan, open.as_ref()).await?;
            refusal = preflight::refusal(blocking(&review));
            let non_blocking = review
                .checks
                .iter()
                .filter(|check| matches!(check.verdict, Verdict::Warn | Verdict::Unknown));
            warnings.extend(non_blocking.map(|check| {
                mask(&[std::slice::from_ref(&check.summary), &check.evidence].concat().join("\n"))
            }));
            warnings
                .extend(master.profile().restart.iter().flat_map(|restart| restart.notes.clone()));
        }
        // Later passes, and a pass with nothing to do, were not checked above.
        let mut options = self.options();
        options.accept.extend(self.set().await?.accepts());
        for plan in plans.iter().skip(usize::from(first.is_some())) {
            let checks = preflight::unknown_flag::checks(self.master.env, plan, &options).await;
            let checks = checks.into_iter().chain(review::check_kept_settings(plan, &options));
            let (blocking, non_blocking): (Vec<_>, _) = checks.partition(Check::blocks);
            refusal = refusal.or(preflight::refusal(&blocking));
            warnings.extend(non_blocking.iter().map(|check| mask(&check.summary)));
        }
        for later in plans.iter().skip(1) {
            refusal = refusal.or(preflight::rehearse_later_pass(master, later).await);
        }
        let diffs = self.describe_passes(&plans).await?;
        let varies = rollout.procedure.is_some() || !self.shared_secrets().await?.is_empty();
        let shown = varies.then(|| state_store.key.keyed_hash(&diffs.concat()));
        let mut stored = Plans { diffs, warnings, ..Plans::default() };
        stored.diffs.iter_mut().take(1).for_each(|diff| diff.insert_str(0, &new_secrets));
        let (writes_config, denial) = self.store_plans(&plans, stored).await?;
        let refusal = refusal.or(denial);
        refusal.map_or(Ok(()), Err)?;

        let plan = first.map(|plan| state_store.key.keyed_hash(&plan.digest(master.profile())));
        let reviewed = rollout.options.expect.get(self.node()).filter(|_| rollout.pass == 0);
        let own = rollout::Review { plan, shown, ..rollout::Review::default() };
        if reviewed.is_some_and(|reviewed| *reviewed != own.confirmed()) {
            return refuse("the plan is no longer the one that was reviewed".into());
        }
        let (node, nothing) = (master.node().await, Plan::default());
        let exempt = plans.first().map(|plan| plan.exempt.clone()).unwrap_or_default();
        let first = first.unwrap_or(&nothing);
        let elects = self.components_to_test_as_leader(&node, first);
        let (leads, keeps_lead, works) = tokio::join!(
            self.leadership_weight(&node, first),
            self.keeps_leadership(&node, first, &elects),
            working_components(master)
        );
        let (reencrypted, encrypted_prefixes) = self.reencrypt().await?;
        let resealed = self.reseal_records().await?;
        Ok(Report::Reviewed(rollout::Review {
            reencrypted: reencrypted || resealed,
            encrypted_prefixes,
            leader_count: leads,
            healthy: works,
            leader_elected: elects,
            exempt,
            keeps_leadership: keeps_lead,
            writes_config,
            has_later_work: !new_secrets.is_empty()
                || plans.iter().skip(1).any(|it| !it.is_empty()),
            host: self.master.env.processes.hostname(),
            sources: self.source_hashes(&state_store.key).await?,
            ..own
        }))
    }

    async fn describe_passes(&self, plans: &[Plan]) -> Result<Vec<String>, Fault> {
        match (&self.rollout.procedure, plans) {
            (Some(it), [first]) => Ok(procedure::describe(&self.master, it, first)),
            _ => self.describe_reencryption(plans.iter().map(describe).collect()).await,
        }
    }

    /// Stores the plans in etcd. Returns whether the pass has to write kubeadm's ConfigMap, and the
    /// refusal if it cannot.
    async fn store_plans(
        &self,
        plans: &[Plan],
        mut payload: Plans,
    ) -> Result<(bool, Option<Fault>), Fault> {
        let (state_store, rollout) = (self.master.state_store().await?, &self.rollout);
        for (name, footprint) in plans.iter().flat_map(|plan| plan.footprints.clone()) {
            payload.footprints.entry(name).or_default().push(footprint.without_secrets());
        }
        let file = async |payload: &Plans| match rollout.pass {
            0 => {
                self.retry_while_unavailable(async || {
                    state_store.put_payload(&rollout.id, &plans_payload(self.node()), payload).await
                })
                .await
            }
            _ => Ok(()),
        };
        // What goes into the ConfigMap depends on the footprints.
        file(&payload).await?;
        let (writes_config, diff) = match self.review_kubeadm_config().await {
            Ok(found) => found,
            Err(fault) if fault.cause == Cause::Refused => return Ok((false, Some(fault))),
            Err(fault) => (
                true,
                format!(
                    "kubeadm-config will be updated, but cannot be read now: {}\n",
                    fault.message
                ),
            ),
        };
        let place =
            if rollout.reverts { payload.diffs.last_mut() } else { payload.diffs.first_mut() };
        if let Some(place) = place.filter(|_| !diff.is_empty()) {
            *place += &mask(&diff);
            file(&payload).await?;
        }
        Ok((writes_config, None))
    }

    /// Repeats the review while a blocking check has an unknown result. Waiting here means that no
    /// other master is restarted for a change that this one would then refuse.
    async fn review_until_conclusive(
        &self,
        goal: Goal,
        plan: &Plan,
        open: Option<&Run>,
    ) -> Result<Review, Fault> {
        let began = Instant::now();
        loop {
            let proposal = Proposal::new(&self.master, plan.clone(), None);
            let review = Review::from_proposal(
                &self.master,
                goal.clone(),
                proposal,
                self.options(),
                self.ignores_shared_failure(),
                open,
            )
            .await?;
            let settled = review.refusal().is_some() || blocking(&review).next().is_none();
            if settled || began.elapsed() >= self.master.settings.timeouts.cluster {
                return Ok(review);
            }
            tokio::time::sleep(POLL_INTERVAL * 2).await;
        }
    }

    /// The restarted components that keep the same leader lease, and so must be tested as leader. A
    /// revert needs no test, because it restores a configuration that has been leader before. Nor
    /// does a procedure, which changes no flag.
    fn components_to_test_as_leader(&self, node: &Node, plan: &Plan) -> BTreeSet<Component> {
        let stays = |&component: &Component| {
            let before = leader::lease_name(component, &node.live_manifests.flags(component));
            let after =
                plan.intended.get(&component).map(|new| leader::lease_name(component, &new.flags));
            before.is_some() && after.is_none_or(|after| after == before)
        };
        plan.restarts
            .iter()
            .copied()
            .filter(|it| !self.rollout.reverts && self.rollout.procedure.is_none() && stays(it))
            .collect()
    }

    /// Whether this master is a leader now and would pass the lease to its own changed copy. Only a
    /// restart that follows the profile's `gap` settings does that.
    async fn keeps_leadership(
        &self,
        node: &Node,
        plan: &Plan,
        elects: &BTreeSet<Component>,
    ) -> bool {
        let profile = self.master.profile();
        let passes_lease = profile.restart.is_none()
            && !plan.files.is_empty()
            && !plan.disrupts.contains(&Component::Apiserver)
            && profile
                .gap
                .as_ref()
                .is_some_and(|gap| gap.release_lease && plan.disrupts.is_subset(&gap.components));
        for &component in elects.iter().filter(|_| passes_lease) {
            if node.leadership(component, LeaderEvidence::Metrics).await.is_some() {
                return true;
            }
        }
        false
    }

    /// Scores the leaderships that this master holds. Leading a component that is being changed
    /// counts for more than leading all those that only go down with it.
    async fn leadership_weight(&self, node: &Node, plan: &Plan) -> usize {
        let mut weight = 0;
        for &component in &plan.disrupts {
            let leads = async {
                if component == Component::Etcd {
                    let status = node.etcd.as_ref().ok()?.status(&node.member()?).await.ok()?;
                    return Some(status.leader == status.id);
                }
                let lease = node.lease(component).await?.ok()??;
                Some(lease.host().eq_ignore_ascii_case(&self.master.env.processes.hostname()))
            };
            if leads.await == Some(true) {
                weight += if plan.restarts.contains(&component) {
                    Component::CONTROL_PLANE.len()
                } else {
                    1
                };
            }
        }
        weight
    }

    pub(super) async fn source_hashes(
        &self,
        key: &Key,
    ) -> Result<BTreeMap<PathBuf, String>, Fault> {
        let (mut sources, set) = (BTreeMap::new(), self.set().await?);
        let common =
            self.rollout.procedure.as_ref().map(|it| procedure::common_file(&self.master, it));
        for path in
            set.changes.iter().flat_map(secrets::sources).chain(common.transpose()?.flatten())
        {
            let on_disk =
                side::read_entry(self.master.env.fs, &path)?.and_then(|file| file.content);
            let content = on_disk.or_else(|| self.unwritten_secrets.borrow().get(&path).cloned());
            sources.insert(path, keyed_hash(key, &content.unwrap_or_default()));
        }
        Ok(sources)
    }
}

fn blocking(review: &Review) -> impl Iterator<Item = &Check> {
    let deferred = preflight::cluster::is_deferred(&review.checks);
    review
        .checks
        .iter()
        .filter(move |check| check.verdict == Verdict::Fail || check.blocks() && !deferred)
}

fn describe(plan: &Plan) -> String {
    let mut diffs: String = plan.masked_diffs().into_iter().map(|(_, diff)| diff).collect();
    if diffs.is_empty() && !plan.is_empty() {
        return format!("No file changes, and {} restarts.\n", crate::list(&plan.restarts));
    }
    diffs = diff::truncate(diffs, MAX_DIFF_CHARS, "`quorate plan` there");
    diffs
        + &if plan.is_empty() {
            String::new()
        } else {
            format!("It takes {}.\n", plan.disruption())
        }
}
