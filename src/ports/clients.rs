//! Making the clients for the servers that quorate talks to. TLS stays behind this port.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use async_trait::async_trait;
use object_store::ObjectStore;

use super::etcd::EtcdConnector;
use super::http::HttpClient;
use crate::profile::EtcdAccess;

#[async_trait(?Send)]
pub trait Clients: Send + Sync {
    /// As the kubelet's probes are: no credentials sent and no certificate checked.
    fn anonymous(&self) -> Rc<dyn HttpClient>;
    async fn for_kubeconfig(&self, path: &Path) -> Result<ApiClients, SetupError>;
    fn for_etcd(&self, access: &EtcdAccess) -> Result<Rc<dyn EtcdConnector>, SetupError>;
    fn for_store(&self, access: &StoreAccess) -> Result<Arc<dyn ObjectStore>, SetupError>;
    /// The certificate that a server presents, in DER.
    async fn served_certificate(&self, url: &str) -> Result<Vec<u8>, String>;
    /// Connects to `url` as a client would that asks for `name`, and trusts only this CA, in DER.
    async fn handshake(&self, url: &str, name: &str, ca: &[u8]) -> Result<(), String>;
    /// What a provider calls itself in the discovery document at `url`.
    async fn oidc_issuer(&self, client: &OidcClient, url: &str) -> Result<String, String>;
    /// One gRPC call to the container runtime. `None` if it has no such method.
    async fn call_runtime(
        &self,
        socket: &str,
        method: &str,
        request: Vec<u8>,
    ) -> Result<Option<Vec<u8>>, String>;
}

pub struct ApiClients {
    /// The URL that the kubeconfig names.
    pub server: String,
    pub authenticated: Rc<dyn HttpClient>,
    /// Checks the apiserver's certificate, and shows it no credentials.
    pub anonymous: Rc<dyn HttpClient>,
    /// A controller-manager or scheduler signs its own certificate. So it is shown the kubeconfig's
    /// certificate, which gives nothing away, and never a token.
    pub for_components: Rc<dyn HttpClient>,
}

/// A place for copies of backups.
pub enum StoreAccess {
    Directory(PathBuf),
    S3(S3Access),
}

pub struct S3Access {
    pub bucket: String,
    /// With none, it is Amazon's.
    pub endpoint: Option<String>,
    pub region: String,
    pub key_id: String,
    pub secret: String,
    pub token: Option<String>,
    /// The file with the certificates to trust. Plain HTTP needs none.
    pub ca: Option<PathBuf>,
}

/// What decides, in an apiserver's container, how it reaches a provider.
#[derive(Default)]
pub struct OidcClient {
    /// The certificates that it trusts, in PEM.
    pub roots: Vec<u8>,
    pub environment: BTreeMap<String, String>,
    /// Its /etc/hosts, which has the pod's `hostAliases`.
    pub hosts: String,
}

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("cannot use {}: {reason}", .path.display())]
    Credentials { path: PathBuf, reason: String },
    #[error("{0}")]
    Other(String),
}

impl SetupError {
    pub fn credentials<E: ToString>(path: &Path) -> impl FnOnce(E) -> Self {
        move |error| Self::Credentials { path: path.into(), reason: error.to_string() }
    }
}
