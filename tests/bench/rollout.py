"""Time a change of one controller-manager flag beside Ansible and kubeadm. Needs a fresh quick lab.

usage: rollout.py QUORATE_BINARY
"""

import itertools
import json
import sys
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

from comparison import ROUNDS, note, print_table, rollout_tools
from harness import CONTROLLER_MANAGER, Cluster, Master, Observer, agent, lab, wait_for
from harness.changes import Change, fatal, harmless

LEASE = ("-n", "kube-system", "get", "lease", CONTROLLER_MANAGER)
KUBEADM = "kubeadm upgrade node phase control-plane --patches /root/p --certificate-renewal=false --etcd-upgrade=false"
UNKNOWN_GATE = Change(CONTROLLER_MANAGER, "--feature-gates=NoSuchGate=true")


def seconds(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def await_leader(cluster: Cluster) -> None:
    """Each round starts from a steady cluster."""

    def held() -> bool:
        spec = cluster.m1.kubectl_json(*LEASE)["spec"]
        fresh = time.time() - seconds(spec["renewTime"]) < 3
        return fresh and seconds(spec["renewTime"]) - seconds(spec["acquireTime"]) > 10

    cluster.wait_healthy()
    wait_for(held, 120, "a steady leader", interval=1)


def observed(cluster: Cluster, tool: str, masters: list[Master], act: Callable[[Change], float]) -> None:
    change = harmless()
    await_leader(cluster)
    form = "jsonpath={.spec.holderIdentity} {.spec.acquireTime}{'\\n'}"
    watch = cluster.m1.start("kubectl", *LEASE, "--watch", "-o", form)
    with Observer(cluster, [CONTROLLER_MANAGER]) as seen:
        took = act(change)
        wait_for(lambda: all(change.runs_on(master) for master in masters), 60, f"{tool}'s flag")
        await_leader(cluster)
    watch.kill()
    note(f"One flag on {len(masters)} of the masters, s", tool, took)
    down = seen.disruptions(components=[CONTROLLER_MANAGER])
    note("Down on a master, s", tool, *(gone.seconds for gone in down if gone.restarted))
    if len(masters) > 1:
        terms = list(dict.fromkeys(tuple(line.split()) for line in watch.stdout.splitlines() if "_" in line))
        gaps = [
            seconds(won) - max(gone.start for gone in down if gone.master == old[0].split("_")[0])
            for old, (_, won) in itertools.pairwise(terms)
        ]
        note("No leader, s", tool, sum(gaps))


def kubeadm(master: Master, change: Change) -> float:
    patch = [{"op": "add", "path": "/spec/containers/0/command/-", "value": change.flag}]
    master.write(f"/root/p/{CONTROLLER_MANAGER}+json.json", json.dumps(patch))
    return master.sh(KUBEADM).expect().seconds


def newest_run(master: Master) -> Any:
    run = master.run("quorate", "history", "-o", "json").expect().json()["runs"][-1]["run"]
    return master.run("quorate", "history", run, "-o", "json").expect().json()


def hand_overs(cluster: Cluster) -> None:
    runs = sorted(map(newest_run, cluster), key=lambda run: seconds(run["started"]))
    gaps = (seconds(later["started"]) - seconds(earlier["ended"]) for earlier, later in itertools.pairwise(runs))
    note("From a release to the next master's start, s", "quorate", *gaps)


def crash(master: Master) -> None:
    """The crash is dated by the runtime's own stamp on the component's last words."""
    change = fatal()
    applying = master.start_quorate("apply", *change, "--yes")
    search = f"grep -hi 'unknown.*{change.value}' /var/log/pods/*{CONTROLLER_MANAGER}*/*/*.log"
    words = wait_for(lambda: master.sh(search).stdout, 60, "the crash")
    applying.wait().expect(5)
    began = next(seconds(step["began"]) for step in newest_run(master)["steps"] if step["step"].startswith("undo"))
    note("From a crash to the start of the rollback, s", "quorate", began - seconds(words.split()[0]))


def main(binary: str) -> None:
    cluster = Cluster(lab.running_kind() or sys.exit("no lab of three masters is up"))
    m1, _, m3 = cluster
    cluster.install(binary)
    agent.start(cluster)
    with rollout_tools(cluster) as tools:
        if cluster.version != "1.20.3":
            # The first run also rewrites the apiserver's manifest.
            kubeadm(m3, harmless())
            for _ in range(ROUNDS):
                observed(cluster, "kubeadm", [m3], lambda change: kubeadm(m3, change))
        for _ in range(ROUNDS):
            observed(cluster, "quorate", cluster.masters, tools["quorate"])
            hand_overs(cluster)
            observed(cluster, "Ansible", cluster.masters, tools["Ansible"])
    for master in itertools.islice(itertools.cycle(cluster), ROUNDS):
        before = m1.pids()
        for command in ("apply", "rollout"):
            refusal = m1.run("quorate", command, "--yes", *UNKNOWN_GATE).expect(3)
            note(f"An unknown gate is refused by `{command}`, s", "quorate", refusal.seconds)
        assert m1.pids() == before
        await_leader(cluster)
        crash(master)
    print_table(f"Kubernetes {cluster.version}", "quorate", "Ansible", "kubeadm")


if __name__ == "__main__":
    main(*sys.argv[1:])
