//! The kubelet's own certificates. It renews its client certificate by itself, but only while the
//! old one is still valid.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::SignedDuration;
use kube::config::Kubeconfig;
use serde::Deserialize;

use super::issuer::{Issuer, valid};
use crate::cause;
use crate::cluster::certificates::expiry;
use crate::host::manifests::Manifests;
use crate::host::{files, kubelet_config, process};
use crate::observe::master::Master;
use crate::ports::Env;

const LIFETIME: SignedDuration = SignedDuration::from_hours(24 * 365);
/// The other masters' clocks may be behind.
const BACKDATING: SignedDuration = SignedDuration::from_mins(5);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    address: Option<IpAddr>,
    port: Option<u16>,
    tls_cert_file: Option<PathBuf>,
    #[serde(rename = "serverTLSBootstrap")]
    server_tls_bootstrap: Option<bool>,
}

/// A kubelet that cannot start shows no flags, so kubeadm's paths are the default.
pub struct KubeletFiles {
    pub kubeconfig: PathBuf,
    /// The client certificate that it renews by itself.
    pub rotated: PathBuf,
    pub serving: PathBuf,
    is_self_signed: bool,
    pub server: SocketAddr,
}

impl KubeletFiles {
    pub fn find(env: Env) -> Self {
        let flag = |name| process::kubelet_flag(env.processes, name);
        let (main, drop_ins) = kubelet_config::read::<Config>(env);
        let configs = || drop_ins.iter().rev().chain([&main]);
        let folder = PathBuf::from(flag("cert-dir").unwrap_or("/var/lib/kubelet/pki".into()));
        let given = flag("tls-cert-file").map(PathBuf::from);
        let given = given.or_else(|| configs().find_map(|it| it.tls_cert_file.clone()));
        let is_requested = flag("rotate-server-certificates").is_some_and(|it| it != "false")
            || configs().find_map(|it| it.server_tls_bootstrap) == Some(true);
        let requested = is_requested.then(|| folder.join("kubelet-server-current.pem"));
        let serving = requested.or(given.filter(|path| path.is_absolute()));
        let address = flag("address").and_then(|it| it.parse().ok());
        let address = address.or_else(|| configs().find_map(|it| it.address));
        let port = flag("port").and_then(|it| it.parse().ok());
        Self {
            kubeconfig: flag("kubeconfig").unwrap_or("/etc/kubernetes/kubelet.conf".into()).into(),
            rotated: folder.join("kubelet-client-current.pem"),
            is_self_signed: serving.is_none(),
            serving: serving.unwrap_or(folder.join("kubelet.crt")),
            server: SocketAddr::new(
                address.filter(|it| !it.is_unspecified()).unwrap_or(Ipv4Addr::LOCALHOST.into()),
                port.or_else(|| configs().find_map(|it| it.port)).unwrap_or(10250),
            ),
        }
    }
}

/// Reissues an expired client certificate, and removes an expired self-signed one, which the kubelet
/// then makes again. Returns whether the kubelet has to restart.
pub fn renew_expired(master: &Master) -> Result<bool, String> {
    let (env, kubelet) = (master.env, KubeletFiles::find(master.env));
    let has_expired = |path: &Path| expiry(env.fs, path).is_some_and(|(at, _)| at <= env.now());
    let explain = |error| cause::chain(&error);
    let live = Manifests::live(env.fs, master.profile());
    let reissue = |path: &Path, pem: &str| {
        let validity = valid(env.now() - BACKDATING, env.now() + LIFETIME);
        Issuer::of(env, &live, path, pem.as_bytes())?.reissue(pem, validity)
    };
    let text = files::read(env.fs, &kubelet.kubeconfig).unwrap_or_default();
    let users = Kubeconfig::from_yaml(&text).unwrap_or_default().auth_infos;
    let user = users.into_iter().find_map(|user| user.auth_info).unwrap_or_default();
    let named =
        user.client_certificate.map(|path| kubelet.kubeconfig.with_file_name("").join(path));

    let mut has_changed = false;
    for path in named.iter().chain([&kubelet.rotated]).filter(|path| has_expired(path)) {
        let new = reissue(path, &files::read(env.fs, path).map_err(explain)?)?;
        files::replace(env.fs, path, &new).map_err(explain)?;
        has_changed = true;
    }
    if let Some(data) = user.client_certificate_data.filter(|_| has_expired(&kubelet.kubeconfig)) {
        let old = BASE64_STANDARD.decode(&data).map_err(|error| error.to_string())?;
        let new = reissue(&kubelet.kubeconfig, &String::from_utf8_lossy(&old))?;
        let text = text.replace(&data, &BASE64_STANDARD.encode(new));
        files::replace(env.fs, &kubelet.kubeconfig, &text).map_err(explain)?;
        has_changed = true;
    }
    if kubelet.is_self_signed && has_expired(&kubelet.serving) {
        // The certificate goes last, so that a second try still finds it expired.
        files::remove(env.fs, &kubelet.serving.with_extension("key")).map_err(explain)?;
        files::remove(env.fs, &kubelet.serving).map_err(explain)?;
        has_changed = true;
    }
    Ok(has_changed)
}
