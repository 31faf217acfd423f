apiVersion: quorate/v1
kind: Change
name: audit-logging
description: >-
  Logs API requests to a rotated file on each master.
  Health checks, events and leases are left out, and the bodies of secrets are never logged.
parameters:
  level:
    description: How much of each request to log.
    default: Metadata
    pattern: Metadata|Request|RequestResponse
  policyDir:
    description: Where the policy goes.
    default: /etc/kubernetes/audit
  logDir:
    description: Where audit.log goes.
    default: /var/log/kubernetes/audit
  maxAge:
    description: Days to keep rotated logs.
    default: 30
    pattern: '\d+'
  maxBackups:
    description: How many rotated logs to keep.
    default: 10
    pattern: '\d+'
  maxSize:
    description: Megabytes at which the log is rotated.
    default: 100
    pattern: '\d+'
when:
  kubernetes: ">=1.12"
edits:
  - component: kube-apiserver
    flags:
      set:
        audit-policy-file: ${params.policyDir}/policy.yaml
        audit-log-path: ${params.logDir}/audit.log
        audit-log-maxage: ${params.maxAge}
        audit-log-maxbackup: ${params.maxBackups}
        audit-log-maxsize: ${params.maxSize}
    volumes:
      - name: audit-policy
        hostPath: ${params.policyDir}
        pathType: Directory
        readOnly: true
      - name: audit-log
        hostPath: ${params.logDir}
        pathType: DirectoryOrCreate
        readOnly: false
    files:
      - path: ${params.logDir}
        directory: true
        secret: true
      - path: ${params.policyDir}/policy.yaml
        content: |
          apiVersion: audit.k8s.io/v1
          kind: Policy
          omitStages: [RequestReceived]
          rules:
            - level: None
              nonResourceURLs: ["/healthz*", "/livez*", "/readyz*", /version]
            - level: None
              resources:
                - {group: "", resources: [events]}
                - {group: events.k8s.io, resources: [events]}
                - {group: coordination.k8s.io, resources: [leases]}
            - level: Metadata
              resources:
                - {group: "", resources: [secrets, configmaps, serviceaccounts/token]}
                - {group: authentication.k8s.io, resources: [tokenreviews]}
            - level: ${params.level}
