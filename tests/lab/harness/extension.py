"""An admission webhook and an aggregated API, served by one small process on a master."""

import base64
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .master import Master
from .waiting import wait_for

PORT = 8443
GROUP = "probe.example.com"
SERVER = f"""
import http.server, json, ssl

class Handler(http.server.BaseHTTPRequestHandler):
    def reply(self, body):
        data = json.dumps(body).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.reply(dict(apiVersion="v1", kind="APIResourceList", groupVersion="{GROUP}/v1", resources=[]))

    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        review["response"] = dict(uid=review.pop("request")["uid"], allowed=True)
        self.reply(review)

server = http.server.ThreadingHTTPServer(("", {PORT}), Handler)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("/run/extension.crt", "/run/extension.key")
server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
server.serve_forever()
"""


def _objects(master: Master, ca: str) -> list[dict[str, Any]]:
    def webhook(policy: str, resource: str) -> dict[str, Any]:
        return {
            "name": f"{policy.lower()}.{GROUP}",
            "clientConfig": {"url": f"https://{master.address}:{PORT}/", "caBundle": ca},
            "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": [resource]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "kube-public"}},
            "objectSelector": {"matchLabels": {"checked-by": GROUP}},
            "failurePolicy": policy,
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }

    return [
        {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "extension"},
            "webhooks": [webhook("Fail", "limitranges"), webhook("Ignore", "resourcequotas")],
        },
        {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": "extension", "namespace": "default"},
            "spec": {"type": "ExternalName", "externalName": master.address},
        },
        {
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": {"name": f"v1.{GROUP}"},
            "spec": {
                "group": GROUP,
                "version": "v1",
                "service": {"name": "extension", "namespace": "default", "port": PORT},
                "insecureSkipTLSVerify": True,
                "groupPriorityMinimum": 100,
                "versionPriority": 100,
            },
        },
    ]


@contextmanager
def extension(master: Master) -> Iterator[None]:
    master.sh(
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout /run/extension.key -out /run/extension.crt"
        f" -subj /CN=extension -addext subjectAltName=IP:{master.address}"
    ).expect()
    server = master.start("python3", "-c", SERVER)
    ca = base64.b64encode(master.read("/run/extension.crt").encode()).decode()
    objects = json.dumps({"apiVersion": "v1", "kind": "List", "items": _objects(master, ca)})
    master.kubectl("apply", "-f", "-", stdin=objects).expect()
    try:
        wait_for(lambda: master.kubectl("get", "--raw", f"/apis/{GROUP}/v1").expect(), 60, "the aggregated API")
        yield
    finally:
        master.kubectl("delete", "-f", "-", stdin=objects)
        server.kill()
