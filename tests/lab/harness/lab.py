"""The `lab` script, from Python."""

import os
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[1] / "lab"
STATE = Path(os.environ.get("LAB_DIR") or "/var/tmp/quorate-lab")

KUBEADM_1_20 = "kubeadm-1.20.3"
PLATFORM9 = "platform9-1.20.3"
KUBEADM_1_34 = "kubeadm-1.34.3"
KINDS = (KUBEADM_1_20, PLATFORM9, KUBEADM_1_34)
# With etcd as a plain-text service. Only tests that name it run there.
EXTERNAL = "external-1.34.3"
MASTERS = 3


def lab(*args: str | int | Path) -> None:
    with subprocess.Popen([SCRIPT, *map(str, args)], stdin=subprocess.DEVNULL) as process:
        try:
            code = process.wait()
        except BaseException:
            # subprocess.run would kill it, and it has cleaning up to do.
            process.terminate()
            process.wait()
            raise
    if code != 0:
        raise RuntimeError(f"lab {' '.join(map(str, args))} exited with {code}")


def running_kind() -> str | None:
    """The kind of the lab that is up, if it is one that tests can use."""
    words = subprocess.run([SCRIPT, "status"], stdout=subprocess.PIPE, text=True, check=False).stdout.split()
    return f"{words[0]}-{words[1]}" if words[2:] == [str(MASTERS)] else None


def start(kind: str) -> None:
    flavour, version = kind.split("-")
    lab("down")
    lab("up", version, "--flavour", flavour, "--masters", MASTERS)
