apiVersion: quorate/v1
kind: Change
name: encryption-at-rest
description: >-
  Encrypts Secrets in etcd, with `rollout`.
  First put a key on any one master, readable by root alone: head -c 32 /dev/urandom | base64.
  Keep a copy elsewhere, since no backup of etcd is of use without it.
  Old Secrets are rewritten, etcd is compacted and defragmented,
  and snapshots that hold them in clear are replaced.
parameters:
  keyFile:
    description: Where a master has the key. The others are given a copy.
    default: /etc/kubernetes/encryption.key
  configDir:
    description: Where the apiserver's configuration goes.
    default: /etc/kubernetes/encryption
  provider:
    description: The cipher.
    default: secretbox
    pattern: secretbox|aescbc
when:
  kubernetes: ">=1.13"
keepEncryption: true
distribute:
  - path: ${params.keyFile}
passes:
  # Every apiserver must be able to decrypt before any of them encrypts.
  - name: read
    edits:
      - component: kube-apiserver
        flags:
          set:
            encryption-provider-config: ${params.configDir}/config.yaml
        volumes:
          - name: encryption
            hostPath: ${params.configDir}
            pathType: Directory
            readOnly: true
        files:
          - path: ${params.configDir}/config.yaml
            secrets:
              key: ${params.keyFile}
            content: |
              apiVersion: apiserver.config.k8s.io/v1
              kind: EncryptionConfiguration
              resources:
                - resources: [secrets]
                  providers:
                    - identity: {}
                    - ${params.provider}:
                        keys:
                          - name: key1
                            secret: ${secret.key}
  - name: write
    irreversible: true
    edits:
      - component: kube-apiserver
        files:
          - path: ${params.configDir}/config.yaml
            secrets:
              key: ${params.keyFile}
            content: |
              apiVersion: apiserver.config.k8s.io/v1
              kind: EncryptionConfiguration
              resources:
                - resources: [secrets]
                  providers:
                    - ${params.provider}:
                        keys:
                          - name: key1
                            secret: ${secret.key}
                    - identity: {}
  - name: rewrite
    reencrypt: [secrets]
