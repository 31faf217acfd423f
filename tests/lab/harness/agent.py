"""quorate's own service on the masters, and an operator's way in over SSH."""

from pathlib import Path
from typing import Any

from .cluster import Cluster
from .master import Master
from .waiting import wait_for

UNIT = Path(__file__).resolve().parents[3] / "systemd/quorate.service"
INSTALLED = "/etc/systemd/system/quorate.service"
ACCOUNT = """
id sre || useradd -m -p '*' sre
echo 'sre ALL=(ALL) NOPASSWD:ALL' >/etc/sudoers.d/sre
install -d -o sre ~sre/.ssh
cat >~sre/.ssh/authorized_keys
"""


def start(cluster: Cluster) -> None:
    for master in cluster:
        master.write(INSTALLED, UNIT.read_text())
        master.sh("systemctl daemon-reload && systemctl enable -q quorate && systemctl restart quorate").expect()
    wait_for_agents(cluster.m1, len(cluster.masters))


def wait_for_agents(master: Master, count: int) -> None:
    def live() -> bool:
        return len(master.run("quorate", "status", "-o", "json").expect().json()["liveAgents"]) == count

    wait_for(live, 60, f"{count} live agents")


def stop(cluster: Cluster) -> None:
    for master in cluster:
        master.boot()
        master.sh(f"systemctl disable -q --now quorate && rm {INSTALLED} && systemctl daemon-reload").expect()


def open_ssh(client: Master, server: Master) -> tuple[str, ...]:
    """The start of a command on the client that runs as an ordinary account on the server."""
    key = client.sh("[ -f ~/.ssh/id_ed25519 ] || ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519; cat ~/.ssh/*.pub")
    server.run("bash", "-ec", ACCOUNT, stdin=key.expect().stdout).expect()
    client.write("/root/.ssh/config", "User sre\nBatchMode yes\nStrictHostKeyChecking accept-new\nLogLevel ERROR\n")
    return "ssh", server.name


def rollout(master: Master) -> Any:
    """The newest one."""
    return master.run("quorate", "rollout", "status", "-o", "json").expect().json()


def wait_for_seat(master: Master, state: str, detail: str = "") -> Any:
    """The first row of the newest rollout that fits."""

    def find() -> Any:
        return next((m for m in rollout(master)["masters"] if m["state"] == state and detail in m["detail"]), None)

    return wait_for(find, 300, f"a master that is {state} {detail}")


def metrics(master: Master) -> str:
    return master.run("curl", "-fsS", "http://127.0.0.1:9436/metrics").expect().stdout


def wait_for_event(master: Master, reason: str, text: str, deadline: float = 60) -> None:
    """On this master's Node."""

    def posted() -> bool:
        selector = f"involvedObject.kind=Node,involvedObject.name={master.node_name},reason={reason}"
        return any(
            text in e["message"] for e in master.kubectl_json("get", "events", "--field-selector", selector)["items"]
        )

    wait_for(posted, deadline, f"an Event {reason} about {text}")
