"""Time an apiserver flag and an etcd flag beside Ansible, and count an outside client's failed requests.
Needs a fresh kubeadm lab.

usage: restarts.py QUORATE_BINARY
"""

import sys

from comparison import ROUNDS, Tool, note, print_table, rollout_tools
from harness import APISERVER, ETCD, KUBEADM, Client, Cluster, Observer, agent, balancer, wait_for
from harness.changes import harmless


def measure(cluster: Cluster, setup: str, component: str, tools: dict[str, Tool]) -> None:
    for name, tool in [*tools.items()] * ROUNDS:
        change, client = harmless(component), Client(cluster)
        cluster.wait_healthy()
        wait_for(lambda: set(balancer.pool(cluster.m1).values()) <= {"UP", "no check"}, 60, "a full pool")
        with Observer(cluster, [component], client) as seen:
            took = tool(change)
            cluster.wait_healthy()
        assert all(change.runs_on(master) for master in cluster)
        label = f"{component}, {setup}"
        note(f"{label}: the rollout, s", name, took)
        note(f"{label}: down on a master, s", name, *(gone.seconds for gone in seen.disruptions() if gone.restarted))
        note(f"{label}: failed requests", name, len(client.failures))
        note(f"{label}: requests", name, client.sent)


def main(binary: str) -> None:
    cluster = Cluster(KUBEADM)
    cluster.install(binary)
    agent.start(cluster)
    with rollout_tools(cluster) as tools:
        for component in (APISERVER, ETCD):
            measure(cluster, "haproxy asks /healthz", component, tools)
        with balancer.commands(cluster):
            measure(cluster, "take-out commands", APISERVER, {"quorate": tools["quorate"]})
        cluster.set_endpoint("vip")
        measure(cluster, "an address that moves", APISERVER, tools)
        cluster.set_endpoint("readyz")
        cluster.m1.run("quorate", "rollout", "--yes", "--recipe", balancer.GRACEFUL_SHUTDOWN).expect(0)
        measure(cluster, "haproxy asks /readyz, with the recipe", APISERVER, tools)
    print_table(f"Kubernetes {cluster.version}", *tools)


if __name__ == "__main__":
    main(*sys.argv[1:])
