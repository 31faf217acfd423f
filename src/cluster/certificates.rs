//! When the certificates in a PEM file or a kubeconfig expire, and whether a server presents one.

use std::path::Path;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use kube::config::Kubeconfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::SigningKey;
use x509_cert::der::pem::{self, LineEnding};

use crate::ports::{Env, Fs};

/// Where distributions keep the CAs that they trust.
pub const CA_BUNDLES: [&str; 6] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/pki/tls/cacert.pem",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// When a file's certificate expires, and whether it is a CA. `None` if the file has no
/// certificate.
pub fn expiry(fs: &dyn Fs, path: &Path) -> Option<(Timestamp, bool)> {
    expiry_in(fs, path, &fs.read(fs.is_file(path).then_some(path)?).ok()?)
}

/// As `expiry`, for past or planned content of the file.
pub fn expiry_in(fs: &dyn Fs, path: &Path, bytes: &[u8]) -> Option<(Timestamp, bool)> {
    let kubeconfig = || Kubeconfig::from_yaml(str::from_utf8(bytes).ok()?).ok();
    in_pem(bytes).or_else(|| in_kubeconfig(fs, path.parent()?, kubeconfig()?))
}

pub async fn is_served(env: Env, file: &Path, url: &str) -> Result<bool, String> {
    let pem =
        env.fs.read(file).map_err(|error| format!("cannot read {}: {error}", file.display()))?;
    let served = env.clients.served_certificate(url).await?;
    Ok(CertificateDer::from_pem_slice(&pem).is_ok_and(|wanted| *wanted == *served))
}

pub fn load_private_key(der: &PrivateKeyDer) -> Option<Arc<dyn SigningKey>> {
    rustls::crypto::ring::sign::any_supported_type(der).ok()
}

pub fn to_pem(label: &str, der: &[u8]) -> String {
    pem::encode_string(label, LineEnding::LF, der).expect("the label is valid")
}

fn in_kubeconfig(fs: &dyn Fs, folder: &Path, kubeconfig: Kubeconfig) -> Option<(Timestamp, bool)> {
    let users = kubeconfig.auth_infos.into_iter().filter_map(|user| user.auth_info);
    let pems = users.filter_map(|user| match user.client_certificate_data {
        Some(data) => BASE64_STANDARD.decode(data.split_whitespace().collect::<String>()).ok(),
        None => fs.read(&folder.join(user.client_certificate?)).ok(),
    });
    pems.filter_map(|pem| in_pem(&pem)).min()
}

/// A chain expires with its earliest certificate. A CA bundle expires with its latest, because it
/// may still contain a CA that has been replaced.
fn in_pem(pem: &[u8]) -> Option<(Timestamp, bool)> {
    let read = |der: CertificateDer| {
        let (_, certificate) = x509_parser::parse_x509_certificate(&der).ok()?;
        Some((
            Timestamp::from_second(certificate.validity().not_after.timestamp()).ok()?,
            certificate.is_ca(),
        ))
    };
    let all: Vec<_> = CertificateDer::pem_slice_iter(pem).flatten().filter_map(read).collect();
    let bundle = all.iter().all(|(_, authority)| *authority);
    if bundle { all.into_iter().max() } else { all.into_iter().min() }
}
