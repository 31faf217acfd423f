apiVersion: quorate/v1
kind: Change
name: structured-authentication
description: >-
  Adds an OpenID Connect provider to the apiserver's authentication file, beside those that are there.
  The first use creates the file and restarts the apiserver. After that, the apiserver only reloads it.
parameters:
  issuerUrl:
    description: The provider's URL, as in its tokens. An entry with this URL is replaced.
    example: https://sso.example.com
    pattern: 'https://[^\s?#\]]+'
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
    pattern: .+
  prefix:
    description: Put before users and groups. Providers with the same prefix can pass for each other's users.
    optional: true
    example: "sso:"
  ca:
    description: The provider's CA in PEM, if the host does not trust it.
    optional: true
    pattern: '(?s).*-----BEGIN CERTIFICATE-----.*'
    example: "-----BEGIN CERTIFICATE-----"
when:
  kubernetes: ">=1.30"
edits:
  - component: kube-apiserver
    if:
      - {flags: [oidc-issuer-url]}
    refuse: >-
      kube-apiserver has --oidc flags, and does not start with an authentication file beside them.
      Write one change that removes them and lists both providers under `jwt`.
  - component: kube-apiserver
    unless:
      - {flags: [authentication-config]}
    flags:
      set:
        authentication-config: /etc/kubernetes/authentication/config.yaml
    # With the directory mounted, the apiserver sees each new version of the file.
    volumes:
      - name: authentication
        hostPath: /etc/kubernetes/authentication
        pathType: Directory
        readOnly: true
    configFiles:
      - flag: authentication-config
        fields:
          apiVersion: apiserver.config.k8s.io/v1beta1
          kind: AuthenticationConfiguration
  - component: kube-apiserver
    unless:
      - {given: prefix}
    configFiles:
      - flag: authentication-config
        fields:
          jwt[issuer.url=${params.issuerUrl}]:
            issuer: &issuer
              audiences: ["${params.clientId}"]
              certificateAuthority: "${params.ca}"
            claimMappings:
              username: {claim: "${params.usernameClaim}", prefix: "${params.issuerUrl}#"}
              groups: {claim: "${params.groupsClaim}", prefix: "${params.issuerUrl}#"}
  - component: kube-apiserver
    if:
      - {given: prefix}
    configFiles:
      - flag: authentication-config
        fields:
          jwt[issuer.url=${params.issuerUrl}]:
            issuer: *issuer
            claimMappings:
              username: {claim: "${params.usernameClaim}", prefix: "${params.prefix}"}
              groups: {claim: "${params.groupsClaim}", prefix: "${params.prefix}"}
