"""A client outside the cluster, which reads, writes and watches through the endpoint."""

import base64
import http.client
import itertools
import json
import ssl
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Self

from .cluster import Cluster
from .probe import enter_network
from .waiting import wait_for

PATH = "/api/v1/namespaces/default/configmaps"
PERIOD = 0.1
TIMEOUT = 5


def administrator(cluster: Cluster) -> ssl.SSLContext:
    """Its rights come from RBAC, so an apiserver that has not yet read them turns it away."""
    config = cluster.m1.kubectl_json("config", "view", "--raw")
    user, authority = config["users"][0]["user"], config["clusters"][0]["cluster"]["certificate-authority-data"]
    tls = ssl.create_default_context(cadata=base64.b64decode(authority).decode())
    with tempfile.NamedTemporaryFile() as pair:
        pair.write(b"".join(base64.b64decode(user[f"client-{part}-data"]) for part in ("certificate", "key")))
        pair.flush()
        tls.load_cert_chain(pair.name)
    return tls


class Client:
    """Sends five writes and five reads a second. Each has a connection of its own, and none is tried twice."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._tls, self._label = cluster, administrator(cluster), f"c{time.time_ns()}"
        self._threads = ThreadPoolExecutor(64, initializer=enter_network, initargs=(None,))
        self._stop_sending, self._stop_watching = threading.Event(), threading.Event()
        self._requests: list[Future[None]] = []
        self._written: set[str] = set()
        self._watched: set[str] = set()
        self.failures: list[str] = []
        self.write_seconds: list[float] = []

    def __enter__(self) -> Self:
        version = self._cluster.m1.kubectl("get", "--raw", f"{PATH}?limit=1").json()["metadata"]["resourceVersion"]
        self._watcher = self._threads.submit(self._watch, version)
        self._sender = self._threads.submit(self._send_until_stopped)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_sending.set()
        try:
            for work in (self._sender, *self._requests):
                work.result()
            # A watch may break, as long as it resumes where it was.
            with suppress(AssertionError):
                wait_for(lambda: self._written <= self._watched, 30, "the watch to catch up")
            self.failures += [f"the watch missed {name}" for name in sorted(self._written - self._watched)]
        finally:
            self._stop_watching.set()
            self._threads.shutdown()
        self._watcher.result()
        self._cluster.m1.run("kubectl", "delete", "--raw", f"{PATH}?labelSelector={self._label}")

    @property
    def sent(self) -> int:
        return len(self._requests)

    def summary(self) -> str:
        return "\n  ".join([f"client: {len(self.failures)} of {self.sent} requests failed", *self.failures[:20]])

    def _connect(self) -> closing[http.client.HTTPSConnection]:
        return closing(http.client.HTTPSConnection(self._cluster.endpoint, timeout=TIMEOUT, context=self._tls))

    def _send_until_stopped(self) -> None:
        for number in itertools.takewhile(lambda _: not self._stop_sending.wait(PERIOD), itertools.count()):
            self._requests.append(self._threads.submit(self._write if number % 2 else self._read))

    def _read(self) -> None:
        self._succeeds("GET", f"{PATH}/kube-root-ca.crt")

    def _write(self) -> None:
        name, began = f"{self._label}-{time.time_ns()}", time.monotonic()
        if self._succeeds("POST", PATH, json.dumps({"metadata": {"name": name, "labels": {self._label: ""}}})):
            self._written.add(name)
        self.write_seconds.append(time.monotonic() - began)

    def _succeeds(self, method: str, path: str, body: str | None = None) -> bool:
        began = time.strftime("%T")
        try:
            with self._connect() as connection:
                connection.request(method, path, body, {"Content-Type": "application/json"})
                answer = connection.getresponse()
                text = answer.read()
            if answer.status in (http.HTTPStatus.OK, http.HTTPStatus.CREATED):
                return True
            reason = f"HTTP {answer.status} {text[:200]!r}"
        except (OSError, http.client.HTTPException) as error:
            reason = repr(error)
        self.failures.append(f"{began} {method}: {reason}")
        return False

    def _watch(self, version: str) -> None:
        while not self._stop_watching.wait(PERIOD):
            with suppress(OSError, http.client.HTTPException, ValueError), self._connect() as connection:
                connection.request("GET", f"{PATH}?watch=1&labelSelector={self._label}&resourceVersion={version}")
                for line in connection.getresponse():
                    event = json.loads(line)
                    if event.get("type") != "ADDED" or self._stop_watching.is_set():
                        break
                    self._watched.add(event["object"]["metadata"]["name"])
                    version = event["object"]["metadata"]["resourceVersion"]
