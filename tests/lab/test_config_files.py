"""Fields of the files that components read, and the reload that takes the place of a restart."""

import json

import pytest

from harness import APISERVER, KUBEADM, KUBEADM_1_33, KUBESPRAY, ONE_MASTER, SCHEDULER, oidc, wait_for
from harness.changes import written

AUTHENTICATION = "/etc/kubernetes/authentication/config.yaml"
SCHEDULER_CONFIG = "/etc/kubernetes/kubescheduler-config.yaml"


def issuer(master, name, url, ca):
    parameters = (f"issuerUrl={url}", "clientId=kubernetes", f"ca={master.read(ca)}", f"prefix={name}:")
    return ("--recipe", "structured-authentication", *(f"--param={it}" for it in parameters), "--yes", "-o", "json")


def user(master, token):
    """Whom this master's own apiserver takes the token for."""
    review = json.dumps({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"})
    headers = ("-H", f"Authorization: Bearer {token}", "-H", "Content-Type: application/json")
    url = f"https://{master.address}:6443/apis/authentication.k8s.io/v1/selfsubjectreviews"
    # The apiserver closes the HTTP/2 connection of a client that it rejects, which can cut its answer off.
    answer = master.run("curl", "--noproxy", "*", "--http1.1", "-sSk", *headers, "-d", review, url).expect().json()
    return answer["status"]["userInfo"]["username"] if answer["kind"] != "Status" else None


def edit_of(flag, fields, name="fields"):
    return written(name, {"component": APISERVER, "configFiles": [{"flag": flag, "fields": fields}]})


# 1.33 has only counters of reloads, and 1.34 has the file's hash.
@pytest.mark.on(KUBEADM, KUBEADM_1_33)
@pytest.mark.usefixtures("agents")
def test_a_second_issuer_signs_in_on_every_master_with_no_restart(cluster):
    m1 = cluster.m1
    with oidc.running(m1) as provider:
        first = provider.token(aud="kubernetes", email="ann@lab.invalid")
        second = provider.token(aud="kubernetes", email="ann@lab.invalid", iss=provider.self_signed_url)
        m1.quorate("rollout", *issuer(m1, "first", provider.url, provider.ca), deadline=900).expect(0)
        pids = [master.pids() for master in cluster]
        assert not any(user(master, second) for master in cluster)

        m1.quorate("rollout", *issuer(m1, "second", provider.self_signed_url, provider.self_signed_ca)).expect(0)
        for master in cluster:
            assert [user(master, it) for it in (first, second)] == ["first:ann@lab.invalid", "second:ann@lab.invalid"]

        # Only the apiserver compiles an expression.
        before = [master.read(AUTHENTICATION) for master in cluster]
        rule = {f"jwt[issuer.url={provider.url}].userValidationRules": [{"expression": "no.such.thing"}]}
        ended = m1.quorate("rollout", "-f", "-", "--yes", stdin=edit_of("authentication-config", rule)).expect(5)
        assert "rejects" in ended.output and [master.read(AUTHENTICATION) for master in cluster] == before
        assert [master.pids() for master in cluster] == pids and all(user(master, first) for master in cluster)
        m1.quorate("drift", "--all").expect(0)
        m1.quorate("rollout", "revert", "structured-authentication", "--accept=sign-in", "--yes").expect(0)
    assert not any(master.exists(AUTHENTICATION) for master in cluster)


@pytest.mark.on(ONE_MASTER)
def test_an_audit_policy_is_checked_first_and_its_edit_takes_a_restart(cluster):
    m1, path, go = cluster.m1, "/etc/kubernetes/pki/audit-policy.yaml", ("--yes", "--allow-outage")
    m1.write(path, "# By hand.\napiVersion: audit.k8s.io/v1\nkind: Policy\nrules:\n- level: None\n")
    flags = (f"--set-flag=audit-policy-file={path}", "--set-flag=audit-log-path=-")
    m1.quorate("apply", "--component", APISERVER, "--name", "audit", *flags, *go).expect(0)
    before = m1.read(path), m1.pids()
    typo = edit_of("audit-policy-file", {"omitStage": ["Panic"]})
    assert "omitStages" in m1.quorate("apply", "-f", "-", *go, stdin=typo).expect(3).stderr
    assert (m1.read(path), m1.pids()) == before

    quiet = edit_of("audit-policy-file", {"omitManagedFields": True})
    assert "only when it starts" in m1.quorate("apply", "-f", "-", *go, stdin=quiet).expect(0).output
    assert m1.pids()[APISERVER] != before[1][APISERVER]
    m1.quorate("revert", "fields", *go).expect(0)
    assert m1.read(path) == before[0]
    m1.quorate("revert", "audit", *go).expect(0)
    m1.run("rm", path).expect()


@pytest.mark.on(KUBESPRAY)
def test_the_schedulers_field_goes_into_the_file_that_it_was_given(cluster):
    m2, before = cluster.m2, cluster.m2.read(SCHEDULER_CONFIG)
    change = ("apply", "--component", SCHEDULER, "--name", "scoring", "--yes", "--set-config")

    def running():
        local = ("-s", "https://127.0.0.1:10259", "--insecure-skip-tls-verify")
        return m2.kubectl(*local, "get", "--raw", "/configz").expect().json()["componentconfig"]

    assert "percentageOfNodesToScore" in m2.quorate(*change, "percentageOfNodeToScore=40").expect(3).stderr
    m2.quorate(*change, "percentageOfNodesToScore=40").expect(0)
    assert {key.lower(): value for key, value in wait_for(running, 30, "/configz").items()}[
        "percentageofnodestoscore"
    ] == 40
    m2.quorate("revert", "scoring", "--yes").expect(0)
    assert m2.read(SCHEDULER_CONFIG) == before
