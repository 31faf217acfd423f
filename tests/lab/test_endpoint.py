"""The way by which clients come in: a balancer, or an address that moves between the masters."""

import signal

import pytest

from harness import APISERVER, KUBEADM, SCHEDULER, Client, Observer, agent, balancer, wait_for
from harness.changes import CONFIG, configuration, harmless, lock, replaced, written

pytestmark = pytest.mark.on(KUBEADM)
JSON = ("--yes", "-o", "json")
OWN_ADDRESS = ("--component", APISERVER, "--set-flag", "bind-address=${node.address}")
SLOW_BODY = '"metadata": {"generateName": "slow-"}'
NO_ANONYMOUS = ("--component", APISERVER, "--set-flag", "anonymous-auth=false")


def is_answered(cluster):
    return cluster.worker.run("curl", "-fsk", "--max-time", "2", f"https://{cluster.endpoint}/healthz").code == 0


def is_refused(cluster, change, guard):
    pids = [master.pids() for master in cluster]
    output = cluster.m1.quorate("rollout", *change, "--yes").expect(3).output
    return f"--accept {guard}" in output and [master.pids() for master in cluster] == pids


def stops_on_the_first_master(cluster, *change, stdin=""):
    """Returns what the rollout said."""
    before, pids = [configuration(m, APISERVER) for m in cluster], [m.pids() for m in cluster]
    with Client(cluster) as client:
        output = cluster.m1.quorate("rollout", *change, "--yes", stdin=stdin).expect(5).output
    # A virtual address takes some seconds to move.
    assert client.sent > 200 and len(client.failures) < 100, client.summary()
    assert [configuration(m, APISERVER) for m in cluster] == before
    assert sum(m.pids()[APISERVER] != old[APISERVER] for m, old in zip(cluster, pids, strict=True)) == 1
    assert is_answered(cluster)
    return output


@pytest.mark.usefixtures("agents")
def test_leaving_loopback_where_a_virtual_address_dials_it(cluster):
    cluster.set_endpoint("vip")
    assert is_refused(cluster, OWN_ADDRESS, "addresses")
    # Only the kubelet fills this one in, so it is left to the proof.
    edit = {"component": APISERVER, "env": {"OWN": "${node.address}"}, "flags": {"set": {"bind-address": "$(OWN)"}}}
    assert "127.0.0.1:6443" in stops_on_the_first_master(cluster, "-f", "-", stdin=written("hidden", edit))


@pytest.mark.usefixtures("agents")
def test_closing_anonymous_access_behind_haproxy(cluster):
    assert is_refused(cluster, NO_ANONYMOUS, "anonymous-health")
    assert "401" in stops_on_the_first_master(cluster, *NO_ANONYMOUS, "--accept", "anonymous-health")


def test_the_old_apiserver_is_ended_early_but_finishes_its_requests(cluster):
    m2, client = cluster.m2, "/etc/kubernetes/pki/apiserver-kubelet-client"
    slow = m2.start(
        "bash",
        "-c",
        f"""{{ echo '{{'; while : </dev/tcp/127.0.0.1/6443; do sleep 0.1; done; sleep 3; echo '{SLOW_BODY}}}'; }} |
        curl -fsSk --http1.1 --cert {client}.crt --key {client}.key -H Content-Type:application/json -X POST -T - \\
          https://127.0.0.1:6443/api/v1/namespaces/default/configmaps""",
    )
    m2.quorate("apply", *harmless(APISERVER), "--yes").expect(0)
    assert slow.wait().expect().json()["metadata"]["name"].startswith("slow-")
    log = m2.run("journalctl", "-t", "quorate", "-o", "cat").expect().stdout
    assert f"ending the old {APISERVER}" in log.rpartition("take the lock")[2]


@pytest.mark.core
def test_with_take_out_commands_no_request_fails(cluster):
    m3, change, client = cluster.m3, harmless(APISERVER), Client(cluster)
    with balancer.commands(cluster), Observer(cluster, [APISERVER], client):
        run = m3.quorate("apply", *change, *JSON).expect(0).json()["run"]
    steps = [step["step"] for step in m3.quorate("history", run, "-o", "json").expect().json()["steps"]]
    assert steps.index("take-out") < steps.index("write") < steps.index("verify") < steps.index("put-back")
    assert change.runs_on(m3) and client.sent > 50 and client.failures == []
    assert all(balancer.pool(master)["m3"] == "UP" for master in cluster)


def test_a_take_out_that_fails_or_is_interrupted_is_undone(cluster):
    m1, pids = cluster.m1, cluster.m1.pids()
    *shell, drain = balancer.set_state(cluster, "drain")

    with balancer.commands(cluster, takeOut=[*shell, f"{drain}; exit 1"]):
        assert "the take-out command failed" in m1.quorate("apply", *harmless(APISERVER), "--yes").expect(5).output
    assert balancer.pool(m1)["m1"] == "UP"

    with balancer.commands(cluster, takeOut=["/bin/true"]), replaced(m1, CONFIG, "timeouts: {cluster: 5s}\n"):
        assert "still leads to this master" in m1.quorate("apply", *harmless(APISERVER), "--yes").expect(5).output

    with balancer.commands(cluster, takeOut=[*shell, f"{drain}; sleep 5; {drain}; touch /run/out"]):
        run = m1.start_quorate("apply", *harmless(APISERVER), "--yes")
        wait_for(lambda: balancer.pool(m1)["m1"] == "DRAIN", 60, "the take-out", interval=0.1)
        run.signal(signal.SIGKILL)
        run.wait()
        m1.quorate("recover", "--undo", "--yes").expect(0)
        wait_for(lambda: m1.run("rm", "/run/out").code == 0, 10, "the take-out command to end")
    assert balancer.pool(m1)["m1"] == "UP" and m1.pids() == pids and lock(m1)["state"] == "free"


@pytest.mark.default_timeouts
def test_the_readmes_example_and_audit_logging_roll_out_with_no_failed_request(cluster):
    m1 = cluster.m1
    agent.start(cluster)
    cluster.set_endpoint("readyz")
    audit = ("rollout", "--recipe", "audit-logging")
    assert balancer.GRACEFUL_SHUTDOWN in m1.quorate(*audit, "--dry-run").expect(0).output
    m1.quorate("rollout", "--recipe", balancer.GRACEFUL_SHUTDOWN, "--yes").expect(0)

    client = Client(cluster)
    with Observer(cluster, client=client) as seen:
        m1.quorate("rollout", "--yes", "--component", SCHEDULER, "--set-flag", "profiling=false").expect(0)
        assert balancer.GRACEFUL_SHUTDOWN not in m1.quorate(*audit, "--yes").expect(0).output
    agent.stop(cluster)
    assert client.sent > 300 and client.failures == [] and not seen.overlaps(restarts_only=True)
    for master in cluster:
        assert "--profiling=false" in master.argv(SCHEDULER)
        log = next(arg for arg in master.argv(APISERVER) if arg.startswith("--audit-log-path=")).partition("=")[2]
        master.run("grep", "-q", "configmaps", log).expect()
