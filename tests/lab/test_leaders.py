"""A controller-manager or scheduler is proven as the leader, since some flags kill only that."""

import pytest

from harness import CONTROLLER_MANAGER, PLATFORM9, QUICK_1_34, SCHEDULER, Observer, wait_for
from harness.changes import configuration, harmless, lock, replaced, written

pytestmark = pytest.mark.usefixtures("agents")
JSON = ("--yes", "-o", "json")


def lease(master, component=CONTROLLER_MANAGER):
    return master.kubectl_json("-n", "kube-system", "get", "lease", component)["spec"]


def steady_leader(cluster, component=CONTROLLER_MANAGER):
    """The master whose copy has renewed the lease three times running."""
    renewals = {}

    def holder():
        spec = lease(cluster.m1, component)
        times = renewals.setdefault(spec["holderIdentity"], set())
        times.add(spec["renewTime"])
        return len(times) > 3 and spec["holderIdentity"]

    host = wait_for(holder, 120, f"a steady {component}", interval=1).split("_")[0]
    return next(master for master in cluster if master.name == host)


def killer(**conditions):
    """The range is never the same twice, since the cluster remembers a change that has failed."""
    number = int(harmless().value)
    flags = {"allocate-node-cidrs": True, "cluster-cidr": f"10.{number // 256 % 256}.{number % 256}.0/33"}
    return written("kills-leaders", {"component": CONTROLLER_MANAGER, "flags": {"set": flags}, **conditions})


def runs_of(master, rollout):
    return [run for run in master.quorate("history", "-o", "json").json()["runs"] if run["rollout"] == rollout["id"]]


@pytest.mark.on(QUICK_1_34)
@pytest.mark.parametrize("steering", [(), ("--canary",)])
def test_a_flag_that_kills_the_leader_never_reaches_the_last_master_or_a_canarys_pause(cluster, steering):
    m1, change, before = cluster.m1, killer(), [configuration(master) for master in cluster]
    steady_leader(cluster)
    report = m1.quorate("rollout", "-f", "-", *JSON, *steering, stdin=change).expect(5).json()

    assert report["state"] == "rolled-back" and "/33" in report["failure"]
    reached = [master for master in cluster if any(run["action"] == "apply" for run in runs_of(master, report))]
    assert 1 <= len(reached) <= (1 if steering else 2)
    steady_leader(cluster)
    assert [configuration(master) for master in cluster] == before
    assert "--retry" in m1.quorate("rollout", "-f", "-", "--yes", stdin=change).expect(3).stderr


@pytest.mark.on(QUICK_1_34)
@pytest.mark.parametrize("command", ["apply", "rollout"])
def test_standbys_give_up_a_change_that_a_later_command_finds_to_kill_the_leader(cluster, command):
    leader, change, before = steady_leader(cluster), killer(), {master: configuration(master) for master in cluster}
    attended, other = (master for master in cluster if master != leader)
    for standby in (attended, other):
        standby.quorate("apply", "-f", "-", "--yes", stdin=change).expect(0)
    if command == "apply":
        other.sh("systemctl stop quorate").expect()
    error = leader.quorate(command, "-f", "-", *JSON, stdin=change).expect(5).json()["error"]

    assert "kills kube-controller-manager once it leads" in error
    if command == "apply":
        assert f"{other} has it too, and no agent: run `quorate revert kills-leaders` there" in error
        assert "/33" in configuration(other)["bytes"]
        other.quorate("revert", "kills-leaders", "--yes").expect(0)
    wait_for(lambda: all(configuration(m) == before[m] for m in cluster), 240, "the standbys to give it up", interval=2)
    wait_for(lambda: lock(leader)["state"] == "free", 120, "the last revert to end", interval=2)
    assert attended.quorate("history", "-o", "json").json()["runs"][-1]["user"] == "agent:recall"
    steady_leader(cluster)


@pytest.mark.on(QUICK_1_34, PLATFORM9)
def test_unchanged_leaders_hand_over_until_the_canary_leads(cluster):
    m1, first = cluster.m1, steady_leader(cluster, SCHEDULER)
    # No manifest changes, so no lease is passed on in a restart, and a standby is the canary.
    change = written("restart", {"component": SCHEDULER, "restart": True})
    with Observer(cluster, [SCHEDULER]) as seen:
        report = m1.quorate("rollout", "-f", "-", *JSON, "--canary", stdin=change).expect(0).json()

    (canary,) = (master["node"] for master in report["masters"] if master["state"] == "changed")
    assert report["state"] == "paused" and lease(m1, SCHEDULER)["holderIdentity"].startswith(f"{canary}_")
    assert {run["change"] for run in runs_of(first, report)} == {"leader-hand-over"}
    assert not seen.overlaps([SCHEDULER], restarts_only=True)
    assert m1.quorate("rollout", "abort", *JSON).expect(0).json()["state"] == "aborted"


@pytest.mark.on(QUICK_1_34)
def test_a_leader_that_a_condition_exempts_does_not_vouch_for_the_change(cluster):
    leader, before = steady_leader(cluster), [configuration(master) for master in cluster]
    with replaced(leader, "/etc/exempt", ""):
        change = killer(unless=[{"file": "/etc/exempt"}])
        report = leader.quorate("rollout", "-f", "-", *JSON, stdin=change).expect(5).json()

    assert "/33" in report["failure"]
    assert {run["change"] for run in runs_of(leader, report)} == {"leader-hand-over"}
    steady_leader(cluster)
    assert [configuration(master) for master in cluster] == before


@pytest.mark.on(QUICK_1_34)
def test_a_change_that_would_make_two_leaders_is_refused(cluster):
    for flag in ("leader-elect=false", "leader-elect-resource-name=another"):
        change = ("--component", SCHEDULER, "--set-flag", flag)
        refusal = cluster.m1.quorate("rollout", *change, "--dry-run", "-o", "json").expect(3).json()
        assert "be leader at the same time as another master's copy" in refusal["failure"]
    accepted = cluster.m1.quorate("apply", *change, "--dry-run", "--accept", "leader-election").expect(0)
    assert "(accepted)" in accepted.output
