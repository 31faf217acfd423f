"""Restarts that cannot succeed are rolled back with their cause, and not at a time-out."""

import pytest

from harness import APISERVER, ETCD, ONE_MASTER, QUICK_1_34, SCHEDULER, Observer
from harness.changes import configuration, written


def failure_of(master, **edit):
    before = configuration(master, edit["component"])
    apply = ("apply", "-f", "-", "--yes", "--allow-outage", "-o", "json")
    result = master.quorate(*apply, stdin=written("hopeless", edit)).expect(5).json()
    assert configuration(master, edit["component"]) == before
    return result["failure"]


@pytest.mark.on(ONE_MASTER)
def test_a_pod_that_the_kubelet_rejects_or_cannot_start(cluster):
    failure = failure_of(cluster.m1, component=SCHEDULER, resources={"requests": {"memory": "9000Gi"}})
    assert failure.startswith("the kubelet rejects the new pod of kube-scheduler") and "memory" in failure

    over_the_binary = {"name": "hiding", "hostPath": "/etc/kubernetes/pki", "mountPath": "/usr/local/bin"}
    failure = failure_of(cluster.m1, component=SCHEDULER, volumes=[over_the_binary])
    assert failure.startswith("the kubelet cannot start kube-scheduler") and "not found" in failure


@pytest.mark.on(ONE_MASTER)
def test_an_apiserver_that_runs_and_cannot_become_ready(cluster):
    client = "/etc/kubernetes/pki/front-proxy-client"
    flags = {"set": {"tls-cert-file": f"{client}.crt", "tls-private-key-file": f"{client}.key"}}
    failure = failure_of(cluster.m1, component=APISERVER, flags=flags)
    assert "no nearer to being ready" in failure and "certificate" in failure


@pytest.mark.on(QUICK_1_34)
def test_a_member_that_cannot_join_its_peers(cluster):
    failure = failure_of(cluster.m3, component=ETCD, flags={"set": {"peer-cert-allowed-cn": "nobody"}})
    assert "no nearer to being ready" in failure and "its peers' certificates" in failure


@pytest.mark.on(QUICK_1_34)
def test_a_member_that_serves_its_clients_and_is_out_of_its_peers_reach(cluster):
    # It is good for dialling the others, and not for being dialled.
    client = "/etc/kubernetes/pki/etcd/healthcheck-client"
    flags = {"set": {"peer-cert-file": f"{client}.crt", "peer-key-file": f"{client}.key"}}
    with Observer(cluster, [ETCD]) as seen:
        failure = failure_of(cluster.m2, component=ETCD, flags=flags)
    assert failure == "etcd serves its own clients, but its peers at 192.0.2.11, 192.0.2.13 do not reach it"
    assert not seen.quorum_losses()


@pytest.mark.on(QUICK_1_34)
def test_a_restart_that_costs_the_quorum(cluster):
    m1, m2, m3 = cluster
    before = configuration(m1, ETCD)
    m1.run("cp", "/etc/kubernetes/pki/ca.crt", "/etc/kubernetes/pki/etcd/foreign.crt").expect()
    foreign = "peer-trusted-ca-file=/etc/kubernetes/pki/etcd/foreign.crt"
    run = m1.start_quorate("apply", "--component", ETCD, "--set-flag", foreign, "--yes", "-o", "json")
    run.wait_for_output("prove etcd")
    m3.power_off()
    result = run.wait()
    print(result)
    assert result.expect(5).json()["failure"].startswith("etcd has lost its quorum with this restart")
    assert configuration(m1, ETCD) == before
    m2.etcdctl("endpoint", "health").expect()
