# shellcheck shell=bash
# Booting a master as a set of namespaces with systemd as PID 1, entering it, and killing it.

# The network namespace tells the master's init from an unrelated process that reuses its id.
is_on() { [[ -s $NODES/m$1/pid && /proc/$(<"$NODES/m$1/pid")/ns/net -ef /run/netns/$NS-m$1 ]]; }

exec_on() { # exec_on N COMMAND...
  local node=$NODES/m$1
  is_on "$1" || die "m$1 is powered off"
  shift
  exec nsenter -t "$(<"$node/pid")" -a env -i HOME=/root GOGC=400 TERM="${TERM:-dumb}" \
    PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$@" 9>&-
}

on() { (exec_on "$@"); }

# A master can write only the kernel settings of its own network. The kubelet insists on some others, so it gets files.
mount_proc() { # mount_proc NODE
  local proc=$1/root/proc setting file
  mount -t proc proc "$proc"
  mount --bind "$proc/sys/net" "$proc/sys/net"
  mount --rbind "$proc/sys" "$proc/sys"
  mount -o remount,bind,ro "$proc/sys"
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000 \
    "kernel/random/boot_id=$(</proc/sys/kernel/random/uuid)"; do
    file=$1/sysctl-$(basename "${setting%=*}")
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "$proc/sys/${setting%=*}"
  done
  printf 'Filename\t\t\t\tType\t\tSize\t\tUsed\t\tPriority\n' >"$1/swaps"
  [[ ! -e $proc/swaps ]] || mount --bind "$1/swaps" "$proc/swaps"
}

mount_dev() { # mount_dev TARGET
  local device name major minor
  mount -t tmpfs -o mode=755 tmpfs "$1"
  for device in null:1:3 zero:1:5 full:1:7 random:1:8 urandom:1:9 tty:5:0 kmsg:1:3 console:1:3; do
    IFS=: read -r name major minor <<<"$device"
    mknod -m 666 "$1/$name" c "$major" "$minor"
  done
  mkdir "$1"/{pts,shm}
  mount -t devpts -o newinstance,ptmxmode=666 devpts "$1/pts"
  ln -s pts/ptmx "$1/ptmx"
}

become_init() { # become_init N: runs inside the new namespaces
  local node=$NODES/m$1 root=$NODES/m$1/root dir
  (($$ == 1)) || die "become-init is internal; use boot"
  mount --make-rprivate /
  mount -t overlay overlay -o "lowerdir=$ROOTFS,upperdir=$node/upper,workdir=$node/work" "$root"
  for dir in containerd docker kubelet etcd; do # overlayfs cannot stack on overlayfs
    mkdir -p "$node/$dir" "$root/var/lib/$dir"
    mount --bind "$node/$dir" "$root/var/lib/$dir"
  done
  mkdir -p "$root/lab" "$root/.old"
  mount --bind -o ro "$(release_dir "$(setting version)")" "$root/lab"
  mount_proc "$node"
  mount -t sysfs -o ro sysfs "$root/sys"
  mount_cgroups "$root/sys/fs/cgroup"
  mount_dev "$root/dev"
  hostname "$(host_name "$1")"
  cd "$root" || exit
  pivot_root . .old
  hash -r
  umount -l /.old
  mount --make-rshared /
  exec env -i container=lab /lib/systemd/systemd
}

boot() { # boot N
  local node=$NODES/m$1 parent
  ! is_on "$1" || return 0
  power_off "$1"
  (
    join_cgroups "$1"
    exec setsid nsenter --net="/run/netns/$NS-m$1" unshare --mount --pid --fork --uts --ipc --cgroup \
      "$HERE/lab" become-init "$1"
  ) </dev/null >"$node/boot.log" 2>&1 9>&- &
  parent=$!
  disown "$parent"
  (until_ok 30 "systemd on m$1" pgrep -P "$parent" -x systemd) || die "$(<"$node/boot.log")"
  pgrep -P "$parent" -x systemd >"$node/pid"
  until_ok 60 "m$1 to boot" on "$1" systemctl is-active multi-user.target
}

power_off() { # power_off N: killing PID 1 takes its whole namespace with it
  local node=$NODES/m$1 pid
  if is_on "$1"; then
    pid=$(<"$node/pid")
    kill -9 "$pid"
    # Its parent goes with the cgroups, and should reap it first.
    (until_ok 10 "m$1 to die" test ! -e "/proc/$pid") 2>/dev/null || true
  fi
  rm -f "$node/pid"
  remove_cgroups "$1"
}
