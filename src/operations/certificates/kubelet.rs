//! The kubelet's own certificates. It renews its client certificate by itself, but only while the
//! old one is still valid.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::{SignedDuration, Timestamp};
use kube::config::{AuthInfo, Kubeconfig};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use x509_parser::parse_x509_certificate;

use super::issuer::{Issuer, valid};
use crate::cause;
use crate::checks::health::EXPIRY_WARNING;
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
    /// No setting names `serving`, so the kubelet makes it if it is missing.
    is_default: bool,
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
            is_default: serving.is_none(),
            serving: serving.unwrap_or(folder.join("kubelet.crt")),
            server: SocketAddr::new(
                address.filter(|it| !it.is_unspecified()).unwrap_or(Ipv4Addr::LOCALHOST.into()),
                port.or_else(|| configs().find_map(|it| it.port)).unwrap_or(10250),
            ),
        }
    }
}

fn user_of(kubeconfig: &str) -> AuthInfo {
    let users = Kubeconfig::from_yaml(kubeconfig).unwrap_or_default().auth_infos;
    users.into_iter().find_map(|user| user.auth_info).unwrap_or_default()
}

/// The files with a client certificate. The kubelet does not start if one has expired.
pub fn client_certificates(env: Env) -> BTreeMap<PathBuf, Timestamp> {
    let KubeletFiles { kubeconfig, rotated, .. } = KubeletFiles::find(env);
    let user = user_of(&files::read(env.fs, &kubeconfig).unwrap_or_default());
    let named = user.client_certificate.map(|path| kubeconfig.with_file_name("").join(path));
    let paths = [named.unwrap_or(kubeconfig), rotated].into_iter();
    paths.filter_map(|path| Some((path.clone(), expiry(env.fs, &path)?.0))).collect()
}

/// What has to be renewed. The certificate that the kubelet renews may be short-lived on
/// purpose, so it is due only once it has expired.
pub fn due(env: Env) -> BTreeMap<PathBuf, Timestamp> {
    let (kubelet, mut all) = (KubeletFiles::find(env), client_certificates(env));
    let serving = expiry(env.fs, &kubelet.serving).filter(|_| kubelet.is_default);
    all.extend(serving.map(|(at, _)| (kubelet.serving.clone(), at)));
    let never_renews = |path| [&kubelet.kubeconfig, &kubelet.serving].contains(&path);
    let is_due = |path, at: Timestamp| {
        at <= env.now() || never_renews(path) && at.duration_since(env.now()) < EXPIRY_WARNING
    };
    all.iter().filter(|(path, at)| is_due(*path, **at)).map(|(it, at)| (it.clone(), *at)).collect()
}

/// Reissues the certificate in `path` for the same key. One that the kubelet has signed itself is
/// removed, and the kubelet makes another when it starts.
pub fn renew(master: &Master, path: &Path) -> Result<(), String> {
    let (env, explain) = (master.env, |error| cause::chain(&error));
    let (live, text) =
        (Manifests::live(env.fs, master.profile()), files::read(env.fs, path).map_err(explain)?);
    if path == KubeletFiles::find(env).serving && is_signed_by_kubelet(&text) {
        // The certificate goes last, so that a second try still finds it due.
        files::remove(env.fs, &path.with_extension("key")).map_err(explain)?;
        return files::remove(env.fs, path).map_err(explain);
    }
    let reissue = |pem: &str| {
        let validity = valid(env.now() - BACKDATING, env.now() + LIFETIME);
        Issuer::of(env, &live, path, pem.as_bytes())?.reissue(pem, validity)
    };
    let new = match user_of(&text).client_certificate_data {
        Some(data) => {
            let old = BASE64_STANDARD.decode(&data).map_err(|error| error.to_string())?;
            text.replace(&data, &BASE64_STANDARD.encode(reissue(&String::from_utf8_lossy(&old))?))
        }
        None => reissue(&text)?,
    };
    files::replace(env.fs, path, &new).map_err(explain)
}

/// The kubelet calls its throwaway CA `HOST-ca@SECONDS`.
fn is_signed_by_kubelet(pem: &str) -> bool {
    let der = CertificateDer::from_pem_slice(pem.as_bytes()).unwrap_or(Vec::new().into());
    parse_x509_certificate(&der).is_ok_and(|(_, it)| it.issuer().to_string().contains("-ca@"))
}
