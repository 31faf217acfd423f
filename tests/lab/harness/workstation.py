"""An operator's machine on the lab's network, with an ordinary account on each master."""

import shutil
import subprocess
from pathlib import Path

from .cluster import Cluster
from .command import Background, Result
from .lab import NAMESPACE, SOURCE

ACCOUNT = """
id sre || useradd -m -p '*' sre
install -d -o sre ~sre/.ssh
cat >~sre/.ssh/authorized_keys
"""
# For the quick start and Ansible, which install the package. The shipped rule is for quorate alone.
ADMINISTRATOR = "sre ALL=(ALL) NOPASSWD: ALL\n"


class Workstation:
    """Its `ssh` and `scp` know the masters by name, and nothing of the host's own configuration."""

    def __init__(self, cluster: Cluster, folder: Path, *, administrator: bool = False) -> None:
        self.folder = folder
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
        options = f"User sre\nIdentityFile {folder}/key\nUserKnownHostsFile {folder}/known\n"
        options += "BatchMode yes\nStrictHostKeyChecking accept-new\nLogLevel ERROR\n"
        (folder / "config").write_text(options + "".join(f"Host {m}\nHostName {m.address}\n" for m in cluster))
        (folder / "bin").mkdir()
        for name in ("ssh", "scp", "sftp"):
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {shutil.which(name)} -F {folder}/config "$@"\n')
            (folder / "bin" / name).chmod(0o755)
        rule = ADMINISTRATOR if administrator else (SOURCE / "examples/sudoers").read_text()
        for master in cluster:
            master.run("bash", "-ec", ACCOUNT, stdin=(folder / "key.pub").read_text()).expect()
            master.write("/etc/sudoers.d/quorate", rule)

    def command(self, *argv: str) -> list[str]:
        settings = (f"HOME={self.folder}", f"PATH={self.folder}/bin:/usr/bin:/bin", "LC_ALL=C.UTF-8")
        return ["ip", "netns", "exec", NAMESPACE, "env", "-i", "-C", str(self.folder), *settings, *argv]

    def start(self, *argv: str, stdin: str = "") -> Background:
        return Background(None, self.command(*argv), stdin)

    def run(self, *argv: str, stdin: str = "", deadline: float = 900) -> Result:
        result = self.start(*argv, stdin=stdin).wait(deadline)
        print(result)
        return result
