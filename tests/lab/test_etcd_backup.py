"""Backups of etcd: what they hold, their proof, their copies, and the jobs."""

import json

import pytest

from harness import KUBESPRAY, PLATFORM9, QUICK_1_34, agent, jobs, s3, wait_for
from harness.changes import harmless
from harness.diagnosis import verdicts

BACKUPS = "/var/lib/quorate/etcd/backups"
BACKUP = ("etcd", "backup", "-o", "json")
FILL = "for n in $(seq {count}); do head -c 1000000 /dev/urandom | {etcdctl} put /filler/$n >/dev/null; done"
ETCDCTL = (
    "etcdctl --cacert=/etc/kubernetes/pki/etcd/ca.crt --cert=/etc/kubernetes/pki/etcd/peer.crt"
    " --key=/etc/kubernetes/pki/etcd/peer.key"
)


def backup_verdict(master):
    return next(check["verdict"] for (name, _), check in verdicts(master).items() if name == "etcd-backup")


@pytest.fixture
def operator(cluster, tmp_path):
    yield s3.Operator(tmp_path)
    cluster.m1.run("rm", "-rf", s3.SETTINGS, BACKUPS, "/root/copies").expect()


@pytest.mark.on(QUICK_1_34, KUBESPRAY, PLATFORM9)
def test_a_proven_backup_is_copied_and_opens_with_age_and_tar_alone(cluster, agents, operator):
    m1, pids = cluster.m1, cluster.m1.pids()
    assert backup_verdict(m1) == "warn"
    operator.configure(m1, "/root/copies")
    assert "/root/copies is no directory" in m1.quorate(*BACKUP).expect(1).json()["error"]
    m1.run("mkdir", "/root/copies").expect()
    with jobs.installed([m1], jobs.shipped(m1, "etcd-backup")) as name:
        assert "is proven, and copied" in m1.quorate("jobs", "run", name, "--yes").expect(0).output
    *_, local, copy = m1.quorate("etcd", "backups", "-o", "json").expect().json()["backups"]
    assert (local["id"], local["proven"]) == (copy["id"], True)
    assert m1.run("stat", "-c", "%a", BACKUPS, local["location"]).stdout.split() == ["700", "600"]

    opened = operator.open(m1.root / copy["location"][1:])
    keys = {
        QUICK_1_34: ["/etc/kubernetes/pki/ca.key", "/etc/kubernetes/pki/etcd/ca.key", "/etc/kubernetes/pki/sa.key"],
        KUBESPRAY: ["/etc/kubernetes/ssl/ca.key", "/etc/ssl/etcd/ssl/ca-key.pem", "/etc/etcd.env"],
        PLATFORM9: ["/etc/pf9/kube.d/certs/etcdctl/etcd/request.key", "/etc/pf9/kube.d/master.yaml"],
    }
    for path in [m1.manifest_path(), *keys[cluster.kind]]:
        assert (opened / "files" / path[1:]).read_text() == m1.read(path)
    m1.write("/root/copies/snapshot.db", (opened / "snapshot.db").read_bytes())
    status = m1.run("etcdctl", "snapshot", "status", "/root/copies/snapshot.db", "-w", "json").expect().json()
    assert status["revision"] >= json.loads((opened / "backup.json").read_text())["revision"]
    assert backup_verdict(m1) == "pass"
    wait_for(lambda: "\nquorate_etcd_backup_age_seconds" in agent.metrics(m1), 60, "the metric")
    assert m1.pids() == pids and m1.run("pgrep", "-f", "unix://client").code == 1


@pytest.mark.on(QUICK_1_34)
def test_the_agent_copies_to_s3_in_parts_and_a_damaged_copy_or_a_wrong_key_stops_nothing(cluster, agents, operator):
    m1, change = cluster.m1, harmless()
    m1.quorate("apply", *change, "--name", "kept", "--yes").expect(0)
    m1.sh(FILL.format(count=12, etcdctl=ETCDCTL)).expect()
    with s3.minio(operator) as bucket:
        bucket.configure(m1, password="wrong")
        assert "signature" in m1.quorate(*BACKUP).expect(1).json()["error"]
        bucket.configure(
            m1, s3={"endpoint": s3.ENDPOINT, "credentials": "/root/s3.env", "ca": "/etc/kubernetes/pki/ca.crt"}
        )
        assert "certificate" in m1.quorate(*BACKUP).expect(1).json()["error"]
        bucket.configure(m1, keepCopies=1)
        first = m1.quorate(*BACKUP).expect(0).json()["copy"]
        with jobs.installed([m1], jobs.shipped(m1, "etcd-backup", "*/20 * * * * ?")) as name:
            last = wait_for(lambda: jobs.standing(m1, name)["last"], 180, "the job")
            assert last["result"] == "succeeded", last
        wait_for(
            lambda: not m1.exists(f"{BACKUPS}/.scratch") and m1.sh(f"flock -n {BACKUPS} true").code == 0, 90, "its end"
        )
        listed = m1.quorate("etcd", "backups", "-o", "json").expect().json()["backups"]
        (url,) = [it["location"] for it in listed if it["location"].startswith("s3:")]
        assert url != first and len(listed) == 4
        copy = bucket.download(url)
        assert change.value in (operator.open(copy) / "changes/kept.yaml").read_text()

        pids, whole = m1.pids(), copy.read_bytes()
        m1.write(s3.IDENTITY, operator.identity)
        m1.write("/root/copies/wrong.key", s3.run(operator.tools / "age-keygen").expect().stdout)
        m1.write("/root/copies/cut", whole[:-70_000])
        m1.write("/root/copies/flipped", whole[:9_000_000] + bytes([whole[9_000_000] ^ 1]) + whole[9_000_001:])
        plain = (m1.root / listed[-2]["location"][1:]).read_bytes()
        m1.write("/root/copies/plain", plain[:9_000_000] + bytes([plain[9_000_000] ^ 1]) + plain[9_000_001:])
        for backup, key, why in [
            (url, "/root/copies/wrong.key", "not encrypted to the key"),
            ("/root/copies/cut", s3.IDENTITY, "truncated"),
            ("/root/copies/flipped", s3.IDENTITY, "damaged"),
            ("/root/copies/plain", s3.IDENTITY, "expected sha256"),
        ]:
            assert why in m1.quorate("etcd", "restore", backup, "-i", key, "--yes").expect(3).output
        piped = f"cat {s3.IDENTITY} | quorate etcd restore {url} --identity /dev/stdin --dry-run"
        assert "This loses all" in m1.sh(piped).expect(0).stdout
        assert m1.pids() == pids and not m1.exists("/var/lib/etcd/quorate-restore")
    m1.etcdctl("del", "--prefix", "/filler/").expect()
    m1.quorate("revert", "kept", "--yes").expect(0)


@pytest.mark.on(QUICK_1_34)
def test_a_backup_refuses_to_fill_the_disk_and_a_killed_one_leaves_no_etcd(cluster, operator):
    m1 = cluster.m1
    m1.sh(f"mkdir -p {BACKUPS} && mount -t tmpfs -o size=200m,mode=700 tmpfs {BACKUPS}").expect()
    refused, left = m1.quorate("etcd", "backup"), m1.run("ls", "-A", BACKUPS).stdout
    m1.run("umount", BACKUPS).expect()
    assert "would leave" in refused.expect(3).output and left == ""

    backup = m1.start_quorate("etcd", "backup")
    wait_for(
        lambda: m1.run("pkill", "-STOP", "-P", str(backup.pid), "-f", "unix://client").code == 0,
        60,
        "the proof",
        interval=0,
    )
    scratch = m1.run("pgrep", "-f", "unix://client").expect().stdout.split()[0]
    assert len({m1.run("readlink", f"/proc/{pid}/ns/net").expect().stdout for pid in (scratch, 1)}) == 2
    backup.kill()
    wait_for(lambda: m1.run("pgrep", "-f", "unix://client").code == 1, 30, "the scratch etcd to end")
    assert [it["proven"] for it in m1.quorate("etcd", "backups", "-o", "json").json()["backups"]] == [False]
    name = m1.quorate(*BACKUP).expect(0).json()["id"]
    assert m1.run("ls", "-A", BACKUPS).stdout == f"{name}.tar\n"


@pytest.mark.on(QUICK_1_34)
def test_the_job_defragments_once_enough_is_unused_with_the_leader_last(cluster):
    m1 = cluster.m1

    def status(master):
        return master.etcdctl("endpoint", "status", "-w", "json").expect().json()[0]["Status"]

    m1.quorate("etcd", "defrag", "--compact", "--yes").expect(0)
    with jobs.installed([m1], jobs.shipped(m1, "etcd-defrag").replace("100Mi", "15Mi")) as name:
        run = ("jobs", "run", name, "--yes", "-o", "json")
        m1.sh(FILL.format(count=25, etcdctl=ETCDCTL)).expect()
        assert m1.quorate(*run).expect(0).json()["result"] == "not-due"
        m1.etcdctl("del", "--prefix", "/filler/").expect()
        m1.etcdctl("compact", "--physical", str(status(m1)["header"]["revision"])).expect()
        wait_for(lambda: all(status(it)["dbSizeInUse"] < 10e6 for it in cluster), 60, "the space to be unused")
        (leader,) = [it for it in cluster if (own := status(it))["leader"] == own["header"]["member_id"]]
        detail = m1.quorate(*run).expect(0).json()["detail"]
    assert detail.count(",") == 2 and detail.endswith(leader.name)
    assert all(status(it)["dbSize"] < 15e6 for it in cluster)
