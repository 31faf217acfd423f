apiVersion: quorate/v1
kind: Change
name: cis-control-plane
description: >-
  Sets the control-plane flags of the CIS Kubernetes Benchmark that need nothing else in place.
  It leaves out --anonymous-auth, which fails kubeadm's probes, --kubelet-certificate-authority,
  which needs signed kubelet certificates, and audit logging and encryption at rest.
  `quorate cis --fix` covers more, since it looks at your masters first.
parameters:
  terminatedPods:
    description: How many finished pods the cluster keeps. Unless you give it, any threshold that is set stays.
    default: 1000
    pattern: '[1-9]\d*'
  tlsMinVersion:
    description: The oldest TLS version that the apiserver accepts. Unless you give it, 1.3 stays.
    default: VersionTLS12
    pattern: VersionTLS1[23]
when:
  kubernetes: ">=1.13"
edits:
  - component: kube-apiserver
    ifPresent: true
    flags:
      set:
        profiling: false
        service-account-lookup: true
      addMembers:
        enable-admission-plugins: [NodeRestriction]
      removeMembers:
        enable-admission-plugins: [AlwaysAdmit]
        disable-admission-plugins: [NamespaceLifecycle, NodeRestriction, ServiceAccount]
  - component: kube-apiserver
    ifPresent: true
    unless:
      - {flags: [tls-min-version], matches: VersionTLS13, notGiven: tlsMinVersion}
    flags:
      set:
        tls-min-version: ${params.tlsMinVersion}
  - component: kube-controller-manager
    ifPresent: true
    flags:
      set:
        profiling: false
        use-service-account-credentials: true
  - component: kube-controller-manager
    ifPresent: true
    unless:
      - {flags: [terminated-pod-gc-threshold], notGiven: terminatedPods}
    flags:
      set:
        terminated-pod-gc-threshold: ${params.terminatedPods}
  - component: kube-controller-manager
    ifPresent: true
    unless: &loopback
      - {flags: [bind-address], matches: '127\..*|::1'}
    flags:
      set:
        bind-address: 127.0.0.1
    probeHost: 127.0.0.1
  - component: kube-scheduler
    ifPresent: true
    flags:
      set:
        profiling: false
  # With --config, the scheduler ignores --profiling.
  - component: kube-scheduler
    ifPresent: true
    if:
      - {flags: [config]}
    config:
      enableProfiling: false
  - component: kube-scheduler
    ifPresent: true
    unless: *loopback
    flags:
      set:
        bind-address: 127.0.0.1
    probeHost: 127.0.0.1
