//! The `installer` section of a profile: what writes the manifests anew, and how it can be told of
//! changes.

use std::path::PathBuf;

use serde::Deserialize;

use crate::yaml;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Installer {
    /// A manifest that is written while one of these runs is the installer's work.
    #[serde(deserialize_with = "yaml::or_default")]
    pub programs: Vec<String>,
    /// It makes the manifests from the ConfigMap `kubeadm-config`.
    pub kubeadm_config: bool,
    /// Where the agent keeps patches for what that cannot hold.
    pub patches: Option<PathBuf>,
}
