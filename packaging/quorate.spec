# packaging/pack fills in the placeholders and stages the files. rpm 4.11 must be able to read the result.
%global _binary_payload w6.gzdio
%global _build_id_links none
%global _build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
%global _buildhost quorate.invalid
%global __os_install_post %{nil}
%global debug_package %{nil}
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1

Name: quorate
Version: @VERSION@
Release: @REVISION@
Summary: Safe changes to a Kubernetes control plane
Group: System/Management
License: Apache-2.0
Packager: @PACKAGER@
AutoReqProv: no

%description
quorate edits the static pods of a Kubernetes master. It shows the diff,
takes a lock in etcd so that one master changes at a time, restarts, proves
that the new configuration runs, and rolls back if it does not.

%install
cp -a %{staged}/. %{buildroot}

%post
for copy in /usr/local/bin/quorate /etc/systemd/system/quorate.service; do
  [ ! -f "$copy" ] || echo "quorate: $copy hides the packaged one; delete it" >&2
done
if [ "$1" = 1 ] && command -v systemctl >/dev/null; then
  systemctl --quiet enable quorate.service || :
fi
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
  if systemctl --quiet is-active quorate.service; then
    # Not a restart: the old agent first finishes the run that it is in.
    systemctl reload quorate.service || :
  elif [ "$1" = 1 ]; then
    systemctl start quorate.service || :
  fi
fi

%preun
if [ "$1" = 0 ]; then
  /usr/bin/quorate prepare-removal || exit
  if command -v systemctl >/dev/null; then
    systemctl --quiet disable quorate.service || :
  fi
fi

%postun
if [ "$1" = 0 ] && [ -d /var/lib/quorate/runs ]; then
  echo "quorate: the files that it replaced may hold keys, and are kept as /var/lib/quorate/runs/*/*.before" >&2
fi
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
fi

%files
%dir /etc/quorate
%dir /etc/quorate/config.d
%dir /etc/quorate/jobs.d
%dir /etc/quorate/profiles
%config(noreplace) /etc/quorate/config.yaml
/usr/bin/quorate
/usr/lib/systemd/system/quorate.service
/usr/share/bash-completion/completions/quorate
/usr/share/fish/vendor_completions.d/quorate.fish
/usr/share/zsh/site-functions/_quorate
/usr/share/quorate
%license /usr/share/licenses/quorate
%doc /usr/share/doc/quorate
%doc /usr/share/man/man1/*

%changelog
* @DATE@ @PACKAGER@ - @VERSION@-@REVISION@
- Built from quorate @VERSION@.
