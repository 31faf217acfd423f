kind: Pod
metadata:
  annotations:
    note: |
      two
      lines
spec:
  containers:
  - name: etcd
    command: [sh, -c, "A=1 exec etcd --data-dir \"/d\" '--v=2'\t> /log 2>&1"]
  - name: kube-scheduler
    args:
    - bash
    - -ec
    - |
      if true; then echo "$A"; fi
      exec kube-scheduler \
        --leader-elect \
        --v=${V}
  - command:
    - sh
    - -c
    - kube-apiserver --v=2
      --runtime-config=a=c,d
