//! Each fault, and the commands that it leads to.

use super::*;
use crate::health::exam::tests::{abandon_lock, etcd, healthy, source, status};
use crate::profile::built_in;

/// The commands for a cluster of one minor version, with one stuck CronJob or with another fault.
fn cure(minor: u64, fault: impl FnOnce(&mut Observations)) -> Vec<String> {
    let mut seen = healthy();
    fault(&mut seen);
    let stuck =
        [StuckJob { namespace: "a".into(), name: "b".into(), since: seen.at, deadline: 200 }];
    let profile = &built_in("kubeadm");
    let version = Some(semver::Version::new(1, minor, 0));
    let faults = Patient { seen: &seen, profile, version, stuck: &stuck }.faults();
    faults.into_iter().flat_map(|fault| fault.cure).map(|step| step.command).collect()
}

#[test]
fn the_cure_for_a_stuck_cron_job_depends_on_the_version() {
    assert_eq!(cure(20, |_| {}), ["quorate apply --recipe cronjob-controller-v2"]);
    assert_eq!(
        cure(19, |_| {}),
        [r#"kubectl -n a patch cronjob b -p '{"spec":{"startingDeadlineSeconds":200}}'"#]
    );
    assert!(cure(21, |_| {}).is_empty());
    let gate = |on| {
        move |seen: &mut Observations| {
            seen.host.live[2] = source(
                "/m/c.yaml",
                Component::ControllerManager,
                &format!("--feature-gates={GATE}={on}"),
            )
        }
    };
    assert!(cure(20, gate(true)).is_empty());
    assert!(cure(21, gate(false))[0].ends_with("V2=true"));
}

#[test]
fn the_copy_is_moved_and_never_the_manifest() {
    for name in [
        "/m/kube-scheduler.yaml.bak",
        "/m/kube-scheduler.bak",
        "/m/kube-scheduler",
        "/m/a.yaml",
        "/m/a",
    ] {
        let commands =
            cure(34, |seen| seen.host.live.insert(0, source(name, Component::Scheduler, "--v=1")));
        assert_eq!(commands, [format!("mv --backup=numbered {name} /etc/kubernetes/")]);
    }
}

#[test]
fn a_crash_is_blamed_on_a_flag_only_if_the_error_names_it() {
    for (flag, words, edit) in [
        ("--profilin=false", "Error: unknown flag: --profilin", Some("--remove-flag profilin")),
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
        let commands = cure(34, |seen| {
            seen.host.live[3] = source("/m/s.yaml", Component::Scheduler, flag);
            seen.host.last_words.insert(Component::Scheduler, words.into());
        });
        assert_eq!(
            commands,
            Vec::from_iter(
                edit.map(|edit| format!("quorate apply --component kube-scheduler {edit}"))
            )
        );
    }
}

#[test]
fn a_full_etcd_gets_a_larger_quota_unless_defragmenting_makes_room() {
    let full = |in_use| {
        cure(34, |seen| {
            etcd(seen).alarms = Ok(vec!["NOSPACE".into()]);
            (status(seen).size, status(seen).in_use) = (100, in_use);
        })
    };
    assert!(full(95)[0].contains("etcd-quota --param bytes=2147483648 --break-glass"));
    assert_eq!(full(95)[1], "quorate etcd disarm");
    assert_eq!(full(10), ["quorate etcd defrag", "quorate etcd disarm"]);
    let outside_a_pod_with_no_metrics = cure(34, |seen| {
        etcd(seen).alarms = Ok(vec!["NOSPACE".into()]);
        etcd(seen).members.iter_mut().for_each(|view| view.quota = None);
        seen.host.live.remove(0);
    });
    assert_eq!(
        outside_a_pod_with_no_metrics,
        ["quorate etcd defrag --compact", "quorate etcd disarm"]
    );
}

#[test]
fn certificates_are_renewed_and_an_abandoned_run_is_recovered() {
    assert_eq!(
        cure(34, |seen| seen.host.certificates[0].expires = seen.at)[0],
        "kubeadm certs renew all"
    );
    assert_eq!(cure(34, abandon_lock), ["quorate recover"]);
}
