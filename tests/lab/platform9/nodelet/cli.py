"""`nodeletd phases ...`, with the real one's output and misleading exit codes."""

import argparse
import io
import signal
import sys
import time

from . import daemon, phases
from .host import has_fault, is_active, record, run
from .phases import PHASES


def table(status: str, rows: int = len(PHASES)) -> None:
    print(f"{'INDEX NUMBER':14}{'FILE':46}{'NAME':9}PHASE STATUS")
    for index, phase in enumerate(PHASES):
        cell = status if index < rows else "failed" if index == rows else ""
        print(f"{index + 1:<14}{phase.name:46}{cell}")


def status() -> int:
    failed = phases.check()
    table("running", PHASES.index(failed) if failed else len(PHASES))
    print(f"Platform9 Kubernetes stack is {'not ' if failed else ''}running")
    return 1 if failed else 0


def restart(*, regen_certs: bool) -> int:
    if has_fault("lie"):
        table("running")
        return 0
    if has_fault("hang"):
        record("hanging")
        run("sleep", "infinity")
    if phases.stop(PHASES if regen_certs else PHASES[1:]):
        record("torn-down")
    else:
        record("stop-failed")
        print("Failed to cleanly stop pf9 kube", end="")
    if has_fault("pause"):
        record("paused")
        while has_fault("pause"):
            time.sleep(0.1)
    if failed := phases.start():
        print(f"Error starting phase: failed to start phase: {failed.name} with exit code: 1")
        print("Usage:\n  nodeletd phases restart [flags]")
        return 1
    table("running")
    return 0


def perform(options: argparse.Namespace) -> int:
    if options.verb == "list":
        table("")
        return 0
    if options.verb == "status":
        return status()
    if is_active("pf9-hostagent") or is_active("pf9-nodeletd"):
        record("refused", verb=options.verb)
        print("cannot run this command while hostagent and/or nodeletd is running")
        return 1
    record(options.verb)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    if options.verb == "restart":
        return restart(regen_certs=options.regen_certs)
    # Plain start and stop drop their errors.
    if options.verb == "stop":
        phases.stop(force=options.force)
        table("stopped")
    elif not phases.start():
        table("running")
    return 0


def main(argv: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    if not argv:
        daemon.serve()
    parser = argparse.ArgumentParser(prog="nodeletd")
    parser.add_argument("command", choices=["phases"])
    parser.add_argument("verb", choices=["list", "status", "start", "stop", "restart"])
    parser.add_argument("-v", "--verbose", action="store_true")
    parser.add_argument("--force", action="store_true")
    parser.add_argument("--regen-certs", action="store_true")
    options = parser.parse_args(argv)
    if options.verb in ("list", "status"):
        record(options.verb)
    code = perform(options)
    record("exit", verb=options.verb, code=code)
    return code
