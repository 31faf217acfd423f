//! Files that the apiserver reads again without a restart.

use super::harness::*;
use crate::simulation::rest::unrest;

const FILE: &str = "/etc/kubernetes/authentication/config.yaml";

fn add_issuer(name: &str) -> String {
    format!(
        "--recipe structured-authentication --param issuerUrl=https://{name}.example --param clientId=k8s"
    )
}

fn loaded(host: Host) -> String {
    with(|world| world.masters[host.0].processes[&Apiserver].authentication.loaded.clone())
}

fn signs_in(name: &str) -> Vec<bool> {
    each(|host| loaded(host).contains(&format!("url: https://{name}.example")))
}

#[test]
fn a_second_issuer_is_added_and_taken_away_with_no_restart() {
    scenario(Setup::KUBEADM, async || {
        M1.run(format!("rollout --yes {}", add_issuer("first"))).await.exits(0);
        let (pids, before) = (each(Host::pids), M1.read(FILE));
        assert_eq!(
            M1.run(format!("plan {}", add_issuer("second"))).await.exits(0)["disruption"],
            "reload"
        );
        M1.run(format!("rollout --yes {}", add_issuer("second"))).await.exits(0);
        assert_eq!([signs_in("first"), signs_in("second")], [[true; 3]; 2]);
        M2.run("drift --all").await.exits(0);

        let fields = json!({"jwt[issuer.url=https://second.example]": null});
        let files = json!([{"flag": "authentication-config", "fields": fields}]);
        let remove = M1
            .change_file("remove", json!([{"component": "kube-apiserver", "configFiles": files}]));
        M1.run(format!("rollout --yes {remove}")).await.exits(3).says("nobody could sign in");
        M1.run(format!("rollout --yes --accept sign-in {remove}")).await.exits(0);
        assert_eq!(
            (signs_in("second"), M1.read(FILE), each(Host::pids)),
            (vec![false; 3], before, pids)
        );
    });
}

#[test]
fn a_file_that_the_apiserver_rejects_gets_its_old_bytes_back_with_no_restart() {
    scenario(Setup::KUBEADM, async || {
        M1.run(format!("rollout --yes {}", add_issuer("first"))).await.exits(0);
        let before = (each(Host::pids), each(|host| host.read(FILE)));
        M1.run(format!("rollout --yes {}", add_issuer("rejected")))
            .await
            .exits(5)
            .says("kube-apiserver rejects");
        assert_eq!(((each(Host::pids), each(|host| host.read(FILE))), unrest()), (before, None));
    });
}

#[test]
fn undoing_a_killed_run_waits_until_the_old_file_is_loaded_again() {
    without_agents(Setup::KUBEADM, async || {
        M1.run(format!("apply --yes {}", add_issuer("first"))).await.exits(0);
        let before = (M1.pids(), loaded(M1));
        let run = M1.start(format!("apply --yes {}", add_issuer("second")));
        eventually("the new file to load", async || loaded(M1) != before.1).await;
        run.kill();
        M1.run("recover --undo --yes").await.exits(0);
        assert_eq!((M1.pids(), loaded(M1)), before);
    });
}

#[test]
fn a_file_that_loads_and_locks_clients_out_is_rolled_back() {
    scenario(Setup::KUBEADM, async || {
        M1.run(format!("apply --yes {}", add_issuer("first"))).await.exits(0);
        let before = (M1.pids(), loaded(M1));
        M1.run(format!("apply --yes {}", add_issuer("lockout")))
            .await
            .exits(5)
            .says("not accepted");
        assert_eq!((M1.pids(), loaded(M1)), before);
    });
}

#[test]
fn a_file_is_not_taken_away_while_it_has_a_field_that_was_added_by_hand() {
    scenario(Setup::KUBEADM, async || {
        M1.run(format!("apply --yes {}", add_issuer("first"))).await.exits(0);
        M1.write(FILE, &(M1.read(FILE).unwrap() + "anonymous: {enabled: true}\n"));
        M1.run("revert structured-authentication --yes").await.exits(3).says("also has anonymous");
    });
}

#[test]
fn a_field_that_the_apiserver_does_not_know_is_refused_with_its_line() {
    scenario(Setup::KUBEADM, async || {
        M1.run(format!("apply --yes {}", add_issuer("first"))).await.exits(0);
        let before = M1.read(FILE).unwrap();
        let files = json!([{"path": FILE, "fields": {"anonymus.enabled": false}}]);
        let typo =
            M1.change_file("typo", json!([{"component": "kube-apiserver", "configFiles": files}]));
        let line = format!("line {}: unknown field `anonymus`", before.lines().count() + 1);
        M1.run(format!("apply --yes {typo}")).await.exits(3).says(&line).says("anonymous");
        assert_eq!(M1.read(FILE).unwrap(), before);
    });
}
