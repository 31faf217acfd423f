# shellcheck shell=bash
# Two image registries on the worker. lab.invalid is open, and private.lab.invalid needs a password.

REGISTRIES=(lab.invalid=5000 private.lab.invalid=5001)
# The user is `lab`, and the password is `s3cret`.
# shellcheck disable=SC2016 # a bcrypt hash
HTPASSWD='lab:$2b$04$y02qNkwaGCEqMb4MoE7e4eXNuJK0VbitSzlEnz501jW8YP.ZSB0wC'

trust_registries() { # trust_registries N
  local registry folder url
  for registry in "${REGISTRIES[@]}"; do
    folder=$(disk "$1")/etc/containerd/certs.d/${registry%=*} url=http://$(address "$(setting hosts)"):${registry#*=}
    mkdir -p "$folder"
    printf 'server = "%s"\n[host."%s"]\ncapabilities = ["pull", "resolve", "push"]\n' "$url" "$url" >"$folder/hosts.toml"
  done
}

write_registries() { # write_registries N
  local disk registry name
  disk=$(disk "$1")
  mkdir -p "$disk/etc/registry"
  echo "$HTPASSWD" >"$disk/etc/registry/htpasswd"
  printf '[Service]\nExecStart=/usr/bin/docker-registry serve /etc/registry/%%i.yaml\n' >"$disk/etc/systemd/system/registry@.service"
  for registry in "${REGISTRIES[@]}"; do
    name=${registry%=*}
    cat >"$disk/etc/registry/$name.yaml" <<END
version: "0.1"
log: {level: error, accesslog: {disabled: true}}
storage: {filesystem: {rootdirectory: /srv/$name}}
http: {addr: ":${registry#*=}"}
END
    ln -s ../registry@.service "$disk/etc/systemd/system/multi-user.target.wants/registry@$name.service"
  done
  echo 'auth: {htpasswd: {realm: lab, path: /etc/registry/htpasswd}}' >>"$disk/etc/registry/private.lab.invalid.yaml"
}

start_registries() { # start_registries N
  local image
  until_ok 30 "the registry" on "$1" curl -fsS http://127.0.0.1:5000/v2/
  for image in $(on "$1" ctr -n k8s.io images list -q 'name~=^lab.invalid/'); do
    on "$1" ctr -n k8s.io images push --hosts-dir /etc/containerd/certs.d "$image" >/dev/null
  done
}
