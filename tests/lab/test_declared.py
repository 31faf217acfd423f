"""Changes as declarations: a directory from CI, and drift and its repair from any master."""

import json
import re

import pytest

from harness import (
    KUBEADM_1_33,
    Workstation,
    wait_for,
)
from harness.lab import SOURCE

pytestmark = pytest.mark.usefixtures("agents")

POLICY = "/etc/kubernetes/audit/policy.yaml"


def kubeadm_config(master):
    found = master.kubectl_json("-n", "kube-system", "get", "configmap", "kubeadm-config")
    return found["data"], found["metadata"].get("annotations")


@pytest.mark.on(KUBEADM_1_33)
def test_the_guide_to_ci_works_as_written_and_an_altered_policy_is_seen_and_mended(cluster, binary, tmp_path):
    m1, m2, m3 = cluster
    workstation = Workstation(cluster, tmp_path)
    (tmp_path / "bin/quorate").symlink_to(binary)
    for block in re.findall(r"```sh\n(.*?)```", (SOURCE / "docs/guides/git.md").read_text(), re.DOTALL):
        workstation.run("sh", "-ec", block).expect()
    policy = (tmp_path / "cluster/policy.yaml").read_text()
    assert all(master.read(POLICY) == policy for master in cluster)

    m3.write(POLICY, policy.replace("Metadata", "None"))
    wait_for(lambda: re.search(r"m3 +drifted +\S+ has other content", m2.run("quorate", "drift").stdout), 30, "drift")
    assert "missing or unconfirmed on m3: audit" in m2.quorate("drift", "--all").expect(3).stderr
    assert "audit on m3" in m1.quorate("health").stdout and "quorate sync" in m1.quorate("doctor").stdout
    untouched = m1.pids()
    m2.quorate("sync", "--yes").expect()
    assert m3.read(POLICY) == policy and m1.pids() == untouched
    m2.quorate("drift", "--all").expect()

    stored = m1.kubectl("-n", "kube-system", "get", "configmap", "kubeadm-config", "-o", "json").expect().json()
    text = stored["data"]["ClusterConfiguration"]
    patch = json.dumps({"data": {"ClusterConfiguration": text.replace(POLICY, "/elsewhere")}})
    m1.kubectl("-n", "kube-system", "patch", "configmap", "kubeadm-config", "-p", patch).expect()
    assert "kubeadm-config has lost --audit-policy-file" in m2.quorate("drift").expect(3).stdout
    m2.quorate("sync", "--yes").expect()
    assert kubeadm_config(m1)[0]["ClusterConfiguration"] == text and m1.pids() == untouched
    m2.quorate("drift").expect()
    m2.quorate("rollout", "revert", "audit", "--yes").expect()
    assert not any(master.exists("/etc/kubernetes/audit") for master in cluster)
