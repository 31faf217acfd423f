"""Typos in a manifest and in a removal."""

import pytest

from harness import APISERVER, QUICK_1_34, SCHEDULER, wait_for
from harness.diagnosis import cure, fault

MODE = "--authorization-mode=Node,RBAC"


@pytest.mark.on(QUICK_1_34)
def test_the_cure_for_a_mistyped_authorization_mode_still_refuses_an_account_with_no_rights(cluster):
    m1, m2, _ = cluster
    path = m2.manifest_path(APISERVER)
    sound = m2.read(path)
    assert MODE in sound
    m2.write(path, sound.replace("--authorization-mode", "--authorisation-mode"))
    wait_for(lambda: "--authorisation-mode" in str(fault(m2, "crash-loop")), 120, "its error", interval=2)
    cure(cluster, m2, "crash-loop")

    assert MODE in m2.argv(APISERVER)
    secrets = ("get", "secrets", "-A", f"--server=https://{m2.address}:6443")
    m1.kubectl(*secrets).expect()
    assert "Forbidden" in m1.kubectl(*secrets, "--as=system:serviceaccount:default:nobody").expect(1).stderr


@pytest.mark.on(QUICK_1_34)
def test_doctor_names_and_cures_a_flag_with_a_space_for_its_equals_sign(cluster):
    m3 = cluster.m3
    path = m3.manifest_path(SCHEDULER)
    sound = m3.read(path)
    m3.write(path, sound.replace("--leader-elect=true", "--leader-elect true"))
    wait_for(lambda: fault(m3, "crash-loop"), 120, "the crash", interval=2)
    assert "--leader-elect has a stray space, or a space instead of `=`" in fault(m3, "mistyped-flag")["evidence"][0]
    cure(cluster, m3, "mistyped-flag")
    assert m3.read(path) == sound
    assert "--leader-elect=true" in m3.argv(SCHEDULER)


@pytest.mark.on(QUICK_1_34)
@pytest.mark.usefixtures("agents")
def test_a_mistyped_removal_is_refused_and_one_of_a_real_flag_has_nothing_to_do(cluster):
    m1 = cluster.m1
    typo = ("--component", APISERVER, "--remove-flag", "allow-priviledged")
    for command in (("plan",), ("apply", "--yes"), ("rollout", "--yes")):
        refused = m1.quorate(*command, *typo).expect(3)
        assert "did you mean --allow-privileged?" in refused.stdout + refused.stderr
        m1.quorate(*command, *typo, "--accept", "spelling").expect(0)

    # Only the apiserver's help shows that this is not --etcd-cafile or --client-ca-file mistyped.
    real = m1.quorate("plan", "--component", APISERVER, "--remove-flag", "oidc-ca-file").expect(0)
    assert "nothing to do" in real.stdout
    assert "did you mean" not in real.stdout
