//! Every certificate and kubeconfig on this host, and whether the running processes use them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use futures_util::future::join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::kubelet::KubeletFiles;
use crate::change::{Component, Flags};
use crate::cluster::certificates::{CA_BUNDLES, expiry, is_served};
use crate::host::{files, side};
use crate::observe::control_plane::certificates;
use crate::observe::local::{self, Node};
use crate::observe::master::Master;
use crate::operations::etcd::local_member::LocalMember;
use crate::plan::kubeadm::paths_in;

/// What agents are asked for. It includes the version of the answer's format.
pub const TOPIC: &str = "certs-1";
const EXTENSIONS: [&str; 4] = ["crt", "pem", "conf", "kubeconfig"];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub path: PathBuf,
    pub kind: Kind,
    pub expires: Timestamp,
    pub used_by: BTreeSet<Component>,
    pub state: State,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Ca,
    Certificate,
    Kubeconfig,
}

/// A file that several processes use has the greatest of their states.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    /// No component's flag names it.
    Unused,
    /// The process started after the file was written.
    Loaded,
    /// A handshake with the process shows this certificate.
    Served,
    NewerThanProcess,
    /// The process does not run, or does not answer.
    Unknown,
    NotServed,
}

/// A file that a component reads.
struct Use {
    path: PathBuf,
    component: Component,
    /// Where the component presents it.
    url: Option<String>,
}

pub async fn inspect(master: &Master) -> Vec<Entry> {
    let (fs, node) = (master.env.fs, master.node().await);
    let mut uses = control_plane_uses(master, &node).await;
    uses.retain(|it| expiry(fs, &it.path).is_some());
    let known = certificates(&master.settings, &node).into_iter().map(|it| it.path);
    let mut paths = BTreeSet::from_iter(known.chain(uses.iter().map(|it| it.path.clone())));
    let is_system =
        |folder: &&Path| CA_BUNDLES.iter().any(|it| Path::new(it).parent() == Some(folder));
    let folders = paths.iter().filter_map(|path| path.parent()).filter(|it| !is_system(it));
    let neighbours = BTreeSet::from_iter(folders).into_iter().flat_map(|it| files::list(fs, it));
    let neighbours = Vec::from_iter(neighbours.flatten().filter(|path| {
        path.extension().is_some_and(|it| EXTENSIONS.iter().any(|known| it == *known))
    }));
    paths.extend(neighbours);

    let kubelet = KubeletFiles::find(master.env);
    let url = Some(format!("https://{}", kubelet.server));
    let own = [(kubelet.kubeconfig, None), (kubelet.rotated.clone(), None), (kubelet.serving, url)];
    uses.extend(own.map(|(path, url)| Use { path, component: Component::Kubelet, url }));
    let states = join_all(uses.iter().map(|it| state(&node, it, &kubelet.rotated))).await;

    // A link and its target are one file, which is listed under the name that a flag gives it.
    let mut entries = BTreeMap::new();
    let used = uses.iter().zip(states).map(|(it, state)| (&it.path, Some(it.component), state));
    for (path, component, state) in used.chain(paths.iter().map(|it| (it, None, State::Unused))) {
        let Some((expires, is_ca)) = expiry(fs, path) else { continue };
        let kind = match files::read(fs, path).is_ok_and(|text| text.contains("-----BEGIN")) {
            true if is_ca => Kind::Ca,
            true => Kind::Certificate,
            false => Kind::Kubeconfig,
        };
        let fresh = Entry { path: path.clone(), kind, expires, used_by: BTreeSet::new(), state };
        let entry = entries.entry(side::resolve(fs, path).unwrap_or(path.clone())).or_insert(fresh);
        entry.used_by.extend(component);
        entry.state = entry.state.max(state);
    }
    let mut entries = Vec::from_iter(entries.into_values());
    entries.sort_by(|one, other| one.path.cmp(&other.path));
    entries
}

async fn control_plane_uses(master: &Master, node: &Node) -> Vec<Use> {
    let (mut uses, member) = (Vec::new(), LocalMember::find(master).await.ok());
    for component in Component::CONTROL_PLANE {
        let member = member.as_ref().filter(|_| component == Component::Etcd);
        let flags: Flags =
            member.map_or(node.live_manifests.flags(component), |it| it.flags.clone());
        let on_host = |named: &str| match node.live_manifests.find(component) {
            Some((pod, container)) => pod.host_path(container, named),
            None => Some(named.into()),
        };
        let server =
            SocketAddr::new(local::bind_address(&flags), local::secure_port(component, &flags));
        let is_credential = |name: &str| {
            ["cert", "ca-file", "cafile", "kubeconfig"].iter().any(|part| name.contains(part))
        };
        for flag in flags.all().iter().filter(|flag| is_credential(&flag.name)) {
            let url = match &*flag.name {
                "tls-cert-file" => Some(format!("https://{server}")),
                "cert-file" => member.map(|it| it.peer.member.endpoint.clone()),
                "peer-cert-file" => member.and_then(|it| it.peer.peer_urls.first().cloned()),
                _ => None,
            };
            let paths = paths_in(std::slice::from_ref(&flag.value)).filter_map(on_host);
            uses.extend(paths.map(|path| Use { path, component, url: url.clone() }));
        }
    }
    uses
}

async fn state(node: &Node, Use { path, component, url }: &Use, rotated: &Path) -> State {
    if let Some(url) = url.as_ref().filter(|url| url.starts_with("https:")) {
        return match is_served(node.env, path, url).await {
            Ok(true) => State::Served,
            Ok(false) => State::NotServed,
            Err(_) => State::Unknown,
        };
    }
    // The kubelet itself writes its rotated certificate, and a kubeconfig that names it.
    let is_kubelets_own = || expiry(node.env.fs, path) == expiry(node.env.fs, rotated);
    let mut processes = node.processes.iter().filter(|it| it.component == *component);
    match (processes.next(), node.env.fs.metadata(path)) {
        (Some(_), Ok(_)) if *component == Component::Kubelet && is_kubelets_own() => State::Loaded,
        (Some(process), Ok(file)) if file.modified + process.age < node.env.now() => State::Loaded,
        (Some(_), Ok(_)) => State::NewerThanProcess,
        _ => State::Unknown,
    }
}
