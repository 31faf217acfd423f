//! A member that is lost or that its peers cannot dial, a lost quorum, and a restore that has not
//! been confirmed.

use super::{Diagnosis, DiagnosisInput, THIS_MASTER, set_flag};
use crate::cluster::etcd::PeerUrl;
use crate::manifest::shell_word;
use crate::observe::control_plane::MemberView;

const REJOIN: &str = "quorate etcd rejoin";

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

    /// These print no command where only a person can tell whether data is lost.
    pub(super) fn lost_members(&self) -> Vec<Diagnosis> {
        if let Some(open) = &self.observed.host.etcd_recovery {
            let fault = Diagnosis::new("etcd-recovery", open.summary.clone(), []);
            return vec![fault.with_command(THIS_MASTER, open.command.clone())];
        }
        if !self.can_edit_etcd() {
            return Vec::new();
        }
        let members = self.observed.etcd.as_ref().map_or(&[][..], |etcd| &etcd.members);
        let alarms = self.observed.etcd.iter().flat_map(|etcd| etcd.alarms.iter().flatten());
        let restore = format!(
            "run `quorate etcd restore --from-member` on a master that still has its data, or else \
             `quorate etcd restore BACKUP`. Then run `{REJOIN}` on each of the others."
        );
        let fault = |name, summary: &str, advice| {
            vec![Diagnosis::new(name, summary.into(), []).advise(advice)]
        };
        if self.has_lost_etcd_data {
            let advice = format!(
                "If the other members still serve the data, run `{REJOIN}` here. If not, {restore}"
            );
            fault("etcd-data-lost", "etcd serves without this cluster's data", advice)
        } else if alarms.into_iter().any(|alarm| alarm == "CORRUPT") {
            let advice = format!(
                "Run `{REJOIN}` on the master whose member is corrupt. Elsewhere it refuses, and names that member."
            );
            fault("etcd-corrupt", "etcd has a CORRUPT alarm, and takes no writes", advice)
        } else if !members.iter().any(MemberView::can_be_compared) {
            let advice =
                format!("Bring the members back if you can. If their data is lost, {restore}");
            fault("etcd-quorum-lost", "no member of etcd serves", advice)
        } else {
            members.iter().filter_map(member_down).collect()
        }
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

fn member_down(view: &MemberView) -> Option<Diagnosis> {
    let (name, reason) = (&view.member.name, view.health.clone().err()?);
    let summary = format!("etcd's member {} does not serve", view.member.label());
    Some(Diagnosis::new("etcd-member-down", summary, [reason]).advise(format!(
        "If its data is lost or damaged, run `{REJOIN}` on its master. If that master is gone for \
         good, run `quorate etcd remove {}` on another.",
        shell_word(name)
    )))
}
