"""Asking `health` and `doctor`."""

from typing import Any

from .cluster import Cluster
from .master import Master
from .waiting import wait_for


def verdicts(master: Master) -> dict[tuple[str, str | None], Any]:
    """By check and master."""
    report = master.start_quorate("health", "-o", "json").wait().json()
    return {(check["name"], check["master"]): check for check in report["checks"]}


def fires(master: Master, name: str, on: str | None, verdict: str) -> Any:
    def look() -> Any:
        check = verdicts(master).get((name, on))
        return check if check and check["verdict"] == verdict else None

    return wait_for(look, 90, f"{name} on {on} to {verdict}", interval=1)


def faults(master: Master, name: str) -> list[Any]:
    every = master.quorate("doctor", "-o", "json").expect().json()["faults"]
    return [fault for fault in every if fault["name"] == name]


def fault(master: Master, name: str) -> Any:
    return next(iter(faults(master, name)), None)


def cure(cluster: Cluster, master: Master, name: str) -> None:
    """Runs what `doctor` prints, where it says, and sees the finding go."""
    # A leader that has lost its apiserver is a crash-loop too, and has no cure of its own.
    cures = wait_for(lambda: [it["cure"] for it in faults(master, name) if it["cure"]], 90, name, interval=1)
    for step in cures[0]:
        places = {"this master": [master], "each master, one at a time": list(cluster)}
        for place in places.get(step["on"]) or [next(m for m in cluster if m.name == step["on"])]:
            place.sh(step["command"] + (" --yes" if step["command"].startswith("quorate") else "")).expect()
    wait_for(lambda: not fault(master, name), 120, f"{name} to go", interval=2)
