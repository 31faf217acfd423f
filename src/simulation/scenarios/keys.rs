//! Secret files that travel between masters, and the rotation of keys. Throughout, the world checks
//! that every apiserver reads every Secret and accepts every other's tokens.
//!
//! `ROTATION_STRIDE=1` cuts the power at every call of a rotation.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::Write;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::harness::*;
use crate::adapters::sim::{SECRETS, Trigger};
use crate::simulation::rest::unrest;

const ENCRYPT: &str = "rotate encryption-key --yes";
const SIGN: &str = "rotate service-account-key --yes";
const DROP_OLD: &str = "rotate service-account-key --drop-old --yes";
const FILE: &str = "/etc/kubernetes/encryption/config.yaml";
const FOLDER: &str = "/etc/kubernetes/encryption-keys";
const TOKEN: &str = "/etc/kubernetes/token";

/// A client writes through each apiserver in turn, until the scenario ends.
fn with_client(script: impl AsyncFnOnce()) {
    scenario(Setup::WITH_KEYS, async || {
        with(|world| (0..12).for_each(|it| world.write_secret(0, &format!("old-{it}"))));
        let client = spawn_local(async {
            for turn in 0.. {
                sleep(Duration::from_secs(1)).await;
                with(|world| {
                    if world.works(turn % 3, Apiserver) {
                        world.write_secret(turn % 3, &format!("live-{}", turn % 7));
                    }
                });
            }
        });
        Box::pin(script()).await;
        client.abort();
    });
}

/// The names of the keys that the stored Secrets are under.
fn stored_keys() -> Vec<String> {
    let name = |value: &[u8]| {
        String::from_utf8_lossy(value).split(':').nth(4).unwrap_or("identity").into()
    };
    with(|world| Vec::from_iter(BTreeSet::from_iter(world.stored_secrets().map(name))))
}

fn signers() -> BTreeSet<String> {
    with(|world| world.all().flat_map(|it| world.keys_of(it).signs_with.clone()).collect())
}

fn trusted() -> BTreeSet<String> {
    with(|world| world.all().flat_map(|it| world.keys_of(it).trusts.clone()).collect())
}

fn kept_keys(host: Host) -> Vec<String> {
    let paths = with(|world| world.masters[host.0].disk.list(FOLDER.as_ref())).unwrap_or_default();
    let keys = paths.iter().filter(|it| it.extension().is_some_and(|it| it == "key"));
    keys.filter_map(|path| host.read(&path.to_string_lossy())).collect()
}

fn distributing(more: Value) -> String {
    let mut secret = json!({"path": TOKEN});
    more.as_object().unwrap().iter().for_each(|(key, value)| secret[key] = value.clone());
    let files = json!([{"path": "/etc/kubernetes/pki/tokens", "source": TOKEN}]);
    let edits = json!([{"component": "kube-apiserver", "files": files}]);
    M1.change_file_with("tokens", json!({"distribute": [secret], "edits": edits}))
}

#[test]
fn a_secret_file_on_one_master_reaches_the_others_and_never_replaces_theirs() {
    scenario(Setup::KUBEADM, async || {
        let rollout = format!("rollout {}", distributing(json!({})));
        M1.run(format!("{rollout} --yes")).await.exits(3).says("no master has");
        M2.write(TOKEN, "hunter2\n");
        M3.write(TOKEN, "hunter3\n");
        M1.run(format!("{rollout} --yes")).await.exits(3).says("is not the same on m2 and m3");
        M3.write(TOKEN, &"x".repeat(70_000));
        M1.run(format!("{rollout} --yes")).await.exits(3).says("limit of 64 KiB");
        M3.remove(TOKEN);
        M1.run(format!("{rollout} --dry-run")).await.exits(0).says("a copy from another master");
        assert_eq!(each(|host| host.exists(TOKEN)), [false, true, false]);

        let output = M1.run(format!("{rollout} --yes")).await.exits(0);
        assert_eq!(each(|host| host.read("/etc/kubernetes/pki/tokens").unwrap()), ["hunter2\n"; 3]);
        assert!(!format!("{}{}", output.text, output.json).contains("hunter2"));
    });
}

#[test]
fn a_key_is_made_once_and_a_refused_rollout_leaves_none() {
    scenario(Setup::KUBEADM, async || {
        let rollout = format!("rollout --yes {}", distributing(json!({"generate": "random"})));
        M3.configure("sideFiles: [/etc/kubernetes/token]");
        M1.run(&rollout).await.exits(3).says("side files may go only under");
        assert_eq!(each(|host| host.exists(TOKEN)), [false; 3]);
        M3.configure("{}");
        M1.run(&rollout).await.exits(0);
        let key = M1.read(TOKEN).unwrap();
        assert_eq!(M1.run(&rollout).await.exits(0)["state"], "unchanged");
        assert_eq!((each(|host| host.read(TOKEN).unwrap()), key.len()), (vec![key.clone(); 3], 45));
    });
}

#[test]
fn encryption_is_turned_on_and_then_rotated_with_no_restart() {
    with_client(async || {
        M1.run("rotate encryption-key --dry-run").await.exits(0).says("can never be undone");
        assert_eq!(each(|host| host.exists(FOLDER)), [false; 3]);
        M1.run(ENCRYPT).await.exits(0);
        let (first, pids) = (stored_keys(), each(Host::pids));
        M2.run(ENCRYPT).await.exits(0);
        assert!(first != ["identity"] && stored_keys().len() == 1 && stored_keys() != first);
        assert!(all().all(|host| !host.read(FILE).unwrap().contains(&first[0])));
        assert_eq!((each(Host::pids), each(|host| kept_keys(host).len())), (pids, vec![2; 3]));
        M3.run("drift --all").await.exits(0);
        M3.run("rollout revert encryption-key --yes").await.exits(3).says("never be undone");
    });
}

#[test]
fn an_object_that_cannot_be_rewritten_is_named_and_keeps_the_old_key() {
    with_client(async || {
        M1.run(ENCRYPT).await.exits(0);
        let old = stored_keys().remove(0);
        with(|world| world.write_secret(0, "frozen"));
        M1.run(ENCRYPT).await.exits(6).says("default/frozen");
        assert!(all().all(|host| host.read(FILE).unwrap().contains(&old)));
        with(|world| world.put_key(&format!("{SECRETS}frozen"), None));
        M2.run(ENCRYPT).await.exits(0);
        assert!(!M3.read(FILE).unwrap().contains(&old) && kept_keys(M3).len() == 2);
    });
}

#[test]
fn a_rotation_that_was_abandoned_is_finished_from_a_master_that_has_every_key() {
    with_client(async || {
        M1.run(ENCRYPT).await.exits(0);
        M1.run(format!("{ENCRYPT} --canary")).await.exits(0);
        M1.run("rollout abort --force --yes").await.exits(0);
        let ahead = all().max_by_key(|host| host.read(FILE).unwrap().len()).unwrap();
        ahead.others().next().unwrap().run(ENCRYPT).await.exits(3).says("has other keys");
        ahead.run(ENCRYPT).await.exits(0);
        assert_eq!(each(|host| host.read(FILE).unwrap().matches("name:").count()), [1; 3]);
        M1.run("drift --all").await.exits(0);
    });
}

#[test]
fn a_set_that_first_turned_encryption_on_still_rolls_out_after_a_rotation() {
    with_client(async || {
        let recipe = include_str!("../../../recipes/encryption-at-rest.yaml");
        let recipe = recipe.replace("distribute:\n  - ", "distribute:\n  - generate: random\n    ");
        M1.write("/root/changes/encrypt.yaml", &recipe);
        M1.change_file("flag", json!([Flag::good(Scheduler).edit()]));
        let rollout = "rollout --yes -f /root/changes --name all --prune";
        M1.run(rollout).await.exits(0);
        assert_eq!(stored_keys(), ["key1"]);
        M1.run(ENCRYPT).await.exits(0);
        let file = M1.read(FILE);
        M1.run(rollout).await.exits(0);
        M1.run("drift --all").await.exits(0);
        assert!(M1.read(FILE) == file && stored_keys() != ["key1"]);
    });
}

#[test]
fn the_signing_key_is_rotated_and_the_records_stay_readable() {
    with_client(async || {
        let (flag, old) = (Flag::good(Scheduler), signers());
        M1.run(format!("rollout --yes {flag}")).await.exits(0);
        M1.run(format!("{SIGN} --canary")).await.exits(0);
        M1.run("rollout abort --yes").await.exits(6);
        M1.run(DROP_OLD).await.exits(3).says("a rotation is unfinished");
        M2.run(SIGN).await.exits(0).says("--drop-old");
        assert!(signers().len() == 1 && signers() != old && trusted() == &old | &signers());
        M3.run("drift --all").await.exits(0).says(&flag.name);
        M3.run(DROP_OLD).await.exits(0);
        assert_eq!(trusted(), signers());
        M1.run("records rekey --yes --reason test").await.exits(0).says("nothing to do");
        M2.run("drift --all").await.exits(0).says(&flag.name);
        M2.run(format!("rollout --yes {}", Flag::good(Scheduler))).await.exits(0);
    });
}

#[test]
fn a_backup_from_before_both_rotations_restores_with_its_records() {
    scenario(Setup::WITH_KEYS, async || {
        with(|world| world.write_secret(0, "kept"));
        M1.run(ENCRYPT).await.exits(0);
        let (old, backup) = (stored_keys(), M1.run("etcd backup").await.exits(0)["id"].clone());
        for command in [ENCRYPT, SIGN, DROP_OLD] {
            M1.run(command).await.exits(0);
        }
        let rejoins = [M2, M3].map(|host| host.start("etcd rejoin --yes --wait-for-restore"));
        let restore = format!("etcd restore {} --yes", backup.as_str().unwrap());
        M1.run(restore).await.exits(0).says("needs the retired");
        for rejoin in rejoins {
            rejoin.ended().await.exits(0);
        }
        assert_eq!(stored_keys(), old);
        eventually("the agents", async || M2.run(ENCRYPT).await.exit == 0).await;
        assert!(stored_keys() != old && M3.lock().await["rejected"] == json!([]));
        M3.run("drift --all").await.exits(0);
    });
}

/// Runs the commands, each until it succeeds, and returns how many calls that took.
fn rotate_with_fault(first: &[&str], commands: &[&str], fault: Option<(Fault, u64)>) -> u64 {
    let calls = Cell::new(0);
    with_client(async || {
        for command in first {
            M1.run(command).await.exits(0);
        }
        let (old_keys, old_signers) = (stored_keys(), signers());
        let began = with(|world| {
            let lasts = Duration::from_secs(5);
            let trigger =
                |(fault, calls)| Trigger { fault, calls, at: FOR_EVER, master: None, lasts };
            world.triggers = Vec::from_iter(fault.map(trigger));
            world.calls
        });
        for command in commands {
            let mut tries = 0;
            while !timeout(Duration::from_secs(3600), M1.start(command).output())
                .await
                .expect("the command does not end")
                .is_some_and(|output| output.exit == 0)
            {
                tries += 1;
                assert!(tries < 10, "`{command}` keeps failing after {fault:?}");
                sleep(Duration::from_secs(30)).await;
            }
        }
        calls.set(with(|world| world.calls) - began);
        with(|world| world.triggers.clear());
        eventually("rest", async || unrest().is_none()).await;
        if commands.contains(&ENCRYPT) {
            assert!(stored_keys().len() == 1 && stored_keys() != old_keys, "{fault:?}");
            assert_eq!(each(|host| host.read(FILE).unwrap().matches("name:").count()), [1; 3]);
            assert_eq!(each(kept_keys), vec![kept_keys(M1); 3]);
        } else {
            assert!(signers() == trusted() && signers().is_disjoint(&old_signers), "{fault:?}");
            M2.run("records rekey --yes --reason test").await.exits(0).says("nothing to do");
        }
    });
    calls.get()
}

fn sweep(first: &[&str], commands: &[&str]) {
    let calls = rotate_with_fault(first, commands, None);
    let stride = std::env::var("ROTATION_STRIDE").map_or(calls / 4, |it| it.parse().unwrap());
    for call in (stride / 2..calls).step_by(stride as usize) {
        rotate_with_fault(first, commands, Some((Fault::PowerCut, call)));
    }
    writeln!(std::io::stderr(), "{first:?}, {commands:?}: one in {stride} of {calls} points")
        .unwrap();
}

#[test]
fn a_power_cut_while_encryption_is_turned_on_loses_nothing() {
    sweep(&[], &[ENCRYPT]);
}

#[test]
fn a_power_cut_while_the_encryption_key_is_rotated_loses_nothing() {
    sweep(&[ENCRYPT], &[ENCRYPT]);
}

#[test]
fn a_power_cut_while_the_signing_key_is_rotated_and_dropped_loses_nothing() {
    sweep(&[], &[SIGN, DROP_OLD]);
}
