//! Carries out one assignment in a rollout and reports the result. Every assignment is safe to
//! repeat.

mod encryption;
mod kubeadm;
mod leader_trial;
mod procedure;
mod report;
mod review;
pub(super) mod run;
mod secrets;
mod verify;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio::sync::watch::Receiver;

use super::Agent;
use super::notifications::Notification;
use crate::change::ChangeSet;
use crate::cluster::Error;
use crate::journal::applied;
use crate::journal::run::Run;
use crate::observe::master::Master;
use crate::observe::proposal;
use crate::operations;
use crate::plan::desired::DesiredState;
use crate::plan::mask::mask;
use crate::plan::{self, Facts, FileEntry, Plan};
use crate::protocol::records::ClusterState;
use crate::protocol::rollout::{Assignment, CHANGE_PAYLOAD, NodeStatus, Report, Rollout, Task};
use crate::protocol::run::event::{Cause, Fault, RunOptions};
use crate::protocol::run::goal::Goal;
use crate::protocol::secret_exchange::Files;
use crate::targets;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct RolloutWorker {
    pub agent: Rc<Agent>,
    pub master: Master,
    /// The rollout as it was when the assignment was made.
    pub rollout: Rollout,
    pub assignment: Assignment,
    pub cancelled: Receiver<bool>,
    /// Read from etcd when it is first needed.
    pub set: OnceCell<ChangeSet>,
    /// What a dry run would have written of the secrets that it has received or made.
    pub unwritten_secrets: RefCell<Files>,
}

/// Updates a rollout in etcd. If this write ends, pauses or halts it, this agent sends the
/// notification.
pub(super) async fn update_rollout(
    agent: &Agent,
    master: &Master,
    id: &str,
    change: impl Fn(&mut Rollout, &ClusterState),
) -> Result<(), Error> {
    let state_store = master.state_store().await?;
    let moved = state_store.update_rollouts(|all, cluster_state| {
        all.update(id, |rollout| {
            let was = rollout.state();
            change(rollout, cluster_state);
            if rollout.procedure.is_some() && rollout.has_reached_all() {
                rollout.ended_at.get_or_insert(master.env.now());
            }
            Notification::of_rollout(rollout).filter(|_| was != rollout.state())
        })
    });
    moved.await?.flatten().into_iter().for_each(|notice| notice.send(agent));
    Ok(())
}

impl RolloutWorker {
    pub async fn run(self) {
        let report = match self.assignment.task {
            Task::Review => self.review().await,
            Task::WaitToStart => Ok(self.await_turn().await),
            Task::Run => self.take_turn().await,
            Task::Lead(component) => self.test_leadership(component).await,
            Task::Verify => self.verify().await,
            Task::Outcomes => self.outcomes().await,
        };
        let failed = |fault: Fault| match fault.cause {
            Cause::LockBusy => Report::LockTimedOut(mask(&fault.message)),
            _ => Report::Failed { reason: mask(&fault.message), touched: false },
        };
        self.send_report(report.unwrap_or_else(failed)).await;
    }

    fn node_status(&self) -> NodeStatus {
        self.rollout
            .nodes
            .iter()
            .find(|status| status.node == self.node())
            .cloned()
            .unwrap_or_default()
    }

    /// The rollout as the agent last read it from etcd.
    fn latest_rollout(&self) -> Option<Rollout> {
        self.agent.status.borrow().cluster_state.as_ref()?.rollouts.get(&self.rollout.id).cloned()
    }

    fn node(&self) -> &str {
        &self.master.settings.node
    }

    async fn set(&self) -> Result<ChangeSet, Fault> {
        if self.rollout.reverts {
            return Ok(ChangeSet::reverting(&self.rollout.change, 0));
        }
        let read = async || {
            self.master.state_store().await?.payload(&self.rollout.id, CHANGE_PAYLOAD).await
        };
        self.set.get_or_try_init(|| self.retry_while_unavailable(read)).await.cloned()
    }

    /// One change set for each pass of the rollout.
    async fn pass_change_sets(&self) -> Result<Vec<ChangeSet>, Fault> {
        let Rollout { change, passes, reverts, .. } = &self.rollout;
        Ok(match reverts {
            true => {
                (0..passes.len()).rev().map(|pass| ChangeSet::reverting(change, pass)).collect()
            }
            false => self.set().await?.passes().into_iter().map(|pass| pass.set).collect(),
        })
    }

    /// Waits for etcd first, because it may be restarting.
    async fn desired(&self, sets: &[ChangeSet]) -> Result<DesiredState, Fault> {
        self.retry_while_unavailable(async || self.master.cluster_state().await).await?;
        self.master.desired_for(sets, false).await
    }

    /// The pass of the change that is being applied or reverted.
    fn pass(&self) -> usize {
        match self.rollout.reverts {
            true => self.rollout.passes.len().saturating_sub(self.rollout.pass + 1),
            false => self.rollout.pass,
        }
    }

    /// `None` where there is nothing to roll back.
    async fn goal(&self) -> Result<Option<Goal>, Fault> {
        let (rollout, store) = (&self.rollout, &self.master.store);
        if rollout.procedure.is_some() {
            return Ok(self.procedure_goal());
        } else if rollout.rolling_back {
            let is_own = |run: &Run| {
                run.is_part_of(&rollout.id) && run.pass() == self.pass() && run.undoes().is_none()
            };
            // Fails on a damaged journal, which must not be mistaken for there being no run.
            store.newest(is_own)?;
            let runs = store.changes()?;
            return Ok(applied::applying_runs(&runs)
                .filter(|run| is_own(run))
                .find_map(Run::reverse_goal));
        }
        let set = self.pass_change_sets().await?.into_iter().nth(rollout.pass);
        let set = set.ok_or_else(|| Fault::new(Cause::Error, "the change has no such pass"))?;
        set.reverts.iter().try_for_each(|name| store.require_intact(name))?;
        if !rollout.reverts {
            return Ok(Some(Goal::Apply(set)));
        }
        let is_in_force = self.desired(&[]).await?.changes.iter().any(|it| it.name() == set.name);
        Ok(Some(applied::revert_goal(&store.changes()?, &set.name, set.from_pass, is_in_force)))
    }

    fn options(&self) -> RunOptions {
        let Rollout { options, rolling_back, fault, .. } = &self.rollout;
        RunOptions {
            allow_outage: options.allow_outage,
            accept: options.accept.clone(),
            reason: self.rollout.reason.clone(),
            rolling_back: *rolling_back,
            after_failure: *rolling_back && fault.is_some(),
            ..RunOptions::default()
        }
    }

    /// Whether to go ahead although a master has shared a failure of this change. A rollback always
    /// does.
    fn ignores_shared_failure(&self) -> bool {
        self.rollout.options.retry || self.rollout.retried || self.rollout.rolling_back
    }

    async fn facts(&self) -> Result<Facts, Fault> {
        let (facts, unwritten) =
            (targets::facts(&self.master).await?, self.unwritten_secrets.borrow().clone());
        let entry =
            |content| Some(FileEntry { content: Some(content), mode: 0o600, uid: 0, gid: 0 });
        Ok(facts.with_files(unwritten.into_iter().map(|(path, it)| (path, entry(it))).collect()))
    }

    /// The plans for this pass and, where they can be computed in advance, for the later passes.
    async fn plans(&self) -> Result<Vec<Plan>, Fault> {
        if self.rollout.procedure.is_some() {
            return Ok(vec![self.procedure_plan().await?]);
        } else if let Some(goal @ Goal::Revert { .. }) = self.goal().await? {
            return Ok(vec![operations::for_goal(&goal).plan(&self.master, false).await?.plan]);
        }
        let (all, own) = (
            self.pass_change_sets().await?,
            self.set().await?.with_passes().map(|it| it.passes().len()),
        );
        let sets = all[self.rollout.pass..].to_vec();
        let first_of_change = sets.len().saturating_sub(own.unwrap_or_default());
        let (state, facts) = (self.desired(&sets).await?, self.facts().await?);
        let (profile, first, in_force) =
            (self.master.profile().clone(), sets.first().cloned(), state.changes.clone());
        let planning = move || plan::passes(&sets, first_of_change, state, &profile, facts);
        let plans = self
            .master
            .env
            .exec
            .off_thread(planning)
            .await
            .map_err(|error| proposal::refused(&error))?;
        for (set, plan) in first.iter().zip(&plans) {
            operations::require_no_undo_of_damaged_run(&self.master, set, plan, &in_force)?;
        }
        Ok(plans)
    }
}
