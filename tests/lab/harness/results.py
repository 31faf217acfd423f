"""What came of each case of one command, kept so that the command can go on where it was interrupted."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Result:
    case: str
    passed: bool
    inputs: str
    """The digest of the binary and the tests."""
    started: float
    seconds: float


class Results:
    """A line of JSON for each case that ran. Several labs may append at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(exist_ok=True)
        path.touch()

    def add(self, result: Result) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(asdict(result)) + "\n")

    def clear(self) -> None:
        self.path.write_text("")

    def passes(self, inputs: str | None) -> dict[str, Result]:
        """The cases whose last result is a pass with these inputs, or with any."""
        last = {result.case: result for result in (Result(**json.loads(line)) for line in self._lines())}
        return {case: result for case, result in last.items() if result.passed and inputs in (None, result.inputs)}

    def _lines(self) -> list[str]:
        # Whatever follows the last newline is still being written.
        return self.path.read_text().split("\n")[:-1]


def wall_time(results: Iterable[Result]) -> float:
    """For how long at least one of them was running."""
    total = covered = 0.0
    for result in sorted(results, key=lambda result: result.started):
        end = result.started + result.seconds
        total += max(0, end - max(covered, result.started))
        covered = max(covered, end)
    return total


def digest(paths: Iterable[Path]) -> str:
    """Of the contents of these files, and of all the files in these folders."""
    files = (file for path in paths for file in sorted([path, *path.rglob("*")]) if file.is_file())
    sums = (hashlib.sha256(file.read_bytes()).digest() for file in files if "__pycache__" not in file.parts)
    return hashlib.sha256(b"".join(sums)).hexdigest()
