# Masters built by kubespray, which drives kubeadm. etcd is usually a unit, perhaps on other hosts
# too, and the apiserver's own flags say how to reach it.
apiVersion: quorate/v1
kind: Profile
name: kubespray
detect:
  - /etc/kubernetes/manifests
  - /etc/kubernetes/admin.conf
  - /etc/kubernetes/kubelet.env
  - /etc/kubernetes/kubeadm-config.yaml
manifests: /etc/kubernetes/manifests
kubelet: kubelet.service
kubeconfig: /etc/kubernetes/admin.conf
sideFiles:
  - /etc/kubernetes
  - /var/log/kubernetes
# The path is given in full because sudo on CentOS 7 does not search /usr/local/bin.
renewCertificates:
  - /usr/local/bin/kubeadm certs renew all
renewCommand: [/usr/bin/env, kubeadm, certs, renew, all]
gap:
  components: [etcd, kube-apiserver, kube-controller-manager, kube-scheduler]
  pause: 2s
  releaseLease: true
# kubespray writes kubeadm's configuration from its inventory at each run.
installer:
  programs: [kubeadm]
  encryptionFile: secrets_encryption.yaml
