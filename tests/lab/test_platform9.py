"""The ways in which nodelet misleads or punishes."""

import json
import re
from base64 import b64decode
from datetime import datetime

import pytest

from harness import AGENTS, CONTROLLER_MANAGER, PLATFORM9, SCHEDULER, agent, wait_for
from harness.changes import CONFIG, configuration, etcd_records, fatal, harmless, replaced, written

pytestmark = pytest.mark.on(PLATFORM9)


def refused(master, change):
    before = configuration(master)
    error = master.quorate("apply", *change, "--yes", "-o", "json").expect(3).json()["error"]
    assert configuration(master) == before
    assert master.events("restart") == []
    return error


@pytest.mark.core
def test_what_would_fail_after_the_drain_is_refused_before_it(cluster):
    m1, change = cluster.m1, harmless()
    override = f'export CONTROLLER_MANAGER_FLAGS="--v=2,{change.flag}9"\n'
    with replaced(m1, "/etc/pf9/kube_override.env", override):
        assert refused(m1, change).startswith("CONTROLLER_MANAGER_FLAGS in /etc/pf9/kube_override.env sets")
    with replaced(m1, "/etc/os-release", "ID=rocky\n"):
        assert "which template a `rocky` host uses" in refused(m1, change)
    with replaced(m1, "/etc/sudoers.d/tty", "Defaults requiretty\n"):
        assert "!requiretty" in refused(m1, change)
    m1.set_swap(on=True)
    assert refused(m1, change).startswith("swap is on")


def test_a_restart_that_does_nothing_and_exits_0_is_not_believed(cluster):
    m2, before = cluster.m2, configuration(cluster.m2)
    m2.set_fault("lie")
    result = m2.quorate("apply", *harmless(), "--yes", "-o", "json").expect(5).json()
    assert result["failure"].startswith("the restart did not render the template")
    assert configuration(m2) == before


def test_a_failed_stop_is_reported_and_the_process_decides(cluster):
    m3, change = cluster.m3, harmless()
    m3.set_fault("fail-stop")
    assert "Failed to cleanly stop pf9 kube" in m3.quorate("apply", *change, "--yes").expect(0).stderr
    assert change.runs_on(m3)


def test_a_hung_restart_is_killed_with_its_children(cluster):
    m2, before = cluster.m2, configuration(cluster.m2)
    m2.set_fault("hang")
    with replaced(m2, CONFIG, "timeouts: {restart: 10s}\n"):
        run = m2.start_quorate("apply", *harmless(), "--yes")
        run.wait_for_output("  run /opt/pf9/nodelet/nodeletd")
        pids = wait_for(lambda: in_restart_unit(m2), 10, "the command and its child")
        assert "did not end within 10s and was killed" in run.wait().expect(6).stderr
    assert not [pid for pid in pids if m2.exists(f"/proc/{pid}")]
    m2.clear_fault("hang")
    m2.quorate("recover", "--yes").expect(0)
    assert configuration(m2) == before
    assert m2.run("systemctl", "list-units", "--all", "--no-legend", "quorate-*").expect().stdout == ""


def in_restart_unit(master):
    """Its processes, once there is more than one."""
    listing = master.run("ps", "-eo", "pid,unit:100").expect().stdout
    pids = re.findall(r"(\d+) quorate-\S+-restart-1\.service", listing)
    return pids if len(pids) > 1 and master.events("hanging") else None


def test_the_lock_is_held_through_a_second_restart_by_the_agents_and_no_key_leaks(cluster):
    m3, change = cluster.m3, harmless()
    m3.set_fault("second-restart")
    result = m3.quorate("apply", *change, "--yes", "-o", "json").expect(0)
    run = result.json()["run"]
    (recovered,) = m3.events("recovered")
    steps = m3.quorate("history", run, "-o", "json").expect().json()["steps"]
    assert steps[-1]["step"] == "release"
    assert datetime.fromisoformat(steps[-1]["began"]).timestamp() > recovered["time"]
    assert change.runs_on(m3)

    log = f"/var/lib/quorate/runs/{run}/restart-1.log"
    assert m3.run("stat", "-c", "%U %a", log).expect().stdout == "root 600\n"
    key = re.search(r"[A-Za-z0-9+/]{200,}", m3.read(log))[0][:100]
    journal = m3.run("journalctl", "-a", "-o", "export").expect().stdout
    records = "".join(b64decode(record.get("value", "")).decode() for record in etcd_records(m3))
    assert key not in result.output + journal + records


def test_a_brief_crash_is_seen_where_docker_writes_no_log_files(cluster):
    m3, change, path = cluster.m3, fatal(), "/etc/docker/daemon.json"
    # Docker takes another driver only at its start, and this master keeps it.
    m3.write(path, json.dumps(json.loads(m3.read(path)) | {"log-driver": "journald"}))
    m3.sh("systemctl stop pf9-kubelet && docker ps -aq | xargs docker rm -f && rm -r /var/log/pods/*").expect()
    m3.power_off()
    m3.boot()
    cluster.wait_healthy()
    failure = m3.quorate("apply", *change, "--yes", "-o", "json").expect(5).json()["failure"]
    assert change.value in failure and "docker logs" in failure


def test_after_a_package_only_the_change_that_allows_a_drain_is_put_back(cluster, agents):
    m1, kept, lost = cluster.m1, harmless(CONTROLLER_MANAGER), harmless(SCHEDULER)
    template = m1.manifest_path()
    control = "Package: pf9-kube\nVersion: 2\nArchitecture: all\nMaintainer: lab\nDescription: the template\n"
    m1.write("/root/pf9-kube/DEBIAN/control", control)
    m1.sh(f"cp -a --parents {template} /root/pf9-kube && dpkg-deb -b /root/pf9-kube").expect()
    for name, change, more in (("kept", kept, {"onDrift": "reapply"}), ("lost", lost, {})):
        edit = {"component": change.component, "flags": {"set": {change.flag.partition("=")[0]: change.value}}}
        m1.write(f"/root/changes/{name}.yaml", json.dumps(json.loads(written(name, edit)) | more))

    with agent.repairing_at_once(m1):
        m1.quorate("apply", "-f", "/root/changes", "--yes").expect(0)
        agent.wait_until_watched(m1, "kept")
        m1.run("dpkg", "-i", "/root/pf9-kube.deb").expect()
        wait_for(lambda: agent.repairs(m1, "kept"), 300, "the repair", interval=2)
    assert kept.runs_on(m1) and not lost.runs_on(m1)
    assert [agent.drift(m1, name) for name in ("kept", "lost")] == ["holds", "drifted"]
    # No later test's agent is to act on it.
    m1.quorate("revert", "kept", "--yes").expect(0)


def test_a_change_of_permissions_stops_neither_the_agents_nor_the_node(cluster):
    m1, path = cluster.m1, "/etc/kubernetes/private"
    change = written("private", {"component": SCHEDULER, "permissions": {path: {"mode": "0400"}}})

    def running():
        return m1.pids(), m1.run("systemctl", "show", "-p", "MainPID", *AGENTS).expect().stdout

    before = running()
    with replaced(m1, path, ""):
        m1.quorate("apply", "-f", "-", "--yes", stdin=change).expect(0)
        assert m1.run("stat", "-c", "%a", path).stdout == "400\n"
        m1.quorate("revert", "private", "--yes").expect(0)
        assert m1.run("stat", "-c", "%a", path).stdout != "400\n"
    assert running() == before


def test_agents_are_left_as_they_were_found(cluster):
    m1 = cluster.m1
    # Standalone nodelet has no host agent.
    unit = m1.run("systemctl", "show", "--value", "-p", "FragmentPath", AGENTS[0]).expect().stdout.strip()
    m1.sh(f"systemctl stop {AGENTS[0]} && mv {unit} /root/unit && systemctl daemon-reload").expect()
    m1.quorate("apply", *harmless(), "--yes").expect(0)
    assert m1.agent_states() == {AGENTS[0]: "inactive", AGENTS[1]: "active"}

    m1.sh(f"mv /root/unit {unit} && systemctl daemon-reload && systemctl stop {AGENTS[1]}").expect()
    before = configuration(m1)
    m1.quorate("revert", m1.quorate("status", "-o", "json").json()["lastRun"]["change"], "--yes").expect(0)
    assert m1.agent_states() == before["agents"] == dict.fromkeys(AGENTS, "inactive")
