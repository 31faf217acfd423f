"""Issuing and deleting a master's certificates, and the kubeconfigs that embed them."""

import base64
import shutil
import time
from pathlib import Path

import yaml

from .host import CERTS, KUBECONFIGS, node_name, run

VAULT = Path("/var/lib/lab-vault")
DONE = CERTS / ".done"


def issue(name: str, subject: str) -> None:
    folder = CERTS / name
    folder.mkdir(parents=True, exist_ok=True)
    names = f"DNS:localhost,IP:127.0.0.1,IP:{node_name()}"
    run(
        *("openssl", "req", "-x509", "-config", "/dev/null", "-newkey", "rsa:2048", "-noenc", "-days", "365"),
        *("-CA", VAULT / "ca.crt", "-CAkey", VAULT / "ca.key", "-subj", subject),
        *("-addext", f"subjectAltName={names}", "-addext", "extendedKeyUsage=serverAuth,clientAuth"),
        *("-keyout", folder / "request.key", "-out", folder / "request.crt"),
    )
    shutil.copy(VAULT / "ca.crt", folder)


def issue_all() -> None:
    if DONE.exists():
        return
    issue("admin", "/O=system:masters/CN=admin")
    issue("apiserver", "/CN=apiserver")
    issue("apiserver/etcd", "/CN=apiserver")
    issue("etcd", "/CN=etcd")
    issue("etcdctl/etcd", "/CN=etcdctl")
    issue("kubelet", f"/O=system:nodes/CN=system:node:{node_name()}")
    issue("kube-controller-manager", "/CN=system:kube-controller-manager")
    issue("kube-scheduler", "/CN=system:kube-scheduler")
    shutil.copy(VAULT / "svcacct.key", CERTS / "apiserver")
    run("chown", "-R", "pf9:pf9group", CERTS)
    DONE.touch()


def delete_all() -> None:
    if CERTS.exists():
        CERTS.rename(f"{CERTS}.teardown.{time.time():.3f}")


def encoded(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()


def write_kubeconfigs(port: str) -> None:
    KUBECONFIGS.mkdir(exist_ok=True)
    for name in ("admin", "kubelet", "kube-controller-manager", "kube-scheduler"):
        key = encoded(CERTS / name / "request.key")
        # The real scripts leak keys like this whenever they trace their commands.
        print(f"+ {name.upper().replace('-', '_')}_KEY_BASE64={key}")
        cluster = {
            "server": f"https://localhost:{port}",
            "certificate-authority-data": encoded(CERTS / name / "ca.crt"),
        }
        user = {"client-certificate-data": encoded(CERTS / name / "request.crt"), "client-key-data": key}
        contexts = {"default-context": "default", "system-context": "kube-system"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": name, "user": user}],
            "contexts": [
                {"name": context, "context": {"cluster": "local", "user": name, "namespace": namespace}}
                for context, namespace in contexts.items()
            ],
            "current-context": "default-context",
        }
        path = KUBECONFIGS / f"{name}.yaml"
        path.touch(mode=0o600)
        path.write_text(yaml.safe_dump(config))
