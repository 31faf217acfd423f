"""An independent witness: it watches every master and knows nothing of quorate."""

import sys
import threading
import time
from collections.abc import Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Self

from . import timeline
from .client import Client
from .master import AGENTS, COMPONENTS, ETCD, Master, Process
from .probe import Probe, enter_network
from .timeline import Disruption, Overlap, Sample, Span
from .waiting import wait_for

PERIOD = 0.25


class Observer:
    """`with Observer(cluster) as seen:` samples until the block ends. Questions work during and after it."""

    def __init__(
        self, masters: Iterable[Master], components: Collection[str] = COMPONENTS, client: Client | None = None
    ) -> None:
        """An outside `client` is at work for as long as the observer is."""
        self._client = client
        self._series: dict[tuple[Master, str], list[Sample]] = {
            (master, name): [] for master in masters for name in (*components, *(AGENTS if master.is_platform9 else ()))
        }
        self._stop, self._stack = threading.Event(), ExitStack()
        self._watchers: list[Future[None]] = []

    def __enter__(self) -> Self:
        # A thread each, so that one slow answer delays no other sample.
        for master, name in self._series:
            thread = ThreadPoolExecutor(1)
            self._watchers.append(thread.submit(self._watch_unit if name in AGENTS else self._watch, master, name))
            thread.shutdown(wait=False)
        try:
            wait_for(lambda: all(self._series.values()), 10, "a first sample of everything", interval=0.05)
            if self._client:
                self._stack.enter_context(self._client)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._stack.close()
        for watcher in self._watchers:
            watcher.result()  # a watcher that crashed must not pass for a quiet cluster
        print(self.summary(), file=sys.stderr)

    def _watch(self, master: Master, component: str) -> None:
        enter_network(master)
        probe = Probe(master, component)
        process: Process | None = None
        while not self._stop.is_set():
            process = (process and master.process_at(process.pid, component)) or master.process(component)
            healthy = process is not None and probe.healthy()
            pid = process.pid if process else None
            self._series[master, component].append(Sample(time.time(), master.name, component, pid, healthy))
            self._stop.wait(PERIOD)
        probe.close()

    def _watch_unit(self, master: Master, unit: str) -> None:
        while not self._stop.is_set():
            # systemd keeps this link for as long as the unit runs.
            root = master.root
            active = root is not None and (root / f"run/systemd/units/invocation:{unit}.service").is_symlink()
            self._series[master, unit].append(Sample(time.time(), master.name, unit, None, active))
            self._stop.wait(PERIOD)

    def _select(self, master: Master | None, components: Collection[str]) -> list[list[Sample]]:
        return [
            list(series)
            for (owner, name), series in self._series.items()
            if name in components and (master is None or owner.name == master.name)
        ]

    def samples(self, master: Master | None = None, components: Collection[str] = COMPONENTS + AGENTS) -> list[Sample]:
        return sorted((s for series in self._select(master, components) for s in series), key=lambda s: s.time)

    def disruptions(self, master: Master | None = None, components: Collection[str] = COMPONENTS) -> list[Disruption]:
        """Each time a component restarted, or failed its health check for longer than an election takes."""
        found = (d for series in self._select(master, components) for d in timeline.disruptions(series))
        return sorted(found, key=lambda d: d.start)

    def intervals(self, master: Master, components: Collection[str] = COMPONENTS) -> list[Span]:
        """When any of the master's components was disrupted."""
        return timeline.merged(self.disruptions(master, components))

    def overlaps(self, components: Collection[str] = COMPONENTS, *, restarts_only: bool = False) -> list[Overlap]:
        """When two masters were disrupted at once, and in which components.

        `restarts_only` leaves out processes that kept running, such as an apiserver stalled by an election.
        """
        found = self.disruptions(components=components)
        return timeline.overlaps(d for d in found if d.restarted or not restarts_only)

    def quorum_losses(self) -> list[Span]:
        return timeline.quorum_losses(self.samples(components=[ETCD]))

    def summary(self) -> str:
        samples = self.samples()
        zero = samples[0].time
        lines = [f"observer: {len(samples)} samples in {samples[-1].time - zero:.0f} s"]
        for d in self.disruptions(components=COMPONENTS + AGENTS):
            state = "down" if d.restarted else "unhealthy"
            lines.append(f"  {d.start - zero:6.1f} to {d.end - zero:6.1f} s  {d.master} {d.component} {state}")
        losses = self.quorum_losses() if self.samples(components=[ETCD]) else []
        lines += [f"  {s.start - zero:6.1f} to {s.end - zero:6.1f} s  NO QUORUM" for s in losses]
        return "\n".join([*lines, self._client.summary()] if self._client else lines)
