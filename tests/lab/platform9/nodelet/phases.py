"""The phases, and the chains that start, stop and check them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import certs, node, services
from .host import PhaseError, has_fault, is_active, settings, wait_for
from .render import render


@dataclass(frozen=True)
class Phase:
    name: str
    start: Callable[[], None] = lambda: None
    stop: Callable[[], None] = lambda: None
    check: Callable[[], bool] = lambda: True


def generate_certs() -> None:
    swaps = Path("/proc/swaps")
    if swaps.exists() and swaps.read_text().splitlines()[1:] and settings().get("ALLOW_SWAP") != "true":
        raise PhaseError("swap is enabled")
    certs.issue_all()


def prepare_configuration() -> None:
    env = settings()
    certs.write_kubeconfigs(env["K8S_API_PORT"])
    render(env)


def start_etcd() -> None:
    if has_fault("fail-start"):
        raise PhaseError("the fail-start fault is on")
    services.start_etcd()


def wait_for_services() -> None:
    node.wait_for_api()
    wait_for(lambda: services.answers("http://127.0.0.1:10248/healthz"), 60, "the kubelet")


def drain() -> None:
    if has_fault("fail-stop"):
        raise PhaseError("the fail-stop fault is on")
    node.drain()


# As in the real list, nothing checks etcd, the controller-manager or the scheduler.
PHASES = (
    Phase("Generate certs / Send signing request to CA", generate_certs, certs.delete_all, certs.DONE.exists),
    Phase("Prepare configuration", prepare_configuration),
    Phase("Start Container Runtime", services.start_runtime, services.stop_runtime, lambda: is_active("docker")),
    Phase("Configure etcd", services.configure_etcd),
    Phase("Start etcd", start_etcd, services.stop_etcd),
    Phase(
        "Configure and start kubelet",
        services.start_kubelet,
        lambda: services.stop_unit("pf9-kubelet"),
        lambda: is_active("pf9-kubelet"),
    ),
    Phase("Wait for k8s services and network to be up", wait_for_services, check=node.api_healthy),
    Phase("Uncordon node", node.uncordon, check=node.note_cordon),
    Phase("Drain all pods (stop only operation)", stop=drain),
)


def attempt(verb: str, phase: Phase, action: Callable[[], None]) -> bool:
    print(f"{verb} phase: {phase.name}")
    try:
        action()
    except (PhaseError, OSError) as error:
        print(error)
        return False
    return True


def start(phases: Sequence[Phase] = PHASES, before: Callable[[Phase], None] = lambda _: None) -> Phase | None:
    """Returns the phase that failed."""
    for phase in phases:
        before(phase)
        if not attempt("Starting", phase, phase.start):
            return phase
    return None


def stop(phases: Sequence[Phase] = PHASES, *, force: bool = False) -> bool:
    """Without force, the first failure leaves the remaining phases running."""
    return all(attempt("Stopping", phase, phase.stop) or force for phase in reversed(phases))


def check(before: Callable[[Phase], None] = lambda _: None) -> Phase | None:
    """Returns the first phase that is not running."""
    for phase in PHASES:
        before(phase)
        if not phase.check():
            return phase
    return None
