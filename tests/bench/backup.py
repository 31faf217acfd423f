"""Time a backup of a 2 GB etcd beside `etcdctl snapshot save`. Needs a lab of one master that is up.

usage: backup.py QUORATE_BINARY
"""

import sys
import tempfile
from pathlib import Path

from comparison import ROUNDS, note, print_table
from harness import Cluster, Master, lab, s3

BYTES = 2 * 10**9
FILL = """
import base64, http.client, json, os, ssl, sys
pki = "/etc/kubernetes/pki/etcd"
tls = ssl.create_default_context(cafile=f"{pki}/ca.crt")
tls.load_cert_chain(f"{pki}/peer.crt", f"{pki}/peer.key")
etcd, count = http.client.HTTPSConnection("127.0.0.1", 2379, context=tls), 0
while os.path.getsize("/var/lib/etcd/member/snap/db") < int(sys.argv[1]):
    count += 1
    pair = {"key": f"/filler/{count}".encode(), "value": os.urandom(500_000)}
    etcd.request("POST", "/v3/kv/put", json.dumps({k: base64.b64encode(v).decode() for k, v in pair.items()}))
    reply = etcd.getresponse()
    assert reply.status == 200, reply.read()
    reply.read()
"""
# Prints when each step began and when the command ended, and then its own peak memory, without its children's.
MEASURE = """
import subprocess, sys, threading, time
began, steps, peak = time.monotonic(), [], 0
command = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
def read():
    for line in command.stderr:
        sys.stderr.write(line)
        if line.startswith("  -> "):
            steps.append(time.monotonic() - began)
reader = threading.Thread(target=read)
reader.start()
while command.poll() is None:
    peak = max(peak, int((open(f"/proc/{command.pid}/status").read().partition("VmHWM:")[2] or "0").split()[0]))
    time.sleep(0.02)
reader.join()
print(*steps, time.monotonic() - began, peak * 1024 / 1e6)
sys.exit(command.returncode)
"""
ETCDCTL = [
    f"--{k}=/etc/kubernetes/pki/etcd/{v}" for k, v in (("cacert", "ca.crt"), ("cert", "peer.crt"), ("key", "peer.key"))
]


def measure(master: Master, *argv: str) -> list[float]:
    master.run("sync").expect()
    return [float(word) for word in master.run("python3", "-c", MEASURE, *argv, deadline=1800).expect().stdout.split()]


def main(binary: str) -> None:
    cluster = Cluster(lab.running_kind() or sys.exit("no lab is up"))
    m1 = cluster.m1
    cluster.install(binary)
    m1.run("python3", "-c", FILL, str(BYTES), deadline=3600).expect()
    with tempfile.TemporaryDirectory(dir=lab.STATE) as folder, s3.minio(s3.Operator(Path(folder))) as bucket:
        bucket.configure(m1, keep=1, keepCopies=1)
        m1.write(s3.IDENTITY, bucket.operator.identity)
        for _ in range(ROUNDS):
            seconds, memory = measure(m1, "etcdctl", *ETCDCTL, "snapshot", "save", "/var/lib/snapshot.db")
            m1.run("rm", "/var/lib/snapshot.db").expect()
            note("Until it is saved, s", "etcdctl", seconds)
            note("Peak memory, MB", "etcdctl", memory)
            _, saved, proven, copied, memory = measure(m1, "quorate", "etcd", "backup")
            note("Until it is saved, s", "quorate", saved)
            note("Peak memory, MB", "quorate", memory)
            note("The proof, s", "quorate", proven - saved)
            note("Encrypting and copying it to MinIO, s", "quorate", copied - proven)
        listed = m1.quorate("etcd", "backups", "-o", "json").expect().json()["backups"]
        *_, seconds, _ = measure(m1, "quorate", "etcd", "restore", listed[-1]["location"], "-i", s3.IDENTITY, "--yes")
        note("One restore from MinIO, until the API is back, s", "quorate", seconds)
    print_table(f"{listed[-1]['size'] / 1e9:.2f} GB", "quorate", "etcdctl")


if __name__ == "__main__":
    main(*sys.argv[1:])
