"""Changes as declarations: a directory from CI, drift and its repair from any master, and `--prune`."""

import json
import re

import pytest

from harness import (
    APISERVER,
    COMPONENTS,
    CONTROLLER_MANAGER,
    KUBEADM_1_33,
    QUICK_1_34,
    SCHEDULER,
    Workstation,
    wait_for,
)
from harness.changes import Change, written
from harness.lab import SOURCE

pytestmark = pytest.mark.usefixtures("agents")

DIRECTORY = "/root/five"
POLICY = "/etc/kubernetes/audit/policy.yaml"


def flags(component, **values):
    return {"component": component, "flags": {"set": {name.replace("_", "-"): v for name, v in values.items()}}}


def kubeadm_config(master):
    found = master.kubectl_json("-n", "kube-system", "get", "configmap", "kubeadm-config")
    return found["data"], found["metadata"].get("annotations")


def patches(master):
    return master.sh("grep -r '' /etc/kubernetes/patches | sort").stdout


def first_bytes(cluster):
    manifests = [master.read(master.manifest_path(component)) for master in cluster for component in COMPONENTS]
    return manifests, kubeadm_config(cluster.m1), [master.exists("/etc/kubernetes/five") for master in cluster]


def states(master, name):
    masters = master.run("quorate", "changes", "-o", "json").expect().json()["masters"]
    return [next((c["state"] for c in m["changes"] if c["change"] == name), None) for m in masters]


@pytest.mark.on(KUBEADM_1_33)
def test_a_directory_rolls_out_as_one_is_pruned_and_gives_the_first_bytes_back(cluster):
    m1, m2, _ = cluster
    before, patches_before = first_bytes(cluster), patches(m2)
    side = {"path": "/etc/kubernetes/five/note", "upload": "note.txt"}
    five = {
        "ttl": flags(APISERVER, event_ttl="2h", max_requests_inflight="500"),
        "plugins": {
            "component": APISERVER,
            "flags": {"addMembers": {"enable-admission-plugins": ["AlwaysPullImages"]}},
        },
        "gc": flags(CONTROLLER_MANAGER, terminated_pod_gc_threshold="12000"),
        "own": {"component": SCHEDULER, "env": {"OTEL_SERVICE_NAME": "${node.name}"}},
        "note": {"component": SCHEDULER, "files": [side], "flags": {"remove": ["bind-address"]}},
    }
    m1.write(f"{DIRECTORY}/note.txt", "${node.name} stays text\n")
    for name, edit in five.items():
        m1.write(f"{DIRECTORY}/{name}.yaml", written(name, edit))
    rollout = ("rollout", "-f", DIRECTORY, "--prune")

    plan = m1.quorate(*rollout, "--dry-run", "--exit-code").expect(10).stdout
    assert "configmap/kubeadm-config" in plan and "value: NodeRestriction,AlwaysPullImages" in plan
    assert first_bytes(cluster) == before
    done = m1.quorate(*rollout, "--yes", "--reason", "the first five", "-o", "json").expect().json()
    for master in cluster:
        runs = master.quorate("history", "-o", "json").json()["runs"]
        changes = [run["change"] for run in runs if run["rollout"] == done["id"]]
        assert [name for name in changes if name != "leader-hand-over"] == ["five"]
        assert master.read(side["path"]) == "${node.name} stays text\n"
        patch = "/etc/kubernetes/patches/kube-scheduler-quorate+strategic.json"
        wait_for(lambda m=master, p=patch: f'"value": "{m}"' in m.read(p), 30, "the patch")
    assert "event-ttl" in str(kubeadm_config(m2)) and "OTEL" not in str(kubeadm_config(m2))

    pids = [master.pids() for master in cluster]
    m1.quorate(*rollout, "--dry-run", "--exit-code").expect(0)
    assert m1.quorate(*rollout, "--yes", "-o", "json").expect().json()["state"] == "unchanged"
    assert [master.pids() for master in cluster] == pids
    assert "the first five" in m2.quorate("changes").expect().stdout
    assert "event-ttl: 2h" in m2.quorate("changes", "ttl").expect().stdout
    assert "the first five" in m2.quorate("history", "--all").expect().stdout
    assert "+    - --event-ttl=2h" in m2.quorate("history", done["id"]).expect().stdout

    m1.write(f"{DIRECTORY}/ttl.yaml", written("ttl", flags(APISERVER, event_ttl="3h")))
    m1.run("rm", f"{DIRECTORY}/gc.yaml").expect()
    m1.quorate(*rollout, "--yes").expect()
    for master in cluster:
        running = " ".join((*master.argv(APISERVER), *master.argv(CONTROLLER_MANAGER), str(kubeadm_config(master))))
        assert "--event-ttl=3h" in running and "AlwaysPullImages" in running
        assert "max-requests-inflight" not in running and "terminated-pod-gc" not in running
    assert [states(m2, name) for name in ("ttl", "gc")] == [["holds"] * 3, [None] * 3]

    m1.sh(f"rm {DIRECTORY}/*").expect()
    m1.quorate(*rollout, "--yes").expect()
    assert first_bytes(cluster) == before
    wait_for(lambda: patches(m2) == patches_before, 30, "the patches to be as they were")


@pytest.mark.on(KUBEADM_1_33)
def test_the_guide_to_ci_works_as_written_and_an_altered_policy_is_seen_and_mended(cluster, binary, tmp_path):
    m1, m2, m3 = cluster
    workstation = Workstation(cluster, tmp_path)
    (tmp_path / "bin/quorate").symlink_to(binary)
    for block in re.findall(r"```sh\n(.*?)```", (SOURCE / "docs/git.md").read_text(), re.DOTALL):
        workstation.run("sh", "-ec", block).expect()
    policy = (tmp_path / "cluster/policy.yaml").read_text()
    assert all(master.read(POLICY) == policy for master in cluster)

    m3.write(POLICY, policy.replace("Metadata", "None"))
    wait_for(lambda: re.search(r"m3 +drifted +\S+ has other content", m2.run("quorate", "drift").stdout), 30, "drift")
    assert "m3 is not known to have audit" in m2.quorate("drift", "--all").expect(3).stderr
    assert "audit on m3" in m1.quorate("health").stdout and "quorate sync" in m1.quorate("doctor").stdout
    untouched = m1.pids()
    m2.quorate("sync", "--yes").expect()
    assert m3.read(POLICY) == policy and m1.pids() == untouched
    m2.quorate("drift", "--all").expect()

    stored = m1.kubectl("-n", "kube-system", "get", "configmap", "kubeadm-config", "-o", "json").expect().json()
    text = stored["data"]["ClusterConfiguration"]
    patch = json.dumps({"data": {"ClusterConfiguration": text.replace(POLICY, "/elsewhere")}})
    m1.kubectl("-n", "kube-system", "patch", "configmap", "kubeadm-config", "-p", patch).expect()
    assert "kubeadm-config has lost --audit-policy-file" in m2.quorate("drift").expect(3).stdout
    m2.quorate("sync", "--yes").expect()
    assert kubeadm_config(m1)[0]["ClusterConfiguration"] == text and m1.pids() == untouched
    m2.quorate("drift").expect()
    m2.quorate("rollout", "revert", "audit", "--yes").expect()
    assert not any(master.exists("/etc/kubernetes/audit") for master in cluster)


@pytest.mark.on(KUBEADM_1_33)
def test_a_rollout_that_fails_leaves_kubeadms_config_as_it_was(cluster):
    before = first_bytes(cluster)
    passes = [
        {"name": "good", "edits": [flags(SCHEDULER, v="3")]},
        {"name": "bad", "edits": [flags(SCHEDULER, tls_min_version="NoSuch")]},
    ]
    change = json.dumps({"apiVersion": "quorate/v1", "kind": "Change", "name": "fails", "passes": passes})
    rollout = cluster.m1.start_quorate("rollout", "-f", "-", "--yes", "--retry", stdin=change)
    wait_for(lambda: kubeadm_config(cluster.m2) != before[1], 300, "the first pass in kubeadm-config")
    rollout.wait().expect(5)
    assert first_bytes(cluster) == before


@pytest.mark.on(QUICK_1_34)
def test_hand_edits_become_a_change_and_a_master_that_would_keep_it_fails_the_revert(cluster):
    m1, m2, m3 = cluster
    flag, path = Change(SCHEDULER, "--kube-api-burst=101"), m3.manifest_path(SCHEDULER)
    name = flag.flag[2:].partition("=")[0]
    m3.write(path, m3.quorate("edit", *flag, "--manifest", path).expect().stdout)

    def drafted():
        change = m1.run("quorate", "sync", "--like", "m3", "-o", "json").json()["change"]
        edits = [edit for edit in change["edits"] if edit["component"] == SCHEDULER] if change else []
        return edits and edits[0].get("flags", {}).get("set", {}).get(name) == flag.value

    wait_for(drafted, 180, "the mirror pod to show the edit", interval=2)
    m1.quorate("rollout", *flag, "--name", "adopted", "--yes").expect()
    assert "m3: this master would keep" in m2.quorate("rollout", "revert", "adopted", "--yes").expect(3).stderr
    assert all(flag.runs_on(master) for master in cluster)
    m2.quorate("rollout", "revert", "adopted", "--yes", "--accept", "kept").expect()
    assert [flag.runs_on(master) for master in cluster] == [False, False, True]

    assert m3.quorate("apply", *flag, "--name", "own", "--yes", "-o", "json").expect().json()["outcome"] == "unchanged"
    wait_for(lambda: states(m1, "own") == [None, None, "holds"], 30, "the report of m3")
    m3.quorate("revert", "own", "--yes").expect()
    wait_for(lambda: states(m1, "own") == [None] * 3, 30, "the report of m3")
