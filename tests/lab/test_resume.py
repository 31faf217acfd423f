"""The runner itself: it must never leave out a case that has not passed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.results import Result, wall_time

pytestmark = pytest.mark.core
CASES = """
import pathlib, pytest

@pytest.fixture
def name(request):
    yield request.param
    assert not pathlib.Path(f"spoil-{request.param}").exists()

@pytest.mark.parametrize("name, cluster", [("a", "first"), ("b", "first"), ("c", "second")], indirect=["name"])
def test_case(name, cluster):
    with open("ran", "a") as ran:
        ran.write(name)
    if pathlib.Path(f"interrupt-{name}").exists():
        raise KeyboardInterrupt
    assert not pathlib.Path(f"fail-{name}").exists()
"""


@pytest.fixture
def run(tmp_path):
    """Runs a suite of three cases with some faults, and gives those that ran and the exit code."""
    (tmp_path / "test_cases.py").write_text(CASES)
    (tmp_path / "binary").write_text("one")

    def run(*options, faults=(), **settings):
        for name in (*faults, "ran"):
            (tmp_path / name).write_text("")
        settings |= {"LAB_DIR": tmp_path, "QUORATE_BINARY": "binary", "PYTHONPATH": Path(__file__).parent}
        command = [sys.executable, "-B", "-m", "pytest", "-p", "resume", *options]
        code = subprocess.run(command, cwd=tmp_path, env={"PATH": os.environ["PATH"], **settings}).returncode
        for name in faults:
            (tmp_path / name).unlink()
        return (tmp_path / "ran").read_text(), code

    return run


def test_an_interrupted_command_does_what_is_left_and_a_finished_one_starts_again(run):
    assert run(faults=["interrupt-b"]) == ("ab", 2)
    assert run() == ("bc", 0)
    assert run() == ("abc", 0)


def test_a_case_that_failed_in_its_body_or_its_teardown_runs_again(run):
    assert run(faults=["fail-a", "spoil-c"]) == ("abc", 1)
    assert run("-x", faults=["fail-a"]) == ("a", 1)
    assert run() == ("ac", 0)


def test_passes_hold_for_one_command_binary_and_set_of_tests_unless_they_are_kept(run, tmp_path):
    run(faults=["fail-c"])
    assert run("-k", "test_case") == ("abc", 0)
    (tmp_path / "binary").write_text("two")
    assert run("--keep-passes", faults=["fail-c"]) == ("c", 1)
    assert run(faults=["fail-c"]) == ("abc", 1)
    (tmp_path / "README.md").write_text("another quick start")
    assert run(faults=["fail-c"]) == ("abc", 1)
    assert run("--afresh") == ("abc", 0)


def test_a_case_runs_only_in_the_lab_that_claims_it(run, tmp_path):
    assert run("-x", faults=["fail-b"], LAB_CLAIMS=tmp_path) == ("ab", 1)
    assert run(LAB_CLAIMS=tmp_path) == ("c", 0)


def test_a_lab_takes_a_kind_of_its_own_before_it_helps_with_anothers(run, tmp_path):
    assert run("-x", faults=["fail-a"], LAB_CLAIMS=tmp_path) == ("a", 1)
    assert run(LAB_CLAIMS=tmp_path) == ("cb", 0)


def test_wall_time_counts_an_overlap_once_and_a_pause_not_at_all():
    spans = [(100, 10), (102, 3), (105, 10), (500, 1)]
    assert wall_time(Result("case", True, "", started, seconds) for started, seconds in spans) == 16
