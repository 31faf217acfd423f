//! Under the lock: the old member goes, and the new one learns and is promoted.

use std::time::Duration;

use super::Rejoin;
use crate::change::Component;
use crate::cluster::etcd::{Etcd, Member, Peer};
use crate::host::manifests::Manifests;
use crate::host::{logs, own_processes, tree};
use crate::journal::etcd::recovery::Procedure;
use crate::observe::local::uses_only_local_etcd;
use crate::operations::etcd::lock::MembershipLock;
use crate::operations::etcd::remove::{current_members, remove_member};
use crate::operations::etcd::{explain, failure};
use crate::protocol::run::event::Fault;

/// A learner whose process has run for this long is taken to be still receiving its data.
const STEADY: Duration = Duration::from_secs(60);

impl Rejoin<'_> {
    pub(super) async fn join(&mut self, lock: &MembershipLock) -> Result<(), Fault> {
        let (context, etcd) = (self.context, &*lock.etcd);
        let timeouts = context.master.settings.timeouts;
        let members = context.retry(timeouts.cluster, async || current_members(etcd).await).await?;
        let id = match self.recovery.procedure {
            Procedure::Rejoin { learner: Some(id) } if members.iter().any(|it| it.id == id) => id,
            _ => Box::pin(self.replace_with_learner(lock)).await?,
        };
        self.has_left = true;
        let learn = async {
            context.start_member(&self.member).await?;
            context.retry(timeouts.verify, async || has_caught_up(etcd, id).await).await
        };
        if let Err(fault) = context.step("start it, and wait until it has caught up", learn).await {
            return Err(self.give_up_on_learner(etcd, id, fault).await?);
        }
        let promote = async {
            lock.confirm(context).await?;
            context.retry(timeouts.cluster, async || promote(etcd, id).await).await
        };
        context.step("promote it", promote).await
    }

    /// Also stops an apiserver that has no other member to use, or that has cached what a restore
    /// has replaced.
    pub(super) async fn stop_member(&mut self) -> Result<(), Fault> {
        let (master, context) = (self.context.master, self.context);
        let apiserver =
            Manifests::live(master.env.fs, master.profile()).flags(Component::Apiserver);
        let api =
            self.recovery.stopped.for_restore || uses_only_local_etcd(master.env.net, &apiserver);
        self.recovery.procedure = Procedure::Rejoin { learner: None };
        context.stop(&self.member, &mut self.recovery, api).await
    }

    /// Returns the learner's id.
    async fn replace_with_learner(&mut self, lock: &MembershipLock) -> Result<u64, Fault> {
        let (context, etcd) = (self.context, &*lock.etcd);
        let limit = context.master.settings.timeouts.cluster;
        let check = async || Box::pin(self.check_others(&current_members(etcd).await?)).await;
        context.step("check the other members", context.retry(limit, check)).await?;
        if !self.recovery.stopped.member {
            context.check_interrupt()?;
        }
        self.member.create_data_dir()?;
        let stop = async {
            lock.confirm(context).await?;
            self.has_left = true;
            self.stop_member().await?;
            tree::remove(context.master.env.fs, &self.member.scratch())?;
            self.member.set_data_aside()
        };
        context.step("stop the member, and set its data aside", stop).await?;
        let replace = async {
            lock.confirm(context).await?;
            context.retry(limit, async || add_learner(etcd, &self.member.peer).await).await
        };
        let (id, members) = context.step("remove it, and add it as a learner", replace).await?;
        self.member.write(&self.member.files_to_join(context.master, &members)?)?;
        (self.recovery.procedure, self.recovery.stopped.promised_to) =
            (Procedure::Rejoin { learner: Some(id) }, None);
        context.save(&self.recovery).map(|()| id)
    }

    /// The next try begins afresh, unless this learner may only need more time.
    async fn give_up_on_learner(
        &mut self,
        etcd: &Etcd,
        id: u64,
        fault: Fault,
    ) -> Result<Fault, Fault> {
        let (env, profile) = (self.context.master.env, self.context.master.profile());
        let live = Manifests::live(env.fs, profile);
        let processes = own_processes::own(env, &live, self.member.peer.socket);
        let is_steady =
            processes.iter().any(|it| it.component == Component::Etcd && it.age >= STEADY);
        let is_learner =
            |members: Vec<Peer>| members.iter().any(|it| it.id == id && !it.member.voter);
        if !is_steady && current_members(etcd).await.is_ok_and(is_learner) {
            self.recovery.procedure = Procedure::Rejoin { learner: None };
            self.context.save(&self.recovery)?;
        }
        let more = match (live.find(Component::Etcd), self.member.unit()) {
            (Some((pod, container)), _) => {
                let reason =
                    logs::exit_reason(env, pod, container, jiff::Timestamp::UNIX_EPOCH, |_| true)
                        .await;
                reason.map(|(words, _)| format!("\netcd last said: {words}"))
            }
            (None, unit) => unit.map(|unit| format!("\nSee `journalctl -u {unit}`.")),
        };
        Ok(failure(fault.message + &more.unwrap_or_default()))
    }
}

/// Returns the learner's id, and the members with it. A learner that has never started is as good
/// as a new one.
async fn add_learner(etcd: &Etcd, own: &Peer) -> Result<(u64, Vec<Peer>), String> {
    loop {
        let members = current_members(etcd).await?;
        match members.iter().find(|it| it.is_same_as(own)) {
            Some(it) if !it.member.voter && !it.has_started() => return Ok((it.id, members)),
            Some(old) => remove_member(etcd, old.id).await?,
            // etcd refuses until it has been connected to every voter for five seconds.
            None => etcd.add_learner(&own.peer_urls).await.map_err(|error| {
                format!(
                    "etcd does not add the learner yet: {}",
                    explain(error).lines().last().unwrap_or_default()
                )
            })?,
        }
    }
}

/// etcd itself would promote a learner that has only nine tenths of the log.
async fn has_caught_up(etcd: &Etcd, id: u64) -> Result<(), String> {
    let members = current_members(etcd).await?;
    let (own, others): (Vec<_>, Vec<_>) = members.into_iter().partition(|it| it.id == id);
    let own = own.into_iter().find(Peer::has_started).ok_or("it has not joined yet")?;
    let other = others.first().ok_or("it is the only member")?;
    let (theirs, ours) = (etcd.status(&other.member).await?, etcd.status(&own.member).await?);
    match theirs.applied.saturating_sub(ours.applied) {
        _ if (ours.cluster, ours.id) != (theirs.cluster, id) => {
            Err("another etcd answers in its place".into())
        }
        0 => Ok(()),
        behind => Err(format!("it is {behind} entries behind")),
    }
}

async fn promote(etcd: &Etcd, id: u64) -> Result<(), String> {
    let own = async || -> Result<Member, String> {
        let listed = current_members(etcd).await?.into_iter().find(|it| it.id == id);
        Ok(listed.ok_or("somebody has removed it")?.member)
    };
    if !own().await?.voter {
        etcd.promote_member(id).await.map_err(explain)?;
    }
    match own().await? {
        member if member.voter => etcd.health(&member).await,
        _ => Err("it is still a learner".into()),
    }
}
