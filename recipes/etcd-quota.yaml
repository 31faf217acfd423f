apiVersion: quorate/v1
kind: Change
name: etcd-quota
description: >-
  Sets the size at which etcd stops taking writes, which is 2 GiB by default.
  If it has stopped already, apply this with --break-glass on every master, then run `etcdctl alarm disarm`.
parameters:
  bytes:
    description: The quota. etcd advises 8 GiB at most.
    default: 8589934592
    pattern: '[1-9]\d*'
edits:
  - component: etcd
    flags:
      set:
        quota-backend-bytes: ${params.bytes}
