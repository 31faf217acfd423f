//! Secret files that travel between masters, and the rotation of keys. Throughout, the world checks
//! that every apiserver reads every Secret and accepts every other's tokens.
//!
//! `ROTATION_STRIDE=N` cuts the power at every Nth port call of a rotation.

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
const ROTATED: &str = "has rotated the key, and the old one is still accepted";
const FILE: &str = "/etc/kubernetes/encryption/config.yaml";
const FOLDER: &str = "/etc/kubernetes/encryption-keys";
/// The port calls between one power cut and the next.
const SAMPLE: [u64; 3] = [700, 1500, 1500];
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
        let in_the_way = "/etc/kubernetes/pki/tokens";
        with(|world| world.masters[2].disk.install_directory(in_the_way));
        M1.run(&rollout).await.exits(3).says("it is a directory now");
        assert_eq!(each(|host| host.exists(TOKEN)), [false; 3]);
        with(|world| world.masters[2].disk.remove(in_the_way.as_ref(), Some(true))).unwrap();
        M1.run(&rollout).await.exits(0);
        let key = M1.read(TOKEN).unwrap();
        assert_eq!(M1.run(&rollout).await.exits(0)["state"], "unchanged");
        assert_eq!((each(|host| host.read(TOKEN).unwrap()), key.len()), (vec![key.clone(); 3], 45));
    });
}

#[test]
fn encryption_is_turned_on_and_an_object_that_cannot_be_rewritten_keeps_the_old_key() {
    with_client(async || {
        M1.run("rotate encryption-key --dry-run").await.exits(0).says("can never be undone");
        assert_eq!(each(|host| host.exists(FOLDER)), [false; 3]);
        M1.run(ENCRYPT).await.exits(0);
        let (old, pids) = (stored_keys().remove(0), each(Host::pids));
        with(|world| world.write_secret(0, "frozen"));
        M1.run(ENCRYPT).await.exits(6).says("default/frozen");
        assert!(old != "identity" && all().all(|host| host.read(FILE).unwrap().contains(&old)));
        M2.run(format!("{ENCRYPT} --accept disk")).await.exits(3).says("cannot take more");
        with(|world| world.put_key(&format!("{SECRETS}frozen"), None));
        M2.run(ENCRYPT).await.exits(0);
        assert!(stored_keys().len() == 1 && stored_keys() != [old.clone()]);
        assert!(all().all(|host| !host.read(FILE).unwrap().contains(&old)));
        assert_eq!((each(Host::pids), each(|host| kept_keys(host).len())), (pids, vec![2; 3]));
        M3.run("drift --all").await.exits(0);
        M3.run("rollout revert encryption-key --yes").await.exits(3).says("never be undone");
    });
}

#[test]
fn an_abandoned_rotation_is_finished_and_the_set_that_began_encryption_still_rolls_out() {
    with_client(async || {
        let recipe = include_str!("../../../recipes/encryption-at-rest.yaml");
        let recipe = recipe.replace("distribute:\n  - ", "distribute:\n  - generate: random\n    ");
        M1.write("/root/changes/encrypt.yaml", &recipe);
        M1.change_file("flag", json!([Flag::good(Scheduler).edit()]));
        let rollout = "rollout --yes -f /root/changes --name all --prune";
        M1.run(rollout).await.exits(0);
        assert_eq!(stored_keys(), ["key1"]);

        M1.run(format!("{ENCRYPT} --canary")).await.exits(0);
        M1.run("rollout abort --force --yes").await.exits(0);
        let ahead = all().max_by_key(|host| host.read(FILE).unwrap().len()).unwrap();
        ahead.others().next().unwrap().run(ENCRYPT).await.exits(3).says("has other keys");
        ahead.run(ENCRYPT).await.exits(0);
        assert_eq!(each(|host| host.read(FILE).unwrap().matches("name:").count()), [1; 3]);

        let file = M1.read(FILE);
        M1.run(rollout).await.exits(0);
        M1.run("drift --all").await.exits(0);
        assert!(M1.read(FILE) == file && stored_keys() != ["key1"]);
    });
}

#[test]
fn a_dry_run_counts_on_the_reloading_that_its_first_pass_turns_on() {
    scenario(Setup::WITH_KEYS, async || {
        let text = M1.run("rotate encryption-key --dry-run").await.exits(0).text;
        let takes = Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix("It takes ")));
        assert_eq!(takes, ["a restart.", "a reload and no restart."]);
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
        M1.run(SIGN).await.exits(3).says(ROTATED);
        assert_eq!(trusted().len(), 2);
        M3.run("drift --all").await.exits(0).says(&flag.name);
        M3.run(DROP_OLD).await.exits(0);
        assert_eq!(trusted(), signers());
        M1.run("records rekey --yes --reason test").await.exits(0).says("nothing to do");
        M2.run("drift --all").await.exits(0).says(&flag.name);
        M2.run(format!("rollout --yes {}", Flag::good(Scheduler))).await.exits(0);
    });
}

#[test]
fn backups_from_before_and_between_rotations_restore_with_their_records() {
    scenario(Setup::WITH_KEYS, async || {
        with(|world| world.write_secret(0, "kept"));
        let mut backups = Vec::new();
        for command in [ENCRYPT, SIGN] {
            M1.run(command).await.exits(0);
            backups.push(M1.run("etcd backup").await.exits(0)["id"].as_str().unwrap().to_owned());
        }
        let old = stored_keys();
        M1.run(ENCRYPT).await.exits(0);
        let rotated = M3.read(FILE).unwrap();
        M1.run(DROP_OLD).await.exits(0);
        for backup in backups.iter().rev() {
            let rejoins = [M2, M3].map(|host| host.start("etcd rejoin --yes --wait-for-restore"));
            M1.run(format!("etcd restore {backup} --yes")).await.exits(0).says("no longer work");
            for rejoin in rejoins {
                rejoin.ended().await.exits(0);
            }
            assert!(stored_keys() == old && M3.lock().await["rejected"] == json!([]));
            assert!(all().all(|host| host.read(FILE).unwrap().contains(&old[0])));
        }

        // A master with no member of etcd runs no rejoin, and is left with this file.
        M3.write(FILE, &rotated);
        let kept = M3.read(&format!("{FOLDER}/secretbox.{}.key", old[0])).unwrap();
        M3.run("rotate encryption-key --reinstate --yes").await.exits(0).says("again");
        assert!(M3.read(FILE).unwrap().contains(kept.trim()));

        eventually("the agents", async || M2.run(ENCRYPT).await.exit == 0).await;
        assert!(stored_keys() != old);
        M3.run("drift --all").await.exits(0);
    });
}

/// Runs the commands, each until it succeeds, and returns how many calls that took.
fn rotate_with_power_cuts(commands: &[&str], cuts: &[u64]) -> u64 {
    let calls = Cell::new(0);
    with_client(async || {
        let old_signers = signers();
        let began = with(|world| {
            let lasts = Duration::from_secs(5);
            let (fault, at) = (Fault::PowerCut, FOR_EVER);
            let trigger = |&calls| Trigger { fault, calls, at, master: None, lasts };
            world.triggers = Vec::from_iter(cuts.iter().map(trigger));
            world.calls
        });
        for command in commands {
            let (old_keys, mut tries) = (stored_keys(), 0);
            while timeout(Duration::from_secs(3600), M1.start(command).output())
                .await
                .expect("the command does not end")
                .is_none_or(|output| output.exit != 0 && !output.text.contains(ROTATED))
            {
                tries += 1;
                assert!(tries < 10, "`{command}` keeps failing after {cuts:?}");
                sleep(Duration::from_secs(30)).await;
            }
            let is_rotated = stored_keys().len() == 1 && stored_keys() != old_keys;
            assert_eq!(is_rotated, *command == ENCRYPT, "{cuts:?}");
        }
        calls.set(with(|world| world.calls) - began);
        with(|world| world.triggers.clear());
        eventually("rest", async || unrest().is_none()).await;
        if commands.contains(&ENCRYPT) {
            assert_eq!(each(|host| host.read(FILE).unwrap().matches("name:").count()), [1; 3]);
            assert_eq!(each(kept_keys), vec![kept_keys(M1); 3]);
        } else {
            assert!(signers() == trusted() && signers().is_disjoint(&old_signers), "{cuts:?}");
            M2.run("records rekey --yes --reason test").await.exits(0).says("nothing to do");
        }
    });
    calls.get()
}

/// With a stride, each run has one power cut. Otherwise a single run has a few.
fn sweep(commands: &[&str]) {
    let Ok(stride) = std::env::var("ROTATION_STRIDE").map(|it| it.parse::<u64>().unwrap()) else {
        let calls = rotate_with_power_cuts(commands, &SAMPLE);
        return assert!(SAMPLE.iter().sum::<u64>() < calls, "it took only {calls} calls");
    };
    let calls = rotate_with_power_cuts(commands, &[]);
    for call in (stride / 2..calls).step_by(stride as usize) {
        rotate_with_power_cuts(commands, &[call]);
    }
    writeln!(std::io::stderr(), "{commands:?}: one in {stride} of {calls} points").unwrap();
}

#[test]
fn a_power_cut_while_encryption_is_turned_on_and_rotated_loses_nothing() {
    sweep(&[ENCRYPT, ENCRYPT]);
}

#[test]
fn a_power_cut_while_the_signing_key_is_rotated_and_dropped_loses_nothing() {
    sweep(&[SIGN, DROP_OLD]);
}
