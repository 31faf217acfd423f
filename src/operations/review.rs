//! A plan together with its checks, for the operator to review before confirming it.

use crate::change::Guard;
use crate::checks::preflight::{self, cluster, refusal};
use crate::checks::{Check, CheckId, Verdict};
use crate::journal::run::Run;
use crate::observe::master::Master;
use crate::observe::proposal::Proposal;
use crate::plan::Plan;
use crate::protocol::records::ROLLOUTS;
use crate::protocol::run::event::{Fault, RunOptions};
use crate::protocol::run::goal::Goal;
use crate::protocol::run::policy::Policy;
use crate::protocol::run::state::Phase;

pub struct Review {
    pub goal: Goal,
    pub proposal: Proposal,
    pub options: RunOptions,
    pub checks: Vec<Check>,
    pub policy: Policy,
    /// The run would take this master out of its load balancer.
    pub leaves_load_balancer: bool,
}

impl Review {
    pub async fn new(
        master: &Master,
        goal: Goal,
        options: RunOptions,
        retry: bool,
        open: Option<&Run>,
    ) -> Result<Self, Fault> {
        let proposal = super::for_goal(&goal).plan(master, true).await?;
        Self::from_proposal(master, goal, proposal, options, retry, open).await
    }

    /// For a goal that has been planned already.
    pub async fn from_proposal(
        master: &Master,
        goal: Goal,
        proposal: Proposal,
        mut options: RunOptions,
        retry: bool,
        open: Option<&Run>,
    ) -> Result<Self, Fault> {
        options.add_accepted_guards(&goal);
        let policy = Policy::new(&goal, &options, open.is_some_and(|run| run.state.is_stuck()));
        let mut checks = Vec::from_iter(open.map(open_run_warning));
        checks.extend(
            proposal.plan.hints.iter().map(|hint| Check::new(CheckId::Change, Verdict::Warn, hint)),
        );
        checks.extend(preflight::unknown_flag::checks(master.env, &proposal.plan, &options).await);
        checks.extend(check_kept_settings(&proposal.plan, &options));
        checks.extend(check_pinned(master, &goal).await);
        if !proposal.plan.is_empty() {
            proposal.require_reviewed(master, &options).await?;
            if retry {
                options.retry = cluster::failed_run(master, &goal).await;
            }
            let own_runs = open.map(Run::lineage).unwrap_or_default();
            checks.extend(
                preflight::checks(master, &goal, &proposal.plan, &options, policy, &own_runs).await,
            );
        }

        let takes_out = master.takes_out(&proposal.plan).await;
        Ok(Self { goal, proposal, options, checks, policy, leaves_load_balancer: takes_out })
    }

    /// Only failed checks refuse here. The run itself waits on checks whose verdict is unknown.
    pub fn refusal(&self) -> Option<Fault> {
        refusal(self.checks.iter().filter(|check| check.verdict == Verdict::Fail))
    }
}

fn irreversible_message(name: &str) -> String {
    format!("{name} has a pass that must never be undone, and that pass has begun")
}

/// Refuses a revert that would leave part of the change in force on this master.
pub fn check_kept_settings(plan: &Plan, options: &RunOptions) -> Option<Check> {
    let check =
        Check::guard(Guard::Kept, "this master would keep a setting that is being reverted");
    let check = check.evidence(plan.not_reverted.clone());
    let check = check.next("To remove it, first apply a change that gives the value you want.");
    (!plan.not_reverted.is_empty()).then(|| options.apply_accepted_guards(check))
}

/// Refuses to revert or replace a change with a pass that must never be undone.
pub async fn check_pinned(master: &Master, goal: &Goal) -> Option<Check> {
    let set = goal.set()?;
    let is_exact = matches!(goal, Goal::Revert { .. });
    let names: Vec<_> =
        set.names().filter(|name| is_exact || set.drops(name, usize::MAX)).collect();
    let first = names.first()?;
    let runs = master.store.changes().unwrap_or_default();
    let pins = runs
        .iter()
        .filter(|run| run.start.rollout_position.as_ref().is_some_and(|it| it.irreversible));
    let cluster_state = master.cluster_state().await.unwrap_or_default();
    let is_pinned = |name: &&&String| {
        cluster_state.rollouts.irreversible.contains(**name)
            || pins.clone().any(|run| run.name() == **name)
    };
    if let Some(name) = names.iter().find(is_pinned) {
        let check = Check::new(CheckId::Pinned, Verdict::Fail, irreversible_message(name));
        return Some(match goal.is_revert() || set.reverts.contains(*name) {
            true => check,
            false => check.next(
                "This file has no passes and would replace that change. Give it another name.",
            ),
        });
    }
    let unreadable = cluster_state.unreadable_record(ROLLOUTS).filter(|_| goal.is_revert())?;
    let summary = format!("{first} may have a pass that must never be undone");
    let check = Check::new(CheckId::Pinned, Verdict::Fail, summary);
    Some(check.evidence([format!("cannot read {unreadable}")]).next(unreadable.advice()))
}

fn open_run_warning(run: &Run) -> Check {
    let summary = match run.state.phase {
        Phase::NeedsPerson => {
            format!("run {} needs a person; a change here takes over its lock", run.start.run)
        }
        _ => format!(
            "run {} has not ended; it must end first, and this plan may then differ",
            run.start.run
        ),
    };
    Check::new(CheckId::Run, Verdict::Warn, summary)
}
