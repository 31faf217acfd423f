apiVersion: quorate/v1
kind: Job
name: os-patches
description: Installs the OS's security patches, one master at a time.
schedule: "R 3 * * SUN"
disruptive: true
# With false, a reboot that a patch calls for is left to you.
reboot: true
parameters:
  # A package is upgraded if the origin of any newer version, as `apt-get -s upgrade` would show it,
  # matches this. yum goes by its advisories, which CentOS does not publish. With "", every upgrade
  # is installed.
  ORIGIN: "[Ss]ecurity"
  # Packages whose names begin so are left alone.
  KEEP: kube cri- containerd docker moby- runc crun conmon etcd pf9-
guard:
  - /bin/sh
  - -c
  - &script |
    set -eu
    export LC_ALL=C DEBIAN_FRONTEND=noninteractive NEEDRESTART_MODE=l

    # A fix may be part of an update that only some machines are offered so far.
    phased=${ORIGIN:+-oAPT::Get::Always-Include-Phased-Updates=true}

    # Of the upgrades that apt-get lists, those that are "kept", or the "others".
    upgrades() {
      awk -v wanted="$1" -v keep="$KEEP" '$1 == "Inst" && $3 ~ /^\[/ {
        class = "others"
        for (n = split(keep, kept, " "); n; n--) if (index($2, kept[n]) == 1) class = "kept"
        if (class == wanted) print $2
      }' "$listing"
    }

    # shellcheck disable=SC2086 # one word for each package
    apt_patches() {
      apt-get -s -o Debug::NoLocking=1 $phased --with-new-pkgs upgrade >"$listing" || exit 2
      names=$(upgrades others)
      if [ -z "$names" ] || [ -z "$ORIGIN" ]; then echo "$names"; return; fi
      # The newest version may be an ordinary update that has overtaken a security fix. The first
      # listing gives the origin of each index, and the second each package's versions, newest first.
      { apt-cache policy && apt-cache policy $names; } >"$listing" || exit 2
      awk -v pattern="$ORIGIN" '
        function field(key) {
          return match($0, "[ ,]" key "=[^,]*") ? substr($0, RSTART + 3, RLENGTH - 3) : ""
        }
        { source = $0; sub(/^ *-?[0-9]+ /, "", source) }
        $1 == "release" { origin[above] = field("l") ":" field("v") "/" field("a") }
        /^[^ ]+:$/ { name = substr($1, 1, length($1) - 1); newer = 0 }
        $1 == "Candidate:" { candidate = $2 }
        $1 == "***" { newer = 0 }
        $1 "" == candidate "" && /^     [^ ]/ { newer = 1 }
        newer && (source in origin) && origin[source] ~ pattern { print name; newer = 0 }
        { above = source }' "$listing"
    }

    apt_install() {
      apt-get install -y --only-upgrade --no-remove -o DPkg::Lock::Timeout=600 ${phased:+"$phased"} \
        -o Dpkg::Options::=--force-confdef -o Dpkg::Options::=--force-confold "$@"
    }

    yum_patches() {
      for name in $KEEP; do set -- "$@" "--exclude=$name*"; done
      yum -y -q ${ORIGIN:+--security} "$@"
    }

    needs_reboot() {
      if [ "$tool" = apt ]; then [ -e /run/reboot-required ]; return; fi
      # A minimal install lacks needs-restarting. Like it, this looks for core packages that are newer than the boot.
      rpm -qa --queryformat '%{INSTALLTIME}\n' kernel kernel-core kernel-rt glibc linux-firmware systemd udev \
        openssl-libs gnutls dbus dbus-broker dbus-daemon microcode_ctl >"$listing" || exit 2
      [ "$(sort -n "$listing" | tail -n 1)" -gt "$(awk '$1 == "btime" { print $2 }' /proc/stat)" ]
    }

    listing=$(mktemp)
    trap 'rm -f "$listing"' EXIT
    if command -v apt-get >/dev/null; then tool=apt; else tool=yum; fi
    # A reboot may be owed from an earlier firing.
    if [ "$1" = due ] && [ "$QUORATE_MAY_REBOOT" = true ] && needs_reboot; then exit 0; fi
    case $tool-$1 in
      apt-due)
        apt-get update -qq -o APT::Update::Error-Mode=any || exit 2
        patches=$(apt_patches)
        [ -n "$patches" ]
        ;;
      apt-install)
        patches=$(apt_patches)
        [ -n "$patches" ] || exit 0
        # shellcheck disable=SC2086 # one word for each package
        set -- $patches
        apt_install -s "$@" >"$listing"
        needed=$(upgrades kept)
        [ -z "$needed" ] || { echo "the patches need upgrades that KEEP forbids: $needed" >&2; exit 2; }
        apt_install "$@"
        # Debian's kernels leave this file only where unattended-upgrades is installed.
        if echo "$patches" | grep -qE '^(linux-image|libc6(:|$))'; then touch /run/reboot-required; fi
        ;;
      yum-due)
        if [ -n "$ORIGIN" ] && [ -z "$(yum -q updateinfo list all)" ]; then
          echo 'no repository has advisories; set ORIGIN to ""' >&2
          exit 2
        fi
        yum_patches check-update && exit 1
        [ $? = 100 ] || exit 2
        ;;
      yum-install) yum_patches update ;;
      *-reboot) needs_reboot ;;
    esac
  - os-patches
  - due
command: [/bin/sh, -c, *script, os-patches, install]
rebootIf: [/bin/sh, -c, *script, os-patches, reboot]
