use super::harness::*;
use crate::protocol::rollout::Phase;
use crate::simulation::cluster::rollouts;

#[test]
fn two_rollouts_started_at_once_do_not_interleave() {
    scenario(Setup::KUBEADM, async || {
        let (one, other) = (Flag::good(Scheduler), Flag::good(ControllerManager));
        let commands =
            [M1.start(format!("rollout {one} --yes")), M2.start(format!("rollout {other} --yes"))];
        let mut runs = Vec::new();
        for command in commands {
            let rollout = command.ended().await.exits(0);
            for host in all() {
                runs.extend_from_slice(items(&host.runs_of(&rollout).await));
            }
        }
        runs.retain(|run| run["action"] == "apply");
        runs.sort_by_key(|run| time(&run["started"]));
        let turns = runs.chunk_by(|a, b| a["rollout"] == b["rollout"]).map(<[_]>::len);
        assert_eq!(Vec::from_iter(turns), [3, 3]);
        assert_eq!((one.count(), other.count()), (3, 3));
    });
}

#[test]
fn on_five_masters_the_leader_goes_first_and_a_changed_copy_leads_before_the_last_begins() {
    scenario(Setup { masters: 5, ..Setup::KUBEADM }, async || {
        let (flag, first) = (Flag::good(ControllerManager), leader(ControllerManager).await);
        let rollout = M2.run(format!("rollout {flag} --yes")).await.exits(0);
        let mut starts = Vec::new();
        for host in all() {
            let runs = host.runs_of(&rollout).await;
            let applied = items(&runs).iter().filter(|run| run["action"] == "apply");
            starts.extend(applied.map(|run| (time(&run["started"]), host.0)));
        }
        starts.sort();
        assert_eq!((starts.len(), starts[0].1, flag.count()), (5, first.0, 5));
        assert!(with(|world| world.api.leases[ControllerManager as usize].acquired) < starts[4].0);
    });
}

#[test]
fn a_master_that_loses_power_keeps_the_others_out_and_finishes_once_it_boots() {
    for (setup, step) in [(Setup::KUBEADM, "verify"), (Setup::PLATFORM9, "restart")] {
        scenario(setup, async || {
            let flag = Flag::good(Scheduler);
            M1.start(format!("rollout {flag} --yes"));
            let victim = M1.wait_for_master("changing", step).await;
            let other = victim.others().next().unwrap();
            victim.strike(Fault::PowerCut, std::time::Duration::from_secs(120));

            other.wait_for_master("changing", "its agent is gone").await;
            eventually("the holder to be missed", async || {
                other.lock().await["holder"]["alive"] == false
            })
            .await;
            assert_eq!(Host::named(&other.lock().await["holder"]["node"]), victim);
            assert_eq!(flag.count(), 0);
            let report = other.run("status --follow").await.exits(0);
            assert_eq!((&report["state"], flag.count()), (&json!("done"), 3));
            assert_eq!(report.states(), ["changed"; 3]);
            assert!(victim.is_lock_free().await);
        });
    }
}

#[test]
fn a_closed_window_holds_a_rollout_and_an_abort_then_changes_nothing() {
    scenario(Setup::KUBEADM, async || {
        let (flag, before) = (Flag::good(Scheduler), each(Host::configuration));
        // The simulation begins on a Tuesday.
        let waiting = M1.start(format!("rollout {flag} --yes --window Fri~01:00-02:00~UTC"));
        M2.wait_for_master("waiting", "Fri 01:00-02:00 UTC").await;
        M2.run(format!("rollout {flag} --yes --lock-wait 0s")).await.exits(4);
        M2.run("rollout abort --yes").await.exits(0);
        waiting.ended().await.exits(3);
        assert_eq!(each(Host::configuration), before);
    });
}

#[test]
fn a_blocker_a_canary_and_a_pause_hold_a_rollout_and_an_abort_reverts_it() {
    scenario(Setup::KUBEADM, async || {
        let (flag, before) = (Flag::good(Scheduler), each(Host::configuration));
        all().for_each(|host| host.configure("agent: {blocker: [/usr/bin/alerts]}"));
        all().for_each(|host| host.write("/etc/alerts", "2 alerts fire"));
        let canary = M1.start(format!("rollout {flag} --yes --canary --between 1h"));
        M2.wait_for_master("waiting", "2 alerts fire").await;
        all().for_each(|host| host.remove("/etc/alerts"));
        let report = canary.ended().await.exits(0);
        assert_eq!(report["state"], "paused");
        assert_eq!(report.states(), ["changed", "waiting", "waiting"]);

        let resumed = M3.start("rollout resume --yes");
        M2.wait_for_master("waiting", "between masters").await;
        assert_eq!(M2.run("rollout pause").await.exits(0)["state"], "paused");
        assert_eq!(flag.count(), 1);
        assert_eq!(M2.run("rollout abort --yes").await.exits(0)["state"], "aborted");
        resumed.ended().await.exits(5);
        assert_eq!(each(Host::configuration), before);
    });
}

#[test]
fn a_rollback_waits_for_a_busy_host_agent() {
    scenario(Setup::PLATFORM9, async || {
        let (flag, before) = (Flag::good(Scheduler), each(Host::configuration));
        M1.run(format!("rollout {flag} --yes --canary")).await.exits(0);
        let canary = M1.wait_for_master("changed", "").await;
        with(|world| world.keep_nodelet_busy(canary.0, std::time::Duration::from_secs(90)));
        assert_eq!(M1.run("rollout abort --yes").await.exits(0)["state"], "aborted");
        assert_eq!(each(Host::configuration), before);
    });
}

#[test]
fn a_blocker_holds_a_master_that_already_queues_and_an_agent_that_stays_away_ends_the_rollout() {
    scenario(Setup::KUBEADM, async || {
        let before = (each(Host::configuration), each(Host::pids));
        all().for_each(|host| {
            host.configure("{agent: {blocker: [/usr/bin/alerts]}, timeouts: {verify: 15s}}")
        });
        // A lock that cannot be read counts as held.
        with(|world| world.put_key(LOCK, Some(b"held")));
        let rollout = M1.start(format!("rollout {} --yes", Flag::good(Scheduler)));
        let first = M1.wait_for_master("changing", "").await;
        eventually("it to queue", async || M1.lock().await["waiters"] != json!([])).await;
        first.write("/etc/alerts", "year-end freeze");
        with(|world| world.put_key(LOCK, None));
        assert_eq!(M1.wait_for_master("waiting", "year-end freeze").await, first);
        assert!(M1.is_lock_free().await);

        first.set_agent(false);
        let report = rollout.ended().await.exits(3);
        assert_eq!(report["failure"], format!("{first}: its agent has been gone for 15s"));
        assert_eq!((each(Host::configuration), each(Host::pids)), before);
    });
}

#[test]
fn a_master_whose_agent_is_gone_when_outcomes_are_collected_gives_exit_7() {
    scenario(Setup::KUBEADM, async || {
        let change = json!({"edits": [Flag::good(Scheduler).edit()], "verify": [{"fileAppears": "/var/log/proof"}]});
        let rollout =
            M1.start(format!("rollout {} --yes", M1.change_file_with("with-outcome", change)));
        let is_collecting = |world: &mut World| {
            rollouts(world).recent.last().is_some_and(|it| it.phase == Phase::Outcomes)
        };
        assert!(until(600, is_collecting).await);
        M3.set_agent(false);
        [M1, M2].into_iter().for_each(|host| host.write("/var/log/proof", "here"));
        rollout.ended().await.exits(7).says("m3 did not report its outcomes");
    });
}

#[test]
fn following_fails_when_etcd_cannot_say_whether_a_rollout_is_under_way() {
    scenario(Setup::KUBEADM, async || {
        M1.strike(Fault::Partition, FOR_EVER);
        M1.run("status --follow").await.exits(1).says("etcd did not answer");
        M1.run("history no-such-run").await.exits(1).says("cannot be read");
    });
}
