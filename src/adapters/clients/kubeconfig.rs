//! The clients that a kubeconfig describes.

use std::path::Path;
use std::rc::Rc;

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::{KubeConfigOptions, Kubeconfig};
use secrecy::ExposeSecret;

use super::http::Client;
use super::tls::{self, Pem, Trust};
use crate::cause;
use crate::ports::{ApiClients, SetupError};
use crate::text::unbracket;

pub async fn open(path: &Path) -> Result<ApiClients, SetupError> {
    let bad =
        |error: kube::config::KubeconfigError| SetupError::credentials(path)(cause::root(&error));
    let file = Kubeconfig::read_from(path).map_err(bad)?;
    let options = KubeConfigOptions::default();
    let config = kube::Config::from_custom_kubeconfig(file, &options).await.map_err(bad)?;

    // Each apiserver is dialled by address, and its certificate may have only the shared name.
    let host = config.cluster_url.host().map(|host| unbracket(host).to_owned());
    let trust = match config.root_cert.clone() {
        Some(roots) => Trust::Roots {
            roots: roots.into_iter().map(Into::into).collect(),
            alias: config.tls_server_name.clone().or(host),
        },
        None if config.accept_invalid_certs => Trust::Anyone,
        None => return Err(SetupError::credentials(path)("it names no certificate authority")),
    };
    let user = &config.auth_info;
    let key_data = user.client_key_data.as_ref().map(|key| key.expose_secret());
    let certificate = pem(path, user.client_certificate_data.as_deref(), &user.client_certificate)?;
    let identity = certificate.zip(pem(path, key_data, &user.client_key)?);
    let server = config.cluster_url.to_string().trim_end_matches('/').to_owned();
    Ok(ApiClients {
        server,
        anonymous: Rc::new(Client::new(tls::client(trust.clone(), None)?, None)?),
        authenticated: Rc::new(Client::new(tls::client(trust, identity.clone())?, Some(&config))?),
        for_components: Rc::new(Client::new(tls::client(Trust::Anyone, identity)?, None)?),
    })
}

/// A credential that a kubeconfig either embeds or names.
fn pem<'a>(
    kubeconfig: &'a Path,
    embedded: Option<&str>,
    file: &'a Option<String>,
) -> Result<Option<Pem<'a>>, SetupError> {
    let Some(data) = embedded else {
        return file.as_ref().map(|path| Pem::read(path.as_ref())).transpose();
    };
    let data: String = data.split_whitespace().collect();
    let bytes = BASE64_STANDARD.decode(data).map_err(SetupError::credentials(kubeconfig))?;
    Ok(Some(Pem { bytes, origin: kubeconfig }))
}
