//! The CIS benchmark's report, and its fix.

use super::harness::*;

fn control<'a>(report: &'a Output, id: &str) -> &'a Value {
    items(&report["controls"]).iter().find(|control| control["id"] == id).unwrap()
}

fn fixable(report: &Output) -> Vec<&str> {
    let fixable = items(&report["controls"]).iter().filter(|control| control["inFix"] == true);
    fixable.map(|control| control["id"].as_str().unwrap()).collect()
}

async fn roll_out_fix() {
    M1.write("/root/fix.yaml", &M1.run("cis --fix").await.exits(0)["fix"].to_string());
    M1.run("rollout --yes -f /root/fix.yaml").await.exits(0);
}

async fn apply(host: Host, flags: &[&str]) {
    let flags = String::from_iter(flags.iter().map(|flag| format!(" --set-flag {flag}")));
    host.run(format!("apply --yes --accept anonymous-health --component kube-apiserver{flags}"))
        .await
        .exits(0);
}

#[test]
fn the_fix_leaves_no_fixable_control_failing_and_is_reverted_whole() {
    scenario(Setup::KUBEADM, async || {
        let (before, first) = (each(Host::configuration), M2.run("cis").await.exits(3));
        for id in ["1.1.1", "1.2.1", "1.2.15", "1.2.16", "1.3.1", "1.4.1", "3.2.1", "4.1.9"] {
            assert!(fixable(&first).contains(&id), "{}", control(&first, id));
            assert_eq!(column(&control(&first, id)["hosts"], "status"), ["fail"; 3]);
        }
        assert!(contains(&control(&first, "1.2.11")["leftOut"], "preloaded"));

        roll_out_fix().await;
        let second = M3.run("cis").await.exits(3);
        assert_eq!((fixable(&second), &second["fix"]), (vec![], &Value::Null));
        assert!(fixable(&first).iter().all(|id| control(&second, id)["status"] == "pass"));
        M1.run("drift --all").await.exits(0);
        assert!(
            M2.read("/etc/kubernetes/authentication/config.yaml")
                .unwrap()
                .contains("configmaps/cluster-info")
        );

        M1.run("rollout revert cis --yes").await.exits(0);
        assert_eq!(each(Host::configuration), before);
        let has_answers = with(|world| {
            world.etcd().keys.keys().any(|key| {
                key.ends_with(b"/m2")
                    && !key.starts_with(b"/quorate/state")
                    && !key.ends_with(b"plans/m2")
            })
        });
        assert!(!has_answers);
    });
}

#[test]
fn the_fix_replaces_no_stricter_setting_on_any_master() {
    scenario(Setup::KUBEADM, async || {
        let log = "audit-log-path=/etc/kubernetes/pki/audit.log";
        apply(M1, &[log, "audit-log-maxage=7", "audit-log-maxbackup=20"]).await;
        apply(M2, &[log, "audit-log-maxbackup=20", "audit-log-maxage=90", "anonymous-auth=false"])
            .await;
        let report = M1.run("cis").await.exits(3);
        assert!(contains(&control(&report, "1.2.1")["leftOut"], "another master"));
        assert!(contains(&control(&report, "1.2.19")["leftOut"], "could delete audit logs"));

        roll_out_fix().await;
        let has =
            |argument: &str| each(|host| host.arguments(Apiserver).iter().any(|it| it == argument));
        assert_eq!(has("--audit-log-maxage=30"), [true, false, true]);
        assert_eq!(
            [has("--audit-log-maxage=90"), has("--anonymous-auth=false")],
            [[false, true, false]; 2]
        );
        assert_eq!(has("--audit-log-maxbackup=10"), [false, false, true]);
    });
}

#[test]
fn no_fix_is_printed_while_a_master_cannot_be_asked() {
    scenario(Setup::KUBEADM, async || {
        M3.set_agent(false);
        let report = M1.run("cis --fix").await.exits(3).says("m3: its agent has not answered");
        assert_eq!(report["fix"], Value::Null);
    });
}
