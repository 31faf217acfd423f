# shellcheck shell=bash
# The Debian packages that the host needs.

apt_install() {
  command -v apt-get >/dev/null || die "install the equivalents of these Debian packages first: $*"
  say "installing $*"
  # One unreachable third-party source fails the update without making ours unusable.
  apt-get update -qq >&2 || true
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq -o DPkg::Lock::Timeout=300 --no-install-recommends "$@" >&2
}

install_host_tools() {
  local need missing=()
  for need in mmdebstrap:mmdebstrap ip:iproute2 nsenter:util-linux unshare:util-linux setsid:util-linux \
    mount:mount pivot_root:util-linux pgrep:procps curl:curl gpg:gpg ldd:libc-bin tar:tar gzip:gzip \
    find:findutils hostname:hostname /usr/bin/python3:python3 /usr/sbin/update-ca-certificates:ca-certificates; do
    command -v "${need%:*}" >/dev/null || missing+=("${need#*:}")
  done
  [[ -e /usr/share/keyrings/debian-archive-keyring.gpg ]] || missing+=(debian-archive-keyring)
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
}

install_pytest() { /usr/bin/python3 -B -c 'import pytest' 2>/dev/null || apt_install python3-pytest; }
