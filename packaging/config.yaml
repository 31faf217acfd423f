# quorate's settings for this master. kubeadm, kubespray and Platform9 masters need none.
# Files in config.d/ override this one, key by key. Check an edit with `quorate validate FILE`;
# the agent needs no restart. Every key is in /usr/share/doc/quorate/reference/configuration.md.

# The kind of master, and the node name shown in the lock. Both are detected by default.
#profile: kubeadm
#node: m1

# A secret of at least 32 bytes, the same on every master, that seals quorate's records in etcd.
# Without it, the service-account signing key is used.
#keyFile: /etc/quorate/key

# Further directories that a change may write side files under.
#sideFiles: [/srv/kubernetes]

# Commands that take this master out of a load balancer before its apiserver stops, and put it back.
#balancer:
#  takeOut: [/usr/local/sbin/pool, disable]
#  putBack: [/usr/local/sbin/pool, enable]

# Where `quorate etcd backup` puts an encrypted copy, and the age public keys that can open it.
#backup:
#  copyTo: s3://backups/production
#  s3: {credentials: /etc/quorate/s3.env}
#  # For example [age1...].
#  recipients: []

# The values below are the defaults.

# The directory for journals and backups, and how many etcd snapshots to keep there.
#stateDir: /var/lib/quorate
#snapshots: 3

# The `quorate health` checks that block a change, each with the mildest verdict that blocks.
#gates:
#  etcd-data: fail

#timeouts:
#  settle: 5s
#  verify: 6m
#  kubelet: 90s
#  restart: 40m
#  agents: 10m
#  cluster: 2m
#  health: 10s
#  drain: 10m

#agent:
#  metricsAddress: 127.0.0.1:9436
#  rescan: 1m
#  quiet: 5m
#  # For example ["Sat,Sun 02:00-06:00 UTC"]. If empty, the agent may begin a change at any time.
#  windows: []
