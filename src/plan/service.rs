//! A component that systemd runs, as planning sees it. Each target defines its own files.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Disk;
use crate::change::Edit;
use crate::manifest::Pod;

/// New texts by path. `None` removes a file, or a directory that is empty.
pub type Writes = BTreeMap<PathBuf, Option<String>>;

/// How a service's files are read and edited. Errors are messages for the operator.
pub trait Definition: Send + Sync {
    fn read(&self, disk: &dyn Disk) -> Result<Launch, String>;
    fn edit(&self, disk: &dyn Disk, edit: &Edit) -> Result<Writes, String>;
    /// What a restart from `old` to `new` takes. The error refuses it.
    fn restart(
        &self,
        disk: &dyn Disk,
        launches: [&Launch; 2],
        is_running: bool,
    ) -> Result<ServiceRestart, String>;
}

/// How the service would start from its files.
#[derive(Debug, Clone, PartialEq)]
pub struct Launch {
    /// Its effective flags and its environment.
    pub pod: Pod,
    pub program: PathBuf,
    /// Its configuration files, merged. Null if it has none.
    pub config_files: Value,
    /// Those files, with their texts. A later one wins.
    pub config_layers: Vec<(PathBuf, String)>,
    /// The same as `config_files`, with what its flags override.
    pub config: Value,
    /// The unit file and its drop-ins, with their texts.
    pub unit_files: Vec<(PathBuf, String)>,
    /// Every file that it is defined by.
    pub files: Vec<PathBuf>,
}

#[derive(Clone)]
pub struct Service {
    pub definition: Arc<dyn Definition>,
    pub launch: Launch,
}

/// It is a stored format (`docs/developers/formats.md`).
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceRestart {
    pub unit: String,
    /// systemd must read the unit's files again.
    pub reloads_units: bool,
    /// Deleted while the service is stopped, in either direction.
    pub state_files: Vec<PathBuf>,
    /// Why the node is drained first.
    pub drain_reason: Option<String>,
}

impl Service {
    pub fn read(definition: Arc<dyn Definition>, disk: &dyn Disk) -> Result<Self, String> {
        Ok(Self { launch: definition.read(disk)?, definition })
    }
}
