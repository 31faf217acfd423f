"""What clients can do through the apiserver, before and after a change."""

import pytest

from harness import APISERVER, ETCD, ONE_MASTER, QUICK_1_34
from harness.changes import configuration, harmless, written
from harness.extension import GROUP, extension

OLD_ISSUER = "https://kubernetes.default.svc.cluster.local"
NEW_ISSUER = "https://issuer.example.com"
BOTH_ISSUERS = {"component": APISERVER, "flags": {"repeat": {"service-account-issuer": [NEW_ISSUER, OLD_ISSUER]}}}


def token(master):
    return master.kubectl("create", "token", "default").expect().stdout.strip()


def status_for(master, bearer):
    """403 once the token has passed, since its account has no rights."""
    curl = ("curl", "-sk", "-o", "/dev/null", "-w", "%{http_code}", "-H", f"Authorization: Bearer {bearer}")
    return master.run(*curl, "https://127.0.0.1:6443/api/v1/secrets").expect().stdout


@pytest.mark.on(QUICK_1_34, core=[QUICK_1_34])
def test_harm_that_can_be_foreseen_is_refused_before_any_master_restarts(cluster, agents):
    m1, pids = cluster.m1, [master.pids() for master in cluster]
    for component, edit, cause, safe_way, guard in [
        (APISERVER, "--set-flag=etcd-prefix=/other", "would serve none of them", "Keep it as it is", "storage"),
        (
            APISERVER,
            f"--set-flag=service-account-issuer={NEW_ISSUER}",
            "would become invalid",
            "--add-member",
            "tokens",
        ),
        (APISERVER, "--remove-flag=authorization-mode", "every account do everything", "Node,RBAC", "authorization"),
        (APISERVER, "--remove-flag=enable-bootstrap-token-auth", "nobody could sign in", "credentials", "sign-in"),
        (ETCD, "--set-flag=listen-peer-urls=https://${node.address}:2390", ":2380", "member update", "etcd-peers"),
    ]:
        said = m1.quorate("rollout", "--yes", "--component", component, edit).expect(3).output
        assert cause in said and safe_way in said and f"--accept {guard}" in said

    # While a peer's mirror pod may lag its last run, the check is waited on before it refuses.
    plan = m1.quorate("plan", "-f", "-", "-o", "json", stdin=written("issuer", BOTH_ISSUERS)).json()
    (check,) = [check for check in plan["checks"] if check["name"] == "tokens"]
    assert check["verdict"] in ("fail", "unknown") and check["summary"].startswith("m2, m3 would reject the tokens")
    same_etcd = "--set-flag=etcd-servers=https://127.0.0.1:2379,https://192.0.2.12:2379"
    m1.quorate("plan", "--component", APISERVER, same_etcd).expect(0)
    assert [master.pids() for master in cluster] == pids


@pytest.mark.on(QUICK_1_34)
def test_an_issuer_is_added_beside_the_old_one_and_then_signs(cluster, agents):
    m1, m2, _ = cluster
    old = token(m1)
    add = ("--component", APISERVER, "--add-member", f"service-account-issuer={NEW_ISSUER}")
    m1.quorate("rollout", "--yes", *add).expect(0)
    m1.quorate("apply", "-f", "-", "--yes", stdin=written("new-issuer", BOTH_ISSUERS)).expect(0)
    assert NEW_ISSUER in m1.kubectl("get", "--raw", "/.well-known/openid-configuration").expect().stdout
    assert {status_for(master, bearer) for master in (m1, m2) for bearer in (old, token(m1))} == {"403"}
    m1.quorate("revert", "new-issuer", "--yes").expect(0)


@pytest.mark.on(QUICK_1_34, core=[QUICK_1_34])
def test_another_public_key_for_tokens_is_rolled_back_on_the_first_master(cluster, agents):
    m1, path = cluster.m1, "/etc/kubernetes/pki/sa.pub"
    other = m1.sh("openssl genrsa 2048 | openssl rsa -pubout").expect().stdout
    for master in cluster:
        master.write("/root/other.pub", other)
    old, key, pids = token(m1), m1.read(path), {master: master.pids()[APISERVER] for master in cluster}

    change = written("other-key", {"component": APISERVER, "files": [{"path": path, "source": "/root/other.pub"}]})
    said = m1.quorate("rollout", "--yes", "-f", "-", stdin=change).expect(5).output
    assert "a service-account token from before the restart is not accepted: HTTP 401" in said
    assert sum(master.pids()[APISERVER] != pid for master, pid in pids.items()) == 1
    assert {(master.read(path), status_for(master, old)) for master in cluster} == {(key, "403")}


@pytest.mark.on(ONE_MASTER)
def test_webhooks_and_aggregated_apis_must_answer_and_the_probes_leave_nothing_behind(cluster):
    m1 = cluster.m1

    def keys():
        found = m1.etcdctl("get", "--prefix", "/registry/", "--keys-only").expect().stdout.split()
        return {key for key in found if key.split("/")[2] not in ("events", "leases", "masterleases", "pods")}

    def dry_runs():
        return [line for line in m1.kubectl("get", "--raw", "/metrics").stdout.splitlines() if 'dry_run="All"' in line]

    with extension(m1):
        before, stored, sent = configuration(m1, APISERVER), keys(), dry_runs()
        proxy = written("proxy", {"component": APISERVER, "env": {"HTTPS_PROXY": "http://127.0.0.1:1"}})
        m1.quorate("apply", "--dry-run", "-f", "-", "--allow-outage", stdin=proxy).expect(0)
        assert dry_runs() == sent

        result = m1.quorate("apply", "-f", "-", "--yes", "--allow-outage", "-o", "json", stdin=proxy).expect(5).json()
        assert f'failed calling webhook "fail.{GROUP}"' in result["failure"]
        assert f"/apis/{GROUP}/v1 does not answer" in result["failure"]
        assert configuration(m1, APISERVER) == before

        m1.quorate("apply", *harmless(APISERVER), "--yes", "--allow-outage").expect(0)
        assert keys() == stored
