"""Changes that break a master."""

import pytest

from harness import (
    AGENTS,
    APISERVER,
    CONTROLLER_MANAGER,
    ETCD,
    KINDS,
    ONE_MASTER,
    PLATFORM9,
    QUICK_1_20,
    QUICK_1_34,
    SCHEDULER,
    Observer,
    wait_for,
)
from harness.changes import CONFIG, Change, configuration, fatal, harmless, lock, replaced


def rolls_back_and_warns_the_others(cluster, component):
    m1, m2, _ = cluster
    change, before = fatal(component), configuration(m1, component)
    with Observer(cluster) as seen:
        result = m1.quorate("apply", *change, "--yes", "-o", "json").expect(5).json()

    # A time-out would be reported in other words.
    assert result["failure"].startswith(f"{component} exited: ")
    assert change.value in result["failure"].splitlines()[0]
    assert configuration(m1, component) == before
    assert not seen.quorum_losses()
    assert lock(m2)["state"] == "free"

    pids = m2.pids()
    refusal = m2.quorate("apply", *change, "--name", "renamed", "--yes").expect(3).stderr
    assert f"failed on m1 in run {result['run']}" in refusal
    assert change.value in refusal.partition("refused:")[2]
    assert m2.pids() == pids
    m2.quorate("apply", *change, "--retry", "--dry-run").expect(0)


@pytest.mark.on(*KINDS, core=[QUICK_1_34])
def test_a_crashing_controller_manager_is_rolled_back(cluster):
    rolls_back_and_warns_the_others(cluster, CONTROLLER_MANAGER)
    if cluster.is_platform9:
        assert [end["code"] for end in cluster.m1.events("exit") if end["verb"] == "restart"] == [0, 0]


@pytest.mark.on(*KINDS)
def test_a_crashing_apiserver_is_rolled_back(cluster):
    rolls_back_and_warns_the_others(cluster, APISERVER)


@pytest.mark.on(QUICK_1_20, QUICK_1_34)
def test_a_crashing_etcd_is_rolled_back(cluster):
    rolls_back_and_warns_the_others(cluster, ETCD)


@pytest.mark.on(QUICK_1_20)
@pytest.mark.default_timeouts
def test_a_flag_that_breaks_only_the_probes_is_rolled_back(cluster):
    before = configuration(cluster.m2, APISERVER)
    change = Change(APISERVER, "--anonymous-auth=false")
    result = (
        cluster.m2.quorate("apply", *change, "--accept", "anonymous-health", "--yes", "-o", "json").expect(5).json()
    )
    assert "probe" in result["failure"]
    assert "HTTP 401" in result["failure"]
    assert configuration(cluster.m2, APISERVER) == before


def assert_needs_a_person(cluster, master):
    holder = lock(cluster.m3)["holder"]
    assert (holder["node"], holder["needsPerson"], holder["alive"]) == (master.name, True, False)
    refusal = cluster.m3.quorate("apply", *harmless(), "--yes", "--lock-wait", "1s").expect(4).stderr
    assert "needs a person" in refusal


@pytest.mark.on(PLATFORM9)
def test_after_a_failed_rollback_the_agents_stay_stopped_across_a_reboot_until_recover(cluster):
    m1 = cluster.m1
    before, overrides = configuration(m1), lock(m1)["overrides"]
    m1.set_fault("fail-start")
    result = m1.quorate("apply", *harmless(), "--yes", "-o", "json").expect(6).json()
    assert "Error starting phase" in result["failure"]
    assert_needs_a_person(cluster, m1)

    m1.power_off()
    m1.boot()
    m1.run("systemctl", "is-system-running", "--wait")
    assert m1.agent_states() == dict.fromkeys(AGENTS, "inactive")

    m1.clear_fault("fail-start")
    assert m1.quorate("recover", "--yes", "-o", "json").expect(0).json()["outcome"] == "rolled-back"
    assert configuration(m1) == before
    assert m1.events("full-recovery") == []
    assert (lock(m1)["state"], lock(m1)["overrides"]) == ("free", overrides)


@pytest.mark.on(ONE_MASTER)
def test_a_stuck_kubelet_is_restarted_once(cluster):
    m1, change = cluster.m1, harmless(SCHEDULER)
    m1.run("systemctl", "kill", "--kill-whom=main", "--signal=STOP", "kubelet").expect()
    with replaced(m1, CONFIG, "timeouts: {kubelet: 5s}\n"):
        result = m1.quorate("apply", *change, "--yes", "--allow-outage").expect(0)
    assert result.stderr.count("restarting kubelet.service once") == 1
    assert change.runs_on(m1)


@pytest.mark.on(QUICK_1_34)
def test_an_apiserver_that_delays_its_shutdown_is_not_taken_for_a_stuck_kubelet(cluster):
    m3, delay = cluster.m3, Change(APISERVER, "--shutdown-delay-duration=30s")
    path = m3.manifest_path(APISERVER)

    def give_grace(seconds):
        old = m3.pids()[APISERVER]
        m3.run("sed", "-i", f"/terminationGracePeriodSeconds/s/[0-9]*$/{seconds}/", path).expect()
        wait_for(lambda: m3.pids().get(APISERVER, old) != old, 90, f"a pod with {seconds} s of grace")
        cluster.wait_healthy()

    m3.quorate("apply", *delay, "--yes").expect(0)
    give_grace(32)
    with replaced(m3, CONFIG, "timeouts: {kubelet: 25s}\n"):
        result = m3.quorate("apply", "--component", APISERVER, "--remove-flag", "shutdown-delay-duration", "--yes")
    assert "restarting kubelet" not in result.expect(0).stderr
    assert not delay.runs_on(m3)
    give_grace(5)


@pytest.mark.on(QUICK_1_34)
@pytest.mark.default_timeouts
def test_a_flag_that_kills_only_the_leader_fails_where_it_leads(cluster):
    m1, m2, m3 = cluster
    path, before = m1.manifest_path(), configuration(m1)
    killer = ("--set-flag", "allocate-node-cidrs=true", "--set-flag", "cluster-cidr=10.244.0.0/33")
    # Only m1's copy can win: the others stand for another election, and stay healthy.
    elsewhere = Change(CONTROLLER_MANAGER, "--leader-elect-resource-namespace=nowhere")
    originals = {master: master.read(path) for master in (m2, m3)}
    for master, text in originals.items():
        master.write(path, text.replace("    - --leader-elect=true\n", f"    - {elsewhere.flag}\n"))
    wait_for(lambda: elsewhere.runs_on(m2) and elsewhere.runs_on(m3), 90, "the others to leave the election")

    result = m1.quorate("apply", "--component", CONTROLLER_MANAGER, *killer, "--yes", "-o", "json").expect(5).json()
    assert "10.244.0.0/33" in result["failure"]
    assert configuration(m1) == before
    for master, text in originals.items():
        master.write(path, text)
    wait_for(
        lambda: all(m.argv(CONTROLLER_MANAGER) and not elsewhere.runs_on(m) for m in originals), 90, "their return"
    )


@pytest.mark.on(QUICK_1_34)
def test_a_change_is_proven_and_rolled_back_where_mirror_pods_are_rejected(cluster):
    lease = cluster.m1.kubectl_json("-n", "kube-system", "get", "lease", SCHEDULER)["spec"]
    master = next(m for m in cluster if not lease["holderIdentity"].startswith(m.name))
    mirror, change = ("-n", "kube-system", f"pod/{SCHEDULER}-{master}"), harmless(SCHEDULER)
    master.kubectl("-n", "kube-system", "create", "quota", "no-pods", "--hard=pods=0").expect()
    master.quorate("apply", *change, "--yes").expect(0)
    master.quorate("apply", *fatal(SCHEDULER), "--yes").expect(5)
    assert change.runs_on(master) and change.flag not in master.kubectl("get", *mirror, "-o", "yaml").stdout
    master.kubectl("-n", "kube-system", "delete", "quota", "no-pods").expect()
    master.sh("systemctl restart kubelet").expect()
    wait_for(lambda: master.kubectl("wait", *mirror, "--for=condition=Ready").expect(), 120, "the mirror pod")
