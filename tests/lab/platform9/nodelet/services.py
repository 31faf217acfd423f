"""The container runtime, etcd and the kubelet."""

import urllib.request
from pathlib import Path

from .host import CERTS, KUBE, KUBE_D, is_active, node_name, run, settings, succeeds, wait_for

ETCD_ENV = KUBE_D / "etcd/etcd.env"
ETCD_DATA = "/var/opt/pf9/kube/etcd/data"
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
    succeeds("systemctl", "reset-failed", "docker")
    run("systemctl", "start", "docker")


def remove_containers() -> bool:
    containers = run("docker", "ps", "--all", "--quiet").split()
    return not containers or succeeds("docker", "rm", "--force", *containers)


def stop_runtime() -> None:
    if is_active("docker"):
        wait_for(remove_containers, 60, "the containers to go")
        run("systemctl", "stop", "docker.socket", "docker")


def configure_etcd() -> None:
    env, address = settings(), node_name()
    values = {
        "NAME": env["HOSTID"],
        "DATA_DIR": ETCD_DATA,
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


def stop_etcd() -> None:
    if succeeds("docker", "container", "inspect", "etcd"):
        run("docker", "stop", "etcd")
        run("docker", "rm", "etcd")


def start_etcd() -> None:
    """It is a plain container, which nothing restarts."""
    if not run("docker", "ps", "--quiet", "--filter", "name=^etcd$"):
        stop_etcd()
        run(
            *("docker", "run", "--detach", "--name", "etcd", "--network", "host", "--env-file", ETCD_ENV),
            *("-v", f"{ETCD_DATA}:{ETCD_DATA}", "-v", f"{CERTS}/etcd:{CERTS}/etcd", settings()["ETCD_IMAGE"], "etcd"),
        )
    wait_for(lambda: answers("http://127.0.0.1:2379/health"), 900, "etcd")


def start_kubelet() -> None:
    unit = (KUBE / "pf9-kubelet.service.template").read_text().replace("__NODE_NAME__", node_name())
    Path("/run/systemd/system/pf9-kubelet.service").write_text(unit)
    run("systemctl", "daemon-reload")
    run("systemctl", "start", "pf9-kubelet")
