"""Encryption at rest: turning it on, rotating the key, and what is refused on the way."""

import base64
import json
import os

import pytest

from harness import APISERVER, ONE_MASTER, QUICK_1_34, agent, wait_for
from harness.changes import CONFIG, lock, replaced, written
from harness.secrets import stored_keys

RECIPE = ("rollout", "--recipe", "encryption-at-rest", "--yes", "-o", "json")
FOLDER = "/etc/kubernetes/encryption"
FILE = f"{FOLDER}/config.yaml"
KEYS = {"key1": "/etc/kubernetes/encryption.key", "key2": "/etc/kubernetes/key2"}
SNAPSHOTS = "/var/lib/quorate/snapshots"
CLEAR = "text-in-clear"
FROZEN = """
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: frozen}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [secrets]}]
  validations: [{expression: "object.metadata.name != 'frozen'"}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: frozen}
spec: {policyName: frozen, validationActions: [Deny]}
"""


def new_key(name, *masters):
    key = base64.b64encode(os.urandom(32)).decode()
    for master in masters:
        master.run("sh", "-c", f"umask 077; cat >{KEYS[name]}", stdin=key).expect()
    return key


def using(*names):
    """The edit that gives the apiserver these keys, in this order."""

    def provider(name):
        return (
            {name: {}}
            if name == "identity"
            else {"secretbox": {"keys": [{"name": name, "secret": f"${{secret.{name}}}"}]}}
        )

    resources = [{"resources": ["secrets"], "providers": [provider(name) for name in names]}]
    content = {"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": resources}
    secrets = {name: KEYS[name] for name in names if name in KEYS}
    return {
        "component": APISERVER,
        "flags": {"set": {"encryption-provider-config": FILE}},
        "volumes": [{"name": "encryption", "hostPath": FOLDER, "readOnly": True}],
        "files": [{"path": FILE, "content": json.dumps(content), "secrets": secrets}],
    }


def send(master, command, edit, code):
    return master.quorate(command, "-f", "-", "--yes", stdin=written("keys", edit), deadline=1500).expect(code)


def create(master, *names):
    secret = {"apiVersion": "v1", "kind": "Secret", "stringData": {"k": CLEAR}}
    items = [secret | {"metadata": {"name": name}} for name in names]
    return master.kubectl("create", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))


def assert_all_read(cluster, name):
    for master in cluster:
        secret = cluster.m1.kubectl_json("get", "secret", name, f"--server=https://{master.address}:6443")
        assert base64.b64decode(secret["data"]["k"]).decode() == CLEAR


def assert_no_trace(cluster, key, outputs):
    for master in cluster:
        runs = master.run("quorate", "history", "-o", "json").expect().json()["runs"][-3:]
        outputs += [master.run("quorate", "history", run["run"]).expect() for run in runs]
        outputs.append(master.sh("journalctl -o verbose; cat /var/lib/quorate/runs/*/journal.jsonl").expect())
    outputs.append(cluster.m1.etcdctl("get", "--prefix", "/").expect())
    assert not any(key in output.output for output in outputs)


@pytest.mark.on(QUICK_1_34)
@pytest.mark.usefixtures("agents")
def test_the_recipe_leaves_no_secret_in_clear_and_cannot_be_undone(cluster):
    m1, _, m3 = cluster
    # More than one page of etcd.
    create(m1, "frozen", *(f"old-{number}" for number in range(60))).expect()
    m1.kubectl("apply", "-f", "-", stdin=FROZEN).expect()
    for master in cluster:
        master.run("mkdir", "-p", "-m", "700", SNAPSHOTS).expect()
        master.etcdctl("snapshot", "save", f"{SNAPSHOTS}/000001-20260101-000000-0123abcd.db").expect()
    pids = [master.pids() for master in cluster]

    new_key("key1", m3)
    new_key("key1", m1, cluster.m2)
    assert f"{KEYS['key1']} is not the same" in m1.quorate(*RECIPE).expect(3).stderr
    key = new_key("key1", *cluster)
    outputs = [send(m1, "rollout", using("key1", "identity"), 3)]
    assert "m2 has no encryption file" in outputs[0].stderr and "in second place" in outputs[0].stderr
    for master in (m1, cluster.m2):
        master.run("rm", KEYS["key1"]).expect()
    outputs.append(m1.quorate(*RECIPE[:3], "--dry-run").expect(0))
    assert "+  write secretbox key key1" in outputs[1].stdout
    assert [master.pids() for master in cluster] == pids and stored_keys(m1) == {"identity"}

    outputs.append(m1.quorate(*RECIPE, deadline=1500).expect(6))
    assert "1 of secrets could not be rewritten" in outputs[2].stderr and "default/frozen" in outputs[2].stderr
    m1.kubectl("delete", "-f", "-", stdin=FROZEN).expect()
    m1.quorate("rollout", "abort", "--yes")
    pending = (*RECIPE[:3], "--dry-run", "--exit-code")
    m1.quorate(*pending).expect(10)
    assert m1.quorate(*RECIPE).expect(0).json()["state"] == "done"
    m1.quorate(*pending).expect(0)

    assert stored_keys(m1) == {"key1"}
    assert_all_read(cluster, "frozen")
    for master in cluster:
        assert master.sh(f"ls {SNAPSHOTS}/*.db").code == 0
        assert master.run("grep", "-r", CLEAR, SNAPSHOTS, "/var/lib/etcd/member/snap/db").code == 1
    assert_no_trace(cluster, key, outputs)

    with replaced(m1, CONFIG, "agent: {blocker: [/bin/sh, -c, 'echo not today; exit 1']}"):
        again = m1.start_quorate(*RECIPE)
        wait_for(lambda: "not today" in m3.quorate("rollout", "status").stdout, 60, "the rewrite to be held back")
    assert again.wait().expect(0).json()["state"] == "unchanged"
    assert "never be undone" in m1.quorate("rollout", "revert", "encryption-at-rest", "--yes").expect(3).stderr
    last = m3.quorate("history", "-o", "json").json()["runs"][-1]["run"]
    assert "never be undone" in m3.quorate("revert", last, "--yes").expect(3).stderr
    assert "does not replace the encryption file" in m1.quorate(*RECIPE, "--param=provider=aescbc").expect(3).stderr
    assert lock(m1)["state"] == "free"


@pytest.mark.on(QUICK_1_34)
def test_a_key_is_rotated_only_in_safe_steps(cluster):
    m1, m2, m3 = cluster
    if not m1.exists(FILE):
        new_key("key1", *cluster)
    first = ("key1", "identity") if m1.exists(FILE) else ("identity", "key1")
    key = new_key("key2", *cluster)
    create(m1, "before-rotation").expect()
    (old,) = stored_keys(m1)
    added, promoted = using(*first, "key2"), using("key2", *first)

    # With no agents, one master at a time.
    pids = m1.pids()
    outputs = [send(m1, "apply", promoted, 3)]
    assert "which another master cannot read" in outputs[0].stderr and m1.pids() == pids
    outputs += [send(master, "apply", added, 0) for master in (m1, m2)]
    assert "m3 " in send(m1, "apply", promoted, 3).stderr
    send(m3, "apply", added, 0)
    send(m1, "apply", promoted, 0)
    create(m1, "during-rotation").expect()
    assert stored_keys(m1) == {old, "key2"}
    assert_all_read(cluster, "during-rotation")
    refusal = send(m1, "apply", using("key2"), 3).stderr
    assert "would lose" in refusal and old in refusal
    assert "would lose secretbox key key2" in m2.quorate("revert", "keys", "--yes").expect(3).stderr

    agent.start(cluster)
    passes = [
        {"name": "promote", "edits": [promoted]},
        {"name": "rewrite", "reencrypt": ["secrets"]},
        {"name": "retire", "edits": [using("key2")]},
    ]
    change = json.dumps({"apiVersion": "quorate/v1", "kind": "Change", "name": "rotate", "passes": passes})
    outputs.append(m1.quorate("rollout", "-f", "-", "--yes", stdin=change, deadline=1500).expect(0))
    agent.stop(cluster)
    assert stored_keys(m1) == {"key2"} and "key1" not in m3.read(FILE)
    assert_all_read(cluster, "before-rotation")
    assert_no_trace(cluster, key, outputs)


@pytest.mark.on(ONE_MASTER)
def test_a_failed_run_keeps_a_key_that_has_written_and_only_then(cluster):
    m1, sound = cluster.m1, using("key1", "identity")
    new_key("key1", m1)
    failing = sound | {"probes": {"readiness": {"httpGet": {"path": "/no-such-path"}}}}
    apply = ("apply", "-f", "-", "--yes", "--allow-outage", "--retry")

    with replaced(m1, CONFIG, "timeouts: {verify: 60s}"):
        m1.quorate(*apply, stdin=written("keys", failing)).expect(5)
        assert not m1.exists(FILE)
        run = m1.start_quorate(*apply, stdin=written("keys", failing))
        wait_for(lambda: f"--encryption-provider-config={FILE}" in m1.argv(APISERVER), 120, "the new apiserver")
        wait_for(lambda: create(m1, "meanwhile").code == 0, 60, "a Secret")
        assert "the old configuration lacks secretbox key key1" in run.wait().expect(6).stderr

    repaired = sound | {"probes": {"readiness": {"httpGet": {"path": "/readyz"}}}}
    m1.quorate(*apply, stdin=written("repair", repaired)).expect(0)
    assert_all_read(cluster, "meanwhile")
    assert lock(m1)["state"] == "free"
