"""One command, every master."""

import json
from datetime import datetime
from pathlib import Path

import pytest

from harness import (
    APISERVER,
    CONTROLLER_MANAGER,
    ETCD,
    EXTERNAL,
    FIVE_MASTERS,
    ONE_MASTER,
    PLATFORM9,
    QUICK_1_20,
    QUICK_1_34,
    SCHEDULER,
    Observer,
    Workstation,
    agent,
    wait_for,
)
from harness.changes import Change, configuration, harmless, lock, replaced, written
from harness.writer import Writer

pytestmark = pytest.mark.usefixtures("agents")
JSON = ("--yes", "-o", "json")
GATE = "--feature-gates=CronJobControllerV2=true"


def edit(change):
    return {"component": change.component, "flags": {"set": dict([change.flag.split("=")])}}


def states(report):
    return sorted(master["state"] for master in report["masters"])


def lease(master, component):
    return master.kubectl_json("-n", "kube-system", "get", "lease", component)["spec"]


@pytest.mark.on(QUICK_1_20, PLATFORM9)
@pytest.mark.default_timeouts
def test_one_command_over_ssh_cures_the_cronjob_although_the_client_is_killed(cluster, tmp_path):
    m1, _, m3 = cluster
    if any(GATE in master.argv(CONTROLLER_MANAGER) for master in cluster):
        m1.quorate("rollout", "revert", "cronjob-controller-v2", "--yes").expect(0)
    cronjob = cluster.stuck_cronjob()
    with Observer(cluster) as seen:
        recipe = Path("recipes/cronjob-controller-v2.yaml").read_text()
        client = Workstation(cluster, tmp_path).start("ssh", "m1", "sudo quorate rollout --yes -f -", stdin=recipe)
        client.wait_for_output(": changed", 300)
        client.kill()
        assert agent.rollout(m3)["state"] == "changing"
        report = m3.quorate("status", "--follow", "-o", "json").expect(0).json()

    assert (report["state"], report["user"], states(report)) == ("done", "sre", ["changed"] * 3)
    assert [found["result"] for found in report["verify"]] == ["seen"] * 3
    assert all(GATE in master.argv(CONTROLLER_MANAGER) for master in cluster)
    assert not seen.overlaps(restarts_only=True) and not seen.quorum_losses()
    assert cronjob.wait_for_job(10)
    assert m1.quorate("rollout", "-f", "-", *JSON, stdin=recipe).expect(0).json()["state"] == "unchanged"
    cronjob.delete()


@pytest.mark.on(QUICK_1_20)
@pytest.mark.default_timeouts
def test_a_client_is_always_served_while_etcd_and_the_apiserver_restart(cluster):
    changes = harmless(ETCD), harmless(APISERVER)
    with Observer(cluster) as seen, Writer(cluster) as writer:
        change = written("both", *map(edit, changes))
        report = cluster.m1.quorate("rollout", "-f", "-", *JSON, stdin=change, deadline=900).expect(0).json()

    assert writer.unserved == [] and writer.failovers > 0
    assert len(writer.acknowledged) > 100 and writer.acknowledged <= writer.collect()
    assert not seen.quorum_losses()
    assert all(change.runs_on(master) for change in changes for master in cluster)
    assert any("moved etcd's leadership" in master.sh("journalctl -t quorate").stdout for master in cluster)
    for master in cluster:
        run = master.quorate("history", "-o", "json").json()["runs"][-1]
        assert run["rollout"] == report["id"]
        assert (
            master.run("etcdctl", "snapshot", "status", run["snapshot"], "-w", "json").expect().json()["totalKey"] > 0
        )


@pytest.mark.on(QUICK_1_20)
@pytest.mark.default_timeouts
def test_a_flag_that_kills_only_the_leader_is_reverted_everywhere(cluster):
    m1, before = cluster.m1, [configuration(master) for master in cluster]
    flags = {"set": {"allocate-node-cidrs": True, "cluster-cidr": "10.244.0.0/33"}}
    change = written("kills-leaders", {"component": CONTROLLER_MANAGER, "flags": flags})
    report = m1.quorate("rollout", "-f", "-", *JSON, stdin=change, deadline=1200).expect(5).json()

    assert report["state"] == "rolled-back"
    assert [configuration(master) for master in cluster] == before
    first, renewals = lease(m1, CONTROLLER_MANAGER), set()
    wait_for(lambda: renewals.add(lease(m1, CONTROLLER_MANAGER)["renewTime"]) or len(renewals) > 6, 60, "renewals")
    assert lease(m1, CONTROLLER_MANAGER)["holderIdentity"] == first["holderIdentity"]
    assert lock(m1)["state"] == "free"


@pytest.mark.on(QUICK_1_34, PLATFORM9, repeat=[PLATFORM9])
@pytest.mark.default_timeouts
def test_a_master_that_loses_power_holds_the_others_out_and_finishes_once_it_boots(cluster):
    change = harmless(SCHEDULER)
    cluster.m1.start_quorate("rollout", *change, "--yes").wait_for_output(": changing")
    name = agent.wait_for_master(cluster.m1, "changing", "restart" if cluster.is_platform9 else "verify")["node"]
    (victim,), others = ([m for m in cluster if (m.name == name) == hit] for hit in (True, False))
    victim.power_off()

    agent.wait_for_master(others[0], "changing", "its agent is gone")
    wait_for(lambda: not lock(others[0])["holder"]["alive"], 30, "the holder to be missed")
    assert lock(others[0])["holder"]["node"] == name
    assert not any(change.runs_on(master) for master in others)
    victim.boot()
    report = others[0].quorate("status", "--follow", "-o", "json", deadline=900).expect(0).json()
    assert (report["state"], states(report)) == ("done", ["changed"] * 3)
    assert all(change.runs_on(master) for master in cluster)
    assert lock(victim)["state"] == "free"


@pytest.mark.on(FIVE_MASTERS, EXTERNAL, repeat=[FIVE_MASTERS])
def test_the_leader_goes_first_and_a_changed_copy_leads_before_the_last_master_begins(cluster):
    change, leader = harmless(), lease(cluster.m1, CONTROLLER_MANAGER)["holderIdentity"].split("_")[0]
    result = cluster.m2.quorate("rollout", *change, *JSON, "--progress", "json", deadline=900).expect(0)
    events = [json.loads(line) for line in result.stderr.splitlines()]
    changing = list(dict.fromkeys(e["node"] for e in events if e["event"] == "master" and e["state"] == "changing"))
    assert (len(changing), changing[0]) == (len(cluster.masters), leader)
    last = next(master for master in cluster if master.name == changing[-1])
    began = last.quorate("history", "-o", "json").json()["runs"][-1]["started"]
    won = lease(cluster.m1, CONTROLLER_MANAGER)["acquireTime"]
    assert datetime.fromisoformat(won) < datetime.fromisoformat(began)
    assert all(change.runs_on(master) for master in cluster)


@pytest.mark.on(ONE_MASTER)
def test_a_lone_master_needs_leave_for_an_outage_and_a_yes_on_a_terminal(cluster):
    change = harmless(ETCD)
    assert "--allow-outage" in cluster.m1.quorate("rollout", *change, "--yes").expect(3).stderr
    command = f"TERM=xterm quorate rollout {' '.join(change)} --allow-outage"
    screen = cluster.m1.run("script", "-qec", command, "/dev/null", stdin="y\n").expect(0).stdout
    assert screen.index(change.flag) < screen.index("Change m1? [y/N]") < screen.rindex("Ctrl-C only stops watching")
    assert change.runs_on(cluster.m1) and agent.rollout(cluster.m1)["state"] == "done"


@pytest.mark.on(QUICK_1_34, core=[QUICK_1_34])
def test_no_master_is_touched_unless_all_pass(cluster):
    m1, m2, m3 = cluster
    # Earlier tests leave each master its own value of the `harmless` flags, and so its own diff.
    change = Change(CONTROLLER_MANAGER, "--controllers=*,tokencleaner,bootstrapsigner")
    before = [(configuration(master), master.pids()) for master in cluster]
    folded = m1.quorate("rollout", *change, "--dry-run").expect(0).stdout
    assert "on m1, m2, m3:" in folded and folded.count(f"+    - {change.flag}\n") == 1

    refusal = m1.quorate("rollout", "--component", SCHEDULER, "--set-flag", "profilin=false", "--yes").expect(3)
    assert refusal.stderr.count("Did you mean --profiling?") == 1 and "m1, m2, m3: " in refusal.stderr
    copy = written("copy", {**edit(change), "files": [{"path": "/etc/kubernetes/copy", "source": "/root/original"}]})
    with replaced(m1, "/root/original", "text"), replaced(m2, "/root/original", "text"):
        assert m1.quorate("rollout", "-f", "-", *JSON, stdin=copy).expect(3).json()["failure"].startswith("m3: ")
    secret = {"component": SCHEDULER, "files": [{"path": "/etc/kubernetes/t", "content": "s3cret", "secret": True}]}
    assert "stored in etcd" in m1.quorate("rollout", "-f", "-", "--yes", stdin=written("s", secret)).expect(2).stderr
    m3.sh("systemctl stop quorate").expect()
    assert "no live agent on m3" in m1.quorate("rollout", *change, "--yes").expect(3).stderr
    assert [(configuration(master), master.pids()) for master in cluster] == before


@pytest.mark.on(QUICK_1_34)
def test_a_record_without_the_masters_key_is_not_followed_and_is_reported(cluster):
    m1, key = cluster.m1, "/quorate/state/rollouts"
    m1.quorate("rollout", *harmless(), "--dry-run").expect(0)
    record = json.loads(m1.etcdctl("get", key, "--print-value-only").expect().stdout)
    planned = record["body"]["recent"][-1]
    planned["terms"]["dryRun"], planned["phase"] = False, "change"
    for master in planned["seats"]:
        master["mark"] = "due"
    before = [master.quorate("history").stdout for master in cluster]
    m1.etcdctl("put", key, json.dumps(record)).expect()

    for master in cluster:
        agent.wait_for_event(master, "RecordRejected", key)
        assert "\nquorate_rejected_records 1\n" in agent.metrics(master)
    report = agent.rollout(m1)
    assert report["state"] == "unreadable" and key in report["rejected"][0]
    assert [master.quorate("history").stdout for master in cluster] == before
    m1.etcdctl("del", key).expect()
