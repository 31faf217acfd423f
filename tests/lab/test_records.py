"""quorate's records in etcd, through damage, a replaced key and a restore."""

import json
from contextlib import ExitStack

import pytest

from harness import COMPONENTS, ETCD, QUICK_1_34, SCHEDULER, agent, wait_for
from harness.changes import CONFIG, fatal, harmless, lock, replaced

pytestmark = pytest.mark.on(QUICK_1_34)
WHY = ("--reason", "a test", "--yes")
ROLLOUTS = "/quorate/state/rollouts"
MEMORY = "/var/lib/quorate/records"
SIGNING_KEY = "/etc/kubernetes/pki/sa.key"
NEW_KEY = "/etc/kubernetes/pki/front-proxy-ca.key"

TAKE_DOWN = "mkdir /root/away; mv /etc/kubernetes/manifests/*.yaml /root/away"
BRING_UP = "mv /root/away/* /etc/kubernetes/manifests; rmdir /root/away; systemctl restart kubelet"
RESTORE = """set -e
etcdctl snapshot restore /root/snapshot.db --data-dir /root/restored --name {name} \
    --initial-cluster {members} --initial-advertise-peer-urls https://{address}:2380
rm -r /var/lib/etcd/member /root/snapshot.db
mv /root/restored/member /var/lib/etcd
rmdir /root/restored
"""


@pytest.fixture(autouse=True)
def own_records(cluster):
    """The keys and epochs of these tests must not outlast them."""
    agent.start(cluster)
    yield
    agent.stop(cluster)
    cluster.m1.etcdctl("del", "--prefix", "/quorate/").expect()
    for master in cluster:
        master.run("rm", "-rf", MEMORY).expect()


def pin(cluster, name):
    """Rolls out an irreversible change that m3 has already, so that only etcd tells m3 of the pin."""
    change = harmless(SCHEDULER)
    edits = [{"component": SCHEDULER, "flags": {"set": dict([change.flag.split("=")])}}]
    head = {"apiVersion": "quorate/v1", "kind": "Change", "name": name}
    cluster.m3.quorate("apply", "-f", "-", "--yes", stdin=json.dumps({**head, "edits": edits})).expect(0)
    passes = [{"name": "only", "irreversible": True, "edits": edits}]
    cluster.m1.quorate("rollout", "-f", "-", "--yes", stdin=json.dumps({**head, "passes": passes})).expect(0)


def dry_run(master, change=None):
    return master.quorate("rollout", *(change or harmless(SCHEDULER)), "--dry-run")


def runs(master):
    return master.run("quorate", "history", "-o", "json").expect().json()["runs"]


def forget(master):
    """Makes it like a master that has just joined."""
    master.sh(f"systemctl stop quorate; rm -r {MEMORY}; systemctl start quorate").expect()


def test_records_outlive_a_replaced_signing_key_and_damage_is_refused(cluster):
    m1, m2, m3 = cluster
    pin(cluster, "pinned")
    bad = fatal(SCHEDULER)
    m2.quorate("apply", *bad, "--yes").expect(5)

    def assert_records_hold():
        for master in cluster:
            wait_for(lambda master=master: not lock(master)["rejected"], 60, f"{master} to read every record")
        agent.wait_for_agents(m1, 3)
        dry_run(m1).expect(0)
        assert "must never be undone, and" in m3.quorate("revert", "pinned", "--yes").expect(3).stderr
        assert "failed on m2" in m3.quorate("apply", *bad, "--yes").expect(3).stderr
        assert "pinned" in m3.quorate("drift").stdout

    with ExitStack() as keys:
        new = m1.read(NEW_KEY)
        keys.enter_context(replaced(m1, SIGNING_KEY, new))
        assert_records_hold()
        assert "on m2, m3 has another key" in m1.quorate("records", "rekey", *WHY).expect(3).stderr

        keys.enter_context(replaced(m2, CONFIG, f"keyFile: {NEW_KEY}\n"))
        keys.enter_context(replaced(m3, SIGNING_KEY, new))
        m1.run("systemctl", "restart", "quorate").expect()
        forget(m3)
        assert_records_hold()
        assert lock(m3)["trustsReplacedKey"]
        assert m3.sh(f"stat -c %a {MEMORY} {MEMORY}/memory.json").stdout.split() == ["700", "600"]

        wait_for(lambda: m2.quorate("records", "rekey", *WHY).code == 0, 60, "every agent to have the new key")
        forget(m1)
        assert_records_hold()
        assert not any(lock(master)["trustsReplacedKey"] for master in cluster)

        m1.etcdctl("put", ROLLOUTS, "garbled").expect()
        for refused in (dry_run(m1), m3.quorate("drift"), m3.quorate("revert", "pinned", "--yes")):
            assert f"records set-aside {ROLLOUTS}" in refused.expect(3).stderr
        assert agent.rollout(m2)["state"] == "unreadable"
        m2.quorate("apply", *harmless(SCHEDULER), "--yes").expect(0)
        assert m1.etcdctl("get", ROLLOUTS, "--print-value-only").stdout == "garbled\n"

        m1.quorate("records", "set-aside", "/quorate/state/epoch", *WHY).expect(2)
        m1.quorate("records", "set-aside", ROLLOUTS, *WHY).expect(0)
        m1.etcdctl("put", "/quorate/state/lock", "also-garbled").expect()
        m1.quorate("lock", "release", "--force", *WHY).expect(0)
        copies = m1.etcdctl("get", "--prefix", "/quorate/aside/", "--print-value-only").stdout
        assert copies.split() == ["also-garbled", "garbled"]
        assert [record["action"] for record in lock(m3)["overrides"]][-3:] == ["rekey", "set-aside", "forced-release"]
        dry_run(m1).expect(0)


def restore(cluster, snapshot):
    members = ",".join(f"{master}=https://{master.address}:2380" for master in cluster)
    for master in cluster:
        master.write("/root/snapshot.db", snapshot)
        master.sh(TAKE_DOWN).expect()
    wait_for(lambda: not any(m.process(name) for m in cluster for name in COMPONENTS), 120, "everything to stop")
    for master in cluster:
        master.sh(RESTORE.format(name=master, members=members, address=master.address)).expect()
    for master in cluster:
        master.sh(BRING_UP).expect()
    cluster.wait_healthy()


def test_a_rollout_in_a_restored_snapshot_does_not_go_on(cluster):
    m1, change = cluster.m1, harmless(ETCD)
    rollout = m1.quorate("rollout", *change, "--canary", "1", "--yes", "-o", "json").expect(0).json()
    (first,) = (master for master in cluster if change.runs_on(master))
    snapshot = (first.root / runs(first)[-1]["snapshot"].lstrip("/")).read_bytes()
    m1.quorate("rollout", "abort", "--yes").expect(0)
    assert not lock(m1)["etcdRestored"]
    before = [runs(master) for master in cluster]

    # The first master's agent stays up throughout. The others are told of nothing after the snapshot.
    others = [master for master in cluster if master is not first]
    for master in others:
        master.sh(f"systemctl stop quorate; rm -r {MEMORY}").expect()
    restore(cluster, snapshot)
    for master in others:
        master.run("systemctl", "start", "quorate").expect()

    for master in cluster:
        agent.wait_for_event(master, "EtcdRestored", "confirm-restore", deadline=120)
        report = agent.rollout(master)
        assert (report["id"], report["state"], report["etcdRestored"]) == (rollout["id"], "abandoned", True)
        assert "restored from a snapshot" in master.quorate("status").expect(0).stdout
    wait_for(lambda: lock(m1)["state"] == "free", 60, "the old holder to free the restored lock")
    assert "records confirm-restore" in dry_run(m1).expect(3).stderr

    assert "\nquorate_etcd_restored 1\n" in agent.metrics(m1)
    assert "records confirm-restore" in m1.quorate("doctor").expect(0).stdout

    m1.quorate("records", "confirm-restore", *WHY).expect(0)
    assert not any(lock(master)["etcdRestored"] or lock(master)["rejected"] for master in cluster)
    assert [runs(master) for master in cluster] == before
    assert not any(change.runs_on(master) for master in cluster)
    agent.wait_for_agents(m1, 3)
    m1.quorate("rollout", *harmless(SCHEDULER), "--yes").expect(0)
