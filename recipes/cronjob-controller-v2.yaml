apiVersion: quorate/v1
kind: Change
name: cronjob-controller-v2
description: >-
  On Kubernetes 1.20, a CronJob that misses 100 starts never runs again.
  This turns on the second CronJob controller, which has no such limit.
when:
  kubernetes: ">=1.20, <1.21"
edits:
  - component: kube-controller-manager
    featureGates:
      CronJobControllerV2: true
verify:
  - cronJobSchedules: kube-system/ip-reconciler
