"""A small OpenID Connect provider, to run on a master.

usage: oidc_provider.py ADDRESS FOLDER

Port 8441 has a certificate from ca.crt, and 8442 one that signs itself. Port 8444 is a proxy that leads only to 8441.
"""

import base64
import json
import select
import socket
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ADDRESS, FOLDER = sys.argv[1:]


def public_key() -> dict[str, str]:
    said = subprocess.check_output(["openssl", "rsa", "-in", f"{FOLDER}/key", "-noout", "-modulus"], text=True)
    modulus = base64.urlsafe_b64encode(bytes.fromhex(said.partition("=")[2])).decode().rstrip("=")
    return {"kty": "RSA", "alg": "RS256", "use": "sig", "n": modulus, "e": "AQAB"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        issuer = f"https://{self.headers['Host']}"
        documents = {"/discovery": {"issuer": issuer, "jwks_uri": f"{issuer}/keys"}, "/keys": {"keys": [public_key()]}}
        if self.path == "/.well-known/openid-configuration":
            self.send_response(302)
            self.send_header("Location", "/discovery")
        else:
            self.send_response(200 if self.path in documents else 404)
        body = json.dumps(documents.get(self.path)).encode()
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_CONNECT(self) -> None:
        with socket.create_connection((ADDRESS, 8441)) as provider:
            self.send_response(200)
            self.end_headers()
            other = {provider: self.connection, self.connection: provider}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)


for port, certificate in ((8441, "signed.crt"), (8442, "self.crt"), (8444, None)):
    server = ThreadingHTTPServer((ADDRESS, port), Handler)
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(f"{FOLDER}/{certificate}", f"{FOLDER}/key")
        server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever).start()
print("listening", flush=True)
