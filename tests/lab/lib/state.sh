# shellcheck shell=bash
# Where the lab keeps its state, who may use it, and how it waits.

LAB=${LAB_DIR:-/var/tmp/quorate-lab}
SLOT=${LAB_SLOT:-1}
PATH=$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/sbin
umask 022

say() { echo "lab: $*" >&2; }
die() {
  say "$@"
  exit 1
}

require_root() { ((EUID == 0)) || die "the lab needs root; run it with sudo"; }

# Root runs what it finds in this folder, and /var/tmp lets anyone create it first.
open_state() {
  require_root
  LAB=${LAB%/}
  [[ $LAB == /* ]] || LAB=$PWD/$LAB
  [[ -e $LAB || -L $LAB ]] || install -d -m 700 "$LAB"
  [[ -d $LAB && ! -L $LAB && -O $LAB ]] || die "$LAB is not a folder that root owns; remove it or set LAB_DIR"
  (((8#$(stat -c %a "$LAB") & 8#022) == 0)) || die "users other than root can write to $LAB; change that or set LAB_DIR"
  export LAB_DIR=$LAB
  # The slots share the cache, and nothing else.
  case $SLOT in
    1) NS=quorate-lab NODES=$LAB/nodes ;;
    [2-4]) NS=quorate-lab$SLOT NODES=$LAB/nodes$SLOT ;;
    *) die "LAB_SLOT is $SLOT; use 1 to 4" ;;
  esac
}

# Namespace names are global, so the lock is too, whatever LAB_DIR says. Children inherit the claim.
claim() {
  [[ ${LAB_CLAIMED:-} != "$NS" ]] || return 0
  exec 9>>"/run/$NS.lock"
  flock -n 9 || die "lab $SLOT is in use by process $(<"/run/$NS.lock"); wait for it to end, or set LAB_SLOT"
  echo $$ >"/run/$NS.lock"
  export LAB_CLAIMED=$NS
}

is_up() { [[ -e /run/netns/$NS ]]; }
is_any_up() { compgen -G '/run/netns/quorate-lab*' >/dev/null; }
down_command() { echo "LAB_SLOT=$SLOT $HERE/lab down"; }
require_free() { ! is_up || die "lab $SLOT is already up and was left alone. If it is yours, run: $(down_command)"; }
require_version() { [[ $1 =~ ^1\.(20\.3|33\.4|34\.3)$ ]] || die "unknown version $1; use 1.20.3, 1.33.4 or 1.34.3"; }
require_host() { [[ $1 == [1-9] && -d $NODES/m$1 ]] || die "there is no host $1; is the lab up?"; }

setting() { cat "$NODES/$1"; } # setting version|flavour|count|hosts
masters() { seq "$(setting count)"; }
# The masters, and then any worker.
hosts() { seq "$(setting hosts)"; }
# A host that is added later is to join as a master.
is_master() { (($1 <= $(setting count) || $1 > $(setting hosts))); }
host_name() { if is_master "$1"; then echo "m$1"; else echo w1; fi; }

until_ok() { # until_ok SECONDS WHAT COMMAND...
  local limit=$1 what=$2 end=$((SECONDS + $1))
  shift 2
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < end)) || die "waited $limit s for $what"
    sleep 0.3
  done
}

on_each() { # on_each FUNCTION: call it with each host's number, all at once
  local n pid pids=()
  for n in $(hosts); do
    "$1" "$n" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid"; done
}
