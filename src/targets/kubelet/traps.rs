//! The kubelet's settings that take more than a restart, and those that no restart can change
//! safely.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::change::Component::Kubelet;
use crate::change::FieldPath;
use crate::plan::service::{Launch, ServiceRestart};
use crate::plan::{Disk, read_text};

const OTHER_CGROUPS: &str =
    "the running pods, static ones included, would be stopped or never start again";
const FIXED_FIELDS: [(&str, &str); 5] = [
    ("cgroupDriver", "it must be the container runtime's, or no pod starts"),
    ("cgroupRoot", OTHER_CGROUPS),
    ("cgroupsPerQOS", OTHER_CGROUPS),
    ("containerRuntimeEndpoint", "another runtime would start a second copy of each static pod"),
    ("staticPodPath", "the kubelet would stop this master's control plane"),
];
const FIXED_FLAGS: [(&str, &str); 2] = [
    ("hostname-override", "the node would get another name, for which it has no credentials"),
    ("root-dir", "the running pods have their volumes in the old one"),
];

/// The kubelet sets these itself unless `protectKernelDefaults` is on. The kernel's own differ.
const SYSCTLS: [(&str, &str); 3] =
    [("vm.overcommit_memory", "1"), ("kernel.panic", "10"), ("kernel.panic_on_oops", "1")];

/// A manager that keeps its state in a file, and exits if that does not match its settings.
struct Manager {
    policy: &'static str,
    /// The settings that count under a static policy.
    reservations: &'static [&'static str],
    flag: &'static str,
    file: &'static str,
}

const MANAGERS: [Manager; 2] = [
    Manager {
        policy: "cpuManagerPolicy",
        reservations: &[
            "reservedSystemCPUs",
            "cpuManagerPolicyOptions",
            "kubeReserved.cpu",
            "systemReserved.cpu",
        ],
        flag: "reserved-cpus",
        file: "cpu_manager_state",
    },
    Manager {
        policy: "memoryManagerPolicy",
        reservations: &["reservedMemory"],
        flag: "reserved-memory",
        file: "memory_manager_state",
    },
];

fn field<'a>(launch: &'a Launch, name: &str) -> Option<&'a Value> {
    FieldPath::dotted(name).get(&launch.config)
}

fn flag(launch: &Launch, name: &str) -> Option<String> {
    launch.pod.flags(Kubelet).last(name).map(Into::into)
}

/// A kubelet that is down may be down because of one of these, so its repair may change them.
pub fn refuse_unsafe(
    disk: &dyn Disk,
    old: &Launch,
    new: &Launch,
    is_running: bool,
) -> Result<(), String> {
    let fields = FIXED_FIELDS.iter().filter(|(name, _)| field(old, name) != field(new, name));
    let flags = FIXED_FLAGS.iter().filter(|(name, _)| flag(old, name) != flag(new, name));
    if let Some((name, reason)) = fields.chain(flags).next().filter(|_| is_running) {
        return Err(format!("{name} cannot be changed on a running master: {reason}"));
    }
    let protects = |launch| field(launch, "protectKernelDefaults") == Some(&Value::Bool(true));
    let is_unset =
        |(name, value): &&(&str, &str)| sysctl_at_boot(disk, name).as_deref() != Some(value);
    match SYSCTLS.iter().filter(|_| protects(new) && !protects(old)).find(is_unset) {
        Some((name, value)) => Err(format!(
            "with protectKernelDefaults it would not start after the next reboot; set \
             {name}={value} in a file in /etc/sysctl.d first"
        )),
        None => Ok(()),
    }
}

fn sysctl_at_boot(disk: &dyn Disk, name: &str) -> Option<String> {
    let mut files =
        ["/usr/lib/sysctl.d", "/etc/sysctl.d"].map(|it| disk.children(it.as_ref())).concat();
    files.retain(|path| path.extension().is_some_and(|end| end == "conf"));
    files.sort_by(|a, b| a.file_name().cmp(&b.file_name()));
    let texts = files.iter().map(PathBuf::as_path).chain([Path::new("/etc/sysctl.conf")]);
    let texts = Vec::from_iter(texts.filter_map(|path| read_text(disk, path).ok()?));
    let mut pairs = texts.iter().flat_map(|text| text.lines()).filter_map(|it| it.split_once('='));
    pairs
        .rfind(|(key, _)| key.trim().replace('/', ".") == name)
        .map(|(_, value)| value.trim().into())
}

/// Containers keep the CPUs and the memory that the old state gave them, so they must leave first.
pub fn with_state_files(
    mut restart: ServiceRestart,
    disk: &dyn Disk,
    old: &Launch,
    new: &Launch,
) -> ServiceRestart {
    for Manager { policy, reservations, flag: reserving, file } in MANAGERS {
        let name =
            |value: Option<&Value>| value.and_then(Value::as_str).unwrap_or("none").to_lowercase();
        let path =
            Path::new(&flag(new, "root-dir").unwrap_or("/var/lib/kubelet".into())).join(file);
        let state = read_text(disk, &path).ok().flatten();
        let state = state.and_then(|text| serde_json::from_str::<Value>(&text).ok());
        let was = state.map_or_else(|| name(field(old, policy)), |it| name(it.get("policyName")));
        let is_moved = |it: &&&str| was == "static" && field(old, it) != field(new, it);
        let cause = match reservations.iter().find(is_moved) {
            _ if was != name(field(new, policy)) => policy,
            Some(reservation) => reservation,
            None if was == "static" && flag(old, reserving) != flag(new, reserving) => reserving,
            None => continue,
        };
        restart.drain_reason.get_or_insert(format!(
            "a new {cause} needs {} deleted, and running pods would keep what it gave them",
            path.display()
        ));
        restart.state_files.push(path);
    }
    restart
}
