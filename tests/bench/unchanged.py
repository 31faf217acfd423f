"""Time a set of five changes that is in force already, beside Ansible with one flag that is. Needs a lab of three.

usage: unchanged.py QUORATE_BINARY
"""

import sys

from comparison import ROUNDS, note, print_table, rollout_tools
from harness import SCHEDULER, Cluster, agent, lab
from harness.changes import Change, written

FLAGS = {"v": "2", "kube-api-qps": "51", "kube-api-burst": "101", "profiling": "false", "log-flush-frequency": "6s"}
ONE_FLAG = Change(SCHEDULER, "--v=2")
MEASURE = "Nothing is to be done, s"


def main(binary: str) -> None:
    cluster = Cluster(lab.running_kind() or sys.exit("no lab of three masters is up"))
    m1 = cluster.m1
    cluster.install(binary)
    agent.start(cluster)
    for name, value in FLAGS.items():
        m1.write(f"/root/five/{name}.yaml", written(name, {"component": SCHEDULER, "flags": {"set": {name: value}}}))
    rollout = ("quorate", "rollout", "-f", "/root/five", "--prune", "--yes", "-o", "json")
    m1.run(*rollout).expect()
    with rollout_tools(cluster) as tools:
        # The first run waits for the mirror pods to catch up.
        tools["Ansible"](ONE_FLAG)
        for _ in range(ROUNDS):
            again = m1.run(*rollout).expect()
            assert again.json()["state"] == "unchanged"
            note(MEASURE, "quorate", again.seconds)
            note(MEASURE, "Ansible", tools["Ansible"](ONE_FLAG))
    print_table(f"Kubernetes {cluster.version}", "quorate", "Ansible")


if __name__ == "__main__":
    main(*sys.argv[1:])
