"""The main job: the same change on every master, one at a time."""

import json

import pytest

from harness import (
    CONTROLLER_MANAGER,
    PLATFORM9,
    QUICK_1_20,
    QUICK_1_34,
    SCHEDULER,
    Observer,
)
from harness.changes import RECIPE, configuration, etcd_records, harmless, lock, settle_etcd_records
from harness.diagnosis import fault

GATE = "--feature-gates=CronJobControllerV2=true"


def apply_everywhere_at_once(cluster, *change):
    runs = [master.start_quorate("apply", *change, "--yes", "-o", "json") for master in cluster]
    return [run.wait(900).expect(0).json() for run in runs]


@pytest.mark.on(QUICK_1_20, PLATFORM9, core=[PLATFORM9])
@pytest.mark.default_timeouts
def test_three_applies_at_once_take_turns_and_cure_the_cronjob(cluster):
    cronjob = cluster.stuck_cronjob()
    before = [configuration(master) for master in cluster]
    (step,) = fault(cluster.m2, "stuck-cronjob")["cure"]
    assert step["command"].split() == ["quorate", "apply", *RECIPE]
    with Observer(cluster) as seen:
        results = apply_everywhere_at_once(cluster, *RECIPE)

    assert all(seen.disruptions(master, [CONTROLLER_MANAGER]) for master in cluster)
    assert not seen.overlaps()
    assert not seen.quorum_losses()
    assert cronjob.wait_for_job(10)
    assert not fault(cluster.m2, "stuck-cronjob")
    results.sort(key=lambda result: result["ended"])
    assert [len(result["pendingMasters"]) for result in results] == [2, 1, 0]
    assert [[found["result"] for found in result["verify"]] for result in results] == [[], [], ["seen"]]
    assert lock(cluster.m1)["state"] == "free"

    for master, old in zip(cluster, before, strict=True):
        new = configuration(master)
        added = f'        - "{GATE}"\n' if cluster.is_platform9 else f"    - {GATE}\n"
        assert new["bytes"].count(added) == 1
        assert GATE in new["argv"]
        assert {**new, "bytes": new["bytes"].replace(added, ""), "argv": old["argv"]} == old
        if cluster.is_platform9:
            assert (len(master.events("restart")), master.events("full-recovery")) == (1, [])
    cronjob.delete()


@pytest.mark.on(QUICK_1_20, PLATFORM9, core=[PLATFORM9])
def test_a_second_apply_writes_locks_and_restarts_nothing(cluster):
    m1 = cluster.m1
    m1.quorate("apply", *RECIPE, "--yes").expect(0)

    def traces():
        files = m1.sh(f"find /var/lib/quorate {m1.manifest_path()} -printf '%p %i %T@\\n'").expect().stdout
        agents = m1.sh("systemctl show -p MainPID pf9-hostagent pf9-nodeletd").expect().stdout
        return files, agents, m1.pids(), etcd_records(m1)

    settle_etcd_records(m1)
    before = traces()
    again = m1.quorate("apply", *RECIPE, "--yes", "-o", "json").expect(0).json()
    assert (again["outcome"], again["changed"], again["run"]) == ("unchanged", False, None)
    m1.quorate("plan", *RECIPE, "--exit-code").expect(0)
    assert traces() == before


@pytest.mark.core
@pytest.mark.on(QUICK_1_34)
def test_the_recipe_is_refused_on_a_version_that_has_no_such_gate(cluster):
    before = configuration(cluster.m1), cluster.m1.pids()
    for command in (["plan"], ["apply", "--yes"]):
        refusal = cluster.m1.quorate(*command, *RECIPE).expect(3).stderr
        assert "is for Kubernetes >=1.20, <1.21, and this master runs 1.34.3" in refusal
    assert (configuration(cluster.m1), cluster.m1.pids()) == before


@pytest.mark.on(QUICK_1_34)
def test_the_last_master_reports_each_outcome_and_keeps_the_change(cluster):
    m1, m2, m3 = cluster
    for name in ("live", "suspended"):
        m1.kubectl("create", "cronjob", name, "--image=lab.invalid/pause:lab", "--schedule=* * * * *").expect()
    m1.kubectl("patch", "cronjob", "suspended", "-p", '{"spec": {"suspend": true}}').expect()
    flag = harmless(SCHEDULER)
    change = json.dumps(
        {
            "apiVersion": "quorate/v1",
            "kind": "Change",
            "name": "with-outcomes",
            "edits": [{"component": SCHEDULER, "flags": {"set": dict([flag.flag.split("=")])}}],
            "verify": [
                *({"cronJobSchedules": f"default/{name}"} for name in ("live", "absent", "suspended")),
                {"httpAnswers": "https://127.0.0.1:10259/healthz"},
                {"fileAppears": m3.manifest_path(SCHEDULER)},
            ],
        }
    )
    for master in (m1, m2):
        assert master.quorate("apply", "-f", "-", "--yes", "-o", "json", stdin=change).expect(0).json()["verify"] == []
    last = m3.quorate("apply", "-f", "-", "--yes", "-o", "json", stdin=change).expect(7).json()
    assert [found["result"] for found in last["verify"]] == ["seen", "skipped", "not-seen", "seen", "seen"]
    assert last["outcome"] == "applied"
    assert flag.runs_on(m3)
    m1.kubectl("delete", "cronjob", "live", "suspended").expect()
