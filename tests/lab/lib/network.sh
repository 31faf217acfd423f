# shellcheck shell=bash
# A bridge in a namespace of its own, with no route out, and one namespace for each host.

GATEWAY=192.0.2.1

address() { echo "192.0.2.1$1"; }
plug() { ip -n "$NS" link set "m$1" master br0 up; }
unplug() { ip -n "$NS" link set "m$1" nomaster; }

create_network() {
  local n
  ip netns add "$NS"
  ip -n "$NS" link add br0 type bridge
  ip -n "$NS" addr add "$GATEWAY/24" dev br0
  ip -n "$NS" link set br0 up
  ip -n "$NS" link set lo up
  for n in $(hosts); do create_host_network "$n"; done
}

create_host_network() { # create_host_network N
  local n=$1
  ip netns add "$NS-m$n"
  ip -n "$NS" link add "m$n" type veth peer eth0 netns "$NS-m$n"
  plug "$n"
  ip -n "$NS-m$n" addr add "$(address "$n")/24" dev eth0
  ip -n "$NS-m$n" link set eth0 up
  ip -n "$NS-m$n" link set lo up
  # It leads nowhere, but Kubernetes and Platform9 find a node's address through it.
  ip -n "$NS-m$n" route add default via "$GATEWAY"
  # The 1.20 kubelet looks for a cloud at each start, and waits 11 s unless that fails at once.
  ip -n "$NS-m$n" route add unreachable 169.254.0.0/16
}

remove_network() {
  local namespace
  for namespace in "/run/netns/$NS"-m[1-9] "/run/netns/$NS"; do
    [[ ! -e $namespace ]] || ip netns del "${namespace##*/}"
  done
}
