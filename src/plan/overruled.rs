//! Flags that the scheduler ignores when it has a `--config` file, although they still appear on
//! its command line.

use serde_json::Value;

use super::drafts::Drafts;
use super::{Error, Facts, SideEdit};
use crate::change::{Component, Edit, Setting, go_bool};
use crate::manifest::{Pod, has_placeholder};
use crate::yaml;

const SCHEDULER: Component = Component::Scheduler;
/// The first minor version in which the leader election flags override the file.
const ELECTION_FLAGS_WIN: u64 = 22;

/// Each flag, the configuration field that overrides it, and that field's default.
const FIELDS: [(&str, &str, &str); 17] = [
    ("profiling", "enableProfiling", "true"),
    ("contention-profiling", "enableContentionProfiling", "true"),
    ("kubeconfig", "clientConnection.kubeconfig", ""),
    ("kube-api-qps", "clientConnection.qps", "50"),
    ("kube-api-burst", "clientConnection.burst", "100"),
    (
        "kube-api-content-type",
        "clientConnection.contentType",
        "application/vnd.kubernetes.protobuf",
    ),
    ("scheduler-name", "profiles.0.schedulerName", "default-scheduler"),
    ("hard-pod-affinity-symmetric-weight", "profiles.0.pluginConfig", "1"),
    ("lock-object-name", "leaderElection.resourceName", "kube-scheduler"),
    ("lock-object-namespace", "leaderElection.resourceNamespace", "kube-system"),
    ("leader-elect", "leaderElection.leaderElect", "true"),
    ("leader-elect-lease-duration", "leaderElection.leaseDuration", "15s"),
    ("leader-elect-renew-deadline", "leaderElection.renewDeadline", "10s"),
    ("leader-elect-retry-period", "leaderElection.retryPeriod", "2s"),
    ("leader-elect-resource-lock", "leaderElection.resourceLock", "leases"),
    ("leader-elect-resource-name", "leaderElection.resourceName", "kube-scheduler"),
    ("leader-elect-resource-namespace", "leaderElection.resourceNamespace", "kube-system"),
];

/// The scheduler's `--config`.
struct SchedulerConfig {
    /// The path on the host, if a mount maps it there.
    path: std::path::PathBuf,
    fields: Value,
}

/// Refuses to set a flag that would be ignored, or a file that would override a flag in effect.
pub fn refuse(drafts: &mut Drafts, facts: &Facts, edits: &[&Edit]) -> Result<(), Error> {
    let edits: Vec<_> = edits.iter().filter(|edit| edit.component == SCHEDULER).collect();
    if edits.is_empty() {
        return Ok(());
    }
    let (was, pod) = (&facts.source(SCHEDULER)?.pod, drafts.edited.pod(SCHEDULER)?.clone());
    let Some(file) = SchedulerConfig::of(facts, &pod, &drafts.side_files.edits()) else {
        return Ok(());
    };
    let (old_file, flags) = (SchedulerConfig::of(facts, was, &[]), facts.flags(&pod, SCHEDULER));

    let mut refusals = Vec::new();
    for (flag, field, default) in FIELDS {
        let value = flags.last(flag).filter(|value| !has_placeholder(value));
        let Some(value) = value.filter(|_| is_overridden_by_file(flag, facts)) else {
            continue;
        };
        let mut arguments = edits.iter().flat_map(|edit| edit.arguments());
        let is_asked = arguments.any(|(setting, _)| setting.flag() == Some(flag));
        let agrees = |file: &SchedulerConfig| is_same(value, &file.value(field, default));
        if !agrees(&file) && (is_asked || old_file.as_ref().is_none_or(agrees)) {
            let value = go_bool(value)
                .filter(|_| default == "true")
                .map_or(value.into(), |on| on.to_string());
            refusals.push(format!(
                "{SCHEDULER} ignores --{flag} when it has --config; set {field} to {value} in {}, \
                 with `config` or --set-config",
                file.path.display()
            ));
        } else if is_asked
            && let Some(age) = facts.disk.age(&file.path)
            && facts.processes(SCHEDULER).all(|process| process.age > age)
        {
            // Somebody has set the field, and the scheduler has yet to read it.
            drafts.requested_restarts.insert(SCHEDULER);
        }
    }
    if refusals.is_empty() { Ok(()) } else { Err(Error::Refused(refusals)) }
}

/// The configuration file that makes a component ignore a flag in its manifest, if any.
pub fn overriding_file(facts: &Facts, component: Component, setting: &Setting) -> Option<String> {
    let (pod, flag) = (facts.pod(component).ok()?, setting.flag()?);
    let flags = facts.flags(pod, component);
    let value = flags.last(flag).filter(|value| !has_placeholder(value))?;
    if component == Component::Etcd {
        return pod.etcd_setting("config-file").filter(|_| flag != "config-file");
    }
    let (_, field, default) = FIELDS.iter().find(|(name, ..)| *name == flag)?;
    let file = SchedulerConfig::of(facts, pod, &[]).filter(|_| component == SCHEDULER)?;
    let is_ignored =
        is_overridden_by_file(flag, facts) && !is_same(value, &file.value(field, default));
    is_ignored.then(|| file.path.display().to_string())
}

fn is_overridden_by_file(flag: &str, facts: &Facts) -> bool {
    !flag.starts_with("leader-elect")
        || facts.version.as_ref().is_ok_and(|version| version.minor < ELECTION_FLAGS_WIN)
}

impl SchedulerConfig {
    fn of(facts: &Facts, pod: &Pod, side: &[SideEdit]) -> Option<Self> {
        let flags = facts.flags(pod, SCHEDULER);
        let named = flags.last("config").filter(|path| !path.is_empty())?;
        let path = pod.host_path(pod.container(SCHEDULER)?, named).unwrap_or(named.into());
        let real = facts.disk.resolve_allowed(&path).unwrap_or(path.clone());
        let entry = match side.iter().find(|edit| edit.path == real) {
            Some(edit) => edit.after.clone(),
            None => facts.disk.read_entry(&real).ok().flatten(),
        };
        let content = entry.and_then(|entry| entry.content).unwrap_or_default();
        Some(Self {
            path,
            fields: yaml::read(&String::from_utf8_lossy(&content)).unwrap_or_default(),
        })
    }

    fn value(&self, field: &str, default: &str) -> String {
        match self.fields.pointer(&format!("/{}", field.replace('.', "/"))) {
            None | Some(Value::Null) => default.into(),
            Some(Value::String(text)) => text.clone(),
            Some(other) => other.to_string(),
        }
    }
}

fn is_same(flag: &str, field: &str) -> bool {
    fn as_same<T: PartialEq>(texts: [&str; 2], read: impl Fn(&str) -> Option<T>) -> bool {
        read(texts[0]).is_some_and(|first| read(texts[1]) == Some(first))
    }
    flag == field
        || as_same([flag, field], go_bool)
        || as_same([flag, field], |text| text.parse::<f64>().ok())
        || as_same([flag, field], |text| humantime::parse_duration(text).ok())
}
