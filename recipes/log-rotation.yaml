apiVersion: quorate/v1
kind: Change
name: log-rotation
description: >-
  Sets how much of each container's log the kubelet keeps on a master, which is 5 files of 10 MiB by default.
  Lower limits delete older logs, so neither parameter has a default.
parameters:
  maxSize:
    description: The size at which a log is rotated.
    example: 50Mi
    pattern: '[1-9]\d*[KMG]i'
  maxFiles:
    description: How many files to keep for each container, the current one included. It is at least 2.
    optional: true
    example: 5
    pattern: '[2-9]|[1-9]\d+'
edits:
  - component: kubelet
    config:
      containerLogMaxSize: ${params.maxSize}
      containerLogMaxFiles: ${params.maxFiles}
