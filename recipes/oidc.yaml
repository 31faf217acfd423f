apiVersion: quorate/v1
kind: Change
name: oidc
description: >-
  Lets people sign in with an OpenID Connect provider.
  Where they do already, the claims and prefixes stay, but for the parameters that you give.
parameters:
  issuerUrl:
    description: The provider's URL, as in its tokens.
    example: https://sso.example.com
    pattern: 'https://[^\s?#]+'
  clientId:
    description: The client that tokens are issued for.
    example: kubernetes
    pattern: '\S+'
  usernameClaim:
    description: The claim that names the user.
    default: email
    pattern: .+
  groupsClaim:
    description: The claim that lists the user's groups.
    default: groups
  prefix:
    description: Put before users and groups, so that none can pass for system:masters. `-` is no prefix.
    default: "oidc:"
  caFile:
    description: The provider's CA as the apiserver sees it, if the host does not trust it.
    optional: true
    example: /etc/kubernetes/pki/oidc-ca.crt
when:
  kubernetes: ">=1.8"
edits:
  - component: kube-apiserver
    flags:
      set:
        oidc-issuer-url: ${params.issuerUrl}
        oidc-client-id: ${params.clientId}
        oidc-ca-file: ${params.caFile}
  - component: kube-apiserver
    if:
      - {flags: [authentication-config]}
    refuse: >-
      kube-apiserver has --authentication-config, and does not start with --oidc flags beside it.
      Use the recipe structured-authentication.
  # Where people sign in already, even a flag that is left out decides their names.
  - component: kube-apiserver
    unless:
      - {flags: [oidc-username-claim, oidc-issuer-url], notGiven: usernameClaim}
    flags:
      set:
        oidc-username-claim: ${params.usernameClaim}
  - component: kube-apiserver
    unless:
      - {flags: [oidc-username-prefix, oidc-issuer-url], notGiven: prefix}
    flags:
      set:
        oidc-username-prefix: ${params.prefix}
  - component: kube-apiserver
    unless:
      - {flags: [oidc-groups-claim, oidc-issuer-url], notGiven: groupsClaim}
    flags:
      set:
        oidc-groups-claim: ${params.groupsClaim}
  - component: kube-apiserver
    unless:
      - {flags: [oidc-groups-prefix, oidc-issuer-url], notGiven: prefix}
      - {given: prefix=-}
    flags:
      set:
        oidc-groups-prefix: ${params.prefix}
  # Groups that are new have no names to keep, and need the prefix.
  - component: kube-apiserver
    if:
      - {given: groupsClaim, notGiven: prefix}
    unless:
      - {flags: [oidc-groups-prefix, oidc-groups-claim]}
    flags:
      set:
        oidc-groups-prefix: ${params.prefix}
  # Only for users does the apiserver read `-` as no prefix.
  - component: kube-apiserver
    if:
      - {given: prefix=-}
    flags:
      remove: [oidc-groups-prefix]
