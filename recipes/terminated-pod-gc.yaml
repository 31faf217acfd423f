apiVersion: quorate/v1
kind: Change
name: terminated-pod-gc
description: >-
  Deletes the oldest finished pods once there are more than a threshold.
  Kubernetes keeps 12,500 by default.
parameters:
  threshold:
    description: How many finished pods the cluster keeps.
    default: 1000
    pattern: '[1-9]\d*'
edits:
  - component: kube-controller-manager
    flags:
      set:
        terminated-pod-gc-threshold: ${params.threshold}
