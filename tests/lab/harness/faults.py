"""What chaos does to the master whose turn it is. Each lasts for the length of its block."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from .changes import lock
from .cluster import Cluster
from .master import COMPONENTS, ETCD, Master
from .waiting import wait_for

BY_HAND = "# by hand\n"

Fault = Callable[[Cluster, Master], AbstractContextManager[None]]


def other(cluster: Cluster, victim: Master) -> Master:
    return next(master for master in cluster if master is not victim)


@contextmanager
def stopped(master: Master, unit: str) -> Iterator[None]:
    master.run("systemctl", "kill", "--kill-whom=main", "-s", "STOP", unit).expect()
    yield
    # It may have been restarted meanwhile.
    master.run("systemctl", "kill", "--kill-whom=main", "-s", "CONT", unit)


@contextmanager
def killed_agent(_: Cluster, victim: Master) -> Iterator[None]:
    victim.run("systemctl", "kill", "-s", "KILL", "quorate").expect()
    yield


def paused_agent(_: Cluster, victim: Master) -> AbstractContextManager[None]:
    return stopped(victim, "quorate")


def stuck_kubelet(_: Cluster, victim: Master) -> AbstractContextManager[None]:
    return stopped(victim, "kubelet")


@contextmanager
def power_cut(_: Cluster, victim: Master) -> Iterator[None]:
    victim.power_off()
    yield
    victim.boot()


@contextmanager
def partition(_: Cluster, victim: Master) -> Iterator[None]:
    victim.cut()
    yield
    victim.heal()


@contextmanager
def election_and_compaction(cluster: Cluster, victim: Master) -> Iterator[None]:
    others = [master for master in cluster if master is not victim]
    states = {
        master: master.etcdctl("endpoint", "status", "-w", "json").expect().json()[0]["Status"] for master in others
    }
    leader = next((master for master, state in states.items() if state["leader"] == state["header"]["member_id"]), None)
    heir = next(state["header"] for master, state in states.items() if master is not leader)
    # The victim may be the leader, and may be down.
    (leader or victim).etcdctl("move-leader", f"{heir['member_id']:x}")
    others[0].etcdctl("compact", str(heir["revision"]))
    yield


@contextmanager
def bus_restart(_: Cluster, victim: Master) -> Iterator[None]:
    victim.run("systemctl", "restart", "dbus").expect()
    yield


def hand_edited(master: Master) -> set[str]:
    return {master.manifest_path(name) for name in COMPONENTS if name != ETCD or not master.is_platform9}


@contextmanager
def hand_edit(_: Cluster, victim: Master) -> Iterator[None]:
    def append(path: str) -> bool:
        """Like an editor, it does not make a file that is not there."""
        return victim.run("dd", f"of={path}", "oflag=append", "conv=nocreat,notrunc", stdin=BY_HAND).code == 0

    for path in hand_edited(victim):
        wait_for(partial(append, path), 30, path)
    yield


@contextmanager
def forced_release(cluster: Cluster, victim: Master) -> Iterator[None]:
    with stopped(victim, "quorate"):
        friend = other(cluster, victim)
        friend.quorate("lock", "release", "--force", "--reason", "chaos", "--yes").expect()
        assert lock(friend)["countedDown"]
        yield


@contextmanager
def nodeletd(victim: Master, habit: str) -> Iterator[None]:
    before = len(victim.events("restart"))
    victim.set_fault(habit)
    wait_for(lambda: len(victim.events("restart")) > before, 120, "the restart")
    yield
    victim.clear_fault(habit)


def hung_nodeletd(_: Cluster, victim: Master) -> AbstractContextManager[None]:
    return nodeletd(victim, "hang")


def lying_nodeletd(_: Cluster, victim: Master) -> AbstractContextManager[None]:
    return nodeletd(victim, "lie")


# These act on a restart as it begins.
EARLY = (hung_nodeletd, lying_nodeletd)
# After these a rollout may rightly turn round or call a person. It must get past any other by itself.
MAY_STOP_A_ROLLOUT = (hung_nodeletd, lying_nodeletd, hand_edit, forced_release, partition)


def possible(cluster: Cluster) -> list[Fault]:
    own: list[Fault] = [hung_nodeletd, lying_nodeletd] if cluster.is_platform9 else [stuck_kubelet]
    anywhere: list[Fault] = [killed_agent, paused_agent, power_cut, partition, election_and_compaction, bus_restart]
    return [*anywhere, hand_edit, forced_release, *own]
