"""Runs that are cut short."""

import signal

import pytest

from harness import AGENTS, ETCD, KINDS, PLATFORM9, QUICK_1_20, QUICK_1_34, SCHEDULER, wait_for
from harness.changes import configuration, harmless, lock, replaced


def start_until_it_restarts(master, change):
    run = master.start_quorate("apply", *change, "--yes")
    if master.is_platform9:
        master.set_fault("pause")
        wait_for(lambda: master.events("paused"), 120, "the restart to take the node down")
    else:
        run.wait_for_output(f"prove {change.component}")
    return run


def outcomes(master, last):
    return [run["outcome"] for run in master.quorate("history", "-o", "json").expect().json()["runs"][-last:]]


@pytest.mark.on(*KINDS, core=[PLATFORM9])
def test_after_kill_9_the_others_stay_out_until_recovery(cluster):
    m1, m2, m3 = cluster
    change, agents = harmless(), m1.agent_states()
    start_until_it_restarts(m1, change).kill()
    wait_for(lambda: not lock(m2)["holder"]["alive"], 60, "the holder's lease to expire", interval=1)

    for master in (m2, m3):
        before = configuration(master)
        refusal = master.quorate("apply", *change, "--yes", "--lock-wait", "2s", "-o", "json").expect(4).json()["error"]
        assert "m1 holds the lock" in refusal
        assert "its process is gone" in refusal
        assert "`quorate recover` on m1" in refusal
        assert configuration(master) == before
    assert m1.quorate("status", "-o", "json").expect().json()["openRun"]["outcome"] == "interrupted"

    recovery = m1.start_quorate("recover", "--yes")
    if cluster.is_platform9:
        recovery.wait_for_output("adopting")
        m1.clear_fault("pause")
    recovery.wait().expect(0)
    assert change.runs_on(m1)
    assert m1.agent_states() == agents
    assert lock(m2)["state"] == "free"
    cluster.wait_healthy(30)
    if cluster.is_platform9:
        assert len(m1.events("restart")) == 1


@pytest.mark.on(PLATFORM9)
def test_after_a_power_cut_no_agent_runs_until_recover_undoes_the_run(cluster):
    m2, before = cluster.m2, configuration(cluster.m2)
    start_until_it_restarts(m2, harmless())
    m2.power_off()
    m2.boot()
    m2.clear_fault("pause")
    m2.run("systemctl", "is-system-running", "--wait")
    assert m2.agent_states() == dict.fromkeys(AGENTS, "inactive")
    assert lock(cluster.m1)["holder"]["node"] == "m2"

    assert m2.quorate("recover", "--undo", "--yes", "-o", "json").expect(0).json()["outcome"] == "undone"
    assert configuration(m2) == before
    assert lock(cluster.m1)["state"] == "free"


@pytest.mark.on(QUICK_1_20)
def test_the_next_change_first_finishes_a_run_that_lost_power(cluster):
    m2, first, second = cluster.m2, harmless(), harmless(SCHEDULER)
    start_until_it_restarts(m2, first)
    m2.power_off()
    m2.boot()
    m2.quorate("apply", *second, "--yes").expect(0)
    assert first.runs_on(m2)
    assert second.runs_on(m2)
    assert outcomes(m2, 2) == ["applied", "applied"]


@pytest.mark.on(QUICK_1_20)
@pytest.mark.default_timeouts
def test_a_hang_up_or_one_interrupt_does_not_stop_a_run_but_does_end_a_wait(cluster):
    m1, m2, _ = cluster
    change = harmless(SCHEDULER)
    run = start_until_it_restarts(m1, change)
    run.signal(signal.SIGHUP)
    run.signal(signal.SIGINT)

    assert "another quorate command" in m1.quorate("apply", *harmless(), "--yes", "--lock-wait", "0s").expect(4).stderr
    waiter = m2.start_quorate("apply", *change, "--yes")
    waiter.wait_for_output("  m1 holds the lock")
    waiter.signal(signal.SIGINT)
    waiter.wait().expect(3)

    run.wait().expect(0)
    assert change.runs_on(m1)
    assert not change.runs_on(m2)
    assert (lock(m2)["state"], lock(m2)["waiters"]) == ("free", [])


@pytest.mark.on(QUICK_1_34)
def test_a_holder_forced_out_counts_as_down_and_queues_again_before_it_undoes(cluster):
    m1, m2, m3 = cluster
    change, before = harmless(SCHEDULER), configuration(m1, SCHEDULER)
    start_until_it_restarts(m1, change).kill()
    wait_for(lambda: change.runs_on(m1), 60, "the kubelet to start the new scheduler")
    cluster.wait_healthy()

    m2.quorate("lock", "release", "--force", "--reason", "m1 is silent", "--yes").expect(0)
    assert "counted as down" in m2.quorate("apply", *harmless(ETCD), "--yes").expect(3).stderr

    holder = start_until_it_restarts(m3, harmless(SCHEDULER))
    holder.signal(signal.SIGSTOP)
    undo = m1.start_quorate("recover", "--undo", "--yes")
    undo.wait_for_output("m3 holds the lock")
    assert change.flag in m1.read(m1.manifest_path(SCHEDULER))
    holder.signal(signal.SIGCONT)
    holder.wait().expect(0)
    undo.wait().expect(0)

    assert configuration(m1, SCHEDULER) == before
    after = lock(m2)
    assert (after["state"], after["countedDown"]) == ("free", [])
    assert (after["overrides"][-1]["by"], after["overrides"][-1]["reason"]) == ("root@m2", "m1 is silent")


@pytest.mark.on(QUICK_1_20)
def test_a_replayed_lock_record_is_not_believed(cluster):
    m1, m2, _ = cluster
    run = start_until_it_restarts(m1, harmless(SCHEDULER))
    record = m1.etcdctl("get", "/quorate/state/lock", "--print-value-only").expect().stdout.strip()
    assert '"node":"m1"' in record
    run.wait().expect(0)

    m1.etcdctl("put", "/quorate/state/lock", record).expect()
    assert lock(m2)["state"] == "unreadable"
    m2.quorate("apply", *harmless(), "--yes", "--lock-wait", "1s").expect(4)
    m2.quorate("lock", "release", "--force", "--reason", "replayed", "--yes").expect(0)
    assert (lock(m2)["state"], lock(m2)["countedDown"]) == ("free", [])


@pytest.mark.on(QUICK_1_34, core=[QUICK_1_34])
def test_a_manifest_that_is_away_when_the_power_goes_is_back_before_the_kubelet_starts(cluster, agents):
    m2, change = cluster.m2, harmless(SCHEDULER)
    path = m2.manifest_path(SCHEDULER)
    profile = m2.read("/usr/share/quorate/profiles/kubeadm.yaml").replace("pause: 2s", "pause: 10m")
    m2.write("/etc/quorate/profiles/slow.yaml", profile)
    m2.start_quorate("apply", *change, "--yes")
    wait_for(lambda: not m2.exists(path), 60, "the gap")
    m2.run("rm", "/etc/quorate/profiles/slow.yaml").expect()
    m2.power_off()
    m2.boot()

    kubelet = m2.sh('date +%s -d "$(systemctl show --value -p ExecMainStartTimestamp kubelet)"').expect().stdout
    assert int(m2.run("stat", "-c", "%Z", path).expect().stdout) <= int(kubelet) and change.flag in m2.read(path)
    wait_for(lambda: lock(cluster.m1)["state"] == "free", 300, "the run to end", interval=2)
    assert change.runs_on(m2) and m2.sh("ls -A /etc/kubernetes/manifests | grep quorate").stdout == ""


@pytest.mark.on(QUICK_1_34)
def test_a_manifest_that_is_set_aside_comes_back_even_if_no_journal_can_be_read(cluster):
    m3, change = cluster.m3, harmless(SCHEDULER)
    path, before = m3.manifest_path(SCHEDULER), configuration(m3, SCHEDULER)
    run = m3.start_quorate("apply", *change, "--yes")
    wait_for(lambda: not m3.exists(path), 60, "the gap", interval=0.05)
    run.kill()
    assert not m3.exists(path)
    journal = m3.sh("ls -t /var/lib/quorate/runs/*/journal.jsonl | head -1").expect().stdout.strip()
    with replaced(m3, journal, "{}\n"):
        assert "damaged" in m3.quorate("recover", "--yes").expect(6).stderr
        assert m3.read(path) == before["bytes"]
    m3.quorate("recover", "--undo", "--yes").expect(0)
    assert configuration(m3, SCHEDULER) == before
