use std::time::Duration;

use super::harness::*;

async fn assert_needs_a_person(host: Host) {
    let holder = M3.lock().await["holder"].take();
    assert_eq!(Host::named(&holder["node"]), host);
    assert_eq!([&holder["needsPerson"], &holder["alive"]], [true, false]);
    let other = format!("apply {} --yes --lock-wait 1s", Flag::good(ControllerManager));
    M3.run(other).await.exits(4).says("needs a person");
}

/// Somebody adds a comment to the manifest while a bad change is being proven. Returns their text.
async fn fail_under_another_edit(host: Host, flag: &Flag) -> String {
    let run = host.start_until_proof(format!("apply {flag} --yes"), Scheduler).await;
    let theirs = format!("# somebody's note\n{}", host.manifest(Scheduler));
    host.set_manifest(Scheduler, &theirs);
    run.ended().await.exits(6).says("someone else edited");
    theirs
}

#[test]
fn a_failed_rollback_keeps_the_lock_until_recover_ends_the_run() {
    without_agents(Setup::KUBEADM, async || {
        let before = M1.configuration();
        with(|world| world.masters[0].kubelet.broken = Some(Scheduler));
        let result = M1.run(format!("apply {} --yes", Flag::good(Scheduler))).await.exits(6);
        assert!(contains(&result["rollbackFailure"], "it cannot start"));
        assert_needs_a_person(M1).await;

        with(|world| world.masters[0].kubelet.broken = None);
        assert_eq!(M1.run("recover --yes").await.exits(0)["outcome"], "rolled-back");
        assert_eq!(M1.configuration(), before);
        assert!(M1.is_lock_free().await);
        assert_eq!(M1.lock().await["overrides"], json!([]));
    });
}

#[test]
fn someone_elses_edit_is_kept_and_a_corrective_change_inherits_the_lock() {
    without_agents(Setup::KUBEADM, async || {
        let flag = Flag::bad(Scheduler, Defect::Crash);
        let theirs = fail_under_another_edit(M2, &flag).await;
        assert_eq!(M2.manifest(Scheduler), theirs);

        let unreviewed =
            format!("apply {} --yes --expect {}", Flag::good(Scheduler), "0".repeat(32));
        M2.run(unreviewed).await.exits(3);
        assert_needs_a_person(M2).await;
        M2.run(format!("apply --component kube-scheduler --remove-flag {} --yes", flag.name))
            .await
            .exits(0);
        assert!(M2.is_lock_free().await);
        assert_eq!(column(&M2.runs().await.into(), "outcome"), ["superseded", "applied"]);
    });
}

#[test]
fn a_manifest_that_was_repaired_by_hand_is_accepted_by_recover() {
    without_agents(Setup::KUBEADM, async || {
        let repaired =
            M1.manifest(Scheduler).replace("metadata:\n", "metadata:\n  labels: {mine: too}\n");
        fail_under_another_edit(M1, &Flag::bad(Scheduler, Defect::Crash)).await;
        M1.set_manifest(Scheduler, &repaired);
        assert!(until(90, |world| world.works(0, Scheduler)).await);
        M1.run("recover --yes").await.exits(0);
        assert_eq!(M1.manifest(Scheduler), repaired);
    });
}

#[test]
fn the_lock_is_kept_until_another_component_that_went_down_meanwhile_works_again() {
    without_agents(Setup::KUBEADM, async || {
        let run =
            M3.start_until_proof(format!("apply {} --yes", Flag::good(Scheduler)), Scheduler).await;
        let set = |defect| {
            with(|world| {
                world.masters[2].processes.get_mut(&ControllerManager).unwrap().defect = defect
            })
        };
        set(Some(Defect::Hang));
        run.prints("kube-controller-manager: ").await;
        assert_eq!(M1.lock().await["holder"]["node"], "m3");
        set(None);
        run.ended().await.exits(0);
    });
}

#[test]
fn several_components_restart_in_order_and_a_late_failure_undoes_them_all() {
    without_agents(Setup::KUBEADM, async || {
        let (before, etcd) = (M1.configuration(), Flag::good(Etcd));
        let edits =
            [Flag::bad(Scheduler, Defect::Crash).edit(), Flag::good(Apiserver).edit(), etcd.edit()];
        let old_apiserver = M1.pids()[Apiserver as usize];
        let run = M1.start(format!("apply {} --yes", M1.change_file("three", json!(edits))));
        eventually("the new etcd", async || etcd.runs_on(M1) && with(|world| world.works(0, Etcd)))
            .await;
        assert_eq!(M1.pids()[Apiserver as usize], old_apiserver);

        let result = run.ended().await.exits(5);
        assert!(contains(&result["failure"], "kube-scheduler exited: "));
        assert_eq!(M1.configuration(), before);
        let history = M1.run(format!("history {}", result["run"].as_str().unwrap())).await;
        let proofs = items(&history["steps"]).iter().filter(|step| step["step"] == "verify");
        assert_eq!(
            Vec::from_iter(proofs.map(|step| step["failure"].is_null())),
            [true, true, false]
        );
    });
}

#[test]
fn a_health_gate_that_blocks_after_a_change_has_it_rolled_back() {
    without_agents(Setup::KUBEADM, async || {
        let flag = Flag::good(Scheduler);
        M1.configure("gates: {node: warn}");
        let run = M1.start_until_proof(format!("apply {flag} --yes"), Scheduler).await;
        with(|world| world.masters[2].is_cordoned = true);
        run.ended().await.exits(5).says("node on m3: it is cordoned");
        assert!(!flag.runs_on(M1));
    });
}

#[test]
fn a_slow_component_is_waited_for() {
    without_agents(Setup::KUBEADM, async || {
        let flag = Flag::good(Apiserver);
        M1.strike(Fault::SlowKubelet, Duration::from_secs(40));
        M1.run(format!("apply {flag} --yes")).await.exits(0);
        assert!(flag.runs_on(M1));
    });
}

#[test]
fn a_log_from_before_the_clock_was_set_back_is_not_taken_for_a_crash() {
    without_agents(Setup::KUBEADM, async || {
        let set_clock =
            |hours| with(|it| it.masters[0].skew = jiff::SignedDuration::from_hours(hours));
        let run = M1.start(format!("apply {} --name own --yes", Flag::good(Scheduler)));
        set_clock(1);
        run.prints("waiting for the old pod to end").await;
        eventually("the old scheduler to end", async || !M1.works(Scheduler)).await;
        set_clock(0);
        run.ended().await.exits(0);
        M1.run("revert own --yes").await.exits(0);
    });
}
