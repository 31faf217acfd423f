"""Checks that the simulator catches bugs that are planted in a copy of the source.

They are all compiled in at once, and the variable PLANTED_BUG switches on one at a time.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]

# The file, the text that is right, and its replacement, in which BUG is true while the bug is on.
BUGS = {
    "the lock expires with its holder's lease": (
        "src/protocol/lock/mod.rs",
        "if cluster_state.lock != Lock::Free {",
        "let is_gone = matches!(&cluster_state.lock, Lock::Held(it) if !cluster_state.is_run_alive(&it.who.run));"
        "if cluster_state.lock != Lock::Free && !(BUG && is_gone) {",
    ),
    "the journal is not synced": (
        "src/journal/run.rs",
        "file.sync_data()",
        "if BUG { Ok(()) } else { file.sync_data() }",
    ),
    "a file is renamed before it is synced": ("src/host/files.rs", "file.sync()?;", "if !BUG { file.sync()?; }"),
    "quorum is not checked": ("src/checks/quorum.rs", "if left >= needed {", "if left >= needed || BUG {"),
    "a restarted component is not proven": (
        "src/engine/steps/verify.rs",
        "let Some(reason) = waiting.first() else {",
        "let Some(reason) = waiting.first().filter(|_| !BUG) else {",
    ),
    "a failed rollback releases the lock": (
        "src/protocol/lock/mod.rs",
        "writes.extend(self.update_step(cluster_state, step, true).into_iter().flatten());",
        "if BUG { return self.release(cluster_state, release_record); }"
        "writes.extend(self.update_step(cluster_state, step, true).into_iter().flatten());",
    ),
}


def plant(copy: Path) -> None:
    files = subprocess.run(["git", "ls-files"], cwd=SOURCE, capture_output=True, text=True, check=True).stdout
    for name in files.splitlines():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(SOURCE / name, copy / name, follow_symlinks=False)
    for bug, (name, right, wrong) in BUGS.items():
        text = (copy / name).read_text()
        if text.count(right) != 1:
            sys.exit(f"{name} does not have `{right}` exactly once")
        switch = f'std::env::var("PLANTED_BUG").is_ok_and(|bug| bug == "{bug}")'
        (copy / name).write_text(text.replace(right, wrong.replace("BUG", switch)))


def first_failure(copy: Path, bug: str, tests: str, failure: str) -> str | None:
    target = os.environ.get("CARGO_TARGET_DIR") or SOURCE / "target"
    settings = {"PLANTED_BUG": bug, "SIM_SEEDS": "0..1000", "CARGO_TARGET_DIR": str(Path(target).resolve())}
    command = ["cargo", "test", "--locked", "--lib", "--profile", "sim", tests]
    result = subprocess.run(command, cwd=copy, env=os.environ | settings, capture_output=True, text=True, check=False)
    found = re.search(failure, result.stdout + result.stderr)
    if result.returncode and not found:
        sys.exit(result.stderr)
    return found[1] if found else None


def catch(copy: Path, bug: str) -> str | None:
    """The first seed that fails and the rule that it breaks, or else a scenario that fails."""
    seed = first_failure(copy, bug, "random_runs", r"FAILED (seed .*)")
    return seed or first_failure(copy, bug, "scenarios", r"(scenarios::\S+) \.\.\. FAILED")


def main() -> None:
    missed = 0
    with tempfile.TemporaryDirectory() as copy:
        plant(Path(copy))
        for bug in BUGS:
            caught = catch(Path(copy), bug)
            missed += not caught
            print(f"| {bug} | {caught or 'NOT CAUGHT'} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
