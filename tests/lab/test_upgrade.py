"""From the last release to this build, one master at a time."""

import signal

import pytest

from harness import QUICK_1_34, SCHEDULER, agent, wait_for
from harness.changes import configuration, harmless, lock
from harness.package import DEB, last_release, purge


def upgrade(master, package):
    DEB.install(master, package)
    version = master.quorate("--version").expect().stdout.split()[1]
    record = ("get", f"/quorate/state/agent/{master}")
    wait_for(lambda: f'"version":"{version}"' in master.etcdctl(*record).stdout, 60, f"the new agent on {master}")


def assert_lock_excludes(holder, other):
    change, before = harmless(), configuration(other)
    run = holder.start_quorate("apply", *change, "--yes")
    run.wait_for_output(f"          prove {change.component}")
    run.signal(signal.SIGSTOP)
    refusal = other.quorate("apply", *harmless(), "--yes", "--lock-wait", "1s").expect(4).stderr
    assert f"{holder} holds the lock" in refusal and configuration(other) == before
    run.signal(signal.SIGCONT)
    run.wait().expect(0)
    assert change.runs_on(holder) and lock(other)["state"] == "free"


@pytest.mark.on(QUICK_1_34)
def test_an_upgrade_keeps_the_lock_and_can_revert_what_the_last_release_rolled_out(cluster, binary, tmp_path):
    m1, m2, m3 = cluster
    old, new = last_release(tmp_path), DEB.pack(binary, tmp_path / "new")
    for master in cluster:
        purge(master)
    m1.etcdctl("del", "--prefix", "/quorate/").expect()
    for master in cluster:
        DEB.install(master, old)
    cluster.set_timeouts(short=True)
    agent.wait_for_agents(m1, 3)
    change, before = harmless(SCHEDULER), [configuration(master, SCHEDULER) for master in cluster]
    m1.quorate("rollout", *change, "--name", "by-the-release", "--yes").expect(0)
    # The release forgets the first of two changes that have one name.
    second = ("--component", SCHEDULER, "--set-flag", "contention-profiling=false")
    m1.quorate("rollout", *second, "--name", "by-the-release", "--yes").expect(0)
    histories = [master.quorate("history", "-o", "json").expect().json()["runs"] for master in cluster]

    upgrade(m1, new)
    assert m1.run("stat", "-c", "%a", "/etc/quorate/jobs.d").stdout == "700\n"
    refusal = m1.quorate("rollout", "revert", "by-the-release", "--yes").expect(3).stderr
    assert "upgrade m2 (0.2.0), m3 (0.2.0) to" in refusal
    assert all(change.runs_on(master) for master in cluster)

    # With no agent a run stays in its command, where a signal can hold it.
    agent.stop(cluster)
    assert_lock_excludes(holder=m2, other=m1)
    assert_lock_excludes(holder=m1, other=m2)
    agent.start(cluster)

    upgrade(m2, new)
    upgrade(m3, new)
    for master, (run, _) in zip(cluster, histories, strict=True):
        assert master.quorate("history", "-o", "json").expect().json()["runs"][0].items() >= run.items()
    record = ("get", "/quorate/state/rollouts", "--print-value-only")
    wait_for(lambda: len(m1.etcdctl(*record).json()["body"]["standing"]) == 2, 60, "both in the cluster's record")
    printed = m2.quorate("changes", "by-the-release").expect().stdout
    assert change.value in printed and "contention-profiling" in printed
    m3.quorate("rollout", "revert", "by-the-release", "--yes").expect(0)
    assert [configuration(master, SCHEDULER) for master in cluster] == before
    agent.stop(cluster)
