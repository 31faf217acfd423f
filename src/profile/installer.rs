//! The `installer` section of a profile: which programs regenerate the manifests, and how to make
//! them keep changes.

use std::path::PathBuf;

use serde::Deserialize;

use crate::yaml;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Installer {
    /// A manifest written while one of these programs runs is attributed to the installer.
    #[serde(deserialize_with = "yaml::or_default")]
    pub programs: Vec<String>,
    /// Whether the installer generates the manifests from the `kubeadm-config` ConfigMap.
    pub kubeadm_config: bool,
    /// The directory where the agent keeps patches for settings that the ConfigMap cannot express.
    pub patches: Option<PathBuf>,
    /// The directory for the kubelet's drop-ins, if the installer rewrites the kubelet's main file.
    pub kubelet_drop_ins: Option<PathBuf>,
    /// The name of an encryption file that the installer writes again, with its own key names.
    pub encryption_file: Option<PathBuf>,
}
