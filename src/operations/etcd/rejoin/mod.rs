//! Replacing this host's member with a new one, which gets its data from the others.

mod join;
mod preflight;
mod wait;

use std::path::PathBuf;

use super::Context;
use super::handshake::Announced;
use super::local_member::{LocalMember, RunsAs};
use super::lock::MembershipLock;
use super::survey::{self, Survey};
use crate::cluster::etcd::Peer;
use crate::journal::etcd::recovery::{Procedure, Recovery};
use crate::protocol::run::event::{Cause, Fault};

#[derive(Default)]
pub struct Options {
    /// Hosts with a member that this master may not know of.
    pub peers: Vec<String>,
    /// Whether to join nothing but a restore that is still to begin.
    pub awaits_restore: bool,
}

pub struct Rejoin<'a> {
    context: &'a Context<'a>,
    member: LocalMember,
    hearsay: Vec<Peer>,
    recovery: Recovery,
    awaits_restore: bool,
    /// The restore for which this process has stopped the member.
    stopped_for: Option<Announced>,
    /// Whether the cluster may now lack this member, or have it as a learner.
    has_left: bool,
}

impl<'a> Rejoin<'a> {
    /// `None` if the member is in good order.
    pub async fn plan(context: &'a Context<'a>, options: Options) -> Result<Option<Self>, Fault> {
        let (master, open) = (context.master, context.load()?);
        let member = LocalMember::find(master).await?;
        let procedure = match open.as_ref().map(|it| &it.procedure) {
            Some(Procedure::Remove { .. }) => return Err(Fault::refusal(context.unfinished())),
            Some(same @ Procedure::Rejoin { .. }) => same.clone(),
            _ => Procedure::Rejoin { learner: None },
        };
        let (is_open, installs) = (open.is_some(), open.as_ref().and_then(Recovery::installs));
        let rejoin = Self {
            context,
            hearsay: survey::hearsay(master, &member, &options.peers).await?,
            member,
            awaits_restore: options.awaits_restore
                && open.as_ref().is_none_or(|it| !it.stopped.for_restore),
            recovery: Recovery {
                procedure,
                stopped: open.map(|it| it.stopped).unwrap_or_default(),
            },
            stopped_for: None,
            has_left: false,
        };
        let survey = Survey::take(master, &rejoin.hearsay).await?;
        let others = survey.other_members(&rejoin.member.peer, &rejoin.hearsay);
        let is_announced = !rejoin.announced(&survey.keys, &others).await.is_empty();
        rejoin.member.require_unexpired_certificates()?;
        if installs.is_some_and(|id| {
            !is_announced && !options.awaits_restore && survey.restored_other_than(id).is_none()
        }) {
            return Err(Fault::refusal(context.unfinished()));
        } else if !(is_open || rejoin.awaits_restore || is_announced)
            && Box::pin(rejoin.is_in_good_order(&survey)).await?
        {
            return Ok(None);
        } else if others.is_empty() {
            return Err(Fault::refusal(
                "this master knows of no other member to rejoin\nName the host of one with --peer. If \
                 there is none, use `quorate etcd restore`.",
            ));
        }
        rejoin.member.files_to_join(master, std::slice::from_ref(&rejoin.member.peer))?;
        Ok(Some(rejoin))
    }

    pub fn describe(&self) -> Vec<String> {
        let (member, data) = (&self.member.peer.member.name, self.member.data());
        let file = match &self.member.runs_as {
            RunsAs::Pod { manifest, .. } => manifest.display().to_string(),
            RunsAs::Service { unit, .. } => format!("the files of {}", unit.name),
        };
        vec![
            "wait for the other members to have quorum, or for a restore on another master".into(),
            format!("stop the member {member}, and an apiserver here that depends on it"),
            format!("set {} aside, and remove the member", data.display()),
            format!(
                "add it as a learner, and write --initial-cluster and --initial-cluster-state to {file}"
            ),
            "promote it once it has caught up, and start what was stopped".into(),
        ]
    }

    pub fn old_data(&self) -> Vec<PathBuf> {
        self.member.old_data()
    }

    /// `false` if the member has come back by itself meanwhile.
    pub async fn run(&mut self) -> Result<bool, Fault> {
        let (context, mut lock) = (self.context, None);
        let result = async {
            let held =
                context.step("wait for etcd and its lock", self.await_lock(&mut lock)).await?;
            let survey = Survey::take(context.master, &self.hearsay).await?;
            match !self.recovery.stopped.member && Box::pin(self.is_in_good_order(&survey)).await? {
                true => Ok(false),
                false => Box::pin(self.join(held)).await.map(|()| true),
            }
        };
        let (result, lock) = (Box::pin(result).await, lock.map(|(_, lock)| lock));
        match (&result, lock) {
            (Ok(true), Some(lock)) => Box::pin(self.finish(lock)).await?,
            (_, Some(lock)) if self.has_left => lock.hold().await,
            (_, Some(lock)) => {
                lock.release(context, None).await?;
                if !self.recovery.stopped.member {
                    context.end()?;
                }
            }
            (_, None) => {}
        }
        result.map_err(|fault| {
            if fault.cause == Cause::Unhealthy { Fault::refusal(fault.message) } else { fault }
        })
    }

    async fn finish(&self, lock: MembershipLock) -> Result<(), Fault> {
        let (context, stopped) = (self.context, &self.recovery.stopped);
        if stopped.for_restore {
            context.reinstate_keys(&lock.etcd).await?;
        }
        let record = context.record_of("etcd-rejoin", self.member.peer.member.name.clone());
        let release = context.step("release the lock", lock.release(context, Some(record)));
        // After a restore the next master has nothing left to lose, so it need not wait for this API.
        let works = if stopped.for_restore {
            release.await?;
            context.start_api(stopped).await?
        } else {
            let works = context.start_api(stopped).await?;
            release.await?;
            works
        };
        Survey::take(context.master, &self.hearsay).await?.remember(context.master)?;
        context.end().and(works)
    }
}
