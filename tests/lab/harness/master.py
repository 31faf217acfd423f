"""One master: its commands, files, processes, units and power."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .command import Background, Result
from .lab import NODES, lab
from .waiting import wait_for

ETCD = "etcd"
APISERVER = "kube-apiserver"
CONTROLLER_MANAGER = "kube-controller-manager"
SCHEDULER = "kube-scheduler"
COMPONENTS = (ETCD, APISERVER, CONTROLLER_MANAGER, SCHEDULER)
AGENTS = ("pf9-hostagent", "pf9-nodeletd")
FAULTS = ("fail-stop", "fail-start", "hang", "lie", "pause", "second-restart")
PF9_CERTS = "/etc/pf9/kube.d/certs"


@dataclass(frozen=True)
class Process:
    pid: int
    """Its id inside the master."""
    argv: tuple[str, ...]


class Master:
    def __init__(self, number: int, flavour: str) -> None:
        self.number = number
        self.name = f"m{number}"
        self.address = f"192.0.2.1{number}"
        self.is_platform9 = flavour == "platform9"
        self.node_name = {"platform9": self.address, "kubespray": f"node{number}"}.get(flavour, self.name)
        self.is_kubespray = flavour == "kubespray"
        self.has_plain_etcd = flavour == "external"
        self.started: list[Background] = []

    def __repr__(self) -> str:
        return self.name

    def run(self, *argv: str, stdin: str | bytes = b"", deadline: float = 600) -> Result:
        """Does not check the exit code; `Result.expect` does."""
        return Background(self.number, argv, stdin).wait(deadline)

    def sh(self, script: str, deadline: float = 600) -> Result:
        return self.run("bash", "-c", script, deadline=deadline)

    def start(self, *argv: str, stdin: str | bytes = b"") -> Background:
        self.started.append(Background(self.number, argv, stdin))
        return self.started[-1]

    def quorate(self, *args: str, stdin: str | bytes = b"", deadline: float = 600) -> Result:
        """Prints the result, which pytest shows if the test fails."""
        result = self.start_quorate(*args, stdin=stdin).wait(deadline)
        print(result)
        return result

    def start_quorate(self, *args: str, stdin: str | bytes = b"") -> Background:
        return self.start("quorate", *args, stdin=stdin)

    def read(self, path: str) -> str:
        """Line endings and invalid bytes survive, so equal strings mean equal bytes."""
        return self.run("cat", path).expect().stdout

    def write(self, path: str, content: str | bytes) -> None:
        """In place, keeping an existing file's owner and mode."""
        self.run("sh", "-ec", 'mkdir -p "${1%/*}"; cat >"$1"', "sh", path, stdin=content).expect()

    def exists(self, path: str) -> bool:
        return self.run("test", "-e", path).code == 0

    def manifest_path(self, component: str = CONTROLLER_MANAGER) -> str:
        """The file that an operator edits: on Platform9, this OS's template."""
        if not self.is_platform9:
            return self.live_manifest_path(component)
        if component == ETCD:
            raise ValueError("Platform9's etcd has no manifest")
        family = "ubuntu" if self.number == 2 else "centos"
        return f"/opt/pf9/pf9-kube/conf/masterconfig/base/{family}/master.yaml"

    def live_manifest_path(self, component: str = CONTROLLER_MANAGER) -> str:
        """The file that the kubelet reads."""
        return "/etc/pf9/kube.d/master.yaml" if self.is_platform9 else f"/etc/kubernetes/manifests/{component}.yaml"

    @property
    def root(self) -> Path | None:
        """Its file system from the host, while it is on. Absolute symbolic links below it lead to the host."""
        with suppress(OSError):
            return Path("/proc", (NODES / self.name / "pid").read_text().strip(), "root")
        return None

    def process(self, component: str) -> Process | None:
        """The running component, from /proc. A rehearsal of its binary is not it."""
        if root := self.root:
            with suppress(OSError):
                pids = sorted(int(entry.name) for entry in (root / "proc").iterdir() if entry.name.isdigit())
                return next(filter(None, (self.process_at(pid, component) for pid in pids)), None)
        return None

    def process_at(self, pid: int, component: str) -> Process | None:
        with suppress(OSError):
            argv = Path(f"{self.root}/proc/{pid}/cmdline").read_text(errors="replace").split("\0")[:-1]
            if argv and Path(argv[0]).name == component and not {"--version", "--help"} & set(argv):
                return Process(pid, tuple(argv))
        return None

    def argv(self, component: str) -> tuple[str, ...]:
        """Empty when it is not running."""
        process = self.process(component)
        return process.argv if process else ()

    def pids(self) -> dict[str, int | None]:
        """Equal before and after when nothing restarted."""
        return {name: process.pid if (process := self.process(name)) else None for name in COMPONENTS}

    def unit_state(self, unit: str) -> str:
        """Such as active, inactive or failed."""
        return self.run("systemctl", "show", "--value", "-p", "ActiveState", unit).expect().stdout.strip()

    def agent_states(self) -> dict[str, str]:
        return {unit: self.unit_state(unit) for unit in AGENTS if self.is_platform9}

    def kubectl(self, *args: str, stdin: str | bytes = b"") -> Result:
        return self.run("kubectl", "--request-timeout=10s", *args, stdin=stdin)

    def kubectl_json(self, *args: str) -> Any:
        return self.kubectl(*args, "-o", "json").expect().json()

    def etcdctl(self, *args: str) -> Result:
        """Talks to this master's own member."""
        if self.has_plain_etcd:
            return self.run("etcdctl", f"--endpoints=http://{self.address}:2379", *args)
        if self.is_platform9:
            port, folder, files = 4001, f"{PF9_CERTS}/etcdctl/etcd", "ca.crt request.crt request.key"
        elif self.is_kubespray:
            port, folder, files = 2379, "/etc/ssl/etcd/ssl", "ca.pem node-node1.pem node-node1-key.pem"
        else:
            port, folder, files = (
                2379,
                "/etc/kubernetes/pki/etcd",
                "ca.crt healthcheck-client.crt healthcheck-client.key",
            )
        tls = (f"--{flag}={folder}/{name}" for flag, name in zip(("cacert", "cert", "key"), files.split(), strict=True))
        return self.run("etcdctl", f"--endpoints=https://{self.address}:{port}", *tls, *args)

    def power_off(self) -> None:
        lab("power-off", self.number)

    def boot(self) -> None:
        """Returns when systemd is up, which is before Kubernetes is."""
        lab("boot", self.number)

    def cut(self) -> None:
        lab("cut", self.number)

    def heal(self) -> None:
        lab("heal", self.number)

    def set_swap(self, *, on: bool) -> None:
        header = "Filename\tType\tSize\tUsed\tPriority\n"
        self.write("/proc/swaps", header + ("/swapfile\tfile\t1048572\t0\t-2\n" if on else ""))

    def set_fault(self, name: str) -> None:
        if name not in FAULTS:
            raise ValueError(f"{name} is not one of {FAULTS}")
        self.run("touch", f"/etc/pf9/faults/{name}").expect()

    def clear_fault(self, name: str) -> None:
        self.run("rm", "-f", f"/etc/pf9/faults/{name}").expect()

    def events(self, what: str | None = None) -> list[dict[str, Any]]:
        """What the stand-in nodeletd has done since the log was last emptied, oldest first."""
        events = [json.loads(line) for line in self.read("/var/log/pf9/stand-in.jsonl").splitlines()]
        return [event for event in events if what in (None, event["what"])]

    def kube_status(self) -> Any:
        # The daemon truncates the file as it writes.
        return json.loads(wait_for(lambda: self.read("/var/opt/pf9/kube_status"), 5, "nodeletd's status file"))
