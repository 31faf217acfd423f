# shellcheck shell=bash
# Each master's cgroups, on hosts with v1 (or hybrid) and v2 hierarchies.

is_cgroup_v2() { [[ -f /sys/fs/cgroup/cgroup.controllers ]]; }

# On v1 the masters sit below the caller, within its limits. On v2 a group with processes cannot
# pass controllers down, so they sit below the root.
prepare_cgroups() {
  local controller
  if ! is_cgroup_v2; then
    cat /proc/self/cgroup >"$NODES/cgroups"
    return
  fi
  echo 0::/ >"$NODES/cgroups"
  for controller in cpu memory pids; do
    grep -qw "$controller" /sys/fs/cgroup/cgroup.subtree_control && continue
    if echo "+$controller" 2>/dev/null >/sys/fs/cgroup/cgroup.subtree_control; then
      echo "$controller" >>"$LAB/enabled-controllers"
    else
      say "the host's root cgroup cannot pass down the $controller controller; containers may not start"
    fi
  done
}

# The root cgroup is shared, so the last lab to end restores it.
restore_cgroups() {
  local controller
  [[ -f $LAB/enabled-controllers ]] && ! is_any_up || return 0
  while read -r controller; do # the kernel refuses if something else has come to rely on it
    echo "-$controller" 2>/dev/null >/sys/fs/cgroup/cgroup.subtree_control || true
  done <"$LAB/enabled-controllers"
  rm -f "$LAB/enabled-controllers"
}

hierarchy_name() { # hierarchy_name CONTROLLERS: its folder under /sys/fs/cgroup
  if is_cgroup_v2; then echo .; elif [[ -z $1 ]]; then echo unified; else echo "${1#name=}"; fi
}

cgroups_of() { # cgroups_of N: the master's own group in each mounted hierarchy
  local controllers path mount
  while IFS=: read -r _ controllers path; do
    mount=/sys/fs/cgroup/$(hierarchy_name "$controllers")
    [[ ! -d $mount ]] || echo "$mount${path%/}/$NS-m$1"
  done <"$NODES/cgroups"
}

join_cgroups() { # join_cgroups N: move the calling shell there
  local group file groups
  mapfile -t groups < <(cgroups_of "$1")
  for group in "${groups[@]}"; do
    mkdir -p "$group"
    for file in cpuset.cpus cpuset.mems; do # a new v1 cpuset is empty and takes no process
      is_cgroup_v2 || [[ ! -f $group/$file ]] || cat "$group/../$file" >"$group/$file"
    done
    echo "$BASHPID" >"$group/cgroup.procs"
  done
}

mount_cgroups() { # mount_cgroups TARGET, from inside the master's cgroup namespace
  local controllers name alias
  if is_cgroup_v2; then
    mount -t cgroup2 cgroup2 "$1"
    return
  fi
  mount -t tmpfs -o mode=755 tmpfs "$1"
  while IFS=: read -r _ controllers _; do
    name=$(hierarchy_name "$controllers")
    [[ -d /sys/fs/cgroup/$name ]] || continue
    mkdir "$1/$name"
    case $controllers in
      "") mount -t cgroup2 cgroup2 "$1/$name" ;;
      name=*) mount -t cgroup -o "none,$controllers" cgroup "$1/$name" ;;
      *) mount -t cgroup -o "$controllers" cgroup "$1/$name" ;;
    esac
    [[ $name != *,* ]] || for alias in ${name//,/ }; do ln -s "$name" "$1/$alias"; done
  done <"$NODES/cgroups"
}

empty_and_remove() { # empty_and_remove GROUP
  [[ -d $1 ]] || return 0
  find "$1" -name cgroup.procs -exec cat {} + | grep -vx 0 | xargs -r kill -9 || true
  find "$1" -depth -type d -exec rmdir {} +
}

remove_cgroups() { # remove_cgroups N
  local group groups
  mapfile -t groups < <(cgroups_of "$1")
  for group in "${groups[@]}"; do until_ok 30 "$group to empty" empty_and_remove "$group"; done
}
