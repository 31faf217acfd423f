"""The master as nodeletd sees it: paths, settings, units, and the lab's faults and event log."""

import json
import os
import subprocess
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

KUBE = Path("/opt/pf9/pf9-kube")
KUBE_D = Path("/etc/pf9/kube.d")
CERTS = KUBE_D / "certs"
KUBECONFIGS = KUBE_D / "kubeconfigs"
FAULTS = Path("/etc/pf9/faults")
EVENTS = Path("/var/log/pf9/stand-in.jsonl")
# Later files win.
ENV_FILES = (
    KUBE / "defaults.env",
    "/etc/pf9/kube.env",
    "/etc/pf9/kube_extra_opts.env",
    "/etc/pf9/kube_override.env",
)


class PhaseError(Exception):
    """A phase could not do its work."""


def run(*argv: str | Path) -> str:
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise PhaseError(f"{argv[0]} exited with {done.returncode}: {done.stderr.strip()}")
    return done.stdout


def succeeds(*argv: str | Path) -> bool:
    try:
        run(*argv)
    except PhaseError:
        return False
    return True


def wait_for(condition: Callable[[], object], seconds: float, what: str) -> None:
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            raise PhaseError(f"timed out waiting for {what}")
        time.sleep(0.25)


def is_active(unit: str) -> bool:
    return succeeds("systemctl", "is-active", unit)


def settings() -> dict[str, str]:
    script = 'for file; do [ ! -f "$file" ] || . "$file"; done; env -0'
    pairs = run("env", "-i", "bash", "-c", script, "bash", *ENV_FILES).split("\0")
    return dict(pair.split("=", 1) for pair in pairs if pair)


def os_family() -> str:
    name = run("sh", "-c", '. /etc/os-release; echo "$ID"').strip()
    if name not in ("centos", "rhel", "ubuntu"):
        raise PhaseError(f"unknown OS: {name}")
    return "ubuntu" if name == "ubuntu" else "centos"


@cache
def node_name() -> str:
    """The address of the interface with the default route."""
    device = json.loads(run("ip", "-j", "route", "show", "default"))[0]["dev"]
    return str(json.loads(run("ip", "-j", "-4", "addr", "show", device))[0]["addr_info"][0]["local"])


def has_fault(name: str) -> bool:
    return (FAULTS / name).exists()


def record(what: str, **details: object) -> None:
    with EVENTS.open("a") as log:
        log.write(json.dumps({"time": time.time(), "what": what, "pid": os.getpid(), **details}) + "\n")
