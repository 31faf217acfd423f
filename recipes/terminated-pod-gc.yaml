apiVersion: quorate/v1
kind: Change
name: terminated-pod-gc
description: >-
  Deletes the oldest finished pods once there are more than a threshold.
  Kubernetes keeps 12,500 by default.
parameters:
  threshold:
    description: How many finished pods the cluster keeps. Unless you give it, a threshold that is set stays.
    default: 1000
    pattern: '[1-9]\d*'
edits:
  - component: kube-controller-manager
    if:
      - {flags: [terminated-pod-gc-threshold], matches: '0|-\d+', notGiven: threshold}
    refuse: >-
      kube-controller-manager has pod collection turned off. To turn it on, give --param threshold=COUNT.
  - component: kube-controller-manager
    unless:
      - {flags: [terminated-pod-gc-threshold], notGiven: threshold}
    flags:
      set:
        terminated-pod-gc-threshold: ${params.threshold}
