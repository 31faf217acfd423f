"""What each recipe does to the running component, what it keeps, and the guards that it meets."""

import json
import uuid
from contextlib import contextmanager

import pytest

from harness import (
    APISERVER,
    COMPONENTS,
    CONTROLLER_MANAGER,
    ETCD,
    ONE_MASTER,
    PLATFORM9,
    QUICK_1_20,
    QUICK_1_34,
    SCHEDULER,
    oidc,
    wait_for,
)
from harness.changes import configuration, replaced, written

AUDIT_LOG = "/var/log/kubernetes/audit/audit.log"
AUDIT_POLICY = "/etc/kubernetes/audit/policy.yaml"
GO = ("--yes", "--allow-outage", "-o", "json")
CONTAINER = {"restartPolicy": "Never", "containers": [{"name": "c", "image": "none"}]}


def recipe(name, *parameters):
    return ("--recipe", name, *(f"--param={parameter}" for parameter in parameters))


def flag(component, setting):
    return ("--name", f"test-{uuid.uuid4().hex[:8]}", "--component", component, "--set-flag", setting)


def changes_nothing(master, change):
    before = master.pids()
    assert master.quorate("apply", *change, *GO).expect(0).json()["outcome"] == "unchanged"
    assert master.pids() == before


@contextmanager
def applied(master, change):
    """For the length of a block. Its revert must put every byte back."""

    def everything():
        return [configuration(master, name) for name in COMPONENTS if not (master.is_platform9 and name == ETCD)]

    before = everything()
    assert master.quorate("apply", *change, *GO).expect(0).json()["outcome"] == "applied"
    changes_nothing(master, change)
    yield
    master.quorate("revert", change[1], *GO).expect(0)
    assert everything() == before


def passes_preflight(master, change, stdin=""):
    assert master.quorate("apply", "--dry-run", *change, *GO, stdin=stdin).expect(0).json()["changed"]


def curl(master, *arguments):
    return master.run("curl", "--noproxy", "*", "-fsk", "-m", "10", *arguments)


def create(master, item):
    return master.kubectl("create", "-f", "-", "-o", "json", stdin=json.dumps(item)).expect().json()


@contextmanager
def finished_pods(master, count, *, of_a_job=False):
    """In a namespace of their own. The block gets a function that counts them."""
    namespace = f"test-{uuid.uuid4().hex[:8]}"
    master.kubectl("create", "namespace", namespace).expect()
    wait_for(lambda: master.kubectl("-n", namespace, "get", "sa", "default").expect(), 90, "the service account")
    metadata = {"namespace": namespace, "generateName": "p"}
    if of_a_job:
        spec = {"parallelism": 0, "completions": 1, "template": {"spec": CONTAINER}}
        job = create(master, {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})["metadata"]
        metadata["ownerReferences"] = [
            {"apiVersion": "batch/v1", "kind": "Job", "name": job["name"], "uid": job["uid"]}
        ]
    for _ in range(count):
        spec = {"schedulerName": "none", "automountServiceAccountToken": False, **CONTAINER}
        pod = create(master, {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        status = f"/api/v1/namespaces/{namespace}/pods/{pod['metadata']['name']}/status"
        finished = json.dumps({**pod, "status": {"phase": "Succeeded"}})
        master.kubectl("replace", "--raw", status, "-f", "-", stdin=finished).expect()
    yield lambda: len(master.kubectl_json("-n", namespace, "get", "pods")["items"])
    master.kubectl("-n", namespace, "delete", "jobs,pods", "--all", "--wait=false").expect()
    master.kubectl("delete", "namespace", namespace, "--wait=false").expect()


@pytest.mark.on(ONE_MASTER, QUICK_1_20, PLATFORM9, repeat=[PLATFORM9])
def test_audit_logging_logs_a_request_and_keeps_a_fuller_policy_and_a_longer_retention(cluster):
    m1, name = cluster.m1, uuid.uuid4().hex
    with applied(m1, recipe("audit-logging", "level=Request", "maxAge=365")):
        changes_nothing(m1, recipe("audit-logging"))
        assert {"--audit-log-maxage=365", "--audit-log-maxbackup=10"} <= set(m1.argv(APISERVER))
        for kind in ("service", "secret"):
            m1.kubectl("get", kind, name)

        def logged():
            entries = map(json.loads, m1.run("grep", name, AUDIT_LOG).stdout.splitlines())
            return {entry["objectRef"]["resource"]: entry["level"] for entry in entries}

        wait_for(lambda: logged() == {"services": "Request", "secrets": "Metadata"}, 20, "the audit entries")
    assert m1.exists(AUDIT_LOG)
    assert not m1.exists(AUDIT_POLICY)


@pytest.mark.on(ONE_MASTER, QUICK_1_20)
def test_oidc_signs_a_token_in_and_keeps_the_names_that_people_have(cluster):
    m1 = cluster.m1
    with oidc.running(m1) as provider:
        token = provider.token(aud="kubernetes", sub="1", email="ann@lab.invalid", groups=["admins"])
        review = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": token}}
        required = (f"issuerUrl={provider.url}", "clientId=kubernetes")

        def user():
            return create(m1, review)["status"].get("user")

        assert not user()
        with applied(m1, recipe("oidc", *required, f"caFile={provider.ca}", "usernameClaim=sub", "prefix=-")):
            changes_nothing(m1, recipe("oidc", *required))
            signed_in = wait_for(user, 60, "the token to be taken")
            assert (signed_in["username"], signed_in["groups"][0]) == ("1", "admins")


@pytest.mark.on(ONE_MASTER)
def test_a_provider_that_the_apiserver_could_not_use_is_refused_before_any_restart(cluster):
    m1, before = cluster.m1, cluster.m1.pids()

    def signing_in(url, ca=None):
        return recipe("oidc", f"issuerUrl={url}", "clientId=k", *([f"caFile={ca}"] if ca else []))

    with oidc.running(m1) as provider:
        for change, cause in (
            (signing_in(f"{provider.url}/", provider.ca), f"calls itself {provider.url},"),
            (signing_in(f"{provider.url}/realm", provider.ca), "HTTP 404"),
            (signing_in(provider.url, "/etc/kubernetes/pki/ca.crt"), "certificate"),
            (signing_in(provider.url), "certificate"),
            (signing_in(provider.self_signed_url, provider.ca), "certificate"),
            (signing_in(f"https://{m1.address}:1", provider.ca), "refused"),
        ):
            said = m1.quorate("apply", *change, "--yes", "--allow-outage").expect(3).stderr
            assert cause in said and "--accept oidc" in said
        passes_preflight(m1, (*signing_in(provider.url), "--accept", "oidc"))
        passes_preflight(m1, signing_in(provider.self_signed_url, provider.self_signed_ca))
        with replaced(m1, "/etc/ssl/certs/test-oidc.pem", m1.read(provider.ca)):
            passes_preflight(m1, signing_in(provider.url))

        ca = "/etc/kubernetes/pki/test-new-ca.crt"
        flags = {"oidc-issuer-url": provider.url_behind_proxy, "oidc-client-id": "k", "oidc-ca-file": ca}
        edit = {"component": APISERVER, "flags": {"set": flags}, "files": [{"path": ca, "source": provider.ca}]}
        passes_preflight(m1, ("-f", "-"), written("proxied", {**edit, "env": {"HTTPS_PROXY": provider.proxy}}))
    assert m1.pids() == before


@pytest.mark.on(ONE_MASTER, QUICK_1_20)
def test_admission_plugins_makes_a_plugin_act_and_keeps_the_others(cluster):
    m1 = cluster.m1

    def pull_policy():
        pod = m1.kubectl_json("run", "p", "--image=lab.invalid/p:1", "--dry-run=server")
        return pod["spec"]["containers"][0]["imagePullPolicy"]

    assert wait_for(pull_policy, 60, "the default service account") == "IfNotPresent"
    with applied(m1, recipe("admission-plugins", "enable=AlwaysPullImages")):
        assert pull_policy() == "Always"
        assert "--enable-admission-plugins=NodeRestriction,AlwaysPullImages" in m1.argv(APISERVER)


@pytest.mark.on(QUICK_1_34, QUICK_1_20, PLATFORM9, repeat=[PLATFORM9])
def test_metrics_bind_address_lets_another_master_in_and_keeps_an_address_that_does(cluster):
    m1, m2, _ = cluster
    urls = [f"https://{m1.address}:{port}/healthz" for port in (10257, 10259)]
    metrics = f"http://{m1.address}:2390/metrics"
    assert cluster.is_platform9 or all(curl(m2, url).code for url in (*urls, metrics))
    with applied(m1, recipe("metrics-bind-address", "address=::", "etcdPort=2390")):
        changes_nothing(m1, recipe("metrics-bind-address"))
        for url in urls:
            curl(m2, url).expect()
        assert cluster.is_platform9 or "etcd_server_has_leader 1" in curl(m2, metrics).expect().stdout


@pytest.mark.on(ONE_MASTER, QUICK_1_20)
def test_cis_control_plane_ends_old_tls_and_profiling_and_keeps_tls_1_3(cluster):
    m1 = cluster.m1

    def speaks(version):
        client = ("openssl", "s_client", "-cipher", "DEFAULT@SECLEVEL=0", "-connect", f"{m1.address}:6443")
        return m1.run(*client, f"-tls{version}").code == 0

    def profiles():
        return m1.kubectl("get", "--raw", "/debug/pprof/goroutine?debug=1").code == 0

    with applied(m1, flag(APISERVER, "tls-min-version=VersionTLS10")):
        assert speaks("1_1") and profiles()
        with applied(m1, recipe("cis-control-plane")):
            assert speaks("1_2") and not speaks("1_1") and not profiles()
            assert all("--profiling=false" in m1.argv(name) for name in (CONTROLLER_MANAGER, SCHEDULER))
            with applied(m1, flag(APISERVER, "tls-min-version=VersionTLS13")):
                changes_nothing(m1, recipe("cis-control-plane"))
                assert speaks("1_3") and not speaks("1_2")


@pytest.mark.on(ONE_MASTER)
def test_terminated_pod_gc_collects_pods_and_keeps_a_threshold_that_is_set(cluster):
    m1 = cluster.m1
    with finished_pods(m1, 4) as count, applied(m1, recipe("terminated-pod-gc", "threshold=2")):
        changes_nothing(m1, recipe("terminated-pod-gc"))
        wait_for(lambda: count() == 2, 90, "two pods to be collected", interval=1)


@pytest.mark.on(QUICK_1_20, PLATFORM9)
def test_before_1_25_a_threshold_that_reaches_the_pods_of_an_unfinished_job_is_refused(cluster):
    m1 = cluster.m1
    with finished_pods(m1, 3, of_a_job=True) as count:
        low = flag(CONTROLLER_MANAGER, "terminated-pod-gc-threshold=2")
        said = m1.quorate("apply", *low, "--yes").expect(3).stderr
        assert "run them again" in said and "--accept pod-gc" in said
        passes_preflight(m1, (*low, "--accept", "pod-gc"))
        passes_preflight(m1, recipe("terminated-pod-gc", "threshold=500"))
        assert count() == 3


@pytest.mark.on(ONE_MASTER, QUICK_1_20)
def test_etcd_quota_shows_in_the_metrics_and_keeps_a_larger_one(cluster):
    m1 = cluster.m1
    with applied(m1, recipe("etcd-quota", "bytes=16Gi")):
        changes_nothing(m1, recipe("etcd-quota"))
        metrics = curl(m1, "http://127.0.0.1:2381/metrics").expect().stdout
        assert float(metrics.partition("\netcd_server_quota_backend_bytes ")[2].split()[0]) == 16 * 2**30


@pytest.mark.on(PLATFORM9)
def test_a_recipe_for_platform9s_etcd_is_refused_because_no_edit_would_last(cluster):
    assert "no edit would last" in cluster.m1.quorate("plan", "--recipe=etcd-quota").expect(3).stderr
