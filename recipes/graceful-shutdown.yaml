apiVersion: quorate/v1
kind: Change
name: graceful-shutdown
description: >-
  Has a stopping apiserver serve on for a while, with /readyz failing, so that a load balancer lets go of it
  before a request fails. The balancer must check /readyz, since /healthz passes to the end.
parameters:
  delay:
    description: >-
      Longer than the balancer takes to notice, which is 6 s for haproxy's defaults. It is at most 25 s, since the
      kubelet kills the apiserver after 30. Unless you give it, a delay that is set stays.
    default: 10s
    pattern: '([1-9]|1\d|2[0-5])s'
edits:
  - component: kube-apiserver
    unless:
      - {flags: [shutdown-delay-duration], otherThan: '0[a-z]*', notGiven: delay}
    flags:
      set:
        shutdown-delay-duration: ${params.delay}
