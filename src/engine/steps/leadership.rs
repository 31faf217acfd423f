//! Moving etcd's leadership off this master before its member stops, so that no election is needed.

use futures_util::future::join_all;

use super::Executor;
use crate::protocol::records::ClusterState;

impl Executor<'_> {
    /// A failure only costs one election, so it does not stop the run.
    pub(super) async fn transfer_etcd_leadership(&self, cluster_state: &ClusterState) {
        let Ok(etcd) = self.master.etcd().await else { return };
        let (own, others): (Vec<_>, Vec<_>) =
            etcd.members().into_iter().partition(|it| it.is_local(self.master.env.net));
        let Some(own) = own.first() else { return };
        if !etcd.status(own).await.is_ok_and(|status| status.leader == status.id) {
            return;
        }
        let candidates =
            others.iter().filter(|m| m.voter && !cluster_state.is_marked_down(m.address, &m.name));
        let statuses = join_all(
            candidates.map(async |member| Some((member, etcd.status(member).await.ok()?))),
        )
        .await;
        let Some((transferee, status)) =
            statuses.into_iter().flatten().max_by_key(|(_, status)| status.applied)
        else {
            return;
        };
        self.log.note(&match etcd.move_leader(own, status.id).await {
            Ok(()) => format!("moved etcd's leadership to {}", transferee.master_name()),
            Err(reason) => format!(
                "etcd's leadership could not be moved, so it will hold an election: {reason}"
            ),
        });
    }
}
