"""Moving the pods off a master before a reboot, and before Platform9's own forced drain."""

import json

import pytest

from harness import KUBEADM, PLATFORM9, balancer, wait_for
from harness.changes import CONFIG, harmless, lock, replaced
from harness.jobs import installed, written
from harness.workload import deployed

SCRATCH = [{"name": "scratch", "emptyDir": {}}]


def is_cordoned(master):
    return master.kubectl_json("get", "node", master.node_name)["spec"].get("unschedulable", False)


@pytest.mark.on(PLATFORM9)
def test_a_drain_that_would_lose_data_or_break_a_budget_is_refused_and_names_the_pod(cluster):
    m2, pids = cluster.m2, cluster.m2.pids()
    for at_least, volumes, guard in ((0, SCRATCH, "empty-dir"), (1, [], "disruption-budget")):
        with (
            deployed(cluster, m2, 1, at_least, volumes=volumes) as web,
            replaced(m2, CONFIG, "timeouts: {cluster: 5s}"),
        ):
            (pod,) = web.pods(m2)
            refusal = m2.quorate("apply", *harmless(), "--yes").expect(3).output
            assert pod in refusal and f"--accept {guard}" in refusal
            assert web.pods(m2) == [pod] and not is_cordoned(m2)
    assert m2.pids() == pids and m2.events("restart") == []


@pytest.mark.on(PLATFORM9)
def test_pods_leave_within_their_budget_ahead_of_nodelet_and_a_cordon_stays(cluster):
    _, m2, m3 = cluster
    with deployed(cluster, m2, 3, 2) as web:
        m2.quorate("apply", *harmless(), "--yes").expect(0)
        assert web.pods(m2) == [] and not is_cordoned(m2)
    assert web.fewest_copies >= 2

    m3.kubectl("cordon", m3.node_name).expect()
    assert "stays cordoned" in m3.quorate("apply", *harmless(), "--yes").expect(0).output
    assert is_cordoned(m3)
    m3.kubectl("uncordon", m3.node_name).expect()


@pytest.mark.on(KUBEADM)
@pytest.mark.usefixtures("agents")
def test_a_drain_that_stalls_half_way_is_undone_and_nothing_reboots(cluster):
    m3, pids = cluster.m3, cluster.m3.pids()
    job = written(command=["/bin/true"], rebootIf=["/bin/true"])
    # The copy that is evicted has nowhere to go, so the budget keeps the other.
    here = {"kubernetes.io/hostname": m3.node_name}
    with (
        deployed(cluster, m3, 2, 1, nodeSelector=here) as web,
        replaced(m3, CONFIG, "timeouts: {drain: 10s}"),
        installed([m3], job) as name,
    ):
        pods = web.pods(m3)
        report = m3.quorate("jobs", "run", name, "--yes", "-o", "json")
        (kept,) = set(pods) & set(web.pods(m3))
        assert report.code != 0 and f"{kept} may not be evicted" in json.dumps(report.json())
        assert not is_cordoned(m3) and lock(m3)["state"] == "free"
        wait_for(lambda: web.copies(m3) == 2, 60, "the second copy to come back")
    assert web.fewest_copies == 1 and m3.pids() == pids


@pytest.mark.on(KUBEADM)
@pytest.mark.default_timeouts
def test_a_job_that_leaves_the_node_not_ready_keeps_the_lock_and_the_master_out_of_the_pool(cluster):
    m2, path = cluster.m2, "/etc/cni/net.d/10-lab.conflist"
    network, job = m2.read(path), written(command=["/bin/rm", path], disruptive=True)
    with balancer.commands(cluster), installed([m2], job) as name:
        with replaced(m2, CONFIG, "timeouts: {verify: 32s}"):
            assert "m2 is not Ready" in m2.quorate("jobs", "run", name, "--yes").expect(6).output
        assert lock(cluster.m1)["holder"]["needsPerson"] and balancer.pool(m2)["m2"] == "DRAIN"
        m2.write(path, network)
        m2.quorate("recover", "--yes").expect(0)
    assert list(cluster.problems()) == [] and balancer.pool(m2)["m2"] == "UP"
