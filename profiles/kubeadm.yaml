# Masters built by kubeadm, or by a tool that drives it. The kubelet restarts a pod when its
# manifest changes, and the apiserver's own flags say how to reach etcd.
apiVersion: quorate/v1
kind: Profile
name: kubeadm
detect:
  - /etc/kubernetes/manifests
  - /etc/kubernetes/admin.conf
manifests: /etc/kubernetes/manifests
kubelet: kubelet.service
kubeconfig: /etc/kubernetes/admin.conf
sideFiles:
  - /etc/kubernetes
  - /var/log/kubernetes
renewCertificates:
  - kubeadm certs renew all
renewCommand: [/usr/bin/env, kubeadm, certs, renew, all]
gap:
  components: [etcd, kube-apiserver, kube-controller-manager, kube-scheduler]
  pause: 2s
  releaseLease: true
installer:
  programs: [kubeadm]
  kubeadmConfig: true
  patches: /etc/kubernetes/patches
  kubeletDropIns: /etc/kubernetes/kubelet.conf.d
