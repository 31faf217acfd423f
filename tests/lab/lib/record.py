"""Has a release write each of its stored formats on real masters, and copies them out.

usage: record.py BINARY kubeadm|platform9 FOLDER

Logs, snapshots and the backups of certificates hold private keys, and are left behind.
"""

import json
import re
import sys
from base64 import b64decode
from pathlib import Path
from typing import Any

from harness import (
    APISERVER,
    CONTROLLER_MANAGER,
    ETCD,
    PLATFORM9,
    QUICK_1_34,
    SCHEDULER,
    Cluster,
    Master,
    agent,
    jobs,
)
from harness import lab as script
from harness.changes import CONFIG, etcd_records, fatal, harmless, lock, replaced
from harness.waiting import wait_for

KEY = "a throwaway key that seals these samples and nothing else\n"
STATE = "/var/lib/quorate"
SIDE = "/etc/kubernetes/sample"
VERIFY = [{"fileAppears": "/etc/hostname"}, {"httpAnswers": "https://127.0.0.1:10259/healthz"}]
# With the edits below, it uses every key of a change.
SCHEDULER_EDIT = {
    "component": SCHEDULER,
    "ifPresent": True,
    "restart": True,
    "featureGates": {"ContextualLogging": True, "Gone": None},
    "flags": {"set": {"v": "${params.level}"}, "remove": ["profiling"]},
    "env": {"WHERE": "${node.name} ${node.address}", "GONE": None},
    "resources": {"requests": {"memory": "64Mi"}, "limits": {"cpu": None}},
    "probes": {"liveness": {"periodSeconds": 7}, "readiness": None},
    "labels": {"team": "sre"},
    "annotations": {"example.com/why": "yes: no"},
    "volumes": [
        {"name": "sample", "hostPath": SIDE, "mountPath": "/sample", "pathType": "Directory", "readOnly": True},
        {"name": "gone", "absent": True},
    ],
    "files": [
        {"path": f"{SIDE}/text", "content": "text\n", "mode": "0640", "owner": "nobody:nogroup"},
        {"path": f"{SIDE}/copy", "source": "/etc/hostname", "secret": True},
        {"path": f"{SIDE}/filled", "content": "${secret.word}\n", "secrets": {"word": "/root/word"}},
        {"path": f"{SIDE}/folder", "directory": True},
        {"path": "/etc/kubernetes/obsolete", "absent": True},
    ],
}
APISERVER_EDIT = {
    "component": APISERVER,
    "flags": {
        "repeat": {"service-account-issuer": ["https://kubernetes.default.svc.cluster.local", "https://lab.invalid"]},
        "addMembers": {"enable-admission-plugins": ["AlwaysPullImages"]},
        "removeMembers": {"disable-admission-plugins": ["PodSecurity"]},
        "keys": {"runtime-config": {"batch/v1": True}},
    },
}
ETCD_EDIT = {"component": ETCD, "image": "lab.invalid/etcd:3.5.16-0", "flags": {"set": {"snapshot-count": 12345}}}


def change(name: str, **keys: Any) -> str:
    return json.dumps({"apiVersion": "quorate/v1", "kind": "Change", "name": name, **keys})


def start(kind: str, binary: str) -> Cluster:
    script.start(kind)
    cluster = Cluster(kind)
    cluster.install(binary)
    for master in cluster:
        master.write("/etc/quorate/key", KEY)
        master.write(CONFIG, "keyFile: /etc/quorate/key\ntimeouts: {settle: 2s, kubelet: 20s}\n")
        master.sh("echo c0ffee >/root/word; chmod 600 /root/word /etc/quorate/key").expect()
    cluster.wait_healthy()
    return cluster


def copy(master: Master, pattern: str, folder: Path) -> None:
    for name in master.sh(f"cd {STATE} && ls -d {pattern}").expect().stdout.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(master.read(f"{STATE}/{name}"))


def copy_state(master: Master, folder: Path) -> None:
    copy(master, "members.json runs/*/{journal.jsonl,*.before,*.after}", folder)


def copy_records(master: Master, path: Path) -> None:
    records = [
        {**record, "key": b64decode(record["key"]).decode(), "value": b64decode(record.get("value", "")).decode()}
        for record in etcd_records(master)
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def record_runs(cluster: Cluster, folder: Path) -> None:
    m1, m2, _ = cluster
    m1.write("/etc/kubernetes/obsolete", "obsolete\n")
    stages = change(
        "stages",
        description="Three stages, with side files.",
        parameters={"level": {"default": 2, "pattern": r"\d"}},
        onDrift="reapply",
        when={"kubernetes": ">=1.20, <2"},
        edits=[ETCD_EDIT, APISERVER_EDIT, SCHEDULER_EDIT],
        verify=[*VERIFY, {"cronJobSchedules": "default/absent"}],
    )
    m1.quorate("apply", "-f", "-", "--yes", stdin=stages).expect(0)
    m1.quorate("revert", "stages", "--yes").expect(0)
    m1.quorate("apply", *fatal(SCHEDULER), "--name", "crashes", "--yes").expect(5)

    run = m1.start_quorate("apply", *harmless(SCHEDULER), "--name", "interrupted", "--yes")
    run.wait_for_output("          prove kube-scheduler")
    run.kill()
    m2.quorate("lock", "release", "--force", "--reason", "m1 is silent", "--yes").expect(0)
    copy_records(m2, folder / "etcd/forced-release.jsonl")
    m1.quorate("recover", "--undo", "--yes").expect(0)


def record_rollouts(cluster: Cluster, folder: Path) -> None:
    m1 = cluster.m1
    word = {"path": f"{SIDE}-word", "source": "/root/word"}
    passes = [
        {
            "name": "first",
            "edits": [{"component": SCHEDULER, "files": [word]}],
        },
        {"name": "second", "irreversible": True, "edits": [{"component": SCHEDULER, "env": {"PASS": 2}}]},
    ]
    two = change("passes", passes=passes, verify=VERIFY)
    m1.quorate("rollout", "-f", "-", "--yes", "--window", "Mon-Sun 00:00-23:59 UTC", stdin=two).expect(0)
    m1.quorate("rollout", *fatal(SCHEDULER), "--name", "crashes-too", "--yes").expect(5)
    m1.quorate("rollout", *harmless(CONTROLLER_MANAGER), "--name", "planned", "--dry-run").expect(0)
    m1.quorate("rollout", *harmless(SCHEDULER), "--name", "canary", "--yes", "--canary", "--between", "1s").expect(0)
    copy_records(m1, folder / "etcd/paused-rollout.jsonl")
    m1.quorate("rollout", "abort", "--yes").expect(0)


def record_jobs(cluster: Cluster, folder: Path) -> None:
    m1, m2, _ = cluster
    with jobs.installed(cluster, jobs.written("0/2 * * ? * *", runOn="one-master", command=["/bin/true"])) as name:
        wait_for(lambda: jobs.standing(m1, name)["last"], 60, "a firing")
        m1.quorate("jobs", "suspend", name).expect(0)

    command = ["/bin/sh", "-c", "until [ -e /run/go ]; do sleep 0.1; done"]
    job = jobs.written(
        "R R R 1 1 ? 2099", runOn="one-master", command=command, disruptive=True, parameters={"GREETING": "hello"}
    )
    with jobs.installed([m1], job) as name:
        holder = m1.start_quorate("jobs", "run", name, "--yes")
        holder.wait_for_output("run /bin/sh")
        waiter = m2.start_quorate("apply", *harmless(SCHEDULER), "--yes", "--lock-wait", "5s")
        wait_for(lambda: lock(m1)["waiters"], 60, "m2 to queue")
        copy_records(m1, folder / "etcd/held-lock.jsonl")
        copy(m1, "jobs/*/diary.json", folder / m1.name)
        waiter.wait().expect(4)
        m1.write("/run/go", "")
        holder.wait().expect(0)


def record_renewal(master: Master, folder: Path) -> None:
    profile = master.read("/usr/share/quorate/profiles/kubeadm.yaml")
    idle = re.sub("renewCommand: .*", "renewCommand: [/bin/true]", profile)
    job = jobs.shipped(master, "certificates").replace("days: 30", "days: 400")
    with replaced(master, "/etc/quorate/profiles/idle.yaml", idle), jobs.installed([master], job) as name:
        master.quorate("jobs", "run", name, "--yes").expect(5)
        copy(master, f"runs/{jobs.runs(master, name)[0]['run']}/journal.jsonl", folder / "without-backups")


def record_kubeadm(binary: str, folder: Path) -> None:
    folder.mkdir()
    (folder / "key").write_text(KEY)
    cluster = start(QUICK_1_34, binary)
    record_runs(cluster, folder)
    agent.start(cluster)
    record_rollouts(cluster, folder)
    record_jobs(cluster, folder)
    for master in cluster:
        copy_state(master, folder / master.name)
    record_renewal(cluster.m1, folder)


def record_platform9(binary: str, folder: Path) -> None:
    m1 = start(f"{PLATFORM9}-1", binary).m1
    m1.quorate("apply", *fatal(), "--name", "crashes", "--yes", "--allow-outage").expect(5)
    outcomes = change("outcomes", edits=[{"component": SCHEDULER, "flags": {"set": {"v": 3}}}], verify=VERIFY[:1])
    m1.quorate("apply", "-f", "-", "--yes", "--allow-outage", stdin=outcomes).expect(0)
    copy_state(m1, folder / m1.name)


if __name__ == "__main__":
    {"kubeadm": record_kubeadm, "platform9": record_platform9}[sys.argv[2]](sys.argv[1], Path(sys.argv[3]))
