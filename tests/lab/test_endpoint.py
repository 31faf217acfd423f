"""The way by which clients come in: a balancer, or an address that moves between the masters."""

import signal

import pytest

from harness import APISERVER, KUBEADM, ONE_MASTER, SCHEDULER, Client, Observer, agent, balancer, wait_for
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


def test_an_endpoint_that_was_named_must_answer_before_and_afterwards(cluster):
    m1, before = cluster.m1, configuration(cluster.m1, APISERVER)
    settings = "{timeouts: {cluster: 5s}, balancer: {endpoint: 'https://192.0.2.11:7443'}}"
    with replaced(m1, CONFIG, settings):
        assert "--accept endpoint" in m1.quorate("apply", *harmless(APISERVER), "--yes").expect(3).output
        relay = m1.start("socat", "TCP-LISTEN:7443,fork,reuseaddr", "TCP:127.0.0.1:6443")
        run = m1.start_quorate("apply", *harmless(APISERVER), *JSON)
        run.wait_for_output(f"prove {APISERVER}")
        relay.kill()
        assert "https://192.0.2.11:7443 does not answer" in run.wait().expect(5).json()["failure"]
    assert configuration(m1, APISERVER) == before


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


def test_a_master_that_the_balancer_does_not_readmit_is_waited_for_and_then_rolled_back(cluster):
    m2 = cluster.m2

    def apply_while_left_out(change):
        run = m2.start_quorate("apply", *change, *JSON)
        run.wait_for_output(f"prove {APISERVER}")
        m2.run(*balancer.set_state(cluster, "maint", "m2")).expect()
        run.wait_for_output("leads only to other masters")
        assert lock(cluster.m1)["holder"]["node"] == "m2"
        return run

    late = harmless(APISERVER)
    run = apply_while_left_out(late)
    m2.run(*balancer.set_state(cluster, "ready", "m2")).expect()
    run.wait().expect(0)

    before = configuration(m2, APISERVER)
    with replaced(m2, CONFIG, "timeouts: {cluster: 15s}\n"):
        result = apply_while_left_out(harmless(APISERVER)).wait()
    m2.run(*balancer.set_state(cluster, "ready", "m2")).expect()
    assert f"https://{cluster.endpoint} leads only to other masters" in result.expect(5).json()["failure"]
    assert late.runs_on(m2) and configuration(m2, APISERVER) == before


@pytest.mark.core
def test_with_take_out_commands_no_request_fails(cluster):
    m3, change, client = cluster.m3, harmless(APISERVER), Client(cluster)
    with balancer.commands(cluster), Observer(cluster, [APISERVER], client):
        run = m3.quorate("apply", *change, *JSON).expect(0).json()["run"]
    steps = [step["step"] for step in m3.quorate("history", run, "-o", "json").expect().json()["steps"]]
    assert steps.index("take-out") < steps.index("write") < steps.index("verify") < steps.index("put-back")
    assert change.runs_on(m3) and client.sent > 50 and client.failures == []
    assert all(balancer.pool(master)["m3"] == "UP" for master in cluster)


@pytest.mark.usefixtures("agents")
def test_a_rollout_that_is_taken_back_uses_the_take_out_commands_too(cluster):
    m1, change = cluster.m1, harmless(APISERVER)
    before = [configuration(master, APISERVER) for master in cluster]
    with balancer.commands(cluster), Client(cluster) as client:
        m1.quorate("rollout", *change, "--yes", "--canary").expect(0)
        assert sum(change.runs_on(master) for master in cluster) == 1
        assert m1.quorate("rollout", "abort", *JSON).expect(0).json()["state"] == "aborted"
    assert client.sent > 100 and client.failures == []
    assert [configuration(master, APISERVER) for master in cluster] == before
    assert set(balancer.pool(m1).values()) == {"UP"}


@pytest.mark.usefixtures("agents")
def test_a_rollback_halts_at_the_first_master_that_stays_out_of_the_pool(cluster):
    m1, change = cluster.m1, harmless(APISERVER)
    m1.quorate("rollout", *change, "--yes", "--canary", "2").expect(0)
    with balancer.commands(cluster, putBack=["/bin/false"]):
        assert "still out of the balancer" in m1.quorate("rollout", "abort", "--yes").expect(6).output
    (out,) = (master for master in cluster if balancer.pool(m1)[master.name] == "DRAIN")
    assert not change.runs_on(out) and sum(change.runs_on(master) for master in cluster) == 1

    m1.run(*balancer.set_state(cluster, "ready", out.name)).expect()
    assert m1.quorate("rollout", "abort", *JSON).expect(0).json()["state"] == "aborted"
    assert not any(change.runs_on(master) for master in cluster)


@pytest.mark.on(ONE_MASTER)
def test_an_only_master_is_not_taken_out(cluster):
    change = harmless(APISERVER)
    with balancer.commands(cluster, takeOut=["/bin/false"], putBack=["/bin/false"]):
        said = cluster.m1.quorate("apply", *change, "--yes", "--allow-outage").expect(0).output
    assert change.runs_on(cluster.m1) and "out of the balancer" not in said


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


def test_a_master_that_cannot_be_put_back_keeps_the_lock(cluster):
    m2, before = cluster.m2, configuration(cluster.m2, APISERVER)
    with balancer.commands(cluster, putBack=["/bin/false"]):
        result = m2.quorate("apply", *harmless(APISERVER), *JSON).expect(6).json()
    assert "the put-back command failed" in result["rollbackFailure"] and lock(cluster.m1)["holder"]["needsPerson"]
    with balancer.commands(cluster):
        m2.quorate("recover", "--yes").expect(0)
    assert balancer.pool(m2)["m2"] == "UP" and configuration(m2, APISERVER) == before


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
