"""Time the rewrite of 10,000 Secrets beside `kubectl get | kubectl replace`. Needs a kubeadm lab that is up.

usage: rewrite.py QUORATE_BINARY
"""

import base64
import json
import os
import sys
import time

from comparison import ROUNDS, note, print_table
from harness import Cluster, Master, agent, lab, wait_for
from harness.secrets import fill, stored_keys

SECRETS = 10_000
FILE = "/etc/kubernetes/encryption/config.yaml"
PASSES = [{"name": "rewrite", "reencrypt": ["secrets"]}]
CHANGE = json.dumps({"apiVersion": "quorate/v1", "kind": "Change", "name": "rewrite", "passes": PASSES})
TOOLS = {
    "quorate": "quorate rollout --yes -f -",
    "kubectl": "kubectl get secrets -A -o json | kubectl replace -f - >/dev/null",
}


def writes_with(master: Master, key: str) -> bool:
    name = f"probe-{time.time_ns()}"
    master.run("kubectl", "create", "secret", "generic", name, f"--server=https://{master.address}:6443").expect()
    stored = master.etcdctl("get", f"/registry/secrets/default/{name}", "-w", "json").expect().json()["kvs"][0]
    return f":{key}:".encode() in base64.b64decode(stored["value"])


def switch_key(cluster: Cluster, keys: list[dict[str, str]]) -> str:
    """Gives every apiserver a new key to write with, so that every Secret is out of date."""
    name = f"bench{len(keys)}"
    keys.insert(0, {"name": name, "secret": base64.b64encode(os.urandom(32)).decode()})
    resources = [{"resources": ["secrets"], "providers": [{"secretbox": {"keys": keys}}]}]
    config = {"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": resources}
    for master in cluster:
        master.write(FILE, json.dumps(config))
    wait_for(lambda: all(writes_with(master, name) for master in cluster), 300, "the new key")
    cluster.wait_healthy()
    return name


def main(binary: str) -> None:
    cluster = Cluster(lab.running_kind() or sys.exit("no lab is up"))
    m1 = cluster.m1
    cluster.install(binary)
    agent.start(cluster)
    m1.quorate("rotate", "encryption-key", "--yes", deadline=1500).expect(0)
    (first,) = stored_keys(m1)
    keys = [{"name": first, "secret": m1.read(f"/etc/kubernetes/encryption-keys/secretbox.{first}.key").strip()}]
    fill(cluster, SECRETS)
    for _ in range(ROUNDS):
        for tool, command in TOOLS.items():
            key = switch_key(cluster, keys)
            seconds = m1.run("bash", "-o", "pipefail", "-c", command, stdin=CHANGE, deadline=3600).expect().seconds
            assert stored_keys(m1) == {key}
            note("Until all are rewritten, s", tool, seconds)
    print_table(f"{SECRETS:,} Secrets", *TOOLS)


if __name__ == "__main__":
    main(*sys.argv[1:])
