//! etcd: its members, its leader, its alarms and its data.

use std::collections::BTreeSet;

use super::Finding;
use crate::change::Component;
use crate::checks::{Check, CheckId, Verdict};
use crate::cluster::etcd::Status;
use crate::list;
use crate::observe::control_plane::{EtcdView, MemberView, Observations};
use crate::protocol::records::ClusterState;

pub const NEAR_QUOTA: f64 = 0.8;
/// etcd rejects writes when a member is 5,000 entries behind.
const MAX_LAG_ENTRIES: u64 = 1000;
const DOCTOR: &str = "Run `quorate doctor` to see how to fix it.";

pub fn evaluate(observed: &Observations) -> Vec<Finding> {
    let etcd = match &observed.etcd {
        Ok(etcd) => etcd,
        Err(reason) => {
            let check =
                Check::with_reason(Component::Etcd, Verdict::Fail, "no member answers", reason);
            return vec![check.next("Run `quorate doctor` on each master.").cluster_wide()];
        }
    };
    let newest = statuses(etcd).map(|(_, status)| status.applied).max().unwrap_or_default();
    let mut findings = Vec::new();
    for view in &etcd.members {
        // An external member has a column of its own.
        let master =
            observed.masters.iter().find(|master| view.member.address == Some(master.address));
        let name = master.map_or_else(|| view.member.master_name(), |master| master.name.clone());
        let of_status =
            view.status.iter().flat_map(|status| [lag(status, newest), space(status, view.quota)]);
        let checks = [member(view)].into_iter().chain(of_status);
        findings.extend(checks.map(|check| Finding { master: Some(name.clone()), check }));
    }
    findings.extend([quorum(etcd), leader(etcd), alarms(etcd)].map(Check::cluster_wide));
    findings.extend(observed.cluster_state.iter().flat_map(records).map(Check::cluster_wide));
    findings.extend(etcd.revision.map(|revision| data(etcd, revision).cluster_wide()));
    findings
}

fn statuses(etcd: &EtcdView) -> impl Iterator<Item = (&MemberView, &Status)> + Clone {
    etcd.members.iter().filter_map(|view| Some((view, view.status.as_ref().ok()?)))
}

fn member(view: &MemberView) -> Check {
    let role = if view.member.voter { "voter" } else { "learner" };
    match &view.health {
        Ok(()) if let Err(reason) = &view.peer_listener => Check::with_reason(
            Component::Etcd,
            Verdict::Fail,
            &format!("the {role} cannot be reached by its peers"),
            reason,
        )
        .next("Run `quorate doctor` there, and check its firewall."),
        Ok(()) => Check::pass(Component::Etcd, format!("the {role} serves reads")),
        Err(reason) => {
            let verdict = if view.member.voter { Verdict::Fail } else { Verdict::Warn };
            Check::new(Component::Etcd, verdict, format!("the {role} does not serve"))
                .evidence([format!("{}: {reason}", view.member.label())])
                .next("Run `quorate doctor` there, and check its network.")
        }
    }
}

fn lag(status: &Status, newest: u64) -> Check {
    let behind = newest - status.applied;
    let check = |verdict| Check::new(CheckId::EtcdLag, verdict, format!("{behind} entries behind"));
    if behind > MAX_LAG_ENTRIES {
        check(Verdict::Warn).next("Check its disk and its network.")
    } else {
        check(Verdict::Pass)
    }
}

fn space(status: &Status, quota: Option<i64>) -> Check {
    let Some(quota) = quota else {
        let summary =
            format!("{}, and its metrics do not give the quota", format_size(status.size));
        return Check::new(CheckId::EtcdSize, Verdict::Warn, summary)
            .next("Compare it with --quota-backend-bytes.");
    };
    let check = |verdict| {
        Check::new(
            CheckId::EtcdSize,
            verdict,
            format!("{} of {}", format_size(status.size), format_size(quota)),
        )
    };
    match status.size as f64 / quota as f64 {
        1.0.. => check(Verdict::Fail).next(DOCTOR),
        NEAR_QUOTA.. => check(Verdict::Warn).next(DOCTOR),
        _ => check(Verdict::Pass),
    }
}

pub fn format_size(bytes: i64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mebibytes @ ..1024.0 => format!("{mebibytes:.1} MiB"),
        mebibytes => format!("{:.1} GiB", mebibytes / 1024.0),
    }
}

fn quorum(etcd: &EtcdView) -> Check {
    let (voters, learners): (Vec<_>, Vec<_>) =
        etcd.members.iter().partition(|view| view.member.voter);
    let (all, healthy) = (voters.len(), voters.iter().filter(|view| view.health.is_ok()).count());
    let learning = if learners.is_empty() {
        String::new()
    } else {
        format!(" and {} learning", learners.len())
    };
    let tally = format!("{healthy} of {all} voters{learning}");
    let check = |verdict, rest: String| {
        Check::new(CheckId::EtcdQuorum, verdict, format!("{tally}; {rest}"))
    };
    match healthy.checked_sub(all / 2 + 1) {
        None => check(Verdict::Fail, format!("quorum needs {}", all / 2 + 1))
            .next("Bring members back. A repair through quorate needs --break-glass."),
        Some(0) if healthy < all => check(Verdict::Fail, "one more failure loses quorum".into())
            .next("Restart no member until the others are back."),
        Some(0) => check(Verdict::Warn, "any failure loses quorum".into())
            .next("Use three voters to tolerate one failure."),
        Some(spare) => check(Verdict::Pass, format!("{spare} more may fail")),
    }
}

fn leader(etcd: &EtcdView) -> Check {
    let name = |id: u64| match statuses(etcd).find(|(_, status)| status.id == id) {
        Some((view, _)) => view.member.master_name(),
        None if id == 0 => "nobody".into(),
        None => format!("member {id:x}"),
    };
    let leaders: BTreeSet<_> =
        statuses(etcd).map(|(_, status)| (status.cluster, status.leader)).collect();
    let views = statuses(etcd).map(|(view, status)| {
        format!(
            "{} follows {} in cluster {:x}",
            view.member.master_name(),
            name(status.leader),
            status.cluster
        )
    });
    match Vec::from_iter(leaders)[..] {
        [] => Check::new(CheckId::EtcdLeader, Verdict::Unknown, "no member gives its status")
            .next("Bring members back first."),
        [(_, id @ 1..)] => Check::pass(CheckId::EtcdLeader, format!("{} leads", name(id))),
        _ => Check::new(CheckId::EtcdLeader, Verdict::Fail, "the members do not agree on a leader")
            .evidence(views)
            .next("An election takes seconds. If this lasts, check the network between them."),
    }
}

fn alarms(etcd: &EtcdView) -> Check {
    match etcd.alarms.as_deref() {
        Ok([]) => Check::pass(CheckId::EtcdAlarms, "none"),
        Ok(alarms) => Check::new(
            CheckId::EtcdAlarms,
            Verdict::Fail,
            format!("{} is raised, so etcd takes no writes", list(alarms)),
        )
        .next(DOCTOR),
        Err(reason) => {
            Check::with_reason(CheckId::EtcdAlarms, Verdict::Unknown, "they cannot be read", reason)
                .next("Bring quorum back first.")
        }
    }
}

fn records(cluster_state: &ClusterState) -> impl Iterator<Item = Check> {
    let restored = cluster_state.restored.then(|| {
        let summary = "etcd was restored from a snapshot, so rollouts wait for a person";
        Check::new(CheckId::EtcdRestore, Verdict::Warn, summary).next(DOCTOR)
    });
    let replaced = cluster_state.trusts_replaced_key.then(|| {
        Check::new(
            CheckId::SealingKey,
            Verdict::Warn,
            "a key that was replaced can still seal records",
        )
        .next("Once every master has the new key, run `quorate records rekey`.")
    });
    restored.into_iter().chain(replaced)
}

fn data(etcd: &EtcdView, revision: i64) -> Check {
    let serving = etcd.members.iter().filter(|view| view.can_be_compared());
    let copies: Vec<_> = serving.clone().filter_map(|view| view.data_hash.as_ref().ok()).collect();
    let evidence = serving.clone().map(|view| match &view.data_hash {
        Ok(copy) => format!(
            "{}: {} keys, hash {:08x}, compacted at {}",
            view.member.master_name(),
            copy.keys,
            copy.hash,
            copy.compacted
        ),
        Err(reason) => format!("{}: {reason}", view.member.master_name()),
    });
    let pairs = || copies.iter().flat_map(|a| copies.iter().map(move |b| (a, b)));

    if pairs().any(|(a, b)| a.differs_from(b)) {
        return Check::new(
            CheckId::EtcdData,
            Verdict::Fail,
            format!("the members hold different data at revision {revision}"),
        )
        .evidence(evidence)
        .next("Run `quorate etcd rejoin` on the master whose member differs from the others.");
    }
    match copies.first() {
        Some(copy) if copies.len() == serving.count() && pairs().all(|(a, b)| a == b) => {
            Check::pass(
                CheckId::EtcdData,
                format!(
                    "{} members have the same {} keys at revision {revision}",
                    copies.len(),
                    copy.keys
                ),
            )
        }
        _ => Check::new(
            CheckId::EtcdData,
            Verdict::Unknown,
            "the members' data could not be compared",
        )
        .evidence(evidence)
        .next("Run this again. A large database needs a longer --timeout."),
    }
}
