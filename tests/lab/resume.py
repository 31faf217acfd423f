"""A pytest plugin that leaves out the cases that have passed, and shares the rest between labs."""

import hashlib
import os
import time
from collections.abc import Generator, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import pytest

from harness.lab import STATE
from harness.results import Result, Results, digest, wall_time

# The tests, what the package is made of, and the pages whose commands are run as written.
INPUTS = ("tests/lab", "packaging", "systemd", "profiles", "recipes", "jobs", "examples", "docs", "README.md")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--afresh", action="store_true", help="forget which cases of this command have passed")
    parser.addoption("--keep-passes", action="store_true", help="count passes with another binary or other tests")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Resume(config, Path(os.environ["QUORATE_BINARY"])))


def short_name(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def kind_of(item: pytest.Item) -> object:
    """The kind of cluster that a case is given, if any."""
    return item.callspec.params.get("cluster") if hasattr(item, "callspec") else None


class Resume:
    def __init__(self, config: pytest.Config, binary: Path) -> None:
        self._option = option = config.option
        campaign = sorted(item for item in os.environ.items() if item[0].startswith("CAMPAIGN_"))
        command = short_name(config.rootpath, config.args, option.keyword, option.markexpr, option.deselect, campaign)
        self._results = Results(STATE / "results" / f"{command}.jsonl")
        self._inputs = digest([binary, *(config.rootpath / name for name in INPUTS)])
        self._claims = os.environ.get("LAB_CLAIMS")
        self._selected: set[str] = set()
        self._reports: list[pytest.TestReport] = []

    def _claim(self, name: str) -> bool:
        """True in only one of the labs."""
        try:
            if self._claims:
                Path(self._claims, short_name(name)).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _share(self, items: list[pytest.Item]) -> Iterator[pytest.Item]:
        """A cluster is slow to start, so a lab helps with another's kind only when every kind has been taken."""
        of_others: list[pytest.Item] = []
        for kind, cases in groupby(items, kind_of):
            if self._claim(f"the kind {kind}"):
                yield from (case for case in cases if self._claim(case.nodeid))
            else:
                of_others += cases
        yield from (case for case in of_others if self._claim(case.nodeid))

    def _passes(self) -> dict[str, Result]:
        passes = self._results.passes(None if self._option.keep_passes else self._inputs)
        return {case: result for case, result in passes.items() if case in self._selected}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if session.testsfailed or self._option.collectonly or not session.items:
            return None
        self._selected = {item.nodeid for item in session.items}
        passed, is_first = self._passes(), self._claim("the start")
        if self._option.afresh or passed.keys() == self._selected:
            passed = {}
            if is_first:
                self._results.clear()
        left = [item for item in session.items if item.nodeid not in passed]
        if passed:
            print(f"\n{len(passed)} cases passed earlier, and {len(left)} are left; --afresh runs them all")
        session.testscollected = len(left)
        for item in self._share(left):
            # Which case comes next is not known until it has been claimed.
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
            if session.shouldfail or session.shouldstop:
                raise session.Failed(session.shouldfail or session.shouldstop)
        return True

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        self._reports, started = [], time.time()
        yield
        passed = [report.when for report in self._reports if report.passed] == ["setup", "call", "teardown"]
        self._results.add(Result(item.nodeid, passed, self._inputs, started, time.time() - started))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._selected:
            return
        passes = self._passes().values()
        seconds = sum(result.seconds for result in passes)
        lines = [
            f"{len(passes)} of {len(self._selected)} cases have passed. They took {seconds:.0f} s, "
            f"in {wall_time(passes):.0f} s of wall time. Each one's time is in {self._results.path}"
        ]
        if kept := sum(result.inputs != self._inputs for result in passes):
            lines.append(f"{kept} of them passed with another binary or other tests")
        terminalreporter.write_line("\n".join(lines))
