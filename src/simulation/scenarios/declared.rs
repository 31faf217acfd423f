//! Changes as declarations: a directory of them, `--prune`, drift, and kubeadm's own configuration.

use super::harness::*;

const PATCH: &str = "/etc/kubernetes/patches/kube-scheduler-quorate+strategic.json";
const NOTE: &str = "/etc/kubernetes/five/note";

fn flags(component: Component, flags: Value) -> Value {
    json!([{"component": component.name(), "flags": flags}])
}

fn kubeadm_config() -> String {
    let map = with(|world| world.api.kubeadm_config.clone());
    let annotations = map["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
    json!([map["data"], annotations]).to_string()
}

fn everything() -> (Vec<Configuration>, String, Vec<bool>) {
    (each(Host::configuration), kubeadm_config(), each(|host| host.exists("/etc/kubernetes/five")))
}

/// The state of a change on each master.
async fn states(host: Host, name: &str) -> Value {
    let state = |master: &Value| {
        let found = items(&master["changes"]).iter().find(|it| it["change"] == name);
        found.map_or(Value::Null, |it| it["state"].clone())
    };
    items(&host.run("changes").await.exits(0)["masters"]).iter().map(state).collect()
}

#[test]
fn a_directory_rolls_out_as_one_is_pruned_and_gives_the_first_bytes_back() {
    scenario(Setup::KUBEADM, async || {
        let before = everything();
        M1.change_file(
            "ttl",
            flags(Apiserver, json!({"set": {"event-ttl": "2h", "max-requests-inflight": "500"}})),
        );
        M1.change_file(
            "modes",
            flags(
                Apiserver,
                json!({"addMembers": {"enable-admission-plugins": ["AlwaysPullImages"]}}),
            ),
        );
        M1.change_file(
            "gc",
            flags(ControllerManager, json!({"set": {"terminated-pod-gc-threshold": "12000"}})),
        );
        M1.change_file(
            "own",
            json!([{"component": "kube-scheduler", "env": {"OTEL_SERVICE_NAME": "${node.name}"}}]),
        );
        let mut note = flags(Scheduler, json!({"remove": ["bind-address"]}));
        note[0]["files"] = json!([{"path": NOTE, "upload": "note.txt"}]);
        M1.change_file("note", note);
        M1.write("/root/changes/note.txt", "${node.name} stays text\n");
        let rollout = async |options: &str| {
            M1.run(format!("rollout -f /root/changes --prune {options}")).await
        };

        rollout("--dry-run --exit-code")
            .await
            .exits(10)
            .says("configmap/kubeadm-config")
            .says("value: AlwaysPullImages");
        assert_eq!(everything(), before);
        let done = rollout("--yes --reason the~first~five").await.exits(0);
        for host in all() {
            let mut changes = column(&host.runs_of(&done).await, "change");
            changes.retain(|name| name != "leader-hand-over");
            assert_eq!(changes, ["changes"]);
            assert_eq!(host.read(NOTE).unwrap(), "${node.name} stays text\n");
            let own = format!(r#""value": "{host}""#);
            eventually("the patch", async || host.read(PATCH).is_some_and(|it| it.contains(&own)))
                .await;
        }
        assert!(kubeadm_config().contains("event-ttl") && !kubeadm_config().contains("OTEL"));

        let pids = each(Host::pids);
        rollout("--dry-run --exit-code").await.exits(0);
        assert_eq!(rollout("--yes").await.exits(0)["state"], "unchanged");
        assert_eq!(each(Host::pids), pids);
        M2.run("changes").await.exits(0).says("the first five");
        M2.run("changes ttl").await.exits(0).says("event-ttl: 2h");
        M2.run("history --all").await.exits(0).says("the first five");
        M2.run(format!("history {}", done["id"].as_str().unwrap()))
            .await
            .exits(0)
            .says("+    - --event-ttl=2h");

        M1.change_file("ttl", flags(Apiserver, json!({"set": {"event-ttl": "3h"}})));
        M1.remove("/root/changes/gc.yaml");
        rollout("--yes").await.exits(0);
        for host in all() {
            let arguments = [host.arguments(Apiserver), host.arguments(ControllerManager)].concat();
            let running = arguments.join(" ") + &kubeadm_config();
            assert!(running.contains("--event-ttl=3h") && running.contains("AlwaysPullImages"));
            assert!(
                !running.contains("max-requests-inflight")
                    && !running.contains("terminated-pod-gc")
            );
        }
        assert_eq!(states(M2, "ttl").await, json!(["holds", "holds", "holds"]));
        assert_eq!(states(M2, "gc").await, json!([null, null, null]));

        for file in ["ttl.yaml", "modes.yaml", "own.yaml", "note.yaml", "note.txt"] {
            M1.remove(&format!("/root/changes/{file}"));
        }
        rollout("--yes").await.exits(0);
        assert_eq!(everything(), before);
        eventually("the patches to go", async || !M2.exists(PATCH)).await;
    });
}

#[test]
fn a_rollout_that_fails_leaves_kubeadms_config_as_it_was() {
    scenario(Setup::KUBEADM, async || {
        let before = everything();
        let passes = json!([
            {"name": "good", "edits": [Flag::good(Scheduler).edit()]},
            {"name": "bad", "edits": [Flag::bad(Scheduler, Defect::Crash).edit()]},
        ]);
        let rollout = M1.start(format!(
            "rollout {} --yes",
            M1.change_file_with("fails", json!({"passes": passes}))
        ));
        eventually("the first pass in kubeadm-config", async || kubeadm_config() != before.1).await;
        rollout.ended().await.exits(5);
        assert_eq!(everything(), before);
    });
}

#[test]
fn hand_edits_become_a_change_and_a_master_that_would_keep_it_fails_the_revert() {
    scenario(Setup::KUBEADM, async || {
        let flag = Flag::good(Scheduler);
        flag.add_by_hand(M3);
        let is_drafted =
            async || M1.run("sync --like m3").await["change"]["edits"] == json!([flag.edit()]);
        eventually("the mirror pod to show the edit", is_drafted).await;
        M1.run(format!("rollout {flag} --name adopted --yes")).await.exits(0);
        M2.run("rollout revert adopted --yes").await.exits(3).says("m3: this master would keep");
        assert_eq!(flag.count(), 3);
        M2.run("rollout revert adopted --yes --accept kept").await.exits(0);
        assert_eq!(each(|host| flag.runs_on(host)), [false, false, true]);

        assert_eq!(
            M3.run(format!("apply {flag} --name own --yes")).await.exits(0)["outcome"],
            "unchanged"
        );
        eventually("the report of m3", async || {
            states(M1, "own").await == json!([null, null, "holds"])
        })
        .await;
        M3.run("revert own --yes").await.exits(0);
        eventually("the report of m3", async || {
            states(M1, "own").await == json!([null, null, null])
        })
        .await;
    });
}

#[test]
fn a_side_file_that_has_become_readable_to_all_has_drifted_and_sync_repairs_it() {
    for (key, value) in [("secret", json!(true)), ("mode", json!("0600"))] {
        without_agents(Setup::KUBEADM, async || {
            let path = "/etc/kubernetes/pki/token";
            let files = json!([{"path": path, "content": "text", key: value}]);
            let change =
                M1.change_file("token", json!([{"component": "kube-scheduler", "files": files}]));
            M1.run(format!("apply {change} --yes")).await.exits(0);
            let inode = with(|world| world.masters[0].disk.find(path.as_ref())).unwrap();
            with(|world| world.masters[0].disk.inodes[inode].mode = 0o644);
            M1.run("drift").await.exits(3).says(path);
            M1.run("sync --here --yes").await.exits(0);
            M1.run("drift").await.exits(0);
        });
    }
}

#[test]
fn a_change_in_a_directory_is_read_although_another_file_names_it_as_a_source() {
    without_agents(Setup::KUBEADM, async || {
        let flag = Flag::good(Scheduler);
        M1.change_file("named", json!([flag.edit()]));
        M1.write("/root/changes/pipeline.yaml", "{kind: Pipeline, source: named.yaml}");
        M1.run("plan -f /root/changes --exit-code").await.exits(10).says(&flag.argument());
    });
}
