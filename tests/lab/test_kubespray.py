"""Two masters, three etcd hosts, a scheduler with --config, and Nodes that are not named after their hosts."""

import pytest

from harness import CONTROLLER_MANAGER, KUBESPRAY, SCHEDULER, agent, wait_for
from harness.changes import harmless, replaced, written

pytestmark = [pytest.mark.on(KUBESPRAY), pytest.mark.usefixtures("agents")]
SCHEDULER_CONFIG = "/etc/kubernetes/kubescheduler-config.yaml"


def profiles(master, port):
    """Whether the component serves /debug/pprof to an administrator."""
    answer = master.kubectl(
        "-s", f"https://127.0.0.1:{port}", "--insecure-skip-tls-verify", "get", "--raw", "/debug/pprof/"
    )
    assert answer.code == 0 or "NotFound" in answer.stderr, answer
    return answer.code == 0


def test_it_is_detected_and_healthy(cluster):
    for master in cluster:
        assert master.quorate("status", "-o", "json").expect().json()["profile"] == "kubespray"
        master.quorate("doctor").expect(0)
    cluster.m2.quorate("health").expect(0)


def test_a_flag_rolls_out_to_two_masters_under_their_nodes_names(cluster):
    change = harmless()
    flags = {"set": {change.flag.partition("=")[0]: change.value}}
    edit = {"component": CONTROLLER_MANAGER, "flags": flags, "env": {"NODE": "${node.name}"}}
    cluster.m1.quorate("rollout", "-f", "-", "--yes", stdin=written("named", edit)).expect(0)
    assert [row["node"] for row in agent.rollout(cluster.m1)["masters"]] == ["m1", "m2"]
    for master in cluster:
        assert change.runs_on(master)
        assert f"NODE={master.node_name}\0" in master.read(f"/proc/{master.process(CONTROLLER_MANAGER).pid}/environ")
        agent.wait_for_event(master, "ChangeApplied", "named")


def test_a_change_is_exported_for_the_inventory_and_put_back_after_a_run_without_it(cluster):
    m1, change = cluster.m1, harmless(SCHEDULER)
    stored = ("-n", "kube-system", "get", "configmap", "kubeadm-config")
    before = m1.kubectl_json(*stored)
    agent.give_own_kubeadm(m1)
    with agent.repairing_at_once(m1):
        m1.quorate("rollout", *change, "--name", "streams", "--yes").expect(0)
        assert m1.kubectl_json(*stored) == before
        variables = m1.quorate("export", "kubespray", "-o", "json").json()["variables"]
        assert variables["kube_kubeadm_scheduler_extra_args"]["http2-max-streams-per-connection"] == change.value

        agent.wait_until_watched(m1, "streams")
        m1.sh("kubeadm init phase control-plane scheduler --config /etc/kubernetes/kubeadm.yaml").expect()
        wait_for(lambda: agent.repairs(m1, "streams"), 180, "the repair", interval=1)
    assert change.runs_on(m1) and agent.drift(m1, "streams") == "holds"


def test_the_schedulers_flag_is_refused_for_its_field_and_the_cis_recipe_sets_that(cluster):
    m1, pids = cluster.m1, [master.pids() for master in cluster]
    refusal = m1.quorate("rollout", "--component", SCHEDULER, "--set-flag", "profiling=false", "--yes").expect(3)
    assert f"set enableProfiling to false in {SCHEDULER_CONFIG}" in refusal.output
    assert [master.pids() for master in cluster] == pids and profiles(m1, 10259)

    m1.quorate("rollout", "--recipe", "cis-control-plane", "--yes").expect(0)
    assert not any(profiles(master, port) for master in cluster for port in (6443, 10257, 10259))
    m1.quorate("health").expect(0)


def test_a_standby_scheduler_that_is_never_ready_can_be_changed(cluster):
    lease = cluster.m1.kubectl_json("-n", "kube-system", "get", "lease", SCHEDULER)["spec"]["holderIdentity"]
    standby = next(master for master in cluster if not lease.startswith(f"{master.name}_"))
    with replaced(standby, SCHEDULER_CONFIG, standby.read(SCHEDULER_CONFIG) + "delayCacheUntilActive: true\n"):
        old = standby.process(SCHEDULER)
        standby.run("kill", str(old.pid)).expect()
        readiness = ("curl", "-sk", "https://127.0.0.1:10259/readyz")
        wait_for(lambda: standby.process(SCHEDULER) not in (None, old), 60, "a new scheduler")
        wait_for(lambda: "readyz check failed" in standby.run(*readiness).stdout, 60, "it to wait for the lease")
        change = harmless(SCHEDULER)
        standby.quorate("apply", *change, "--yes").expect(0)
    assert change.runs_on(standby)
