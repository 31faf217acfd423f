//! An etcd that is full, or nearly.

use super::{Diagnosis, DiagnosisInput, THIS_MASTER};
use crate::checks::health::{NEAR_QUOTA, format_size};
use crate::cluster::etcd::DEFAULT_QUOTA;
use crate::observe::control_plane::EtcdView;

impl DiagnosisInput<'_> {
    pub(super) fn quota(&self, etcd: &EtcdView) -> Option<Diagnosis> {
        let full = etcd.alarms.iter().flatten().any(|alarm| alarm == "NOSPACE");
        let members: Vec<_> = etcd
            .members
            .iter()
            .filter_map(|v| Some((v.member.master_name(), v.status.as_ref().ok()?, v.quota)))
            .collect();
        let near = |bytes: i64, quota: &Option<i64>| {
            quota.map_or(full, |quota| bytes as f64 >= quota as f64 * NEAR_QUOTA)
        };
        let near_quota: Vec<_> =
            members.iter().filter(|(_, status, quota)| near(status.size, quota)).collect();
        let summary = match (full, near_quota.len()) {
            (true, _) => "etcd has a NOSPACE alarm and takes no writes",
            (_, 1..) => "etcd is near its quota",
            _ => return None,
        };
        let evidence = members.iter().map(|(name, status, quota)| {
            let quota = quota.map_or("an unknown quota".into(), format_size);
            format!(
                "{name}: {} of {quota}, with {} in use",
                format_size(status.size),
                format_size(status.in_use)
            )
        });
        let mut fault = Diagnosis::new("etcd-quota", summary.into(), evidence);
        let needs_more_than_defrag =
            near_quota.iter().any(|(_, status, quota)| near(status.in_use, quota));
        if needs_more_than_defrag && self.can_edit_etcd() {
            let needed = members
                .iter()
                .map(|(_, status, quota)| quota.unwrap_or_default().max(status.size * 2));
            let break_glass = if full { " --break-glass --reason 'etcd is full'" } else { "" };
            let command = format!(
                "quorate apply --recipe etcd-quota --param bytes={}{break_glass}",
                needed.fold(DEFAULT_QUOTA, i64::max)
            );
            // Only where it is needed: the alarm stays raised for longer with each restart.
            fault = near_quota
                .iter()
                .fold(fault, |fault, (name, ..)| fault.with_command(name, command.clone()));
            if full {
                fault = fault.advise(
                    "Go one master at a time. The alarm can fail etcd's liveness probe; if \
                     a step is refused because a member is restarting, repeat it.",
                );
            }
        } else if needs_more_than_defrag {
            // The apiserver compacts too, but not while etcd takes no writes.
            fault = fault.with_command(THIS_MASTER, "quorate etcd defrag --compact".into());
            fault = fault.advise(
                "If that frees too little, raise --quota-backend-bytes where etcd is started.",
            );
        } else if !near_quota.is_empty() {
            fault = fault.with_command(THIS_MASTER, "quorate etcd defrag".into());
        }
        Some(if full {
            fault.with_command(THIS_MASTER, "quorate etcd disarm".into())
        } else {
            fault
        })
    }
}
