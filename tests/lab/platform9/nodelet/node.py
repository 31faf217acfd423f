"""The local apiserver, and this master's Node in it."""

import http.client
import json
import ssl
from typing import Any

from .host import CERTS, KUBE, KUBECONFIGS, PhaseError, node_name, run, wait_for

USER_CORDON = "UserNodeCordon"


def call(method: str, path: str, patch: object = None) -> bytes | None:
    """The body of a successful answer."""
    try:
        tls = ssl.create_default_context(cafile=CERTS / "admin/ca.crt")
        tls.load_cert_chain(CERTS / "admin/request.crt", CERTS / "admin/request.key")
        connection = http.client.HTTPSConnection("localhost", 443, timeout=5, context=tls)
        try:
            body = None if patch is None else json.dumps(patch)
            connection.request(method, path, body, {"Content-Type": "application/merge-patch+json"})
            answer = connection.getresponse()
            return answer.read() if answer.status == http.HTTPStatus.OK else None
        finally:
            connection.close()
    except (OSError, http.client.HTTPException):
        return None


def api_healthy() -> bool:
    return call("GET", "/healthz") is not None


def wait_for_api() -> None:
    wait_for(api_healthy, 240, "the apiserver's /healthz")


def read() -> Any:
    return json.loads(call("GET", f"/api/v1/nodes/{node_name()}") or "null")


def patch(change: object) -> bool:
    return call("PATCH", f"/api/v1/nodes/{node_name()}", change) is not None


def drain() -> None:
    if not api_healthy():
        raise PhaseError("cannot drain: the apiserver is not available")
    run(
        *(KUBE / "bin/kubectl", "--kubeconfig", KUBECONFIGS / "admin.yaml", "drain", node_name()),
        *("--force", "--ignore-daemonsets", "--delete-emptydir-data", "--disable-eviction", "--timeout=300s"),
    )


def try_uncordon() -> bool:
    node = read()
    if node is None:
        return False
    return USER_CORDON in node["metadata"].get("annotations", {}) or patch({"spec": {"unschedulable": None}})


def uncordon() -> None:
    wait_for(try_uncordon, 120, "the node to be uncordoned")


def note_cordon() -> bool:
    """A status check that writes: it takes any cordon for a user's, even that of a restart in progress."""
    if node := read():
        cordoned = node["spec"].get("unschedulable", False)
        if cordoned != (USER_CORDON in node["metadata"].get("annotations", {})):
            patch({"metadata": {"annotations": {USER_CORDON: "true" if cordoned else None}}})
    return True
