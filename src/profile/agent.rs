//! The `agent` section of the configuration.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;

use super::window::Window;
use super::{Error, duration, validate};

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct AgentSettings {
    /// Maintenance windows. If any are set, the agent starts a change on this master only inside
    /// one.
    pub windows: Option<Vec<Window>>,
    /// A command. While it fails, the agent starts no change on this master.
    pub blocker: Option<Vec<String>>,
    pub notify: Option<Vec<String>>,
    metrics_address: Option<String>,
    pub metrics_file: Option<PathBuf>,
    #[serde(deserialize_with = "duration::optional")]
    rescan: Option<Duration>,
    #[serde(deserialize_with = "duration::optional")]
    quiet: Option<Duration>,
}

impl AgentSettings {
    pub(super) fn merge_over(self, base: Self) -> Self {
        Self {
            windows: self.windows.or(base.windows),
            blocker: self.blocker.or(base.blocker),
            notify: self.notify.or(base.notify),
            metrics_address: self.metrics_address.or(base.metrics_address),
            metrics_file: self.metrics_file.or(base.metrics_file),
            rescan: self.rescan.or(base.rescan),
            quiet: self.quiet.or(base.quiet),
        }
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        let invalid = |reason: String| Err(Error::Invalid(format!("agent.{reason}")));
        for (key, argv) in [("blocker", &self.blocker), ("notify", &self.notify)] {
            validate::require_command(key, argv.as_ref()).or_else(invalid)?;
        }
        validate::require_full_paths("metricsFile", &self.metrics_file).or_else(invalid)?;
        if let Some(reason) = self
            .windows
            .iter()
            .flatten()
            .find_map(|window| window.is_open(Timestamp::UNIX_EPOCH).err())
        {
            return invalid(format!("windows: {reason}"));
        }
        if self.metrics_address().is_none() && self.metrics_address.as_deref() != Some("off") {
            return invalid("metricsAddress must be like 127.0.0.1:9436, or `off`".into());
        }
        if self.rescan() < Duration::from_secs(1) {
            return invalid("rescan must be at least 1s".into());
        }
        Ok(())
    }

    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.metrics_address.as_deref().unwrap_or("127.0.0.1:9436").parse().ok()
    }

    /// How often to check the files for drift when no file change has been reported.
    pub fn rescan(&self) -> Duration {
        self.rescan.unwrap_or(Duration::from_secs(60))
    }

    /// How long the manifests must have been left alone before a change is applied again.
    pub fn quiet(&self) -> Duration {
        self.quiet.unwrap_or(Duration::from_secs(5 * 60))
    }
}
