apiVersion: quorate/v1
kind: Change
name: etcd-quota
description: >-
  Sets the size at which etcd stops taking writes, which is 2 GiB by default.
  If it has stopped already, apply this with --break-glass on every master, then run `etcdctl alarm disarm`.
parameters:
  bytes:
    description: The quota. etcd advises 8Gi at most. Unless you give it, a larger one stays.
    default: 8Gi
    unit: bytes
    pattern: '[1-9]\d*'
edits:
  - component: etcd
    unless:
      - {flags: [quota-backend-bytes], atLeast: "${params.bytes}", notGiven: bytes}
      # Below zero, etcd has no quota at all.
      - {flags: [quota-backend-bytes], matches: '-[1-9]\d*', notGiven: bytes}
    flags:
      set:
        quota-backend-bytes: ${params.bytes}
