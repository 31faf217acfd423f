"""A MinIO on the lab's network, and an operator's key for the copies of backups."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .command import Background, Result
from .lab import NAMESPACE, SCRIPT
from .master import Master
from .waiting import wait_for

ADDRESS = "192.0.2.1"
ENDPOINT = f"https://{ADDRESS}:9000"
USER, PASSWORD = "lab", "not-a-secret"
SETTINGS = "/etc/quorate/config.d/backup.yaml"
IDENTITY = "/root/backup.key"


def run(*argv: str | Path) -> Result:
    return Background(None, ["ip", "netns", "exec", NAMESPACE, *map(str, argv)]).wait(120)


class Operator:
    """Has the commands `age` and `tar`, and a key."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tools = Path(subprocess.check_output([SCRIPT, "fetch-s3"], text=True).strip())
        run(self.tools / "age-keygen", "-o", folder / "key").expect()
        self.identity = (folder / "key").read_text()
        self.recipient = run(self.tools / "age-keygen", "-y", folder / "key").expect().stdout.strip()

    def configure(self, master: Master, copy_to: str, **more: object) -> None:
        master.write(SETTINGS, json.dumps({"backup": {"copyTo": copy_to, "recipients": [self.recipient], **more}}))

    def open(self, copy: Path) -> Path:
        """Unpacks a copy, and checks its sums."""
        (target := self.folder / "opened").mkdir()
        script = 'set -o pipefail; "$1" -d -i "$2" "$3" | tar -x -C "$4" && cd "$4" && sha256sum --quiet -c SHA256SUMS'
        run("bash", "-c", script, "open", self.tools / "age", self.folder / "key", copy, target).expect()
        return target


class Bucket:
    URL = "s3://backups/lab"

    def __init__(self, operator: Operator) -> None:
        self.operator, self.certificate = operator, operator.folder / "certs/public.crt"

    def request(self, path: str, *options: str | Path) -> Result:
        signed = ("--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{USER}:{PASSWORD}")
        unhashed = ("--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD")
        return run("curl", "-fsS", "--cacert", self.certificate, *signed, *unhashed, *options, f"{ENDPOINT}/{path}")

    def configure(self, master: Master, password: str = PASSWORD, **more: object) -> None:
        master.write("/root/s3.env", f"AWS_ACCESS_KEY_ID={USER}\nAWS_SECRET_ACCESS_KEY={password}\n")
        master.write("/root/s3.crt", self.certificate.read_text())
        s3 = {"endpoint": ENDPOINT, "credentials": "/root/s3.env", "ca": "/root/s3.crt"}
        self.operator.configure(master, self.URL, **{"s3": s3, **more})

    def download(self, url: str) -> Path:
        self.request(url.removeprefix("s3://"), "-o", path := self.operator.folder / "copy").expect()
        return path


@contextmanager
def minio(operator: Operator) -> Iterator[Bucket]:
    folder, bucket = operator.folder, Bucket(operator)
    bucket.certificate.parent.mkdir()
    subject = ("-subj", "/CN=minio", "-addext", f"subjectAltName=IP:{ADDRESS}", "-addext", "basicConstraints=CA:FALSE")
    files = ("-keyout", folder / "certs/private.key", "-out", bucket.certificate)
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", *subject, *files).expect()
    settings = [f"MINIO_ROOT_USER={USER}", f"MINIO_ROOT_PASSWORD={PASSWORD}", "MINIO_UPDATE=off", "MINIO_BROWSER=off"]
    serve = [f"{operator.tools}/minio", "server", "--address", f"{ADDRESS}:9000", "--certs-dir", f"{folder}/certs"]
    # Without MINIO_CI_CD it refuses to keep its data on the root disk.
    environment = ["env", "-i", f"HOME={folder}", "MINIO_CI_CD=1", *settings]
    server = Background(None, ["ip", "netns", "exec", NAMESPACE, *environment, *serve, f"{folder}/data"])
    try:
        wait_for(lambda: bucket.request("backups", "-X", "PUT").expect(), 60, "MinIO")
        yield bucket
    finally:
        server.kill()
