# shellcheck shell=bash
# The quick flavour: kubeadm writes the certificates, kubeconfigs and four static pods, and all masters start at once.

init_phase() { # init_phase N PHASE...
  run_kubeadm "$1" init phase "${@:2}" --config /etc/kubernetes/kubeadm.yaml
}

etcd_peers() { # etcd_peers SCHEME
  local n
  for n in $(masters); do echo "m$n=$1://$(address "$n"):2380"; done | paste -sd,
}

has_etcd_pod() { [[ $(setting flavour) == quick ]]; }

quick_config() { # quick_config N
  local version peers api=v1beta4 extra
  version=$(setting version)
  peers=$(etcd_peers https)
  extra="[{name: initial-cluster, value: \"$peers\"}]"
  [[ $version != 1.20.* ]] || api=v1beta2 extra="{initial-cluster: \"$peers\"}"
  cat <<END
apiVersion: kubeadm.k8s.io/$api
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: $(address "$1")}
nodeRegistration: {name: m$1, criSocket: "unix:///run/containerd/containerd.sock"}
---
apiVersion: kubeadm.k8s.io/$api
kind: ClusterConfiguration
kubernetesVersion: v$version
imageRepository: lab.invalid
etcd: {local: {imageTag: "$(etcd_tag)", extraArgs: $extra}}
END
}

quick_write_disk() { # quick_write_disk N
  local disk remote=
  disk=$(disk "$1")
  copy_image_store "$1"
  mkdir -p "$disk/etc/kubernetes/manifests"
  ln -s /etc/kubernetes/admin.conf "$disk/root/.kube/config"
  quick_config "$1" >"$disk/etc/kubernetes/kubeadm.yaml"
  kubelet_config /etc/kubernetes/manifests /etc/kubernetes/pki/ca.crt >"$disk/etc/kubernetes/kubelet.yaml"
  [[ $(setting version) != 1.20.* ]] || remote=--container-runtime=remote
  cat >"$disk/etc/systemd/system/kubelet.service" <<END
[Unit]
After=containerd.service

[Service]
ExecStart=/usr/local/bin/start-kubelet /etc/kubernetes/kubelet.conf --config=/etc/kubernetes/kubelet.yaml \\
  --node-ip=$(address "$1") $remote --container-runtime-endpoint=unix:///run/containerd/containerd.sock
Restart=always
RestartSec=2

[Install]
WantedBy=multi-user.target
END
}

quick_share_keys() {
  local name n
  for name in ca front-proxy-ca etcd-ca; do init_phase 1 certs "$name"; done
  on 1 kubeadm init phase certs sa >/dev/null 2>&1
  for n in $(masters | tail -n +2); do on 1 tar -C /etc/kubernetes -c pki | on "$n" tar -C /etc/kubernetes -x; done
}

quick_start_master() { # quick_start_master N
  init_phase "$1" certs all
  init_phase "$1" kubeconfig all
  if has_etcd_pod; then
    init_phase "$1" etcd local
    # A restarted 1.20 kubelet evicts etcd over this request while its Node lists no storage yet.
    on "$1" sed -i '/ephemeral-storage:/d' /etc/kubernetes/manifests/etcd.yaml
  fi
  init_phase "$1" control-plane all
  # Open watches keep a stopping apiserver alive until it is killed, which by default takes 30 s.
  on "$1" sed -i 's/^  hostNetwork: true/&\n  terminationGracePeriodSeconds: 5/' /etc/kubernetes/manifests/kube-apiserver.yaml
  on "$1" systemctl enable -q --now kubelet
}

quick_start() {
  quick_share_keys
  on_each quick_start_master
  if on 1 test -f /etc/kubernetes/super-admin.conf; then
    on 1 kubectl create clusterrolebinding kubeadm:cluster-admins --clusterrole cluster-admin \
      --group kubeadm:cluster-admins --dry-run=client -o yaml | on 1 tee /run/admins.yaml >/dev/null
    until_ok 240 "the API" on 1 kubectl --kubeconfig /etc/kubernetes/super-admin.conf apply -f /run/admins.yaml
  fi
  wait_for_nodes
  on 1 kubectl label nodes --all node-role.kubernetes.io/control-plane= >/dev/null
  on 1 kubectl annotate nodes --all kubeadm.alpha.kubernetes.io/cri-socket=unix:///run/containerd/containerd.sock >/dev/null
  init_phase 1 upload-config all
  wait_for_mirror_pods "$(on 1 ls /etc/kubernetes/manifests | wc -l)" kubelet
}
