"""Installing, upgrading and removing the packages on live masters."""

import json
import re
from pathlib import Path

import pytest

from harness import ONE_MASTER, PLATFORM9, QUICK_1_34, SCHEDULER, Workstation, agent, wait_for
from harness.changes import CONFIG, configuration, fatal, harmless, lock, replaced, written
from harness.package import DEB, RPM, purge

CONFFILE = "/etc/quorate/config.yaml"


def agent_pid(master):
    return int(master.run("systemctl", "show", "--value", "-p", "MainPID", "quorate").expect().stdout)


def outcomes(master):
    return [run["outcome"] for run in master.quorate("history", "-o", "json").expect().json()["runs"]]


def kubernetes_files(master):
    return master.sh("find /etc/kubernetes -type f | sort | xargs stat -c '%n %i %s %Y'").expect().stdout


@pytest.mark.on(QUICK_1_34)
@pytest.mark.parametrize("form", [pytest.param(DEB, marks=pytest.mark.core), RPM], ids=lambda form: form.name)
@pytest.mark.default_timeouts
def test_a_package_is_installed_and_then_upgraded_and_removed_in_the_middle_of_runs(cluster, form, binary, tmp_path):
    m3, first, second = cluster.m3, form.pack(binary, tmp_path), form.pack(binary, tmp_path, revision=2)
    purge(m3)
    before = kubernetes_files(m3), m3.pids()
    form.install(m3, first)
    assert m3.sh("systemctl is-active quorate; systemctl is-enabled quorate").stdout.split() == ["active", "enabled"]
    assert m3.run("systemd-analyze", "verify", "--man=no", "quorate.service").expect().output == ""
    assert (kubernetes_files(m3), m3.pids()) == before

    m3.sh(f"echo 'snapshots: 2' >>{CONFFILE}").expect()
    old, change = agent_pid(m3), harmless(SCHEDULER)
    run = m3.start_quorate("apply", *change, "--yes")
    run.wait_for_output("          prove kube-scheduler")
    form.install(m3, second)
    assert run.running and agent_pid(m3) == old
    run.wait().expect(0)
    wait_for(lambda: agent_pid(m3) not in (0, old) and m3.unit_state("quorate") == "active", 30, "the new agent")
    assert m3.run("readlink", f"/proc/{agent_pid(m3)}/exe").stdout == "/usr/bin/quorate\n"
    assert m3.read(CONFFILE).endswith("snapshots: 2\n") and change.runs_on(m3)

    run = m3.start_quorate("revert", m3.quorate("history", "-o", "json").json()["runs"][-1]["run"], "--yes")
    run.wait_for_output("          prove kube-scheduler")
    assert "another quorate command is at work" in form.remove(m3).wait().expect(0).output
    run.wait().expect(0)
    assert not m3.exists("/usr/bin/quorate") and m3.unit_state("quorate") == "inactive"
    assert lock(cluster.m1)["state"] == "free"

    form.install(m3, second)
    assert outcomes(m3) == ["applied"] * 2 and m3.unit_state("quorate") == "active"
    form.remove(m3).wait().expect(0)


@pytest.mark.on(ONE_MASTER)
def test_a_purge_takes_the_state_and_leaves_manifests_side_files_and_what_they_replaced(cluster):
    m1, path = cluster.m1, "/etc/kubernetes/outlives-quorate"
    m1.write(path, "a retired key")
    change = written("side", {"component": SCHEDULER, "files": [{"path": path, "content": "text"}]})
    m1.quorate("apply", "-f", "-", "--yes", "--allow-outage", stdin=change).expect(0)
    before = kubernetes_files(m1), m1.pids()
    purge(m1)
    assert (kubernetes_files(m1), m1.pids()) == before and m1.read(path) == "text"
    assert m1.sh("cat /var/backups/quorate/*/*-outlives-quorate.before").stdout == "a retired key"
    assert not m1.exists("/var/lib/quorate") and not m1.exists(CONFFILE)
    assert m1.sh("find /etc/systemd /lib/systemd /usr/share -name '*quorate*'").stdout == ""


@pytest.mark.on(QUICK_1_34)
@pytest.mark.usefixtures("agents")
def test_removal_is_refused_while_a_rollout_needs_the_master(cluster):
    m1, m2, _ = cluster
    with replaced(m1, CONFIG, "agent: {blocker: [/bin/false]}"):
        m1.start_quorate("rollout", *harmless(SCHEDULER), "--yes", "--between", "1h")
        wait_for(lambda: agent.rollout(m2)["state"] == "changing", 60, "the rollout")
        assert "rollout abort" in DEB.remove(m2).wait().expect(1).stderr
        assert m2.unit_state("quorate") == "active"
        m2.quorate("rollout", "abort", "--yes").expect(0)


@pytest.mark.on(PLATFORM9)
def test_removal_strands_neither_the_lock_nor_the_host_agents(cluster):
    m2 = cluster.m2
    before = configuration(m2)
    m2.set_fault("fail-start")
    m2.quorate("apply", *fatal(SCHEDULER), "--yes").expect(6)
    assert "quorate recover" in DEB.remove(m2).wait().expect(1).stderr
    assert lock(cluster.m1)["holder"]["needsPerson"] and m2.exists("/usr/bin/quorate")

    m2.clear_fault("fail-start")
    recovery = m2.start_quorate("recover", "--yes")
    recovery.wait_for_output("phases restart")
    recovery.kill()
    DEB.remove(m2).wait().expect(0)
    assert lock(cluster.m1)["state"] == "free" and configuration(m2) == before


def blocks(page):
    """A page's shell commands, as written."""
    return re.findall(r"^```sh\n(.*?)^```", Path(page).read_text(), flags=re.M | re.S)


@pytest.mark.on(QUICK_1_34, PLATFORM9)
@pytest.mark.default_timeouts
def test_the_quick_start_works_as_written(cluster, binary, tmp_path):
    station = Workstation(cluster, tmp_path, administrator=True)
    cronjob = cluster.stuck_cronjob() if cluster.is_platform9 else None
    for master in cluster:
        purge(master)
    pages = ["docs/guides/platform9.md"] if cluster.is_platform9 else ["docs/guides/first-change.md", "README.md"]
    for form in (DEB, RPM):
        form.pack(binary, tmp_path / "dist")
    commands = [block for page in ["docs/guides/install.md", *pages] for block in blocks(page)]
    assert all(blocks(page) for page in pages)
    for block in commands:
        station.run("bash", "-ec", block).expect(0)
    assert agent.rollout(cluster.m1)["state"] in ("done", "planned", "unchanged")
    if cronjob:
        assert cronjob.wait_for_job(10)
        cronjob.delete()


@pytest.mark.on(QUICK_1_34)
def test_the_playbook_installs_and_rolls_out_and_is_honest_about_changes(cluster, binary, tmp_path):
    station, change = Workstation(cluster, tmp_path, administrator=True), harmless(SCHEDULER)
    edit = {"component": SCHEDULER, "flags": {"set": dict([change.flag.split("=")])}}
    (tmp_path / "change.yaml").write_text(written("by-ansible", edit))
    (tmp_path / "hosts").write_text("[masters]\n" + "".join(f"{master}\n" for master in cluster))
    given = json.dumps({"package": str(DEB.pack(binary, tmp_path)), "change": str(tmp_path / "change.yaml")})
    for master in cluster:
        purge(master)

    def play(*options):
        playbook = str(Path("examples/rollout.yml").resolve())
        output = station.run("ansible-playbook", "-i", "hosts", playbook, "-e", given, *options).expect(0).stdout
        return sum(map(int, re.findall(r" changed=(\d+)", output))), output

    assert "was not planned" in play("--check")[1] and not cluster.m1.exists("/usr/bin/quorate")
    assert play()[0] == 7 and all(change.runs_on(master) for master in cluster)
    assert (play()[0], play("--check")[0]) == (0, 0)

    (tmp_path / "change.yaml").write_text(written("next", {**edit, "flags": {"set": {"v": 7}}}))
    count, output = play("--check")
    assert count == 1 and "+    - --v=7" in output and "--v=7" not in cluster.m1.argv(SCHEDULER)
