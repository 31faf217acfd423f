"""Asking a component for its health from inside its master's network, without starting a process."""

import ctypes
import http.client
import os
import ssl
from concurrent.futures import ThreadPoolExecutor

from .lab import NAMESPACE
from .master import APISERVER, CONTROLLER_MANAGER, ETCD, PF9_CERTS, Master

CLONE_NEWNET = 0x40000000
KUBELET = "kubelet"
TIMEOUT = 1.5


def enter_network(master: Master | None) -> None:
    """Moves the calling thread, and only it, for good. With no master, it moves to the bridge."""
    with open(f"/run/netns/{NAMESPACE}-{master.name}" if master else f"/run/netns/{NAMESPACE}") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Probe:
    """Keeps its connection, because handshakes several times a second would load the machine."""

    def __init__(self, master: Master, component: str) -> None:
        self._master, self._component = master, component
        self._path = {ETCD: "/health", APISERVER: "/readyz"}.get(component, "/healthz")
        self._connection: http.client.HTTPConnection | None = None

    def _connect(self) -> http.client.HTTPConnection:
        platform9 = self._master.is_platform9
        if self._component == ETCD:  # its /health does a read that needs quorum
            return http.client.HTTPConnection("127.0.0.1", 2379 if platform9 else 2381, timeout=TIMEOUT)
        if self._component == KUBELET:
            return http.client.HTTPConnection("127.0.0.1", 10248, timeout=TIMEOUT)
        # The controller-manager and scheduler sign their own certificates.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        port = 10257 if self._component == CONTROLLER_MANAGER else 10259
        if self._component == APISERVER:
            port = 443 if platform9 else 6443
            if platform9:
                admin = f"{self._master.root}{PF9_CERTS}/admin"
                tls.load_cert_chain(f"{admin}/request.crt", f"{admin}/request.key")
        return http.client.HTTPSConnection("127.0.0.1", port, timeout=TIMEOUT, context=tls)

    def healthy(self) -> bool:
        """The thread must have entered the master's network."""
        try:
            self._connection = self._connection or self._connect()
            self._connection.request("GET", self._path)
            answer = self._connection.getresponse()
            answer.read()
        except (OSError, http.client.HTTPException):
            self.close()
            return False
        return answer.status == http.HTTPStatus.OK

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


def is_healthy(master: Master, component: str) -> bool:
    probe = Probe(master, component)
    with ThreadPoolExecutor(1, initializer=enter_network, initargs=(master,)) as thread:
        healthy = thread.submit(probe.healthy).result()
    probe.close()
    return healthy
