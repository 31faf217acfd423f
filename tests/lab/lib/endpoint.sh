# shellcheck shell=bash
# The kubeadm flavour's controlPlaneEndpoint: keepalived and haproxy as services on each master.

VIRTUAL_ADDRESS=192.0.2.100
ENDPOINT=$VIRTUAL_ADDRESS:8443

# These are the timings of kubeadm's guide to high availability.
haproxy_config() { # haproxy_config MODE
  local n
  cat <<END
global
  stats socket ipv4@*:9999 level admin
  hard-stop-after 1s
defaults
  mode tcp
  option redispatch
  retries 1
  timeout connect 5s
  timeout client 35s
  timeout server 35s
  timeout check 10s
frontend apiserver
  bind *:${ENDPOINT#*:}
  default_backend masters
backend masters
END
  if [[ $1 == vip ]]; then
    echo "  server local 127.0.0.1:6443"
    return
  fi
  cat <<END
  balance roundrobin
  option httpchk
  http-check connect ssl
  http-check send meth GET uri /$1
  http-check expect status 200
END
  for n in $(masters); do echo "  server m$n $(address "$n"):6443 check verify none"; done
}

keepalived_config() { # keepalived_config MODE N
  local check="interval 3; weight -2; fall 10; rise 2" port=${ENDPOINT#*:} stay=
  # kube-vip gives the address up within seconds of losing 127.0.0.1, and does not take it back.
  [[ $1 != vip ]] || check="interval 1; fall 3; rise 2" port=6443 stay=nopreempt
  tr ';' '\n' <<END
global_defs {; script_user root; }
vrrp_script api {; script "/usr/bin/curl -sk --max-time 2 -o /dev/null https://127.0.0.1:$port/"; $check; }
vrrp_instance api {
  state BACKUP; interface eth0; virtual_router_id 51; priority $(($2 == 1 ? 101 : 100)); $stay
  virtual_ipaddress {; $VIRTUAL_ADDRESS; }
  track_script {; api; }
}
END
}

# In `healthz` and `readyz`, haproxy balances over the masters that pass that anonymous check.
# In `vip`, the master that holds the address serves it from 127.0.0.1.
set_endpoint() { # set_endpoint MODE
  local n
  [[ $1 =~ ^(healthz|readyz|vip)$ ]] || die "unknown mode $1; use healthz, readyz or vip"
  [[ $(setting flavour) == kubeadm ]] || die "only the kubeadm flavour has an endpoint"
  [[ $(setting endpoint 2>/dev/null) != "$1" ]] || return 0
  for n in $(masters); do
    haproxy_config "$1" | on "$n" tee /etc/haproxy/haproxy.cfg >/dev/null
    keepalived_config "$1" "$n" | on "$n" tee /etc/keepalived/keepalived.conf >/dev/null
    on "$n" sh -ec 'systemctl enable -q haproxy keepalived 2>/dev/null; systemctl reload-or-restart haproxy keepalived'
  done
  until_ok 60 "the endpoint" ip netns exec "$NS" bash -c ": </dev/tcp/${ENDPOINT/://}"
  echo "$1" >"$NODES/endpoint"
}

# Another master has the address until m1's check passes. Its move to m1 cuts the open connections.
address_has_settled() {
  [[ $(on 1 journalctl -q -o cat -u keepalived | grep -F 'VRRP_Script(api)' | tail -n 1) == *succeeded ]] &&
    [[ -n $(ip -n "$NS-m1" address show to "$VIRTUAL_ADDRESS") ]]
}
