# shellcheck shell=bash
# The Debian packages that the host needs.

# shellcheck source=packaging/apt.sh
source "$HERE/../../packaging/apt.sh"

install_host_tools() {
  apt_require mmdebstrap iproute2 util-linux mount procps curl gpg libc-bin tar gzip findutils hostname python3 \
    ca-certificates debian-archive-keyring openssh-client
}

install_test_tools() { apt_require python3-pytest python3-yaml rpm ansible-core; }
