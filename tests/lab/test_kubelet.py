"""The masters' kubelets: their fields and flags, what is refused, and the way back."""

import json

import pytest

from harness import KUBEADM, KUBESPRAY, PLATFORM9, QUICK_1_20, wait_for
from harness.probe import KUBELET
from harness.workload import deployed

CPU_STATE = "/var/lib/kubelet/cpu_manager_state"
FILES = """
cd /
find etc/default/kubelet etc/kubernetes/kubelet[-.]{env,config.yaml,conf.d} var/lib/kubelet/*.{yaml,env} \
  -type f -exec sha256sum {} + -o -print 2>/dev/null
"""


def fields(name, *settings):
    return ("--component", KUBELET, "--name", name, *(f"--set-config={setting}" for setting in settings), "--yes")


def files(cluster):
    return [master.sh(FILES).stdout for master in cluster]


def running(master):
    path = f"/api/v1/nodes/{master.node_name}/proxy/configz"
    return master.kubectl("get", "--raw", path).expect().json()["kubeletconfig"]


def capacities(cluster):
    nodes = [cluster.m1.kubectl_json("get", "node", host.node_name) for host in (*cluster, cluster.worker)]
    return [int(node["status"]["capacity"]["pods"]) for node in nodes]


@pytest.mark.on(KUBEADM, KUBESPRAY)
@pytest.mark.usefixtures("agents")
def test_max_pods_shows_in_each_masters_node_and_no_static_pod_restarts(cluster):
    m1, masters, shared = cluster.m1, len(cluster.masters), ("-n", "kube-system", "get", "cm", "kubelet-config")
    before = files(cluster), [master.pids() for master in cluster], m1.kubectl_json(*shared)
    m1.quorate("rollout", *fields("max-pods", "maxPods=200")).expect(0)
    assert capacities(cluster) == [200] * masters + [110] and m1.kubectl_json(*shared) == before[2]
    assert m1.quorate("rollout", *fields("max-pods", "maxPods=200"), "-o", "json").json()["state"] == "unchanged"
    m1.quorate("drift", "--all").expect(0)

    m1.quorate("rollout", "revert", "max-pods", "--yes").expect(0)
    assert capacities(cluster) == [110] * (masters + 1)
    assert (files(cluster), [master.pids() for master in cluster]) == before[:2]


@pytest.mark.on(KUBEADM, QUICK_1_20)
def test_a_misspelt_field_and_a_bad_value_are_refused_with_their_lines(cluster):
    m1, before = cluster.m1, (files(cluster), cluster.m1.process(KUBELET))
    for setting, words in (
        ("maxPod=200", ("Did you mean maxPods?", ", line ")),
        ("imageGCLowThresholdPercent=300", ("imageGCLowThresholdPercent", ", line ")),
        ("maxPods=many", ("maxPods", ", line ")),
        ("featureGates.NoSuchGate=true", ("NoSuchGate",)),
        ("maxPods=2", ("would no longer fit",)),
        ("evictionHard.nodefs.available=99%", ("would start to evict pods", "% is free")),
        ("staticPodPath=/elsewhere", ("would stop this master's control plane",)),
    ):
        refusal = m1.quorate("apply", *fields("typo", setting)).expect(3).stderr
        assert all(word in refusal for word in words)
    assert (files(cluster), m1.process(KUBELET)) == before


@pytest.mark.on(KUBEADM)
def test_a_kubelet_that_dies_of_its_new_file_is_rolled_back(cluster):
    m2, before = cluster.m2, (files(cluster), cluster.m2.pids())
    # Only a kubelet that really starts looks for the cgroup.
    missing = ('enforceNodeAllocatable=["pods","kube-reserved"]', "kubeReservedCgroup=/missing", "kubeReserved.cpu=10m")
    assert "missing" in m2.quorate("apply", *fields("missing-cgroup", *missing)).expect(5).stderr
    assert (files(cluster), m2.pids()) == before and list(cluster.problems()) == []


@pytest.mark.on(KUBEADM)
def test_a_field_is_changed_in_the_flag_that_overrides_it_and_can_be_taken_out_of_kubeadms_file(cluster):
    m3, before = cluster.m3, files(cluster)
    m3.quorate("apply", "--component", KUBELET, "--name", "flag", "--set-flag", "registry-qps=7", "--yes").expect(0)
    m3.quorate("apply", *fields("fields", "registryPullQPS=9", "imageGCLowThresholdPercent=99")).expect(0)
    assert "--registry-qps=9" in m3.argv(KUBELET) and running(m3)["registryPullQPS"] == 9
    m3.quorate("apply", *fields("removal", "clusterDNS=null")).expect(0)
    assert "clusterDNS" not in running(m3) and "clusterDNS" in m3.read("/var/lib/kubelet/config.yaml")
    for name in ("removal", "fields", "flag"):
        m3.quorate("revert", name, "--yes").expect(0)
    assert files(cluster) == before


@pytest.mark.on(KUBEADM)
@pytest.mark.usefixtures("agents")
def test_the_static_cpu_policy_rolls_out_and_reverts_while_a_deployment_keeps_its_budget(cluster):
    m1, before = cluster.m1, files(cluster)
    static = fields("static-cpus", "cpuManagerPolicy=static", "kubeReserved.cpu=100m")

    def policies():
        return {json.loads(master.read(CPU_STATE))["policyName"] for master in cluster}

    with deployed(cluster, cluster.m2, 3, 2) as web:
        first_pods = set(web.pods(cluster.m2))
        assert "a drain and a restart" in m1.quorate("rollout", *static, deadline=900).expect(0).output
        assert policies() == {"static"} and not first_pods & set(web.pods(cluster.m2))
        m1.quorate("rollout", "revert", "static-cpus", "--yes", deadline=900).expect(0)
    assert web.fewest_copies >= 2 and policies() == {"none"}
    assert files(cluster) == before and list(cluster.problems()) == []


@pytest.mark.on(KUBESPRAY)
def test_the_recipes_reserve_memory_and_rotate_logs(cluster):
    m2, before = cluster.m2, files(cluster)

    def room():
        return int(m2.kubectl_json("get", "node", m2.node_name)["status"]["allocatable"]["memory"].removesuffix("Ki"))

    at_first = room()
    m2.quorate("apply", "--recipe=kubelet-reservations", "--param=kubeMemory=512Mi", "--yes").expect(0)
    wait_for(lambda: room() == at_first - 512 * 1024, 30, "less allocatable memory")

    m2.quorate("apply", "--recipe=log-rotation", "--param=maxSize=1Ki", "--param=maxFiles=3", "--yes").expect(0)
    assert running(m2)["containerLogMaxFiles"] == 3
    wait_for(lambda: m2.sh("ls /var/log/pods/*/kube-apiserver/*.log.*").expect(), 60, "a rotated log")
    for name in ("log-rotation", "kubelet-reservations"):
        m2.quorate("revert", name, "--yes").expect(0)
    assert files(cluster) == before


@pytest.mark.on(PLATFORM9)
def test_platform9s_kubelet_is_refused_because_no_edit_would_last(cluster):
    assert "no edit would last" in cluster.m1.quorate("apply", *fields("pods", "maxPods=200")).expect(3).stderr
