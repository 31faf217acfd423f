apiVersion: quorate/v1
kind: Change
name: admission-plugins
description: >-
  Turns admission plugins on or off, and keeps the others as they are.
parameters:
  enable:
    description: Plugins to turn on, with commas between them.
    optional: true
    example: AlwaysPullImages
  disable:
    description: Plugins to turn off, with commas between them.
    optional: true
    example: DefaultStorageClass
when:
  kubernetes: ">=1.10"
edits:
  - component: kube-apiserver
    # The apiserver does not start with a plugin in both lists.
    flags:
      addMembers:
        enable-admission-plugins: ["${params.enable}"]
        disable-admission-plugins: ["${params.disable}"]
      removeMembers:
        enable-admission-plugins: ["${params.disable}"]
        disable-admission-plugins: ["${params.enable}"]
