apiVersion: quorate/v1
kind: Job
name: etcd-backup
description: Takes and proves a backup of etcd, and copies it if config.yaml has backup.copyTo.
schedule: "R R * * *"
catchUp: 12h
builtin: back-up-etcd
# A job that has been suspended takes no more backups.
maxFailures: 1000
