"""Serve one of a master's own images on its loopback, under any name.

usage: registry.py MEDIA_TYPE MANIFEST_DIGEST
"""

import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

BLOBS = Path("/var/lib/containerd/io.containerd.content.v1.content/blobs/sha256")


class Registry(BaseHTTPRequestHandler):
    def do_HEAD(self) -> bytes:
        kind, digest = sys.argv[1:]
        if "/blobs/" in self.path:
            kind, digest = "application/octet-stream", self.path.rpartition("/")[2]
        body = (BLOBS / digest.removeprefix("sha256:")).read_bytes()
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Docker-Content-Digest", digest)
        self.end_headers()
        return body

    def do_GET(self) -> None:
        self.wfile.write(self.do_HEAD())


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 5000), Registry)
    print("ready", flush=True)
    server.serve_forever()
