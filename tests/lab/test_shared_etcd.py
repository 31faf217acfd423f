"""etcd as others use it too: its clients, another cluster, and a second etcd for Events."""

import json
import re

import pytest

from harness import APISERVER, ETCD, QUICK_1_34, changes
from harness.changes import CONFIG, harmless, replaced
from harness.jobs import installed, written

pytestmark = pytest.mark.on(QUICK_1_34)


def hashes(master):
    metrics = master.run("curl", "-fsS", "http://127.0.0.1:2381/metrics").expect().stdout
    return int(re.search(r"(?m)^etcd_mvcc_hash_rev_duration_seconds_count (\d+)", metrics)[1])


def test_members_hash_their_data_only_on_request_and_before_etcd_itself_changes(cluster):
    m1, m2, _ = cluster
    before = hashes(m2)
    for component in (APISERVER, ETCD):
        m1.quorate("apply", *harmless(component), "--dry-run").expect(0)
    m1.quorate("apply", *harmless(), "--yes").expect(0)
    assert hashes(m2) == before
    m1.quorate("apply", *harmless(ETCD), "--yes").expect(0)
    assert hashes(m2) > before


def test_the_plan_says_when_the_apiserver_is_stopped_for_its_etcd(cluster):
    etcd = {"component": ETCD, "flags": {"set": {"log-level": "warn"}}}
    apiserver = {"component": APISERVER, "flags": {"set": {"event-ttl": "7h"}}}

    def stops_it(*edits):
        plan = cluster.m1.quorate("plan", "-f", "-", "-o", "json", stdin=changes.written("steps", *edits)).expect(0)
        return f"stop {APISERVER} until its etcd member is replaced" in plan.json()["steps"]

    assert stops_it(etcd) and not stops_it(etcd, apiserver)


def test_an_etcd_whose_records_belong_to_another_cluster_is_refused(cluster):
    m1, pids = cluster.m1, cluster.m1.pids()
    m1.etcdctl("put", "/theirs/namespaces/kube-system", "-").expect()
    m1.etcdctl("put", "/quorate/cluster", json.dumps({"format": 1, "prefix": "/theirs", "keyId": "other"})).expect()
    refusal = m1.quorate("apply", *harmless(), "--yes")
    assert refusal.code != 0 and "/theirs" in refusal.output and m1.pids() == pids

    m1.etcdctl("del", "--prefix", "/theirs/").expect()
    m1.quorate("apply", *harmless(), "--yes").expect(0)
    assert "/registry" in m1.etcdctl("get", "/quorate/cluster").expect().stdout


@pytest.mark.usefixtures("agents")
def test_a_reboot_is_refused_where_it_would_stop_the_only_etcd_for_events(cluster):
    m3, path, pki = cluster.m3, cluster.m3.manifest_path(APISERVER), "/etc/kubernetes/pki/etcd"
    url, peer = f"https://{m3.address}:2479", f"http://{m3.address}:2480"
    events = m3.start(
        *("bash", "-c", 'exec -a events /lab/bin/etcd --data-dir "$(mktemp -d)" "$@"', "-"),
        *(f"--listen-client-urls={url}", f"--advertise-client-urls={url}", f"--initial-cluster=default={peer}"),
        *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
        *(f"--cert-file={pki}/server.crt", f"--key-file={pki}/server.key"),
    )
    events.wait_for_output("ready to serve client requests")
    line = f"    - {APISERVER}\n"
    manifest = m3.read(path).replace(line, f"{line}    - --etcd-servers-overrides=/events#{url}\n")
    job = written(command=["/bin/true"], rebootIf=["/bin/true"])
    # With no kubelet, the manifest changes and the apiserver stays.
    m3.run("systemctl", "stop", "kubelet").expect()
    with replaced(m3, path, manifest), replaced(m3, CONFIG, "timeouts: {cluster: 2s}"), installed([m3], job) as name:
        refusal = m3.quorate("jobs", "run", name, "--yes")
    m3.run("systemctl", "start", "kubelet").expect()
    assert refusal.code != 0 and f"the etcd at {url}" in refusal.output
