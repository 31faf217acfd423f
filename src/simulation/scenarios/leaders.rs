//! A controller-manager or scheduler is proven as the leader, since some flags kill only that.

use super::harness::*;

fn kills_leaders() -> Flag {
    Flag::bad(ControllerManager, Defect::CrashAsLeader)
}

#[test]
fn a_flag_that_kills_the_leader_never_reaches_the_last_master_or_a_canarys_pause() {
    for (option, most) in [("--yes", 2), ("--yes --canary", 1)] {
        scenario(Setup::KUBEADM, async || {
            let (flag, before) = (kills_leaders(), each(Host::configuration));
            let report = M1.run(format!("rollout {flag} {option}")).await.exits(5);
            assert_eq!(report["state"], "rolled-back");
            assert!(contains(&report["failure"], "a controller cannot start"));
            let mut reached = 0;
            for host in all() {
                reached += usize::from(
                    column(&host.runs_of(&report).await, "action").contains(&"apply".into()),
                );
            }
            assert!((1..=most).contains(&reached));
            steady_leader(ControllerManager).await;
            assert_eq!(each(Host::configuration), before);
            M1.run(format!("rollout {flag} --yes")).await.exits(3).says("--retry");
        });
    }
}

#[test]
fn standbys_give_up_a_change_that_a_later_command_finds_to_kill_the_leader() {
    for command in ["apply", "rollout"] {
        scenario(Setup::KUBEADM, async || {
            let (flag, before) = (kills_leaders(), each(Host::configuration));
            let (first, change) =
                (leader(ControllerManager).await, format!("{flag} --name killer --yes"));
            let standbys = Vec::from_iter(first.others());
            for standby in &standbys {
                standby.run(format!("apply {change}")).await.exits(0);
            }
            let (attended, other) = (standbys[0], standbys[1]);
            if command == "apply" {
                other.set_agent(false);
                eventually("the agent to be missed", async || {
                    items(&first.run("status").await["liveAgents"]).len() == 2
                })
                .await;
            }
            let output = first.run(format!("{command} {change}")).await.exits(5);
            let output = output.says("kills kube-controller-manager once it leads");
            if command == "apply" {
                output.says(&format!(
                    "{other} has it too, and no agent: run `quorate revert killer` there"
                ));
                assert!(other.manifest(ControllerManager).contains(&flag.argument()));
                other.run("revert killer --yes").await.exits(0);
            }
            eventually("the standbys to give it up", async || each(Host::configuration) == before)
                .await;
            eventually("the last revert to end", async || first.is_lock_free().await).await;
            assert_eq!(attended.runs().await.last().unwrap()["user"], "agent:recall");
            steady_leader(ControllerManager).await;
        });
    }
}

#[test]
fn a_change_is_not_blamed_for_leaders_that_die_of_another_on_other_masters() {
    without_agents(Setup::KUBEADM, async || {
        let (killer, good) = (kills_leaders(), Flag::good(ControllerManager));
        let first = leader(ControllerManager).await;
        for standby in first.others() {
            standby.run(format!("apply {killer} --yes")).await.exits(0);
        }
        first.run(format!("apply {good} --yes")).await.exits(0).says("that lack this change");
        assert!(good.runs_on(first));
    });
}

#[test]
fn a_change_is_rolled_back_if_masters_whose_leaders_die_cannot_be_seen_to_lack_it() {
    without_agents(Setup::KUBEADM, async || {
        let (killer, first) = (kills_leaders(), leader(ControllerManager).await);
        for standby in first.others() {
            standby.run(format!("apply {killer} --yes")).await.exits(0);
        }
        let edit = json!({"component": "kube-controller-manager", "env": {"A": "new"}});
        let change = first.change_file("variable", json!([edit]));
        first.run(format!("apply {change} --yes")).await.exits(5);
        assert_eq!(first.variable(ControllerManager, "A"), None);
    });
}

#[test]
fn unchanged_leaders_hand_over_until_the_canary_leads() {
    for setup in [Setup::KUBEADM, Setup::PLATFORM9] {
        scenario(setup, async || {
            let first = leader(Scheduler).await;
            // No manifest changes, so no lease is passed on in a restart, and a standby is the canary.
            let report = M1
                .run("rollout --component kube-scheduler --restart --yes --canary")
                .await
                .exits(0);
            let changed = items(&report["masters"]).iter().filter(|row| row["state"] == "changed");
            let changed = Vec::from_iter(changed.map(|row| Host::named(&row["node"])));
            assert_eq!(
                (&report["state"], changed),
                (&json!("paused"), vec![leader(Scheduler).await])
            );
            let mut changes = column(&first.runs_of(&report).await, "change");
            changes.dedup();
            assert_eq!(changes, ["leader-hand-over"]);
            assert_eq!(M1.run("rollout abort --yes").await.exits(0)["state"], "aborted");
        });
    }
}

#[test]
fn a_leader_that_a_condition_exempts_does_not_prove_the_change() {
    scenario(Setup::KUBEADM, async || {
        let (exempt, before) = (leader(ControllerManager).await, each(Host::configuration));
        exempt.write("/etc/exempt", "");
        let mut edit = kills_leaders().edit();
        edit["unless"] = json!([{"file": "/etc/exempt"}]);
        let change = exempt.change_file("killer", json!([edit]));
        let report = exempt.run(format!("rollout {change} --yes")).await.exits(5);

        assert!(contains(&report["failure"], "a controller cannot start"));
        let mut changes = column(&exempt.runs_of(&report).await, "change");
        changes.dedup();
        assert_eq!(changes, ["leader-hand-over"]);
        steady_leader(ControllerManager).await;
        assert_eq!(each(Host::configuration), before);
    });
}

#[test]
fn a_copy_that_cannot_start_after_a_hand_over_does_not_keep_the_others_from_rolling_back() {
    scenario(Setup::KUBEADM, async || {
        let (first, flag) = (leader(Scheduler).await, Flag::bad(Scheduler, Defect::CrashAsLeader));
        first.write("/etc/exempt", "");
        with(|world| world.masters[first.0].kubelet.broken = Some(Scheduler));
        let mut edit = flag.edit();
        edit["unless"] = json!([{"file": "/etc/exempt"}]);
        let change = first.change_file("killer", json!([edit]));
        first.run(format!("rollout {change} --yes")).await.exits(6).says("kube-scheduler");
        assert_eq!(flag.count(), 0);
        assert_ne!(steady_leader(Scheduler).await, first);
    });
}
