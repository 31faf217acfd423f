apiVersion: quorate/v1
kind: Change
name: audit-logging
description: >-
  Logs API requests to a rotated file on each master.
  Health checks, events and leases are left out, and the bodies of secrets are never logged.
  A policy, a log and its limits that are there already stay, but for the parameters that you give.
parameters:
  level:
    description: How much of each request to log. Giving it replaces a policy that is there.
    default: Metadata
    pattern: Metadata|Request|RequestResponse
  policy:
    description: A policy file of your own, which travels with the change. It replaces a policy that is there.
    optional: true
    example: policy.yaml
  policyDir:
    description: Where the policy goes.
    default: /etc/kubernetes/audit
  logDir:
    description: Where audit.log goes.
    default: /var/log/kubernetes/audit
  maxAge:
    description: Days to keep rotated logs. 0 is no limit.
    default: 30
    # The apiserver reads 030 as octal.
    pattern: '0|[1-9]\d*'
  maxBackups:
    description: How many rotated logs to keep. 0 is no limit.
    default: 10
    pattern: '0|[1-9]\d*'
  maxSize:
    description: Megabytes at which the log is rotated. 0 leaves it to the apiserver.
    default: 100
    pattern: '0|[1-9]\d*'
when:
  kubernetes: ">=1.12"
edits:
  - component: kube-apiserver
    unless:
      - {flags: [audit-policy-file], notGiven: level}
      - {given: policy}
    flags: &policy-flag
      set:
        audit-policy-file: ${params.policyDir}/policy.yaml
    volumes: &policy-volume
      - name: audit-policy
        hostPath: ${params.policyDir}
        pathType: Directory
        readOnly: true
    files:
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
  - component: kube-apiserver
    if:
      - {given: policy}
    unless:
      - {given: level}
    flags: *policy-flag
    volumes: *policy-volume
    files:
      - path: ${params.policyDir}/policy.yaml
        upload: ${params.policy}
  - component: kube-apiserver
    if:
      - {given: policy}
    unless:
      - {notGiven: level}
    refuse: A policy of your own has its own levels. Give policy or level, not both.
  - component: kube-apiserver
    if:
      - flags: [audit-policy-file]
        otherThan: ${params.policyDir}/*policy\.yaml
        given: policyDir
        notGiven: level
    unless:
      - {given: policy}
    refuse: >-
      kube-apiserver has an audit policy outside policyDir. Leave policyDir out to keep that policy,
      or give --param level=Metadata to replace it.
  - component: kube-apiserver
    unless:
      - {flags: [audit-log-path], notGiven: logDir}
    flags:
      set:
        audit-log-path: ${params.logDir}/audit.log
    volumes:
      - name: audit-log
        hostPath: ${params.logDir}
        pathType: DirectoryOrCreate
        readOnly: false
    files:
      - path: ${params.logDir}
        directory: true
        secret: true
  # Any one limit can delete logs that the others would keep, so the defaults are only for a new log.
  - component: kube-apiserver
    unless:
      - flags: &log [audit-log-maxage, audit-log-maxbackup, audit-log-maxsize, audit-log-path]
        notGiven: maxAge
    flags:
      set:
        audit-log-maxage: ${params.maxAge}
  - component: kube-apiserver
    unless:
      - {flags: *log, notGiven: maxBackups}
    flags:
      set:
        audit-log-maxbackup: ${params.maxBackups}
  - component: kube-apiserver
    unless:
      - {flags: *log, notGiven: maxSize}
    flags:
      set:
        audit-log-maxsize: ${params.maxSize}
  - component: kube-apiserver
    if:
      - {file: "${params.logDir}/audit-*", notGiven: maxAge}
      - {file: "${params.logDir}/audit-*", notGiven: maxBackups}
    unless:
      - {flags: *log}
    refuse: >-
      ${params.logDir} holds rotated audit logs, which the default limits may delete.
      Give --param maxAge=DAYS and --param maxBackups=COUNT, where 0 is no limit, or move the logs.
