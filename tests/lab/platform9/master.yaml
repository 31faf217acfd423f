---
apiVersion: "v1"
kind: "Pod"
metadata:
  name: "k8s-master"
  namespace: "kube-system"
spec:
  hostNetwork: true
  priorityClassName: "system-node-critical"
  containers:
    - name: "kube-controller-manager"
      image: "__K8S_REGISTRY__/kube-controller-manager:__KUBERNETES_VERSION__"
      command:
        - "kube-controller-manager"
        - "--kubeconfig=/srv/kubernetes/kubeconfigs/kube-controller-manager.yaml"
        - "--cloud-provider=__CLOUD_PROVIDER__"
        - "--service-account-private-key-file=/srv/kubernetes/certs/apiserver/svcacct.key"
        - "--root-ca-file=/srv/kubernetes/certs/apiserver/ca.crt"
        - "--use-service-account-credentials=true"
        - "--v=__DEBUG_LEVEL__"
        - "--leader-elect=true"
      env:
        - name: "NO_PROXY"
          value: "__NO_PROXY__"
      volumeMounts:
        - name: "kubeconfigs"
          mountPath: "/srv/kubernetes/kubeconfigs"
          readOnly: true
        - name: "api-certs"
          mountPath: "/srv/kubernetes/certs/apiserver"
          readOnly: true
    - name: "kube-apiserver"
      image: "__K8S_REGISTRY__/kube-apiserver:__KUBERNETES_VERSION__"
      command:
        - "kube-apiserver"
        - "--secure-port=__K8S_API_PORT__"
        - "--insecure-port=0"
        - "--anonymous-auth=false"
        - "--authorization-mode=__AUTHZ_MODE__"
        - "--allow-privileged=__PRIVILEGED__"
        - "--cloud-provider=__CLOUD_PROVIDER__"
        - "--runtime-config=__RUNTIME_CONFIG__"
        - "--service-cluster-ip-range=__SERVICES_CIDR__"
        - "--etcd-servers=http://localhost:2379"
        - "--etcd-cafile=/srv/kubernetes/certs/apiserver/etcd/ca.crt"
        - "--etcd-certfile=/srv/kubernetes/certs/apiserver/etcd/request.crt"
        - "--etcd-keyfile=/srv/kubernetes/certs/apiserver/etcd/request.key"
        - "--client-ca-file=/srv/kubernetes/certs/apiserver/ca.crt"
        - "--tls-cert-file=/srv/kubernetes/certs/apiserver/request.crt"
        - "--tls-private-key-file=/srv/kubernetes/certs/apiserver/request.key"
        - "--service-account-key-file=/srv/kubernetes/certs/apiserver/svcacct.key"
        - "--service-account-signing-key-file=/srv/kubernetes/certs/apiserver/svcacct.key"
        - "--service-account-issuer=https://lab.invalid"
        - "--v=__DEBUG_LEVEL__"
        - "--storage-media-type=application/json" # an edit must keep this comment
      env:
        - name: "NO_PROXY"
          value: "__NO_PROXY__"
      volumeMounts:
        - name: "api-certs"
          mountPath: "/srv/kubernetes/certs/apiserver"
          readOnly: true
        - name: trust-store
          mountPath: /etc/pki
          readOnly: true
        - name: api-config
          mountPath: /var/opt/pf9/kube/apiserver-config
          readOnly: true
    - name: "kube-scheduler"
      image: "__K8S_REGISTRY__/kube-scheduler:__KUBERNETES_VERSION__"
      command:
        - "kube-scheduler"
        - "--kubeconfig=/srv/kubernetes/kubeconfigs/kube-scheduler.yaml"
        - "--v=__DEBUG_LEVEL__"
        - "--leader-elect=true"
      volumeMounts:
        - name: "kubeconfigs"
          mountPath: "/srv/kubernetes/kubeconfigs"
          readOnly: true
  volumes:
    - name: "kubeconfigs"
      hostPath:
        path: "/etc/pf9/kube.d/kubeconfigs"
    - name: "api-certs"
      hostPath:
        path: "/etc/pf9/kube.d/certs/apiserver"
    - name: trust-store
      hostPath:
        path: /etc/pki
        type: DirectoryOrCreate
    - name: api-config
      hostPath:
        path: /var/opt/pf9/kube/apiserver-config
        type: DirectoryOrCreate
