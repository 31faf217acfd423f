"""The reconcile loop, which is the only writer of the status file."""

import json
import time
from pathlib import Path
from typing import NoReturn

from . import phases
from .host import FAULTS, has_fault, record, settings
from .phases import PHASES, Phase

STATUS = Path("/var/opt/pf9/kube_status")
PERIOD = 3
# Not shortened with the period: a test that cuts the network should not set off a repair at once.
PATIENCE = 60


class Status:
    def __init__(self) -> None:
        try:
            self.fields: dict[str, object] = json.loads(STATUS.read_text())
        except (OSError, ValueError):
            self.fields = {}

    def write(self, **fields: object) -> None:
        self.fields.update(fields)
        STATUS.write_text(json.dumps(self.fields, indent=2) + "\n")


def check(status: Status) -> Phase | None:
    failed = phases.check(
        lambda phase: status.write(current_status_check=phase.name, status_check_timestamp=int(time.time()))
    )
    status.write(current_status_check="")
    if failed:
        status.write(last_failed_status_check=failed.name, last_failed_status_time=int(time.time()))
    return failed


def restart_from(index: int, status: Status) -> None:
    """Stops back to a phase, which for the first means deleting the certificates, and starts until it works."""
    status.write(pf9_kube_node_state="converging", pf9_kube_service_state="false", pf9_kube_start_attempt=1)
    phases.stop(PHASES[index:], force=True)
    attempt = 1
    while failed := phases.start(PHASES[index:], lambda phase: status.write(current_task=phase.name)):
        attempt += 1
        status.write(pf9_kube_node_state="retrying", pf9_kube_start_attempt=attempt, last_failed_task=failed.name)
        time.sleep(PERIOD)
    status.write(current_task="", last_failed_task="", pf9_kube_start_attempt=0)
    record("recovered")


def reason_to_recover(status: Status, identity: dict[str, str]) -> str | None:
    if has_fault("second-restart"):
        (FAULTS / "second-restart").unlink()
        return "the second-restart fault"
    if any(status.fields.get(name) != value for name, value in identity.items()):
        return "the status file lacks this cluster's id and role"
    failed = check(status)
    return f"check failed: {failed.name}" if failed else None


def serve() -> NoReturn:
    record("daemon-start")
    env, status, names = settings(), Status(), [phase.name for phase in PHASES]
    identity = {"pf9_cluster_id": env["CLUSTER_ID"], "pf9_cluster_role": env["ROLE"]}
    reason = reason_to_recover(status, identity)
    # A fresh daemon assumes that the service is down, while the node state keeps its old value.
    status.write(**identity, pf9_kube_service_state="false", all_tasks=names, all_status_checks=names)
    if reason:
        record("full-recovery", reason=reason)
        restart_from(0, status)
    last_good = time.monotonic()
    while True:
        failed = check(status)
        if not failed:
            status.write(pf9_kube_node_state="ok", pf9_kube_service_state="true", completed_tasks=names)
            last_good = time.monotonic()
        elif time.monotonic() - last_good > PATIENCE:
            record("repair", reason=f"check failed: {failed.name}")
            restart_from(PHASES.index(failed), status)
            last_good = time.monotonic()
        time.sleep(PERIOD)
