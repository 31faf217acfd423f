//! Removing the member of a master that is gone.

use futures_util::future::join_all;
use tokio::time::Instant;

use super::lock::MembershipLock;
use super::survey::{self, Survey};
use super::{Context, explain};
use crate::cluster::etcd::{Etcd, Peer};
use crate::journal::etcd::recovery::{Procedure, Recovery, Stopped};
use crate::list;
use crate::protocol::run::event::Fault;

const ACTION: &str = "etcd-remove";

pub struct Removal<'a> {
    context: &'a Context<'a>,
    name: String,
    survey: Survey,
    /// `None` if no member has that name.
    pub member: Option<Peer>,
    pub members: Vec<Peer>,
    pub is_resumed: bool,
}

impl<'a> Removal<'a> {
    pub async fn plan(context: &'a Context<'a>, name: &str) -> Result<Self, Fault> {
        let master = context.master;
        let is_resumed = match context.load()?.map(|it| it.procedure) {
            None => false,
            Some(Procedure::Remove { member }) if member == name => true,
            Some(_) => {
                return Err(Fault::refusal(
                    context.unfinished() + "\nOr remove that member from another master.",
                ));
            }
        };
        let survey = Survey::take(master, &[]).await?;
        let no_quorum = || {
            Fault::refusal(format!(
                "{}, so it cannot remove a member\nSee `quorate doctor`.",
                survey.trouble()
            ))
        };
        let members = survey.serving().next().ok_or_else(no_quorum)?.members.clone();
        let member = match Vec::from_iter(members.iter().filter(|it| it.is_called(name)))[..] {
            [] => None,
            [member] => Some(member.clone()),
            ref several => {
                let ids = list(several.iter().map(|it| format!("{:x}", it.id)));
                return Err(Fault::refusal(format!(
                    "several members are called {name}; give one of the ids {ids}"
                )));
            }
        };
        let removal = Self { context, name: name.into(), survey, member, members, is_resumed };
        if let Some(member) = removal.member.as_ref().filter(|_| !is_resumed) {
            require_gone(&*removal.client()?, member, &removal.members).await?;
        }
        Ok(removal)
    }

    fn client(&self) -> Result<std::rc::Rc<Etcd>, Fault> {
        survey::client_of(self.context.master, self.survey.serving())
    }

    /// Whether an earlier command has removed a member of that name.
    pub async fn is_done(&self) -> Result<bool, Fault> {
        let overrides =
            self.context.master.with_etcd(self.client()?).cluster_state().await?.overrides;
        Ok(overrides.iter().any(|it| it.action == ACTION && it.reason == self.name))
    }

    pub async fn run(&self) -> Result<(), Fault> {
        let context = self.context;
        let title = format!("the removal of {}", self.name);
        let lock =
            MembershipLock::queue(context, self.client()?, &title).await.map_err(Fault::refusal)?;
        let procedure = Procedure::Remove { member: self.name.clone() };
        context.save(&Recovery { procedure, stopped: Stopped::default() })?;
        let removed = Box::pin(self.remove(&lock)).await;
        let record = removed.is_ok().then(|| context.record_of(ACTION, self.name.clone()));
        context.step("release the lock", lock.release(context, record)).await?;
        context.end()?;
        removed?;
        Survey::take(context.master, &[]).await?.remember(context.master)
    }

    async fn remove(&self, lock: &MembershipLock) -> Result<(), Fault> {
        let (context, etcd, began) = (self.context, &*lock.etcd, Instant::now());
        let take = async {
            while let Err(reason) = lock.try_take().await {
                context.keep_waiting(began, &reason).await?;
            }
            Ok(())
        };
        context.step("take the lock", take).await?;
        let Some(member) = &self.member else { return Ok(()) };
        let remove = async {
            require_gone(etcd, member, &etcd.peers().await?).await?;
            lock.confirm(context).await?;
            context
                .retry(context.master.settings.timeouts.cluster, async || {
                    remove_member(etcd, member.id).await
                })
                .await
        };
        context.step(&format!("remove {}", member.label()), remove).await
    }
}

async fn require_gone(etcd: &Etcd, member: &Peer, members: &[Peer]) -> Result<(), Fault> {
    if member.has_started() && etcd.status(&member.member).await.is_ok() {
        return Err(Fault::refusal(format!(
            "{} still answers\nTo replace its data, run `quorate etcd rejoin` there. To retire it, stop it first.",
            member.label()
        )));
    }
    let voters = Vec::from_iter(members.iter().filter(|it| it.member.voter && it.id != member.id));
    let healthy = join_all(voters.iter().map(|it| etcd.health(&it.member)))
        .await
        .into_iter()
        .flatten()
        .count();
    match healthy > voters.len() / 2 {
        true => Ok(()),
        false => Err(Fault::refusal(format!(
            "only {healthy} of the {} voters that would be left are healthy",
            voters.len()
        ))),
    }
}

/// Succeeds if the member is gone, also where the reply was lost.
pub(super) async fn remove_member(etcd: &Etcd, id: u64) -> Result<(), String> {
    let removed = etcd.remove_member(id).await.map_err(explain);
    match current_members(etcd).await?.iter().any(|it| it.id == id) {
        true => removed.and(Err("etcd still lists it".into())),
        false => Ok(()),
    }
}

/// The read makes the member that answers catch up.
pub(super) async fn current_members(etcd: &Etcd) -> Result<Vec<Peer>, String> {
    etcd.get("/quorate/health").await.map_err(explain)?;
    etcd.peers().await.map_err(explain)
}
