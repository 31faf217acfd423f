//! The cluster's lock, for a change of etcd's members.

use std::rc::Rc;

use super::{Context, explain, failure};
use crate::cluster::etcd::Etcd;
use crate::cluster::presence::Presence;
use crate::cluster::state_store::StateStore;
use crate::protocol::lock::{self, LockClaim, ReleaseRecord};
use crate::protocol::records::{Claimant, ClusterState, Lock, Override, Write};
use crate::protocol::run::event::Fault;

const STEP: &str = "change etcd's members";

pub struct MembershipLock {
    pub etcd: Rc<Etcd>,
    store: Rc<StateStore>,
    claim: LockClaim,
    presence: Presence,
}

impl MembershipLock {
    /// Joins the queue. Every procedure on a master claims under one id, so the command that is run
    /// again finds its own lock.
    pub async fn queue(context: &Context<'_>, etcd: Rc<Etcd>, title: &str) -> Result<Self, String> {
        let node = context.master.settings.node.clone();
        let who =
            Claimant { run: format!("etcd-{node}"), node, address: None, change: title.into() };
        let store = context.master.with_etcd(etcd.clone()).state_store().await.map_err(explain)?;
        let claim = LockClaim { who: who.clone(), inherits: Vec::new() };
        let record = move |lease| Write::RegisterRun { who: who.clone(), lease };
        let presence = Presence::announce(store.clone(), record).await.map_err(explain)?;
        Ok(Self { etcd, store, claim, presence })
    }

    /// A run that needs a person here may hold the lock because this very member is broken. The caller
    /// has the local lock, so that run cannot act, and it keeps its lock afterwards.
    fn is_held_here(&self, cluster_state: &ClusterState) -> bool {
        matches!(&cluster_state.lock, Lock::Held(holder) if holder.who.node == self.claim.who.node)
    }

    /// The error says what it waits for.
    pub async fn try_take(&self) -> Result<(), String> {
        let take = |state: &ClusterState| match self.claim.take(state, STEP, self.etcd.env.now()) {
            Ok(writes) => (writes, Ok(())),
            Err(_) if self.is_held_here(state) => (Vec::new(), Ok(())),
            Err(obstacle) => (
                Vec::new(),
                Err(Vec::from_iter([obstacle].into_iter().chain(lock::advice(state))).join("\n")),
            ),
        };
        self.store.update(take).await.map_err(explain)?
    }

    /// Before each effect: a person may have released the lock by force.
    pub async fn confirm(&self, context: &Context<'_>) -> Result<(), Fault> {
        let read = async || self.store.read().await.map_err(explain);
        let cluster_state = context.retry(context.master.settings.timeouts.cluster, read).await?;
        if self.is_held_here(&cluster_state) {
            Ok(())
        } else {
            Err(failure("the lock was taken away"))
        }
    }

    /// `record` is what was done, if anything.
    pub async fn release(
        self,
        context: &Context<'_>,
        record: Option<Override>,
    ) -> Result<(), Fault> {
        let release = |state: &ClusterState| {
            let mut writes = self.claim.release(state, &ReleaseRecord::default());
            // A marker that a run has left is that run's to clear.
            let is_own = |it: &Claimant| it.run == self.claim.who.run;
            writes.retain(|write| {
                !matches!(write, Write::ClearDown { .. }) || state.down.iter().any(is_own)
            });
            writes.extend(record.iter().flat_map(|record| lock::record_override(state, record)));
            (writes, ())
        };
        let attempt = async || self.store.update(release).await.map_err(explain);
        context.retry(context.master.settings.timeouts.cluster, attempt).await?;
        self.presence.withdraw().await;
        Ok(())
    }

    /// Keeps the lock, and shows that it needs a person.
    pub async fn hold(self) {
        let hold = |state: &ClusterState| {
            (self.claim.hold_for_person(state, STEP, &ReleaseRecord::default()), ())
        };
        let _ = self.store.update(hold).await;
        self.presence.withdraw().await;
    }
}

impl Context<'_> {
    /// For the list in `lock status`.
    pub(super) fn record_of(&self, action: &str, reason: String) -> Override {
        let (env, node) = (self.master.env, &self.master.settings.node);
        let by = format!("{}@{node}", env.terminal.user());
        tracing::warn!("{action} by {by}: {reason}");
        Override { action: action.into(), subject: None, by, reason, at: env.now() }
    }
}
