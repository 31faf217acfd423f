"""The CIS benchmark's report, and its fix on clusters that then still work."""

import pytest

from harness import APISERVER, KUBEADM, KUBESPRAY, PLATFORM9, QUICK_1_20, wait_for

pytestmark = pytest.mark.usefixtures("agents")
JOIN_AGAIN = """
systemctl stop kubelet
rm -r /etc/kubernetes/{kubelet.conf,pki/ca.crt} /var/lib/kubelet/pki
kubeadm join --config /etc/kubernetes/kubeadm.yaml
"""


def controls(master):
    return {control["id"]: control for control in master.run("quorate", "cis", "-o", "json").json()["controls"]}


def fixable(found):
    return [number for number, control in found.items() if control["inFix"]]


def anonymously(master, path):
    url = f"https://{master.address}:6443{path}"
    return int(master.run("curl", "--noproxy", "*", "-sko", "/dev/null", "-w", "%{http_code}", url).stdout)


@pytest.mark.on(KUBEADM, KUBESPRAY)
def test_the_fix_leaves_no_fixable_failure_and_a_worker_joins_and_logs_are_read(cluster):
    m1, worker = cluster.m1, cluster.worker
    first = controls(m1)
    assert "1.2.1" in fixable(first) and anonymously(m1, "/version") == 200
    assert not [control for control in first.values() if control["status"] == "unknown"]
    print(
        m1.run("bash", "-o", "pipefail", "-c", "quorate cis --fix | quorate rollout -f - --yes", deadline=1200).expect()
    )

    second = controls(cluster.m2)
    assert fixable(second) == [] and {second[number]["status"] for number in fixable(first)} == {"pass"}
    for master in cluster:
        assert [anonymously(master, path) for path in ("/version", "/livez", "/readyz")] == [401, 200, 200]
        assert master.run("stat", "-c", "%a", master.manifest_path()).stdout == "600\n"
        assert m1.kubectl("-n", "kube-system", "logs", f"kube-scheduler-{master.node_name}").expect().stdout
    m1.kubectl("delete", "node", worker.node_name).expect()
    worker.run("bash", "-ec", JOIN_AGAIN).expect()
    wait_for(lambda: m1.kubectl("get", "node", worker.node_name).expect(), 60, "the worker's Node")
    cluster.wait_healthy()
    m1.quorate("drift", "--all").expect(0)

    m1.quorate("rollout", "revert", "cis", "--yes", deadline=1200).expect(0)
    assert fixable(controls(m1)) == fixable(first)


@pytest.mark.on(QUICK_1_20, PLATFORM9)
def test_an_old_cluster_is_offered_only_what_it_could_take(cluster):
    m1 = cluster.m1
    anonymous = controls(m1)["1.2.1"]
    if cluster.is_platform9:
        assert anonymous["status"] == "pass" and "--anonymous-auth=false" in m1.argv(APISERVER)
    else:
        assert "before Kubernetes 1.32" in anonymous["leftOut"]
    m1.quorate("rollout", "--dry-run", "-f", "-", stdin=m1.quorate("cis", "--fix").expect(0).stdout).expect(0)
