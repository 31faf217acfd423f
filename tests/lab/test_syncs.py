"""The lab's power cuts lose no unsynced write, so the system calls are the evidence."""

import re
from pathlib import PurePosixPath

import pytest

from harness import QUICK_1_34, SCHEDULER
from harness.changes import written

FOLDER = "/etc/kubernetes/synced"


def successful_calls(master, *args, stdin=""):
    """Each as its name and its paths. The journal alone is synced with fdatasync."""
    options = ("-qqyz", "-o", "/run/trace", "-e", "signal=none", "-e", "trace=fsync,fdatasync,rename,mkdir,unlink")
    master.run("strace", *options, "quorate", *args, "--yes", stdin=stdin).expect(0)
    lines = master.read("/run/trace").splitlines()
    return [(line.partition("(")[0], *re.findall(r'["<](/[^">]*)', line)) for line in lines]


def synced_before_the_next_record(calls):
    end = next((index for index, call in enumerate(calls) if call[0] == "fdatasync"), len(calls))
    return [call[1] for call in calls[:end] if call[0] == "fsync"]


@pytest.mark.on(QUICK_1_34, core=[QUICK_1_34])
def test_a_file_is_on_disk_before_it_gets_its_name_and_the_name_before_the_run_goes_on(cluster):
    m1, obsolete = cluster.m1, "/etc/kubernetes/obsolete"
    m1.write(obsolete, "text")
    files = [{"path": f"{FOLDER}/new", "content": "text"}, {"path": obsolete, "absent": True}]
    change = written("synced", {"component": SCHEDULER, "env": {"SYNCED": "yes"}, "files": files})
    calls = successful_calls(m1, "apply", "-f", "-", stdin=change)

    assert sum(call[0] == "fdatasync" for call in calls) > 10
    checked = set()
    for index, (name, *paths) in enumerate(calls):
        is_draft = name == "rename" and paths[0].endswith(".quorate")
        if is_draft:
            assert calls[index - 1] == ("fsync", paths[0])
        if is_draft or (name in ("rename", "mkdir", "unlink") and paths[-1].startswith("/etc/kubernetes/")):
            assert str(PurePosixPath(paths[-1]).parent) in synced_before_the_next_record(calls[index:]), calls[index]
            checked.add(paths[-1])
    assert checked >= {FOLDER, f"{FOLDER}/new", obsolete, m1.manifest_path(SCHEDULER)}
    assert any(path.endswith(".before") for path in checked)
    m1.quorate("revert", "synced", "--yes").expect(0)
    m1.run("rm", obsolete).expect()
