# shellcheck shell=bash
# The cluster as a whole: starting it, installing quorate on it, and removing every trace of it.

node_names() { on 1 kubectl --request-timeout 5s get nodes -o name; }
nodes_registered() { [[ $(node_names | wc -l) == "$(setting hosts)" ]]; }
wait_for_nodes() { until_ok 240 "the nodes to register" nodes_registered; }

mirror_pods() { on 1 kubectl --request-timeout 5s -n kube-system get pods -o wide --no-headers 2>/dev/null; }
nodes_ready() { [[ $(on 1 kubectl --request-timeout 5s get nodes --no-headers | grep -cw Ready) == "$(setting hosts)" ]]; }
has_mirror_pods() { [[ $(mirror_pods | grep -cE "^\S+-(m$1|$(address "$1")) ") == "$2" ]]; }

pods_ready() { # pods_ready COUNT
  local late
  [[ $(mirror_pods | grep -cE ' ([0-9])/\1 +Running') != "$1" ]] || return 0
  # The 1.20 kubelet reports a passed start-up probe only when it next syncs the pod, a minute later
  # unless the mirror pod changes.
  mapfile -t late < <(mirror_pods | grep -vE ' ([0-9])/\1 +Running' | cut -d' ' -f1)
  ((${#late[@]} == 0)) || on 1 kubectl -n kube-system annotate --overwrite pods "${late[@]}" "lab.invalid/nudge=$((SECONDS / 3))"
  return 1
}

wait_for_mirror_pods() { # wait_for_mirror_pods PODS_PER_MASTER KUBELET_UNIT
  local n
  # A kubelet that tried to publish its pods before its node existed would not try again for a minute.
  for n in $(masters); do
    (until_ok 4 "mirror pods" has_mirror_pods "$n" "$1") 2>/dev/null || on "$n" systemctl restart "$2"
  done
  until_ok 240 "the nodes to be Ready" nodes_ready
  until_ok 240 "the mirror pods to be Ready" pods_ready $(($1 * $(setting count)))
}

create_host() { # create_host N
  create_disk "$1"
  "$(setting flavour)_write_disk" "$1"
  boot "$1"
}

abandon_start() {
  local code=$? n
  trap '' INT TERM HUP
  set +e
  jobs -p | xargs -r kill 2>/dev/null
  wait
  if ((code < 128)); then
    for n in $(hosts); do ! is_on "$n" || on "$n" journalctl --no-pager -n 15 | cut -c -240 >&2; done
  fi
  say "the start did not finish; cleaning up"
  down
  exit "$code"
}

up() { # up VERSION [--flavour NAME] [--masters N]
  local version=$1 flavour=quick workers=0 count=
  shift
  while (($#)); do
    (($# >= 2)) || usage
    case $1 in
      --flavour) flavour=$2 ;;
      --masters) count=$2 ;;
      *) usage ;;
    esac
    shift 2
  done
  require_version "$version"
  case $flavour-$version in
    quick-* | external-* | platform9-1.20.3) ;;
    kubeadm-1.3[34].*) workers=1 ;;
    kubespray-1.34.3) workers=1 count=${count:-2} ;;
    platform9-* | kubeadm-* | kubespray-*) die "the $flavour flavour does not run $version" ;;
    *) die "unknown flavour $flavour; use quick, external, kubeadm, kubespray or platform9" ;;
  esac
  [[ ${count:=3} == [1-8] ]] || die "--masters takes 1 to 8"
  claim
  require_free
  fetch "$version"
  down # a reboot of the host leaves the disks behind

  mkdir "$NODES"
  echo "$version" >"$NODES/version"
  echo "$flavour" >"$NODES/flavour"
  echo "$count" >"$NODES/count"
  echo $((count + workers)) >"$NODES/hosts"
  trap abandon_start EXIT
  trap 'exit 130' INT
  trap 'exit 143' TERM HUP
  say "starting $count $flavour masters on Kubernetes $version"
  create_network
  prepare_cgroups
  build_image_store
  on_each create_host
  "${flavour}_start"
  touch "$NODES/ready"
  trap - EXIT INT TERM HUP
  say "up after $SECONDS s"
}

down() {
  local node
  if [[ ! -d $NODES ]]; then
    ! is_up || die "the running lab does not keep its state in $LAB; set LAB_DIR to its folder"
    return 0
  fi
  for node in "$NODES"/m[1-9]; do
    [[ ! -d $node ]] || power_off "${node##*/m}"
  done
  remove_network
  restore_cgroups
  rm -rf --one-file-system "$NODES"
}

status() {
  is_up && [[ -f $NODES/ready ]] || return 1
  echo "$(setting flavour) $(setting version) $(setting count)"
}

# A master that has the same binary from a package is left as it is.
install_quorate() { # install_quorate BINARY
  local n sum folder=$NODES/package
  [[ -f $1 ]] || die "$1 is not a file"
  status >/dev/null || die "no lab is up"
  sum=$(md5sum <"$1")
  if [[ $(cat "$folder/sum" 2>/dev/null) != "$sum" ]]; then
    rm -rf "$folder"
    mkdir "$folder"
    "$HERE/../../packaging/pack" "$1" "$folder" deb
    echo "$sum" >"$folder/sum"
  fi
  for n in $(masters); do
    ! on "$n" grep -qs "^${sum%% *} " /var/lib/dpkg/info/quorate.md5sums || continue
    on "$n" sh -ec 'cat >/var/cache/quorate.deb; dpkg -i /var/cache/quorate.deb >/dev/null' <"$folder"/*.deb
  done
}
