"""A run that is killed, or loses its disk, at each point. strace does it, so the binary has no hooks."""

from collections import Counter
from pathlib import PurePosixPath

import pytest

from harness import PLATFORM9, QUICK_1_34, SCHEDULER, campaign, wait_for
from harness.changes import CONFIG, configuration, fatal, harmless, has_only, lock, written

# A record is written by the first, and synced by the second. A file changes at the next two, and is then synced.
# Every effect through etcd or systemd lies between two records.
KILLS = ("pwrite64", "fdatasync", "rename", "unlink", "fsync")
DISK_FAULTS = {"pwrite64": "ENOSPC", "rename": "EROFS"}
TEAR = "truncate -s -7 $(ls -t /var/lib/quorate/runs/*/journal.jsonl | head -1)"


def traced(master, injection, *args, only=None):
    calls = ",".join({*KILLS, *DISK_FAULTS})
    options = ("-qq", "-o", "/run/trace", "-e", f"trace={calls}", *(("-e", f"inject={injection}") if injection else ()))
    result = master.start("strace", *options, *(("-P", only) if only else ()), "quorate", *args, "--yes").wait()
    print(result)
    return result.code


@pytest.mark.on(QUICK_1_34, PLATFORM9, core=[QUICK_1_34], repeat=[PLATFORM9])
@pytest.mark.parametrize("make", [harmless, fatal])
def test_a_run_that_is_cut_at_any_point_ends_wholly_old_or_wholly_new(cluster, make):
    m2, dice = cluster.m2, campaign.dice(make.__name__)
    # Each rollback returns to the same pod, for which the kubelet backs off longer every time.
    m2.write(CONFIG, f"timeouts: {{settle: 2s, kubelet: {6 if make is fatal else 90}s}}\n")
    assert traced(m2, None, "apply", *make(SCHEDULER)) == (0 if make is harmless else 5)
    counts = Counter(line.partition("(")[0] for line in m2.read("/run/trace").splitlines())
    points = [f"{call}:signal=KILL:when={n + 1}" for call in KILLS for n in range(counts[call])]
    points += [
        f"{call}:error={error}:when={n + 1}+" for call, error in DISK_FAULTS.items() for n in range(counts[call])
    ]
    assert counts["fdatasync"] > 20 and counts["rename"] > 2
    dice.shuffle(points)

    wanted, hits = min(campaign.rounds(2), len(points)), 0
    for point in points:
        hits += hits < wanted and survives(cluster, m2, make, point, dice)
    m2.run("rm", CONFIG).expect()
    print(f"{hits} faults struck, of {len(points)} points")
    # A run may make a few calls fewer than the one that was counted.
    assert hits >= wanted * 0.9


@pytest.mark.on(QUICK_1_34, PLATFORM9, core=[QUICK_1_34])
def test_a_rollback_leaves_nothing_of_a_file_that_was_half_written(cluster):
    m2, folder = cluster.m2, "/etc/kubernetes/half"
    edit = {
        "component": SCHEDULER,
        "files": [{"path": f"{folder}/key", "secret": True, "content": "hunter2"}],
        "volumes": [{"name": "half", "hostPath": folder}],
    }
    m2.write("/run/half.json", written("half", edit))
    old = configuration(m2, SCHEDULER)
    holds = [f"/etc/systemd/system/{unit}.service.d/50-quorate-hold.conf" for unit in old["agents"]]
    for path in map(PurePosixPath, [*holds, f"{folder}/key", m2.manifest_path(SCHEDULER)]):
        draft = str(path.with_name(f".{path.name}.quorate"))
        traced(m2, "rename:signal=KILL", "apply", "-f", "/run/half.json", only=draft)
        assert m2.exists(draft)
        m2.quorate("recover", "--undo", "--yes").expect(0)
        assert configuration(m2, SCHEDULER) == old
        assert not m2.exists(folder)


def survives(cluster, master, make, point, dice):
    """Whether the fault struck."""
    change, old = make(SCHEDULER), configuration(master, SCHEDULER)

    def assert_whole(code):
        now = configuration(master, SCHEDULER)
        is_new = make is harmless and has_only(change, old, now)
        assert now == old or is_new
        assert code != 5 or now == old
        wait_for(lambda: next(cluster.problems(), None) is None, 10, "health, which the run has just proven")
        return is_new

    print(f"==== {point}")
    code = traced(master, point, "apply", *change)
    trace = master.read("/run/trace")
    killed, hit = "killed by SIGKILL" in trace, "killed by SIGKILL" in trace or "INJECTED" in trace
    if lock(cluster.m1)["state"] == "free":
        assert assert_whole(code) or code != 0
    else:
        assert killed or code == 6
    # Until it is synced, a power cut can leave any part of a record.
    if hit and point.startswith("fdatasync") and dice.random() < 0.5:
        master.sh(TEAR).expect()
    if dice.random() < 0.5:
        traced(master, f"{dice.choice(KILLS[:2])}:signal=KILL:when={dice.randint(1, 12)}", "recover")
    code = master.quorate("recover", "--yes").code
    assert code in (0, 5)
    assert_whole(code)
    assert lock(cluster.m1)["state"] == "free"
    assert master.quorate("status", "-o", "json").expect().json()["openRun"] is None
    return hit
