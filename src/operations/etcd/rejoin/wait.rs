//! Waiting for a cluster to join, and stopping the member if a restore asks for that.

use futures_util::future::join_all;
use tokio::time::Instant;

use super::Rejoin;
use crate::cluster::etcd::Peer;
use crate::journal::etcd::recovery::Procedure;
use crate::list;
use crate::operations::etcd::explain;
use crate::operations::etcd::handshake::{self, Announced};
use crate::operations::etcd::keys::Keys;
use crate::operations::etcd::lock::MembershipLock;
use crate::operations::etcd::survey::{self, Answer, Survey};
use crate::protocol::run::event::Fault;

/// A place in the lock's queue, with the id of the cluster that has the queue.
pub type Queued = Option<(u64, MembershipLock)>;

impl Rejoin<'_> {
    pub(super) async fn await_lock<'q>(
        &mut self,
        queued: &'q mut Queued,
    ) -> Result<&'q MembershipLock, Fault> {
        let began = Instant::now();
        while let Err(reason) = Box::pin(self.try_lock(queued)).await? {
            self.context.keep_waiting(began, &reason).await?;
        }
        Ok(&queued.as_ref().expect("it holds the lock").1)
    }

    /// The inner error says what it waits for.
    async fn try_lock(&mut self, queued: &mut Queued) -> Result<Result<(), String>, Fault> {
        let (context, own) = (self.context, self.member.peer.clone());
        let survey = Survey::take(context.master, &self.hearsay).await?;
        let others = survey.other_members(&own, &self.hearsay);
        // A member that has stopped for a restore is no longer listed by the restored cluster.
        self.hearsay
            .extend(Vec::from_iter(others.iter().filter(|it| !self.hearsay.contains(it)).cloned()));
        match &self.announced(&survey.keys, &others).await[..] {
            [] => {}
            [(peer, restore)] if restore.is_trusted => {
                return self.stop_for(&survey.keys, peer, restore).await.map(Err);
            }
            [(peer, _)] => {
                return Ok(Err(format!(
                    "{} is restoring, but has another key than this master",
                    peer.label()
                )));
            }
            several => {
                let names = list(several.iter().map(|(peer, _)| peer.label()));
                return Ok(Err(format!("{names} are each restoring; interrupt all but one")));
            }
        }
        let serving = Vec::from_iter(
            survey.serving().filter(|it| !it.is_local && self.may_join(&survey, it)),
        );
        let Some(first) = serving.first() else { return Ok(Err(self.why_not(&survey, &others))) };
        let cluster_id = first.status.cluster;
        if serving.iter().any(|it| it.status.cluster != cluster_id) {
            return Ok(Err(
                "the other members serve as separate clusters; stop those that are wrong".into(),
            ));
        }
        let etcd = survey::client_of(context.master, serving.iter().copied())?;
        let listed = first.members.iter().find(|it| it.is_same_as(&own));
        self.recovery.stopped.for_restore |=
            listed.is_none() && survey.replaced_by(context.master.env.net).is_some();
        if first.status.has_corrupt_alarm {
            Box::pin(self.require_only_corrupt(&survey, &etcd, &first.members)).await?;
            // The alarm blocks the lock too, and it would return while this member runs.
            self.stop_member().await?;
            let disarmed = etcd.disarm_corrupt().await.map_err(explain);
            return Ok(disarmed.and(Err("cleared the CORRUPT alarm".into())));
        }
        let lock = match queued.take().filter(|(id, _)| *id == cluster_id) {
            Some((_, lock)) => lock,
            None => match MembershipLock::queue(context, etcd, "the rejoin of etcd's member").await
            {
                Ok(lock) => context.save(&self.recovery).map(|()| lock)?,
                Err(reason) => return Ok(Err(reason)),
            },
        };
        Ok(queued.insert((cluster_id, lock)).1.try_take().await)
    }

    /// The restores that wait on these members' hosts.
    pub(super) async fn announced(&self, keys: &Keys, others: &[Peer]) -> Vec<(Peer, Announced)> {
        let ask = async |peer: &Peer| {
            let found = handshake::ask(
                self.context.master.env,
                keys,
                self.member.peer.socket?,
                peer.socket?,
                None,
            );
            Some((peer.clone(), found.await?))
        };
        join_all(others.iter().map(ask)).await.into_iter().flatten().collect()
    }

    async fn stop_for(
        &mut self,
        keys: &Keys,
        peer: &Peer,
        restore: &Announced,
    ) -> Result<String, Fault> {
        let context = self.context;
        if self.stopped_for.as_ref() != Some(restore) {
            context.log.note(&format!(
                "{} is restoring etcd; stopping the control plane here",
                peer.label()
            ));
            self.recovery.procedure = Procedure::Rejoin { learner: None };
            let stopped = &mut self.recovery.stopped;
            (stopped.for_restore, stopped.promised_to) = (true, Some(restore.at));
            context.stop(&self.member, &mut self.recovery, true).await?;
            (self.stopped_for, self.awaits_restore) = (Some(restore.clone()), false);
        }
        if let Some(own) = self.member.peer.socket {
            handshake::ask(context.master.env, keys, own, restore.at, Some(restore)).await;
        }
        Ok(self.waits_for(peer))
    }

    /// A restore counts on this member's promise for as long as it goes on. It has ended, one way or
    /// the other, once its own member serves.
    fn may_join(&self, survey: &Survey, answer: &Answer) -> bool {
        let is_released = |restorer| {
            let listed = answer.members.iter().find(|it| it.socket == Some(restorer));
            let id = |peer: &Peer| (answer.status.cluster, peer.id);
            listed.is_none_or(|peer| {
                survey.serving().any(|it| (it.status.cluster, it.status.id) == id(peer))
            })
        };
        !self.awaits_restore && self.recovery.stopped.promised_to.is_none_or(is_released)
    }

    fn why_not(&self, survey: &Survey, others: &[Peer]) -> String {
        const RESTORE: &str = "`quorate etcd restore` on another master";
        let promised = self.recovery.stopped.promised_to;
        match others.iter().find(|it| promised.is_some() && it.socket == promised) {
            _ if self.awaits_restore => format!("waiting for {RESTORE}"),
            Some(restorer) => self.waits_for(restorer),
            None if survey.serving().next().is_some() => {
                format!("no other member serves; waiting for one, or for {RESTORE}")
            }
            None => format!("{}; waiting for its members, or for {RESTORE}", survey.trouble()),
        }
    }

    fn waits_for(&self, restorer: &Peer) -> String {
        format!("the member has stopped; waiting for the restore on {} to finish", restorer.label())
    }
}
