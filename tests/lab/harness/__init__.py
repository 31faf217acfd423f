"""What a test needs to drive the lab and to watch it."""

from .client import Client
from .cluster import Cluster
from .command import Background, Result
from .cronjob import CronJob
from .lab import (
    EXTERNAL,
    FIVE_MASTERS,
    KINDS,
    KUBEADM,
    KUBEADM_1_33,
    KUBESPRAY,
    ONE_MASTER,
    PLATFORM9,
    QUICK_1_20,
    QUICK_1_34,
)
from .master import AGENTS, APISERVER, COMPONENTS, CONTROLLER_MANAGER, ETCD, SCHEDULER, Master, Process
from .observer import Observer
from .timeline import Disruption, Overlap, Sample, Span
from .waiting import wait_for
from .workstation import Workstation

__all__ = [
    "AGENTS",
    "APISERVER",
    "COMPONENTS",
    "CONTROLLER_MANAGER",
    "ETCD",
    "EXTERNAL",
    "FIVE_MASTERS",
    "KINDS",
    "KUBEADM",
    "KUBEADM_1_33",
    "KUBESPRAY",
    "ONE_MASTER",
    "PLATFORM9",
    "QUICK_1_20",
    "QUICK_1_34",
    "SCHEDULER",
    "Background",
    "Client",
    "Cluster",
    "CronJob",
    "Disruption",
    "Master",
    "Observer",
    "Overlap",
    "Process",
    "Result",
    "Sample",
    "Span",
    "Workstation",
    "wait_for",
]
