"""Edits that no argument shows, and changes to several components."""

import pytest

from harness import (
    KINDS,
    PLATFORM9,
    QUICK_1_20,
    QUICK_1_34,
    SCHEDULER,
)
from harness.changes import configuration, etcd_records, settle_etcd_records, written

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


@pytest.mark.on(QUICK_1_34, PLATFORM9, repeat=[PLATFORM9])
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

    settle_etcd_records(m1)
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
