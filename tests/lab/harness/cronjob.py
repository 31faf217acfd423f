"""A CronJob that has missed more than 100 starts, which stops it for good on Kubernetes 1.20."""

import json
from datetime import UTC, datetime, timedelta
from typing import Any

from .master import Master
from .waiting import wait_for


class CronJob:
    def __init__(self, master: Master, name: str = "kube-system/ip-reconciler") -> None:
        self._master = master
        self.namespace, self.name = name.split("/")

    def _kubectl(self, *args: str, stdin: object = None) -> Any:
        return self._master.kubectl("-n", self.namespace, *args, stdin=json.dumps(stdin)).expect().json()

    def create_stuck(self) -> None:
        """Returns once the controller has said that it gave up. Only the 1.20 controller does."""
        container = {"name": "job", "image": "lab.invalid/pause:lab", "command": ["busybox", "true"]}
        pod = {"hostNetwork": True, "restartPolicy": "Never", "containers": [container]}
        spec = {"schedule": "* * * * *", "suspend": True, "jobTemplate": {"spec": {"template": {"spec": pod}}}}
        manifest = {"apiVersion": "batch/v1beta1", "kind": "CronJob", "metadata": {"name": self.name}, "spec": spec}
        self.delete()
        created = self._kubectl("create", "-f", "-", "-o", "json", stdin=manifest)
        created["status"] = {"lastScheduleTime": f"{datetime.now(UTC) - timedelta(hours=3):%Y-%m-%dT%H:%M:%SZ}"}
        status = f"/apis/batch/v1beta1/namespaces/{self.namespace}/cronjobs/{self.name}/status"
        self._kubectl("replace", "--raw", status, "-f", "-", stdin=created)
        self._kubectl("patch", "cronjob", self.name, "-p", '{"spec": {"suspend": false}}', "-o", "json")

        selector = f"involvedObject.uid={created['metadata']['uid']},reason=FailedNeedsStart"
        wait_for(
            lambda: self._kubectl("get", "events", "--field-selector", selector, "-o", "json")["items"],
            90,
            f"{self.name} to miss too many starts",
            interval=1,
        )
        if jobs := self.jobs():
            raise AssertionError(f"{self.name} is not stuck: it created {jobs}")

    def jobs(self) -> list[str]:
        return [
            job["metadata"]["name"]
            for job in self._kubectl("get", "jobs", "-o", "json")["items"]
            if any(owner["name"] == self.name for owner in job["metadata"].get("ownerReferences", []))
        ]

    def wait_for_job(self, deadline: float = 120) -> list[str]:
        return wait_for(self.jobs, deadline, f"a Job of {self.name}", interval=1)

    def delete(self) -> None:
        """Its Jobs too, so that they cannot pass for those of a later CronJob of the same name."""
        for target in (f"cronjob/{self.name}", *(f"job/{job}" for job in self.jobs())):
            self._master.kubectl("-n", self.namespace, "delete", "--ignore-not-found", target).expect()
