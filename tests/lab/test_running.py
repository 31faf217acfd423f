"""Images, mounts and limits are judged by what runs, and not by the file."""

import re

import pytest

from harness import ETCD, ONE_MASTER, SCHEDULER
from harness.changes import replaced, written

DRY_RUN = ("apply", "--dry-run", "-f", "-", "--allow-outage")


def image_of(master, component):
    return re.findall(r"image: (\S+)", master.read(master.manifest_path(component)))[0]


@pytest.mark.on(ONE_MASTER)
def test_a_field_that_only_the_file_has_is_not_taken_for_done(cluster):
    m1, path = cluster.m1, cluster.m1.manifest_path(SCHEDULER)

    def change(**fields):
        return written("test-fields", {"component": SCHEDULER, **fields})

    running = change(
        image=image_of(m1, SCHEDULER),
        volumes=[{"name": "test-a", "hostPath": "/etc/kubernetes/pki", "readOnly": True}],
        resources={"limits": {"memory": "1Gi", "cpu": "1500m"}},
    )
    m1.quorate("apply", "-f", "-", "--yes", "--allow-outage", stdin=running).expect(0)
    before = m1.pids()
    m1.run("systemctl", "stop", "kubelet").expect()
    try:
        with replaced(m1, path, m1.read(path) + "# newer than the process\n"):
            m1.quorate("plan", "-f", "-", "--exit-code", stdin=running).expect(0)
        for other in (
            change(image=image_of(m1, ETCD)),
            change(volumes=[{"name": "test-b", "hostPath": "/etc/ssl"}]),
            change(resources={"limits": {"memory": "2Gi"}}),
            change(probes={"liveness": {"periodSeconds": 11}}),
        ):
            with replaced(m1, path, m1.quorate("edit", "-f", "-", "--manifest", path, stdin=other).expect(0).stdout):
                said = m1.quorate("apply", "-f", "-", "--yes", "--allow-outage", stdin=other).expect(3).stderr
                assert "kubelet.service is not running" in said
        assert m1.pids() == before
    finally:
        m1.run("systemctl", "start", "kubelet").expect()
    m1.quorate("revert", "test-fields", "--yes", "--allow-outage").expect(0)


@pytest.mark.on(ONE_MASTER)
def test_an_etcd_image_whose_tag_shows_no_version_is_refused(cluster):
    m1, image = cluster.m1, image_of(cluster.m1, ETCD)
    latest = written("test-image", {"component": ETCD, "image": f"{image.partition(':')[0]}:latest"})
    assert "--accept image" in m1.quorate(*DRY_RUN, stdin=latest).expect(3).output
    m1.quorate(*DRY_RUN, "--accept", "image", stdin=latest).expect(0)
    m1.quorate(*DRY_RUN, stdin=written("test-image", {"component": ETCD, "image": f"{image}1"})).expect(0)
