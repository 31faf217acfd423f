"""What a job's command is given and what others see of it, and which packages `os-patches` chooses."""

import pytest

from harness import ONE_MASTER, wait_for
from harness.jobs import installed, shipped, written

pytestmark = pytest.mark.on(ONE_MASTER)
RUN = ("--yes", "-o", "json")
REPOSITORIES = r"""
mkdir -p /run/apt-lab/{lists/partial,none} && cd /run/apt-lab
build() { # build FOLDER NAME VERSION [DEPENDS]
  mkdir -p p/DEBIAN $1
  printf 'Package: %s\nVersion: %s\nArchitecture: all\nMaintainer: lab\nDescription: lab\n' $2 $3 >p/DEBIAN/control
  [ -z "${4:-}" ] || echo "Depends: $4" >>p/DEBIAN/control
  dpkg-deb -b p $1/$2.deb
  printf 'Filename: ./%s.deb\nSize: %s\nSHA256: %s\n\n' $2 $(stat -c %s $1/$2.deb) $(sha256sum <$1/$2.deb | cut -c-64) |
    cat p/DEBIAN/control - >>$1/Packages
}
build old overtaken 1; build old already-fixed 2; build old crun-lab 1; build old ordinary 1
dpkg -i old/*.deb
build Lab-Security overtaken 2; build Lab-Security already-fixed 2; build Lab-Security crun-lab 2
build Lab-Updates overtaken 3; build Lab-Updates already-fixed 3; build Lab-Updates ordinary 2
for label in Lab-Security Lab-Updates; do
  sum="$(sha256sum <$label/Packages | cut -c-64) $(stat -c %s $label/Packages)"
  printf 'Label: %s\nSuite: lab\nDate: %s\nSHA256:\n %s Packages\n' $label "$(date -Ru)" "$sum" >$label/Release
  echo "deb [trusted=yes] file:$PWD/$label ./" >>sources.list
done
printf 'Dir::%s "/run/apt-lab/%s";\n' Etc::SourceList sources.list Etc::SourceParts none State::Lists lists >apt.conf
"""
PACKAGES = ("already-fixed", "crun-lab", "ordinary", "overtaken")


def test_systemd_is_told_nothing_of_a_commands_arguments_and_parameters(cluster):
    m1, odd = cluster.m1, "s3cret %s $HOME 'a'"
    script = 'printf "%s|%s" "$0" "$ODD" >/run/given; until [ -e /run/seen ]; do sleep 0.1; done'
    with installed([m1], written(command=["/bin/sh", "-c", script, odd], parameters={"ODD": odd})) as name:
        run = m1.start_quorate("jobs", "run", name, *RUN)
        wait_for(lambda: m1.run("cat", "/run/given").stdout == f"{odd}|{odd}", 30, "the command")
        shown = m1.sh("systemctl show 'quorate-*'; cat /run/systemd/transient/quorate-*").expect().stdout
        assert "/run/quorate-commands/" in shown and "s3cret" not in shown
        assert m1.run("stat", "-c", "%a", "/run/quorate-commands").stdout == "700\n"
        m1.write("/run/seen", "")
        run.wait().expect()
    assert m1.sh("rm /run/given /run/seen; ls -A /run/quorate-commands").stdout == ""


def test_a_fix_that_an_update_has_overtaken_is_installed_and_the_runtime_is_kept(cluster):
    m1 = cluster.m1
    m1.run("bash", "-ec", REPOSITORIES).expect()
    job = shipped(m1, "os-patches").replace("reboot: true", "reboot: false\nallowOutage: true")
    job = job.replace("parameters:", "parameters:\n  APT_CONFIG: /run/apt-lab/apt.conf")
    with installed([m1], job) as name:
        results = [m1.quorate("jobs", "run", name, *RUN).expect().json()["result"] for _ in range(2)]
    assert results == ["succeeded", "not-due"]
    assert m1.run("dpkg-query", "-Wf", "${Version}", *PACKAGES).expect().stdout == "2113"
    m1.sh(f"dpkg -P {' '.join(PACKAGES)} && rm -r /run/apt-lab").expect()
