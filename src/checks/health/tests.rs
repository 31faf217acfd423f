//! One healthy cluster, and for each check the smallest fault that triggers it.

use std::net::IpAddr;

use Verdict::{Fail, Pass, Unknown, Warn};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::*;
use crate::change::{Component, Flags};
use crate::cluster::api::{Lease, NodeView};
use crate::cluster::etcd::{Member, Status};
use crate::manifest::Pod;
use crate::observe::control_plane::{
    Certificate, DataHash, Disk, EtcdView, HostView, MemberView, Pods,
};
use crate::observe::local::ComponentStatus;
use crate::plan::Source;
use crate::protocol::records::{Claimant, ClusterState, HealthProof, Holder, Lock};

const SCHEDULER: Component = Component::Scheduler;

fn now() -> Timestamp {
    "2026-03-02T10:00:00Z".parse().unwrap()
}

fn address(n: u8) -> IpAddr {
    [192, 0, 2, n].into()
}

fn pod(component: Component, n: u8, flag: &str) -> Value {
    let command =
        json!([component, format!("--name=m{n}"), format!("--url=https://{}:1", address(n)), flag]);
    json!({
        "kind": "Pod",
        "metadata": {"name": component, "annotations": {"kubernetes.io/config.mirror": ""}},
        "spec": {"nodeName": format!("m{n}"), "containers": [{"name": "c", "command": command}]},
        "status": {"phase": "Running", "containerStatuses": [{"name": "c", "ready": true}]},
    })
}

pub fn source(path: &str, component: Component, flag: &str) -> Source {
    let text = pod(component, 1, flag).to_string();
    Source { path: path.into(), pod: Pod::parse(&text).unwrap(), text }
}

/// The mirror pods, with m3's scheduler as `alter` leaves it.
pub fn pods(alter: impl Fn(&mut Value)) -> Result<Pods, String> {
    let mut pods = Pods::default();
    for (n, component) in
        (1..=3).flat_map(|n| Component::CONTROL_PLANE.map(|component| (n, component)))
    {
        let mut item = pod(component, n, "--v=2");
        if (n, component) == (3, SCHEDULER) {
            alter(&mut item);
        }
        pods.add(&item, now());
    }
    Ok(pods)
}

pub fn healthy() -> Observations {
    let node = |n| NodeView {
        name: format!("m{n}"),
        addresses: vec![address(n)],
        has_master_label: true,
        ..NodeView::default()
    };
    let master = |n| MasterView {
        name: format!("m{n}"),
        address: address(n),
        node: Some(node(n)),
        apiserver: Ok(()),
        clock_skew: Some((SignedDuration::from_millis(1400), SignedDuration::from_millis(600))),
        component_health: [].into(),
    };
    let member = |n| MemberView {
        member: Member {
            name: format!("m{n}"),
            endpoint: format!("https://m{n}"),
            address: Some(address(n)),
            voter: true,
        },
        health: Ok(()),
        peer_listener: Ok(()),
        status: Ok(Status {
            version: "3.5.9".into(),
            id: n.into(),
            leader: 2,
            applied: 5000,
            size: 50,
            in_use: 40,
            ..Status::default()
        }),
        quota: Some(100),
        data_hash: Ok(DataHash { compacted: 1, hash: 7, keys: 9 }),
    };
    let lease = Lease {
        holder_identity: "m2_x".into(),
        renew_time: Some(now()),
        read_at: now(),
        ..Lease::default()
    };
    let status = ComponentStatus {
        process: None,
        has_only_old_process: false,
        health: Ok(()),
        probes: Ok(()),
    };
    let live = Component::CONTROL_PLANE
        .map(|component| source(&format!("/m/{component}.yaml"), component, "--v=2"));
    Observations {
        at: now(),
        masters: (1..=3).map(master).collect(),
        nodes: Ok((1..=3).map(node).collect()),
        etcd: Ok(EtcdView {
            members: (1..=3).map(member).collect(),
            peer_urls: Vec::new(),
            alarms: Ok(vec![]),
            revision: Some(3),
        }),
        endpoint: Some(("https://shared".into(), Ok(()))),
        leases: [(SCHEDULER, Ok(Some(lease)))].into(),
        pods: pods(|_| {}),
        cluster_state: Ok(ClusterState::default()),
        host: HostView {
            statuses: Component::CONTROL_PLANE
                .map(|component| (component, Ok(status.clone())))
                .into(),
            running: [(SCHEDULER, live[3].pod.flags(SCHEDULER))].into(),
            live_manifests: live.into(),
            cpu: Some(0.1),
            last_backup: Some(now()),
            certificates: vec![Certificate {
                path: "/c".into(),
                expires: now() + EXPIRY_WARNING,
                is_ca: false,
            }],
            disks: vec![Disk { path: "/".into(), free: 2 << 30, size: 10 << 30 }],
            ..HostView::default()
        },
    }
}

pub fn etcd(observed: &mut Observations) -> &mut EtcdView {
    observed.etcd.as_mut().unwrap()
}

pub fn status(observed: &mut Observations) -> &mut Status {
    etcd(observed).members[2].status.as_mut().unwrap()
}

pub fn abandon_lock(observed: &mut Observations) {
    let who = Claimant { node: "m2".into(), address: None, run: "r".into(), change: "c".into() };
    observed.cluster_state.as_mut().unwrap().lock =
        Lock::Held(Holder { who, step: "write".into(), since: now(), needs_person: false });
}

fn m3(observed: &mut Observations) -> &mut NodeView {
    observed.masters[2].node.as_mut().unwrap()
}

fn failure<T>() -> Result<T, String> {
    Err("no".into())
}

/// The checks that do not pass after `fault`. Each must say what to do next.
fn checks_not_passing(fault: impl FnOnce(&mut Observations)) -> Vec<Check> {
    let mut observed = healthy();
    fault(&mut observed);
    let checks: Vec<_> =
        evaluate(&observed).into_iter().map(|f| f.check).filter(|c| c.verdict != Pass).collect();
    assert!(checks.iter().all(|check| check.next.is_some()), "{checks:?}");
    checks
}

#[track_caller]
fn assert_triggers(expected: &[(&str, Verdict)], fault: impl FnOnce(&mut Observations)) {
    let checks = checks_not_passing(fault);
    let found = Vec::from_iter(checks.iter().map(|check| (check.id.to_string(), check.verdict)));
    assert_eq!(Vec::from_iter(found.iter().map(|(id, verdict)| (&**id, *verdict))), expected);
}

#[test]
fn a_healthy_cluster_passes_everything() {
    assert_triggers(&[], |_| {});
}

#[test]
fn nodes_roles_members_and_clocks_are_checked() {
    assert_triggers(&[("node", Warn)], |observed| m3(observed).has_master_label = false);
    assert_triggers(&[("node", Warn)], |observed| m3(observed).cordoned = true);
    let unseen =
        [("node", Fail), ("kube-controller-manager", Unknown), ("kube-scheduler", Unknown)];
    assert_triggers(&unseen, |observed| m3(observed).not_ready_reason = Some("gone".into()));
    assert_triggers(&unseen, |observed| observed.masters[2].node = None);
    let worker = NodeView { not_ready_reason: Some("gone".into()), ..NodeView::default() };
    assert_triggers(&[("workers", Warn)], |observed| observed.nodes.as_mut().unwrap().push(worker));
    assert_triggers(&[("masters", Warn), ("etcd-quorum", Warn)], |observed| {
        drop(etcd(observed).members.pop())
    });
    assert_triggers(&[], |observed| {
        etcd(observed).members.iter_mut().for_each(|view| view.member.address = None)
    });
    for (seconds, verdict) in [(3, Warn), (-20, Fail)] {
        assert_triggers(&[("clock", verdict)], |observed| {
            observed.masters[1].clock_skew =
                Some((SignedDuration::from_secs(seconds), SignedDuration::from_secs(1)))
        });
    }
}

#[test]
fn a_recent_health_proof_overrides_a_lagging_mirror_pod() {
    for (minutes, expected) in [(1, &[][..]), (4, &[("kube-scheduler", Unknown)])] {
        assert_triggers(expected, |observed| {
            observed.pods =
                pods(|pod| pod["status"]["containerStatuses"][0]["ready"] = false.into());
            observed.cluster_state.as_mut().unwrap().proofs.push(HealthProof {
                node: "m3".into(),
                address: Some(observed.masters[2].address),
                at: now() - SignedDuration::from_mins(minutes),
                healthy: [SCHEDULER].into(),
                changes: Default::default(),
            });
        });
    }
}

#[test]
fn etcd_is_checked_member_by_member_and_as_a_whole() {
    assert_triggers(&[("etcd", Fail), ("etcd-quorum", Fail)], |observed| {
        etcd(observed).members[2].health = failure()
    });
    assert_triggers(&[("etcd-quorum", Warn)], |observed| {
        let learner = &mut etcd(observed).members[2];
        (learner.member.voter, learner.data_hash) = (false, failure());
    });
    assert_triggers(&[("etcd-leader", Fail)], |observed| status(observed).leader = 0);
    assert_triggers(&[("etcd-leader", Fail)], |observed| status(observed).cluster = 1);
    assert_triggers(&[("etcd-restore", Warn)], |observed| {
        observed.cluster_state.as_mut().unwrap().restored = true
    });
    assert_triggers(&[("sealing-key", Warn)], |observed| {
        observed.cluster_state.as_mut().unwrap().trusts_replaced_key = true
    });
    assert_triggers(&[("etcd-lag", Warn)], |observed| status(observed).applied = 3000);
    assert_triggers(&[("etcd-size", Warn)], |observed| status(observed).size = 80);
    assert_triggers(&[("etcd-size", Fail)], |observed| status(observed).size = 100);
    assert_triggers(&[("etcd-alarms", Fail)], |observed| {
        etcd(observed).alarms = Ok(vec!["NOSPACE".into()])
    });
}

#[test]
fn data_differs_only_by_key_count_or_by_hash_after_the_same_compaction() {
    for (copy, verdict) in [
        (Ok(DataHash { compacted: 1, hash: 8, keys: 9 }), Fail),
        (Ok(DataHash { compacted: 2, hash: 7, keys: 8 }), Fail),
        (Ok(DataHash { compacted: 2, hash: 8, keys: 9 }), Unknown),
        (failure(), Unknown),
    ] {
        assert_triggers(&[("etcd-data", verdict)], |observed| {
            etcd(observed).members[2].data_hash = copy
        });
    }
}

#[test]
fn components_leaders_and_the_lock_are_checked() {
    assert_triggers(&[("kube-apiserver", Fail)], |observed| {
        observed.masters[0].apiserver = failure()
    });
    assert_triggers(&[("endpoint", Fail)], |observed| {
        observed.endpoint = Some((String::new(), failure()))
    });
    assert_triggers(&[("kube-scheduler", Fail)], |observed| {
        drop(observed.host.statuses.remove(&SCHEDULER))
    });
    assert_triggers(&[("kube-scheduler", Fail)], |observed| {
        observed.masters[1].component_health = [(SCHEDULER, failure())].into()
    });
    assert_triggers(&[("pods", Warn), ("kube-scheduler", Fail)], |observed| {
        observed.pods =
            pods(|pod| pod["status"]["containerStatuses"][0]["state"] = json!({"waiting": {}}));
    });
    assert_triggers(&[("scheduler-leader", Fail)], |observed| {
        observed.leases = [(SCHEDULER, Ok(None))].into()
    });
    assert_triggers(&[("scheduler-leader", Fail)], |observed| {
        observed
            .leases
            .values_mut()
            .flatten()
            .flatten()
            .for_each(|lease| lease.read_at += SignedDuration::from_secs(16));
    });
    // Collecting the other observations may go on long after the lease was read.
    assert_triggers(&[], |observed| {
        observed.host.certificates[0].expires += EXPIRY_WARNING;
        observed.at += SignedDuration::from_secs(60);
    });
    assert_triggers(&[("lock", Fail)], abandon_lock);
}

#[test]
fn a_pod_is_unhealthy_if_it_keeps_restarting_or_stays_pending() {
    let restarted = |at: &str| json!([{"name": "c", "ready": true, "restartCount": 3, "lastState": {"terminated": {"finishedAt": at}}}]);
    for (at, troubled) in [("2026-03-02T09:59:00Z", 1), ("2026-03-02T09:00:00Z", 0)] {
        assert_eq!(
            pods(|pod| pod["status"]["containerStatuses"] = restarted(at)).unwrap().unhealthy_count,
            troubled
        );
        let pending = pods(|pod| {
            (pod["status"]["phase"], pod["metadata"]["creationTimestamp"]) =
                ("Pending".into(), at.into())
        });
        assert_eq!(pending.unwrap().unhealthy_count, 1 - troubled);
    }
}

#[test]
fn a_flag_that_differs_is_shown_with_each_masters_value() {
    let checks = checks_not_passing(|observed| {
        observed.pods = pods(|pod| pod["spec"]["containers"][0]["command"][3] = "--v=5".into())
    });
    assert_eq!(checks[0].evidence, ["kube-scheduler --v: 2 on m1, m2; 5 on m3"]);
    let another = |pod: &mut Value| {
        pod["spec"]["containers"][0]["command"][2] = "--url=https://192.0.2.33:1".into()
    };
    assert_triggers(&[("configuration", Warn)], |observed| observed.pods = pods(another));
}

#[test]
fn this_masters_files_and_resources_are_checked() {
    assert_triggers(&[("manifest", Fail)], |observed| {
        observed.host.running = [(SCHEDULER, Flags::parse(&[]))].into()
    });
    assert_triggers(&[("manifest", Warn)], |observed| {
        observed.host.templates = vec![source("/t", SCHEDULER, "--v=3")]
    });
    assert_triggers(&[], |observed| {
        observed.host.templates = vec![source("/t", SCHEDULER, "--v=__LEVEL__")]
    });
    assert_triggers(&[("shadow", Fail)], |observed| {
        observed.host.live_manifests.push(source("/m/old", SCHEDULER, "--v=2"))
    });
    assert_triggers(&[("cpu", Warn)], |observed| observed.host.cpu = Some(0.9));
    for (seconds, verdict) in [(1, Warn), (-1, Fail)] {
        assert_triggers(&[("certificates", verdict)], |observed| {
            observed.host.certificates[0].expires = now() + SignedDuration::from_secs(seconds)
        });
    }
    for (free, verdict) in [(900 << 20, Warn), (200 << 20, Fail)] {
        assert_triggers(&[("disk", verdict)], |observed| observed.host.disks[0].free = free);
    }
}

#[test]
fn with_the_api_down_etcd_and_this_master_are_still_checked() {
    let mut observed = healthy();
    (observed.nodes, observed.pods) = (failure(), failure());
    let passes = |id| {
        evaluate(&observed).iter().any(|f| f.check.id.to_string() == id && f.check.verdict == Pass)
    };
    assert!(["etcd-data", "kube-scheduler", "certificates", "manifest"].into_iter().all(passes));
}

#[test]
fn a_member_that_serves_and_cannot_be_dialled_fails() {
    let mut observed = healthy();
    observed.etcd.as_mut().unwrap().members[1].peer_listener = Err("nothing listens".into());
    let failing =
        evaluate(&observed).into_iter().filter(|finding| finding.check.verdict == Verdict::Fail);
    let failing: Vec<_> = failing.map(|found| (found.master, found.check.id)).collect();
    assert_eq!(failing, [(Some("m2".into()), Component::Etcd.into())]);
}
