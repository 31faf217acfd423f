//! The API calls that encryption at rest needs.

use std::net::SocketAddr;
use std::time::Duration;

use serde_json::Value;

use super::{Api, Error};

/// The metrics of a large cluster run to many megabytes.
const METRICS_TIMEOUT: Duration = Duration::from_secs(10);

impl Api {
    /// The lines of one apiserver's metrics that change when it may have read its encryption file.
    pub async fn encryption_metrics(&self, server: SocketAddr) -> Result<Vec<String>, String> {
        self.metric_lines(server, "apiserver_encryption_config_controller_").await
    }

    /// The lines of one apiserver's metrics that contain `part`, and the one that says when it
    /// started.
    pub async fn metric_lines(
        &self,
        server: SocketAddr,
        part: &str,
    ) -> Result<Vec<String>, String> {
        const START: &str = "process_start_time_seconds ";
        let url = format!("https://{server}/metrics");
        let reply = self.http.get(&url, &[], METRICS_TIMEOUT).await?;
        reply.healthy()?;
        let wanted =
            |line: &&str| line.starts_with(START) || !line.starts_with('#') && line.contains(part);
        let lines: Vec<String> = reply.body.lines().filter(wanted).map(Into::into).collect();
        let has_start = lines.iter().any(|line| line.starts_with(START));
        if has_start { Ok(lines) } else { Err("its metrics do not say when it started".into()) }
    }

    /// The path of a group's preferred version.
    pub async fn group_path(&self, group: &str) -> Result<String, Error> {
        if group.is_empty() {
            return Ok("/api/v1".into());
        }
        let path = format!("/apis/{group}");
        let found = self.get::<Value>(&path).await?.unwrap_or_default();
        let version = found["preferredVersion"]["version"].as_str();
        let missing = || Error::request("GET", &path)("there is no such group".into());
        Ok(format!("{path}/{}", version.ok_or_else(missing)?))
    }

    /// Patches nothing in an object, which makes the apiserver re-encrypt it if its write key has
    /// changed. The connection is kept, so use a client that does nothing else.
    pub async fn rewrite(&self, path: &str) -> Result<(), Error> {
        let reply = self.request(path, async |url| self.http.patch_nothing(url).await).await?;
        if reply.status == 200 {
            return Ok(());
        }
        let status: Value = serde_json::from_str(&reply.body).unwrap_or_default();
        let message = status["message"].as_str().unwrap_or("");
        Err(Error::request("PATCH", path)(format!("HTTP {} {message}", reply.status)))
    }
}
