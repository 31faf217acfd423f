"""New images, from real registries."""

import json
from base64 import b64encode

import pytest

from harness import APISERVER, KUBEADM, SCHEDULER, lab
from harness.changes import configuration, replaced, written

pytestmark = pytest.mark.on(KUBEADM)
LOGINS = "/var/lib/kubelet/config.json"
CTR = ("ctr", "-n", "k8s.io", "images")


def publish(cluster, image, name):
    cluster.worker.run(*CTR, "tag", "--force", image, name).expect()
    cluster.worker.run(*CTR, "push", "--hosts-dir", "/etc/containerd/certs.d", "--user", "lab:s3cret", name).expect()


def login(password):
    return json.dumps({"auths": {"private.lab.invalid": {"auth": b64encode(f"lab:{password}".encode()).decode()}}})


def refusal(master, **edit):
    before = configuration(master, edit["component"]), master.pids()
    output = master.quorate("apply", "-f", "-", "--yes", stdin=written("image", edit)).expect(3).output
    assert (configuration(master, edit["component"]), master.pids()) == before
    return output


@pytest.mark.usefixtures("agents")
def test_an_image_that_needs_a_password_rolls_out_with_the_kubelets_login(cluster):
    m1, image = cluster.m1, f"private.lab.invalid/{SCHEDULER}:v{cluster.version}"
    publish(cluster, image.removeprefix("private."), image)
    assert "cannot be pulled" in refusal(m1, component=SCHEDULER, image=image)
    with replaced(m1, LOGINS, login("mistaken")):
        assert "401" in refusal(m1, component=SCHEDULER, image=image)

    for master in cluster:
        master.write(LOGINS, login("s3cret"))
    change = written("private", {"component": SCHEDULER, "image": image})
    told = m1.quorate("rollout", "-f", "-", "--yes", stdin=change).expect(0).output
    for master in cluster:
        pod = m1.kubectl_json("-n", "kube-system", "get", "pod", f"{SCHEDULER}-{master.node_name}")
        assert pod["spec"]["containers"][0]["image"] == image and image in master.run(*CTR, "list", "-q").stdout
        told += master.sh("journalctl -t quorate; grep -r '' /var/lib/quorate").stdout
    assert "s3cret" not in told and b64encode(b"lab:s3cret").decode() not in told


def test_an_image_that_is_only_here_does_unless_the_pod_always_pulls(cluster):
    m3, path = cluster.m3, cluster.m3.manifest_path(SCHEDULER)
    image = f"lab.invalid/{SCHEDULER}:v{cluster.version}-local"
    change, before = written("local", {"component": SCHEDULER, "image": image}), configuration(m3, SCHEDULER)
    m3.run(*CTR, "tag", "--force", image.removesuffix("-local"), image).expect()
    with replaced(m3, path, m3.read(path).replace("IfNotPresent", "Always")):
        assert "imagePullPolicy: Always" in m3.quorate("apply", "-f", "-", "--yes", stdin=change).expect(3).output
    m3.quorate("apply", "-f", "-", "--yes", stdin=change).expect(0)
    assert f"image: {image}\n" in m3.read(path)

    pid = m3.pids()[SCHEDULER]
    m3.quorate("revert", "local", "--yes").expect(0)
    assert configuration(m3, SCHEDULER) == before and m3.pids()[SCHEDULER] != pid


def test_a_skewed_version_is_refused_whatever_its_tag_says(cluster):
    lab.lab("fetch", "1.20.3")
    archive = max(lab.STATE.glob("kubernetes-1.20.3-*/images.tar"), key=lambda path: path.stat().st_mtime)
    cluster.worker.run(*CTR, "import", "-", stdin=archive.read_bytes()).expect()
    for tag in ("v1.20.3", f"v{cluster.version}-mislabelled"):
        image = f"lab.invalid/{SCHEDULER}:{tag}"
        publish(cluster, f"lab.invalid/{SCHEDULER}:v1.20.3", image)
        assert "would be Kubernetes 1.20, beside an apiserver of 1.34" in refusal(
            cluster.m2, component=SCHEDULER, image=image
        )


def test_an_image_without_the_component_is_refused(cluster):
    image = f"lab.invalid/{APISERVER}:v{cluster.version}"
    assert "would not start from the new image" in refusal(cluster.m1, component=SCHEDULER, image=image)


def test_flags_are_rehearsed_with_the_binary_of_the_new_image(cluster):
    image = f"lab.invalid/{APISERVER}:v{cluster.version}-again"
    publish(cluster, image.removesuffix("-again"), image)
    edit = {"component": APISERVER, "image": image, "flags": {"set": {"profilin": "false"}}}
    assert "unknown flag: --profilin" in refusal(cluster.m3, **edit)
