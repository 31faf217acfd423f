"""The state on a master: damaged journals, pruning, full disks, snapshots, and what counts as a component."""

import json
from contextlib import contextmanager

import pytest

from harness import ETCD, ONE_MASTER, PLATFORM9, SCHEDULER, agent, wait_for
from harness.changes import configuration, fatal, harmless, lock, replaced, written

STATE = "/var/lib/quorate"
YES = ("--yes", "--allow-outage")
JSON = ("-o", "json")
KUBELET_CONFIG = "/etc/kubernetes/kubelet.yaml"
OTHER_ETCD = (
    "/lab/bin/etcd",
    "--data-dir=/run/other-etcd",
    "--listen-client-urls=http://127.0.0.1:22379",
    "--advertise-client-urls=http://127.0.0.1:22379",
    "--listen-peer-urls=http://127.0.0.1:22380",
)


def apply(master, name, change):
    return master.quorate("apply", "--name", name, *change, *YES, *JSON).expect().json()["run"]


def journal(run):
    return f"{STATE}/runs/{run}/journal.jsonl"


def damaged(master, command="status"):
    return {run["run"]: run["ended"] for run in master.quorate(command, *JSON).expect().json()["damaged"]}


def as_0_2_0_wrote_it(master, run):
    master.sh(f"""sed -i -E 's/,"sum":"[0-9a-f]+"//' {journal(run)}; rm {STATE}/runs/{run}/ended.jsonl""").expect()


def kill_once_written(master, change):
    run = master.start_quorate("apply", *change, *YES)
    wait_for(lambda: change.flag in master.read(master.manifest_path(SCHEDULER)), 120, "the write", interval=0.1)
    run.kill()
    return master.quorate("status", *JSON).expect().json()["openRun"]["run"]


@contextmanager
def small_disk(master, path, size):
    master.sh(f"mkdir -p {path} && mount -t tmpfs -o size={size},mode=700 small {path}").expect()
    try:
        yield
    finally:
        master.run("umount", "--lazy", path).expect()


@contextmanager
def kept_full(master, *folders):
    """Writers take every block that comes free."""
    loop = 'while :; do cat /dev/zero >>"$0/fill" 2>/dev/null; sleep 0.02; done'
    writers = [master.start("sh", "-c", loop, folder) for folder in folders]
    for folder in folders:
        wait_for(lambda f=folder: master.run("stat", "-fc", "%a", f).stdout == "0\n", 30, f"a full {folder}")
    try:
        yield
    finally:
        for writer in writers:
            writer.kill()


@pytest.mark.on(ONE_MASTER)
def test_a_run_at_its_release_is_undone_and_old_runs_are_pruned(cluster):
    m1, before = cluster.m1, configuration(cluster.m1, SCHEDULER)
    with small_disk(m1, STATE, "16m"):
        run = apply(m1, "late", harmless(SCHEDULER))
        m1.sh(f"sed -i '$d' {journal(run)}; rm {STATE}/runs/{run}/ended.jsonl").expect()
        assert m1.quorate("recover", "--undo", *YES, *JSON).expect().json()["outcome"] == "undone"
        assert configuration(m1, SCHEDULER) == before

        as_0_2_0_wrote_it(m1, run)
        copy = f"""sed '1s/{run}/copy-'$n'/; 1s/"sequence":1,/"sequence":'$n',/' {journal(run)}"""
        m1.sh(f"for n in $(seq 2 150); do mkdir {STATE}/runs/copy-$n; {copy} >{journal('copy-$n')}; done").expect()
        agent.start(cluster)
        wait_for(lambda: m1.sh(f"ls {STATE}/runs | wc -l").stdout == "100\n", 60, "the pruning")
        wait_for(lambda: 'quorate_runs_total{outcome="undone"} 150' in agent.metrics(m1), 30, "the count")
        agent.stop(cluster)
        assert m1.quorate("history", *JSON).expect().json()["pruned"] == 50


@pytest.mark.on(ONE_MASTER, PLATFORM9)
def test_a_rollback_ends_although_its_disks_are_kept_full(cluster):
    m1, folder, bad = cluster.m1, "/etc/kubernetes/small", fatal(SCHEDULER)
    name, _, value = bad.flag.removeprefix("--").partition("=")
    files, volumes = [{"path": f"{folder}/file", "content": "new"}], [{"name": "small", "hostPath": folder}]
    change = written(
        "full", {"component": SCHEDULER, "flags": {"set": {name: value}}, "files": files, "volumes": volumes}
    )
    m1.write("/run/full.json", json.dumps({**json.loads(change), "description": "x" * 1400}))
    before = configuration(m1, SCHEDULER)
    with small_disk(m1, STATE, "8m"), small_disk(m1, folder, "64k"):
        m1.write(f"{folder}/file", "old")
        for full in (STATE, folder):
            with kept_full(m1, full):
                assert "no room for a rollback" in m1.quorate("apply", "-f", "/run/full.json", *YES).expect(3).stderr
            m1.run("rm", f"{full}/fill").expect()
            assert configuration(m1, SCHEDULER) == before and lock(m1)["state"] == "free"

        run = m1.start_quorate("apply", "-f", "/run/full.json", *YES)
        wait_for(lambda: m1.read(f"{folder}/file") == "new", 120, "the write", interval=0.05)
        with kept_full(m1, STATE, folder):
            assert run.running
            run.wait().expect(5)
        assert m1.read(f"{folder}/file") == "old" and configuration(m1, SCHEDULER) == before
        assert lock(m1)["state"] == "free" and m1.sh(f"ls {STATE}/runs/*/ended.jsonl | wc -l").stdout == "2\n"
        if cluster.is_platform9:
            assert m1.sh(f"test -s {STATE}/runs/*/restart-2.log").code == 0
    m1.run("rmdir", folder).expect()


@pytest.mark.on(ONE_MASTER)
def test_another_etcd_on_the_host_is_neither_judged_nor_signalled(cluster):
    m1 = cluster.m1
    other, member = m1.start(*OTHER_ETCD), m1.process(ETCD)
    other.wait_for_output("serving")
    checks = m1.quorate("health", *JSON).json()["checks"]
    assert [check["verdict"] for check in checks if check["name"] == "manifest"] == ["pass"]
    m1.quorate("apply", "-f", "-", *YES, stdin=written("again", {"component": ETCD, "restart": True})).expect()
    assert other.running and not m1.process_at(member.pid, ETCD)
    other.kill()
    m1.run("rm", "-r", "/run/other-etcd").expect()


@pytest.mark.on(ONE_MASTER)
def test_a_snapshot_respects_the_kubelets_threshold_and_a_kill_leaves_no_draft(cluster):
    m1, change, draft = cluster.m1, harmless(ETCD), f"{STATE}/snapshots/.draft"
    # The kubelet reads this only when it starts, so it evicts nothing.
    strict = m1.read(KUBELET_CONFIG).replace('nodefs.available: "0%"', 'nodefs.available: "99%"')
    with replaced(m1, KUBELET_CONFIG, strict):
        assert "--accept disk" in m1.quorate("apply", "--dry-run", *change, *YES).expect(3).stderr
        kill = ("strace", "-o", "/dev/null", "-P", draft, "-e", "inject=write:signal=KILL")
        m1.run(*kill, "quorate", "apply", *change, *YES, "--accept", "disk")
    assert m1.exists(draft)
    m1.quorate("recover", "--yes").expect()
    assert not m1.exists(draft)
    assert m1.exists(m1.quorate("apply", *change, *YES, *JSON).expect().json()["snapshot"])
