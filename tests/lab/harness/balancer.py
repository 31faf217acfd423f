"""haproxy in front of the kubeadm flavour's masters, and commands that take a master out of it."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .changes import replaced
from .cluster import Cluster
from .master import Master

SETTINGS = "/etc/quorate/config.d/balancer.yaml"
GRACEFUL_SHUTDOWN = "graceful-shutdown"


def set_state(cluster: Cluster, state: str, name: str = "$QUORATE_NODE") -> list[str]:
    """A command for every haproxy, since the address may move."""
    addresses = " ".join(master.address for master in cluster)
    each = f'echo "set server masters/{name} state {state}" | socat - "TCP:$address:9999"'
    return ["/bin/sh", "-ec", f"for address in {addresses}; do {each}; done"]


@contextmanager
def commands(cluster: Cluster, **own: list[str]) -> Iterator[None]:
    """Configures `takeOut` and `putBack` on every master."""
    settings = {"takeOut": set_state(cluster, "drain"), "putBack": set_state(cluster, "ready"), **own}
    with ExitStack() as stack:
        for master in cluster:
            stack.enter_context(replaced(master, SETTINGS, json.dumps({"balancer": settings})))
        yield


def pool(master: Master) -> dict[str, str]:
    """Each master's state in this one's haproxy, such as UP, DOWN or DRAIN."""
    rows = master.run("socat", "-", "TCP:127.0.0.1:9999", stdin="show stat\n").expect().stdout.splitlines()
    return {row[1]: row[17] for row in (row.split(",") for row in rows) if row[0] == "masters" and row[1] != "BACKEND"}
