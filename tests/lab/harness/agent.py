"""quorate's own service on the masters."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .changes import CONFIG, replaced
from .cluster import Cluster
from .master import Master
from .package import DEB
from .waiting import wait_for

METRICS = "http://127.0.0.1:9436/metrics"


def start(cluster: Cluster) -> None:
    for master in cluster:
        master.sh("systemctl enable -q quorate && systemctl restart quorate").expect()
    wait_for_agents(cluster.m1, len(cluster.masters))


@contextmanager
def on_etcd_host(cluster: Cluster, binary: str, folder: Path) -> Iterator[Master]:
    """Has kubespray's worker, which runs only etcd, take part beside the masters' agents."""
    m1, host = cluster.m1, cluster.worker
    DEB.install(host, DEB.pack(binary, folder))
    host.quorate("etcd", "install-key", stdin=m1.run("quorate", "etcd", "share-key").expect().stdout).expect(0)
    wait_for_agents(m1, 3)
    yield host
    host.sh("dpkg --purge quorate && rm -r /etc/quorate").expect()
    wait_for_agents(m1, 2)


def wait_for_agents(master: Master, count: int) -> None:
    def live() -> bool:
        return len(master.run("quorate", "status", "-o", "json").expect().json()["liveAgents"]) == count

    wait_for(live, 60, f"{count} live agents")


def stop(cluster: Cluster) -> None:
    for master in cluster:
        master.boot()
        master.sh("systemctl disable -q --now quorate").expect()


def rollout(master: Master) -> Any:
    """The newest one."""
    return master.run("quorate", "rollout", "status", "-o", "json").expect().json()


def wait_for_master(master: Master, state: str, detail: str = "") -> Any:
    """The first row of the newest rollout that fits."""

    def find() -> Any:
        return next((m for m in rollout(master)["masters"] if m["state"] == state and detail in m["detail"]), None)

    return wait_for(find, 300, f"a master that is {state} {detail}")


def drift(master: Master, name: str) -> str | None:
    """The state of a change on this master, if it is in force."""
    changes = master.run("quorate", "drift", "-o", "json").json()["changes"]
    return next((change["state"] for change in changes if change["change"] == name), None)


def wait_until_watched(master: Master, name: str) -> None:
    wait_for(lambda: f'change="{name}",state="holds"' in metrics(master), 30, f"the agent to see that {name} holds")


def repairs(master: Master, name: str) -> int:
    """How often the agent has put a change back."""
    runs = master.run("quorate", "history", "-o", "json").expect().json()["runs"]
    return sum(r["user"] == "agent:drift" and r["outcome"] == "applied" and name in r["change"] for r in runs)


@contextmanager
def repairing_at_once(master: Master) -> Iterator[None]:
    with replaced(master, CONFIG, "agent: {quiet: 3s, rescan: 1s}\n"):
        master.sh("systemctl restart quorate").expect()
        wait_for(lambda: master.run("curl", "-fsS", METRICS).code == 0, 30, "the agent")
        yield


def metrics(master: Master) -> str:
    return master.run("curl", "-fsS", METRICS).expect().stdout


def wait_for_event(master: Master, reason: str, text: str, deadline: float = 60) -> None:
    """On this master's Node."""

    def posted() -> bool:
        selector = f"involvedObject.kind=Node,involvedObject.name={master.node_name},reason={reason}"
        return any(
            text in e["message"] for e in master.kubectl_json("get", "events", "--field-selector", selector)["items"]
        )

    wait_for(posted, deadline, f"an Event {reason} about {text}")


def give_own_kubeadm(master: Master) -> None:
    """The lab's hosts share one file, so each agent would see the others open and close it."""
    master.run("cp", "--remove-destination", "/lab/bin/kubeadm", "/usr/local/bin/kubeadm").expect()
