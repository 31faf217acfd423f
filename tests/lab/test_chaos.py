"""Seeded rollouts, each with one fault on the master whose turn it is, under an independent observer."""

import time
from collections import Counter

import pytest

from harness import APISERVER, ETCD, PLATFORM9, QUICK_1_34, SCHEDULER, Observer, agent, campaign, faults, wait_for
from harness.changes import CONFIG, configuration, harmless, has_only, lock
from harness.probe import is_healthy
from harness.writer import Writer

ENDED = ("done", "rolled-back", "refused", "aborted")


@pytest.mark.on(QUICK_1_34, PLATFORM9, repeat=[PLATFORM9])
@pytest.mark.usefixtures("agents")
def test_no_fault_costs_quorum_or_a_write_or_leaves_a_master_broken_in_silence(cluster):
    dice = campaign.dice(cluster.kind)
    rounds, possible, deck, tally, writes = campaign.rounds(2), faults.possible(cluster), [], Counter(), 0
    if rounds < len(possible):  # or else every round might roll back
        possible = [fault for fault in possible if fault not in faults.MAY_STOP_A_ROLLOUT]
    for master in cluster:
        master.write(CONFIG, "timeouts: {settle: 2s, restart: 90s, kubelet: 15s}\n")
    for number in range(rounds):
        deck = deck or dice.sample(possible, k=len(possible))
        slow = [APISERVER] if cluster.is_platform9 else [APISERVER, ETCD]
        fault, change = deck.pop(), harmless(dice.choice([SCHEDULER] * 6 + slow))
        turn, delay, length = dice.randrange(3), dice.uniform(0, 25 if cluster.is_platform9 else 6), dice.uniform(3, 25)
        delay = 0 if fault in faults.EARLY else delay
        print(f"==== round {number}: {fault.__name__}, {change.component}, turn {turn}, after {delay:.1f} s")
        old = {master: configuration(master, change.component) for master in cluster}

        with Observer(cluster) as seen, Writer(cluster) as writer:
            victim, healed = play(cluster, change, fault, turn, delay, length)
            report = await_state(faults.other(cluster, victim), (*ENDED, "halted"))
            if halted := report["state"] == "halted":
                report = repair(cluster, change, report)
        print(f"==== round {number}: {'halted, then ' * halted}{report['state']}, {len(writer.acknowledged)} writes")
        tally[fault.__name__, halted, report["state"]] += 1
        writes += len(writer.acknowledged)

        assert fault in faults.MAY_STOP_A_ROLLOUT or (halted, report["state"]) == (False, "done"), report
        for loss in seen.quorum_losses():
            assert fault is faults.partition and is_rejoining(seen, victim, loss, healed), loss
        assert lock(cluster.m1)["state"] == "free"
        cluster.wait_healthy()
        assert writer.acknowledged and writer.acknowledged <= writer.collect()
        if fault is faults.hand_edit:
            old[victim]["bytes"] += faults.BY_HAND
        for master in cluster:
            now = configuration(master, change.component)
            assert has_only(change, old[master], now) if report["state"] == "done" else now == old[master]
    for master in cluster:
        master.run("rm", CONFIG).expect()
    print(f"{writes} writes; rounds by fault, halt and end: {sorted(tally.items())}")


def play(cluster, change, fault, turn, delay, length):
    agent.wait_for_agents(cluster.m1, 3)
    command = cluster.m1.start_quorate("rollout", *change, "--yes")
    wait_for(lambda: command.stderr.count(": changed") >= turn or not command.running, 900, f"turn {turn}")

    def changing():
        holder = lock(cluster.m1).get("holder")
        return holder and "leader-hand-over" not in holder["change"] and holder["node"]

    name = wait_for(changing, 120, "a master to take the lock for the change")
    victim = next(master for master in cluster if master.name == name)
    # These two set when the fault comes and goes. Nothing is waited for.
    time.sleep(delay)
    with fault(cluster, victim):
        time.sleep(length)
    return victim, time.time()


def is_rejoining(seen, victim, loss, healed):
    """etcd 3.4 has no pre-vote, so a member that comes back from a partition deposes the leader for some elections.

    quorate could only cost quorum by stopping another member, and then this is no excuse.
    """
    others = [s for s in seen.samples(components=[ETCD]) if s.master != victim.name]
    processes = {(s.master, s.pid) for s in others if loss.start - 5 <= s.time <= loss.end + 5}
    kept_running = len(processes) == 2 and all(pid for _, pid in processes)
    return kept_running and healed - 1 <= loss.start and loss.end <= healed + 10


def await_state(master, states):
    return wait_for(lambda: (now := agent.rollout(master))["state"] in states and now, 900, str(states), interval=2)


def repair(cluster, change, report):
    """What a person does on being called. Only the lock's holder may be broken."""
    stuck = [row["node"] for row in report["masters"] if row["state"] == "needs-person"]
    cluster.m1.quorate("rollout", "status", "--follow").expect(6)
    for master in sorted(cluster, key=lambda master: master.name in stuck):
        if master.name in stuck:
            assert lock(cluster.m1)["holder"]["node"] == master.name
            if master.quorate("recover", "--yes").code == 6:
                master.quorate("recover", "--finish", "--yes").expect(0)
        else:
            wait_for(lambda m=master: is_healthy(m, change.component), 60, f"{master}, which needs nobody")
    if not stuck:
        cluster.m1.quorate("rollout", "abort", "--yes").expect(0)
    return await_state(cluster.m1, ENDED)
