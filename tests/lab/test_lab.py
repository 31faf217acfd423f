"""The lab itself: a witness that sees nothing would make every other test pass."""

import signal

import pytest

from harness import (
    AGENTS,
    COMPONENTS,
    CONTROLLER_MANAGER,
    ETCD,
    KINDS,
    PLATFORM9,
    QUICK_1_20,
    Observer,
    Sample,
    timeline,
    wait_for,
)

NODELETD = "/opt/pf9/nodelet/nodeletd"
RESTART = (NODELETD, "phases", "restart")


def series(pattern):
    """One sample a second: + is healthy, - is unhealthy, and _ has no process."""
    return [Sample(time, "m1", ETCD, None if mark == "_" else 7, mark == "+") for time, mark in enumerate(pattern)]


def stop_agents(master):
    for unit in AGENTS:
        master.run("systemctl", "stop", unit).expect()


def test_an_election_is_neither_a_disruption_nor_a_loss_of_quorum():
    assert timeline.disruptions(series("++-++")) == []
    assert timeline.quorum_losses(series("++-++")) == []


def test_a_missing_process_is_a_disruption_however_short():
    assert [(d.start, d.end, d.restarted) for d in timeline.disruptions(series("+_+"))] == [(1, 2, True)]


def test_a_loss_of_quorum_that_never_ends_is_reported():
    assert [(s.start, s.end) for s in timeline.quorum_losses(series("++----"))] == [(1, 5)]


@pytest.mark.on(*KINDS)
def test_a_master_has_a_journal_and_no_swap_and_runs_commands(cluster):
    m1 = cluster.m1
    m1.run("systemd-cat", "-t", "lab-test", stdin="hello").expect()
    wait_for(lambda: "hello" in m1.run("journalctl", "-t", "lab-test").stdout, 10, "the journal entry")
    assert len(m1.read("/proc/swaps").splitlines()) == 1
    assert len(m1.etcdctl("member", "list").expect().stdout.splitlines()) == 3

    sleeper = m1.start("sh", "-c", "echo I am $$; exec sleep 600")
    sleeper.wait_for_output(f"I am {sleeper.pid}")
    sleeper.signal(signal.SIGKILL)
    assert sleeper.wait(10).code == -signal.SIGKILL


@pytest.mark.on(QUICK_1_20)
def test_the_observer_sees_two_masters_down_and_quorum_lost(cluster):
    m1, m2, m3 = cluster
    with Observer(cluster) as seen:
        m3.power_off()
        wait_for(lambda: seen.intervals(m3), 10, "m3 to be seen down")
        assert not seen.overlaps([ETCD], restarts_only=True)
        m2.power_off()
        wait_for(seen.quorum_losses, 20, "the loss of quorum")
    assert {"m2", "m3"} in [{o.first.master, o.second.master} for o in seen.overlaps([ETCD], restarts_only=True)]
    assert m1.process(ETCD)
    m2.boot()
    m3.boot()
    cluster.wait_healthy()


@pytest.mark.on(PLATFORM9)
def test_a_restart_takes_the_whole_master_down_and_renders_its_own_template(cluster):
    m1, m2, m3 = cluster
    assert "cannot run this command" in m2.run(*RESTART).expect(1).stdout
    template = m2.read(m2.manifest_path())
    first = '        - "kube-controller-manager"\n'
    m2.write(m2.manifest_path(), template.replace(first, first + '        - "--concurrent-gc-syncs=19"\n'))

    with Observer(cluster) as seen:
        stop_agents(m2)
        result = m2.run(*RESTART).expect()
        m2.run(NODELETD, "phases", "status").expect()
        m2.run("systemctl", "start", "pf9-hostagent").expect()
        cluster.wait_healthy()

    assert "_KEY_BASE64=" in result.stdout
    assert "--concurrent-gc-syncs=19" in m2.argv(CONTROLLER_MANAGER)
    assert {d.component for d in seen.disruptions(m2, COMPONENTS + AGENTS) if d.restarted} == {*COMPONENTS, *AGENTS}
    assert not seen.intervals(m1, [ETCD]) and not seen.intervals(m3, [ETCD])
    assert not seen.quorum_losses()
    assert len(m2.events("restart")) == 1
    assert not m2.events("full-recovery")


@pytest.mark.on(PLATFORM9)
def test_a_fresh_daemon_restarts_a_half_started_master_with_new_certificates(cluster):
    m3 = cluster.m3
    certificate = "/etc/pf9/kube.d/certs/admin/request.crt"
    before = m3.read(certificate)
    stop_agents(m3)
    m3.set_swap(on=True)
    assert "Error starting phase: " in m3.run(*RESTART).expect(1).stdout
    assert m3.process(ETCD) is None
    assert m3.kube_status()["pf9_kube_node_state"] == "ok"

    m3.power_off()
    m3.boot()
    cluster.wait_healthy()
    assert len(m3.events("full-recovery")) == 1
    assert m3.read(certificate) != before
