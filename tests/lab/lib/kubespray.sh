# shellcheck shell=bash
# The kubespray flavour, modelled on that project's defaults. Two masters and a worker each run etcd as a unit.

ETCD_SSL=/etc/ssl/etcd/ssl

kubespray_node() { echo "node$1"; }

extra_args() { # extra_args NAME=VALUE...
  local pair
  for pair; do echo "{name: ${pair%%=*}, value: \"${pair#*=}\"}"; done | paste -sd,
}

kubespray_cluster_configuration() {
  local n servers scheduler=/etc/kubernetes/kubescheduler-config.yaml
  servers=$(for n in $(hosts); do echo "\"https://$(address "$n"):2379\""; done | paste -sd,)
  cat <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
clusterName: cluster.local
kubernetesVersion: v$(setting version)
controlPlaneEndpoint: $(address 1):6443
certificatesDir: /etc/kubernetes/ssl
imageRepository: lab.invalid
dns: {disabled: true}
proxy: {disabled: true}
etcd:
  external: {endpoints: [$servers], caFile: $ETCD_SSL/ca.pem, certFile: $ETCD_SSL/node-node1.pem, keyFile: $ETCD_SSL/node-node1-key.pem}
apiServer:
  certSANs: [localhost, 127.0.0.1]
  extraArgs: [$(extra_args bind-address=:: anonymous-auth=True profiling=False apiserver-count=2 service-account-lookup=True)]
controllerManager:
  extraArgs: [$(extra_args bind-address=:: profiling=False terminated-pod-gc-threshold=12500)]
scheduler:
  extraArgs: [$(extra_args bind-address=:: "config=$scheduler" profiling=False)]
  extraVolumes: [{name: kubescheduler-config, hostPath: $scheduler, mountPath: $scheduler, readOnly: true}]
END
}

kubespray_etcd_env() { # kubespray_etcd_env N
  local n own member side
  own=https://$(address "$1") member=$ETCD_SSL/member-$(kubespray_node "$1")
  cat <<END
ETCD_NAME=etcd$1
ETCD_DATA_DIR=/var/lib/etcd
ETCD_ADVERTISE_CLIENT_URLS=$own:2379
ETCD_LISTEN_CLIENT_URLS=$own:2379,https://127.0.0.1:2379
ETCD_INITIAL_ADVERTISE_PEER_URLS=$own:2380
ETCD_LISTEN_PEER_URLS=$own:2380
ETCD_LISTEN_METRICS_URLS=http://127.0.0.1:2381
ETCD_INITIAL_CLUSTER=$(for n in $(hosts); do echo "etcd$n=https://$(address "$n"):2380"; done | paste -sd,)
ETCD_INITIAL_CLUSTER_TOKEN=k8s_etcd
ETCD_ELECTION_TIMEOUT=5000
ETCD_HEARTBEAT_INTERVAL=250
ETCD_AUTO_COMPACTION_RETENTION=8
END
  for side in "" PEER_; do
    printf "ETCD_$side%s\n" "TRUSTED_CA_FILE=$ETCD_SSL/ca.pem" "CERT_FILE=$member.pem" "KEY_FILE=$member-key.pem" CLIENT_CERT_AUTH=true
  done
}

kubespray_write_disk() { # kubespray_write_disk N
  local disk folder name
  disk=$(disk "$1") folder=$disk/etc/kubernetes name=$(kubespray_node "$1")
  copy_image_store "$1"
  ip netns exec "$NS-m$1" sysctl -qw net.ipv4.ip_forward=1
  mkdir -p "$folder"/{manifests,ssl}
  ln -s /etc/kubernetes/ssl "$folder/pki"
  ln -s /lab/bin/etcd "$disk/usr/local/bin/"
  install -m 644 "$HERE"/kubespray/{etcd,kubelet}.service "$disk/etc/systemd/system/"
  ln -s ../{etcd,kubelet}.service "$disk/etc/systemd/system/multi-user.target.wants/"
  kubespray_etcd_env "$1" >"$disk/etc/etcd.env"
  kubelet_config /etc/kubernetes/manifests /etc/kubernetes/ssl/ca.crt >"$folder/kubelet-config.yaml"
  echo 'rotateCertificates: true' >>"$folder/kubelet-config.yaml"
  cat >"$folder/kubelet.env" <<END
KUBELET_ADDRESS=--node-ip=$(address "$1")
KUBELET_HOSTNAME=--hostname-override=$name
KUBELET_ARGS=--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf --config=/etc/kubernetes/kubelet-config.yaml
END
  if (($1 == 1)); then
    init_configuration "name: $name" && echo --- && kubespray_cluster_configuration
  else
    join_configuration "$1" "$(address 1):6443" "name: $name"
  fi >"$folder/kubeadm.yaml"
  is_master "$1" || return 0
  ln -s /etc/kubernetes/admin.conf "$disk/root/.kube/config"
  install -m 644 "$HERE/kubespray/kubescheduler-config.yaml" "$folder/"
  kubespray_cluster_configuration >"$folder/kubeadm-config.yaml"
}

kubespray_issue_etcd_certificates() {
  local n name names=IP:127.0.0.1 new=(openssl req -x509 -newkey rsa:2048 -noenc -days 36500)
  for n in $(hosts); do names+=,IP:$(address "$n"); done
  on 1 mkdir -p "$ETCD_SSL"
  on 1 "${new[@]}" -subj /CN=etcd-ca -keyout "$ETCD_SSL/ca-key.pem" -out "$ETCD_SSL/ca.pem" 2>/dev/null
  for name in node-node1 $(for n in $(hosts); do echo "member-$(kubespray_node "$n")"; done); do
    on 1 "${new[@]}" -subj "/CN=etcd-$name" -CA "$ETCD_SSL/ca.pem" -CAkey "$ETCD_SSL/ca-key.pem" \
      -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=clientAuth,serverAuth -addext "subjectAltName=$names" \
      -keyout "$ETCD_SSL/$name-key.pem" -out "$ETCD_SSL/$name.pem" 2>/dev/null
  done
  for n in $(hosts | tail -n +2); do on 1 tar -C / -c "${ETCD_SSL#/}" | on "$n" tar -C / -x; done
}

kubespray_start() {
  local n
  kubespray_issue_etcd_certificates
  for n in $(hosts); do on "$n" systemctl restart --no-block etcd; done
  until_ok 60 etcd on 1 curl -fsS http://127.0.0.1:2381/health
  run_kubeadm 1 init --config /etc/kubernetes/kubeadm.yaml --upload-certs
  join_all_hosts $((3 * $(setting count)))
  # With no balancer, each master is its own client.
  for n in $(masters); do on "$n" sed -i 's|server: .*|server: https://127.0.0.1:6443|' /etc/kubernetes/admin.conf; done
}
