//! What differs in a rollout that replaces keys or certificates.

use super::RolloutWorker;
use crate::operations::{certificates, procedure, signing_key};
use crate::plan::Plan;
use crate::protocol::rollout::{OutcomeReport, Procedure};
use crate::protocol::run::event::Fault;
use crate::protocol::run::goal::{Goal, JobAction};

impl RolloutWorker {
    fn action(&self) -> Option<JobAction> {
        self.rollout.procedure.as_ref()?.action(self.rollout.pass)
    }

    /// No master goes back once its own run has succeeded, so a rollback has nothing to do.
    pub(super) fn procedure_goal(&self) -> Option<Goal> {
        let (name, attempt) = (self.rollout.change.clone(), self.rollout.id.clone());
        let job_action = self.action().filter(|_| !self.rollout.rolling_back)?;
        Some(Goal::Job { name, attempt, job_action })
    }

    pub(super) async fn procedure_plan(&self) -> Result<Plan, Fault> {
        match self.action() {
            Some(action) => procedure::plan(&self.master, &action, &self.facts().await?).await,
            None => Ok(Plan::default()),
        }
    }

    /// Why this master does not show the result of the pass.
    pub(super) async fn unproven_procedure(&self) -> Option<String> {
        procedure::prove(&self.master, &self.action()?).await.err()
    }

    /// The last pass of dropping old keys. Returns whether the records trusted one.
    pub(super) async fn reseal_records(&self) -> Result<bool, Fault> {
        let is_first = self.rollout.masters().next().is_some_and(|it| it.node == self.node());
        if self.rollout.procedure.is_none() || self.action().is_some() || !is_first {
            return Ok(false);
        }
        let state =
            self.retry_while_unavailable(async || self.master.cluster_state().await).await?;
        if !state.trusts_replaced_key {
            return Ok(false);
        }
        signing_key::require_key_shared(&state).map_err(Fault::refusal)?;
        let rekey = async || self.master.state_store().await?.rekey().await;
        self.retry_while_unavailable(rekey).await.map(|()| true)
    }

    pub(super) async fn procedure_outcomes(&self) -> Vec<OutcomeReport> {
        match self.rollout.procedure {
            Some(Procedure::RenewCertificates) => {
                vec![certificates::renewal_outcome(&self.master, &self.rollout.id).await]
            }
            _ => Vec::new(),
        }
    }
}
