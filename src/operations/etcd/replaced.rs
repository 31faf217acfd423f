//! An old member that returns after a restore stops itself.

use super::Context;
use super::local_member::LocalMember;
use super::survey::Survey;
use crate::journal::etcd::recovery::{Procedure, Recovery};
use crate::ports::Network;
use crate::protocol::run::event::Fault;

impl Survey {
    /// The master whose restore has replaced the cluster that this host's member belongs to.
    pub fn replaced_by(&self, net: &dyn Network) -> Option<&str> {
        let own = match self.local() {
            Some(answer) => answer.status.cluster,
            // A member does not answer before it has had quorum.
            None => {
                self.known
                    .as_ref()
                    .filter(|it| it.members.iter().any(|peer| peer.is_local(net)))?
                    .cluster_id
            }
        };
        let (restored, marker) = self.replacement_of(own)?;
        let is_joining =
            self.local().is_none() && restored.members.iter().any(|it| it.is_local(net));
        (!is_joining).then_some(&marker.node)
    }
}

/// Returns whether it has stopped anything. The caller holds the local lock.
pub async fn stop(context: &Context<'_>, survey: &Survey, by: &str) -> Result<bool, Fault> {
    let open = context.load()?;
    let is_stopping =
        |it: &Recovery| matches!(it.procedure, Procedure::Replaced { has_stopped: false, .. });
    if survey.local().is_none()
        && open.as_ref().is_some_and(|it| it.stopped.for_restore && !is_stopping(it))
    {
        return Ok(false);
    }
    let member = LocalMember::find(context.master).await?;
    let procedure = |has_stopped| Procedure::Replaced { by: by.into(), has_stopped };
    let mut recovery = Recovery {
        procedure: procedure(false),
        stopped: open.map(|it| it.stopped).unwrap_or_default(),
    };
    recovery.stopped.for_restore = true;
    context.stop(&member, &mut recovery, true).await?;
    context.save(&Recovery { procedure: procedure(true), ..recovery }).map(|()| true)
}
