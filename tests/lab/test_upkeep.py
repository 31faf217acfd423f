"""The jobs that quorate ships."""

import json
import re
from datetime import UTC, datetime, timedelta

import pytest

from harness import APISERVER, KUBEADM, PLATFORM9, QUICK_1_20, QUICK_1_34, Observer, agent, wait_for
from harness.changes import CONFIG, etcd_records, lock, replaced
from harness.jobs import firmware, installed, runs, shipped, standing, wait_for_runs
from harness.workload import deployed
from harness.writer import Writer

pytestmark = pytest.mark.usefixtures("agents")
RUN = ("--yes", "-o", "json")
OFTEN = "0/10 * * ? * *"
PKI = "/etc/kubernetes/pki"
AGE = f"""
cd {PKI}
for pair in apiserver:ca etcd/server:etcd/ca; do
  openssl x509 -x509toreq -copy_extensions copyall -in ${{pair%:*}}.crt -key ${{pair%:*}}.key |
    openssl x509 -req -copy_extensions copyall -CA ${{pair#*:}}.crt -CAkey ${{pair#*:}}.key -days 10 -out aged
  mv aged ${{pair%:*}}.crt
done
"""
REPOSITORIES = r"""
rm -f /etc/apt/sources.list /etc/apt/sources.list.d/*
build() { # build NAME VERSION FOLDER
  mkdir -p /tmp/p/DEBIAN "$3"
  printf 'Package: %s\nVersion: %s\nArchitecture: all\nMaintainer: lab\nDescription: lab\n' $1 $2 >/tmp/p/DEBIAN/control
  printf '#!/bin/sh\n[ -z "$2" ] || touch /run/reboot-required\n' >/tmp/p/DEBIAN/postinst
  chmod 755 /tmp/p/DEBIAN/postinst
  dpkg-deb -b /tmp/p $3/$1.deb
  printf 'Filename: ./%s.deb\nSize: %s\nSHA256: %s\n\n' $1 $(stat -c %s $3/$1.deb) $(sha256sum <$3/$1.deb | cut -c-64) |
    cat /tmp/p/DEBIAN/control - >>$3/Packages
}
for name in flawed kube-flawed merely-old; do build $name 1 /tmp/old; done
dpkg -i /tmp/old/*.deb
rm -rf /srv/Lab-*
build flawed 2 /srv/Lab-Security
build kube-flawed 2 /srv/Lab-Security
build merely-old 2 /srv/Lab-Updates
for label in Lab-Security Lab-Updates; do
  cd /srv/$label
  sum="$(sha256sum <Packages | cut -c-64) $(stat -c %s Packages)"
  printf 'Label: %s\nSuite: lab\nDate: %s\nSHA256:\n %s Packages\n' $label "$(date -Ru)" "$sum" >Release
  echo "deb [trusted=yes] file:/srv/$label ./" >>/etc/apt/sources.list
done
"""
# Like kube-vip, it mounts a kubeconfig that is renewed.
VIP = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"name": "vip", "namespace": "kube-system"},
    "spec": {
        "hostNetwork": True,
        "terminationGracePeriodSeconds": 1,
        "volumes": [{"name": "login", "hostPath": {"path": "/etc/kubernetes/admin.conf"}}],
        "containers": [
            {
                "name": "vip",
                "image": "lab.invalid/pause:lab",
                "command": ["busybox", "sleep", "4242"],
                "volumeMounts": [{"name": "login", "mountPath": "/admin.conf"}],
            }
        ],
    },
}
HASH_COMMAND = """#!/bin/sh
echo "$1" >>/run/asked
until [ -e /run/answer ]; do sleep 0.1; done
echo n3w-s3cret >&2
openssl passwd -6 n3w-s3cret
"""


def lasts_a_month(master, port):
    served = f"openssl s_client -connect {master.address}:{port} </dev/null 2>/dev/null"
    answer = master.sh(f"{served} | openssl x509 -noout -checkend {31 * 86400}").stdout
    return {"Certificate will not expire\n": True, "Certificate will expire\n": False}[answer]


def credentials(master):
    return master.sh(f"find {PKI} /etc/kubernetes/*.conf -type f | sort | xargs sha256sum").expect().stdout


@pytest.mark.on(QUICK_1_20, QUICK_1_34)
@pytest.mark.default_timeouts
def test_certificates_near_expiry_are_renewed_on_every_master_with_the_api_always_served(cluster):
    for master in cluster:
        master.run("bash", "-ec", AGE).expect()
        wait_for(lambda m=master: not lasts_a_month(m, 6443), 90, "the old certificate to be served")
    job = shipped(cluster.m1, "certificates", OFTEN)
    with Observer(cluster) as seen, Writer(cluster) as writer, installed(cluster, job) as name:
        ended = wait_for_runs(cluster, name, 900)
        assert [(run["outcome"], run["failure"]) for run in ended] == [("applied", None)] * 3
        wait_for(lambda: standing(cluster.m1, name)["last"]["result"] == "not-due", 60, "nothing more to be due")
    assert writer.unserved == [] and writer.acknowledged <= writer.collect() and not seen.quorum_losses()
    assert all(lasts_a_month(master, port) for master in cluster for port in (6443, 2379))
    assert not cluster.m1.sh(f"ls /var/lib/quorate/runs/{ended[0]['run']} | grep -e -ca.key -e -sa.key").stdout


@pytest.mark.on(QUICK_1_34)
def test_a_renewal_that_does_nothing_or_breaks_the_apiserver_is_rolled_back(cluster):
    m2, profile = cluster.m2, cluster.m2.read("/usr/share/quorate/profiles/kubeadm.yaml")
    m2.run("bash", "-ec", AGE).expect()
    before, pids = credentials(m2), m2.pids()

    def renew(name, script, code=5):
        own = re.sub("renewCommand: .*", f"renewCommand: {json.dumps(['/bin/sh', '-c', script])}", profile)
        with replaced(m2, "/etc/quorate/profiles/own.yaml", own):
            return m2.quorate("jobs", "run", name, *RUN).expect(code).json()["detail"]

    with installed([m2], shipped(m2, "certificates")) as name:
        assert f"{PKI}/apiserver.crt expires on" in m2.quorate("jobs", "run", name, "--dry-run").expect(0).stdout
        assert "did not renew" in renew(name, "true") and m2.pids() == pids
        assert APISERVER in renew(name, f"kubeadm certs renew all && cp {PKI}/etcd/peer.key {PKI}/apiserver.key")
        assert credentials(m2) == before and not lasts_a_month(m2, 6443) and lock(m2)["state"] == "free"
        m2.quorate("jobs", "resume", name).expect(0)
        assert f"did not renew {PKI}/etcd/server.crt" in renew(name, "kubeadm certs renew apiserver", code=1)
        assert lasts_a_month(m2, 6443) and not lasts_a_month(m2, 2379)
        with replaced(m2, "/etc/kubernetes/manifests/vip.yaml", json.dumps(VIP)):
            old = wait_for(lambda: m2.run("pgrep", "-f", "sleep 4242$").stdout, 60, "the other static pod")
            m2.quorate("jobs", "run", name, "--yes").expect(0)
            assert m2.run("pgrep", "-f", "sleep 4242$").expect().stdout != old
    assert lasts_a_month(m2, 2379)


@pytest.mark.on(PLATFORM9)
def test_certificates_are_only_reported_where_the_profile_cannot_renew_them(cluster):
    m1, job = cluster.m1, shipped(cluster.m1, "certificates")
    with installed([m1], job.replace("days: 30", "days: 40000")) as name:
        report = m1.quorate("jobs", "run", name, *RUN).expect(3).json()
        assert report["result"] == "attention" and "expires on" in report["detail"] and runs(m1, name) == []
    with installed([m1], job.replace("days: 30", "days: 0")) as name:
        assert m1.quorate("jobs", "run", name, *RUN).expect(0).json()["result"] == "not-due"


@pytest.mark.on(KUBEADM)
def test_security_patches_are_installed_and_the_masters_reboot_in_turn_within_a_budget(cluster):
    for master in cluster:
        master.run("bash", "-ec", REPOSITORIES).expect()
    job = shipped(cluster.m1, "os-patches", OFTEN)
    on_masters = {"node-role.kubernetes.io/control-plane": ""}
    with (
        deployed(cluster, cluster.m2, 3, 2, nodeSelector=on_masters) as web,
        Observer(cluster) as seen,
        firmware(cluster) as rebooted,
        installed(cluster, job) as name,
    ):
        ended = wait_for_runs(cluster, name, 900)
        assert list(cluster.problems()) == []
    assert web.fewest_copies >= 2
    assert [(run["outcome"], run["failure"]) for run in ended] == [("applied", None)] * 3
    assert sorted(rebooted, key=str) == cluster.masters
    assert not seen.overlaps(restarts_only=True, components=["etcd", APISERVER]) and not seen.quorum_losses()
    for master in cluster:
        versions = master.run("dpkg-query", "-W", "flawed", "kube-flawed", "merely-old").expect().stdout
        assert versions.split() == ["flawed", "2", "kube-flawed", "1", "merely-old", "1"]


@pytest.mark.on(QUICK_1_34)
def test_a_password_rotates_once_although_etcd_is_cut_off_right_after(cluster):
    m1, m2, _ = cluster
    m2.write("/usr/local/sbin/new-password-hash", HASH_COMMAND)
    m2.sh(
        "chmod 700 /usr/local/sbin/*-hash; useradd -p old admin; chage -M 30 -d $(date -d '22 days ago' +%F) admin"
    ).expect()
    job = shipped(m1, "password-rotation", "0/2 * * ? * *")

    def heard():
        return [last for last in standing(m1, name)["masters"] if last["node"] == "m2"]

    m1.sh("useradd admin").expect()
    with installed([m1, m2], job) as name:
        wait_for(lambda: heard() and heard()[0]["result"] == "not-due", 30, "eight days to be too many")
        m2.sh("chage -d $(date -d '23 days ago' +%F) admin").expect()
        wait_for(lambda: m2.exists("/run/asked"), 30, "the rotation to begin")
        m2.cut()
        m2.write("/run/answer", "")
        log = "journalctl -t quorate"
        wait_for(lambda: f"{name}: succeeded" in m2.sh(log).stdout, 30, "the rotation")
        m2.sh("systemctl restart quorate").expect()
        wait_for(lambda: m2.sh(log).stdout.partition(f"{name}: succeeded")[2].count("not-due") > 2, 120, "firings")
        cut_off = heard()
        m2.heal()
        wait_for(lambda: heard() != cut_off, 90, "the record to be published")

    stored = m2.sh("grep ^admin: /etc/shadow | cut -d: -f2").stdout.strip()
    assert m2.run("openssl", "passwd", "-6", "-salt", stored.split("$")[2], "n3w-s3cret").stdout.strip() == stored
    assert m2.read("/run/asked") == "admin\n" and etcd_records(m1)
    kept = m2.sh("journalctl -o verbose; grep -r '' /var/lib/quorate/jobs").output
    kept += m1.etcdctl("get", "--prefix", "/").expect().stdout
    assert "n3w-s3cret" not in kept and stored not in kept


def pod(name, phase, hours, owner=None, **metadata):
    ended = f"{datetime.now(UTC) - timedelta(hours=hours):%FT%TZ}"
    state = {"terminated": {"exitCode": 0, "finishedAt": ended}}
    owners = [{"apiVersion": "batch/v1", "kind": "Job", "name": owner["name"], "uid": owner["uid"]}] if owner else []
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "litter", "ownerReferences": owners, **metadata},
        "spec": {"nodeName": "small", "automountServiceAccountToken": False, **CONTAINER},
        "status": {"phase": phase, "containerStatuses": [{"name": "c", "image": "none", "state": state}]},
    }


CONTAINER = {"restartPolicy": "Never", "containers": [{"name": "c", "image": "none"}]}


@pytest.mark.on(QUICK_1_34, core=[QUICK_1_34])
def test_the_right_pods_are_deleted_and_small_workers_named_with_only_the_shipped_rbac(cluster):
    m1 = cluster.m1

    def create(*items, status=False):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        m1.run("kubectl", "create", "--validate=false", "-f", "-", "-o", "name", stdin=text).expect()
        if status:
            m1.run("kubectl", "replace", "--validate=false", "--subresource=status", "-f", "-", stdin=text).expect()

    def batch(name, **spec):
        spec = {"parallelism": 0, "template": {"spec": CONTAINER}, **spec}
        create(
            {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "namespace": "litter"}, "spec": spec}
        )
        return m1.kubectl_json("-n", "litter", "get", "job", name)["metadata"]

    nodes = [("small", "1500m"), ("big", "2")]
    create(
        *(
            {"apiVersion": "v1", "kind": "Node", "metadata": {"name": n}, "status": {"capacity": {"cpu": c}}}
            for n, c in nodes
        )
    )
    m1.kubectl("create", "namespace", "litter").expect()
    wait_for(lambda: m1.kubectl("-n", "litter", "get", "sa", "default").expect(), 60, "the service account")
    finished, unfinished = batch("finished", activeDeadlineSeconds=1), batch("unfinished")
    m1.run("kubectl", "-n", "litter", "wait", "--for=condition=Failed", "job/finished").expect()
    spared = [
        pod("a-mirror", "Failed", 13, annotations={"kubernetes.io/config.mirror": "x"}),
        pod("of-an-unfinished-job", "Succeeded", 13, unfinished),
        pod("running", "Running", 13),
        pod("young", "Succeeded", 11),
    ]
    # More than a page.
    doomed = [pod("of-a-finished-job", "Failed", 13, finished), *(pod(f"old-{n}", "Succeeded", 13) for n in range(251))]
    create(*spared, *doomed, status=True)

    def left():
        return m1.kubectl("-n", "litter", "get", "pods", "-o", "jsonpath={.items[*].metadata.name}").stdout.split()

    def is_denied():
        return "does not let" in m1.quorate("health", "-o", "json").stdout

    rbac = "/usr/share/quorate/rbac.yaml"
    m1.sh("kubeadm kubeconfig user --client-name quorate --config /etc/kubernetes/kubeadm.yaml >/root/least").expect()
    job = shipped(m1, "terminated-pods").replace("200ms", "5ms")
    with replaced(m1, CONFIG, "kubeconfig: /root/least"), installed([m1], job) as name:
        assert "does not let quorate list pods" in m1.quorate("jobs", "run", name, "--yes").expect(1).stderr
        assert is_denied()
        m1.kubectl("apply", "-f", rbac).expect()
        wait_for(lambda: not is_denied(), 30, "health to be denied nothing")
        burst = ("--component", "kubelet", "--set-config", "registryBurst=11", "--name", "burst")
        m1.quorate("apply", *burst, "--yes").expect(0)
        m1.quorate("revert", "burst", "--yes").expect(0)
        assert m1.run("quorate", "jobs", "run", name, "--dry-run").expect(0).stdout.count("delete the pod") == 252
        assert len(left()) == 256
        assert m1.quorate("jobs", "run", name, *RUN).expect(0).json()["detail"] == "pods deleted: 252"
        assert left() == [item["metadata"]["name"] for item in spared]

        with installed([m1], shipped(m1, "worker-cpus", OFTEN)):
            agent.wait_for_event(m1, "JobNeedsAttention", "1 of 2 workers have fewer than 2 vCPUs: small (1.5)")
    m1.sh(f"kubectl delete -f {rbac} && kubectl -n litter delete pods,jobs --all --force 2>&1").expect()
    m1.kubectl("delete", "nodes", "small", "big").expect()
    m1.kubectl("delete", "namespace", "litter", "--wait=false").expect()
