apiVersion: quorate/v1
kind: Change
name: metrics-bind-address
description: >-
  Lets Prometheus reach the controller-manager, the scheduler and etcd from other machines.
  etcd serves its metrics without authentication, so keep that port behind a firewall.
  A component that listens beyond loopback already stays as it is, unless you give its parameter.
parameters:
  address:
    description: Where the controller-manager and scheduler listen. Their probes need loopback too.
    default: 0.0.0.0
    pattern: '0\.0\.0\.0|::'
  etcdPort:
    description: The port for etcd's metrics, on the master's own address.
    default: 2381
    pattern: '[1-9]\d{0,4}'
edits:
  - component: etcd
    ifPresent: true
    unless:
      - flags: [listen-metrics-urls]
        otherThan: '((https?://(127\.[\d.]+|\[::1\]|localhost):\d+|unixs?://[^,]+),?)+'
        notGiven: etcdPort
    flags:
      addMembers:
        listen-metrics-urls: ["http://${node.address}:${params.etcdPort}"]
  - component: kube-controller-manager
    ifPresent: true
    unless: &reachable
      - {flags: [bind-address], otherThan: '127\..*|::1', notGiven: address}
    flags:
      set:
        bind-address: ${params.address}
  - component: kube-scheduler
    ifPresent: true
    unless: *reachable
    flags:
      set:
        bind-address: ${params.address}
