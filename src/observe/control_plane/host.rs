//! Facts that are only available locally: processes, manifests, certificates and disks.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;

use super::{Deadline, QueryResult};
use crate::change::{Component, Flags};
use crate::cluster::certificates;
use crate::host::logs;
use crate::host::manifests::Manifests;
use crate::journal::etcd::backups;
use crate::journal::etcd::recovery::{Recovery, Unfinished};
use crate::observe::local::{ComponentStatus, Node};
use crate::plan::{Source, mask};
use crate::ports::fs::Space;
use crate::profile::config::Settings;

const CPU_SAMPLE_INTERVAL: Duration = Duration::from_millis(300);

#[derive(Default)]
pub struct HostView {
    pub runs_only_etcd: bool,
    pub statuses: BTreeMap<Component, QueryResult<ComponentStatus>>,
    /// For each component with no process, why it last exited.
    pub exit_reasons: BTreeMap<Component, String>,
    pub running: BTreeMap<Component, Flags>,
    pub live_manifests: Vec<Source>,
    pub unreadable: Vec<String>,
    /// The templates that the manifests are rendered from, if the host uses templates.
    pub templates: Vec<Source>,
    /// The apiserver's use of the machine's processors, from 0 to 1.
    pub cpu: Option<f64>,
    pub certificates: Vec<Certificate>,
    pub disks: Vec<Disk>,
    /// When this master took its newest proven backup of etcd.
    pub last_backup: Option<Timestamp>,
    pub etcd_recovery: Option<Unfinished>,
}

#[derive(Debug, Clone)]
pub struct Certificate {
    pub path: PathBuf,
    pub expires: Timestamp,
    pub is_ca: bool,
}

#[derive(Debug, Clone)]
pub struct Disk {
    pub path: PathBuf,
    pub free: u64,
    pub size: u64,
}

pub async fn observe(settings: &Settings, node: &Node, deadline: Deadline) -> HostView {
    let status_of = async |component| {
        (component, deadline.run(async { Ok(node.component_status(component).await) }).await)
    };
    let (statuses, cpu) =
        tokio::join!(join_all(node.components().into_iter().map(status_of)), cpu(node));
    let control_plane = node.processes.iter().filter(|it| it.component != Component::Kubelet);
    let running: BTreeMap<_, _> =
        control_plane.map(|p| (p.component, Flags::parse(&p.args))).collect();
    let mut last_words = BTreeMap::new();
    for component in Component::CONTROL_PLANE.into_iter().filter(|c| !running.contains_key(c)) {
        if let Some((pod, container)) = node.live_manifests.find(component)
            && let Some((words, _)) =
                logs::exit_reason(node.env, pod, container, Timestamp::UNIX_EPOCH, |_| true).await
        {
            last_words.insert(component, mask::hide_pod_secrets(&words, pod, component));
        }
    }
    let templates = settings
        .profile
        .template
        .as_ref()
        .and_then(|_| Manifests::editable(node.env.fs, &settings.profile).ok());
    HostView {
        runs_only_etcd: settings.profile.etcd_only,
        statuses: statuses.into_iter().collect(),
        exit_reasons: last_words,
        running,
        live_manifests: node.live_manifests.sources.clone(),
        unreadable: node.live_manifests.unreadable.clone(),
        templates: templates.unwrap_or_default().sources,
        cpu,
        certificates: certificates(settings, node),
        disks: disks(settings, node),
        last_backup: backups::last_proven(node.env, &settings.backup_directory()),
        etcd_recovery: Recovery::unfinished(node.env.fs, &settings.state_dir),
    }
}

async fn cpu(node: &Node) -> Option<f64> {
    let process =
        node.processes.iter().find(|process| process.component == Component::Apiserver)?;
    let (began, before) = (tokio::time::Instant::now(), process.cpu_time()?);
    tokio::time::sleep(CPU_SAMPLE_INTERVAL).await;
    let processors = std::thread::available_parallelism().ok()?.get() as f64;
    Some(process.cpu_time()?.saturating_sub(before).div_duration_f64(began.elapsed()) / processors)
}

/// The certificates that the components' flags refer to, and those that quorate itself uses.
pub fn certificates(settings: &Settings, node: &Node) -> Vec<Certificate> {
    let profile = &settings.profile;
    let mut paths: BTreeSet<_> =
        [&profile.etcd.ca, &profile.etcd.cert].into_iter().flatten().cloned().collect();
    paths.insert(profile.kubeconfig.clone());
    for component in Component::CONTROL_PLANE {
        let flags = node.live_manifests.flags(component);
        let names_certificate = |name: &&str| {
            ["cert", "ca-file", "cafile", "kubeconfig"].iter().any(|part| name.contains(part))
        };
        paths.extend(
            flags
                .names()
                .filter(names_certificate)
                .filter_map(|name| node.live_manifests.host_file(component, name)),
        );
    }
    let read = |path: PathBuf| {
        let (expires, authority) = certificates::expiry(node.env.fs, &path)?;
        Some(Certificate { path, expires, is_ca: authority })
    };
    paths.into_iter().filter_map(read).collect()
}

/// Free space for etcd's data, the manifests, quorate's state and the logs, once per file system.
fn disks(settings: &Settings, node: &Node) -> Vec<Disk> {
    let etcd = node.live_manifests.host_file(Component::Etcd, "data-dir");
    let places = [&settings.profile.manifests, &settings.state_dir, Path::new(logs::ROOT)];
    let mut devices = BTreeSet::new();
    let disk = |place: &Path| {
        let path = place.ancestors().find(|path| node.env.fs.exists(path))?;
        let Space { free, size } = node.env.fs.space(path).ok()?;
        devices.insert(node.env.fs.metadata(path).ok()?.device).then_some(())?;
        Some(Disk { path: path.into(), free, size })
    };
    etcd.as_deref().into_iter().chain(places).filter_map(disk).collect()
}
