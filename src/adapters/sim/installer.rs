//! Where each kind of master keeps its manifests, and which units it has.

use std::path::{Path, PathBuf};

use crate::change::Component;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Installer {
    Kubeadm,
    Platform9,
}

impl Installer {
    pub fn manifests(self) -> &'static Path {
        Path::new(match self {
            Self::Kubeadm => "/etc/kubernetes/manifests",
            Self::Platform9 => "/etc/pf9/kube.d/master.yaml",
        })
    }

    /// The file that quorate edits.
    pub fn source(self, component: Component) -> PathBuf {
        match self {
            Self::Kubeadm => self.manifests().join(format!("{component}.yaml")),
            Self::Platform9 => TEMPLATE.into(),
        }
    }

    pub fn kubelet(self) -> &'static str {
        match self {
            Self::Kubeadm => "kubelet.service",
            Self::Platform9 => "pf9-kubelet.service",
        }
    }

    /// Those that start at boot.
    pub fn enabled_units(self) -> &'static [&'static str] {
        match self {
            Self::Kubeadm => &["containerd.service", "kubelet.service"],
            Self::Platform9 => &AGENTS,
        }
    }

    pub(super) fn has_unit(self, unit: &str) -> bool {
        unit == self.kubelet() || self.enabled_units().contains(&unit)
    }

    pub(super) fn etcd_port(self) -> u16 {
        if self == Self::Platform9 { 4001 } else { 2379 }
    }
}

pub const TEMPLATE: &str = "/opt/pf9/pf9-kube/conf/masterconfig/base/ubuntu/master.yaml";

pub const AGENTS: [&str; 2] = ["pf9-hostagent.service", "pf9-nodeletd.service"];

pub const NODELETD: &str = "/opt/pf9/nodelet/nodeletd";
