apiVersion: quorate/v1
kind: Change
name: kubelet-reservations
description: >-
  Keeps CPU and memory on each master out of the pods' reach, for the kubelet and for the system.
  The control plane runs in pods, so it is not part of these amounts. Those that you do not give stay as they are.
parameters:
  kubeCpu:
    description: CPU for the kubelet and the container runtime.
    optional: true
    example: 200m
    pattern: &cpu '\d+m|\d+(\.\d+)?'
  kubeMemory:
    description: Memory for the kubelet and the container runtime.
    example: 512Mi
    pattern: &memory '\d+(\.\d+)?[MG]i?'
  systemCpu:
    description: CPU for the rest of the host, which includes an etcd that systemd runs.
    optional: true
    example: 200m
    pattern: *cpu
  systemMemory:
    description: Memory for the rest of the host.
    optional: true
    example: 512Mi
    pattern: *memory
edits:
  - component: kubelet
    config:
      kubeReserved.cpu: "${params.kubeCpu}"
      kubeReserved.memory: "${params.kubeMemory}"
      systemReserved.cpu: "${params.systemCpu}"
      systemReserved.memory: "${params.systemMemory}"
