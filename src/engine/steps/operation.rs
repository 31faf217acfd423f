//! What differs between kinds of run. The executor owns the order of the steps, forward and in
//! rollback, and the lock, the journal and the checks around them.

use std::time::Duration;

use async_trait::async_trait;

use super::Executor;
use crate::journal::run::Run;
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::observe::proposal::Proposal;
use crate::protocol::run::event::{Fault, Planned, Step};

/// Each step is called again for a rollback and after a crash, so it must be safe to repeat. The
/// defaults are those of a change.
#[async_trait(?Send)]
pub trait Operation {
    /// What it would write and disrupt. With `is_local`, it plans without the cluster's record if
    /// that is unavailable.
    async fn plan(&self, master: &Master, is_local: bool) -> Result<Proposal, Fault>;

    /// If not, the run has no preflight, baseline, host agents, drain or balancer.
    fn changes_master(&self) -> bool {
        true
    }

    /// Whether the operation frees space in a full etcd, where no master can take the lock.
    fn frees_etcd_space(&self) -> bool {
        false
    }

    /// How a step is shown. `None` hides it.
    fn label(&self, _step: Step, _run: &Run, usual: Option<String>) -> Option<String> {
        usual
    }

    /// Records the state of the master before the run, for `pending_checks` to compare with.
    async fn record_baseline(
        &self,
        _: &Executor<'_>,
        _: &Run,
        _: &Node,
        _: &mut Planned,
    ) -> Result<(), Fault> {
        Ok(())
    }

    async fn write(&self, executor: &mut Executor<'_>, run: &mut Run) -> Result<(), Fault> {
        executor.write(run).await
    }

    async fn restart(&self, executor: &mut Executor<'_>, run: &mut Run) -> Result<(), Fault> {
        executor.restart(run).await
    }

    async fn verify(&self, executor: &mut Executor<'_>, run: &mut Run) -> Result<(), Fault> {
        executor.verify(run).await
    }

    /// The operation's own checks, beyond working components, that have not passed after `_waited`.
    async fn pending_checks(
        &self,
        _: &Executor<'_>,
        _: &Run,
        _: &Node,
        _waited: Duration,
    ) -> Result<Vec<String>, Fault> {
        Ok(Vec::new())
    }
}
