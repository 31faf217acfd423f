//! Faults in the middle of each way to bring etcd back. The operator runs every command again until
//! it succeeds, and the world checks that two clusters never serve.
//!
//! `RECOVERY_STRIDE=1` strikes at every call, and `RECOVERY_SEEDS=FIRST..END` picks the random runs.

use std::cell::Cell;
use std::io::Write;
use std::time::Duration;

use futures_util::future::join_all;
use strum::VariantArray;
use tokio::time::{sleep, timeout};

use super::*;
use crate::adapters::sim::Trigger;
use crate::simulation::cluster::simulate;

#[derive(Debug, Clone, Copy, PartialEq, VariantArray)]
enum Disaster {
    OneWiped,
    OneGone,
    TwoWiped,
    AllWiped,
    /// etcd is healthy, and its content is wrong.
    BadWrite,
    /// The other masters are off, and return with their old data after the restore.
    OthersFenced,
}

async fn run_until_done(host: Host, line: impl Fn() -> String, delay: Duration) {
    sleep(delay).await;
    for _ in 0..12 {
        assert!(until(600, |world| world.masters[host.0].is_up).await);
        let output = timeout(Duration::from_secs(900), host.start(line()).output()).await;
        if output.expect("the command does not end").is_some_and(|it| it.exit == 0) {
            return;
        }
        sleep(Duration::from_secs(5)).await;
    }
    panic!("`{}` keeps failing on {host}", line());
}

/// Returns how many calls the commands have made.
fn recover(
    seed: u64,
    setup: Setup,
    disaster: Disaster,
    has_agents: bool,
    faults: impl FnOnce(&mut World) -> Vec<Trigger>,
) -> u64 {
    let calls = Cell::new(0);
    let script = async || {
        remembered().await;
        put(BEFORE);
        let (id, old) = (M1.back_up().await, each(Host::database));
        put(AFTER);
        all().for_each(|host| host.set_agent(has_agents));
        let (others, restore) = (Vec::from_iter(M1.others()), format!("etcd restore {id} --yes"));
        let majority = &others[..others.len() / 2 + 1];
        let (first, rejoining, wiped) = match disaster {
            Disaster::OneWiped => (None, vec![M2], vec![M2]),
            Disaster::OneGone => (Some("etcd remove m2 --yes".into()), vec![], vec![M2]),
            Disaster::TwoWiped => (Some(FROM_MEMBER.into()), others.clone(), majority.into()),
            Disaster::AllWiped => (Some(restore), others.clone(), all().collect()),
            Disaster::BadWrite => (Some(restore), others.clone(), vec![]),
            Disaster::OthersFenced => {
                let names = Vec::from_iter(others.iter().map(Host::to_string)).join(",");
                with(|world| {
                    world.safety.fenced = others.iter().map(|it| it.0).collect();
                    others.iter().for_each(|it| world.power_off(it.0, false, FOR_EVER));
                });
                (Some(format!("{FROM_MEMBER} --fenced {names}")), vec![], vec![])
            }
        };
        wiped.iter().for_each(|host| host.wipe());
        let began = with(|world| {
            world.triggers = faults(world);
            world.calls
        });
        let delay = || {
            with(|world| {
                Duration::from_millis(world.rng.u64(..if has_agents { 40_000 } else { 1 }))
            })
        };
        let rejoin = |host: Host| {
            let has_joined = move || with(|world| world.etcd().is_restored);
            let line = move || match disaster == Disaster::BadWrite && !has_joined() {
                true => format!("{REJOIN} --wait-for-restore"),
                false => REJOIN.into(),
            };
            run_until_done(host, line, delay())
        };
        let on_first =
            join_all(first.iter().map(|line| run_until_done(M1, || line.clone(), delay())));
        tokio::join!(on_first, join_all(rejoining.into_iter().map(rejoin)));
        calls.set(with(|world| world.calls) - began);
        with(|world| world.triggers.clear());
        assert!(until(600, |world| !world.has_faults()).await);
        match disaster {
            Disaster::OneGone => rejoin(M2).await,
            Disaster::OthersFenced => {
                with(|world| {
                    others.iter().for_each(|it| world.delay_services(it.0, Duration::ZERO))
                });
                join_all(others.iter().copied().map(rejoin)).await;
            }
            _ => {}
        }
        require_whole().await;
        let from_backup = matches!(disaster, Disaster::AllWiped | Disaster::BadWrite);
        assert!(has(BEFORE) && has(AFTER) != from_backup);
        for host in all().filter(|it| !wiped.contains(it)) {
            assert!(
                host.database() == old[host.0] || host.old_data().contains(&old[host.0]),
                "{host} has lost its old data"
            );
        }
    };
    let world = simulate(seed, setup, script);
    let violations = &world.safety.violations;
    assert!(
        violations.is_empty(),
        "{}\n{disaster:?}, seed {seed}: {violations:#?}",
        world.log.join("\n")
    );
    calls.get()
}

fn sweep(disaster: Disaster) {
    let stride = std::env::var("RECOVERY_STRIDE").map_or(67, |it| it.parse().unwrap());
    let calls = recover(0, Setup::KUBEADM, disaster, false, |_| Vec::new());
    assert!(calls > 20, "{calls}");
    for (call, fault) in
        (0..calls).step_by(stride).flat_map(|call| [(call, Fault::Crash), (call, Fault::PowerCut)])
    {
        let trigger = Trigger {
            fault,
            calls: call,
            at: FOR_EVER,
            master: None,
            lasts: Duration::from_secs(5),
        };
        recover(0, Setup::KUBEADM, disaster, false, |_| vec![trigger]);
    }
    writeln!(std::io::stderr(), "{disaster:?}: one in {stride} of {calls} points").unwrap();
}

#[test]
fn a_rejoin_or_a_removal_that_is_killed_at_any_call_is_finished_by_the_same_command() {
    [Disaster::OneWiped, Disaster::OneGone].into_iter().for_each(sweep);
}

#[test]
fn a_restore_from_a_member_that_is_killed_at_any_call_is_finished_by_the_same_commands() {
    sweep(Disaster::TwoWiped);
}

#[test]
fn a_restore_from_a_backup_that_is_killed_at_any_call_is_finished_by_the_same_commands() {
    sweep(Disaster::AllWiped);
}

#[test]
fn random_faults_in_a_recovery_never_let_two_clusters_serve() {
    const FAULTS: [Fault; 8] = [
        Fault::Crash,
        Fault::Pause,
        Fault::PowerCut,
        Fault::Partition,
        Fault::BrokenLink,
        Fault::LostReply,
        Fault::DelayedWrite,
        Fault::ComponentCrash,
    ];
    let given = std::env::var("RECOVERY_SEEDS").unwrap_or("0..6".into());
    let (first, end) = given.split_once("..").unwrap();
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        let mut rng = fastrand::Rng::with_seed(seed);
        let setup = Setup {
            masters: if rng.u8(..4) == 0 { 5 } else { 3 },
            etcd_is_service: rng.bool(),
            ..Setup::KUBEADM
        };
        let disaster = Disaster::VARIANTS[seed as usize % Disaster::VARIANTS.len()];
        let trigger = |_| Trigger {
            fault: FAULTS[rng.usize(..FAULTS.len())],
            calls: rng.u64(..300),
            at: FOR_EVER,
            master: None,
            lasts: Duration::from_secs(rng.u64(1..60)),
        };
        let triggers = (0..1 + seed / 6 % 4).map(trigger).collect();
        recover(seed, setup, disaster, true, |_| triggers);
    }
}
