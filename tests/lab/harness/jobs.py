"""Job files on the masters, and what came of them."""

import itertools
import json
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .cluster import Cluster
from .master import Master
from .waiting import repeating, wait_for

FOLDER = "/etc/quorate/jobs.d"
NEVER = "0 0 0 1 1 ? 2099"
# Masters and etcd remember a job by its name.
_numbers = itertools.count(int(time.time()) % 100_000 * 10)


def written(schedule: str = NEVER, **keys: Any) -> str:
    return json.dumps({"apiVersion": "quorate/v1", "kind": "Job", "name": "x", "schedule": schedule, **keys})


def shipped(master: Master, name: str, schedule: str = NEVER) -> str:
    """As the package has it, but for its schedule."""
    return re.sub("schedule: .*", f'schedule: "{schedule}"', master.read(f"/usr/share/quorate/jobs/{name}.yaml"))


@contextmanager
def installed(masters: Iterable[Master], text: str) -> Iterator[str]:
    """Under a name of its own, which it yields."""
    name, masters = f"job-{next(_numbers)}", list(masters)
    text = re.sub(r'(?m)(^name: |"name": )[^,\n]*', rf'\1"{name}"', text, count=1)
    for master in masters:
        master.write(f"{FOLDER}/.new", text)
        master.run("mv", f"{FOLDER}/.new", f"{FOLDER}/{name}.yaml").expect()
    try:
        yield name
    finally:
        for master in masters:
            master.run("rm", f"{FOLDER}/{name}.yaml")


def standing(master: Master, name: str) -> Any:
    jobs = master.run("quorate", "jobs", "list", "-o", "json").json()["jobs"]
    return next(job for job in jobs if job["name"] == name)


def runs(master: Master, name: str) -> list[Any]:
    """Those that took the lock."""
    every = master.run("quorate", "history", "-o", "json").expect().json()["runs"]
    return [run for run in every if run["change"] == name]


def wait_for_runs(cluster: Cluster, name: str, deadline: float) -> list[Any]:
    """Until each master has ended one."""

    def ended() -> list[Any] | None:
        found = [[run for run in runs(master, name) if run["outcome"] not in OPEN] for master in cluster]
        return [run for own in found for run in own] if all(found) else None

    return wait_for(ended, deadline, f"a run of {name} on every master", interval=3)


OPEN = ("running", "interrupted")


@contextmanager
def firmware(cluster: Cluster) -> Iterator[list[Master]]:
    """Starts a master again when it reboots, which for a namespace is its end. Yields those that did."""
    rebooted: list[Master] = []

    def start_those_that_ended() -> None:
        for master in cluster:
            if not (master.root and master.root.exists()):
                rebooted.append(master)
                master.boot()

    for master in cluster:
        # A stopping apiserver would hold each shutdown up for a minute.
        master.write("/etc/systemd/system.conf.d/lab.conf", "[Manager]\nDefaultTimeoutStopSec=5s\n")
        master.run("systemctl", "daemon-reload").expect()
    try:
        with repeating(start_those_that_ended, 0.5):
            yield rebooted
    finally:
        for master in cluster:
            master.sh("rm /etc/systemd/system.conf.d/lab.conf; systemctl daemon-reload")
