---
kind: 'Pod'
metadata: {name: p}
spec:
   containers:
     -   <<: &base {image: &i x}
         name: etcd # note
         args: &own [--v=1,  # why
            --leader-elect, ]
         livenessProbe: {tcpSocket: {port: 1}}
         env: &env
           - {name: NEW, value: x}
     -   name: kube-scheduler
         env: *env
         command:
           - >-
             kube-scheduler
           - !!str --v=2
           # - --old
         resources:
