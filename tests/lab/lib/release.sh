# shellcheck shell=bash
# The package of the last release, for the test that upgrades from it.

RELEASE=0.2.0
RELEASE_COMMIT=a9bbd0e57162cde6e8ba70ec8151906bd039e066

# Whoever called sudo has the Rust toolchain, and owns the checkout.
as_caller() {
  local home
  if [[ ${SUDO_USER:-root} == root ]]; then
    env "$@"
  else
    home=$(getent passwd "$SUDO_USER" | cut -d: -f6)
    runuser -u "$SUDO_USER" -- env HOME="$home" PATH="$home/.cargo/bin:$PATH" "$@"
  fi
}

pack_release() { # pack_release FOLDER: with the release's own scripts, unit and profiles
  local binary=${LAB_RELEASE_BINARY:-$LAB/quorate-$RELEASE}
  RELEASE_SOURCE=$(as_caller mktemp -d -p /var/tmp)
  trap 'rm -rf "$RELEASE_SOURCE"' EXIT
  as_caller git -C "$HERE/../.." archive -o "$RELEASE_SOURCE/source.tar" "$RELEASE_COMMIT" ||
    die "quorate $RELEASE comes from the git history, so this needs a full clone"
  as_caller tar -C "$RELEASE_SOURCE" -xf "$RELEASE_SOURCE/source.tar"
  if [[ -z ${LAB_RELEASE_BINARY:-} && ! -f $binary ]]; then
    say "building quorate $RELEASE"
    as_caller -C "$RELEASE_SOURCE" cargo build --quiet --locked --target-dir target
    install "$RELEASE_SOURCE/target/debug/quorate" "$binary.partial$SLOT"
    mv "$binary.partial$SLOT" "$binary"
  fi
  [[ $("$binary" --version) == "quorate $RELEASE" ]] || die "$binary is not quorate $RELEASE"
  "$RELEASE_SOURCE/packaging/pack" "$binary" "$1" deb
}
