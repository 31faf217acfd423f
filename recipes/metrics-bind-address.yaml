apiVersion: quorate/v1
kind: Change
name: metrics-bind-address
description: >-
  Lets Prometheus reach the controller-manager, the scheduler and etcd from other machines.
  etcd serves its metrics without authentication, so keep that port behind a firewall.
parameters:
  address:
    description: Where the controller-manager and scheduler listen. Their probes need loopback too.
    default: 0.0.0.0
    pattern: '0\.0\.0\.0|::'
  etcdPort:
    description: The port for etcd's metrics, on the master's own address.
    default: 2381
    pattern: '\d+'
edits:
  - component: etcd
    ifPresent: true
    flags:
      addMembers:
        listen-metrics-urls: ["http://${node.address}:${params.etcdPort}"]
  - component: kube-controller-manager
    ifPresent: true
    flags:
      set:
        bind-address: ${params.address}
  - component: kube-scheduler
    ifPresent: true
    flags:
      set:
        bind-address: ${params.address}
