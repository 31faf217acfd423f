apiVersion: quorate/v1
kind: Change
name: cis-control-plane
description: >-
  Sets the control-plane flags of the CIS Kubernetes Benchmark that need nothing else in place.
  It leaves out --anonymous-auth, which fails kubeadm's probes, --kubelet-certificate-authority,
  which needs signed kubelet certificates, and audit logging and encryption at rest.
parameters:
  terminatedPods:
    description: How many finished pods the cluster keeps.
    default: 1000
    pattern: '[1-9]\d*'
  tlsMinVersion:
    description: The oldest TLS version that the apiserver accepts.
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
        tls-min-version: ${params.tlsMinVersion}
      addMembers:
        enable-admission-plugins: [NodeRestriction]
      removeMembers:
        enable-admission-plugins: [AlwaysAdmit]
        disable-admission-plugins: [NamespaceLifecycle, NodeRestriction, ServiceAccount]
  - component: kube-controller-manager
    ifPresent: true
    flags:
      set:
        bind-address: 127.0.0.1
        profiling: false
        terminated-pod-gc-threshold: ${params.terminatedPods}
        use-service-account-credentials: true
  - component: kube-scheduler
    ifPresent: true
    flags:
      set:
        bind-address: 127.0.0.1
        profiling: false
