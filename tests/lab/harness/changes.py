"""Changes that tests apply, and what must be the same after a change that came to nothing."""

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .master import APISERVER, CONTROLLER_MANAGER, ETCD, SCHEDULER, Master
from .waiting import wait_for

RECIPE = ("--recipe", "cronjob-controller-v2")
CONFIG = "/etc/quorate/config.d/test.yaml"

# The cluster remembers a failed change and a master keeps a good one, so no value is used twice.
_numbers = itertools.count(int(time.time()) % 100_000 * 10)

_HARMLESS = {
    ETCD: "snapshot-count=1{}",
    APISERVER: "event-ttl=1{}s",
    CONTROLLER_MANAGER: "terminated-pod-gc-threshold=1{}",
    SCHEDULER: "http2-max-streams-per-connection=1{}",
}
# Each parses, and then makes the component exit with an error that repeats the value.
_FATAL = {
    ETCD: "cipher-suites=NO_SUCH_{}",
    APISERVER: "tls-min-version=NoSuch{}",
    CONTROLLER_MANAGER: "tls-min-version=NoSuch{}",
    SCHEDULER: "tls-min-version=NoSuch{}",
}


@dataclass(frozen=True)
class Change:
    component: str
    flag: str
    """With its dashes and value, as a process shows it."""

    @property
    def value(self) -> str:
        return self.flag.partition("=")[2]

    def __iter__(self) -> Iterator[str]:
        """Its inline form: `master.quorate("apply", *change)`."""
        return iter(("--component", self.component, "--set-flag", self.flag))

    def runs_on(self, master: Master) -> bool:
        return self.flag in master.argv(self.component)


def harmless(component: str = CONTROLLER_MANAGER) -> Change:
    return Change(component, "--" + _HARMLESS[component].format(next(_numbers)))


def fatal(component: str = CONTROLLER_MANAGER) -> Change:
    return Change(component, "--" + _FATAL[component].format(next(_numbers)))


def configuration(master: Master, component: str = CONTROLLER_MANAGER) -> dict[str, Any]:
    """The file with its owner and mode, the running arguments, and the host agents."""
    path = master.manifest_path(component)
    return {
        "bytes": master.read(path),
        "owner and mode": master.run("stat", "-c", "%u:%g %a", path).expect().stdout,
        "argv": master.argv(component),
        "agents": master.agent_states(),
        "holds": master.sh("find /etc/systemd/system -name '*quorate*'").expect().stdout,
        "leftovers": master.sh(f"find $(dirname {path}) -name '.*quorate*'").expect().stdout,
    }


def has_only(change: Change, old: dict[str, Any], now: dict[str, Any]) -> bool:
    """Whether two configurations differ by this change, in the file and in the process, and by nothing else."""

    def rest(seen: dict[str, Any]) -> dict[str, Any]:
        name = change.flag.partition("=")[0] + "="
        lines = [line for line in seen["bytes"].splitlines() if name not in line]
        return {**seen, "bytes": lines, "argv": [arg for arg in seen["argv"] if name not in arg]}

    return change.flag in now["bytes"] and change.flag in now["argv"] and rest(now) == rest(old)


def lock(master: Master) -> Any:
    return master.quorate("lock", "status", "-o", "json").expect().json()


def etcd_records(master: Master) -> Any:
    """quorate's keys with their revisions, as etcdctl reads them."""
    return master.etcdctl("get", "--prefix", "/quorate/", "-w", "json").expect().json().get("kvs", [])


def settle_etcd_records(master: Master) -> None:
    """Ends what earlier tests have left pending, so that any later write is the doing of the command under test."""
    # Any apply, even a refused one, publishes the encryption keys of an apiserver that has restarted.
    if any(arg.startswith("--encryption-provider-config=") for arg in master.argv(APISERVER)):
        master.run("quorate", "apply", "--component", SCHEDULER, "--set-flag", "no-such-flag", "--yes").expect(3)
    wait_for(lambda: not any("lease" in record for record in etcd_records(master)), 60, "the leases to end")


@contextmanager
def replaced(master: Master, path: str, content: str) -> Iterator[None]:
    """Gives a file other content, or creates it, for the length of a block."""
    old = master.read(path) if master.exists(path) else None
    master.write(path, content)
    try:
        yield
    finally:
        if old is None:
            master.run("rm", "-f", path)
        else:
            master.write(path, old)


def written(name: str, *edits: dict[str, Any]) -> str:
    """A change file, for `-f -`."""
    return json.dumps({"apiVersion": "quorate/v1", "kind": "Change", "name": name, "edits": edits})
