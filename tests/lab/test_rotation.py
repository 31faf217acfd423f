"""`quorate rotate`: the encryption key and the service-account key."""

import base64
import json
import time
from pathlib import Path

import pytest

from harness import APISERVER, KUBEADM, KUBESPRAY, PLATFORM9, QUICK_1_20, agent, wait_for
from harness.changes import harmless, lock, replaced, written
from harness.secrets import fill, stored_keys, using_secrets, using_token

pytestmark = pytest.mark.usefixtures("agents")
ENCRYPTION = ("rotate", "encryption-key", "--yes", "-o", "json")
SIGNING = ("rotate", "service-account-key", "--yes", "-o", "json")
FILE = "/etc/kubernetes/encryption/config.yaml"
KEYS = "/etc/kubernetes/encryption-keys"
PKI = "/etc/kubernetes/pki"
LEGACY = {
    "apiVersion": "v1",
    "kind": "Secret",
    "type": "kubernetes.io/service-account-token",
    "metadata": {"name": "legacy", "annotations": {"kubernetes.io/service-account.name": "default"}},
}


def read_all(cluster, names):
    """Through every apiserver."""
    query = "-o=jsonpath={range .items[*]}{.metadata.name} {.data.name}{'\\n'}{end}"
    for master in cluster:
        listing = cluster.m1.run("kubectl", "get", "secrets", query, f"--server=https://{master.address}:6443")
        found = dict(line.split(" ") for line in listing.expect().stdout.splitlines())
        assert [name for name in names if base64.b64decode(found.get(name, "")).decode() != name] == []


def assert_no_trace(cluster, secrets, outputs):
    """etcd's database and log hold all of its history."""
    outputs += [cluster.m1.quorate(*command, "-o", "json") for command in (["rollout", "status"], ["changes"])]
    for master in cluster:
        outputs.append(master.sh("journalctl -o verbose; cat /var/lib/quorate/runs/*/journal.jsonl").expect())
        stored = [path.read_bytes() for path in Path(f"{master.root}/var/lib/etcd/member").glob("*/*")]
        assert any(b"/secrets-1/" in content for content in stored)
        for secret in secrets:
            forms = (secret.encode(), base64.b64decode(secret), base64.b64encode(secret.encode())[:40])
            assert not any(form in content for form in forms for content in stored)
    assert not any(secret in output.output for secret in secrets for output in outputs)


@pytest.mark.on(KUBEADM)
@pytest.mark.spoils
def test_ten_thousand_secrets_are_encrypted_and_rotated_under_a_client(cluster):
    m1, m2, m3 = cluster
    names = fill(cluster, 10_000)
    outputs = [m1.quorate("rotate", "encryption-key", "--dry-run").expect(0)]
    assert "pass 2 (write), which can never be undone" in outputs[0].stdout
    assert "It takes a reload and no restart" in outputs[0].stdout
    assert not any(master.exists(KEYS) for master in cluster)

    with using_secrets(cluster, names) as traffic:
        outputs.append(m1.quorate(*ENCRYPTION, deadline=1500).expect(0))
    (old,) = stored_keys(m1)
    assert traffic.wrong == [] and traffic.succeeded > 100 and old != "identity"

    pids = [master.pids()[APISERVER] for master in cluster]
    with using_secrets(cluster, names) as traffic:
        outputs.append(m2.quorate(*ENCRYPTION, deadline=1500).expect(0))
    assert traffic.wrong + traffic.unserved == [] and traffic.succeeded > 100
    assert "objects by this master" in outputs[-1].stderr
    assert [master.pids()[APISERVER] for master in cluster] == pids
    (new,) = stored_keys(m1)
    assert new != old and all(old not in master.read(FILE) for master in cluster)
    read_all(cluster, names)
    keys = [m3.read(f"{KEYS}/secretbox.{name}.key").strip() for name in (old, new)]
    assert_no_trace(cluster, keys, outputs)
    m3.quorate("drift", "--all").expect(0)
    assert FILE in m1.kubectl("get", "cm", "-n", "kube-system", "kubeadm-config", "-o", "yaml").stdout


def cut_power_in(cluster, number, state, detail=""):
    """Of a master other than m1, where the command runs."""

    def find():
        rollout = agent.rollout(cluster.m1)
        rows = rollout["masters"] if rollout["pass"] == number and rollout["change"] == "encryption-key" else []
        return next((row for row in rows[1:] if row["state"] == state and detail in row["detail"]), None)

    row = wait_for(find, 900, f"pass {number}")
    victim = next(master for master in cluster if master.node_name == row["node"])
    victim.power_off()
    victim.boot()


@pytest.mark.on(KUBEADM)
@pytest.mark.spoils
def test_a_power_cut_in_each_pass_loses_nothing_and_an_older_backup_restores(cluster):
    m1, *others = cluster
    for master in cluster:
        master.run("systemctl", "enable", "quorate").expect()
    # Encryption as a person sets it up, with the file mounted by itself and no `identity`.
    key = {"name": "key1", "secret": base64.b64encode(b"0123456789abcdef").decode()}
    config = {"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration"}
    config["resources"] = [{"resources": ["secrets"], "providers": [{"aescbc": {"keys": [key]}}]}]
    path = "/etc/kubernetes/enc.yaml"
    m1.run("kubectl", "delete", "secrets", "-A", "--all").expect()
    flag = {"flags": {"set": {"encryption-provider-config": path}}, "volumes": [{"name": "enc", "hostPath": path}]}
    for master in cluster:
        master.write(path, json.dumps(config))
    by_hand = written("enc", {"component": APISERVER, **flag})
    m1.quorate("rollout", "-f", "-", "--yes", "--accept", "encryption", stdin=by_hand).expect(0)
    before = fill(cluster, 3000)
    backup = m1.quorate("etcd", "backup", "-o", "json").expect(0).json()["id"]

    names = list(before)
    with using_secrets(cluster, names) as traffic:
        command = m1.start_quorate(*ENCRYPTION)
        cut_power_in(cluster, 1, "changing", "verify")
        cut_power_in(cluster, 2, "changing", "verify")
        cut_power_in(cluster, 3, "planning", "rewriting")
        cut_power_in(cluster, 4, "changing", "verify")
        assert command.wait(900).expect(0).json()["state"] == "done"
    (new,) = stored_keys(m1)
    assert traffic.wrong == [] and new != "key1" and all("key1" not in master.read(path) for master in cluster)
    read_all(cluster, names)

    rotated = m1.read(path)
    rejoins = [master.start_quorate("etcd", "rejoin", "--yes", "--wait-for-restore") for master in others]
    assert "needs the retired aescbc key key1" in m1.quorate("etcd", "restore", backup, "--yes").expect(0).stderr
    for rejoin in rejoins:
        rejoin.wait().expect(0)
    cluster.wait_healthy()
    assert stored_keys(m1) == {"key1"}
    read_all(cluster, before)
    # A master that has no member of etcd runs neither command.
    m1.write(path, rotated)
    assert m1.quorate(*ENCRYPTION, "--reinstate").expect(0).json()["changed"] and key["secret"] in m1.read(path)


def start_pod(cluster):
    """Returns a function that reads the token which the kubelet has given it."""
    m1, name = cluster.m1, f"pod-{time.time_ns()}"
    host = cluster.worker if cluster.kind == KUBEADM else m1
    token = {"name": "token", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}}
    container = {"name": "a", "image": "lab.invalid/pause:lab", "command": ["busybox", "sleep", "9999"]}
    container["volumeMounts"] = [{"name": "token", "mountPath": "/token"}]
    spec = {"containers": [container], "volumes": [token], "nodeName": host.node_name, "hostNetwork": True}
    spec |= {"automountServiceAccountToken": False, "terminationGracePeriodSeconds": 0}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    uid = m1.kubectl("create", "-f", "-", "-o", "json", stdin=json.dumps(pod)).expect().json()["metadata"]["uid"]
    wait_for(lambda: m1.kubectl_json("get", "pod", name)["status"]["phase"] == "Running", 120, "the pod")
    path = Path(f"{host.root}/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~projected/token/token")
    return name, path.read_text


def answers(cluster, token):
    ask = ("curl", "-sk", "-o/dev/null", "-w%{http_code}", f"-HAuthorization: Bearer {token}")
    return {cluster.m1.run(*ask, f"https://{master.address}:6443/api").stdout for master in cluster}


@pytest.mark.on(KUBEADM, QUICK_1_20)
@pytest.mark.spoils
def test_tokens_work_throughout_a_rotation_and_old_ones_fail_once_the_key_is_dropped(cluster):
    m1, m2, m3 = cluster
    earlier = harmless()
    m1.quorate("rollout", "--yes", *earlier).expect(0)
    m1.kubectl("create", "-f", "-", stdin=json.dumps(LEGACY)).expect()
    wait_for(lambda: "data" in m1.kubectl_json("get", "secret", "legacy"), 60, "the Secret's token")
    (pod, token), old_key = start_pod(cluster), m1.read(f"{PKI}/sa.key")
    old_token, outputs = token(), [m1.quorate(*SIGNING[:2], "--dry-run").expect(0)]
    assert "pass 2 (sign), which can never be undone" in outputs[0].stdout and not m1.exists(f"{PKI}/sa.key.next")

    with using_token(cluster, token) as traffic:
        outputs.append(m2.quorate(*SIGNING, deadline=900).expect(0))
    assert traffic.wrong == [] and traffic.succeeded > 50 and answers(cluster, old_token) == {"200"}
    assert "--drop-old` before the next rotation" in m1.quorate(*SIGNING).expect(3).stderr
    users, (new_key,) = outputs[-1].json()["oldKeyUsers"], {master.read(f"{PKI}/sa.key") for master in cluster}
    assert "default/legacy" in users["secrets"] and f"default/{pod}" in users["pods"]
    assert new_key != old_key and not any(master.exists(f"{PKI}/sa.key.next") for master in cluster)
    assert "default/legacy" in m3.quorate(*SIGNING, "--drop-old").expect(3).stderr

    for secret in users["secrets"]:
        namespace, name = secret.split("/")
        m1.kubectl("patch", "secret", "-n", namespace, name, "-p", '{"data":{"token":null}}').expect()
    for namespace, name in (user.split("/") for user in users["pods"]):
        m1.kubectl("delete", "pod", "-n", namespace, name, "--force").expect()
    _, token = start_pod(cluster)
    with using_token(cluster, token) as traffic:
        outputs.append(m3.quorate(*SIGNING, "--drop-old", deadline=900).expect(0))
    refilled = base64.b64decode(m1.kubectl_json("get", "secret", "legacy")["data"]["token"]).decode()
    assert traffic.wrong == [] and answers(cluster, old_token) == {"401"} and answers(cluster, refilled) == {"200"}
    assert m1.quorate(*SIGNING, "--drop-old").expect(0).json()["state"] == "unchanged"
    assert_no_trace(cluster, [new_key.splitlines()[8], old_key.splitlines()[8]], outputs)

    assert "rotate-service-account-key" in m1.quorate("history", "--all").expect(0).stdout
    assert earlier.flag.split("=")[0].lstrip("-") in m2.quorate("drift", "--all").expect(0).stdout
    m3.quorate("rollout", "--yes", *harmless()).expect(0)
    assert lock(m1)["state"] == "free" and "rekey" not in m1.quorate("lock", "status").output


@pytest.mark.on(KUBESPRAY)
@pytest.mark.spoils
def test_both_keys_are_rotated_with_an_etcd_host_and_an_older_backup_restores(cluster, binary, tmp_path):
    (m1, m2), names = cluster, fill(cluster, 100)
    old, drop = m1.read(f"{PKI}/sa.pub"), (*SIGNING, "--drop-old", "--accept", "tokens")
    with agent.on_etcd_host(cluster, binary, tmp_path) as host:
        m1.quorate(*SIGNING, deadline=1200).expect(0)
        backup = m1.quorate("etcd", "backup", "-o", "json").expect(0).json()["id"]
        assert "share-key" in m1.quorate(*drop).expect(3).stderr
        host.quorate("etcd", "install-key", stdin=m1.run("quorate", "etcd", "share-key").expect().stdout).expect(0)
        wait_for(lambda: m1.quorate(*drop, "--dry-run").code == 0, 120, "the host's agent to have the new key")
        for command in (drop, ENCRYPTION):
            assert m1.quorate(*command, deadline=1200).expect(0).json()["state"] == "done"
        assert old not in m2.read(f"{PKI}/sa.pub") and "identity" not in stored_keys(m1)
        read_all(cluster, names)

        m1.run("chown", "nobody", "/var/lib/etcd").expect()
        rejoins = [other.start_quorate("etcd", "rejoin", "--yes", "--wait-for-restore") for other in (m2, host)]
        assert "tokens that no longer work" in m1.quorate("etcd", "restore", backup, "--yes").expect(0).stderr
        for rejoin in rejoins:
            rejoin.wait().expect(0)
        cluster.wait_healthy()
        read_all(cluster, names)
        assert lock(host)["rejected"] == [] and agent.rollout(m2)["change"] == "rotate-service-account-key"


@pytest.mark.on(KUBESPRAY)
def test_the_encryption_file_that_kubespray_writes_is_left_to_it(cluster):
    m1, path = cluster.m1, "/etc/kubernetes/ssl/secrets_encryption.yaml"
    manifest, flag = m1.manifest_path(APISERVER), "    - kube-apiserver\n"
    with_flag = m1.read(manifest).replace(flag, f"{flag}    - --encryption-provider-config={path}\n")
    m1.run("systemctl", "stop", "kubelet").expect()
    with replaced(m1, manifest, with_flag):
        refusal = m1.quorate(*ENCRYPTION)
    m1.run("systemctl", "start", "kubelet").expect()
    assert "would rename the new key" in refusal.expect(3).stderr


@pytest.mark.on(PLATFORM9)
def test_keys_and_certificates_that_platform9_writes_are_left_to_it(cluster):
    for command in (SIGNING, ("certs", "add-name", "a.example", "--yes")):
        assert "at each restart" in cluster.m1.quorate(*command).expect(3).stderr
    assert "has no command that renews" in cluster.m1.quorate("certs", "renew", "--yes").expect(3).stderr
    assert len(cluster.m1.quorate("certs", "-o", "json").json()["hosts"]) == 3
