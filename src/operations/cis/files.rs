//! The modes and owners of files: sections 1.1 and 4.1.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::Control;
use super::checklist::{Checklist, Finding, Remedy, edit, left_out};
use super::host::Host;
use crate::change::Component::{self, Apiserver, ControllerManager, Etcd, Kubelet, Scheduler};
use crate::plan::FileEntry;

const NETWORK_PLUGINS: &str = "/etc/cni/net.d";
/// The apiserver's flags for files that may have any name, in any directory.
const CERTIFICATE_FLAGS: [&str; 7] = [
    "client-ca-file",
    "etcd-cafile",
    "etcd-certfile",
    "kubelet-client-certificate",
    "proxy-client-cert-file",
    "requestheader-client-ca-file",
    "tls-cert-file",
];
const KEY_FLAGS: [&str; 5] = [
    "etcd-keyfile",
    "kubelet-client-key",
    "proxy-client-key-file",
    "service-account-signing-key-file",
    "tls-private-key-file",
];

/// Files that share a control for their mode, one for their owner, or both.
struct Group<'a> {
    component: Component,
    name: &'a str,
    paths: Vec<PathBuf>,
    /// Why they are not fixed.
    left_out: Option<&'a str>,
}

pub fn controls(host: &Host) -> Vec<Control> {
    let rewritten = host
        .profile
        .template
        .as_ref()
        .map(|_| "this host's own agent writes them anew at every restart");
    let group = |component, name, paths: Vec<PathBuf>| Group {
        component,
        name,
        paths,
        left_out: rewritten,
    };
    let named = |component, flag| Vec::from_iter(host.path(component, flag));
    let manifest = |component| match &host.profile.template {
        Some(_) if component != Etcd => vec![host.profile.manifests.clone()],
        _ => Vec::from_iter(host.facts.source(component).map(|source| source.path.clone())),
    };
    let admin = &host.profile.kubeconfig;
    let pki =
        host.path(Apiserver, "tls-cert-file").and_then(|file| Some(tree(host, file.parent()?)));
    let pki = pki.unwrap_or_default();
    let ending = |end: &str, flags: &[&'static str]| {
        let found = pki.iter().filter(|it| it.to_string_lossy().ends_with(end)).cloned();
        let named = flags.iter().flat_map(|flag| named(Apiserver, flag));
        Vec::from_iter(BTreeSet::from_iter(found.chain(named)))
    };
    let kubelet = host.facts.service(Kubelet).ok().map(|service| &service.launch);
    let texts = |files: Option<&Vec<(PathBuf, String)>>| {
        files.into_iter().flatten().map(|(path, _)| path.clone()).collect()
    };
    let client_ca =
        host.kubelet.iter().filter_map(|it| it["authentication"]["x509"]["clientCAFile"].as_str());
    let plugins = Group {
        left_out: Some("the network plugin writes them, and would undo it"),
        ..group(
            Kubelet,
            "the network plugin's files",
            host.facts.disk.children(NETWORK_PLUGINS.as_ref()),
        )
    };
    let kubelet_files: Vec<_> = texts(kubelet.map(|it| &it.config_layers));
    let data = group(Etcd, "etcd's data directory", named(Etcd, "data-dir"));

    let mut controls = vec![data.mode(host, "1.1.11", 0o700), data.owned_by_etcd(host, "1.1.12")];
    for (group, [mode, owner], most) in [
        (
            group(Apiserver, "the apiserver's manifest", manifest(Apiserver)),
            ["1.1.1", "1.1.2"],
            0o600,
        ),
        (
            group(
                ControllerManager,
                "the controller-manager's manifest",
                manifest(ControllerManager),
            ),
            ["1.1.3", "1.1.4"],
            0o600,
        ),
        (
            group(Scheduler, "the scheduler's manifest", manifest(Scheduler)),
            ["1.1.5", "1.1.6"],
            0o600,
        ),
        (group(Etcd, "etcd's manifest", manifest(Etcd)), ["1.1.7", "1.1.8"], 0o600),
        (plugins, ["1.1.9", "1.1.10"], 0o600),
        (
            group(
                Apiserver,
                "the administrators' kubeconfigs",
                vec![admin.clone(), admin.with_file_name("super-admin.conf")],
            ),
            ["1.1.13", "1.1.14"],
            0o600,
        ),
        (
            group(Scheduler, "the scheduler's kubeconfig", named(Scheduler, "kubeconfig")),
            ["1.1.15", "1.1.16"],
            0o600,
        ),
        (
            group(
                ControllerManager,
                "the controller-manager's kubeconfig",
                named(ControllerManager, "kubeconfig"),
            ),
            ["1.1.17", "1.1.18"],
            0o600,
        ),
        (
            group(Kubelet, "the kubelet's unit files", texts(kubelet.map(|it| &it.unit_files))),
            ["4.1.1", "4.1.2"],
            0o600,
        ),
        (
            group(Kubelet, "the kubelet's kubeconfig", named(Kubelet, "kubeconfig")),
            ["4.1.5", "4.1.6"],
            0o600,
        ),
        (
            group(Kubelet, "the kubelet's client CA", client_ca.map(Into::into).collect()),
            ["4.1.7", "4.1.8"],
            0o644,
        ),
        (
            group(
                Kubelet,
                "the kubelet's configuration",
                if kubelet.is_some() { kubelet_files } else { named(Kubelet, "config") },
            ),
            ["4.1.9", "4.1.10"],
            0o600,
        ),
    ] {
        controls.extend([group.mode(host, mode, most), group.owned_by_root(host, owner)]);
    }
    controls.extend([
        group(Apiserver, "the certificate directory and its files", pki.clone())
            .owned_by_root(host, "1.1.19"),
        group(Apiserver, "the certificates", ending(".crt", &CERTIFICATE_FLAGS))
            .mode(host, "1.1.20", 0o644),
        group(Apiserver, "the private keys", ending(".key", &KEY_FLAGS))
            .mode(host, "1.1.21", 0o600),
    ]);
    controls
}

/// A directory and all that is under it. Links below it are not followed.
fn tree(host: &Host, directory: &Path) -> Vec<PathBuf> {
    let children = host.facts.disk.children(directory).into_iter();
    let below =
        children.filter(|path| !host.facts.disk.is_link(path)).flat_map(|path| tree(host, &path));
    [directory.into()].into_iter().chain(below).collect()
}

impl Group<'_> {
    fn mode(&self, host: &Host, id: &str, most: u32) -> Control {
        let fault = |file: &FileEntry| {
            (file.mode & 0o777 & !most != 0).then(|| format!("has mode {:04o}", file.mode))
        };
        let title = format!("The mode of {} is {most:o} or stricter.", self.name);
        self.control(
            host,
            [id, &title],
            fault,
            Ok(json!({"atMost": format!("{most:04o}"), "ifPresent": true})),
        )
    }

    fn owned_by_root(&self, host: &Host, id: &str) -> Control {
        let fault = |file: &FileEntry| ((file.uid, file.gid) != (0, 0)).then(|| owner_of(file));
        let title = format!("The owner of {} is root:root.", self.name);
        self.control(host, [id, &title], fault, Ok(json!({"owner": "0:0", "ifPresent": true})))
    }

    fn owned_by_etcd(&self, host: &Host, id: &str) -> Control {
        let etcd = host.facts.disk.owner("etcd:etcd").ok();
        let fault =
            |file: &FileEntry| (Some((file.uid, Some(file.gid))) != etcd).then(|| owner_of(file));
        let title = format!("The owner of {} is etcd:etcd.", self.name);
        self.control(
            host,
            [id, &title],
            fault,
            Err("it helps only if etcd runs as that user, which its installer decides"),
        )
    }

    fn control(
        &self,
        host: &Host,
        [id, title]: [&str; 2],
        fault: impl Fn(&FileEntry) -> Option<String>,
        wanted: Result<Value, &str>,
    ) -> Control {
        let (disk, mut finding, mut faulty) =
            (&host.facts.disk, Finding::NotApplicable, Vec::new());
        for path in &self.paths {
            match disk.resolve(path).and_then(|real| disk.read_entry(&real)) {
                Ok(None) => {}
                Ok(Some(file)) => {
                    if matches!(finding, Finding::NotApplicable) {
                        finding = Finding::Pass;
                    }
                    faulty.extend(fault(&file).map(|it| (path, it)));
                }
                Err(reason) => finding = Finding::Unknown(reason),
            }
        }
        if !faulty.is_empty() {
            finding = Finding::Fail(crate::list(
                faulty.iter().map(|(path, how)| format!("{} {how}", path.display())),
            ));
        } else if let (Finding::NotApplicable, Err(reason)) = (&finding, host.flags(self.component))
        {
            finding = Finding::Unknown(reason);
        }
        let remedy: Remedy = match self.left_out.map_or(wanted, Err) {
            Ok(wanted) => {
                let each =
                    faulty.iter().map(|(path, _)| (path.display().to_string(), wanted.clone()));
                edit(json!({"permissions": Map::from_iter(each)}))
            }
            Err(reason) => left_out(reason),
        };
        let mut list = Checklist::of_files(self.component);
        list.add(id, title, finding, remedy);
        list.controls.remove(0)
    }
}

fn owner_of(file: &FileEntry) -> String {
    format!("belongs to {}:{}", file.uid, file.gid)
}
