"""Runs that are cut short."""

import signal

import pytest

from harness import AGENTS, KINDS, PLATFORM9, QUICK_1_20, QUICK_1_34, SCHEDULER, wait_for
from harness.changes import configuration, harmless, lock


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
