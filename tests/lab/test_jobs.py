"""Scheduling: once per firing, failures, suspension, and what a command job may do to a master."""

import itertools
import signal
from datetime import datetime

import pytest

from harness import ONE_MASTER, PLATFORM9, QUICK_1_34, agent, wait_for
from harness.changes import CONFIG, lock, replaced
from harness.jobs import FOLDER, firmware, installed, standing, written

pytestmark = pytest.mark.usefixtures("agents")
RUN = ("--yes", "-o", "json")


def shell(script):
    return ["/bin/sh", "-c", script]


@pytest.mark.on(QUICK_1_34, core=[QUICK_1_34])
def test_a_cluster_job_runs_once_per_firing_while_agents_are_restarted(cluster):
    command = shell('echo "$QUORATE_FIRING $GREETING" >>/run/$QUORATE_JOB; sleep 1')
    job = written("0/6 * * ? * *", runOn="one-master", command=command, parameters={"GREETING": "$5 100%"})
    with installed(cluster, job) as name, installed(cluster, written("R R R ? * *", command=["/bin/true"])) as drawn:

        def lines():
            return [line for master in cluster for line in master.run("cat", f"/run/{name}").stdout.splitlines()]

        def gaps():
            times = sorted(datetime.fromisoformat(line.removesuffix(" $5 100%")).timestamp() for line in lines())
            return [(later - earlier) / 6 for earlier, later in itertools.pairwise(times)]

        def draws():
            return {standing(master, drawn)["resolvedSchedule"] for master in cluster}

        (first,) = wait_for(lambda: lines() and None not in draws() and draws(), 60, "a first run and a draw")
        ends = itertools.cycle(itertools.product(["TERM", "KILL"], cluster))

        def restart():
            how, master = next(ends)
            master.sh(f"systemctl kill -s {how} quorate; systemctl restart quorate").expect()
            return gaps().count(1) >= 8

        wait_for(restart, 150, "eight firings that each ran right after the one before")
        # On busy cores a run can outlast the next firing. That one is counted, and a lost one would not be.
        wait_for(lambda: standing(cluster.m1, name)["missed"] == sum(gap - 1 for gap in gaps()), 30, "no lost firing")
        assert draws() == {first} and f'schedule="{first}"' in wait_for(
            lambda: agent.metrics(cluster.m1), 15, "metrics"
        )
    assert all(gap >= 1 and gap.is_integer() for gap in gaps())


@pytest.mark.on(QUICK_1_34)
def test_a_failing_job_is_suspended_loudly_and_a_bad_file_stops_no_other(cluster):
    m1, m2, _ = cluster
    job = written("0/2 * * ? * *", command=shell("echo s3cret; test -e /run/mended"), backoff="1s", maxFailures=2)
    bad = written("0 0 30 2 *", command=["/bin/true"])
    with replaced(m1, f"{FOLDER}/bad.yaml", bad), installed([m1, m2], job) as name:
        agent.wait_for_event(m1, "JobSuspended", name)
        agent.wait_for_event(m1, "JobInvalid", "never fires")
        listing = m1.quorate("jobs", "list").expect(2)
        assert "suspended after 2 failures" in listing.stdout and "bad.yaml" in listing.stderr
        wait_for(lambda: f'job_state{{name="{name}",state="suspended"}} 1' in agent.metrics(m1), 15, "the metric")
        assert "s3cret" not in listing.output + m1.sh("journalctl -t quorate").stdout

        m1.write("/run/mended", "")
        m2.quorate("jobs", "resume", name).expect(0)
        wait_for(lambda: standing(m1, name)["last"]["result"] == "succeeded", 30, "a run after the resumption")
        m2.quorate("jobs", "suspend", name).expect(0)
        assert standing(m1, name)["reason"] == "by root" and standing(m1, name)["next"] is None
    m1.run("rm", "/run/mended").expect()


@pytest.mark.on(ONE_MASTER)
def test_a_command_is_killed_at_its_time_out_never_overlaps_and_outlives_its_caller(cluster):
    m1 = cluster.m1
    with installed([m1], written(command=shell("sleep 987 & wait"), timeout="3s")) as name:
        assert "did not end within 3s" in m1.quorate("jobs", "run", name, "--yes").expect(1).stderr
        assert m1.run("pgrep", "-fx", "sleep 987").code == 1

    with installed([m1], written(guard=["/bin/sleep", "986"], command=["/bin/touch", "/run/began"])) as name:
        caller = m1.start_quorate("jobs", "run", name, *RUN)
        wait_for(lambda: m1.run("pgrep", "-fx", "/bin/sleep 986").code == 0, 30, "the guard")
        caller.signal(signal.SIGINT)
        assert caller.wait().json()["result"] == "skipped" and not m1.exists("/run/began")

    command = shell("echo >>/run/began; until [ -e /run/go ]; do sleep 0.1; done")
    with installed([m1], written(command=command)) as name:
        m1.quorate("jobs", "run", name, "--dry-run").expect(0)
        caller = m1.start_quorate("jobs", "run", name, "--yes")
        wait_for(lambda: m1.exists("/run/began"), 30, "the command")
        m1.quorate("jobs", "run", name, "--yes").expect(4)
        caller.kill()
        m1.write("/run/go", "")
        wait_for(lambda: (standing(m1, name)["last"] or {}).get("result") == "succeeded", 30, "the agent to end it")
        assert m1.read("/run/began") == "\n"


@pytest.mark.on(PLATFORM9)
def test_a_reboot_holds_the_lock_until_the_master_and_its_host_agents_are_back(cluster):
    m1, m2, _ = cluster
    job = written(command=shell("echo >>/root/ran"), reboot=True)
    with installed([m2], job) as name, firmware(cluster) as rebooted:
        m2.start_quorate("jobs", "run", name, "--yes")
        wait_for(lambda: rebooted, 180, "the reboot")
        assert lock(m1)["holder"]["node"] == "m2"
        wait_for(lambda: lock(m1)["state"] == "free", 400, "the lock to be released", interval=3)
        assert list(cluster.problems()) == [] and m2.events("full-recovery") == []
        wait_for(lambda: (standing(m2, name)["last"] or {}).get("result") == "succeeded", 30, "the result")
    assert (rebooted, m2.read("/root/ran")) == ([m2], "\n")


@pytest.mark.on(QUICK_1_34)
def test_a_disruptive_command_is_refused_while_the_node_cannot_be_read(cluster):
    m1, job = cluster.m1, written(command=["/bin/touch", "/run/unproven"], disruptive=True)
    user = m1.sh("kubeadm kubeconfig user --client-name pods-only --config /etc/kubernetes/kubeadm.yaml").expect()
    m1.sh("kubectl create clusterrole pods-only --verb list --resource pods").expect()
    m1.sh("kubectl create clusterrolebinding pods-only --clusterrole pods-only --user pods-only").expect()
    with (
        installed([m1], job) as name,
        replaced(m1, "/root/pods-only", user.stdout),
        replaced(m1, CONFIG, "kubeconfig: /root/pods-only\n"),
    ):
        refused = m1.quorate("jobs", "run", name, "--yes")
    m1.sh("kubectl delete clusterrole,clusterrolebinding pods-only").expect()
    assert refused.code == 3 and "Node cannot be read" in refused.output
    assert not m1.exists("/run/unproven") and lock(m1)["state"] == "free"
