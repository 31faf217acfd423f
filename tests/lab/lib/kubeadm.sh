# shellcheck shell=bash
# The kubeadm flavour: `kubeadm init` and `kubeadm join` build masters behind an endpoint, and a worker.

TOKEN=abcdef.0123456789abcdef
CERTIFICATE_KEY=0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef

pod_subnet() { echo "10.244.$1.0/24"; }

run_kubeadm() { # run_kubeadm N ARGUMENT...
  local output
  output=$(on "$1" kubeadm "${@:2}" 2>&1) || die "$(host_name "$1"): $(tail -n 20 <<<"$output")"
}

# The preflight would look for the kernel's configuration and modules, which are the host's, and for a
# later patch of an external etcd than Debian has.
node_registration() { # node_registration [KEYS]
  echo "nodeRegistration: {ignorePreflightErrors: [SystemVerification, ExternalEtcdVersion], ${1:-}}"
}

init_configuration() { # init_configuration KEYS_OF_NODE_REGISTRATION
  cat <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens: [{token: $TOKEN}]
certificateKey: $CERTIFICATE_KEY
localAPIEndpoint: {advertiseAddress: $(address 1)}
$(node_registration "${1:-}")
END
}

join_configuration() { # join_configuration N ENDPOINT [KEYS OF nodeRegistration]
  cat <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: JoinConfiguration
discovery: {bootstrapToken: {apiServerEndpoint: "$2", token: $TOKEN, unsafeSkipCAVerification: true}}
$(node_registration "${3:-}")
END
  ! is_master "$1" ||
    echo "controlPlane: {certificateKey: $CERTIFICATE_KEY, localAPIEndpoint: {advertiseAddress: $(address "$1")}}"
}

# The disk and the table of connections are the host's, so neither is managed from here.
kubeadm_cluster_configuration() {
  cat <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v$(setting version)
controlPlaneEndpoint: $ENDPOINT
imageRepository: lab.invalid
networking: {podSubnet: 10.244.0.0/16}
etcd: {local: {imageTag: "$(etcd_tag)"}}
dns: {disabled: true}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", imagefs.available: "0%"}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
END
}

kubeadm_write_disk() { # kubeadm_write_disk N
  local disk units
  disk=$(disk "$1") units=$disk/usr/lib/systemd/system
  mkdir -p "$disk"/{etc/kubernetes/manifests,usr/bin} "$units/kubelet.service.d"
  ln -s /lab/bin/kubelet "$disk/usr/bin/"
  install -m 644 "$HERE/kubeadm/kubelet.service" "$units/"
  install -m 644 "$HERE/kubeadm/10-kubeadm.conf" "$units/kubelet.service.d/"
  ln -s /usr/lib/systemd/system/kubelet.service "$disk/etc/systemd/system/multi-user.target.wants/"
  cat "$HERE/kubeadm/containerd.toml" >>"$disk/etc/containerd/config.toml"
  if (($1 == 1)); then
    init_configuration "" && echo --- && kubeadm_cluster_configuration
  else
    join_configuration "$1" "$ENDPOINT"
  fi >"$disk/etc/kubernetes/kubeadm.yaml"
  write_pod_network "$1"
  trust_registries "$1"
  if is_master "$1"; then
    ln -s /etc/kubernetes/admin.conf "$disk/root/.kube/config"
  else
    copy_image_store "$1"
    write_registries "$1"
  fi
}

# Each host routes a subnet of its own, as flannel's host-gw mode does.
write_pod_network() { # write_pod_network N
  local folder n
  folder=$(disk "$1")/etc/cni/net.d
  rm "$folder/lo.conf"
  cat >"$folder/10-lab.conflist" <<END
{"cniVersion": "0.3.1", "name": "lab", "plugins": [{"type": "ptp",
  "ipam": {"type": "host-local", "dataDir": "/run/cni", "subnet": "$(pod_subnet "$1")", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
  ip netns exec "$NS-m$1" sysctl -qw net.ipv4.ip_forward=1
  for n in $(hosts); do ((n == $1)) || ip -n "$NS-m$1" route add "$(pod_subnet "$n")" via "$(address "$n")"; done
}

kubeadm_join() { run_kubeadm "$1" join --config /etc/kubernetes/kubeadm.yaml; }

# etcd takes one learner at a time.
join_all_hosts() {
  local n worker
  kubeadm_join "$(setting hosts)" &
  worker=$!
  for n in $(masters | tail -n +2); do kubeadm_join "$n"; done
  wait "$worker"
  until_ok 240 "the nodes to be Ready" nodes_ready
  until_ok 240 "the pods to be Ready" pods_ready "$1"
}

kubeadm_start() {
  start_registries "$(setting hosts)"
  set_endpoint healthz
  run_kubeadm 1 init --config /etc/kubernetes/kubeadm.yaml --upload-certs
  until_ok 60 "m1 to hold the virtual address" address_has_settled
  join_all_hosts $((4 * $(setting count) + $(setting hosts)))
}
