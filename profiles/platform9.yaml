# Platform9 masters. nodelet renders one three-container pod from a template, and only its own
# restart, which takes the whole node down and up, renders it again.
apiVersion: quorate/v1
kind: Profile
name: platform9
detect:
  - /opt/pf9/nodelet/nodeletd
  - /opt/pf9/pf9-kube/conf/masterconfig
manifests: /etc/pf9/kube.d/master.yaml
kubelet: pf9-kubelet.service
kubeconfig: /etc/pf9/kube.d/kubeconfigs/admin.yaml

# The apiserver uses etcd's plain-HTTP loopback port, so its flags give no way to reach other
# members.
etcd:
  endpoints: [https://127.0.0.1:4001]
  ca: /etc/pf9/kube.d/certs/etcdctl/etcd/ca.crt
  cert: /etc/pf9/kube.d/certs/etcdctl/etcd/request.crt
  key: /etc/pf9/kube.d/certs/etcdctl/etcd/request.key

unmanaged:
  etcd: >-
    nodelet runs it as a container, and writes its environment file anew at every restart, so no
    edit would last
  kubelet: >-
    nodelet writes its unit and its configuration anew at every restart, so no edit would last

environment:
  - /etc/pf9/kube.env
  - /etc/pf9/kube_extra_opts.env
  - /etc/pf9/kube_override.env

endpointVariable: MASTER_IP

renewCertificates:
  - systemctl stop pf9-hostagent pf9-nodeletd
  - /opt/pf9/nodelet/nodeletd phases restart --regen-certs
  - /opt/pf9/nodelet/nodeletd phases status && systemctl start pf9-hostagent
renewalAdvice: >-
  This drains the node, stops its etcd outside quorate's lock and deletes its certificates, which only a reachable
  Vault can issue again. First see that `quorate health` can spare a voter.

# /etc/pf9/kube.d is left out because a restart rebuilds it.
sideFiles:
  - /etc/kubernetes
  - /var/log/kubernetes
  - /var/opt/pf9/kube/apiserver-config

template:
  # Every host has both files and uses one.
  byOs:
    centos: /opt/pf9/pf9-kube/conf/masterconfig/base/centos/master.yaml
    rhel: /opt/pf9/pf9-kube/conf/masterconfig/base/centos/master.yaml
    ubuntu: /opt/pf9/pf9-kube/conf/masterconfig/base/ubuntu/master.yaml
  rewrites: [__K8S_REGISTRY__]
  appends:
    kube-apiserver: [--enable-admission-plugins=NodeRestriction]
  flagVariables:
    kube-apiserver: API_SERVER_FLAGS
    kube-controller-manager: CONTROLLER_MANAGER_FLAGS
    kube-scheduler: SCHEDULER_FLAGS

agents:
  # pf9-hostagent is stopped first, because it would start nodeletd again.
  units: [pf9-hostagent.service, pf9-nodeletd.service]
  # A newly started nodeletd rebuilds the node and deletes its certificates if one check fails.
  check: [/opt/pf9/nodelet/nodeletd, phases, status]
  status:
    file: /var/opt/pf9/kube_status
    writer: pf9-nodeletd.service
    timestamp: status_check_timestamp
    ready:
      pf9_kube_node_state: ok
      pf9_kube_service_state: "true"
    busy:
      pf9_kube_node_state: [converging, retrying]
    matchesEnvironment:
      pf9_cluster_id: CLUSTER_ID
      pf9_cluster_role: ROLE

restart:
  command: [/opt/pf9/nodelet/nodeletd, phases, restart]
  # nodeletd runs each phase through sudo, and a unit has no terminal.
  precheck:
    command: [/usr/bin/sudo, -n, /bin/true]
    advice: If sudoers has `requiretty`, add `Defaults:root !requiretty`.
  disrupts: [etcd, kube-apiserver, kube-controller-manager, kube-scheduler]
  # nodelet's drain ignores disruption budgets and discards emptyDir data, so quorate drains first.
  drains: true
  cordonAnnotation: UserNodeCordon
  waitsFor: [kube-apiserver]
  refusesSwapUnless: ALLOW_SWAP
  quote:
    - "Error starting phase:"
    - Failed to cleanly stop pf9 kube
    - cannot run this command while
  notes:
    - The restart moves the virtual IP away, and applies any pending edit of /etc/pf9/kube*.env.

# The template comes with the pf9-kube package.
installer:
  programs: [dpkg, rpm, yum, dnf]
