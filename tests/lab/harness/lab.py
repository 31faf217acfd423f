"""The `lab` script, from Python."""

import os
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[1] / "lab"
SOURCE = SCRIPT.parents[2]
STATE = Path(os.environ.get("LAB_DIR") or "/var/tmp/quorate-lab")
_SUFFIX = os.environ.get("LAB_SLOT", "").removeprefix("1")
NAMESPACE = f"quorate-lab{_SUFFIX}"
NODES = STATE / f"nodes{_SUFFIX}"

QUICK_1_20 = "quick-1.20.3"
PLATFORM9 = "platform9-1.20.3"
QUICK_1_34 = "quick-1.34.3"
KINDS = (QUICK_1_20, PLATFORM9, QUICK_1_34)
# Only tests that name one of the rest run there.
KUBEADM = "kubeadm-1.34.3"
KUBEADM_1_33 = "kubeadm-1.33.4"
KUBESPRAY = "kubespray-1.34.3-2"
EXTERNAL = "external-1.34.3"
ONE_MASTER = "quick-1.34.3-1"
FIVE_MASTERS = "quick-1.34.3-5"


def parts(kind: str) -> tuple[str, str, int]:
    """The flavour, the version and the number of masters."""
    flavour, version, count, *_ = [*kind.split("-"), "3"]
    return flavour, version, int(count)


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
    """The kind of the lab that is up."""
    words = subprocess.run([SCRIPT, "status"], stdout=subprocess.PIPE, text=True, check=False).stdout.split()
    return "-".join(words).removesuffix("-3") or None


def start(kind: str) -> None:
    flavour, version, count = parts(kind)
    lab("down")
    lab("up", version, "--flavour", flavour, "--masters", count)
