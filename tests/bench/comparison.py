"""The tools that a benchmark sets side by side, and its table of figures."""

import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import Cluster, Workstation
from harness.changes import Change

ROUNDS = int(os.environ.get("BENCH_ROUNDS") or 3)

# Changes every master, and gives the seconds that it took.
Tool = Callable[[Change], float]

# By measure, then by tool.
_figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))


def note(measure: str, tool: str, *values: float) -> None:
    _figures[measure][tool] += values
    print(f"{measure}, {tool}: {' '.join(f'{value:.2f}' for value in values)}", file=sys.stderr)


def print_table(title: str, *tools: str) -> None:
    print(f"| {title} | {' | '.join(tools)} |\n{'| --- ' * (len(tools) + 1)}|")
    for measure, by_tool in _figures.items():
        cells = [
            f"{statistics.median(v):.2f} ({min(v):.2f}-{max(v):.2f})" if v else "" for v in map(by_tool.get, tools)
        ]
        print(f"| {measure} | {' | '.join(cells)} |")


@contextmanager
def rollout_tools(cluster: Cluster) -> Iterator[dict[str, Tool]]:
    """Both are started from an operator's machine, over SSH."""
    with tempfile.TemporaryDirectory() as folder:
        station = Workstation(cluster, Path(folder), administrator=True)
        playbook = ("ansible-playbook", "--become", "-i", "m1,m2,m3", str(Path(__file__).with_name("serial.yml")))

        def ansible(change: Change) -> float:
            given = json.dumps({"component": change.component, "flag": change.flag})
            return station.start(*playbook, "-e", given).wait(1800).expect().seconds

        def quorate(change: Change) -> float:
            return station.start("ssh", "m1", "sudo", "quorate", "rollout", "--yes", *change).wait().expect(0).seconds

        yield {"quorate": quorate, "Ansible": ansible}
