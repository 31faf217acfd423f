//! A plan with all that somebody should know before agreeing to it.

use super::event::{Consent, Fault};
use super::goal::Goal;
use super::journal::Run;
use super::master::Master;
use super::preflight::{self, cluster, refusal};
use super::proposal::{self, Proposal};
use super::state::Phase;
use crate::cluster::records::ROLLOUTS;
use crate::health::{Check, Verdict};

pub struct Review {
    pub goal: Goal,
    pub proposal: Proposal,
    pub consent: Consent,
    pub checks: Vec<Check>,
    /// The run would take over from one that needs a person.
    pub takes_over: bool,
    /// It would take this master out of its load balancer.
    pub takes_out: bool,
}

impl Review {
    pub async fn new(
        master: &Master,
        goal: Goal,
        mut consent: Consent,
        retry: bool,
        open: Option<&Run>,
    ) -> Result<Self, Fault> {
        consent.adopt(&goal);
        let proposal = proposal::propose(master, &goal).await?;
        let mut checks = Vec::from_iter(open.map(open_run));
        checks.extend(
            proposal.plan.hints.iter().map(|hint| Check::new("change", Verdict::Warn, hint)),
        );
        checks.extend(preflight::spelling::checks(&proposal.plan, &consent).await);
        if !proposal.plan.is_empty() {
            proposal.require_digest(&consent)?;
            if retry {
                consent.retry = cluster::failed_run(master, &goal).await;
            }
            let own_runs = open.map(Run::lineage).unwrap_or_default();
            checks.extend(pinned(master, &goal).await);
            checks.extend(
                preflight::checks(master, &goal, &proposal.plan, &consent, &own_runs).await,
            );
        }
        let takes_over = open.is_some_and(|run| run.state.is_stuck());
        let takes_out = master.takes_out(&proposal.plan).await;
        Ok(Self { goal, proposal, consent, checks, takes_over, takes_out })
    }

    /// What is merely unknown is left for the run to wait on.
    pub fn refusal(&self) -> Option<Fault> {
        refusal(self.checks.iter().filter(|check| check.verdict == Verdict::Fail))
    }
}

pub fn never_undone(name: &str) -> String {
    format!("{name} has a pass that must never be undone, and that pass has begun")
}

async fn pinned(master: &Master, goal: &Goal) -> Option<Check> {
    let Goal::Revert { change, .. } = goal else { return None };
    let pins = |run: &Run| {
        run.name() == change.name && run.start.part.as_ref().is_some_and(|part| part.irreversible)
    };
    let board = master.board().await.unwrap_or_default();
    let pinned = master.store.changes().is_ok_and(|runs| runs.iter().any(pins))
        || board.rollouts.pinned.contains(&change.name);
    if pinned {
        return Some(Check::new("pinned", Verdict::Fail, never_undone(&change.name)));
    }
    let unreadable = board.rejection(ROLLOUTS)?;
    let summary = format!("{} may have a pass that must never be undone", change.name);
    let check = Check::new("pinned", Verdict::Fail, summary);
    Some(check.evidence([format!("cannot read {unreadable}")]).next(unreadable.cure()))
}

fn open_run(run: &Run) -> Check {
    let summary = match run.state.phase {
        Phase::NeedsPerson => {
            format!("run {} needs a person; a change here takes over its lock", run.start.run)
        }
        _ => format!(
            "run {} has not ended; it comes first, and this plan may then differ",
            run.start.run
        ),
    };
    Check::new("run", Verdict::Warn, summary)
}
