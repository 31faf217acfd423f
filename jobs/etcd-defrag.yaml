apiVersion: quorate/v1
kind: Job
name: etcd-defrag
description: Defragments the etcd members that waste much space, with the leader last.
schedule: "R R * * *"
builtin: defragment-etcd
parameters:
  # A member is due if this much of its database is unused,
  unusedPercent: 45
  # and the database is at least this large.
  minSize: 100Mi
