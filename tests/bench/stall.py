"""Time an outside client's writes while a dry run looks at an etcd of 1 GB. Needs a kubeadm lab.

usage: stall.py QUORATE_BINARY
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from comparison import ROUNDS, note, print_table
from harness import ETCD, KUBEADM, Client, Cluster, agent
from harness.changes import harmless

SECONDS = 12
BALLAST = """
import base64, http.client, json, os, ssl
tls = ssl.create_default_context(cafile="/etc/kubernetes/pki/etcd/ca.crt")
tls.load_cert_chain(*(f"/etc/kubernetes/pki/etcd/healthcheck-client.{end}" for end in ("crt", "key")))
etcd = http.client.HTTPSConnection("127.0.0.1", 2379, context=tls)
value = base64.b64encode(os.urandom(100_000)).decode()
for batch in range(1000):
    keys = (base64.b64encode(f"/ballast/{batch}/{n}".encode()).decode() for n in range(10))
    puts = [{"requestPut": {"key": key, "value": value}} for key in keys]
    etcd.request("POST", "/v3/kv/txn", json.dumps({"success": puts}))
    assert json.load(etcd.getresponse())["succeeded"]
"""


def measure(cluster: Cluster, size: str, loads: dict[str, Callable[[], object]]) -> None:
    for name, load in [*loads.items()] * ROUNDS:
        with Client(cluster) as client:
            end = time.monotonic() + SECONDS
            while time.monotonic() < end:
                load()
                time.sleep(2)
        note(f"{size}: the median write, ms", name, 1000 * statistics.median(client.write_seconds))
        note(f"{size}: the slowest write, ms", name, 1000 * max(client.write_seconds))
        note(f"{size}: failed requests", name, len(client.failures))


def main(binary: str) -> None:
    cluster = Cluster(KUBEADM)
    cluster.install(binary)
    agent.start(cluster)
    m1 = cluster.m1

    def size() -> str:
        status = m1.etcdctl("endpoint", "status", "-w", "json").expect().json()[0]["Status"]
        return f"{status['dbSize'] / 1e6:.0f} MB"

    def hash_on_every_member() -> None:
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda m: m.etcdctl("--command-timeout=2m", "endpoint", "hashkv").expect(), cluster))

    loads: dict[str, Callable[[], object]] = {
        "nothing": lambda: None,
        "rollout --dry-run": lambda: m1.run("quorate", "rollout", "--dry-run", *harmless(ETCD)).expect(0),
    }
    # The masters share their processors with the client, so any work at all slows a write a little.
    measure(cluster, size(), loads)
    m1.run("python3", "-", stdin=BALLAST).expect()
    os.sync()
    cluster.wait_healthy()
    loads["hashing on every member"] = hash_on_every_member
    measure(cluster, size(), loads)
    print_table("An outside client", *loads)


if __name__ == "__main__":
    main(*sys.argv[1:])
