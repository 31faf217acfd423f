//! A member that rejoins a cluster with quorum, and one that is removed.

use std::time::Duration;

use super::*;

#[test]
fn a_wiped_member_rejoins_under_the_lock_while_the_others_serve() {
    for setup in [Setup::KUBEADM, Setup::ETCD_SERVICE] {
        scenario(setup, async || {
            assert_eq!(M2.run(REJOIN).await.exits(0)["changed"], false);
            with(|world| world.etcd_mut().leader = Some(M1.0));
            M2.wipe();
            let lost_quorum = ever(|world| !world.etcd_serves(M1.0));
            let unlocked = ever(|world| {
                world.etcd().members.iter().any(|it| it.is_learner) && world.lock_holder().is_none()
            });
            M1.run("doctor").await.says("quorate etcd rejoin").says("quorate etcd remove m2");
            assert_eq!(M2.run(REJOIN).await.exits(0)["changed"], true);
            require_whole().await;
            assert!(!lost_quorum.get() && !unlocked.get());
            M1.run(format!("rollout {} --yes", Flag::good(Etcd))).await.exits(0);
        });
    }
}

#[test]
fn of_members_that_serve_only_the_one_with_other_data_is_replaced() {
    scenario(Setup::KUBEADM, async || {
        with(|world| world.etcd_mut().members[M3.0].is_corrupt = true);
        let old = M3.database();
        assert_eq!(M1.run(REJOIN).await.exits(0)["changed"], false);
        M3.run(REJOIN).await.exits(0).says("old data is in /var/lib/etcd/member.old-");
        require_whole().await;
        assert_eq!(M3.old_data(), [old]);
    });
}

#[test]
fn a_member_that_has_started_an_empty_cluster_of_its_own_joins_the_real_one() {
    scenario(Setup::KUBEADM, async || {
        remembered().await;
        put(BEFORE);
        M1.strike(Fault::Partition, Duration::from_secs(20));
        M1.wipe();
        assert!(until(30, |world| world.etcds.len() == 2 && !world.has_faults()).await);
        M1.run(REJOIN).await.exits(0);
        require_whole().await;
        assert!(has(BEFORE) && with(|world| world.etcd_member(M1.0).unwrap().0 == 0));
    });
}

#[test]
fn a_rejoin_touches_nothing_without_quorum_or_the_lock() {
    scenario(Setup::KUBEADM, async || {
        let (before, data) = (M1.configuration(), M1.database());
        with(|world| world.etcd_mut().members[M1.0].is_corrupt = true);
        with(|world| world.put_key(LOCK, Some(b"somebody's")));
        M1.run("etcd rejoin --yes --wait 10s").await.exits(4).says("cannot be trusted");
        M1.strike(Fault::Partition, FOR_EVER);
        M1.run("etcd rejoin --yes --wait 20s").await.exits(4).says("etcd has no quorum");
        assert_eq!((M1.configuration(), M1.database()), (before, data));
        assert!(!M1.exists(&format!("{STATE}/etcd/recovery.json")));
    });
}

#[test]
fn two_lost_members_of_five_rejoin_after_one_is_removed() {
    scenario(Setup { masters: 5, ..Setup::KUBEADM }, async || {
        remembered().await;
        [M2, M3].into_iter().for_each(Host::wipe);
        M2.run(REJOIN).await.exits(3).says("quorate etcd remove m3");
        M1.run("etcd remove m4 --yes").await.exits(3).says("still answers");
        M1.run("etcd remove m33 --yes").await.exits(2).says("it has m1 (192.0.2.11)");
        for changed in [true, false] {
            assert_eq!(M1.run("etcd remove m3 --yes").await.exits(0)["changed"], changed);
        }
        for host in [M2, M3] {
            host.run(REJOIN).await.exits(0);
        }
        require_whole().await;
    });
}

#[test]
fn an_interrupted_rejoin_keeps_the_lock_and_blocks_runs_until_it_is_finished() {
    scenario(Setup::KUBEADM, async || {
        M2.wipe();
        let rejoin = M2.start(REJOIN);
        rejoin.prints("remove it, and add it").await;
        rejoin.kill();
        M1.run(format!("apply {} --yes --lock-wait 20s", Flag::good(Scheduler)))
            .await
            .exits(4)
            .says("Run `quorate recover` on m2");
        M2.run("status").await.says("To finish, run `quorate etcd rejoin`");
        M2.run("doctor").await.says("etcd-recovery");
        M2.run("recover --yes").await.exits(0);
        require_whole().await;
    });
}

#[test]
fn a_member_that_was_only_cut_off_is_left_alone_once_it_serves_again() {
    scenario(Setup::KUBEADM, async || {
        let (before, data) = (M1.configuration(), M1.database());
        M1.strike(Fault::Partition, Duration::from_secs(40));
        assert_eq!(M1.run(REJOIN).await.exits(0).says("etcd has no quorum")["changed"], false);
        require_whole().await;
        assert_eq!((M1.configuration(), M1.database()), (before, data));
    });
}

#[test]
fn a_founder_that_remembers_only_its_own_empty_cluster_joins_the_real_one() {
    scenario(Setup::KUBEADM, async || {
        put(BEFORE);
        M1.strike(Fault::Partition, Duration::from_secs(40));
        M1.forget_all();
        M1.found_alone();
        remembered().await;
        assert!(until(60, |world| !world.has_faults()).await);
        assert_eq!(M1.run(format!("{REJOIN} --peer 192.0.2.12")).await.exits(0)["changed"], true);
        require_whole().await;
        assert!(has(BEFORE) && with(|world| world.etcd_member(M1.0).unwrap().0 == 0));
    });
}

#[test]
fn a_removal_that_was_killed_is_not_finished_under_another_name() {
    scenario(Setup::KUBEADM, async || {
        with(|world| world.power_off(M3.0, false, FOR_EVER));
        with(|world| world.put_key(LOCK, Some(b"somebody's")));
        let removal = M1.start("etcd remove m3 --yes");
        removal.prints("cannot be trusted").await;
        removal.kill();
        with(|world| world.put_key(LOCK, None));
        M1.run("etcd remove m33 --yes").await.exits(3).says("run `quorate etcd remove m3`");
        M1.run("recover --yes").await.exits(0);
        assert_eq!(with(|world| world.etcd().members.len()), 2);
    });
}
