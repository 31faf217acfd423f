"""Time `health` beside the commands that it replaces. Needs a kubeadm lab that is up, and fills it with pods.

usage: health.py QUORATE_BINARY
"""

import statistics
import sys

from harness import Cluster, Master, lab

PODS = 10_000
BY_HAND = """
set -e
pki=/etc/kubernetes/pki/etcd
etcd="etcdctl --cacert=$pki/ca.crt --cert=$pki/healthcheck-client.crt --key=$pki/healthcheck-client.key"
kubectl get nodes
kubectl -n kube-system get pods -o yaml
kubectl -n kube-system get leases
for command in health status hashkv; do $etcd endpoint $command --cluster; done
$etcd alarm list
for n in 1 2 3; do curl -fsk https://192.0.2.1$n:6443/readyz; done
kubeadm certs check-expiration
df
"""
# The kernel's own figure for the largest process, which a sampler could miss.
MEASURE = """
import resource, subprocess, sys, time
began = time.monotonic()
code = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).returncode
print(code, time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
FILL = """
import http.client, json, sys
api = http.client.HTTPConnection("127.0.0.1", 8001)
for n in range(int(sys.argv[1])):
    spec = {"schedulerName": "none", "containers": [{"name": "c", "image": "lab.invalid/pause:lab"}]}
    pod = {"metadata": {"name": f"filler-{n}", "annotations": {"padding": "x" * 2000}}, "spec": spec}
    api.request("POST", "/api/v1/namespaces/kube-system/pods", json.dumps(pod), {"Content-Type": "application/json"})
    reply = api.getresponse()
    body = reply.read()
    assert reply.status == 201, body
"""


def measure(master: Master, code: int, *argv: str) -> str:
    runs = [master.run("python3", "-c", MEASURE, *argv).expect().stdout.split() for _ in range(5)]
    if {int(run[0]) for run in runs} != {code}:
        raise SystemExit(f"{argv[0]} should exit {code}: {runs}")
    seconds, memory = statistics.median(float(run[1]) for run in runs), max(float(run[2]) for run in runs)
    return f"{seconds:.2f} s, {memory:.0f} MB"


def main(binary: str) -> None:
    cluster = Cluster(lab.running_kind() or sys.exit("no lab of three masters is up"))
    m1, _, m3 = cluster
    cluster.install(binary)

    def both(title: str) -> None:
        m1.quorate("health", "--wait", "3m").expect()
        rows.append(f"| {title} | {measure(m1, 0, 'quorate', 'health')} | {measure(m1, 0, 'bash', '-c', BY_HAND)} |")

    rows = ["| Cluster | `quorate health` | By hand |", "| --- | --- | --- |"]
    both("Healthy")
    m3.cut()
    rows.append(f"| A master cut off | {measure(m1, 3, 'quorate', 'health')} | |")
    m3.heal()
    cluster.wait_healthy()
    m1.start("kubectl", "proxy").wait_for_output("Starting to serve")
    m1.run("python3", "-c", FILL, str(PODS), deadline=1800).expect()
    cluster.kill_started()
    both(f"{PODS:,} pods in `kube-system`")
    print("\n".join(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
