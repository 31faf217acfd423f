"""Masters whose Nodes have their addresses in another network than the one that the apiservers advertise."""

from contextlib import ExitStack, contextmanager

import pytest

from harness import KUBEADM, SCHEDULER, agent, wait_for
from harness.changes import harmless, replaced

pytestmark = pytest.mark.on(KUBEADM)


def second_address(master):
    return f"198.51.100.1{master.number}"


def await_node_address(master, address):
    def shown():
        return {"type": "InternalIP", "address": address} in master.kubectl_json("get", "node", master.name)["status"][
            "addresses"
        ]

    master.run("systemctl", "restart", "kubelet").expect()
    wait_for(shown, 60, f"{master} to be known as {address}")


@contextmanager
def in_second_network(master):
    """With no --node-ip, the kubelet takes the address that the Node's name resolves to."""
    address = second_address(master)
    master.run("ip", "address", "add", f"{address}/24", "dev", "eth0").expect()
    with replaced(master, "/etc/hosts", master.read("/etc/hosts").replace(master.address, address)):
        await_node_address(master, address)
        yield
    await_node_address(master, master.address)
    master.run("ip", "address", "del", f"{address}/24", "dev", "eth0").expect()


@pytest.fixture
def two_networks(cluster):
    with ExitStack() as stack:
        for master in cluster:
            stack.enter_context(in_second_network(master))
        cluster.wait_healthy()
        yield


@pytest.mark.usefixtures("two_networks", "agents")
def test_each_master_counts_once_and_is_probed_at_its_nodes_address(cluster):
    m1, m3, change = cluster.m1, cluster.m3, harmless(SCHEDULER)
    assert sorted(m1.quorate("health", "--wait", "1m", "-o", "json").expect(0).json()["masters"]) == ["m1", "m2", "m3"]
    m1.quorate("rollout", *change, "--yes").expect(0)
    assert len(agent.rollout(m1)["masters"]) == 3 and all(change.runs_on(master) for master in cluster)

    path, anywhere = m3.manifest_path(SCHEDULER), "--bind-address=0.0.0.0"
    hostless = m3.read(path).replace("        host: 127.0.0.1\n", "").replace("--bind-address=127.0.0.1", anywhere)
    with replaced(m3, path, hostless):
        wait_for(lambda: anywhere in m3.argv(SCHEDULER), 60, "a scheduler that listens everywhere")
        bind = ("apply", "--yes", "--accept", "addresses", "--component", SCHEDULER, "--set-flag")
        assert f"connects to {second_address(m3)}" in m3.quorate(*bind, f"bind-address={m3.address}").expect(3).output
        m3.quorate(*bind, f"bind-address={second_address(m3)}", "--name", "second-network").expect(0)
        assert f"--bind-address={second_address(m3)}" in m3.argv(SCHEDULER)
        m3.quorate("revert", "second-network", "--yes").expect(0)
    wait_for(lambda: "--bind-address=127.0.0.1" in m3.argv(SCHEDULER), 60, "the first scheduler")
