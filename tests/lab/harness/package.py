"""quorate's packages, and the two programs that install them."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .command import Background
from .lab import SOURCE, lab
from .master import Master


@dataclass(frozen=True)
class Format:
    name: str
    installer: str
    remover: str

    def pack(self, binary: str | Path, folder: Path, revision: int = 1) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        settings = {**os.environ, "REVISION": str(revision)}
        subprocess.run([SOURCE / "packaging/pack", binary, folder, self.name], env=settings, check=True)
        return next(folder.glob(f"quorate*-{revision}[._]*.{self.name}"))

    def install(self, master: Master, package: Path) -> None:
        copy = f"/var/cache/{package.name}"
        master.write(copy, package.read_bytes())
        master.sh(f"{self.installer} {copy} && rm {copy}").expect()

    def remove(self, master: Master) -> Background:
        return master.start(*self.remover.split(), "quorate")


DEB = Format("deb", "dpkg --install", "dpkg --remove")
# Debian's rpm knows of no /bin/sh.
RPM = Format("rpm", "rpm --upgrade --nodeps", "rpm --erase")


def last_release(folder: Path) -> Path:
    lab("pack-release", folder)
    return next(folder.glob("*.deb"))


def purge(master: Master) -> None:
    master.run("dpkg", "--purge", "quorate").expect()
