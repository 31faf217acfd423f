"""Whether `os-patches` asks for a reboot on a host with rpm. The database is real, and in a folder of its own."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

pytestmark = pytest.mark.core
JOB = yaml.safe_load((Path(__file__).parents[2] / "jobs/os-patches.yaml").read_text())
SPEC = "Name: {}\nVersion: 1\nRelease: 1\nSummary: lab\nLicense: none\nBuildArch: noarch\n%description\n%files\n"


def test_only_a_core_package_that_is_newer_than_the_boot_calls_for_a_reboot(tmp_path):
    (tmp_path / ".rpmmacros").write_text(f"%_dbpath {tmp_path}/db\n%_rpmdir {tmp_path}\n")
    without_apt = tmp_path / "bin"
    without_apt.mkdir()
    for program in ("rpm", "awk", "sort", "tail", "mktemp", "rm"):
        (without_apt / program).symlink_to(shutil.which(program))
    home = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}

    def reboots_after(name, **clock):
        (tmp_path / "spec").write_text(SPEC.format(name))
        subprocess.run(["rpmbuild", "-bb", tmp_path / "spec"], env=home, check=True)
        package = tmp_path / f"noarch/{name}-1-1.noarch.rpm"
        subprocess.run(["rpm", "-i", "--justdb", "--nodeps", "--noplugins", package], env=home | clock, check=True)
        code = subprocess.run(JOB["rebootIf"], env=home | {"PATH": str(without_apt)}, check=False).returncode
        return {0: True, 1: False}[code]

    assert not reboots_after("glibc", SOURCE_DATE_EPOCH="1000000000")
    assert not reboots_after("tzdata")
    assert reboots_after("kernel")
