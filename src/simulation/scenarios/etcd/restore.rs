//! A restore on one master, and a rejoin on each of the others.

use std::time::Duration;

use tokio::time::sleep;

use super::*;

async fn all_succeed(commands: impl IntoIterator<Item = Command>) {
    for command in commands {
        command.ended().await.exits(0);
    }
}

#[test]
fn a_survivor_brings_back_every_write_once_the_others_have_stopped() {
    scenario(Setup::KUBEADM, async || {
        put(BEFORE);
        M1.run(FROM_MEMBER).await.exits(3).says("etcd has quorum");
        [M2, M3].into_iter().for_each(Host::wipe);
        let (old, revision) = (M1.database(), with(|world| world.etcd().revision));
        M2.run(FROM_MEMBER).await.exits(3).says("no data to restore from");
        let first = M2.start(REJOIN);
        first
            .prints("etcd has no quorum; waiting for its members, or for `quorate etcd restore`")
            .await;
        let restore = M1.start(FROM_MEMBER);
        restore.prints("waiting for `quorate etcd rejoin` on m3 (192.0.2.13)\n").await;
        first.prints("waiting for the restore on m1").await;
        assert!(!until(30, |world| world.etcd().is_restored).await);
        all_succeed([M3.start(REJOIN), restore, first]).await;
        require_whole().await;
        assert!(has(BEFORE) && with(|world| world.etcd().revision) > revision + 1_000_000_000);
        assert_eq!(M1.old_data(), [old]);
        assert_eq!(M1.run(FROM_MEMBER).await.exits(0)["changed"], false);
    });
}

#[test]
fn a_backup_from_the_middle_of_a_rollout_comes_back_without_its_lock_or_its_rollout() {
    scenario(Setup::KUBEADM, async || {
        remembered().await;
        let flag = Flag::good(Apiserver);
        let rollout = M1.start(format!("rollout {flag} --yes"));
        assert!(until(120, |world| world.lock_holder().is_some()).await);
        put(BEFORE);
        let id = M1.back_up().await;
        put(AFTER);
        rollout.ended().await.exits(0);
        M1.run(format!(
            "rollout revert {} --yes",
            M1.run("rollout status").await["change"].as_str().unwrap()
        ))
        .await
        .exits(0);

        all().for_each(Host::wipe);
        assert!(until(120, |world| world.all().all(|it| world.etcd_serves(it))).await);
        let rejoins = [M2, M3].map(|host| host.start(REJOIN));
        rejoins[1].prints("etcd has started again without this cluster's data").await;
        all_succeed([M1.start(format!("etcd restore {id} --yes"))].into_iter().chain(rejoins))
            .await;
        require_whole().await;
        assert!(has(BEFORE) && !has(AFTER));
        sleep(Duration::from_secs(60)).await;
        assert_eq!(
            (M1.run("rollout status").await["state"].clone(), flag.count()),
            ("abandoned".into(), 0)
        );
        M2.run(format!("rollout {} --yes", Flag::good(Scheduler))).await.exits(0);
    });
}

#[test]
fn fenced_members_that_return_with_a_quorum_of_their_own_stop_themselves() {
    for setup in [Setup::KUBEADM, Setup::ETCD_SERVICE] {
        scenario(setup, async || {
            remembered().await;
            with(|world| {
                world.safety.fenced = [M2.0, M3.0].into();
                [M2, M3].iter().for_each(|host| {
                    world.power_off(host.0, false, world.now() + Duration::from_secs(150))
                });
            });
            let old = M2.database();
            M1.run(format!("{FROM_MEMBER} --fenced m2,192.0.2.13"))
                .await
                .exits(0)
                .says("no client can reach: m2");
            put(AFTER);
            eventually("both to stop", async || {
                [M2, M3].iter().all(|it| it.exists(&format!("{STATE}/etcd/recovery.json")))
            })
            .await;
            sleep(Duration::from_secs(30)).await;
            with(|world| world.safety.fenced.clear());
            M2.strike(Fault::PowerCut, Duration::from_secs(1));
            sleep(Duration::from_secs(60)).await;
            assert!(
                [M2, M3]
                    .iter()
                    .all(|it| it.arguments(Etcd).is_empty() && it.arguments(Apiserver).is_empty())
            );
            M2.run("doctor").await.says("because etcd was restored on m1");
            all_succeed([M2, M3].map(|host| host.start(REJOIN))).await;
            require_whole().await;
            assert!(has(AFTER) && M2.old_data() == [old]);
        });
    }
}

#[test]
fn fenced_members_that_cannot_reach_the_restored_one_are_not_said_to_be_in_good_order() {
    scenario(Setup::KUBEADM, async || {
        remembered().await;
        with(|world| {
            world.safety.fenced = [M2.0, M3.0].into();
            [M2, M3].iter().for_each(|host| world.power_off(host.0, false, FOR_EVER));
        });
        M1.run(format!("{FROM_MEMBER} --fenced m2,m3")).await.exits(0);
        M1.strike(Fault::PowerCut, Duration::from_secs(120));
        with(|world| [M2, M3].iter().for_each(|host| world.delay_services(host.0, Duration::ZERO)));
        sleep(Duration::from_secs(30)).await;
        M2.run(REJOIN).await.exits(3).says("etcd may have been restored there");
        eventually("both to stop", async || {
            M1.others().all(|it| it.exists(&format!("{STATE}/etcd/recovery.json")))
        })
        .await;
        all_succeed([M2, M3].map(|host| host.start(REJOIN))).await;
        require_whole().await;
    });
}

#[test]
fn a_restore_that_is_given_up_leaves_the_old_cluster_and_frees_those_that_had_stopped() {
    scenario(Setup::KUBEADM, async || {
        let (id, before) = (M1.back_up().await, M1.configuration());
        put(AFTER);
        let restore = M1.start(format!("etcd restore {id} --yes"));
        restore.prints("waiting for `quorate etcd rejoin`").await;
        let rejoin = M2.start(REJOIN);
        rejoin.prints("waiting for the restore on m1").await;
        restore.interrupt();
        restore.ended().await.exits(5).says("Nothing was restored");
        rejoin.ended().await.exits(0);
        require_whole().await;
        assert!(has(AFTER) && M1.configuration() == before && M1.old_data().is_empty());
    });
}

#[test]
fn two_restores_at_once_wait_for_each_other_until_one_gives_way() {
    scenario(Setup::KUBEADM, async || {
        let ids = [M1.back_up().await, M2.back_up().await];
        let [first, second] =
            [M1, M2].map(|host| host.start(format!("etcd restore {} --yes", ids[host.0])));
        second.prints("waiting for `quorate etcd rejoin`").await;
        first.prints("waiting for `quorate etcd rejoin`").await;
        let third = M3.start(REJOIN);
        third.prints("are each restoring").await;
        assert!(!until(30, |world| world.etcd().is_restored).await);
        second.kill();
        all_succeed([M2.start(REJOIN), first, third]).await;
        require_whole().await;
    });
}

#[test]
fn a_master_with_another_key_neither_stops_nor_counts_as_stopped() {
    scenario(Setup::KUBEADM, async || {
        let id = M1.back_up().await;
        M2.set_agent(false);
        M2.write("/etc/kubernetes/pki/sa.key", "the key of a cluster that is not this one");
        M2.remove(&format!("{STATE}/records/memory.json"));
        let restore = M1.start(format!("etcd restore {id} --yes --wait 40s"));
        restore.prints("waiting for `quorate etcd rejoin`").await;
        M2.start(REJOIN).prints("has another key than this master").await;
        restore.ended().await.exits(5).says("on m2 (192.0.2.12)");
        assert!(!M2.arguments(Etcd).is_empty());
    });
}

#[test]
fn a_backup_is_refused_if_the_key_that_encrypted_its_secrets_has_been_dropped() {
    scenario(Setup::KUBEADM, async || {
        const FILE: &str = "/etc/kubernetes/pki/encryption.yaml";
        let keys = |keys: &[(&str, &str)]| {
            let keys = Vec::from_iter(
                keys.iter().map(|(name, secret)| json!({"name": name, "secret": secret})),
            );
            let resources =
                [json!({"resources": ["secrets"], "providers": [{"aescbc": {"keys": keys}}]})];
            M1.write(
                FILE,
                &json!({"kind": "EncryptionConfiguration", "resources": resources}).to_string(),
            );
        };
        keys(&[("one", "a")]);
        Flag {
            component: Apiserver,
            name: "encryption-provider-config".into(),
            value: FILE.into(),
        }
        .add_by_hand(M1);
        with(|world| {
            world.put_key("/registry/secrets/default/s", Some(b"k8s:enc:aescbc:v1:one:..."))
        });
        let plan = format!("etcd restore {} --dry-run", M1.back_up().await);
        for dropped in [("two", "b"), ("one", "b")] {
            keys(&[dropped]);
            M1.run(&plan).await.exits(3).says("under aescbc key one").says(&format!("files{FILE}"));
        }
        keys(&[("two", "b"), ("one", "a")]);
        assert_eq!(M1.run(&plan).await.exits(0)["plan"]["changedFiles"], json!([FILE]));
    });
}

#[test]
fn the_snapshot_from_before_a_change_of_etcd_can_be_restored_in_its_own_cluster_only() {
    scenario(Setup::ONE_MASTER, async || {
        remembered().await;
        put(BEFORE);
        with(|world| world.safety.allows_outage = true);
        let run = M1.run(format!("apply {} --yes --allow-outage", Flag::good(Etcd))).await.exits(0);
        let restore = format!("etcd restore {} --yes", run["snapshot"].as_str().unwrap());
        put(AFTER);
        M1.run(&restore).await.exits(0).says("which is about");
        require_whole().await;
        assert!(has(BEFORE) && !has(AFTER));

        M1.set_agent(false);
        M1.write("/etc/kubernetes/pki/sa.key", "the key of a cluster that is not this one");
        M1.remove(&format!("{STATE}/records/memory.json"));
        M1.run(&restore).await.exits(3).says("--accept unknown-cluster");
        with(|world| {
            world.put_key(
                "/registry/namespaces/kube-system",
                Some(b"ffffffff-0000-0000-0000-000000000000"),
            )
        });
        M1.back_up().await;
        M1.run(format!("{restore} --accept unknown-cluster"))
            .await
            .exits(3)
            .says("a snapshot of another cluster");
    });
}

#[test]
fn a_founder_that_serves_an_empty_cluster_still_waits_for_the_members_in_the_backup() {
    scenario(Setup::KUBEADM, async || {
        let id = M1.back_up().await;
        let archive = format!("{STATE}/etcd/backups/{id}.tar");
        with(|world| {
            world.masters[M1.0].disk.rename(archive.as_ref(), "/backup.tar".as_ref()).unwrap();
            [M2, M3].iter().for_each(|host| world.power_off(host.0, false, FOR_EVER));
        });
        M1.forget_all();
        M1.found_alone();
        assert!(until(60, |world| world.etcd_serves(M1.0)).await);
        let plan = M1.run("etcd restore /backup.tar --dry-run").await.exits(0);
        assert_eq!(plan["plan"]["waitsFor"], json!(["m2 (192.0.2.12)", "m3 (192.0.2.13)"]));
    });
}

#[test]
fn an_unfinished_restore_survives_a_typo_and_a_rejoin_and_gives_way_to_a_later_restore() {
    for step in ["set the old data aside", "end the work"] {
        scenario(Setup::KUBEADM, async || {
            let ids = [M1.back_up().await, M2.back_up().await];
            let line = |host: Host| format!("etcd restore {} --yes", ids[host.0]);
            M2.set_agent(false);
            let first = M1.start(line(M1));
            first.prints("waiting for `quorate etcd rejoin`").await;
            let rejoins = [M2, M3].map(|host| host.start(REJOIN));
            first.prints(&format!("->          {step}")).await;
            rejoins.iter().chain([&first]).for_each(Command::kill);
            for other in ["etcd restore typo --yes", REJOIN] {
                M1.run(other)
                    .await
                    .exits(3)
                    .says(&format!("run `quorate etcd restore {}`", ids[0]));
            }

            with(|world| {
                world.safety.fenced.insert(M1.0);
                world.power_off(M1.0, true, FOR_EVER);
            });
            all_succeed([M2.start(line(M2) + " --fenced m1"), M3.start(REJOIN)]).await;
            with(|world| world.delay_services(M1.0, Duration::ZERO));
            sleep(Duration::from_secs(40)).await;
            assert!(M1.arguments(Etcd).is_empty(), "the earlier restore has stopped itself");
            with(|world| world.safety.fenced.clear());
            M1.run(REJOIN).await.exits(0);
            require_whole().await;
        });
    }
}
