//! kubeadm's ConfigMap, and the apiserver metrics that show which APIs are in use.

use std::net::SocketAddr;

use http::Method;
use serde_json::Value;

use super::Api;
use crate::cluster::Error;
use crate::cluster::http::REQUEST_TIMEOUT;

const CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/kubeadm-config";

impl Api {
    pub async fn kubeadm_config(&self) -> Result<Option<Value>, Error> {
        self.get(CONFIG_MAP).await
    }

    /// `false` if the ConfigMap has changed since `map` was read. A dry run only checks the
    /// permission.
    pub async fn replace_kubeadm_config(&self, map: &Value, dry_run: bool) -> Result<bool, Error> {
        let path = format!("{CONFIG_MAP}{}", if dry_run { "?dryRun=All" } else { "" });
        let reply =
            self.request(&path, async |url| self.http.write(Method::PUT, url, map).await).await?;
        if reply.status == 409 {
            return Ok(false);
        }
        reply.healthy().map(|()| true).map_err(Error::request("PUT", CONFIG_MAP))
    }

    /// What kubeadm was given as `controlPlaneEndpoint`: a host, perhaps with a port.
    pub async fn control_plane_endpoint(&self) -> Result<Option<String>, Error> {
        let map = self.kubeadm_config().await?.unwrap_or_default();
        let text = map["data"]["ClusterConfiguration"].as_str().unwrap_or_default();
        let config: Value = crate::yaml::read(text).unwrap_or_default();
        Ok(config["controlPlaneEndpoint"].as_str().filter(|host| !host.is_empty()).map(Into::into))
    }

    /// One apiserver's metrics.
    pub async fn metrics(&self, server: SocketAddr) -> Result<String, String> {
        let reply =
            self.http.get(&format!("https://{server}/metrics"), &[], REQUEST_TIMEOUT * 3).await?;
        reply.healthy().map(|()| reply.body)
    }
}
