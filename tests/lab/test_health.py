"""`health` and `doctor`, on sound clusters and on staged faults."""

import pytest

from harness import (
    APISERVER,
    CONTROLLER_MANAGER,
    ETCD,
    EXTERNAL,
    KINDS,
    QUICK_1_20,
    QUICK_1_34,
    SCHEDULER,
    wait_for,
)
from harness.changes import CONFIG, fatal, harmless, replaced
from harness.diagnosis import cure, fault, fires, verdicts


@pytest.mark.on(*KINDS, EXTERNAL, core=[QUICK_1_34])
def test_a_healthy_cluster_passes_from_every_master_even_while_etcd_is_busy(cluster):
    # Earlier tests edit manifests by hand, and each master sees only the others through mirror pods.
    for master in cluster:
        master.quorate("health", "--wait", "3m").expect(0)
    writer = cluster.m1.start("bash", "-c", "while kubectl annotate --overwrite ns default n=$RANDOM; do :; done")
    for master in [*cluster] * 3:
        report = master.quorate("health", "-o", "json").expect(0).json()
        assert len(report["masters"]) == 3
        assert [c["verdict"] for c in report["checks"] if c["name"] in ("etcd-data", "etcd-size")] == ["pass"] * 4
    assert writer.running
    assert cluster.m2.quorate("doctor", "-o", "json").expect().json()["unchecked"] == []


@pytest.mark.on(QUICK_1_34)
def test_a_master_that_is_cut_off_is_named_and_still_reports_on_itself(cluster):
    m1, _, m3 = cluster
    m3.cut()
    # Soon the kubelet restarts this apiserver, and the new one answers nobody.
    assert "failing etcd" in fires(m3, APISERVER, "m3", "fail")["evidence"][0]
    assert m3.address in fires(m1, "etcd", "m3", "fail")["evidence"][0]
    assert "one more failure" in fires(m1, "etcd-quorum", None, "fail")["summary"]
    fires(m1, APISERVER, "m3", "fail")
    fires(m1, "node", "m3", "fail")
    m1.quorate("health", "--wait", "2s").expect(3)
    assert "m3 (" in m1.quorate("etcd", "defrag", "--yes").expect(3).stderr

    alone = verdicts(m3)
    assert "etcd" in alone[APISERVER, "m3"]["evidence"][0]
    names = [("etcd-quorum", None), ("node", None), ("certificates", "m3"), ("disk", "m3")]
    assert [alone[name]["verdict"] for name in names] == ["fail", "unknown", "pass", "pass"]


@pytest.mark.on(QUICK_1_34)
def test_a_crashing_scheduler_is_seen_from_all_and_doctor_takes_the_bad_flag_out(cluster):
    m1, m2, _ = cluster
    path, broken = m2.manifest_path(SCHEDULER), fatal(SCHEDULER)
    m2.write(path, m2.read(path).replace("    - kube-scheduler\n", f"    - kube-scheduler\n    - {broken.flag}\n"))
    fires(m2, SCHEDULER, "m2", "fail")
    fires(m1, SCHEDULER, "m2", "fail")
    assert f"{broken.value} on m2" in "\n".join(fires(m1, "configuration", None, "warn")["evidence"])

    # Earlier tests leave other pods in that list, and this one stays there only once it has restarted often.
    def is_named():
        evidence = fires(m1, "pods", None, "warn")["evidence"]
        return any(line.startswith("kube-scheduler-m2: ") and "restarts" in line for line in evidence)

    wait_for(is_named, 120, "the crashing pod to be named", interval=2)
    with replaced(m1, CONFIG, "gates: {pods: warn}\n"):
        assert "kube-scheduler-m2" in m1.quorate("plan", *harmless()).expect(3).stderr
    m1.quorate("plan", *harmless()).expect(0)

    wait_for(lambda: broken.value in str(fault(m2, "crash-loop")), 60, "its error")
    with replaced(m2, CONFIG, "gates: {kube-scheduler: fail}\n"):
        cure(cluster, m2, "crash-loop")


@pytest.mark.on(QUICK_1_34)
def test_a_stopped_kubelet_shows_as_a_manifest_that_does_not_run_and_a_copy_as_a_shadow(cluster):
    m3, change = cluster.m3, harmless(CONTROLLER_MANAGER)
    path = m3.manifest_path(CONTROLLER_MANAGER)
    m3.run("systemctl", "stop", "kubelet").expect()
    with replaced(m3, path, m3.read(path).replace("    - --leader-elect=true\n", f"    - {change.flag}\n")):
        assert change.value in "\n".join(fires(m3, "manifest", "m3", "fail")["evidence"])
    m3.write(path + ".bak", m3.read(path))
    fires(m3, "shadow", "m3", "fail")
    cure(cluster, m3, "shadowing-file")
    assert m3.exists(path)
    m3.run("systemctl", "start", "kubelet").expect()


@pytest.mark.on(QUICK_1_34)
def test_a_missing_role_a_cordon_and_a_certificate_about_to_expire_are_warned_of(cluster):
    m1, role = cluster.m1, "node-role.kubernetes.io/control-plane"
    for undo, harm in [
        ("label node m2 " + role + "=", f"label node m2 {role}-"),
        ("uncordon m2", "cordon m2"),
    ]:
        m1.kubectl(*harm.split()).expect()
        assert fires(m1, "node", "m2", "warn")["next"].endswith(undo)
        m1.kubectl(*undo.split()).expect()

    path = "/etc/kubernetes/pki/front-proxy-client.crt"
    signer = "-CA front-proxy-ca.crt -CAkey front-proxy-ca.key -set_serial 7 -copy_extensions copy"
    request = "openssl req -new -key front-proxy-client.key -subj /CN=front-proxy-client"
    request += " -addext extendedKeyUsage=clientAuth"
    brief = m1.sh(f"cd /etc/kubernetes/pki; {request} | openssl x509 -req {signer} -days 5").expect().stdout
    # The cure makes a new key too, so the old certificate must not come back.
    m1.write(path, brief)
    assert fires(m1, "certificates", "m1", "warn")["evidence"][0].startswith(path)
    m1.run(*fault(m1, "certificates")["cure"][0]["command"].split()).expect()
    assert not fault(m1, "certificates")


@pytest.mark.on(QUICK_1_20)
def test_doctor_cures_a_nospace_alarm_through_to_disarming_it(cluster):
    m2 = cluster.m2
    m2.quorate("apply", "--component", ETCD, "--set-flag", "quota-backend-bytes=40000000", "--yes").expect(0)
    filler = "x" * 130_000
    wait_for(lambda: "space exceeded" in m2.etcdctl("put", "/filler", filler).stderr, 240, "a full etcd", interval=0)
    fires(m2, "etcd-alarms", None, "fail")
    cure(cluster, m2, "etcd-quota")
    m2.etcdctl("del", "/filler").expect()
    assert verdicts(m2)["etcd-alarms", None]["verdict"] == "pass"
    sizes = m2.quorate("etcd", "defrag", "--compact", "--yes", "-o", "json").expect(0).json()["members"]
    assert [member["after"] < member["before"] / 2 for member in sizes] == [True] * 3
