# shellcheck shell=bash
# The cache: a root file system, and per version the binaries and their images.
# Everything is built under $LAB/partial and renamed into place, so an interruption leaves no half entry.

ROOTFS_PACKAGES=systemd,systemd-sysv,dbus,containerd,runc,iproute2,iptables,curl,procps,openssh-server,sudo
ROOTFS_PACKAGES+=,python3,python3-yaml,openssl,busybox-static,mount,python3-apt,rpm,tzdata,strace
ROOTFS_PACKAGES+=,haproxy,keepalived,docker.io,docker-registry,containernetworking-plugins,conntrack,ethtool,socat
ROOTFS=$LAB/rootfs-$(cksum <<<"$ROOTFS_PACKAGES" | cut -d' ' -f1)
KUBERNETES_TOOLS=(kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubeadm kubectl)
IMAGES_SUM=$(cksum <"$HERE/lib/images.py" | cut -d' ' -f1)

release_dir() { echo "$LAB/kubernetes-$1-$IMAGES_SUM"; }
etcd_tag() { "$(release_dir "$(setting version)")/bin/etcd" --version | awk 'NR == 1 { print $3 "-0" }'; }
etcd_version_for() { if [[ $1 == 1.20.* ]]; then echo 3.4.13; else echo 3.5.16; fi; }

fetch() { # fetch VERSION
  [[ $(uname -m) == x86_64 ]] || die "the lab runs on x86-64 only"
  install_host_tools
  [[ ! -d $ROOTFS || ! -d $(release_dir "$1") ]] || return 0
  (
    flock 8
    rm -rf --one-file-system "$LAB/partial"
    mkdir "$LAB/partial"
    [[ -d $ROOTFS ]] || fetch_rootfs
    [[ -d $(release_dir "$1") ]] || fetch_release "$1"
    rm -rf --one-file-system "$LAB/partial"
  ) 8>"$LAB/fetch.lock"
}

# A private mount namespace takes mmdebstrap's /proc, /sys and /dev mounts with it, however it ends.
debian_into() { unshare --mount mmdebstrap --quiet --aptopt='APT::Sandbox::User "root"' "$@"; }

fetch_rootfs() {
  say "building the masters' root file system"
  debian_into --variant=minbase --include="$ROOTFS_PACKAGES" bookworm "$LAB/partial/rootfs"
  # Debian enables what it installs. Each flavour starts only what it uses.
  chroot "$LAB/partial/rootfs" systemctl -q --root / disable haproxy keepalived docker.service docker.socket docker-registry
  mv "$LAB/partial/rootfs" "$ROOTFS"
}

fetch_release() {
  local version=$1 stage=$LAB/partial/release micromamba
  mkdir -p "$stage/bin"
  if [[ -n ${LAB_BINARIES:-} ]]; then
    from_folder "$version" "$stage/bin"
  elif [[ -z ${LAB_KUBERNETES_URL:-} ]] && micromamba=$(find_micromamba); then
    from_conda "$version" "$stage/bin" "$micromamba"
  else
    from_releases "$version" "$stage/bin"
  fi
  chmod 755 "$stage"/bin/*
  [[ $("$stage/bin/kubelet" --version) == *"v$version"* ]] || die "these binaries are not Kubernetes $version"
  /usr/bin/python3 -B "$HERE/lib/images.py" "$version" "$stage/bin" "$ROOTFS" "$stage/images.tar"
  mv "$stage" "$(release_dir "$version")"
}

copy_tools() { # copy_tools FROM TO
  local tool
  for tool in "${KUBERNETES_TOOLS[@]}" etcd etcdctl; do
    [[ -f $1/$tool ]] || die "$1 has no $tool"
    cp -L "$1/$tool" "$2/"
  done
  [[ ! -f $1/etcdutl ]] || cp -L "$1/etcdutl" "$2/" # etcd 3.4 has none
}

from_folder() {
  local folder=$LAB_BINARIES
  [[ ! -d $folder/$1 ]] || folder+=/$1
  say "taking Kubernetes $1 from $folder"
  copy_tools "$folder" "$2"
}

# sudo replaces PATH, so also look where micromamba's installers put it for the calling user.
find_micromamba() {
  local home candidate
  home=$(getent passwd "${SUDO_USER:-root}" | cut -d: -f6)
  for candidate in "$(command -v micromamba)" "${MAMBA_EXE:-}" "$home"/{.local/bin,bin,micromamba/bin}/micromamba; do
    [[ $candidate == *micromamba && -x $candidate ]] && echo "$candidate" && return
  done
  return 1
}

from_conda() {
  local prefix=$LAB/partial/conda
  say "taking Kubernetes $1 from conda-forge"
  "$3" create -y -q -r "$prefix-root" -p "$prefix" --override-channels -c conda-forge \
    "kubernetes-server=$1" "kubernetes-client=$1" etcd=3.4.13 >&2
  copy_tools "$prefix/bin" "$2"
  if [[ $(etcd_version_for "$1") != 3.4.* ]]; then # conda-forge stops at etcd 3.4; Debian 13 has 3.5
    debian_into --variant=extract --include=etcd-server,etcd-client trixie "$LAB/partial/etcd"
    cp --remove-destination "$LAB"/partial/etcd/usr/bin/etcd{,ctl,utl} "$2"
  fi
}

# MinIO and age, for the copies of backups. It prints their folder.
fetch_s3() {
  local folder=$LAB/s3-1 micromamba
  (
    flock 8
    [[ ! -d $folder ]] || exit 0
    micromamba=$(find_micromamba) || die "MinIO comes from conda-forge, so this needs micromamba"
    rm -rf --one-file-system "$LAB/partial"
    "$micromamba" create -y -q -r "$LAB/partial/root" -p "$LAB/partial/conda" --override-channels -c conda-forge \
      minio-server=2025.01.20.14.49.07 age=1.3.1 >&2
    install -D -t "$LAB/partial/s3" "$LAB"/partial/conda/bin/{minio,age,age-keygen}
    mv "$LAB/partial/s3" "$folder"
    rm -rf --one-file-system "$LAB/partial"
  ) 8>"$LAB/fetch.lock"
  echo "$folder"
}

get() { curl --fail --silent --show-error --location --retry 3 --connect-timeout 20 "$@"; }

download() { # download URL FILE SHA256
  get -o "$2" "$1"
  [[ $(sha256sum <"$2") == "$3  -" ]] || die "$1 does not match its published checksum"
}

from_releases() {
  local kubernetes=${LAB_KUBERNETES_URL:-https://dl.k8s.io/release}/v$1/bin/linux/amd64 tool sum etcd name
  etcd=${LAB_ETCD_URL:-https://github.com/etcd-io/etcd/releases/download}/v$(etcd_version_for "$1")
  name=etcd-v$(etcd_version_for "$1")-linux-amd64
  say "taking Kubernetes $1 from $kubernetes"
  for tool in "${KUBERNETES_TOOLS[@]}"; do
    sum=$(get "$kubernetes/$tool.sha256")
    download "$kubernetes/$tool" "$2/$tool" "${sum%% *}"
  done
  sum=$(get "$etcd/SHA256SUMS" | awk -v file="$name.tar.gz" '$2 == file { print $1 }')
  download "$etcd/$name.tar.gz" "$LAB/partial/etcd.tar.gz" "$sum"
  tar -xzf "$LAB/partial/etcd.tar.gz" -C "$2" --no-same-owner --strip-components=1 --wildcards "$name/etcd" "$name/etcd*tl"
}
