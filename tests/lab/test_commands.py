"""Planning, reviewing, reverting and looking back."""

import json

import pytest

from harness import APISERVER, CONTROLLER_MANAGER, KINDS, PLATFORM9, QUICK_1_20, QUICK_1_34, SCHEDULER
from harness.changes import CONFIG, configuration, etcd_records, harmless, replaced, settle_etcd_records


@pytest.mark.on(*KINDS, core=[PLATFORM9, QUICK_1_34])
def test_plan_shows_the_diff_and_touches_nothing(cluster):
    m2, change = cluster.m2, harmless(SCHEDULER)

    def traces():
        state = m2.sh("find /var/lib/quorate -printf '%p %T@\\n'").stdout
        return state, configuration(m2, SCHEDULER), etcd_records(m2)

    settle_etcd_records(m2)
    before = traces()
    plan = m2.quorate("plan", *change, "--exit-code", "-o", "json").expect(10).json()
    profile = "platform9" if cluster.is_platform9 else "kubeadm"
    assert (plan["profile"], plan["kubernetes"]) == (profile, cluster.version)
    assert [file["path"] for file in plan["files"]] == [m2.manifest_path(SCHEDULER)]
    assert change.flag in plan["files"][0]["diff"]
    assert {check["verdict"] for check in plan["checks"] if check["name"] != "health"} <= {"pass", "unknown"}
    assert "\x1b[32m+" in m2.quorate("apply", *change, "--dry-run", "--color", "always").expect(0).stdout
    assert "--yes" in m2.quorate("apply", *change).expect(2).stderr
    assert traces() == before


@pytest.mark.on(QUICK_1_20)
def test_a_reviewed_change_is_applied_logged_and_reverted_to_the_same_bytes(cluster):
    m3, change = cluster.m3, harmless(SCHEDULER)
    path, before = m3.manifest_path(SCHEDULER), configuration(m3, SCHEDULER)
    m3.run("python3", "-c", f"import os; os.setxattr({path!r}, 'user.label', b'kept')").expect()
    digest = m3.quorate("plan", *change, "-o", "json").expect().json()["digest"]
    m3.quorate("apply", *harmless(SCHEDULER), "--expect", digest, "--yes").expect(3)
    run = m3.quorate("apply", *change, "--name", "streams", "--expect", digest, "--yes", "-o", "json").expect().json()
    assert change.runs_on(m3)

    entries = m3.run("journalctl", "-o", "json", f"QUORATE_RUN={run['run']}").expect().stdout.splitlines()
    assert {json.loads(entry)["QUORATE_STEP"] for entry in entries} >= {"lock", "write", "verify", "release"}
    assert f"+    - {change.flag}" in m3.quorate("history", run["run"]).expect().stdout

    assert "Did you mean `streams`?" in m3.quorate("revert", "stream", "--yes").expect(2).stderr
    m3.quorate("revert", "streams", "--yes").expect(0)
    assert configuration(m3, SCHEDULER) == before
    assert m3.run("python3", "-c", f"import os; print(os.getxattr({path!r}, 'user.label'))").stdout == "b'kept'\n"
    assert m3.quorate("revert", "streams", "--yes", "-o", "json").expect(0).json()["outcome"] == "unchanged"


@pytest.mark.on(QUICK_1_34)
def test_one_change_can_edit_several_components(cluster):
    flags = [harmless(component) for component in (APISERVER, CONTROLLER_MANAGER)]
    edits = [{"component": flag.component, "flags": {"set": dict([flag.flag.split("=")])}} for flag in flags]
    change = json.dumps({"apiVersion": "quorate/v1", "kind": "Change", "name": "two", "edits": edits})
    cluster.m3.quorate("apply", "-f", "-", "--yes", stdin=change).expect(0)
    assert all(flag.runs_on(cluster.m3) for flag in flags)


@pytest.mark.on(QUICK_1_20)
def test_a_host_that_is_not_fit_for_a_change_is_refused_with_the_cause(cluster):
    m1, change = cluster.m1, harmless()
    path = m1.manifest_path()
    with replaced(m1, f"{path}.bak", m1.read(path)):
        assert f"{path} and {path}.bak both define" in m1.quorate("apply", *change, "--yes").expect(3).stderr
    with replaced(m1, CONFIG, "node: m1\n"):
        m1.run("chmod", "666", CONFIG).expect()
        assert "someone other than root" in m1.quorate("apply", *change, "--yes").expect(2).stderr
    assert "needs root" in m1.run("runuser", "-u", "nobody", "quorate", "status").expect(2).stderr
    assert not change.runs_on(m1)
