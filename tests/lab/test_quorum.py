"""Changes while other masters are down."""

import pytest

from harness import CONTROLLER_MANAGER, ETCD, KINDS, QUICK_1_34, wait_for
from harness.changes import configuration, harmless


@pytest.mark.on(*KINDS, core=[QUICK_1_34])
def test_restarting_etcd_is_refused_while_a_member_is_off(cluster):
    m1, _, m3 = cluster
    # On Platform9 every change restarts etcd.
    component = CONTROLLER_MANAGER if cluster.is_platform9 else ETCD
    before = configuration(m1, component), m1.process(ETCD)
    m3.power_off()
    wait_for(lambda: m1.etcdctl("endpoint", "health").code == 0, 30, "the other two to have a leader")

    result = m1.quorate("apply", *harmless(component), "--yes", "--allow-outage", "-o", "json").expect(3).json()
    headline, member, *_ = result["error"].splitlines()
    assert headline == "restarting etcd on m1 would leave 1 of 3 voters; quorum needs 2"
    assert m3.address in member
    assert cluster.is_platform9 or member.startswith("m3 ")
    assert (configuration(m1, component), m1.process(ETCD)) == before

    status = m1.quorate("status", "-o", "json").expect().json()
    assert [master["components"][ETCD]["state"] for master in status["masters"]] == ["up", "up", "down"]


def move_peer_port(master):
    path, listen = master.manifest_path(ETCD), f"--listen-peer-urls=https://{master.address}:"
    master.write(path, master.read(path).replace(f"{listen}2380", f"{listen}2390"))
    wait_for(lambda: f"{listen}2390" in master.argv(ETCD), 120, "the other port")


@pytest.mark.on(QUICK_1_34)
def test_the_only_member_that_can_be_dialled_is_not_stopped_and_doctor_cures_the_others(cluster):
    m1, m2, m3 = cluster
    for master in (m1, m2):
        move_peer_port(master)
        cluster.wait_healthy()

    assert "reach each other only through it" in m3.quorate("apply", *harmless(ETCD), "--yes").expect(3).stderr
    for master in (m1, m2):
        faults = master.quorate("doctor", "-o", "json").expect(0).json()["faults"]
        ((step,),) = (fault["cure"] for fault in faults if fault["name"] == "etcd-peer-port")
        master.sh(f"{step['command']} --yes", deadline=400).expect(0)
    m3.quorate("apply", *harmless(ETCD), "--dry-run").expect(0)
