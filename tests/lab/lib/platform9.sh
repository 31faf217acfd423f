# shellcheck shell=bash
# The Platform9 flavour: the files of a managed host. Its agents then bring the master up by themselves.

PF9_GID=1901
PF9_UID=1901

platform9_host_id() { echo "9f0c1d2e-5a6b-4c7d-8e9f-00000000000$1"; }

platform9_env() { # platform9_env N
  local n peers
  peers=$(for n in $(masters); do echo "$(platform9_host_id "$n")=https://$(address "$n"):2380"; done | paste -sd,)
  cat <<END
export ROLE="master"
export CLUSTER_ID="3b1f6c52-7d0e-4a89-b2c4-5e6f7a8b9c0d"
export HOSTID="$(platform9_host_id "$1")"
export RUNTIME="docker"
export CLOUD_PROVIDER_TYPE="local"
export K8S_API_PORT="443"
export MASTER_IP="$(address 1)"
export MASTER_VIP_ENABLED="false"
export USE_HOSTNAME="false"
export SERVICES_CIDR="10.21.0.0/16"
export PRIVILEGED="true"
export RUNTIME_CONFIG=""
export ALLOW_SWAP="false"
export DEBUG="true"
export K8S_PRIVATE_REGISTRY="lab.invalid"
export ETCD_INITIAL_CLUSTER="$peers"
export CONTROLLER_MANAGER_FLAGS=""
export API_SERVER_FLAGS=""
export SCHEDULER_FLAGS=""
END
}

platform9_write_disk() { # platform9_write_disk N
  local disk kube os source=$HERE/platform9
  disk=$(disk "$1")
  kube=$disk/opt/pf9/pf9-kube
  copy_image_store "$1"
  mkdir -p "$kube"/{bin,conf/masterconfig/base/{centos,ubuntu}} "$disk"/opt/pf9/{nodelet/nodelet,hostagent} \
    "$disk"/etc/pf9/{faults,kube.d} "$disk"/var/{log,opt}/pf9 "$disk/usr/lib/systemd/system"
  { cat "$ROOTFS/etc/group" && echo "pf9group:x:$PF9_GID:"; } >"$disk/etc/group"
  { cat "$ROOTFS/etc/passwd" && echo "pf9:x:$PF9_UID:$PF9_GID::/opt/pf9/home:/usr/sbin/nologin"; } >"$disk/etc/passwd"
  if (($1 == 2)); then
    printf 'NAME="Ubuntu"\nID=ubuntu\nID_LIKE=debian\nVERSION_ID="20.04"\n'
  else
    printf 'NAME="CentOS Linux"\nID="centos"\nID_LIKE="rhel fedora"\nVERSION_ID="7"\n'
  fi >"$disk/etc/os-release"

  cp "$source/master.yaml" "$kube/conf/masterconfig/base/centos/"
  sed 's|/etc/pki|/usr/share/ca-certificates|' "$source/master.yaml" >"$kube/conf/masterconfig/base/ubuntu/master.yaml"
  printf 'export %s\n' "KUBERNETES_VERSION=v$(setting version)" "ETCD_IMAGE=lab.invalid/etcd:$(etcd_tag)" >"$kube/defaults.env"
  for os in centos ubuntu; do chmod 444 "$kube/conf/masterconfig/base/$os/master.yaml"; done
  find "$kube/conf" -type d -exec chmod 555 {} +
  chown -R "0:$PF9_GID" "$kube"
  ln -s /lab/bin/{etcdctl,kubectl} "$kube/bin/"

  platform9_env "$1" >"$disk/etc/pf9/kube_resmgr.env"
  ln -s /etc/pf9/kube_resmgr.env "$disk/etc/pf9/kube.env"
  ln -s /etc/pf9/kube.d/kubeconfigs/admin.yaml "$disk/root/.kube/config"
  kubelet_config /etc/pf9/kube.d/master.yaml /etc/pf9/kube.d/certs/kubelet/ca.crt >"$kube/kubelet-config.yaml"

  install -m 644 "$source"/nodelet/*.py "$disk/opt/pf9/nodelet/nodelet/"
  install -m 755 "$source/nodeletd" "$disk/opt/pf9/nodelet/"
  install -m 755 "$source/pf9-hostd" "$disk/opt/pf9/hostagent/"
  install -m 644 "$source/pf9-kubelet.service.template" "$kube/"
  install -m 644 "$source"/pf9-{hostagent,nodeletd}.service "$disk/usr/lib/systemd/system/"
}

# The management plane signs a real host's certificates. Here each master has a copy of the CA.
platform9_share_keys() {
  local vault=/var/lib/lab-vault n
  on 1 mkdir -m 700 "$vault"
  on 1 openssl req -x509 -newkey rsa:2048 -noenc -days 3650 -subj /CN=lab-vault \
    -keyout "$vault/ca.key" -out "$vault/ca.crt" 2>/dev/null
  on 1 openssl genrsa -traditional -out "$vault/svcacct.key" 2048
  for n in $(masters | tail -n +2); do on 1 tar -C / -c "${vault#/}" | on "$n" tar -C / -x; done
}

platform9_start_master() { on "$1" systemctl enable -q --now pf9-hostagent; }

platform9_wait_converged() {
  until_ok 240 "nodeletd on m$1" on "$1" grep -q '"pf9_kube_service_state": "true"' /var/opt/pf9/kube_status
}

platform9_start() {
  platform9_share_keys
  on_each platform9_start_master
  wait_for_nodes
  on 1 kubectl label nodes --all node-role.kubernetes.io/master= >/dev/null
  on_each platform9_wait_converged
  wait_for_mirror_pods 1 pf9-kubelet
}
