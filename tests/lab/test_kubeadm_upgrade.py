"""Changes stay through `kubeadm join` and `kubeadm upgrade`."""

import base64
import json
import os
from contextlib import contextmanager

import pytest

from harness import APISERVER, CONTROLLER_MANAGER, ETCD, KUBEADM_1_33, SCHEDULER, Master, agent, wait_for
from harness.changes import CONFIG, written
from harness.lab import lab
from harness.package import DEB
from harness.waiting import repeating

NEXT = "1.34.3"
GATE = "PodDisruptionConditions"
LEADS = "    - --leader-elect=true\n"
QUOTA = "--quota-backend-bytes=3221225472"
KEY = "/etc/kubernetes/encryption.key"
ISSUERS = ["https://kubernetes.default.svc.cluster.local", "https://a.lab.invalid"]
CHANGES = {
    "issuers": {"component": APISERVER, "flags": {"repeat": {"service-account-issuer": ISSUERS}}},
    "own-address": {"component": APISERVER, "flags": {"set": {"external-hostname": "${node.address}"}}},
    "old-gate": {"component": CONTROLLER_MANAGER, "featureGates": {GATE: True}},
    "max-pods": {"component": "kubelet", "config": {"maxPods": 150}},
}
NAMES = {*CHANGES, "audit-logging", "encryption-at-rest"}
QUICK_REPAIR = "agent: {quiet: 10s, rescan: 3s}\n"
# It has no CoreDNS, and its pause image never ends, as the Job of that check would have to.
NOT_IN_THE_LAB = "SystemVerification,CoreDNSUnsupportedPlugins,CoreDNSMigration,CreateJob"


def declare(cluster):
    """One rollout, and the second time one with nothing to do."""
    m1, key = cluster.m1, base64.b64encode(os.urandom(32)).decode()
    for master in cluster:
        master.run("sh", "-c", f"umask 077; test -e {KEY} || cat >{KEY}", stdin=key).expect()
        master.write(CONFIG, QUICK_REPAIR)
    agent.start(cluster)
    for name, edit in CHANGES.items():
        m1.write(f"/root/kept/{name}.yaml", written(name, edit))
    for name in NAMES - set(CHANGES):
        m1.write(f"/root/kept/{name}.yaml", m1.run("quorate", "recipes", name).expect().stdout)
    m1.quorate("rollout", "-f", "/root/kept", "--yes", deadline=900).expect()


def in_force(master):
    changes = master.run("quorate", "drift", "-o", "json").json()["changes"]
    return {change["change"] for change in changes if change["state"] in ("holds", "superseded")}


def assert_runs_with_all(master):
    argv = master.argv(APISERVER)
    assert [a.partition("=")[2] for a in argv if a.startswith("--service-account-issuer=")] == ISSUERS
    assert f"--external-hostname={master.address}" in argv and "--audit-log-maxage=30" in argv


def max_pods(cluster, host):
    return cluster.m1.kubectl_json("get", "node", host.node_name)["status"]["capacity"]["pods"]


@contextmanager
def apiservers_of(masters):
    """Every command line that an apiserver is seen with."""
    seen = set()
    with repeating(lambda: seen.update(filter(None, (master.argv(APISERVER) for master in masters))), 0.1):
        yield seen


def all_encrypt(seen):
    return seen and all(any(a.startswith("--encryption-provider-config=") for a in argv) for argv in seen)


@pytest.mark.on(KUBEADM_1_33)
def test_a_fourth_master_joins_with_the_same_changes_and_leaves_nothing_in_the_way(cluster, binary, tmp_path):
    m1, new = cluster.m1, Master(5, cluster.flavour)
    declare(cluster)
    m1.quorate("rollout", "-f", "-", "--yes", stdin=written("not-in-a-patch", removal())).expect()
    lab("add-host")
    DEB.install(new, DEB.pack(binary, tmp_path))
    new.write(CONFIG, QUICK_REPAIR)
    create = ("quorate", "bundle", "create", "--node-name", new.name, "--node-address", new.address)
    new.quorate("bundle", "install", stdin=m1.run(*create).expect().stdout).expect()
    assert new.run("stat", "-c", "%a", KEY, "/etc/kubernetes/encryption/config.yaml").stdout == "600\n600\n"
    join = "/etc/kubernetes/kubeadm.yaml"
    new.write(join, new.read(join) + "patches: {directory: /etc/kubernetes/patches}\n")
    with apiservers_of([new]) as seen:
        new.run("kubeadm", "join", "--config", join).expect()
        assert_runs_with_all(new)
        wait_for(lambda: in_force(new) == in_force(m1) >= NAMES, 300, "the same changes", interval=3)
    assert all_encrypt(seen) and max_pods(cluster, new) == "150"
    agent.wait_for_event(new, "ChangeApplied", "not-in-a-patch")
    wait_for(lambda: m1.run("quorate", "drift", "--all").code == 0, 60, "the new master's report")
    assert len(m1.quorate("drift", "--all", "-o", "json").expect().json()["masters"]) == 4

    # The new master has no run of its own for this.
    m1.quorate("rollout", "revert", "old-gate", "--yes").expect()
    assert GATE not in " ".join(new.argv(CONTROLLER_MANAGER))

    new.run("kubeadm", "reset", "--force").expect()
    lab("remove-host")
    m1.kubectl("delete", "node", new.name).expect()
    agent.wait_for_agents(m1, 3)
    wait_for(lambda: m1.quorate("drift", "--all").code == 0, 120, "the removed master to be forgotten", interval=3)
    m1.quorate("rollout", "revert", "not-in-a-patch", "--yes").expect()
    agent.stop(cluster)


def removal():
    return {"component": SCHEDULER, "flags": {"remove": ["bind-address"]}}


def check(master, *more):
    return master.quorate("upgrade", "check", NEXT, "-o", "json", *more)


@pytest.mark.on(KUBEADM_1_33)
def test_an_upgrade_by_hand_ends_with_every_change_once_the_check_has_cleared_the_way(cluster):
    m1, m2, m3 = cluster
    declare(cluster)
    lab("offer", NEXT)
    found = check(m1).expect(3).json()
    assert [(f["kind"], f["change"]) for f in found["findings"]] == [("gate", "old-gate")]
    assert GATE in found["findings"][0]["summary"] and "-file" not in str(found["unasked"])
    assert [note for note in found["unasked"] if "hand edit" in note] == [
        "hand edits and changes from `apply` on m2, m3; run this command there too"
    ]
    assert m1.sh("find /run /etc/kubernetes -maxdepth 2 -name 'quorate-*' -o -name '*dryrun*'").stdout == ""

    path, policy = m2.manifest_path(SCHEDULER), "/etc/kubernetes/audit/policy.yaml"
    manifest, rules = m2.read(path), m2.read(policy)
    m2.write(path, manifest.replace(LEADS, f"{LEADS}    - --v=3\n    - --feature-gates={GATE}=true\n"))
    m2.write(policy, rules.replace("audit.k8s.io/v1", "audit.k8s.io/v1beta1"))
    found = check(m2).expect(3).json()
    assert sorted(f["kind"] for f in found["findings"]) == ["file", "gate", "hand-edit"]
    assert {"component": SCHEDULER, "flags": {"set": {"v": "3"}}} in found["fix"]["edits"]
    assert any(f"of {SCHEDULER} is dropped, and {NEXT} rejects it" in note for note in found["notes"])
    # The change cannot mend the policy.
    assert "kind: Change" in m2.quorate("upgrade", "check", NEXT, "--fix").expect(3).stdout
    m2.write(path, manifest)
    m2.write(policy, rules)
    wait_for(lambda: m2.argv(SCHEDULER) and "--v=3" not in m2.argv(SCHEDULER), 120, "the scheduler as it was")
    etcd = m1.manifest_path(ETCD)
    m1.write(etcd, m1.read(etcd).replace("    - etcd\n", f"    - etcd\n    - {QUOTA}\n"))
    wait_for(lambda: QUOTA in m1.argv(ETCD), 120, "etcd with the hand edit")
    cluster.wait_healthy()

    fix = m1.quorate("upgrade", "check", NEXT, "--fix").expect().stdout
    m1.quorate("rollout", "-f", "-", "--yes", stdin=fix).expect()
    check(m3).expect()
    next_kubelet = ("--kubelet", f"/opt/{NEXT}/kubelet")
    check(m3, *next_kubelet).expect()
    m3.quorate("apply", "--component", "kubelet", "--name", "gate", "--feature-gate", f"{GATE}=true", "--yes").expect()
    (finding,) = check(m3, *next_kubelet).expect(3).json()["findings"]
    assert (finding["kind"], finding["change"]) == ("gate", "gate") and f"kubelet {NEXT} rejects" in finding["summary"]
    m3.quorate("revert", "gate", "--yes").expect()
    m1.kubectl("create", "secret", "generic", "before", "--from-literal=a=b").expect()

    with apiservers_of(cluster) as seen:
        for master in cluster:
            master.run("ln", "-sf", f"/opt/{NEXT}/kubeadm", "/usr/local/bin/kubeadm").expect()
            step = ("apply", "--yes", f"v{NEXT}") if master is m1 else ("node",)
            master.run("kubeadm", "upgrade", *step, f"--ignore-preflight-errors={NOT_IN_THE_LAB}").expect()
        for master in cluster:
            wait_for(lambda m=master: m.run("quorate", "drift").code == 0, 600, f"the changes on {master}", interval=3)
            agent.wait_for_event(master, "ChangeApplied", "by agent:drift", deadline=120)
    assert all_encrypt(seen)
    for master in cluster:
        assert in_force(master) >= NAMES and f"kube-apiserver:v{NEXT}" in master.read(master.manifest_path(APISERVER))
        assert_runs_with_all(master)
        assert QUOTA in master.argv(ETCD)
        kubelet = master.process("kubelet")
        master.sh("systemctl restart kubelet").expect()
        configz = ("get", "--raw", f"/api/v1/nodes/{master.node_name}/proxy/configz")
        running = wait_for(lambda configz=configz: m1.kubectl(*configz).expect(), 60, "the new kubelet").json()
        assert running["kubeletconfig"]["maxPods"] == 150 and master.process("kubelet") != kubelet
    assert "maxPods" not in m1.kubectl("-n", "kube-system", "get", "cm", "kubelet-config", "-o", "json").expect().stdout
    assert json.loads(m3.kubectl("get", "secret", "before", "-o", "json").expect().stdout)["data"] == {"a": "Yg=="}
    assert "quorate/owned" in m1.kubectl("-n", "kube-system", "get", "configmap", "kubeadm-config", "-o", "json").stdout
    # No other test can use a cluster that has been upgraded.
    lab("down")
