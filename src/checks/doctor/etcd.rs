//! A member that its peers cannot dial, and a restore that has not been confirmed.

use super::{DiagnosisInput, Fault, HERE, set_flag};
use crate::change::Component;
use crate::cluster::etcd::PeerUrl;

impl DiagnosisInput<'_> {
    /// Checks only the local member, since a remote one may simply be behind a firewall.
    pub(super) fn peer_port(&self) -> Option<Fault> {
        let (etcd, here) = (self.seen.etcd.as_ref().ok()?, self.seen.masters[0].address);
        let own = etcd.members.iter().find(|view| view.member.address == Some(here))?;
        let reason = own.listens.clone().err().filter(|_| own.health.is_ok())?;
        // etcd listens on addresses, and never on names.
        let listener = |url: &PeerUrl| {
            format!("{}://{}", if url.https { "https" } else { "http" }, url.address)
        };
        let url = etcd.peer_urls.iter().find(|url| url.member == own.member.name).map(listener)?;
        let summary = "etcd does not listen on its advertised peer URL".into();
        let fault = Fault::new("etcd-peer-port", summary, [reason]);
        Some(match self.pod(Component::Etcd).and(set_flag("listen-peer-urls", &url)) {
            Some(edit) => fault.run(HERE, format!("quorate apply --component etcd {edit}")),
            None => fault.advise(format!("Set etcd's listen-peer-urls to {url}, and restart it.")),
        })
    }

    pub(super) fn restore(&self) -> Option<Fault> {
        self.seen.cluster_state.as_ref().ok().filter(|cluster_state| cluster_state.restored)?;
        let summary = "etcd was restored from a snapshot, and nobody has confirmed it".into();
        let confirm = "quorate records confirm-restore --reason 'restored on purpose'";
        let fault = Fault::new("etcd-restore", summary, []);
        Some(
            fault
                .run("each master", "quorate drift".into())
                .run(HERE, confirm.into())
                .advise("Until then, rollouts, one-master jobs and the repair of drift wait."),
        )
    }
}
