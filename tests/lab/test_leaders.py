"""A controller-manager or scheduler is proven as the leader, since some flags kill only that."""

import pytest

from harness import CONTROLLER_MANAGER, PLATFORM9, QUICK_1_34, SCHEDULER, Observer, wait_for
from harness.changes import harmless, written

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


@pytest.mark.on(QUICK_1_34, PLATFORM9, repeat=[PLATFORM9])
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
def test_a_change_that_would_make_two_leaders_is_refused(cluster):
    for flag in ("leader-elect=false", "leader-elect-resource-name=another"):
        change = ("--component", SCHEDULER, "--set-flag", flag)
        refusal = cluster.m1.quorate("rollout", *change, "--dry-run", "-o", "json").expect(3).json()
        assert "be leader at the same time as another master's copy" in refusal["failure"]
    accepted = cluster.m1.quorate("apply", *change, "--dry-run", "--accept", "leader-election").expect(0)
    assert "(accepted)" in accepted.output
