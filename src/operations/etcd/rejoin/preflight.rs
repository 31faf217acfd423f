//! Whether the member needs replacing, and whether the others can replace it.

use tokio::time::Instant;

use super::Rejoin;
use crate::checks::health::format_size;
use crate::checks::snapshot_space::HEADROOM;
use crate::cluster::etcd::{Etcd, Peer};
use crate::host::eviction;
use crate::observe::control_plane::{Deadline, Depth, MemberView, observe_etcd};
use crate::operations::etcd::survey::{self, Answer, Survey};
use crate::protocol::run::event::Fault;

impl Rejoin<'_> {
    /// Old members that were fenced serve among themselves as if nothing had happened. Only the member
    /// that was restored can tell them, so every voter must answer.
    pub(super) async fn is_in_good_order(&self, survey: &Survey) -> Result<bool, Fault> {
        if survey.serving().any(|it| it.status.has_corrupt_alarm)
            || !self.has_same_data(survey).await?
        {
            return Ok(false);
        }
        let Some(silent) = survey.local().and_then(|own| survey.silent_voter(own)) else {
            return Ok(true);
        };
        Err(Fault::refusal(format!(
            "the member serves, but {} does not answer, and etcd may have been restored there\n\
             Run this again once it answers. If its member is broken, run `quorate etcd rejoin` there.",
            silent.label()
        )))
    }

    /// etcd may name no member in its alarm, and a corrupt leader names a good one. So the hashes
    /// decide, and the alarm only if they are all the same.
    pub(super) async fn require_only_corrupt(
        &self,
        survey: &Survey,
        etcd: &Etcd,
        members: &[Peer],
    ) -> Result<(), Fault> {
        self.check_others(members)
            .await
            .map_err(|reason| Fault::refusal(format!("etcd has a CORRUPT alarm, and {reason}")))?;
        let ids = etcd.corrupt_members().await?;
        let named = Vec::from_iter(members.iter().filter(|it| ids.contains(&it.id)));
        if named.iter().any(|it| it.is_same_as(&self.member.peer))
            || !self.has_same_data(survey).await?
        {
            return Ok(());
        }
        Err(Fault::refusal(match named.first() {
            Some(peer) => format!("etcd's CORRUPT alarm names {}; run `quorate etcd rejoin` there", peer.label()),
            None => "etcd's CORRUPT alarm names no member, and their data is the same; run `etcdctl alarm disarm`".into(),
        }))
    }

    /// Whether it serves as a voter, with the same data as another member if there is one.
    async fn has_same_data(&self, survey: &Survey) -> Result<bool, Fault> {
        let lists_all = |own: &&Answer| {
            let is_listed = |it: &Answer| own.members.iter().any(|peer| peer.id == it.status.id);
            survey.serving().all(|it| it.status.cluster == own.status.cluster && is_listed(it))
        };
        let Some(own) = survey.serving().find(|it| it.is_local).filter(lists_all) else {
            return Ok(false);
        };
        let views =
            self.compare(&own.members).await?.into_iter().filter(MemberView::can_be_compared);
        let (own, others): (Vec<_>, Vec<_>) =
            views.partition(|it| it.member.is_local(self.context.master.env.net));
        let Some(Ok(own)) = own.first().map(|it| &it.data_hash) else { return Ok(false) };
        let hashes = Vec::from_iter(others.iter().flat_map(|it| &it.data_hash));
        match (
            others.is_empty() || hashes.contains(&own),
            hashes.iter().any(|it| it.differs_from(own)),
        ) {
            (false, false) => {
                Err(Fault::refusal("the members' data could not be compared; run this again"))
            }
            (is_same, _) => Ok(is_same),
        }
    }

    /// The error says why the member must not be replaced now.
    pub(super) async fn check_others(&self, members: &[Peer]) -> Result<(), String> {
        let others =
            Vec::from_iter(members.iter().filter(|it| !it.is_same_as(&self.member.peer)).cloned());
        let remove =
            |name: &str| format!("`quorate etcd remove {}`", crate::manifest::shell_word(name));
        if let Some(learner) = others.iter().find(|it| !it.member.voter || !it.has_started()) {
            let (label, remove) = (learner.label(), remove(&learner.member.name));
            return Err(format!("{label} is still joining; let it finish, or run {remove}"));
        }
        let voters = members.iter().filter(|it| it.member.voter).count();
        if others.len() <= voters / 2 {
            return Err("the other member has no quorum alone; run `quorate etcd restore --from-member` there".into());
        }
        let views = self.compare(&others).await.map_err(|fault| fault.message)?;
        if let Some(down) = views.iter().find(|it| it.health.is_err()) {
            let (label, remove) = (down.member.label(), remove(&down.member.name));
            return Err(format!(
                "{label} is down too, and etcd adds no member then; bring it back, or run {remove} first"
            ));
        }
        let hashes: Result<Vec<_>, _> = views.iter().map(|it| it.data_hash.clone()).collect();
        if hashes?.windows(2).any(|pair| pair[0].differs_from(&pair[1])) {
            return Err("the other members differ in their data; `quorate health` shows which one to rejoin".into());
        }
        self.check_space(
            views.iter().flat_map(|it| &it.status).map(|it| it.size).max().unwrap_or_default(),
        )
    }

    fn check_space(&self, database: i64) -> Result<(), String> {
        let (data_dir, needed) = (&self.member.data_dir, database + HEADROOM.cast_signed());
        match eviction::space(self.context.master.env.fs, data_dir)
            .map(|[free, _]| free.cast_signed())
        {
            Some(free) if free < needed => Err(format!(
                "{} has {} free, and the new member needs {} beside the old data",
                data_dir.display(),
                format_size(free),
                format_size(needed)
            )),
            _ => Ok(()),
        }
    }

    async fn compare(&self, peers: &[Peer]) -> Result<Vec<MemberView>, Fault> {
        let (master, members) = (self.context.master, peers.iter().map(|it| it.member.clone()));
        let etcd = survey::client(master, Vec::new(), members.collect())?;
        let deadline = Deadline(Instant::now() + master.settings.timeouts.cluster);
        Ok(observe_etcd(&etcd, deadline, Depth::Thorough).await.members)
    }
}
