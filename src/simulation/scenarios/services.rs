//! The components that systemd runs: the kubelet, and etcd where it has no pod.

use std::time::Duration;

use super::harness::*;
use crate::adapters::sim::Trigger;
use crate::adapters::sim::services::{CPU_STATE, ETCD_ENVIRONMENT, KUBELET_CONFIG};
use crate::change::Component::Kubelet;
use crate::simulation::rest::unrest;

const DROP_INS: &str = "/etc/kubernetes/kubelet.conf.d";
const FLAGS: &str = "/etc/default/kubelet";
const STATIC: &str = "--component kubelet --name static --set-config cpuManagerPolicy=static";

/// What a master's running kubelet has.
fn field(host: Host, name: &str) -> Value {
    with(|world| Some(world.masters[host.0].processes.get(&Kubelet)?.config[name].clone()))
        .unwrap_or_default()
}

fn kubelet_files(host: Host) -> (Vec<Option<String>>, bool) {
    ([KUBELET_CONFIG, FLAGS, CPU_STATE].map(|path| host.read(path)).into(), host.exists(DROP_INS))
}

fn pod_pids(host: Host) -> Vec<u32> {
    host.pids()[..Component::CONTROL_PLANE.len()].to_vec()
}

#[test]
fn max_pods_shows_in_every_node_and_a_revert_gives_the_first_bytes_back() {
    scenario(Setup::KUBEADM, async || {
        let (before, pods) = (each(kubelet_files), each(pod_pids));
        let capacity =
            || each(|host| with(|world| world.node(host.0)["status"]["capacity"]["pods"].clone()));
        let rollout = "rollout --yes --component kubelet --name pods --set-config maxPods=200";
        M1.run(rollout).await.exits(0);
        assert_eq!(capacity(), ["200"; 3]);
        assert_eq!(M2.read(KUBELET_CONFIG), before[1].0[0], "kubeadm would write this file anew");
        assert_eq!(M1.run(rollout).await.exits(0)["state"], "unchanged");
        M3.run("drift --all").await.exits(0);

        M1.run("rollout revert pods --yes").await.exits(0);
        assert_eq!(capacity(), ["110"; 3]);
        assert_eq!((each(kubelet_files), each(pod_pids)), (before, pods));
    });
}

#[test]
fn a_field_that_a_flag_overrides_is_changed_in_that_flag() {
    scenario(Setup::KUBEADM, async || {
        M1.write(FLAGS, "KUBELET_EXTRA_ARGS=\"--max-pods=50\"\n");
        M1.run("apply --yes --component kubelet --set-config maxPods=200").await.exits(0);
        assert_eq!(M1.read(FLAGS).unwrap(), "KUBELET_EXTRA_ARGS=\"--max-pods=200\"\n");
        assert_eq!((field(M1, "maxPods"), M1.exists(DROP_INS)), (json!(200), false));
    });
}

#[test]
fn a_misspelt_field_or_a_bad_value_is_refused_with_its_line_and_nothing_is_touched() {
    scenario(Setup::KUBEADM, async || {
        let before = (each(kubelet_files), each(Host::pids));
        let refused = async |field| {
            M1.run(format!("rollout --yes --component kubelet --set-config {field}")).await.exits(3)
        };
        refused("maxPod=200").await.says("Did you mean maxPods?").says("99-quorate.conf, line 4");
        refused("clusterDomain=rejected").await.says("invalid configuration");
        refused("staticPodPath=/elsewhere").await.says("would stop this master's control plane");
        assert_eq!((each(kubelet_files), each(Host::pids)), before);
    });
}

#[test]
fn a_password_is_written_only_to_a_file_that_is_private() {
    scenario(Setup::KUBEADM, async || {
        let edit = |more: Value| {
            let env = json!({"HTTPS_PROXY": "http://bob:hunter2@proxy"});
            M1.change_file(
                "proxy",
                json!([{"component": "kubelet", "env": env, "permissions": more}]),
            )
        };
        let public = edit(json!({FLAGS: {"mode": "0644"}}));
        M1.run(format!("apply --yes {public}")).await.exits(3).says("every user can read");
        let private = edit(json!({FLAGS: {"mode": "0600"}}));
        assert!(!M1.run(format!("apply --yes {private}")).await.exits(0).text.contains("hunter2"));
    });
}

#[test]
fn a_kubelet_that_dies_of_its_new_file_is_rolled_back_with_the_masters_before_it() {
    scenario(Setup::KUBEADM, async || {
        let (before, pods) = (each(kubelet_files), each(pod_pids));
        let ended = M1
            .run("rollout --yes --component kubelet --set-config clusterDomain=crash-on-m2")
            .await;
        ended.exits(5).says("m2");
        assert_eq!(each(|host| field(host, "clusterDomain")), [""; 3]);
        assert_eq!((each(kubelet_files), each(pod_pids), unrest()), (before, pods, None));
    });
}

#[test]
fn a_stage_after_the_kubelets_needs_the_lock_as_any_other_does() {
    without_agents(Setup::KUBEADM, async || {
        let flag = Flag::good(Scheduler);
        let edits = json!([{"component": "kubelet", "config": {"maxPods": 200}}, flag.edit()]);
        let line = format!("apply --yes {}", M1.change_file("both", edits));
        let run = M1.start_until_proof(line, Kubelet).await;
        run.pause_for(Duration::from_secs(60));
        eventually("a forced release", async || {
            M2.run("lock release --force --reason silent --yes").await.exit == 0
        })
        .await;
        run.prints("queueing again").await;
        assert!(!M1.manifest(Scheduler).contains(&flag.argument()));
    });
}

#[test]
fn the_static_cpu_policy_rolls_out_and_reverts_with_one_node_drained_at_a_time() {
    scenario(Setup::KUBEADM, async || {
        let before = each(kubelet_files);
        let stopped_undrained =
            ever(|world| world.masters.iter().any(|it| !it.is_ready(Kubelet) && !it.is_cordoned));
        let two_drained =
            ever(|world| world.masters.iter().filter(|it| it.is_cordoned).count() > 1);
        assert_eq!(
            M1.run(format!("plan {STATIC}")).await.exits(0).says(CPU_STATE)["disruption"],
            "drain-and-restart"
        );
        M1.run(format!("rollout --yes {STATIC}")).await.exits(0);
        assert_eq!(each(|host| field(host, "cpuManagerPolicy")), ["static"; 3]);
        M1.run("rollout revert static --yes").await.exits(0);
        assert_eq!((each(kubelet_files), unrest()), (before, None));
        assert!(!stopped_undrained.get() && !two_drained.get());
    });
}

#[test]
fn a_rollback_deletes_the_state_that_the_new_cpu_policy_has_written() {
    scenario(Setup::KUBEADM, async || {
        let before = kubelet_files(M1);
        M1.run(format!("apply --yes {STATIC} --set-config clusterDomain=crash")).await.exits(5);
        assert_eq!((kubelet_files(M1), unrest()), (before, None));
    });
}

#[test]
fn a_crash_or_a_power_cut_anywhere_in_a_change_of_a_service_leaves_it_old_or_new_and_running() {
    let quota = "--component etcd --set-flag quota-backend-bytes=4294967296";
    let cases = [
        (STATIC, Fault::Crash),
        (STATIC, Fault::PowerCut),
        (quota, Fault::Crash),
        (quota, Fault::PowerCut),
    ];
    for (offset, (change, fault)) in cases.into_iter().enumerate() {
        let (mut calls, mut has_struck) = (offset as u64 * 5, true);
        while has_struck {
            scenario(Setup::ETCD_SERVICE, async || {
                let (at, lasts) = (FOR_EVER, Duration::from_secs(5));
                with(|world| {
                    world.triggers.push(Trigger { fault, calls, at, master: None, lasts })
                });
                M1.start(format!("apply --yes {change}")).output().await;
                has_struck = with(|world| world.triggers.pop().is_none());
                eventually("rest", async || {
                    with(|it| !it.has_faults()) && unrest().is_none() && M1.works(Kubelet)
                })
                .await;
                let has_quota = M1.variable(Etcd, "ETCD_QUOTA_BACKEND_BYTES").is_some();
                let is_static = field(M1, "cpuManagerPolicy") == "static";
                assert_eq!(
                    has_quota,
                    M1.read(ETCD_ENVIRONMENT).unwrap().contains("QUOTA"),
                    "{calls}"
                );
                assert_eq!(is_static, M1.exists(DROP_INS), "{calls}");
                assert!(has_struck || has_quota || is_static);
            });
            calls += 23;
        }
    }
}

#[test]
fn a_kubelet_setting_that_is_edited_away_is_reported_and_put_back() {
    scenario(Setup::KUBEADM, async || {
        M1.run("rollout --yes --component kubelet --set-config maxPods=200").await.exits(0);
        M2.write(FLAGS, "KUBELET_EXTRA_ARGS=\n");
        M2.run("drift").await.exits(3).says("maxPods of kubelet is unset and should be 200");
        M1.run("sync --yes").await.exits(0);
        M2.run("drift").await.exits(0);
        assert_eq!(field(M2, "maxPods"), 200);
    });
}

#[test]
fn an_etcd_quota_goes_into_the_environment_file_and_etcd_never_loses_its_quorum() {
    scenario(Setup::ETCD_SERVICE, async || {
        let before = each(|host| host.read(ETCD_ENVIRONMENT).unwrap());
        let lost_quorum = ever(|world| !world.all().any(|member| world.etcd_serves(member)));
        let done = M1.run("rollout --yes --recipe etcd-quota").await.exits(0);
        assert_eq!(done.states(), ["changed"; 3]);
        for host in all() {
            assert_eq!(host.variable(Etcd, "ETCD_QUOTA_BACKEND_BYTES").unwrap(), "8589934592");
            assert_eq!(
                host.read(ETCD_ENVIRONMENT).unwrap(),
                format!("{}ETCD_QUOTA_BACKEND_BYTES=8589934592\n", before[host.0])
            );
        }
        M1.run("rollout revert etcd-quota --yes").await.exits(0);
        assert_eq!(each(|host| host.read(ETCD_ENVIRONMENT).unwrap()), before);
        assert!(!lost_quorum.get());
    });
}

#[test]
fn a_value_that_kills_etcd_is_rolled_back_on_one_member_and_reaches_no_other() {
    scenario(Setup::ETCD_SERVICE, async || {
        let before = each(|host| host.read(ETCD_ENVIRONMENT));
        let ended =
            M1.run(format!("rollout --yes {}", Flag::bad(Etcd, Defect::Crash))).await.exits(5);
        assert_eq!(ended.states(), ["rolled-back", "unchanged", "unchanged"]);
        assert_eq!((each(|host| host.read(ETCD_ENVIRONMENT)), unrest()), (before, None));
    });
}

#[test]
fn platform9_refuses_what_nodelet_would_write_anew() {
    scenario(Setup::PLATFORM9, async || {
        for change in ["--recipe etcd-quota", "--component kubelet --set-config maxPods=200"] {
            M1.run(format!("apply --yes {change}")).await.exits(3).says("no edit would last");
        }
    });
}
