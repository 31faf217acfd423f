//! The variables from which kubespray makes a ClusterConfiguration.

use serde_json::{Map, Value, json};

use super::Configuration;
use crate::change::Component::{self, Apiserver, ControllerManager, Scheduler};

/// For each component, the variables with its extra arguments and its extra volumes.
const VARIABLES: [(Component, &str, &str); 3] = [
    (Apiserver, "kube_kubeadm_apiserver_extra_args", "apiserver_extra_volumes"),
    (ControllerManager, "kube_kubeadm_controller_extra_args", "controller_manager_extra_volumes"),
    (Scheduler, "kube_kubeadm_scheduler_extra_args", "scheduler_extra_volumes"),
];

/// Lists that have a variable of their own. As extra arguments, they would be given twice.
const LISTS: [(Component, &str, &str); 7] = [
    (Apiserver, "feature-gates", "kube_apiserver_feature_gates"),
    (ControllerManager, "feature-gates", "kube_controller_feature_gates"),
    (Scheduler, "feature-gates", "kube_scheduler_feature_gates"),
    (Apiserver, "enable-admission-plugins", "kube_apiserver_enable_admission_plugins"),
    (Apiserver, "disable-admission-plugins", "kube_apiserver_disable_admission_plugins"),
    (Apiserver, "runtime-config", "kube_api_runtime_config"),
    (Apiserver, "authorization-mode", "authorization_modes"),
];

/// Single-valued flags that have a variable of their own. If a flag is given twice, kubeadm's sort
/// order decides which value wins.
const VALUES: [(Option<Component>, &str, &str); 19] = [
    (None, "profiling", "kube_profiling"),
    (Some(Apiserver), "anonymous-auth", "kube_api_anonymous_auth"),
    (Some(Apiserver), "apiserver-count", "kube_apiserver_count"),
    (Some(Apiserver), "bind-address", "kube_apiserver_bind_address"),
    (
        Some(Apiserver),
        "default-not-ready-toleration-seconds",
        "kube_apiserver_pod_eviction_not_ready_timeout_seconds",
    ),
    (
        Some(Apiserver),
        "default-unreachable-toleration-seconds",
        "kube_apiserver_pod_eviction_unreachable_timeout_seconds",
    ),
    (Some(Apiserver), "enable-aggregator-routing", "kube_api_aggregator_routing"),
    (Some(Apiserver), "etcd-compaction-interval", "kube_apiserver_etcd_compaction_interval"),
    (Some(Apiserver), "event-ttl", "event_ttl_duration"),
    (Some(Apiserver), "kubelet-preferred-address-types", "kubelet_preferred_address_types"),
    (Some(Apiserver), "request-timeout", "kube_apiserver_request_timeout"),
    (Some(Apiserver), "service-node-port-range", "kube_apiserver_node_port_range"),
    (Some(ControllerManager), "bind-address", "kube_controller_manager_bind_address"),
    (
        Some(ControllerManager),
        "leader-elect-lease-duration",
        "kube_controller_manager_leader_elect_lease_duration",
    ),
    (
        Some(ControllerManager),
        "leader-elect-renew-deadline",
        "kube_controller_manager_leader_elect_renew_deadline",
    ),
    (
        Some(ControllerManager),
        "node-monitor-grace-period",
        "kube_controller_node_monitor_grace_period",
    ),
    (Some(ControllerManager), "node-monitor-period", "kube_controller_node_monitor_period"),
    (
        Some(ControllerManager),
        "terminated-pod-gc-threshold",
        "kube_controller_terminated_pod_gc_threshold",
    ),
    (Some(Scheduler), "bind-address", "kube_scheduler_bind_address"),
];

/// Returns the inventory variables, and the settings that they cannot express.
pub fn inventory(configuration: &Configuration) -> (Map<String, Value>, Vec<String>) {
    // Ansible would evaluate markup, and kubespray puts a value between quotes as it is.
    let is_text = |text: &str| !["{{", "{%", "{#", "\"", "\\"].iter().any(|it| text.contains(it));
    let (mut variables, mut omitted) = (Map::new(), Vec::new());
    for (component, arguments, volumes) in VARIABLES {
        for flag in configuration.flags(component).all() {
            let list = LISTS.iter().find(|(c, name, _)| *c == component && *name == flag.name);
            let own = VALUES
                .iter()
                .find(|(c, name, _)| c.is_none_or(|c| c == component) && *name == flag.name);
            match (list, own) {
                _ if !is_text(&flag.value) => {
                    omitted.push(format!("--{} of {component}", flag.name))
                }
                (Some((.., name)), _) => {
                    _ = variables.insert((*name).into(), flag.entries().collect())
                }
                (_, Some((.., name))) => {
                    if *variables.entry(*name).or_insert(json!(flag.value)) != flag.value {
                        omitted.push(format!("--{} of {component}", flag.name));
                    }
                }
                _ => {
                    variables.entry(arguments).or_insert(json!({}))[&flag.name] = json!(flag.value)
                }
            }
        }
        let section = configuration.section(component);
        let mut items = Vec::new();
        for volume in section["extraVolumes"].as_array().into_iter().flatten() {
            let [name, host, at] = ["name", "hostPath", "mountPath"].map(|key| &volume[key]);
            let read_only = volume["readOnly"] == true;
            match [host, at].iter().all(|path| path.as_str().is_some_and(is_text)) {
                true => items.push(
                    json!({"name": name, "hostPath": host, "mountPath": at, "readOnly": read_only}),
                ),
                false => omitted.push(format!("volume {name} of {component}")),
            }
        }
        variables.extend((!items.is_empty()).then(|| (volumes.into(), items.into())));
        omitted.extend(
            section.get("extraEnvs").map(|_| format!("the environment variables of {component}")),
        );
    }
    omitted.extend(configuration.0.get("etcd").map(|_| "the settings of etcd".into()));
    (variables, omitted)
}
