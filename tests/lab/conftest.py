"""The `cluster` fixture, and an order of tests that starts each kind of cluster once."""

import os
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from harness import Cluster, agent, lab
from resume import kind_of

# The kinds with the most work come first, so that labs which share them end at about the same time.
KINDS = (
    lab.QUICK_1_34,
    lab.KUBEADM_1_33,
    lab.PLATFORM9,
    lab.KUBEADM,
    lab.ONE_MASTER,
    lab.QUICK_1_20,
    lab.KUBESPRAY,
    lab.EXTERNAL,
    lab.FIVE_MASTERS,
)
KEEP = os.environ.get("LAB_KEEP") == "1"
# Set while a test has the lab, and left set if it fails or is marked `spoils`.
SPOILED = pytest.StashKey[bool]()
PASSED = pytest.StashKey[bool]()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "cluster" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("on")
    if not marker or not marker.args or not set(marker.args) <= set(KINDS):
        pytest.fail(f"{metafunc.definition.nodeid} needs @pytest.mark.on(...) with some of {KINDS}", pytrace=False)
    core, repeat = marker.kwargs.get("core", ()), marker.kwargs.get("repeat", ())
    if not {*core, *repeat} <= set(marker.args):
        pytest.fail(f"{metafunc.definition.nodeid} marks a kind that it does not run on", pytrace=False)

    def marks(kind: str) -> list[pytest.MarkDecorator]:
        if kind in core:
            return [pytest.mark.core]
        is_repeat = kind in repeat or (kind == lab.QUICK_1_20 and len(marker.args) > 1)
        return [pytest.mark.repeat] if is_repeat else []

    metafunc.parametrize("cluster", [pytest.param(kind, marks=marks(kind)) for kind in marker.args], indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    running = lab.running_kind() if KEEP else None
    order = [None, *sorted(KINDS, key=lambda kind: kind != running)]
    items.sort(key=lambda item: order.index(kind_of(item)))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if report.when == "call":
        item.stash[PASSED] = report.passed
    cluster = getattr(item, "funcargs", {}).get("cluster")
    if report.failed and report.when != "teardown" and cluster:
        report.sections.append(("the masters", cluster.diagnostics()))
    # The summary may be an hour away.
    if report.failed and (terminal := item.config.pluginmanager.get_plugin("terminalreporter")):
        terminal.write_line(f"\n{report.longreprtext}")


@pytest.fixture(scope="session")
def binary() -> str:
    return os.environ.get("QUORATE_BINARY") or pytest.fail("run these tests through tests/lab/run", pytrace=False)


@pytest.fixture
def cluster(request: pytest.FixtureRequest, binary: str) -> Iterator[Cluster]:
    """A healthy cluster with the package installed. It keeps the changes of earlier tests that passed."""
    session = request.config.stash
    if lab.running_kind() != request.param or (session.get(SPOILED, False) and not KEEP):
        lab.start(request.param)
    session[SPOILED] = True
    cluster = Cluster(request.param)
    try:
        cluster.reset()
    except AssertionError:
        print(cluster.diagnostics())
        raise
    cluster.install(binary)
    cluster.set_timeouts(short=not request.node.get_closest_marker("default_timeouts"))
    yield cluster
    cluster.kill_started()
    session[SPOILED] = not request.node.stash.get(PASSED, False) or bool(request.node.get_closest_marker("spoils"))


@pytest.fixture
def agents(cluster: Cluster) -> Iterator[None]:
    """quorate.service runs on every master, for this test alone."""
    agent.start(cluster)
    yield
    agent.stop(cluster)
