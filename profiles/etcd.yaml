# Hosts that run etcd as a systemd service, and no master. Such a host takes part once it has been
# given the sealing key. etcd's own settings say how to reach the other members.
apiVersion: quorate/v1
kind: Profile
name: etcd
detect:
  - /etc/quorate/sealing.key
etcdOnly: true
sideFiles:
  - /etc/etcd
  - /etc/ssl/etcd
