//! A member that its peers cannot dial, and a restore that has not been confirmed.

use super::{Diagnosis, DiagnosisInput, THIS_MASTER, set_flag};
use crate::cluster::etcd::PeerUrl;

impl DiagnosisInput<'_> {
    /// Checks only the local member, since a remote one may simply be behind a firewall.
    pub(super) fn peer_port(&self) -> Option<Diagnosis> {
        let (etcd, here) = (self.observed.etcd.as_ref().ok()?, self.observed.masters[0].address);
        let own = etcd.members.iter().find(|view| view.member.address == Some(here))?;
        let reason = own.peer_listener.clone().err().filter(|_| own.health.is_ok())?;
        // etcd listens on addresses, and never on names.
        let listener = |url: &PeerUrl| {
            format!("{}://{}", if url.https { "https" } else { "http" }, url.address)
        };
        let url = etcd.peer_urls.iter().find(|url| url.member == own.member.name).map(listener)?;
        let summary = "etcd does not listen on its advertised peer URL".into();
        let fault = Diagnosis::new("etcd-peer-port", summary, [reason]);
        Some(match set_flag("listen-peer-urls", &url).filter(|_| self.can_edit_etcd()) {
            Some(edit) => {
                fault.with_command(THIS_MASTER, format!("quorate apply --component etcd {edit}"))
            }
            None => fault.advise(format!("Set etcd's listen-peer-urls to {url}, and restart it.")),
        })
    }

    pub(super) fn restore(&self) -> Option<Diagnosis> {
        self.observed.cluster_state.as_ref().ok().filter(|cluster_state| cluster_state.restored)?;
        let summary = "etcd was restored from a snapshot, and nobody has confirmed it".into();
        let confirm = "quorate records confirm-restore --reason 'restored on purpose'";
        let fault = Diagnosis::new("etcd-restore", summary, []);
        Some(
            fault
                .with_command("each master", "quorate drift".into())
                .with_command(THIS_MASTER, confirm.into())
                .advise("Until then, rollouts, one-master jobs and the repair of drift wait."),
        )
    }
}
