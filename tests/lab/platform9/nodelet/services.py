"""The container runtime, etcd and the kubelet."""

import urllib.request
from pathlib import Path

from .host import CERTS, KUBE, KUBE_D, is_active, node_name, run, settings, succeeds, wait_for

CTR = ("ctr", "-n", "k8s.io")
ETCD_ENV = KUBE_D / "etcd/etcd.env"
# The real etcd is a container. A transient unit likewise outlives nodeletd and is never restarted.
ETCD_UNIT = "lab-etcd"
CIPHERS = (
    "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256",
)


def stop_unit(unit: str) -> None:
    # A generated unit does not exist after a reboot.
    if run("systemctl", "show", "--value", "-p", "LoadState", unit).strip() == "loaded":
        run("systemctl", "stop", unit)


def start_runtime() -> None:
    run("systemctl", "start", "containerd")


def remove_containers() -> bool:
    # containerd reaps some tasks by itself meanwhile, so only the final listing counts.
    if tasks := run(*CTR, "tasks", "list", "-q").split():
        succeeds(*CTR, "tasks", "delete", "--force", *tasks)
    if containers := run(*CTR, "containers", "list", "-q").split():
        succeeds(*CTR, "containers", "delete", *containers)
    return not run(*CTR, "containers", "list", "-q")


def stop_runtime() -> None:
    if is_active("containerd"):
        wait_for(remove_containers, 60, "the containers to go")
        run("systemctl", "stop", "containerd")


def configure_etcd() -> None:
    env, address = settings(), node_name()
    values = {
        "NAME": env["HOSTID"],
        "DATA_DIR": "/var/opt/pf9/kube/etcd/data",
        "INITIAL_CLUSTER": env["ETCD_INITIAL_CLUSTER"],
        "LISTEN_CLIENT_URLS": "https://0.0.0.0:4001,http://127.0.0.1:2379",
        "ADVERTISE_CLIENT_URLS": f"https://{address}:4001",
        "LISTEN_PEER_URLS": f"https://{address}:2380",
        "INITIAL_ADVERTISE_PEER_URLS": f"https://{address}:2380",
        "CIPHER_SUITES": ",".join(CIPHERS),
        "ENABLE_V2": "true",
    }
    for side in ("", "PEER_"):
        values[f"{side}CLIENT_CERT_AUTH"] = "true"
        values[f"{side}TRUSTED_CA_FILE"] = f"{CERTS}/etcd/ca.crt"
        values[f"{side}CERT_FILE"] = f"{CERTS}/etcd/request.crt"
        values[f"{side}KEY_FILE"] = f"{CERTS}/etcd/request.key"
    ETCD_ENV.parent.mkdir(exist_ok=True)
    ETCD_ENV.write_text("".join(f"ETCD_{name}={value}\n" for name, value in values.items()))


def answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=2):
            return True
    except OSError:
        return False


def start_etcd() -> None:
    if not is_active(ETCD_UNIT):
        run(
            *("systemd-run", "--collect", "--unit", ETCD_UNIT),
            *("-p", f"EnvironmentFile={ETCD_ENV}", "-p", "TimeoutStopSec=10", "/lab/bin/etcd"),
        )
    wait_for(lambda: answers("http://127.0.0.1:2379/health"), 900, "etcd")


def start_kubelet() -> None:
    unit = (KUBE / "pf9-kubelet.service.template").read_text().replace("__NODE_NAME__", node_name())
    Path("/run/systemd/system/pf9-kubelet.service").write_text(unit)
    run("systemctl", "daemon-reload")
    run("systemctl", "start", "pf9-kubelet")
