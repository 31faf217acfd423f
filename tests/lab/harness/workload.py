"""A Deployment with a disruption budget, whose copies are counted in /proc and not by asking Kubernetes."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .cluster import Cluster
from .master import Master
from .waiting import repeating, wait_for

ON_MASTERS = [{"key": f"node-role.kubernetes.io/{role}", "operator": "Exists"} for role in ("master", "control-plane")]


class Workload:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self.name = cluster, f"web-{time.time_ns()}"
        self.fewest_copies: int | None = None

    def manifests(self, replicas: int, at_least: int, **pod: Any) -> str:
        metadata, selector = {"name": self.name, "labels": {"app": self.name}}, {"matchLabels": {"app": self.name}}
        command = ["busybox", "sh", "-c", "trap exit TERM; busybox sleep 2147483647 & wait", self.name]
        container = {"name": "web", "image": "lab.invalid/pause:lab", "command": command}
        spec = {"containers": [container], "tolerations": ON_MASTERS, "automountServiceAccountToken": False, **pod}
        template = {"metadata": metadata, "spec": {"hostNetwork": self._cluster.is_platform9, **spec}}
        policy = "policy/v1beta1" if self._cluster.version.startswith("1.20") else "policy/v1"
        items = (
            ("apps/v1", "Deployment", {"replicas": replicas, "selector": selector, "template": template}),
            (policy, "PodDisruptionBudget", {"minAvailable": at_least, "selector": selector}),
        )
        return "\n".join(
            json.dumps({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})
            for version, kind, spec in items
        )

    def pods(self, host: Master) -> list[str]:
        pods = self._cluster.m1.kubectl_json("get", "pods", "-l", f"app={self.name}")["items"]
        return [pod["metadata"]["name"] for pod in pods if pod["spec"].get("nodeName") == host.node_name]

    def copies(self, host: Master) -> int:
        count, root = 0, host.root
        for path in root.glob("proc/[0-9]*/cmdline") if root else ():
            with suppress(OSError):
                count += path.read_bytes().endswith(f"wait\0{self.name}\0".encode())
        return count

    def count(self) -> None:
        with suppress(OSError):
            now = sum(self.copies(host) for host in (*self._cluster, self._cluster.worker))
            self.fewest_copies = now if self.fewest_copies is None else min(now, self.fewest_copies)


@contextmanager
def deployed(cluster: Cluster, master: Master, replicas: int, at_least: int, **pod: Any) -> Iterator[Workload]:
    """Every copy starts on `master`, and may move."""
    workload, m1 = Workload(cluster), cluster.m1
    others = [node["metadata"]["name"] for node in m1.kubectl_json("get", "nodes")["items"]]
    others.remove(master.node_name)
    m1.kubectl("taint", "nodes", *others, "lab=full:NoSchedule").expect()
    try:
        m1.kubectl("create", "-f", "-", stdin=workload.manifests(replicas, at_least, **pod)).expect()
        budget = ("get", "pdb", workload.name)
        wait_for(lambda: m1.kubectl_json(*budget)["status"]["currentHealthy"] == replicas, 120, "every copy to run")
    finally:
        m1.kubectl("taint", "nodes", *others, "lab-").expect()
    try:
        with repeating(workload.count, 0.5):
            yield workload
    finally:
        m1.run("kubectl", "delete", "deployment,pdb,pods", "-l", f"app={workload.name}")
