//! Runs that are cut short.

use std::time::Duration;

use super::harness::*;
use crate::adapters::sim::Trigger;
use crate::simulation::rest::unrest;

async fn start_applying(host: Host, flag: &Flag) -> Command {
    host.start_until_proof(format!("apply {flag} --yes"), flag.component).await
}

#[test]
fn after_a_kill_the_others_stay_out_until_recovery() {
    without_agents(Setup::KUBEADM, async || {
        let flag = Flag::good(ControllerManager);
        start_applying(M1, &flag).await.kill();
        eventually("the holder's lease to expire", async || {
            M2.lock().await["holder"]["alive"] == false
        })
        .await;
        for host in [M2, M3] {
            let before = host.configuration();
            let refusal = host.run(format!("apply {flag} --yes --lock-wait 2s")).await.exits(4);
            refusal
                .says("m1 holds the lock")
                .says("its process is gone")
                .says("`quorate recover` on m1");
            assert_eq!(host.configuration(), before);
        }
        assert_eq!(M1.run("status").await.exits(0)["openRun"]["outcome"], "interrupted");
        M1.run("recover --yes").await.exits(0);
        assert!(flag.runs_on(M1) && M2.is_lock_free().await);
    });
}

#[test]
fn doctor_names_the_command_that_ends_an_abandoned_run() {
    without_agents(Setup::KUBEADM, async || {
        start_applying(M1, &Flag::good(Scheduler)).await.kill();
        let find = async || {
            let report = M2.run("doctor").await.exits(0);
            items(&report["faults"]).iter().find(|it| it["name"] == "abandoned-lock").cloned()
        };
        let step = wait_for("the fault", find).await["cure"][0].take();
        let health = M2.run("health").await.exits(3);
        assert!(
            items(&health["checks"])
                .iter()
                .any(|it| it["name"] == "lock" && it["verdict"] == "fail")
        );
        let command = step["command"].as_str().unwrap().strip_prefix("quorate ").unwrap();
        Host::named(&step["on"]).run(format!("{command} --yes")).await.exits(0);
        assert_eq!(find().await, None);
    });
}

#[test]
fn the_next_change_first_finishes_a_run_that_lost_power() {
    without_agents(Setup::KUBEADM, async || {
        let (first, second) = (Flag::good(ControllerManager), Flag::good(Scheduler));
        start_applying(M2, &first).await;
        M2.strike(Fault::PowerCut, Duration::from_secs(5));
        assert!(until(60, |world| world.masters[1].is_up).await);
        M2.run(format!("apply {second} --yes")).await.exits(0);
        assert!(first.runs_on(M2) && second.runs_on(M2));
        assert_eq!(column(&M2.runs().await.into(), "outcome"), ["applied"; 2]);
    });
}

#[test]
fn after_a_boot_the_host_agents_bring_the_node_up_before_they_are_stopped() {
    scenario(Setup::PLATFORM9, async || {
        M2.strike(Fault::PowerCut, Duration::from_secs(30));
        assert!(until(60, |world| world.masters[1].is_up).await);
        with(|world| world.delay_services(1, Duration::from_secs(20)));
        let command = M2.start(format!("apply {} --yes", Flag::good(Scheduler)));
        command.prints("drain the node").await;
        assert!(with(|world| world.works(1, Apiserver)));
        command.ended().await.exits(0);
    });
}

#[test]
fn the_wait_for_the_host_agents_first_report_can_be_interrupted() {
    scenario(Setup::PLATFORM9, async || {
        M2.strike(Fault::PowerCut, Duration::from_secs(30));
        assert!(until(60, |world| world.masters[1].is_up).await);
        with(|world| world.delay_services(1, FOR_EVER));
        let command = M2.start(format!("apply {} --yes", Flag::good(Scheduler)));
        command.prints("shows no status check").await;
        command.interrupt();
        assert!(until(10, |_| command.has_ended()).await);
        assert_eq!(command.ended().await["outcome"], "cancelled");
        assert!(M1.is_lock_free().await);
    });
}

#[test]
fn a_run_that_is_killed_between_its_stages_is_finished_by_recover() {
    without_agents(Setup::KUBEADM, async || {
        let first = Flag::good(Apiserver);
        let second = json!({"component": "kube-controller-manager", "restart": true, "env": {"A": "second"}});
        let change = M2.change_file("two", json!([first.edit(), second]));
        M2.start_until_proof(format!("apply {change} --yes"), Apiserver).await.kill();
        assert!(!M2.manifest(ControllerManager).contains("second"));

        assert_eq!(M2.run("recover --yes").await.exits(0)["outcome"], "applied");
        assert!(first.runs_on(M2) && M2.is_lock_free().await);
        assert!(with(
            |world| world.masters[1].processes[&ControllerManager].environment["A"] == "second"
        ));
    });
}

#[test]
fn a_holder_that_is_forced_out_counts_as_down_and_queues_again_before_it_undoes() {
    without_agents(Setup::KUBEADM, async || {
        let (flag, before) = (Flag::good(Scheduler), M1.configuration());
        start_applying(M1, &flag).await.kill();
        eventually("the new scheduler", async || {
            flag.runs_on(M1) && with(|it| it.works(0, Scheduler))
        })
        .await;
        M2.run("lock release --force --reason m1~is~silent --yes").await.exits(0);
        M2.run(format!("apply {} --yes", Flag::good(Etcd))).await.exits(3).says("counted as down");

        let holder = start_applying(M3, &Flag::good(Scheduler)).await;
        holder.pause_for(Duration::from_secs(8));
        let undo = M1.start("recover --undo --yes");
        undo.prints("m3 holds the lock").await;
        assert!(M1.manifest(Scheduler).contains(&flag.argument()));
        holder.ended().await.exits(0);
        undo.ended().await.exits(0);

        assert_eq!(M1.configuration(), before);
        let lock = M2.lock().await;
        assert_eq!((&lock["state"], &lock["countedDown"]), (&json!("free"), &json!([])));
        let forced = items(&lock["overrides"]).last().unwrap();
        assert_eq!([&forced["by"], &forced["reason"]], ["operator@m2", "m1 is silent"]);
    });
}

#[test]
fn a_replayed_lock_record_is_not_believed() {
    without_agents(Setup::KUBEADM, async || {
        let run = start_applying(M1, &Flag::good(Scheduler)).await;
        assert_eq!(with(|world| world.lock_holder()).unwrap(), "m1");
        let record = with(|world| world.etcd().keys[LOCK.as_bytes()].value.clone());
        run.ended().await.exits(0);

        with(|world| world.put_key(LOCK, Some(&record)));
        assert_eq!(M2.lock().await["state"], "unreadable");
        M2.run(format!("apply {} --yes --lock-wait 1s", Flag::good(Scheduler))).await.exits(4);
        M2.run("lock release --force --reason replayed --yes").await.exits(0);
        assert!(M2.is_lock_free().await);
        assert_eq!(M2.lock().await["countedDown"], json!([]));
    });
}

#[test]
fn a_manifest_that_is_set_aside_comes_back_even_if_no_journal_can_be_read() {
    without_agents(Setup::KUBEADM, async || {
        let (before, text) = (M3.configuration(), M3.manifest(Scheduler));
        let run = M3.start(format!("apply {} --yes", Flag::good(Scheduler)));
        eventually("the manifest to be set aside", async || M3.manifest(Scheduler).is_empty())
            .await;
        run.kill();
        let path =
            format!("{STATE}/runs/{}/journal.jsonl", M3.runs().await[0]["run"].as_str().unwrap());
        let journal = M3.read(&path).unwrap();
        M3.write(&path, "{}\n");
        M3.run("recover --yes").await.exits(6).says("damaged");
        assert_eq!(M3.manifest(Scheduler), text);

        M3.write(&path, &journal);
        M3.run("recover --undo --yes").await.exits(0);
        assert_eq!(M3.configuration(), before);
    });
}

#[test]
fn a_defragmentation_holds_the_lock_and_recovery_frees_it_after_a_kill() {
    without_agents(Setup::KUBEADM, async || {
        let run = M1.start("etcd defrag --yes");
        eventually("a member", async || M1.lock().await["holder"]["step"] == "defragment m1").await;
        run.kill();
        M2.run(format!("apply {} --yes --lock-wait 1s", Flag::good(Scheduler))).await.exits(4);
        M1.run("recover --yes").await.exits(0).says("whatever it had done stays");
        assert!(M1.is_lock_free().await);
        M1.run("etcd defrag --yes").await.exits(0);
        assert!(M1.is_lock_free().await);
    });
}

#[test]
fn a_defragmentation_without_the_lock_stops_once_other_masters_can_take_it() {
    without_agents(Setup::KUBEADM, async || {
        M1.strike(Fault::FullEtcd, FOR_EVER);
        let run = M1.start("etcd defrag --yes");
        run.prints("defragmenting m1").await;
        M2.run("etcd disarm --yes").await.exits(0);
        run.ended().await.exits(3).says("alarm was cleared");
    });
}

#[test]
fn a_power_cut_in_a_change_of_permissions_leaves_a_platform9_master_to_start_itself() {
    let (mut calls, mut has_struck) = (0, true);
    while has_struck {
        scenario(Setup::PLATFORM9, async || {
            M1.write("/etc/kubernetes/key", "");
            let permissions = json!({"/etc/kubernetes/key": {"mode": "0400"}});
            let change = M1.change_file(
                "private",
                json!([{"component": "kube-apiserver", "permissions": permissions}]),
            );
            let (fault, at, lasts) = (Fault::PowerCut, FOR_EVER, Duration::from_secs(5));
            with(|world| world.triggers.push(Trigger { fault, calls, at, master: None, lasts }));
            let (pids, run) = (M1.pids(), M1.start(format!("apply --yes {change}")));
            let output = run.output().await;
            has_struck = with(|world| world.triggers.pop().is_none());
            eventually("rest", async || with(|it| !it.has_faults()) && unrest().is_none()).await;
            assert!(M1.works(Apiserver), "{calls}");
            if !has_struck {
                output.unwrap().exits(0);
                assert_eq!(M1.pids(), pids);
            }
        });
        calls += 23;
    }
}
