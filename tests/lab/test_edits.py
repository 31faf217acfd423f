"""Edits that no argument shows, and changes to several components."""

import signal

import pytest

from harness import (
    APISERVER,
    CONTROLLER_MANAGER,
    ETCD,
    KINDS,
    PLATFORM9,
    QUICK_1_20,
    QUICK_1_34,
    SCHEDULER,
    Observer,
    wait_for,
)
from harness.changes import configuration, etcd_records, fatal, harmless, lock, written

FOLDER = "/etc/kubernetes/scheduler"
CONFIG = f"{FOLDER}/tls.crt"


def apply(master, name, *edits, code=0):
    return master.quorate("apply", "-f", "-", "--yes", "-o", "json", stdin=written(name, *edits)).expect(code).json()


def setting(change):
    return {"component": change.component, "flags": {"set": {change.flag.partition("=")[0]: change.value}}}


@pytest.mark.on(*KINDS)
def test_a_restart_with_no_edit_gives_a_new_process(cluster):
    m3 = cluster.m3
    before, pids = configuration(m3, SCHEDULER), m3.pids()
    m3.quorate("apply", "--component", SCHEDULER, "--restart", "--yes").expect(0)
    assert configuration(m3, SCHEDULER) == before
    changed = {name for name, pid in m3.pids().items() if pid != pids[name]}
    assert changed == (set(pids) if cluster.is_platform9 else {SCHEDULER})


@pytest.mark.on(QUICK_1_34, PLATFORM9)
def test_a_side_file_alone_restarts_its_reader_and_a_bad_one_is_rolled_back(cluster):
    m2 = cluster.m2
    ca = "/etc/pf9/kube.d/certs/apiserver/ca.crt" if cluster.is_platform9 else "/etc/kubernetes/pki/ca.crt"
    before, good = configuration(m2, SCHEDULER), m2.read(ca)

    def holding(**file):
        return {"component": SCHEDULER, "files": [{"path": CONFIG, "secret": True, **file}]}

    first = holding(source=ca, owner="nobody", mode="0640")
    first |= {"volumes": [{"name": "own", "hostPath": FOLDER}], "flags": {"set": {"client-ca-file": CONFIG}}}
    apply(m2, "own-ca", first)
    assert m2.run("stat", "-c", "%U %a", CONFIG).expect().stdout == "nobody 640\n"

    old, manifest = m2.process(SCHEDULER), m2.read(m2.manifest_path(SCHEDULER))
    apply(m2, "noted", holding(content=good + "hunter2\n"))
    assert m2.process(SCHEDULER) not in (None, old)
    assert m2.read(m2.manifest_path(SCHEDULER)) == manifest
    assert apply(m2, "noted", holding(content=good + "hunter2\n"))["outcome"] == "unchanged"

    failed = apply(m2, "broken", holding(content="hunter2\n"), code=5)
    assert failed["failure"].startswith("kube-scheduler exited: ")
    assert m2.read(CONFIG) == good + "hunter2\n"
    told = [m2.quorate("history", failed["run"]), m2.quorate("lock", "status"), m2.run("journalctl", "-t", "quorate")]
    assert not any("hunter2" in result.expect().output for result in told)

    m2.quorate("revert", "own-ca", "--yes").expect(0)
    assert m2.read(CONFIG) == good + "hunter2\n"
    m2.quorate("revert", "noted", "--yes").expect(0)
    assert configuration(m2, SCHEDULER) == before
    assert not m2.exists(FOLDER)


@pytest.mark.on(QUICK_1_20, PLATFORM9)
def test_env_resources_probes_and_metadata_reach_a_new_process(cluster):
    m1 = cluster.m1
    before, old = configuration(m1, SCHEDULER), m1.process(SCHEDULER)
    probe = {"httpGet": {"host": "127.0.0.1", "port": 10259, "path": "/healthz", "scheme": "HTTPS"}, "periodSeconds": 7}
    edit = {
        "component": SCHEDULER,
        "env": {"WHERE": "${node.name} ${node.address}"},
        "resources": {"requests": {"memory": "64Mi"}},
        "probes": {"liveness": probe},
        "labels": {"team": "sre"},
        "annotations": {"example.com/why": "yes: no"},
    }
    apply(m1, "fields", edit)
    new = m1.process(SCHEDULER)
    assert new not in (None, old)
    assert f"WHERE={m1.node_name} {m1.address}" in m1.read(f"/proc/{new.pid}/environ").split("\0")

    records = etcd_records(m1)
    same = edit | {"resources": {"requests": {"memory": "65536Ki"}}}
    assert apply(m1, "fields", same)["outcome"] == "unchanged"
    assert (etcd_records(m1), m1.process(SCHEDULER)) == (records, new)

    m1.quorate("revert", "fields", "--yes").expect(0)
    assert configuration(m1, SCHEDULER) == before
    assert "WHERE" not in m1.read(f"/proc/{m1.process(SCHEDULER).pid}/environ")


@pytest.mark.on(QUICK_1_34)
def test_a_variable_that_kills_the_component_is_rolled_back(cluster):
    m3 = cluster.m3
    before = configuration(m3, SCHEDULER)
    failure = apply(m3, "limit", {"component": SCHEDULER, "env": {"GOMEMLIMIT": "plenty"}}, code=5)["failure"]
    assert failure.startswith("kube-scheduler exited: ")
    assert "malformed GOMEMLIMIT" in failure
    assert configuration(m3, SCHEDULER) == before


@pytest.mark.on(QUICK_1_20)
def test_several_components_restart_in_order_and_a_late_failure_undoes_them_all(cluster):
    m1, order = cluster.m1, (ETCD, APISERVER, SCHEDULER)
    before, pids = [configuration(m1, name) for name in order], m1.pids()
    edits = map(setting, (fatal(SCHEDULER), harmless(APISERVER), harmless(ETCD)))
    with Observer(cluster) as seen:
        result = apply(m1, "three", *edits, code=5)

    assert result["failure"].startswith("kube-scheduler exited: ")
    assert [configuration(m1, name) for name in order] == before
    steps = m1.quorate("history", result["run"], "-o", "json").expect().json()["steps"]
    assert [step["failure"] is None for step in steps if step["step"] == "verify"] == [True, True, False]
    new_etcd = next(s for s in seen.samples(m1, [ETCD]) if s.healthy and s.pid != pids[ETCD])
    assert {s.pid for s in seen.samples(m1, [APISERVER]) if s.time <= new_etcd.time} == {pids[APISERVER]}
    assert not seen.quorum_losses()


@pytest.mark.on(QUICK_1_34)
def test_a_run_that_is_killed_between_its_stages_is_finished_by_recover(cluster):
    m2, first = cluster.m2, harmless(APISERVER)
    change = written(
        "two", setting(first), {"component": CONTROLLER_MANAGER, "restart": True, "env": {"A": first.value}}
    )
    run = m2.start_quorate("apply", "-f", "-", "--yes", stdin=change)
    run.wait_for_output("prove kube-apiserver")
    run.signal(signal.SIGKILL)
    run.wait()
    assert first.value not in m2.read(m2.manifest_path(CONTROLLER_MANAGER))

    assert m2.quorate("recover", "--yes", "-o", "json").expect(0).json()["outcome"] == "applied"
    assert first.runs_on(m2)
    assert f"A={first.value}" in m2.read(f"/proc/{m2.process(CONTROLLER_MANAGER).pid}/environ")
    assert lock(m2)["state"] == "free"


@pytest.mark.on(QUICK_1_34)
def test_a_manifest_that_was_put_right_by_hand_is_accepted_by_recover(cluster):
    m1 = cluster.m1
    path = m1.manifest_path(SCHEDULER)
    theirs = m1.read(path).replace("    tier: control-plane\n", "    tier: control-plane\n    mine: too\n")
    change = written("limit", {"component": SCHEDULER, "env": {"GOMEMLIMIT": "lots"}})
    run = m1.start_quorate("apply", "-f", "-", "--yes", stdin=change)
    run.wait_for_output("prove kube-scheduler")
    run.signal(signal.SIGSTOP)
    m1.write(path, m1.read(path) + "# somebody's note\n")
    run.signal(signal.SIGCONT)
    assert "someone else edited" in run.wait().expect(6).stderr

    m1.write(path, theirs)
    wait_for(lambda: m1.process(SCHEDULER), 90, "their pod")
    m1.quorate("recover", "--yes").expect(0)
    assert m1.read(path) == theirs
