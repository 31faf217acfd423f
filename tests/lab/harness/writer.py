"""A client that writes all the time, and fails over between the masters."""

import http.client
import json
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from .cluster import Cluster
from .lab import KUBESPRAY
from .master import PF9_CERTS, Master
from .probe import enter_network

PATH = "/api/v1/namespaces/default/configmaps"


class Writer:
    """Each write asks each master at most once."""

    def __init__(self, cluster: Cluster, first: Master | None = None) -> None:
        self._masters = sorted(cluster, key=lambda master: master is not first)
        self._cluster, self._stop = cluster, threading.Event()
        self._label = f"w{time.time_ns()}"
        self.acknowledged: set[str] = set()
        self.unserved: list[list[str]] = []
        self.failovers = 0
        # kubespray's `pki` is a link that leads elsewhere outside the master.
        pki = f"{cluster.m1.root}/etc/kubernetes/{'ssl' if cluster.kind == KUBESPRAY else 'pki'}"
        authority, client, self._port = f"{pki}/ca.crt", f"{pki}/apiserver-kubelet-client", 6443
        if cluster.is_platform9:
            admin = f"{cluster.m1.root}{PF9_CERTS}/admin"
            authority, client, self._port = f"{admin}/ca.crt", f"{admin}/request", 443
        self._tls = ssl.create_default_context(cafile=authority)
        self._tls.load_cert_chain(f"{client}.crt", f"{client}.key")

    def __enter__(self) -> Self:
        thread = ThreadPoolExecutor(1, initializer=enter_network, initargs=(None,))
        self._work = thread.submit(self._write_until_stopped)
        thread.shutdown(wait=False)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._work.result()

    def _write_until_stopped(self) -> None:
        masters = self._masters
        while not self._stop.wait(0.2):
            name, errors = f"{self._label}-{time.time_ns()}", list[str]()
            while len(errors) < len(masters) and (error := self._create(masters[0], name)):
                errors.append(f"{time.strftime('%T')} {masters[0]}: {error}")
                masters.append(masters.pop(0))
                self.failovers += 1
            if len(errors) == len(masters):
                self.unserved.append(errors)
            else:
                self.acknowledged.add(name)

    def _create(self, master: Master, name: str) -> str | None:
        body = json.dumps({"metadata": {"name": name, "labels": {"writer": self._label}}})
        connection = http.client.HTTPSConnection(master.address, self._port, timeout=3, context=self._tls)
        try:
            connection.request("POST", PATH, body, {"Content-Type": "application/json"})
            status = connection.getresponse().status
        except (OSError, http.client.HTTPException) as error:
            return repr(error)
        finally:
            connection.close()
        # A conflict is an earlier try that got through.
        return None if status in (http.HTTPStatus.CREATED, http.HTTPStatus.CONFLICT) else f"HTTP {status}"

    def collect(self) -> set[str]:
        """The names that the cluster has. They are then deleted."""
        master, selector = self._cluster.m1, f"writer={self._label}"
        names = {item["metadata"]["name"] for item in master.kubectl_json("get", "cm", "-l", selector)["items"]}
        master.run("kubectl", "delete", "--raw", f"{PATH}?labelSelector={selector}").expect()
        return names
