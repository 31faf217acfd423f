apiVersion: quorate/v1
kind: Change
name: oidc
description: >-
  Lets people sign in with an OpenID Connect provider.
  It does not work beside --authentication-config.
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
  groupsClaim:
    description: The claim that lists the user's groups.
    default: groups
  prefix:
    description: Put before users and groups, so that none can pass for system:masters.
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
        oidc-username-claim: ${params.usernameClaim}
        oidc-username-prefix: ${params.prefix}
        oidc-groups-claim: ${params.groupsClaim}
        oidc-groups-prefix: ${params.prefix}
        oidc-ca-file: ${params.caFile}
