//! Writes an assignment's report to etcd, and any failure that the other masters should know about.

use tokio::time::{Instant, sleep};

use super::{POLL_INTERVAL, RolloutWorker, update_rollout};
use crate::agent::notifications::Notification;
use crate::change::Component;
use crate::cluster::Error;
use crate::observe::master::Master;
use crate::plan::mask::mask;
use crate::protocol::lock::ReleaseRecord;
use crate::protocol::records::{Claimant, ClusterState, Failure};
use crate::protocol::rollout::{Report, Rollout};
use crate::protocol::run::event::{Cause, Fault};

impl RolloutWorker {
    pub(super) async fn send_report(&self, report: Report) {
        let record_report = |rollout: &mut Rollout, _: &ClusterState| {
            rollout.record_report(self.node(), self.assignment, report.clone())
        };
        self.retry_forever(async |master| {
            update_rollout(&self.agent, master, &self.rollout.id, record_report).await
        })
        .await;
    }

    /// Shares a failure that was found outside a run, so that no run has shared it. It is written
    /// before the report, so that it is in etcd by the time the rollout ends.
    pub(super) async fn share_failure(&self, fault: &Fault, kills_leader: Option<Component>) {
        let failure = Failure {
            who: self.claimant(),
            reason: mask(&fault.message),
            at: self.master.env.now(),
            kills_leader,
        };
        self.write_shared_failure(Some(failure)).await;
    }

    /// When verification passes on a retry, clears the failure that this master shared earlier.
    pub(super) async fn clear_shared_failure(&self) {
        if self.rollout.retried {
            self.write_shared_failure(None).await;
        }
    }

    async fn write_shared_failure(&self, failure: Option<Failure>) {
        if self.rollout.rolling_back {
            return;
        }
        let Ok(Some(goal)) = self.goal().await else { return };
        self.retry_forever(async |master| {
            let state_store = master.state_store().await?;
            let change = state_store.key.keyed_hash(&goal.identity());
            let decide = |cluster_state: &ClusterState| {
                let known = cluster_state.failures.get(&change);
                let applies = match &failure {
                    // A master that only saw the effect must not hide the cause that another found.
                    Some(new) => known.is_none_or(|known| {
                        known.kills_leader.is_none() || new.kills_leader.is_some()
                    }),
                    None => known.is_some_and(|known| known.who == self.claimant()),
                };
                let verdict = applies.then(|| (change.clone(), failure.clone()));
                (ReleaseRecord { verdict, ..ReleaseRecord::default() }.writes(cluster_state), ())
            };
            state_store.update(decide).await
        })
        .await;
    }

    fn claimant(&self) -> Claimant {
        let (run, change) = (self.rollout.id.clone(), self.rollout.title());
        Claimant { node: self.node().into(), address: None, run, change }
    }

    /// Retries forever, because a report must not be lost. It logs why it is waiting, and reloads
    /// the configuration and certificates for each attempt.
    async fn retry_forever(&self, write: impl AsyncFn(&Master) -> Result<(), Error>) {
        let (began, limit) = (Instant::now(), self.master.settings.timeouts.cluster);
        let (mut fresh, mut logged, mut notified) = (None, false, false);
        while let Err(error) = write(fresh.as_ref().unwrap_or(&self.master)).await {
            let (id, cause) = (&self.rollout.id, crate::cause::chain(&error));
            let message = format!("cannot report to rollout {id}, still retrying: {cause}");
            if !std::mem::replace(&mut logged, true) {
                tracing::warn!("{message}");
            } else if began.elapsed() >= limit && !std::mem::replace(&mut notified, true) {
                Notification::warning("RolloutStalled", &self.rollout.change, &message)
                    .send(&self.agent);
            }
            sleep(POLL_INTERVAL).await;
            fresh = self.agent.master().ok();
        }
    }

    /// Retries until the timeout, because a restart of etcd is no reason to fail a rollout.
    pub(super) async fn retry_while_unavailable<T>(
        &self,
        ask: impl AsyncFn() -> Result<T, Error>,
    ) -> Result<T, Fault> {
        let (began, limit, mut logged) =
            (Instant::now(), self.master.settings.timeouts.verify, false);
        loop {
            let cause = match ask().await {
                Err(error @ (Error::Unavailable { .. } | Error::Contended)) => {
                    crate::cause::chain(&error)
                }
                other => return Ok(other?),
            };
            if began.elapsed() >= limit {
                let waited = humantime::format_duration(limit);
                return Err(Fault::new(Cause::Error, format!("gave up after {waited}: {cause}")));
            }
            if !std::mem::replace(&mut logged, true) {
                tracing::warn!("rollout {} is waiting for etcd: {cause}", self.rollout.id);
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}
