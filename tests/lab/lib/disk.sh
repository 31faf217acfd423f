# shellcheck shell=bash
# What every master's disk holds before its first boot, whatever the flavour.

disk() { echo "$NODES/m$1/upper"; }
runtime() { if [[ $(setting flavour) == platform9 ]]; then echo docker; else echo containerd; fi; }
image_store() { echo "$(release_dir "$(setting version)")/$(runtime)"; }

create_disk() { # create_disk N
  local disk name n
  disk=$(disk "$1")
  mkdir -p "$NODES/m$1"/{work,root} "$disk"/{usr/local/bin,root/.kube} \
    "$disk"/etc/{containerd,cni/net.d,systemd/system/multi-user.target.wants,systemd/journald.conf.d}
  for name in kubelet kubeadm kubectl etcdctl; do ln -s "/lab/bin/$name" "$disk/usr/local/bin/$name"; done
  install -m 755 "$HERE/master/start-kubelet" "$disk/usr/local/bin/"
  install -m 644 "$HERE/master/containerd.toml" "$disk/etc/containerd/config.toml"
  echo '{"cniVersion":"0.3.1","name":"lo","type":"loopback"}' >"$disk/etc/cni/net.d/lo.conf"
  printf '[Journal]\nReadKMsg=no\nAudit=\n' >"$disk/etc/systemd/journald.conf.d/lab.conf"
  host_name "$1" >"$disk/etc/hostname"
  : >"$disk/etc/resolv.conf"
  tr -d - </proc/sys/kernel/random/uuid >"$disk/etc/machine-id"
  echo "127.0.0.1 localhost" >"$disk/etc/hosts"
  for n in $(hosts); do echo "$(address "$n") $(host_name "$n")"; done >>"$disk/etc/hosts"
  for name in {systemd-{sysctl,modules-load,binfmt,pstore},console-getty,getty-static,e2scrub_reap}.service \
    {apt-daily,apt-daily-upgrade,e2scrub_all,fstrim}.timer systemd-journald-audit.socket; do
    ln -s /dev/null "$disk/etc/systemd/system/$name"
  done
  [[ $(runtime) == docker ]] || return 0
  install -D -m 644 "$HERE/platform9/daemon.json" "$disk/etc/docker/daemon.json"
  install -m 755 "$HERE/platform9/runc-lab" "$disk/usr/local/bin/"
  # As Docker's packages leave it: the socket is there, and is not the kubelet's.
  echo 'disabled_plugins = ["cri"]' >"$disk/etc/containerd/config.toml"
}

kubelet_config() { # kubelet_config STATIC_POD_PATH CLIENT_CA
  sed -e "s|@STATIC_POD_PATH@|$1|" -e "s|@CLIENT_CA@|$2|" "$HERE/master/kubelet.yaml"
  [[ $(setting version) != 1.20.* ]] || return 0
  # Otherwise each restart of a container makes the next test's slower, up to five minutes.
  echo "featureGates: {KubeletCrashLoopBackOffMax: true}"
  echo "crashLoopBackOff: {maxContainerRestartPeriod: 5s}"
}

# Unpacking the images is the slowest step of a start, so one master does it once for the cache.
build_image_store() {
  [[ ! -d $(image_store) ]] || return 0
  create_disk 1
  boot 1
  if [[ $(runtime) == docker ]]; then
    on 1 sh -ec 'systemctl start docker; docker load -qi /lab/images.tar' >/dev/null
  else
    on 1 ctr -n k8s.io images import /lab/images.tar >/dev/null
  fi
  on 1 systemctl stop docker.socket docker containerd
  power_off 1
  mv -T "$NODES/m1/$(runtime)" "$(image_store)" 2>/dev/null || [[ -d $(image_store) ]] # another slot was first
  rm -rf "$NODES/m1"
}

# Layers never change and are shared through hard links; the runtime's databases do, and are copied.
copy_image_store() { # copy_image_store N
  local store database
  store=$(image_store)
  cp -al "$store" "$NODES/m$1/$(runtime)"
  while read -r database; do
    cp --remove-destination "$store/$database" "$NODES/m$1/$(runtime)/$database"
  done < <(find "$store" -maxdepth 3 -name '*.db' -printf '%P\n')
}
