"""An OpenID Connect provider on a master, and its tokens."""

import base64
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .lab import SCRIPT
from .master import Master

# Within a folder that kubeadm mounts into the apiserver.
FOLDER = "/etc/kubernetes/pki/test-oidc"
CERTIFICATES = """
mkdir -p "$1" && cd "$1"
names="subjectAltName=IP:$2,DNS:sso.invalid"
openssl req -x509 -newkey rsa:2048 -nodes -keyout ca.key -subj /CN=ca -out ca.crt
openssl req -x509 -newkey rsa:2048 -nodes -keyout key -subj /CN=sso -addext "$names" -out self.crt
openssl req -new -key key -subj /CN=sso |
  openssl x509 -req -CA ca.crt -CAkey ca.key -extfile <(echo "$names") >signed.crt
"""
SIGN = f"openssl dgst -sha256 -sign {FOLDER}/key | basenc --base64url -w0 | tr -d ="


class Provider:
    def __init__(self, master: Master) -> None:
        self._master = master
        self.url, self.ca = f"https://{master.address}:8441", f"{FOLDER}/ca.crt"
        self.self_signed_url, self.self_signed_ca = f"https://{master.address}:8442", f"{FOLDER}/self.crt"
        self.proxy, self.url_behind_proxy = f"http://{master.address}:8444", "https://sso.invalid"

    def token(self, **claims: Any) -> str:
        parts = {"alg": "RS256"}, {"iss": self.url, "exp": int(time.time()) + 3600, **claims}
        signed = ".".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in parts)
        return f"{signed}.{self._master.run('sh', '-c', SIGN, stdin=signed).expect().stdout}"


@contextmanager
def running(master: Master) -> Iterator[Provider]:
    master.run("bash", "-ec", CERTIFICATES, "bash", FOLDER, master.address).expect()
    program = (SCRIPT.parent / "master/oidc_provider.py").read_text()
    server = master.start("python3", "-", master.address, FOLDER, stdin=program)
    try:
        server.wait_for_output("listening")
        yield Provider(master)
    finally:
        server.kill()
        master.run("rm", "-rf", FOLDER)
