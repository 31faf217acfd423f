"""Commands on a master, and what came of them."""

import json
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from .lab import SCRIPT
from .waiting import wait_for


@dataclass(frozen=True, repr=False)
class Result:
    command: str
    code: int
    """Negative when a signal killed the command."""
    stdout: str
    stderr: str
    seconds: float

    @property
    def output(self) -> str:
        return self.stdout + self.stderr

    def json(self) -> Any:
        return json.loads(self.stdout)

    def expect(self, code: int = 0) -> Self:
        if self.code != code:
            raise AssertionError(f"expected exit {code}\n{self}")
        return self

    def __repr__(self) -> str:
        return f"{self.command}: exit {self.code} after {self.seconds:.1f} s\n{self.output}"


def _contents(file: IO[bytes]) -> str:
    # pread leaves alone the offset that the command shares.
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="surrogateescape")


class Background:
    """A running command. Its output goes to files, so a child that outlives it blocks nothing."""

    def __init__(self, master: int | None, argv: Sequence[str], stdin: str | bytes = b"") -> None:
        """With no master, it runs on the host."""
        self.command = f"m{master}: {shlex.join(argv)}" if master else shlex.join(argv)
        self._on_host = not master
        entry = [str(SCRIPT), "on", str(master)] if master else []
        self._stdout, self._stderr = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._started = time.monotonic()
        with tempfile.TemporaryFile() as source:
            source.write(stdin if isinstance(stdin, bytes) else stdin.encode(errors="surrogateescape"))
            source.seek(0)
            self._nsenter = subprocess.Popen([*entry, *argv], stdin=source, stdout=self._stdout, stderr=self._stderr)

    def __del__(self) -> None:
        self._stdout.close()
        self._stderr.close()

    @property
    def running(self) -> bool:
        return self._nsenter.poll() is None

    @property
    def stdout(self) -> str:
        return _contents(self._stdout)

    @property
    def stderr(self) -> str:
        return _contents(self._stderr)

    @property
    def output(self) -> str:
        return self.stdout + self.stderr

    @property
    def pid(self) -> int:
        """The command's id inside the master."""
        return self._ids()[-1]

    def _ids(self) -> list[int]:
        """Its ids from the host's namespace inwards."""
        if self._on_host:
            return [self._nsenter.pid]

        def find() -> list[int] | None:
            listing = subprocess.run(["pgrep", "-P", str(self._nsenter.pid)], capture_output=True, check=False)
            for child in listing.stdout.decode().split():
                with suppress(OSError):
                    line = Path(f"/proc/{child}/status").read_text().partition("NSpid:")[2].partition("\n")[0]
                    # Before it becomes nsenter, the script has children of its own on the host.
                    if len(ids := line.split()) > 1:
                        return [int(pid) for pid in ids]
            return None

        return wait_for(find, 5, f"the process of {self.command}", interval=0.02)

    def signal(self, number: int) -> None:
        os.kill(self._ids()[0], number)
        if number == signal.SIGCONT:  # nsenter stops itself when its child stops
            self._nsenter.send_signal(number)

    def kill(self) -> None:
        if self.running:
            with suppress(AssertionError, ProcessLookupError):
                self.signal(signal.SIGKILL)
            self._nsenter.send_signal(signal.SIGCONT)
            self._nsenter.wait(30)

    def wait_for_output(self, text: str, deadline: float = 120) -> None:
        with suppress(AssertionError):
            wait_for(lambda: text in self.output or not self.running, deadline, text, interval=0.05)
        if text not in self.output:
            raise AssertionError(f"{self} has not printed {text!r}:\n{self.output}")

    def wait(self, deadline: float = 600) -> Result:
        try:
            code = self._nsenter.wait(deadline)
        except subprocess.TimeoutExpired:
            self.kill()
            raise AssertionError(f"still running after {deadline:g} s: {self.command}\n{self.output}") from None
        return Result(self.command, code, self.stdout, self.stderr, time.monotonic() - self._started)

    def __repr__(self) -> str:
        return self.command
