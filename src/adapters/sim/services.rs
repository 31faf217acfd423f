//! The components that systemd runs: the kubelet, and etcd where it has no pod. Their files are read
//! here in a way of their own, so that a fault in quorate's reading of them shows.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::installer::Installer;
use super::{Defect, World};
use crate::change::Component::{self, Etcd, Kubelet};
use crate::yaml;

pub const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";
pub const CPU_STATE: &str = "/var/lib/kubelet/cpu_manager_state";
pub const ETCD_ENVIRONMENT: &str = "/etc/etcd.env";
const KUBELET_ENVIRONMENT: &str = "/etc/default/kubelet";
const RESTART_DELAY: Duration = Duration::from_secs(10);

/// With the value that each has by default.
fn kubelet_fields() -> Value {
    json!({
        "apiVersion": "", "kind": "", "authentication": {}, "authorization": {"mode": "Webhook"},
        "clusterDomain": "", "containerLogMaxFiles": 5, "containerLogMaxSize": "10Mi",
        "cpuManagerPolicy": "none", "evictionHard": {}, "kubeReserved": {}, "systemReserved": {},
        "makeIPTablesUtilChains": true, "maxPods": 110, "readOnlyPort": 0, "rotateCertificates": false,
        "staticPodPath": "",
    })
}

pub(super) fn unit_file(component: Component) -> String {
    format!("/etc/systemd/system/{component}.service")
}

impl World {
    /// Those that systemd runs from files which quorate can edit.
    pub(super) fn services(&self) -> impl Iterator<Item = (Component, String)> + use<> {
        let kubelet = (self.setup.installer == Installer::Kubeadm).then_some(Kubelet);
        let all = kubelet.into_iter().chain(self.setup.etcd_is_service.then_some(Etcd));
        all.map(|component| (component, format!("{component}.service")))
    }

    pub(super) fn service_in(&self, unit: &str) -> Option<Component> {
        self.services().find(|(_, name)| name == unit).map(|(component, _)| component)
    }

    pub(super) fn install_services(&mut self, master: usize, etcd: &[(&str, String)]) {
        for (component, _) in self.services() {
            let disk = &mut self.masters[master].disk;
            let (environment, command) = match component {
                Etcd => (ETCD_ENVIRONMENT, String::new()),
                _ => {
                    (KUBELET_ENVIRONMENT, format!(" --config={KUBELET_CONFIG} $KUBELET_EXTRA_ARGS"))
                }
            };
            let unit = format!(
                "[Service]\nEnvironmentFile={environment}\nExecStart=/usr/bin/{component}{command}\nRestart=always\n"
            );
            disk.install(unit_file(component), &unit);
            if component == Etcd {
                let line = |(name, value): &(&str, String)| {
                    format!("ETCD_{}={value}\n", name.to_uppercase().replace('-', "_"))
                };
                disk.install(
                    environment,
                    &format!("# etcd\n{}", String::from_iter(etcd.iter().map(line))),
                );
            } else {
                disk.install(environment, "KUBELET_EXTRA_ARGS=\n");
                disk.install(
                    KUBELET_CONFIG,
                    "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n\
                     authentication:\n  anonymous:\n    enabled: false\n  x509:\n    clientCAFile: /ca.crt\n\
                     rotateCertificates: true\nstaticPodPath: /etc/kubernetes/manifests\n",
                );
            }
        }
    }

    pub(super) fn tick_services(&mut self, master: usize) {
        for (component, name) in self.services() {
            let (now, machine) = (self.now(), &mut self.masters[master]);
            let is_down = !machine.processes.contains_key(&component);
            if component == Kubelet && is_down {
                machine.kubelet.reset();
            } else if component == Kubelet {
                machine.kubelet.is_running = machine.is_ready(Kubelet);
            }
            let Some(unit) = machine.units.get_mut(&name) else { continue };
            if !is_down {
                unit.step.1 = now + RESTART_DELAY;
            } else if unit.step.1 <= now {
                self.start_main_process(master, component);
            }
        }
    }

    pub(super) fn start_main_process(&mut self, master: usize, component: Component) {
        let machine = &self.masters[master];
        let file = if component == Etcd { ETCD_ENVIRONMENT } else { KUBELET_ENVIRONMENT };
        let text = machine.disk.read(file).unwrap_or_default();
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        let environment: BTreeMap<String, String> =
            pairs.map(|(name, value)| (name.into(), value.trim_matches('"').into())).collect();
        let mut argv = vec![format!("/usr/bin/{component}")];
        let (mut config, mut can_start) = (Value::Null, true);
        if component == Kubelet {
            argv.push(format!("--config={KUBELET_CONFIG}"));
            let extra = environment.get("KUBELET_EXTRA_ARGS").map_or("", |it| it);
            argv.extend(extra.split_whitespace().map(Into::into));
            config = self.kubelet_config(master, &argv).unwrap_or_default();
            can_start = !config.is_null() && self.keeps_cpu_state(master, &config);
        }
        let variables = environment.iter().map(|(name, value)| format!("{name}={value}"));
        let settings =
            Vec::from_iter(argv.iter().cloned().chain(variables).chain(pairs_in(&config)));
        let defect = Defect::among(&settings, &self.masters[master].name);
        self.start_process(
            master,
            component,
            argv,
            defect.or((!can_start).then_some(Defect::Crash)),
            None,
        );
        let process = self.masters[master].processes.get_mut(&component).unwrap();
        (process.environment, process.config) = (environment, config);
    }

    /// `None` if it cannot read its files.
    fn kubelet_config(&self, master: usize, argv: &[String]) -> Option<Value> {
        let disk = &self.masters[master].disk;
        let flag = |name: &str| argv.iter().rev().find_map(|it| it.strip_prefix(name));
        let drop_ins =
            flag("--config-dir=").map_or(Ok(vec![]), |it| disk.list(it.as_ref())).ok()?;
        let drop_ins =
            drop_ins.into_iter().filter(|path| path.extension().is_some_and(|it| it == "conf"));
        let mut config = kubelet_fields();
        for path in [KUBELET_CONFIG.into()].into_iter().chain(drop_ins) {
            merge(&mut config, yaml::read(&disk.read(path)?).ok()?);
        }
        if let Some(count) = flag("--max-pods=") {
            config["maxPods"] = count.parse::<u64>().ok()?.into();
        }
        Some(config)
    }

    /// The kubelet exits if the CPU manager's file names another policy.
    fn keeps_cpu_state(&mut self, master: usize, config: &Value) -> bool {
        let (disk, state) =
            (&mut self.masters[master].disk, json!({"policyName": config["cpuManagerPolicy"]}));
        if disk.read(CPU_STATE).is_none() {
            disk.install(CPU_STATE, &state.to_string());
        }
        disk.read(CPU_STATE) == Some(state.to_string())
    }
}

fn merge(target: &mut Value, layer: Value) {
    match layer {
        Value::Object(fields) => {
            fields.into_iter().for_each(|(key, it)| merge(&mut target[key], it))
        }
        other => *target = other,
    }
}

fn pairs_in(config: &Value) -> impl Iterator<Item = String> {
    let fields = config.as_object().into_iter().flatten();
    fields.filter_map(|(key, value)| Some(format!("{key}={}", value.as_str()?)))
}

/// What the kubelet prints when it is given `config` and told to stop before it starts.
pub(super) fn rehearse_kubelet(config: &[u8]) -> String {
    let (config, known) = (serde_json::from_slice(config).unwrap_or(json!({})), kubelet_fields());
    let unknown = config.as_object().into_iter().flatten().filter(|(key, _)| known[key].is_null());
    let warnings =
        String::from_iter(unknown.map(|(key, _)| format!("W0101 unknown field \"{key}\"\n")));
    match Defect::among(&Vec::from_iter(pairs_in(&config)), "") {
        Some(Defect::Rejected) => warnings + "Error: invalid configuration\n",
        _ => warnings + "Error: cannot exit on lock file contention: no lock file specified\n",
    }
}
