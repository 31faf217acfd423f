"""From samples to disruptions, overlaps and losses of quorum. No I/O."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, groupby, pairwise

# An etcd election fails health checks on every master for a moment.
ELECTION_SECONDS = 3.0


@dataclass(frozen=True)
class Sample:
    time: float
    """Seconds since the epoch, like the times in the stand-in's event log."""
    master: str
    component: str
    """A component, or a host agent's unit."""
    pid: int | None
    healthy: bool


@dataclass(frozen=True)
class Span:
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass(frozen=True)
class Disruption(Span):
    master: str
    component: str
    restarted: bool
    """The process was missing or replaced, as against only failing its health check."""


@dataclass(frozen=True)
class Overlap(Span):
    first: Disruption
    second: Disruption


def disruptions(series: Sequence[Sample]) -> list[Disruption]:
    """For one component of one master: from each first bad sample to the next good one."""
    found = []
    index = 0
    for healthy, group in groupby(series, lambda sample: sample.healthy):
        run = list(group)
        before, after = series[max(index - 1, 0)], series[min(index + len(run), len(series) - 1)]
        index += len(run)
        master, component = run[0].master, run[0].component
        if healthy:  # a process can be replaced between two good samples
            found += [Disruption(a.time, b.time, master, component, True) for a, b in pairwise(run) if a.pid != b.pid]
            continue
        pids = {sample.pid for sample in (before, *run, after)}
        disruption = Disruption(run[0].time, after.time, master, component, None in pids or len(pids) > 1)
        if disruption.restarted or disruption.seconds >= ELECTION_SECONDS:
            found.append(disruption)
    return found


def merged(spans: Iterable[Span]) -> list[Span]:
    result: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        if result and span.start <= result[-1].end:
            result[-1] = Span(result[-1].start, max(result[-1].end, span.end))
        else:
            result.append(Span(span.start, span.end))
    return result


def overlaps(found: Iterable[Disruption]) -> list[Overlap]:
    return [
        Overlap(max(a.start, b.start), min(a.end, b.end), a, b)
        for a, b in combinations(found, 2)
        if a.master != b.master and max(a.start, b.start) < min(a.end, b.end)
    ]


def quorum_losses(etcd: Sequence[Sample]) -> list[Span]:
    """One member's linearizable read proves quorum, so a loss is a long time in which none succeeded."""
    times = [sample.time for sample in etcd]
    proofs = sorted([min(times), max(times), *(sample.time for sample in etcd if sample.healthy)])
    return [Span(start, end) for start, end in pairwise(proofs) if end - start >= ELECTION_SECONDS]
