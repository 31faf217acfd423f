# shellcheck shell=bash
# The external flavour: the quick one, with etcd as a plain-text service on each host.

external_write_disk() { # external_write_disk N
  local disk own
  disk=$(disk "$1") own=http://$(address "$1")
  quick_write_disk "$1"
  sed -i "s|^etcd: .*|etcd: {external: {endpoints: [\"$own:2379\"]}}|" "$disk/etc/kubernetes/kubeadm.yaml"
  cat >"$disk/etc/systemd/system/etcd.service" <<END
[Service]
ExecStart=/lab/bin/etcd --name=m$1 --data-dir=/var/lib/etcd \\
  --listen-client-urls=$own:2379 --advertise-client-urls=$own:2379 --listen-metrics-urls=http://127.0.0.1:2381 \\
  --listen-peer-urls=$own:2380 --initial-advertise-peer-urls=$own:2380 --initial-cluster=$(etcd_peers http)
Restart=always

[Install]
WantedBy=multi-user.target
END
  ln -s ../etcd.service "$disk/etc/systemd/system/multi-user.target.wants/"
}

external_start() { quick_start; }
