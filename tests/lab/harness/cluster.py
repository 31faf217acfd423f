"""The running lab as a whole."""

import time
from collections.abc import Iterator
from pathlib import Path

from .cronjob import CronJob
from .lab import lab, parts
from .master import AGENTS, COMPONENTS, CONTROLLER_MANAGER, Master
from .probe import KUBELET, is_healthy
from .waiting import wait_for

TIMEOUTS = "/etc/quorate/config.d/00-lab.yaml"
# The kubelet's cuts short a long crash back-off, and leaves a kubelet that is only slow alone.
SHORT_TIMEOUTS = "timeouts: {settle: 2s, kubelet: 40s}\n"
# Disabling reloads systemd, which is slow even when there is nothing to disable.
DISABLE_AGENT = "if systemctl is-enabled -q quorate; then systemctl disable -q quorate; fi && systemctl stop quorate"
DIAGNOSTICS = """
ps -eo pid,etimes,args --cols 170 | grep -E 'kube|etcd|pf9|quorate' | grep -v -e grep -e containerd-shim
systemctl --failed --no-legend
journalctl --no-pager -q -n 40 -t quorate
tail -n 15 /var/log/pf9/stand-in.jsonl 2>/dev/null
journalctl --no-pager -q -n 10 -u kubelet -u pf9-kubelet | cut -c -240
tail -n 3 /var/log/pods/*/*/*.log | cut -c -240
"""


class Cluster:
    """Unpacks into its masters: `m1, m2, m3 = cluster`."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.flavour, self.version, count = parts(kind)
        self.is_platform9 = self.flavour == "platform9"
        self.masters = [Master(number, self.flavour) for number in range(1, count + 1)]
        self.m1, self.m2, self.m3, *_ = [*self.masters, Master(2, self.flavour), Master(3, self.flavour)]
        # Only the kubeadm and kubespray flavours have one.
        self.worker = Master(count + 1, self.flavour)
        if self.flavour == "kubeadm":
            self.worker.node_name = "w1"
        self.endpoint = "192.0.2.100:8443" if self.flavour == "kubeadm" else f"{self.m1.address}:6443"

    def __iter__(self) -> Iterator[Master]:
        return iter(self.masters)

    def __repr__(self) -> str:
        return self.kind

    def install(self, binary: str | Path) -> None:
        """With dpkg. The agent, which that starts, is left off."""
        lab("install", binary)
        for master in self:
            master.sh(DISABLE_AGENT).expect()

    def set_timeouts(self, *, short: bool) -> None:
        """A test's own settings, in a file that sorts later, win over these."""
        for master in self:
            if short:
                master.write(TIMEOUTS, SHORT_TIMEOUTS)
            else:
                master.run("rm", "-f", TIMEOUTS).expect()

    def set_endpoint(self, mode: str) -> None:
        """`healthz`, `readyz` or `vip`."""
        lab("endpoint", mode)
        self.wait_healthy()

    def cronjob(self, name: str = "kube-system/ip-reconciler") -> CronJob:
        """Reached through m1's apiserver."""
        return CronJob(self.m1, name)

    def stuck_cronjob(self, name: str = "kube-system/ip-reconciler") -> CronJob:
        """An earlier test may have left the cure in place, so that is taken away first."""
        gate = "CronJobControllerV2"
        for master in self:
            if f"{gate}=true" in " ".join(master.argv(CONTROLLER_MANAGER)):
                edit = ("--component", CONTROLLER_MANAGER, "--feature-gate", f"{gate}=null")
                master.quorate("apply", *edit, "--yes").expect(0)
        cronjob = self.cronjob(name)
        cronjob.create_stuck()
        return cronjob

    def problems(self) -> Iterator[str]:
        """Why the cluster is not healthy. Mirror pods lag, so they do not count."""
        for master in self:
            for name in (*COMPONENTS, KUBELET):
                if not is_healthy(master, name):
                    yield f"{name} on {master} is not healthy"
            if self.is_platform9:
                yield from self._agent_problems(master)
        for node in self.m1.kubectl_json("get", "nodes")["items"]:
            name = node["metadata"]["name"]
            if node["spec"].get("unschedulable"):
                yield f"{name} is cordoned"
            if not any(c["type"] == "Ready" and c["status"] == "True" for c in node["status"]["conditions"]):
                yield f"{name} is not Ready"

    @staticmethod
    def _agent_problems(master: Master) -> Iterator[str]:
        yield from (f"{unit} on {master} is {s}" for unit, s in master.agent_states().items() if s != "active")
        status = master.kube_status()
        states = status.get("pf9_kube_node_state"), status.get("pf9_kube_service_state")
        if states != ("ok", "true") or time.time() - status["status_check_timestamp"] > 6:
            yield f"nodeletd on {master} has no fresh, good status: {states}"

    def wait_healthy(self, deadline: float = 240) -> None:
        def healthy() -> bool:
            if problem := next(self.problems(), None):
                raise AssertionError(problem)
            return True

        wait_for(healthy, deadline, "a healthy cluster", interval=0.5)

    def reset(self) -> None:
        """Takes away the faults that a test can inject. Manifests and etcd's keys stay as they are."""
        for master in self:
            master.heal()
            master.boot()
            master.set_swap(on=False)
            if self.is_platform9:
                # reset-failed also clears the count behind the host agent's start limit.
                master.sh(f"rm -f /etc/pf9/faults/*; systemctl reset-failed; systemctl start {AGENTS[0]}").expect()
        if self.flavour == "kubeadm":
            lab("endpoint", "healthz")
        self.wait_healthy()
        for master in self.masters if self.is_platform9 else ():
            master.write("/var/log/pf9/stand-in.jsonl", "")

    def kill_started(self) -> None:
        for master in self:
            for command in master.started:
                command.kill()

    def diagnostics(self) -> str:
        parts = []
        for master in self:
            parts += [f"===== {master}", master.sh(DIAGNOSTICS, deadline=30).output]
            parts += [f"--- {command}\n{command.output[-4000:]}" for command in master.started]
        return "\n".join(parts)
