"""etcd as a systemd service, with its settings in an environment file or in flags, and a host that runs only etcd."""

import pytest

from harness import ETCD, EXTERNAL, KUBESPRAY, agent
from harness.changes import fatal
from harness.writer import Writer

ENVIRONMENT, UNIT = "/etc/etcd.env", "/etc/systemd/system/etcd.service"
QUOTA = ("rollout", "--recipe", "etcd-quota", "--param", "bytes=4Gi", "--yes", "-o", "json")


@pytest.fixture
def members(cluster, agents, binary, tmp_path):
    """Every host that runs etcd, each with an agent."""
    if cluster.kind != KUBESPRAY:
        yield cluster.masters
        return
    assert "no live agent on its member etcd3" in cluster.m1.quorate(*QUOTA).expect(3).output
    with agent.on_etcd_host(cluster, binary, tmp_path) as host:
        yield [*cluster, host]


def settings(members):
    return [host.sh(f"cat {UNIT} {ENVIRONMENT}").stdout for host in members]


def stops_as_follower(host):
    return host.sh("journalctl -u etcd").expect().stdout.count("skipped leadership transfer")


def metric(host, name):
    metrics = host.run("curl", "-fsS", "http://127.0.0.1:2381/metrics").expect().stdout
    return float(metrics.partition(f"\n{name} ")[2].split()[0])


@pytest.mark.on(KUBESPRAY, EXTERNAL)
def test_a_quota_reaches_every_member_with_no_failed_write(cluster, members):
    m1, before, stops = cluster.m1, settings(members), [stops_as_follower(host) for host in members]
    with Writer(cluster) as writer:
        rows = m1.quorate(*QUOTA, deadline=900).expect(0).json()["masters"]
    assert [row["state"] for row in rows] == ["changed"] * 3
    assert writer.unserved == [] and writer.acknowledged and writer.collect() == writer.acknowledged
    assert [metric(host, "etcd_server_quota_backend_bytes") for host in members] == [4 * 2**30] * 3
    assert [stops_as_follower(host) - 1 for host in members] == stops
    for host in members:
        host.quorate("drift").expect(0)
        host.quorate("health").expect(0)
        host.quorate("doctor").expect(0)

    m1.quorate("rollout", "revert", "etcd-quota", "--yes", deadline=900).expect(0)
    assert settings(members) == before


@pytest.mark.on(KUBESPRAY)
def test_a_bad_value_is_rolled_back_on_one_member_and_reaches_no_other(cluster, members):
    m1, change, before = cluster.m1, fatal(ETCD), settings(members)
    typo = m1.quorate("rollout", "--component", ETCD, "--set-flag", "snapshot-cont=1", "--yes").expect(3)
    assert "snapshot-count" in typo.output

    processes = [host.process(ETCD) for host in members]
    with Writer(cluster) as writer:
        ended = m1.quorate("rollout", *change, "--yes", "-o", "json", deadline=900).expect(5)
    assert sorted(row["state"] for row in ended.json()["masters"]) == ["rolled-back", "unchanged", "unchanged"]
    assert change.value in ended.output and settings(members) == before
    assert sum(host.process(ETCD) != old for host, old in zip(members, processes, strict=True)) == 1
    assert writer.unserved == [] and writer.collect() == writer.acknowledged


@pytest.mark.on(KUBESPRAY)
def test_a_host_with_only_etcd_has_no_signing_key_and_is_left_alone_by_other_changes(cluster, members):
    m1, host = cluster.m1, cluster.worker
    signing_key = m1.read("/etc/kubernetes/ssl/sa.key").splitlines()[1]
    assert host.run("grep", "-rqF", signing_key, "/etc", "/var/lib/quorate").code == 1
    assert host.run("stat", "-c", "%a", "/etc/quorate/sealing.key").stdout == "600\n"

    change = ("--component", "kubelet", "--name", "masters-only", "--set-config", "registryBurst=11", "--yes")
    kubelet = host.process("kubelet")
    m1.quorate("rollout", *change).expect(0)
    assert "does not run on this host" in host.quorate("apply", *change).expect(3).stderr
    m1.quorate("drift", "--all").expect(0)
    controls = {control["id"]: control for control in m1.quorate("cis", "-o", "json").json()["controls"]}
    assert [len(controls[number]["hosts"]) for number in ("2.1", "4.2.1")] == [3, 2]
    m1.quorate("rollout", "revert", "masters-only", "--yes").expect(0)
    assert host.process("kubelet") == kubelet
