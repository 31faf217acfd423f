"""Bringing etcd back: a member that rejoins, and a restore from a survivor or from S3."""

import base64
import json
import os
import time

import pytest

from harness import (
    APISERVER,
    ETCD,
    EXTERNAL,
    KUBEADM,
    KUBESPRAY,
    ONE_MASTER,
    QUICK_1_20,
    QUICK_1_34,
    agent,
    lab,
    s3,
    wait_for,
)
from harness.changes import harmless, lock
from harness.client import PATH
from harness.diagnosis import fault
from harness.writer import Writer

DATA = "/var/lib/etcd"
REJOIN = ("etcd", "rejoin", "--yes")
FROM_MEMBER = ("etcd", "restore", "--from-member", "--yes")
ETCD_CURL = (
    "curl -fsS --cacert /etc/kubernetes/pki/etcd/ca.crt --cert /etc/kubernetes/pki/etcd/peer.crt"
    " --key /etc/kubernetes/pki/etcd/peer.key"
)


@pytest.fixture
def members(cluster, agents, binary, tmp_path):
    """Every host that runs etcd, once its agent has seen the others."""

    def remembering(hosts):
        for host in hosts:
            wait_for(
                lambda host=host: host.read("/var/lib/quorate/etcd/cluster.json").count("peerUrls") == len(hosts),
                60,
                "it",
            )
        return hosts

    if cluster.kind == KUBESPRAY:
        with agent.on_etcd_host(cluster, binary, tmp_path) as host:
            yield remembering([*cluster, host])
    else:
        yield remembering(cluster.masters)
    for host in [*cluster, cluster.worker] if cluster.kind == KUBESPRAY else cluster:
        host.sh(f"rm -rf {DATA}/member.old-* /var/lib/quorate/etcd/backups {s3.SETTINGS}").expect()


def wipe(*hosts, how=f"rm -r {DATA}/member"):
    """Each member is then started again, with no data."""
    running = [(host, str(host.process(ETCD).pid)) for host in hosts]
    for host, pid in running:
        host.sh(f"kill -STOP {pid} && {how}").expect()
    for host, pid in running:
        host.run("kill", "-9", pid).expect()


def require_whole(cluster, members):
    cluster.wait_healthy()
    listed = members[0].etcdctl("member", "list", "-w", "json").expect().json()["members"]
    assert [it.get("isLearner", False) for it in listed] == [False] * len(members)
    cluster.m1.quorate("health", "--wait", "3m").expect(0)
    assert lock(cluster.m1)["state"] == "free"


def finish(*commands):
    results = [command.wait(600) for command in commands]
    print(*results, sep="\n")
    return [result.expect(0) for result in results]


def member_id(host):
    return host.etcdctl("endpoint", "status", "-w", "json").expect().json()[0]["Status"]["header"]["member_id"]


def create(master, prefix):
    master.kubectl("create", "configmap", name := f"{prefix}-{time.time_ns()}").expect()
    return name


def configmaps(master):
    return {item["metadata"]["name"] for item in master.kubectl_json("get", "configmaps")["items"]}


def require_relist(master, version):
    """A watcher resumes where it was, is told that this is too old, and lists again."""
    event = json.loads(master.kubectl("get", "--raw", f"{PATH}?watch=1&resourceVersion={version}").expect().stdout)
    assert (event["type"], event["object"]["code"]) == ("ERROR", 410)


@pytest.mark.on(QUICK_1_34, KUBEADM, KUBESPRAY, EXTERNAL, QUICK_1_20)
def test_a_wiped_member_rejoins_with_no_failed_write(cluster, members):
    # kubeadm's first master names only itself in --initial-cluster, and so starts an empty cluster.
    host, other = (members[0], members[1]) if cluster.kind == KUBEADM else (members[1], members[0])
    assert "nothing to do" in host.quorate(*REJOIN).expect(0).stdout
    # A new leader would send a short log again from its start, which would heal the member.
    for member in members:
        member.etcdctl("move-leader", f"{member_id(other):x}")
    with Writer(cluster, first=other) as writer:
        wait_for(lambda: writer.acknowledged, 30, "a write")
        wipe(host)
        assert "quorate etcd rejoin" in wait_for(lambda: fault(other, "etcd-member-down"), 60, "doctor")["advice"]
        assert "is a voter again" in host.quorate(*REJOIN).expect(0).stdout
    require_whole(cluster, members)
    assert writer.unserved == [] and writer.collect() == writer.acknowledged


@pytest.mark.on(QUICK_1_34)
def test_a_member_that_etcd_calls_corrupt_rejoins_and_the_alarm_goes(cluster, members):
    m1, _, m3 = members
    alarm = json.dumps({"action": "ACTIVATE", "alarm": "CORRUPT", "memberID": str(member_id(m3))})
    m1.sh(f"{ETCD_CURL} https://127.0.0.1:2379/v3/maintenance/alarm -d '{alarm}'").expect()
    assert "alarm names m3" in m1.quorate(*REJOIN).expect(3).output
    (old,) = m3.quorate(*REJOIN, "-o", "json").expect(0).json()["oldData"]
    assert m3.exists(f"{old}/snap/db")
    require_whole(cluster, members)


@pytest.mark.on(QUICK_1_34, EXTERNAL)
def test_a_removed_member_rejoins_although_the_command_is_killed_at_each_step(cluster, members):
    m1, _, m3 = members
    assert "still answers" in m1.quorate("etcd", "remove", "m3", "--yes").expect(3).output
    m3.power_off()
    m1.quorate("etcd", "remove", "m3", "--yes").expect(0)
    assert len(m1.etcdctl("member", "list", "-w", "json").expect().json()["members"]) == 2
    m3.boot()
    for step in ("stop the member, and", "remove it, and", "start it, and", "promote it\n", "prove that they work"):
        command = m3.start_quorate(*REJOIN)
        command.wait_for_output(f"->          {step}", 300)
        command.kill()
    assert lock(m1)["holder"]["node"] == "m3"
    m3.quorate(*REJOIN).expect(0)
    require_whole(cluster, members)


@pytest.mark.on(QUICK_1_34, KUBESPRAY, QUICK_1_20)
def test_a_survivor_and_two_rejoins_bring_back_every_write(cluster, members):
    m1, *others = members
    with Writer(cluster) as writer:
        wait_for(lambda: len(writer.acknowledged) > 10, 60, "some writes")
    # The database file lacks the last writes, which only the log has.
    m1.sh(f"cp {DATA}/member/snap/db /root/db.old").expect()
    last = create(m1, "last")
    create(m1, "flush")
    # With no files at all they could start, and the survivor would send them its short log.
    wipe(*others, how=f"truncate -s 0 {DATA}/member/wal/*.wal {DATA}/member/snap/db")
    m1.sh(f"mv /root/db.old {DATA}/member/snap/db").expect()
    accept = []
    if cluster.kind == QUICK_1_20:
        assert "cannot bump the revision" in m1.quorate(*FROM_MEMBER).expect(3).output
        accept = ["--accept", "old-revision"]

    began, first = time.monotonic(), others[0].start_quorate(*REJOIN)
    first.wait_for_output("waiting for its members, or for `quorate etcd restore`")
    restore = m1.start_quorate(*FROM_MEMBER, *accept)
    first.wait_for_output("waiting for the restore on")
    restore.wait_for_output(f"rejoin` on {'etcd3' if cluster.kind == KUBESPRAY else 'm3'}")
    finish(restore, first, others[1].start_quorate(*REJOIN))
    print(f"restored from a member in {time.monotonic() - began:.0f} s")
    require_whole(cluster, members)
    assert last in configmaps(m1) and writer.collect() == writer.acknowledged


@pytest.mark.on(QUICK_1_20)
def test_a_newer_etcdutl_bumps_the_revision_of_etcd_3_4(cluster, members):
    m1, *others = members
    before = create(m1, "before")
    backup = m1.quorate("etcd", "backup", "-o", "json").expect(0).json()["id"]
    after = create(m1, "after")
    version = m1.kubectl("get", "--raw", PATH).json()["metadata"]["resourceVersion"]
    lab.lab("fetch", "1.34.3")
    m1.write(tool := "/usr/local/bin/etcdutl", next(lab.STATE.glob("kubernetes-1.34.3-*/bin/etcdutl")).read_bytes())
    m1.run("chmod", "755", tool).expect()
    rejoins = [host.start_quorate(*REJOIN, "--wait-for-restore") for host in others]
    finish(m1.start_quorate("etcd", "restore", backup, "--yes"), *rejoins)
    m1.run("rm", tool).expect()
    require_whole(cluster, members)
    assert configmaps(others[0]) & {before, after} == {before}
    require_relist(others[0], version)


@pytest.mark.on(QUICK_1_34)
def test_a_killed_restore_finishes_and_fenced_members_that_return_stop_themselves(cluster, members):
    m1, m2, m3 = members
    before = create(m1, "before")
    m2.power_off()
    m3.power_off()
    restore = (*FROM_MEMBER, "--fenced", "m2,m3")
    for step in ("stop the control plane", "restore this member's data", "set the old data aside", "end the work"):
        command = m1.start_quorate(*restore)
        command.wait_for_output(f"->          {step}", 300)
        if "member's data" in step:
            wait_for(
                lambda: m1.run("pgrep", "-xf", r"etcd --data-dir=copy .*").code == 0, 60, "the scratch etcd", interval=0
            )
        command.kill()
    m1.quorate(*restore).expect(0)
    assert "quorate-etcd" not in m1.run("ctr", "-n", "k8s.io", "containers", "list").expect().stdout
    after = create(m1, "after")
    for host in (m2, m3):
        host.boot()
    for host in (m2, m3):
        wait_for(
            lambda host=host: '"hasStopped": true' in host.read("/var/lib/quorate/etcd/recovery.json"),
            120,
            "it to stop",
        )
        assert set(host.pids().values()) == {None}
        assert fault(host, "etcd-recovery")["cure"][0]["command"] == "quorate etcd rejoin"
    finish(m2.start_quorate(*REJOIN), m3.start_quorate(*REJOIN))
    require_whole(cluster, members)
    assert {before, after} <= configmaps(m3)


@pytest.mark.on(ONE_MASTER)
def test_a_single_master_is_restored_from_a_backup_and_from_a_plain_snapshot(cluster, members):
    m1 = cluster.m1
    before = create(m1, "before")
    backup = m1.quorate("etcd", "backup", "-o", "json").expect(0).json()["id"]
    after = create(m1, "after")
    m1.etcdctl("snapshot", "save", "/root/plain.db").expect()
    for changed in (True, False):
        assert m1.quorate("etcd", "restore", backup, "--yes", "-o", "json").expect(0).json()["changed"] == changed
    require_whole(cluster, members)
    assert configmaps(m1) & {before, after} == {before}
    m1.quorate("etcd", "restore", "/root/plain.db", "--yes").expect(0)
    require_whole(cluster, members)
    assert configmaps(m1) >= {before, after}


@pytest.mark.on(QUICK_1_34)
def test_all_three_come_back_from_s3_after_a_backup_in_the_middle_of_a_rollout(cluster, members, tmp_path):
    m1, m2, m3 = members
    # Encryption cannot be turned off again, so an earlier test may have left it on.
    if "--encryption-provider-config" not in " ".join(m1.argv(APISERVER)):
        key = base64.b64encode(os.urandom(32))
        for master in members:
            master.run("sh", "-c", "umask 077; cat >/etc/kubernetes/encryption.key", stdin=key).expect()
        m1.quorate("rollout", "--recipe", "encryption-at-rest", "--yes", deadline=1200).expect(0)
    m1.kubectl("create", "secret", "generic", "kept", "--from-literal=word=hidden").expect()
    assert "k8s:enc:" in m1.etcdctl("get", "/registry/secrets/default/kept").stdout
    deleted = create(m1, "deleted")

    with s3.minio(operator := s3.Operator(tmp_path)) as bucket:
        bucket.configure(m1)
        rollout = m2.start_quorate("rollout", *harmless(APISERVER), "--yes")
        agent.wait_for_master(m1, "changing")
        url = m1.quorate("etcd", "backup", "-o", "json").expect(0).json()["copy"]
        snapshot = (operator.open(bucket.download(url)) / "snapshot.db").read_bytes()
        assert b"/quorate/state/lock" in snapshot and b"hidden" not in snapshot
        rollout.wait(900).expect(0)
        m1.kubectl("delete", "configmap", deleted).expect()
        lost = create(m1, "lost")
        version = m1.kubectl("get", "--raw", PATH).json()["metadata"]["resourceVersion"]

        m1.sh("rm -r /var/lib/quorate/etcd/backups").expect()
        m1.write(s3.IDENTITY, operator.identity)
        wipe(m1, m2, m3)
        # As they were installed, which makes them form an empty cluster. A rejoin has changed these flags.
        founders = ",".join(f"{it}=https://{it.address}:2380" for it in members)
        for master in members:
            edits = ("-e", "/initial-cluster-state/d", "-e", f"s|initial-cluster=.*|initial-cluster={founders}|")
            master.run("sed", *edits, "-e", "w /root/etcd.yaml", master.manifest_path(ETCD)).expect()
            master.run("mv", "/root/etcd.yaml", master.manifest_path(ETCD)).expect()
        wait_for(lambda: fault(m2, "etcd-data-lost"), 120, "the members to form an empty cluster")
        began, rejoins = time.monotonic(), [host.start_quorate(*REJOIN) for host in (m2, m3)]
        restored, *_ = finish(m1.start_quorate("etcd", "restore", url, "-i", s3.IDENTITY, "--yes"), *rejoins)
        print(f"restored from S3: the API after {restored.seconds:.0f} s, all after {time.monotonic() - began:.0f} s")

    require_whole(cluster, members)
    assert base64.b64decode(m3.kubectl_json("get", "secret", "kept")["data"]["word"]) == b"hidden"
    require_relist(m2, version)
    assert configmaps(m2) & {deleted, lost} == {deleted}
    assert agent.rollout(m1)["state"] == "abandoned"
    m3.quorate("rollout", *harmless(), "--yes", deadline=900).expect(0)
