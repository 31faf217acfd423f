# All that quorate asks of the Kubernetes API, for when it should not use the master's admin
# kubeconfig. Make a kubeconfig for the user `quorate`, and name it as `kubeconfig` in config.yaml.
# Leave out `quorate-pod-clean-up` unless that job runs, and `quorate-drain` unless a change or a job
# drains. Without `quorate-client-proof`, a change that restarts the apiserver takes `--accept clients`.
# `quorate-kubelet` is only for `cis` and for changes to the kubelet.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: quorate}
rules:
  - {nonResourceURLs: [/readyz, /healthz, /version], verbs: [get]}
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  # For asking a controller-manager or scheduler whether it leads, and an apiserver which APIs are in use.
  - {nonResourceURLs: [/metrics], verbs: [get]}
  # For `doctor`, and for a change's `verify`.
  - {apiGroups: [batch], resources: [cronjobs], verbs: [get, list]}
  # For a drain, and for lowering --terminated-pod-gc-threshold before Kubernetes 1.25.
  - {apiGroups: ["", batch], resources: [pods, jobs], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: quorate, namespace: kube-system}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kubeadm-config], verbs: [get, update]}
  - apiGroups: [coordination.k8s.io, ""]
    resources: [leases, endpoints]
    resourceNames: [kube-controller-manager, kube-scheduler]
    verbs: [get]
  # Only for a change to those two. Without it, their next leader comes 15 s later.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [kube-controller-manager, kube-scheduler]
    verbs: [update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: quorate, namespace: default}
rules:
  - {apiGroups: [""], resources: [endpoints], resourceNames: [kubernetes], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: quorate-pod-clean-up}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: quorate}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: quorate}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: quorate}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: quorate, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: quorate}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: quorate}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: quorate, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: quorate}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: quorate}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: quorate-pod-clean-up}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: quorate-pod-clean-up}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: quorate}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: quorate-client-proof}
rules:
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
  # quorate asks for their names alone, but no right covers only that.
  - {apiGroups: [""], resources: [secrets], verbs: [list]}
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], verbs: [list]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: quorate-client-proof}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: quorate-client-proof}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: quorate}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: quorate-client-proof, namespace: kube-public}
rules:
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [default], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: quorate-client-proof, namespace: kube-public}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: quorate-client-proof}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: quorate}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: quorate-drain}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: quorate-drain}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: quorate-drain}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: quorate}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: quorate-kubelet}
rules:
  # quorate reads only /configz and /stats, but this right also lets its holder run commands in any pod.
  - {apiGroups: [""], resources: [nodes/proxy], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: quorate-kubelet}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: quorate-kubelet}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: quorate}]
