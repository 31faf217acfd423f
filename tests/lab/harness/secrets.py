"""Many Secrets, and clients that use them or a token through every apiserver."""

import base64
import http.client
import json
import random
import ssl
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from threading import Event

from .client import administrator
from .cluster import Cluster
from .master import Master
from .probe import enter_network

PATH = "/api/v1/namespaces/default/secrets"
# What an apiserver answers as it starts or stops. It has not read its RBAC rules at first.
NOT_SERVING = (403, 429, 503, 504)


def connect(master: Master, tls: ssl.SSLContext) -> closing[http.client.HTTPSConnection]:
    return closing(http.client.HTTPSConnection(master.address, 6443, timeout=20, context=tls))


def secret(name: str) -> str:
    """Its content is its name, and about as long as a password file."""
    return json.dumps({"metadata": {"name": name}, "stringData": {"name": name, "filler": "x" * 500}})


def fill(cluster: Cluster, count: int) -> list[str]:
    tls, label = administrator(cluster), f"s{time.time_ns()}"
    names = [f"{label}-{number}" for number in range(count)]

    def create(worker: int) -> None:
        with connect(cluster.masters[worker % len(cluster.masters)], tls) as connection:
            for name in names[worker::6]:
                connection.request("POST", PATH, secret(name), {"Content-Type": "application/json"})
                answer = connection.getresponse()
                text = answer.read()
                assert answer.status == http.HTTPStatus.CREATED, text

    with ThreadPoolExecutor(6, initializer=enter_network, initargs=(None,)) as threads:
        list(threads.map(create, range(6)))
    return names


def stored_keys(master: Master) -> set[str]:
    """The name of each key that a Secret in etcd is under."""
    listing = master.etcdctl("get", "--prefix", "/registry/secrets/", "-w", "json", "--command-timeout=60s")
    values = [base64.b64decode(entry["value"]) for entry in listing.expect().json()["kvs"]]
    return {value.split(b":")[4].decode() if value.startswith(b"k8s:enc:") else "identity" for value in values}


@dataclass
class Traffic:
    succeeded: int = 0
    wrong: list[str] = field(default_factory=list)
    """An apiserver gave an error, or other content."""
    unserved: list[str] = field(default_factory=list)
    """An apiserver was starting, stopping or down."""

    def send(self, master: Master, tls: ssl.SSLContext, path: str, body: str = "", token: str = "") -> bytes | None:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        try:
            with connect(master, tls) as connection:
                connection.request("POST" if body else "GET", path, body or None, headers)
                answer = connection.getresponse()
                text = answer.read()
        except (OSError, http.client.HTTPException) as error:
            self.unserved.append(f"{time.strftime('%T')} {master}: {error!r}")
            return None
        if answer.status in (http.HTTPStatus.OK, http.HTTPStatus.CREATED):
            self.succeeded += 1
            return text
        failures = self.unserved if answer.status in NOT_SERVING else self.wrong
        failures.append(f"{time.strftime('%T')} {master} {path}: HTTP {answer.status} {text[:200]!r}")
        return None


@contextmanager
def _in_turn(cluster: Cluster, use: Callable[[Traffic, Master], None]) -> Iterator[Traffic]:
    traffic, stop = Traffic(), Event()

    def repeat() -> None:
        while not stop.wait(0.5):
            for master in cluster:
                use(traffic, master)

    with ThreadPoolExecutor(1, initializer=enter_network, initargs=(None,)) as thread:
        work = thread.submit(repeat)
        try:
            yield traffic
        finally:
            stop.set()
            print(f"{traffic.succeeded} requests succeeded, and {len(traffic.unserved)} found no apiserver")
    work.result()


@contextmanager
def using_secrets(cluster: Cluster, names: list[str]) -> Iterator[Traffic]:
    """Writes through each apiserver, and reads that Secret and an older one through the next. `names` grows."""
    tls, choice = administrator(cluster), random.Random(0).choice

    def use(traffic: Traffic, master: Master) -> None:
        new, reader = f"live-{time.time_ns()}", cluster.masters[master.number % len(cluster.masters)]
        names.extend([new] if traffic.send(master, tls, PATH, secret(new)) else [])
        for name in (names[-1], choice(names)):
            text = traffic.send(reader, tls, f"{PATH}/{name}")
            if text and base64.b64decode(json.loads(text)["data"]["name"]).decode() != name:
                traffic.wrong.append(f"{name} has other content on {reader}")

    with _in_turn(cluster, use) as traffic:
        yield traffic


@contextmanager
def using_token(cluster: Cluster, token: Callable[[], str]) -> Iterator[Traffic]:
    """Like a pod, it reads its token again for each request."""
    tls = ssl.create_default_context(cadata=cluster.m1.read("/etc/kubernetes/pki/ca.crt"))

    def use(traffic: Traffic, master: Master) -> None:
        traffic.send(master, tls, "/api", token=token())

    with _in_turn(cluster, use) as traffic:
        yield traffic
