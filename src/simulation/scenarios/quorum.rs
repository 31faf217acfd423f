//! Changes while other masters are down, or while etcd gives no lock.

use std::time::Duration;

use super::harness::*;

#[test]
fn three_etcd_changes_at_once_never_cost_quorum() {
    without_agents(Setup::KUBEADM, async || {
        let flag = Flag::good(Etcd);
        let two_down =
            ever(|world| world.masters.iter().filter(|it| !it.is_ready(Etcd)).count() > 1);
        for command in each(|host| host.start(format!("apply {flag} --yes"))) {
            command.ended().await.exits(0);
        }
        assert_eq!((flag.count(), two_down.get()), (3, false));
    });
}

#[test]
fn restarting_etcd_is_refused_while_a_member_is_off() {
    // On Platform9 every change restarts etcd.
    for (setup, component) in [(Setup::KUBEADM, Etcd), (Setup::PLATFORM9, ControllerManager)] {
        without_agents(setup, async || {
            let before = (M1.configuration(), M1.pids());
            M3.strike(Fault::PowerCut, FOR_EVER);
            assert!(until(30, |world| world.etcd_serves(0)).await);
            let refusal = M1
                .run(format!("apply {} --yes --allow-outage", Flag::good(component)))
                .await
                .exits(3);
            refusal
                .says("restarting etcd on m1 would leave 1 of 3 voters; quorum needs 2")
                .says("192.0.2.13");
            assert_eq!((M1.configuration(), M1.pids()), before);
            let status = M1.run("status").await.exits(0);
            let states =
                items(&status["masters"]).iter().map(|it| &it["components"]["etcd"]["state"]);
            assert_eq!(Vec::from_iter(states), ["up", "up", "down"]);
        });
    }
}

#[test]
fn a_rollback_that_began_without_etcd_spares_a_member_that_a_returning_quorum_needs() {
    for returns_after in 0..12 {
        without_agents(Setup::PLATFORM9, async || {
            let before = M1.configuration();
            M1.configure("timeouts: {verify: 30s, cluster: 3m}");
            let apply = format!("apply {} --yes", Flag::good(Scheduler));
            let run = M1.start_until_proof(apply, Scheduler).await;
            M2.strike(Fault::Partition, FOR_EVER);
            M3.strike(Fault::PowerCut, Duration::from_secs(100));
            run.prints("undo: ").await;
            tokio::time::sleep(Duration::from_secs(returns_after)).await;
            with(|world| world.end_faults(world.now() + FOR_EVER));
            run.ended().await.exits(5);
            assert_eq!(M1.configuration(), before);
        });
    }
}

#[test]
fn with_quorum_lost_the_first_repair_needs_break_glass_and_the_next_takes_the_lock() {
    without_agents(Setup::KUBEADM, async || {
        let broken = Flag::bad(Etcd, Defect::Crash);
        [M1, M2].into_iter().for_each(|host| broken.add_by_hand(host));
        assert!(until(90, |world| world.masters[..2].iter().all(|it| !it.is_ready(Etcd))).await);
        let repair = format!("apply --component etcd --remove-flag {} --yes", broken.name);
        M1.run(&repair).await.exits(3).says("--break-glass");

        with(|world| world.safety.is_overruled = true);
        let first =
            M1.run(format!("{repair} --break-glass --reason two~members~down")).await.exits(0);
        assert_eq!(first["breakGlass"], "two members down");
        with(|world| world.safety.is_overruled = false);
        // m2's own member is still down, so its lock goes through the others.
        assert_eq!(M2.run(&repair).await.exits(0)["breakGlass"], Value::Null);
        assert_eq!(M2.lock().await["overrides"][0]["reason"], "two members down");
        assert!(until(240, |world| world.all().all(|it| world.works(it, Apiserver))).await);
    });
}

#[test]
fn a_full_etcd_is_given_room_with_break_glass() {
    without_agents(Setup::KUBEADM, async || {
        let quota = "apply --component etcd --set-flag quota-backend-bytes=4000000000 --yes";
        M3.strike(Fault::FullEtcd, FOR_EVER);
        M3.run(quota).await.exits(3).says("NOSPACE");
        with(|world| world.safety.is_overruled = true);
        M3.run(format!("{quota} --break-glass --reason etcd~is~full")).await.exits(0);
        M3.run("etcd disarm --yes").await.exits(0);
        assert!(M3.is_lock_free().await && !with(|world| world.etcd().is_full));
    });
}

#[test]
fn etcd_is_left_alone_if_quorum_goes_while_its_apiserver_stops() {
    without_agents(Setup::KUBEADM, async || {
        let (before, flag) = (M1.manifest(Etcd), Flag::good(Etcd));
        let run = M1.start(format!("apply {flag} --yes"));
        run.prints("waiting for the old pod to end").await;
        M2.strike(Fault::PowerCut, std::time::Duration::from_secs(42));
        M3.strike(Fault::PowerCut, std::time::Duration::from_secs(32));
        let was_changed = ever(move |world| {
            let etcd = world.masters[0].processes.get(&Etcd);
            etcd.is_none_or(|it| it.argv.contains(&flag.argument()))
        });
        run.ended().await;
        assert_eq!((was_changed.get(), M1.manifest(Etcd)), (false, before));
    });
}
