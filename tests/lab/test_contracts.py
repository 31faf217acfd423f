"""The ports' contracts, which the unit tests hold the simulator to, against real systemd, etcd and Kubernetes."""

import os
import re
from pathlib import Path

import pytest

from harness import ONE_MASTER
from harness.lab import SOURCE


@pytest.mark.on(ONE_MASTER, core=[ONE_MASTER])
def test_the_real_adapters_keep_the_same_contracts_as_the_simulated_ones(cluster):
    m1, built = cluster.m1, Path(os.environ.get("LAB_UNIT_TESTS") or SOURCE / "target/debug/unit-tests")
    assert built.exists(), f"`make unit-tests` builds {built}"
    m1.run("install", "/dev/stdin", "/root/unit-tests", stdin=built.read_bytes()).expect()

    def passed(*selection):
        output = m1.run("/root/unit-tests", "--test-threads=1", *selection).expect().stdout
        return set(re.findall(r"::(\w+) \.\.\. ok$", output, re.MULTILINE))

    real = passed("--include-ignored", "contracts::on_a_master", "contracts::real")
    assert real and real == passed("contracts::simulated")
    m1.run("rm", "/root/unit-tests").expect()
