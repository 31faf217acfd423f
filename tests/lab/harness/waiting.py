"""Waiting on a condition, never on the clock."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


def wait_for(condition: Callable[[], T | None], deadline: float, what: str, *, interval: float | None = None) -> T:
    """Returns the condition's first true value within `deadline` seconds.

    A failed assertion or checked command inside the condition means "not yet"; the last one is reported.
    With no `interval`, a costly condition is tried less often, so that it leaves the cores to the masters.
    """
    end = time.monotonic() + deadline
    while True:
        began = time.monotonic()
        try:
            if value := condition():
                return value
            last = repr(value)
        except AssertionError as error:
            last = str(error)
        if time.monotonic() > end:
            raise AssertionError(f"waited {deadline:g} s for {what}; last saw: {last}")
        time.sleep(min(max(0.25, 3 * (time.monotonic() - began)), 2) if interval is None else interval)


@contextmanager
def repeating(action: Callable[[], object], interval: float) -> Iterator[None]:
    """Calls `action` again and again in a thread of its own, for the length of a block."""
    over = threading.Event()

    def repeat() -> None:
        while not over.wait(interval):
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
