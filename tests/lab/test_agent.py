"""The service: runs that outlive their command, recovery with no help, and drift."""

import json

import pytest

from harness import ONE_MASTER, QUICK_1_34, SCHEDULER, agent, wait_for
from harness.changes import CONFIG, harmless, lock, replaced, written

pytestmark = pytest.mark.usefixtures("agents")


def shown(master):
    return master.run("systemctl", "show", "--value", "-p", "StatusText", "quorate").expect().stdout


@pytest.mark.on(QUICK_1_34, core=[QUICK_1_34])
@pytest.mark.default_timeouts
def test_the_agent_carries_on_a_run_whose_command_was_killed_and_tells_of_it(cluster):
    m1, change = cluster.m1, harmless(SCHEDULER)
    assert m1.sh("stat -c %a /run/quorate /run/quorate/agent.sock").stdout.split() == ["700", "600"]
    settings = "agent: {notify: [/bin/sh, -c, 'cat >>/run/notices; exit 1'], metricsFile: /run/quorate.prom}\n"
    with replaced(m1, CONFIG, settings):
        command = m1.start_quorate("apply", *change, "--name", "followed", "--yes")
        command.wait_for_output("          prove kube-scheduler")
        command.kill()
        wait_for(lambda: "prove kube-scheduler" in shown(m1), 10, "the step in `systemctl status`")
        followed = m1.quorate("status", "--follow", "-o", "json").expect(0)
        assert followed.json()["outcome"] == "applied" and "take the lock" in followed.stderr
        agent.wait_for_event(m1, "ChangeApplied", followed.json()["run"])
        wait_for(lambda: followed.json()["run"] in m1.read("/run/notices"), 30, "the notice")
        wait_for(lambda: 'change="followed",state="holds"' in m1.read("/run/quorate.prom"), 30, "the metrics file")
    assert change.runs_on(m1) and 'quorate_runs_total{outcome="applied"}' in agent.metrics(m1)


@pytest.mark.on(ONE_MASTER)
def test_an_agent_that_is_killed_in_mid_run_starts_again_and_finishes_it(cluster):
    m1, change = cluster.m1, harmless(SCHEDULER)
    command = m1.start_quorate("apply", *change, "--yes", "--allow-outage")
    command.wait_for_output("          prove kube-scheduler")
    m1.sh("systemctl kill -s KILL quorate").expect()
    assert "the agent ended before the run did" in command.wait().expect(1).stderr
    wait_for(lambda: lock(m1)["state"] == "free", 180, "the lock to be released", interval=2)
    assert change.runs_on(m1)


@pytest.mark.on(QUICK_1_34)
def test_what_kubeadm_drops_is_put_back_and_a_hand_edit_only_if_the_change_asks_for_that(cluster):
    m3, flag = cluster.m3, harmless(SCHEDULER)
    name, path = flag.flag[2:].partition("=")[0], m3.manifest_path(SCHEDULER)
    change = json.loads(written("kept", {"component": SCHEDULER, "flags": {"set": {name: flag.value}}}))
    config = "/etc/kubernetes/kubeadm.yaml"
    regenerate = f"kubeadm init phase control-plane scheduler --config {config}"

    def remove_by_hand():
        m3.write(path, m3.read(path).replace(f"    - {flag.flag}\n", ""))

    agent.give_own_kubeadm(m3)
    m3.quorate("apply", "-f", "-", "--yes", stdin=json.dumps(change)).expect(0)
    agent.wait_until_watched(m3, "kept")
    m3.sh(regenerate).expect()
    agent.wait_for_event(m3, "Drifted", flag.value, deadline=15)
    assert "kept" in m3.quorate("drift").expect(3).stderr
    held = "kept again now: a manifest was written"
    wait_for(lambda: held in m3.sh("journalctl -t quorate").stdout, 15, "it to hold back")
    with agent.repairing_at_once(m3):
        wait_for(lambda: agent.repairs(m3, "kept") == 1, 180, "the repair", interval=1)
        assert flag.runs_on(m3)

        agent.wait_until_watched(m3, "kept")
        remove_by_hand()
        wait_for(lambda: m3.argv(SCHEDULER) and not flag.runs_on(m3), 90, "the scheduler without the flag")
        wait_for(lambda: 'change="kept",state="drifted"' in agent.metrics(m3), 30, "the drift")
        assert f'"{name}"' not in m3.read("/var/lib/quorate/dropped.json").replace("--", "")
        assert agent.repairs(m3, "kept") == 1
        m3.quorate("apply", "-f", "-", "--yes", stdin=json.dumps({**change, "onDrift": "reapply"})).expect(0)
        remove_by_hand()
        wait_for(lambda: agent.repairs(m3, "kept") == 2, 180, "the repair of a hand edit", interval=1)
        assert flag.runs_on(m3)

    assert flag.value in m3.quorate("export", "kubeadm").stdout
    plain = m3.read(config)
    with replaced(m3, config, plain.replace("\n---\n", "\npatches: {directory: /etc/kubernetes/patches}\n---\n")):
        m3.sh(f"rm {path}; {regenerate}").expect()
    assert flag.flag in m3.read(path) and agent.drift(m3, "kept") in ("holds", "superseded")
    m3.quorate("revert", "kept", "--yes").expect(0)
    assert agent.drift(m3, "kept") is None and not flag.runs_on(m3)
