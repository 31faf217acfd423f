# shellcheck shell=bash
# What happens to a kubeadm cluster later on: a new version is offered, and a host comes to join.

require_kubeadm() {
  status >/dev/null || die "no lab is up"
  [[ $(setting flavour) == kubeadm ]] || die "only the kubeadm flavour can do that"
}

# Its images go into the registry, and its kubeadm and kubelet to /opt/VERSION on each master.
offer() { # offer VERSION
  local n
  require_kubeadm
  require_version "$1"
  fetch "$1"
  on "$(setting hosts)" ctr -n k8s.io images import - <"$(release_dir "$1")/images.tar" >/dev/null
  start_registries "$(setting hosts)"
  for n in $(masters); do
    tar -C "$(release_dir "$1")/bin" -ch kubeadm kubelet | on "$n" sh -ec "mkdir -p /opt/$1; tar -C /opt/$1 -x"
  done
}

# It comes after the worker, and has a configuration with which it joins as a master.
add_host() {
  local n
  require_kubeadm
  n=$(($(setting hosts) + 1))
  [[ ! -d $NODES/m$n ]] || die "there is a host $n already"
  create_host_network "$n"
  create_host "$n"
  on "$n" sh -c "echo '$(address "$n") m$n' >>/etc/hosts"
}

remove_host() {
  local n
  require_kubeadm
  n=$(($(setting hosts) + 1))
  require_host "$n"
  power_off "$n"
  ip -n "$NS" link del "m$n"
  ip netns del "$NS-m$n"
  rm -rf --one-file-system "$NODES/m$n"
}
