"""From this OS's template to the one manifest that the kubelet reads."""

import re

import yaml

from .host import KUBE, KUBE_D, PhaseError, os_family, run

CONF = KUBE / "conf"
MANIFEST = KUBE_D / "master.yaml"
# Flags go to containers by position, not by name.
FLAG_SETTINGS = ("CONTROLLER_MANAGER_FLAGS", "API_SERVER_FLAGS", "SCHEDULER_FLAGS")
DROPPED_WHEN_EMPTY = ("__CLOUD_PROVIDER__", "__RUNTIME_CONFIG__")


def split_flags(text: str) -> list[str]:
    return [flag for flag in re.split(r",(?=--)|, |\s+", text) if flag]


def with_extra_flags(template: str, settings: dict[str, str]) -> str:
    try:
        pod = yaml.safe_load(template)
        containers = pod["spec"]["containers"]
        for index, name in enumerate(FLAG_SETTINGS):
            containers[index]["command"] += split_flags(settings.get(name, ""))
        containers[1]["command"].append("--enable-admission-plugins=NodeRestriction")
    except (yaml.YAMLError, LookupError, TypeError) as error:
        raise PhaseError(f"cannot build the master pod: {error}") from error
    return str(yaml.safe_dump(pod, width=1 << 16))


def fill(text: str, settings: dict[str, str]) -> str:
    values = {
        "__KUBERNETES_VERSION__": settings["KUBERNETES_VERSION"],
        "__CLOUD_PROVIDER__": "",
        "__RUNTIME_CONFIG__": settings.get("RUNTIME_CONFIG", ""),
        "__DEBUG_LEVEL__": "2",
        "__AUTHZ_MODE__": "RBAC,Node",
        "__PRIVILEGED__": settings["PRIVILEGED"],
        "__K8S_API_PORT__": settings["K8S_API_PORT"],
        "__SERVICES_CIDR__": settings["SERVICES_CIDR"],
        "__NO_PROXY__": settings.get("NO_PROXY", "localhost"),
    }
    for placeholder, value in values.items():
        if not value and placeholder in DROPPED_WHEN_EMPTY:
            text = re.sub(f"(?m)^.*{placeholder}.*\n", "", text)
        text = text.replace(placeholder, value)
    return text


def render(settings: dict[str, str]) -> None:
    template = CONF / "masterconfig/base" / os_family() / "master.yaml"
    built = CONF / "master.yaml"
    built.write_text(with_extra_flags(template.read_text(), settings))
    # sed gives every file a new inode, even one that it has nothing to replace in.
    run("sed", "-i", f"s|__K8S_REGISTRY__|{settings['K8S_PRIVATE_REGISTRY']}|g", *CONF.rglob("*.yaml"))
    MANIFEST.write_text(fill(built.read_text(), settings))
