//! The clients for HTTP, etcd, object stores and the container runtime, with their TLS.

mod etcd;
mod http;
mod kubeconfig;
mod oidc;
mod runtime;
mod store;
mod tls;

use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use async_trait::async_trait;
use object_store::ObjectStore;

use crate::ports::etcd::EtcdConnector;
use crate::ports::http::HttpClient;
use crate::ports::{ApiClients, Clients, OidcClient, SetupError, StoreAccess};
use crate::profile::EtcdAccess;

pub struct RealClients;

#[async_trait(?Send)]
impl Clients for RealClients {
    fn anonymous(&self) -> Rc<dyn HttpClient> {
        Rc::new(http::Anonymous::default())
    }

    async fn for_kubeconfig(&self, path: &Path) -> Result<ApiClients, SetupError> {
        kubeconfig::open(path).await
    }

    fn for_etcd(&self, access: &EtcdAccess) -> Result<Rc<dyn EtcdConnector>, SetupError> {
        Ok(Rc::new(etcd::Connector::new(access)?))
    }

    fn for_store(&self, access: &StoreAccess) -> Result<Arc<dyn ObjectStore>, SetupError> {
        store::open(access)
    }

    async fn served_certificate(&self, url: &str) -> Result<Vec<u8>, String> {
        http::served_certificate(url).await
    }

    async fn handshake(&self, url: &str, name: &str, ca: &[u8]) -> Result<(), String> {
        http::handshake(url, name, ca).await
    }

    async fn oidc_issuer(&self, client: &OidcClient, url: &str) -> Result<String, String> {
        client.discover(url).await
    }

    async fn call_runtime(
        &self,
        socket: &str,
        method: &str,
        request: Vec<u8>,
    ) -> Result<Option<Vec<u8>>, String> {
        runtime::call(socket, method, request).await
    }
}
