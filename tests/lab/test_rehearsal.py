"""Changes that are refused before anything restarts."""

import json

import pytest

from harness import (
    APISERVER,
    CONTROLLER_MANAGER,
    ETCD,
    KINDS,
    ONE_MASTER,
    QUICK_1_20,
    QUICK_1_34,
    SCHEDULER,
    agent,
    wait_for,
)
from harness.changes import CONFIG, configuration, etcd_records, harmless, replaced, settle_etcd_records, written


def refusal(master, component, *edit):
    """Why `apply` refuses, having made sure that it touched nothing."""

    def traces():
        return configuration(master, component), master.pids(), etcd_records(master)

    settle_etcd_records(master)
    before = traces()
    error = master.quorate("apply", "--component", component, *edit, "--yes", "-o", "json").expect(3).json()["error"]
    assert traces() == before
    return error


def refusal_of(master, **edit):
    before = configuration(master, edit["component"]), master.pids()
    result = master.quorate("apply", "-f", "-", "--yes", "-o", "json", stdin=written("bad", edit)).expect(3).json()
    assert (configuration(master, edit["component"]), master.pids()) == before
    return result["error"] or result["failure"]


def checks(master, component, flag, name):
    plan = master.quorate("plan", "--component", component, "--set-flag", flag, "-o", "json").expect(0).json()
    return [check for check in plan["checks"] if check["name"] == name]


@pytest.mark.on(*KINDS, core=[QUICK_1_34])
def test_the_component_itself_refuses_an_unknown_gate_or_flag_and_a_bad_value(cluster):
    m2 = cluster.m2
    for component in (APISERVER, CONTROLLER_MANAGER, SCHEDULER):
        gate = refusal(m2, component, "--feature-gate", "RotateKubeletServerCertificat=true")
        assert "unrecognized feature gate: RotateKubeletServerCertificat" in gate
        assert "Did you mean RotateKubeletServerCertificate?" in gate
        assert "Did you mean --profiling?" in refusal(m2, component, "--set-flag", "profilin=false")
        assert 'invalid argument "maybe"' in refusal(m2, component, "--set-flag", "profiling=maybe")
        assert [check["verdict"] for check in checks(m2, component, "v=7", "rehearsal")] == ["pass"]


@pytest.mark.on(QUICK_1_34)
def test_a_locked_gate_is_refused_in_the_components_own_words(cluster):
    error = refusal(cluster.m2, CONTROLLER_MANAGER, "--feature-gate", "SidecarContainers=false")
    assert "feature is locked to true" in error


@pytest.mark.on(*KINDS)
def test_an_unknown_admission_plugin_is_refused(cluster):
    flag = "enable-admission-plugins=NodeRestriction,AlwaysPullImage"
    assert "Did you mean AlwaysPullImages?" in refusal(cluster.m2, APISERVER, "--set-flag", flag)
    assert checks(cluster.m2, APISERVER, flag + "s", "rehearsal")[0]["verdict"] == "pass"


@pytest.mark.on(QUICK_1_20, QUICK_1_34)
def test_paths_are_followed_through_the_mounts(cluster):
    m2 = cluster.m2
    with replaced(m2, "/etc/kubernetes/audit/policy.yaml", "{}"):
        error = refusal(m2, APISERVER, "--set-flag", "audit-policy-file=/etc/kubernetes/audit/policy.yaml")
    assert "Mount /etc/kubernetes/audit into kube-apiserver" in error
    assert "does not exist" in refusal(m2, APISERVER, "--set-flag", "oidc-ca-file=/etc/kubernetes/pki/absent.crt")
    assert checks(m2, APISERVER, "oidc-ca-file=/etc/kubernetes/pki/ca.crt", "paths") == []

    lost = ("--set-flag", "audit-log-path=/var/log/audit/api.log")
    assert "Mount /var/log/audit into kube-apiserver from a hostPath volume." in refusal(m2, APISERVER, *lost)
    assert "(accepted)" in m2.quorate("plan", "--component", APISERVER, *lost, "--accept", "paths").expect().stdout


@pytest.mark.on(QUICK_1_20, QUICK_1_34)
def test_etcd_refuses_an_unknown_flag_a_small_quota_and_a_flag_that_a_file_overrules(cluster):
    m2 = cluster.m2
    assert "Did you mean --snapshot-count?" in refusal(m2, ETCD, "--set-flag", "snapshot-cont=5")
    assert "is below the database's" in refusal(m2, ETCD, "--set-flag", "quota-backend-bytes=4096")
    by_variable = {"env": {"ETCD_QUOTA_BACKEND_BYTES": "4096"}, "flags": {"remove": ["quota-backend-bytes"]}}
    assert "is below the database's" in refusal_of(m2, component=ETCD, **by_variable)
    assert "another place on the host" in refusal(m2, ETCD, "--set-flag", "data-dir=/var/lib/etcd/new")
    both = ("--set-flag", "config-file=/etc/kubernetes/pki/etcd/ca.crt", "--set-flag", "max-wals=6")
    assert "would ignore --max-wals" in refusal(m2, ETCD, *both)


@pytest.mark.on(QUICK_1_20)
def test_an_etcd_started_by_a_script_is_edited_unless_the_script_sets_the_flags_variable(cluster):
    m2 = cluster.m2
    path, old = m2.manifest_path(ETCD), m2.process(ETCD)
    original = m2.read(path)
    pod = m2.kubectl_json("create", "--dry-run=client", "-f", path)
    (container,) = pod["spec"]["containers"]
    # Spelled so that only the process shows the variable, as when a script reads it from a file.
    script = "export ETCD_MAX_SNAPSHOTS''=6; exec " + " ".join(container["command"])
    container["command"] = ["/shell/sh", "-c", script]
    container["volumeMounts"].append({"name": "shell", "mountPath": "/shell/sh"})
    pod["spec"]["volumes"].append({"name": "shell", "hostPath": {"path": "/usr/bin/dash"}})
    for folder in ("/lib", "/lib64"):
        container["volumeMounts"].append({"name": folder[1:], "mountPath": folder, "readOnly": True})
        pod["spec"]["volumes"].append({"name": folder[1:], "hostPath": {"path": folder}})
    m2.write(path, json.dumps(pod, indent=2))
    wait_for(lambda: m2.process(ETCD) not in (None, old), 120, "etcd to start from the script")
    cluster.wait_healthy()

    assert "ETCD_MAX_SNAPSHOTS in its environment" in refusal(m2, ETCD, "--set-flag", "max-snapshots=7")
    m2.quorate("apply", "--component", ETCD, "--set-flag", "max-wals=7", "--yes").expect(0)
    assert "--max-wals=7" in m2.argv(ETCD)
    m2.write(path, original)
    wait_for(lambda: m2.argv(ETCD) == old.argv, 120, "etcd to be as it was")


@pytest.mark.on(QUICK_1_20, QUICK_1_34)
def test_an_image_that_cannot_be_pulled_or_is_another_etcd_minor_is_refused(cluster):
    m2 = cluster.m2
    assert "cannot be pulled" in refusal_of(m2, component=SCHEDULER, image="127.0.0.1:1/kube-scheduler:v1")
    assert "to 3.1" in refusal_of(m2, component=ETCD, image="127.0.0.1:1/etcd:3.1.0")


@pytest.mark.on(QUICK_1_34)
def test_a_side_file_among_the_manifests_or_outside_the_allowed_directories_is_refused(cluster):
    for path, reason in [
        ("/etc/kubernetes/manifests/policy.yaml", "static pod path"),
        ("/etc/kubernetes/pki/sa.key", "key for quorate's records"),
        ("/opt/policy.yaml", "only under"),
    ]:
        assert reason in refusal_of(cluster.m2, component=APISERVER, files=[{"path": path, "content": "{}"}])


@pytest.mark.on(QUICK_1_34)
def test_a_file_whose_first_document_shadows_the_manifest_is_refused(cluster):
    m2 = cluster.m2
    path = m2.manifest_path(SCHEDULER)
    with replaced(m2, path + ".old", m2.read(path) + "---\nkind: Note\n"):
        result = m2.quorate("apply", "--component", SCHEDULER, "--set-flag", "v=5", "--yes").expect(3)
    assert f"{path} and {path}.old both define" in result.stderr
    # The kubelet has taken the two for different pods, and needs a rescan to settle.
    m2.quorate("apply", *harmless(SCHEDULER), "--yes").expect(0)


@pytest.mark.on(ONE_MASTER)
def test_a_rehearsal_has_no_network_no_privileges_and_nothing_to_write_to(cluster):
    m1 = cluster.m1
    # Any process will do as the container, and a shell can say what it is allowed.
    shell = m1.start("unshare", "--mount", "bash", "-c", "echo ready; sleep 600; :")
    shell.wait_for_output("ready")
    script = "id -u; grep -E 'CapEff|NoNewPrivs' /proc/self/status; ip -o link | cut -d: -f2; touch /tmp/x /dev/shm/x"
    inside = m1.run("quorate", "internal-sandbox", "--pid", str(shell.pid), "--", "bash", "-c", script)
    assert inside.stdout.split()[:6] == ["65534", "CapEff:", "0" * 16, "NoNewPrivs:", "1", "lo"]
    assert "eth0" not in inside.stdout
    assert inside.stderr.count("Read-only file system") == 2
    m1.run("nsenter", "-t", str(shell.pid), "-m", "touch", "/tmp/still-writable").expect()


@pytest.mark.on(ONE_MASTER)
def test_a_binary_with_a_file_capability_on_a_read_only_root_is_rehearsed(cluster):
    m1, path = cluster.m1, cluster.m1.manifest_path(APISERVER)
    old, line = m1.process(APISERVER), f"    name: {APISERVER}\n"
    m1.write(
        path, m1.read(path).replace(f"\n{line}", f"\n{line}    securityContext: {{readOnlyRootFilesystem: true}}\n")
    )
    wait_for(lambda: m1.process(APISERVER) not in (None, old), 120, "the read-only apiserver")
    cluster.wait_healthy()
    agent.start(cluster)
    dry_run = ("rollout", "--dry-run", "--allow-outage", "--component", APISERVER, "--set-flag", "profilin=false")
    assert "Did you mean --profiling?" in m1.quorate(*dry_run).expect(3).output
    agent.stop(cluster)


@pytest.mark.on(QUICK_1_34)
def test_no_run_starts_while_kubeadm_is_at_work(cluster):
    m1 = cluster.m1
    m1.sh("rm -f /run/never && mkfifo /run/never").expect()
    kubeadm = m1.start("kubeadm", "upgrade", "node", "--config", "/run/never")
    wait_for(lambda: m1.run("pgrep", "-x", "kubeadm").stdout, 10, "kubeadm")
    with replaced(m1, CONFIG, "timeouts: {cluster: 2s}"):
        assert "kubeadm is running" in refusal(m1, SCHEDULER, "--set-flag", harmless(SCHEDULER).flag)
    assert kubeadm.running
