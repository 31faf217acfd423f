//! Each fault, and the commands that it leads to.

use super::*;
use crate::checks::health::tests::{abandon_lock, etcd, healthy, pods, source, status};
use crate::cluster::etcd::PeerUrl;
use crate::profile::built_in;

/// The commands for a cluster of one minor version, with one stuck CronJob or with another fault.
fn fix_commands(minor: u64, fault: impl FnOnce(&mut Observations)) -> Vec<String> {
    fix_commands_on("kubeadm", minor, fault)
}

fn fix_commands_on(
    profile: &str,
    minor: u64,
    fault: impl FnOnce(&mut Observations),
) -> Vec<String> {
    let mut observed = healthy();
    fault(&mut observed);
    let stuck =
        [StuckJob { namespace: "a".into(), name: "b".into(), since: observed.at, deadline: 200 }];
    let profile = &built_in(profile);
    let version = Some(semver::Version::new(1, minor, 0));
    let faults = DiagnosisInput {
        observed: &observed,
        profile,
        version,
        stuck_cron_jobs: &stuck,
        has_lost_etcd_data: false,
    }
    .faults();
    faults.into_iter().flat_map(|fault| fault.fix).map(|step| step.command).collect()
}

#[test]
fn the_fix_for_a_stuck_cron_job_depends_on_the_version() {
    assert_eq!(fix_commands(20, |_| {}), ["quorate apply --recipe cronjob-controller-v2"]);
    assert_eq!(
        fix_commands(19, |_| {}),
        [r#"kubectl -n a patch cronjob b -p '{"spec":{"startingDeadlineSeconds":200}}'"#]
    );
    assert!(fix_commands(21, |_| {}).is_empty());
    let gate = |on| {
        move |observed: &mut Observations| {
            observed.host.live_manifests[2] = source(
                "/m/c.yaml",
                Component::ControllerManager,
                &format!("--feature-gates={CRON_JOB_GATE}={on}"),
            )
        }
    };
    assert!(fix_commands(20, gate(true)).is_empty());
    assert!(fix_commands(21, gate(false))[0].ends_with("V2=true"));
}

#[test]
fn an_unreachable_local_member_is_told_to_listen_on_its_peer_url() {
    let closed = |index: usize| {
        move |observed: &mut Observations| {
            let view = &mut etcd(observed).members[index];
            view.peer_listener = Err("nothing listens".into());
            let (member, url) = (view.member.name.clone(), "https://m:2380".into());
            let address = (view.member.address.unwrap(), 2380).into();
            etcd(observed).peer_urls.push(PeerUrl { member, url, https: true, address });
        }
    };
    assert_eq!(
        fix_commands(34, closed(0)),
        ["quorate apply --component etcd --set-flag listen-peer-urls=https://192.0.2.1:2380"]
    );
    assert!(fix_commands(34, closed(1)).is_empty(), "a firewall may be the cause");
}

#[test]
fn a_restore_is_confirmed_after_checking_drift_on_each_master() {
    let commands =
        fix_commands(34, |observed| observed.cluster_state.as_mut().unwrap().restored = true);
    assert_eq!(commands[0], "quorate drift");
    assert!(commands[1].starts_with("quorate records confirm-restore --reason "));
}

#[test]
fn the_stray_copy_is_moved_and_never_the_real_manifest() {
    for name in [
        "/m/kube-scheduler.yaml.bak",
        "/m/kube-scheduler.bak",
        "/m/kube-scheduler",
        "/m/a.yaml",
        "/m/a",
    ] {
        let commands = fix_commands(34, |observed| {
            observed.host.live_manifests.insert(0, source(name, Component::Scheduler, "--v=1"))
        });
        assert_eq!(commands, [format!("mv --backup=numbered {name} /etc/kubernetes/")]);
    }
}

#[test]
fn a_crash_is_blamed_on_a_flag_only_if_the_error_names_it() {
    for (flag, last_error, edit) in [
        (
            "--tls-min-version=NoSuch",
            "unknown tls version \"NoSuch\"",
            Some("--remove-flag tls-min-version"),
        ),
        (
            "--feature-gates=A=true,Bad=true",
            "unrecognized feature gate: Bad",
            Some("--feature-gate Bad=null"),
        ),
        ("--kubeconfig=/etc/k.conf", "open /etc/k.conf: no such file", None),
        ("--v=loudly", "invalid argument \"loudly\"", Some("--set-flag v=2")),
        ("--v=2", "Flag --v has been deprecated", None),
    ] {
        let commands = fix_commands(34, |observed| {
            observed.host.live_manifests[3] = source("/m/s.yaml", Component::Scheduler, flag);
            observed.host.exit_reasons.insert(Component::Scheduler, last_error.into());
        });
        assert_eq!(
            commands,
            Vec::from_iter(
                edit.map(|edit| format!("quorate apply --component kube-scheduler {edit}"))
            )
        );
    }
}

/// The edits suggested for a crashing scheduler with `own` flags, given its peers' flags.
fn suggested_edits(own: &[&str], peers: Option<&[&str]>, last_error: &str) -> Vec<String> {
    let pod = |flags: &[&str]| {
        let command = [&["kube-scheduler"], flags].concat();
        let pod = serde_json::json!({"kind": "Pod", "spec": {"containers": [{"name": "c", "command": command}]}});
        Pod::parse(&pod.to_string()).unwrap()
    };
    let commands = fix_commands(34, |observed| {
        observed.host.live_manifests[3].pod = pod(own);
        observed.host.exit_reasons.insert(Component::Scheduler, last_error.into());
        observed.pods = peers.ok_or_else(String::new).and_then(|flags| {
            let mut pods = pods(|_| {})?;
            pods.mirrors.iter_mut().for_each(|view| view.mirror.pod = pod(flags));
            Ok(pods)
        });
    });
    commands
        .iter()
        .map(|command| command.replace("quorate apply --component kube-scheduler ", ""))
        .collect()
}

#[test]
fn a_mistyped_name_is_corrected_with_or_without_peers() {
    let (own, last_error) =
        (["--authorisation-mode=Node,RBAC"], "Error: unknown flag: --authorisation-mode");
    for peers in [Some(&["--authorization-mode=Node,RBAC"][..]), Some(&[]), None] {
        assert_eq!(
            suggested_edits(&own, peers, last_error),
            ["--remove-flag authorisation-mode --set-flag authorization-mode=Node,RBAC"]
        );
    }
    assert_eq!(
        suggested_edits(
            &["--event-tll=2h", "--secur-port=1"],
            Some(&["--event-ttl=1h", "--secure-port=1"]),
            "unknown flag: --event-tll"
        ),
        [
            "--remove-flag event-tll --set-flag event-ttl=2h --remove-flag secur-port --set-flag secure-port=1"
        ]
    );
    assert_eq!(
        suggested_edits(
            &["--feature-gates=kube:WatchLst=false"],
            Some(&["--feature-gates=WatchList=false"]),
            "unrecognized feature gate: WatchLst"
        ),
        ["--feature-gate WatchLst=null,WatchList=false"]
    );
}

#[test]
fn an_unknown_flag_is_removed_only_to_match_the_peers() {
    let cure = |peers| suggested_edits(&["--authz=RBAC"], peers, "Error: unknown flag: --authz");
    assert_eq!(cure(Some(&[])), ["--remove-flag authz"]);
    assert_eq!(
        cure(Some(&["--authorization-mode=RBAC"])),
        ["--remove-flag authz --set-flag authorization-mode=RBAC"]
    );
    assert!(cure(Some(&["--token=hunter2"])).is_empty());
    assert!(cure(None).is_empty());
    assert!(
        suggested_edits(&["--feature-gates=A=false"], None, "unrecognized feature gate: A")
            .is_empty()
    );
}

#[test]
fn a_malformed_argument_is_rewritten_as_the_intended_flag() {
    for (own, expected) in [
        (&["--event-ttl 2h"][..], Some("--set-flag event-ttl=2h")),
        (&["--profiling", "–event-ttl=2h"], Some("--set-flag event-ttl=2h")),
        (&["--event-ttl 2h", "--event-ttl=3h"], Some("--set-flag event-ttl=3h")),
        (&["--feature-gates=\"A=true\""], Some("--set-flag feature-gates=A=true")),
        (&["--a=1 - --b=2"], Some("--set-flag a=1 --set-flag b=2")),
        (&["--api-audiences a", "--api-audiences=b"], None),
        (&["--password hunter2"], None),
    ] {
        assert_eq!(
            suggested_edits(own, Some(&[]), "Error: unknown flag: --event-ttl 2h"),
            Vec::from_iter(expected)
        );
    }
}

#[test]
fn a_full_etcd_gets_a_larger_quota_unless_defragmenting_makes_room() {
    let full = |in_use| {
        fix_commands(34, |observed| {
            etcd(observed).alarms = Ok(vec!["NOSPACE".into()]);
            (status(observed).size, status(observed).in_use) = (100, in_use);
        })
    };
    assert!(full(95)[0].contains("etcd-quota --param bytes=2147483648 --break-glass"));
    assert_eq!(full(95)[1], "quorate etcd disarm");
    assert_eq!(full(10), ["quorate etcd defrag", "quorate etcd disarm"]);
    let outside_a_pod = |observed: &mut Observations| {
        etcd(observed).alarms = Ok(vec!["NOSPACE".into()]);
        etcd(observed).members.iter_mut().for_each(|view| view.quota = None);
        observed.host.live_manifests.remove(0);
    };
    assert!(fix_commands_on("kubespray", 34, outside_a_pod)[0].contains("etcd-quota"));
    assert_eq!(
        fix_commands_on("platform9", 34, outside_a_pod),
        ["quorate etcd defrag --compact", "quorate etcd disarm"]
    );
}

#[test]
fn certificates_are_renewed_and_an_abandoned_run_is_recovered() {
    assert_eq!(
        fix_commands(34, |observed| observed.host.certificates[0].expires = observed.at)[0],
        "kubeadm certs renew all"
    );
    let down = |observed: &mut Observations| {
        observed.host.certificates[0].expires = observed.at - jiff::SignedDuration::from_secs(1);
        observed.cluster_state = Err("no answer".into());
    };
    assert_eq!(fix_commands(34, down), ["quorate certs renew"]);
    assert_eq!(fix_commands(34, abandon_lock), ["quorate recover"]);
}
