"""What `make packages` leaves in dist/. Needs root, for rpm's chroot."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.package import RPM

DIST = Path("dist").resolve()
TEMPLATE = Path("tests/fixtures/platform9-master.yaml").resolve()
PLAN = ("plan", "--recipe", "cronjob-controller-v2", "--manifest")
ADDED = '+        - "--feature-gates=CronJobControllerV2=true"'


def run(*argv, code=0, **options):
    done = subprocess.run(argv, capture_output=True, text=True, check=False, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def built(ending):
    names = [line.split()[1] for line in (DIST / "SHA256SUMS").read_text().splitlines()]
    machine = run("dpkg", "--print-architecture").strip() if ending == ".deb" else os.uname().machine
    (name,) = (name for name in names if name.endswith(ending) and machine in name)
    return DIST / name


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tarball")
    run("tar", "-xf", built(".tar.gz"), "--strip-components=1", "-C", folder)
    return folder


@pytest.fixture
def root(tmp_path):
    """With a shell and no libraries."""
    for folder in ("bin", "dev", "tmp", "etc"):
        (tmp_path / "root" / folder).mkdir(parents=True)
    shutil.copy("/bin/busybox", tmp_path / "root/bin/sh")
    shutil.copy(TEMPLATE, tmp_path / "root/master.yaml")
    return tmp_path / "root"


def test_the_checksums_hold():
    assert run("sha256sum", "--check", "SHA256SUMS", cwd=DIST).count(": OK") >= 3


def test_the_binary_is_static_stripped_and_small_and_takes_an_old_kernel(unpacked):
    binary = unpacked / "bin/quorate"
    layout = run("readelf", "--wide", "--program-headers", "--sections", "--dynamic", "--notes", binary)
    assert not re.search(r"INTERP|NEEDED|\.symtab|\.debug_", layout)
    assert tuple(map(int, re.search(r"ABI: (\d+)\.(\d+)", layout).groups())) <= (3, 10)
    assert binary.stat().st_size < 20_000_000


def test_names_are_looked_up_whatever_nsswitch_says(unpacked, root):
    """A lookup that failed would not get as far as the connection, which an empty network refuses."""
    shutil.copy(unpacked / "bin/quorate", root / "bin")
    (root / "etc/nsswitch.conf").write_text("hosts: myhostname\n")
    (root / "etc/hosts").write_text("127.0.0.1 member\n")
    (root / "etc/quorate").mkdir()
    (root / "etc/quorate/key").write_text("k" * 32)
    settings = {"profile": "kubeadm", "keyFile": "/etc/quorate/key", "etcd": {"endpoints": ["http://member:2379"]}}
    (root / "etc/quorate/config.yaml").write_text(json.dumps(settings))
    report = run("unshare", "--net", "chroot", root, "/bin/quorate", "lock", "status", "-o", "json", code=1)
    assert "unreachable" in json.loads(report)["error"]


def test_each_package_has_the_manual_recipes_schema_and_completions():
    recipes = [f"recipes/{path.name}" for path in Path("recipes").iterdir()]
    wanted = ["bin/quorate", "system/quorate.service", "config.yaml", "schema/change.json", "third-party-licences"]
    wanted += ["man1/quorate.1.gz", "man1/quorate-rollout.1.gz", "completions/quorate", "/_quorate", "quorate.fish"]
    for listing in (
        run("dpkg", "-c", built(".deb")),
        run("rpm", "-qlp", built(".rpm")),
        run("tar", "-tf", built(".gz")),
    ):
        assert [name for name in wanted + recipes if f"{name}\n" not in listing] == []


def test_each_shell_loads_its_completions(unpacked):
    share = unpacked / "share"
    script = f"source {share}/bash-completion/completions/quorate; COMP_WORDS=(quorate rol); COMP_CWORD=1"
    assert run("bash", "-c", script + '; _quorate quorate rol quorate; echo "${COMPREPLY[@]}"') == "rollout\n"
    script = f"source {share}/fish/vendor_completions.d/quorate.fish; complete -C 'quorate rol'"
    assert run("fish", "--no-config", "-c", script, env={**os.environ, "HOME": str(unpacked)}).startswith("rollout")
    run("zsh", "-n", share / "zsh/site-functions/_quorate")


def test_the_rpm_asks_for_nothing_that_rpm_4_11_lacks():
    needs = re.findall(r"rpmlib\(\w+\) <= (\d+)\.(\d+)", run("rpm", "-qp", "--requires", built(".rpm")))
    assert needs and max((int(major), int(minor)) for major, minor in needs) <= (4, 11)
    assert run("rpm", "-qp", "--qf", "%{PAYLOADCOMPRESSOR}", built(".rpm")) == "gzip"
    assert run("dpkg-deb", "--field", built(".deb"), "Depends") == "\n"


def test_the_rpm_is_installed_upgraded_and_erased_in_a_scratch_root(unpacked, root, tmp_path):
    calls, config = root / "calls", root / "etc/quorate/config.yaml"
    # No systemd runs there. The lab's tests run the same scriptlets under a real one.
    (root / "bin/systemctl").write_text('#!/bin/sh\necho "$*" >>/calls\n')
    (root / "bin/systemctl").chmod(0o755)
    rpm = ("rpm", "--root", root, "--nodeps")
    run(*rpm, "--install", built(".rpm"))
    assert ADDED in run("chroot", root, "/usr/bin/quorate", *PLAN, "/master.yaml")
    assert (root / "etc/quorate/jobs.d").stat().st_mode & 0o777 == 0o700
    assert calls.read_text() == "--quiet enable quorate.service\n"

    config.write_text("snapshots: 2\n")
    run(*rpm, "--upgrade", RPM.pack(unpacked / "bin/quorate", tmp_path, revision=2))
    assert run("rpm", "--root", root, "-q", "--qf", "%{RELEASE}", "quorate") == "2"
    assert config.read_text() == "snapshots: 2\n" and len(calls.read_text().splitlines()) == 1

    journal = shutil.copytree("tests/fixtures/run-format-1", root / "var/lib/quorate/runs/old") / "journal.jsonl"
    whole = journal.read_text()
    journal.write_text("".join(whole.splitlines(keepends=True)[:12]))
    run(*rpm, "--erase", "quorate", code=1)
    journal.write_text(whole)
    run(*rpm, "--erase", "quorate")
    assert not (root / "usr/bin/quorate").exists() and journal.read_text() == whole
    assert calls.read_text().endswith("--quiet disable quorate.service\n")


def test_lintian_finds_no_error():
    run("lintian", "--allow-root", "--fail-on", "error", built(".deb"))


def test_rpmlint_finds_no_error():
    assert " 0 errors" in run("rpmlint", "--rpmlintrc", "packaging/quorate.rpmlintrc", built(".rpm"))
