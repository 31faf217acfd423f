"""`quorate certs`: the list, a new name, a renewal, and a cluster whose certificates have expired."""

import pytest

from harness import APISERVER, KUBEADM, KUBESPRAY, QUICK_1_20, Observer, agent, wait_for
from harness.changes import harmless, lock, replaced
from harness.writer import Writer

pytestmark = pytest.mark.usefixtures("agents")
PKI = "/etc/kubernetes/pki"
KUBELET = "/var/lib/kubelet/pki"
NAME = "api.lab.example"
PRELUDE = f"""
expire() {{ # expire CERTIFICATE KEY CA [DAYS]
  openssl x509 -x509toreq -copy_extensions copyall -in $1 -key $2 |
    openssl x509 -req -copy_extensions copyall -CA $3.crt -CAkey $3.key -days ${{4:--1}}
}}
cd {PKI}
own={KUBELET}/kubelet-client-current.pem
"""
# Three days are left to a kubelet.conf as kubeadm wrote it before 1.17, and to a self-signed certificate.
EMBED = """
expire $own $own ca 3 >/tmp/certificate
kubectl --kubeconfig ../kubelet.conf config set-credentials --embed-certs --client-certificate /tmp/certificate \\
  --client-key $own "$(kubectl --kubeconfig ../kubelet.conf config view -o jsonpath='{.users[0].name}')"
openssl req -x509 -key ${own%/*}/kubelet.key -subj /CN=m1-ca@1 -days 3 -out ${own%/*}/kubelet.crt
"""
EXPIRE_KUBELET = "{ expire $own $own ca; openssl pkey -in $own; } >/tmp/new && cat /tmp/new >$own"
EXPIRE = rf"""
for pair in apiserver:ca apiserver-kubelet-client:ca front-proxy-client:front-proxy-ca apiserver-etcd-client:etcd/ca \
  etcd/server:etcd/ca etcd/peer:etcd/ca etcd/healthcheck-client:etcd/ca; do
  expire ${{pair%:*}}.crt ${{pair%:*}}.key ${{pair#*:}} >/tmp/new && mv /tmp/new ${{pair%:*}}.crt
done
for file in $(grep -l client-certificate-data ../*.conf); do
  for part in certificate key; do sed -n "s/.*client-$part-data: //p" $file | base64 -d >/tmp/$part; done
  expired=$(expire /tmp/certificate /tmp/key ca | base64 -w0)
  sed -i "s|client-certificate-data: .*|client-certificate-data: $expired|" $file
done
{EXPIRE_KUBELET}
expire {KUBELET}/kubelet.crt {KUBELET}/kubelet.key ca >/tmp/new && mv /tmp/new {KUBELET}/kubelet.crt
"""


def listed(master, code=0):
    """By node and path."""
    hosts = master.quorate("certs", "-o", "json").expect(code).json()["hosts"]
    return {host["node"]: {entry["path"]: entry for entry in host["certificates"]} for host in hosts}


def connects(master, name):
    trust = ("--cacert", f"{PKI}/ca.crt", "--connect-to", f"::{master.address}:")
    return master.run("curl", "-s", *trust, f"https://{name}:6443/livez").code == 0


def names(master):
    text = master.run("openssl", "x509", "-in", f"{PKI}/apiserver.crt", "-noout", "-ext", "subjectAltName").stdout
    return set(text.splitlines()[1].strip().split(", "))


@pytest.mark.on(KUBEADM)
def test_every_certificate_is_listed_with_whether_it_is_served(cluster):
    m1, m2, m3 = cluster
    hosts = listed(m1)
    assert list(hosts) == ["m1", "m2", "m3"]
    on_disk = m2.sh(f"find {PKI} /etc/kubernetes/*.conf -name '*.crt' -o -name '*.conf'").expect().stdout.split()
    assert {*on_disk, f"{KUBELET}/kubelet.crt", f"{KUBELET}/kubelet-client-current.pem"} == set(hosts["m2"])
    served = {path for path, entry in hosts["m2"].items() if entry["state"] == "served"}
    assert served == {f"{PKI}/{name}.crt" for name in ("apiserver", "etcd/server", "etcd/peer")} | {
        f"{KUBELET}/kubelet.crt"
    }
    with replaced(m2, f"{KUBELET}/kubelet.crt", m3.read(f"{KUBELET}/kubelet.crt")):
        assert listed(m1, 3)["m2"][f"{KUBELET}/kubelet.crt"]["state"] == "not-served"
    m3.run("systemctl", "stop", "quorate").expect()
    assert "m3: it has no live agent" in m1.quorate("certs").expect(3).stderr


@pytest.mark.on(KUBEADM, QUICK_1_20, KUBESPRAY)
def test_a_client_connects_under_an_added_name_and_no_apiserver_restarts(cluster):
    m1, m2 = cluster.m1, cluster.m2
    add = ("certs", "add-name", "API.lab.example.", "198.51.100.7", "*.wild.example", "--yes", "-o", "json")
    before = [(names(master), master.pids()[APISERVER]) for master in cluster]
    m2.run("mv", f"{PKI}/ca.key", "/root/ca.key").expect()
    for command in (add, ("certs", "renew", "--yes")):
        assert "m2: the key of the CA" in m1.quorate(*command).expect(3).stderr
    m2.run("mv", "/root/ca.key", f"{PKI}/ca.key").expect()
    assert "Nothing restarts" in m1.quorate(*add[:3], "--dry-run", "--exit-code").expect(10).stdout
    assert not any(connects(master, NAME) for master in cluster)

    assert m1.quorate(*add).expect(0).json()["state"] == "done"
    added = {f"DNS:{NAME}", "IP Address:198.51.100.7", "DNS:*.wild.example"}
    after = [(old | added, pid) for old, pid in before]
    assert [(names(master), master.pids()[APISERVER]) for master in cluster] == after
    assert all(connects(master, name) for master in cluster for name in (NAME, "198.51.100.7", "a.wild.example"))
    assert m2.quorate(*add).expect(0).json()["state"] == "unchanged"
    if cluster.kind == KUBEADM:
        stored = m1.kubectl_json("get", "cm", "-n", "kube-system", "kubeadm-config")["data"]["ClusterConfiguration"]
        m1.write("/root/stored.yaml", stored.replace(PKI, "/root/pki"))
        m1.sh(f"rm -rf /root/pki; mkdir /root/pki; cp {PKI}/ca.* /root/pki").expect()
        assert NAME in m1.sh("kubeadm init phase certs apiserver --config /root/stored.yaml").expect().stdout


@pytest.mark.on(KUBEADM)
def test_a_renewal_reaches_every_master_with_the_api_always_served(cluster):
    m1, path = cluster.m1, f"{PKI}/apiserver.crt"
    m1.run("bash", "-ec", PRELUDE + EMBED).expect()
    before, old_names = listed(m1, 3), [names(master) for master in cluster]
    plan = m1.quorate("certs", "renew", "--dry-run").expect(0).stdout
    assert "kubeadm certs renew all" in plan and "The kubelet restarts with a new /etc/kubernetes/kubelet.conf" in plan
    with Observer(cluster) as seen, Writer(cluster) as writer:
        report = m1.quorate("certs", "renew", "--yes", "-o", "json", deadline=1200).expect(0).json()
    assert writer.unserved == [] and not seen.quorum_losses()
    assert [outcome["detail"] for outcome in report["verify"]] == ["all of them"] * 3
    for node, entries in listed(m1).items():
        assert entries[path]["expires"] > before[node][path]["expires"] and entries[path]["state"] == "served"
    assert [names(master) for master in cluster] == old_names
    for own in ("/etc/kubernetes/kubelet.conf", f"{KUBELET}/kubelet.crt"):
        assert listed(m1)["m1"][own]["expires"][:7] > before["m1"][own]["expires"][:7]


@pytest.mark.on(KUBEADM)
@pytest.mark.parametrize("has_rebooted", [False, True], ids=["running", "rebooted"])
def test_an_expired_cluster_comes_back_with_one_command_on_each_master(cluster, has_rebooted):
    m1 = cluster.m1
    for master in cluster:
        wait_for(lambda m=master: m.read("/var/lib/quorate/etcd/cluster.json").count("peerUrls") == 3, 60, "members")
    for master in cluster:
        master.run("bash", "-ec", PRELUDE + EXPIRE).expect()
    for master in cluster if has_rebooted else ():
        master.power_off()
    for master in cluster:
        master.boot()
    assert m1.kubectl("get", "nodes").code != 0 and "expired" in m1.quorate("certs").expect(3).stderr
    assert "have expired" in m1.quorate("certs", "renew", "--dry-run").expect(0).stdout

    states = [master.quorate("certs", "renew", "--yes", "-o", "json").expect(0).json()["state"] for master in cluster]
    assert states[1:] == ["working"] * 2 and (states[0] == "waiting" or not has_rebooted)
    cluster.wait_healthy(420)
    agent.start(cluster)
    assert len(listed(m1)) == 3 and lock(m1)["state"] == "free"
    m1.quorate("rollout", "--yes", *harmless()).expect(0)


@pytest.mark.on(KUBEADM)
def test_a_master_whose_kubelet_cannot_start_with_its_expired_certificate_comes_back(cluster):
    m3 = cluster.m3
    m3.run("bash", "-ec", PRELUDE + EXPIRE_KUBELET).expect()
    m3.power_off()
    m3.boot()
    report = m3.quorate("certs", "renew", "--yes", "-o", "json").expect(0).json()
    assert (report["state"], report["expired"]) == ("working", [f"{KUBELET}/kubelet-client-current.pem"])
    cluster.wait_healthy()
