//! The components of a master, and how to recognise their command lines.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Error;
use crate::spelling;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    schemars::JsonSchema,
)]
pub enum Component {
    #[serde(rename = "etcd")]
    Etcd,
    #[serde(rename = "kube-apiserver")]
    Apiserver,
    #[serde(rename = "kube-controller-manager")]
    ControllerManager,
    #[serde(rename = "kube-scheduler")]
    Scheduler,
    #[serde(rename = "kubelet")]
    Kubelet,
}

impl Component {
    pub const ALL: [Component; 5] =
        [Self::Etcd, Self::Apiserver, Self::ControllerManager, Self::Scheduler, Self::Kubelet];
    pub const CONTROL_PLANE: [Component; 4] =
        [Self::Etcd, Self::Apiserver, Self::ControllerManager, Self::Scheduler];

    pub fn name(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::Apiserver => "kube-apiserver",
            Self::ControllerManager => "kube-controller-manager",
            Self::Scheduler => "kube-scheduler",
            Self::Kubelet => "kubelet",
        }
    }

    pub fn named(name: &str) -> Option<Component> {
        Self::ALL.into_iter().find(|component| component.name() == name)
    }

    /// The component that `argv` runs directly, and its arguments. A wrapper gives `None`.
    pub fn launched_by(argv: &[String]) -> Option<(Component, &[String])> {
        let (program, arguments) = argv.split_first()?;
        // `--data-dir=/var/lib/etcd`, or a whole script, also ends in a component's name.
        if program.starts_with('-') || program.contains(|c: char| c == '=' || c.is_whitespace()) {
            return None;
        }
        let binary = program.rsplit('/').next()?;
        if binary == "hyperkube" {
            let (server, arguments) = arguments.split_first()?;
            let server = server.strip_prefix("kube-").unwrap_or(server);
            return Some((Self::named(&format!("kube-{server}"))?, arguments));
        }
        let component = Self::named(binary)?;
        let proxy = arguments.first().is_some_and(|word| word == "grpc-proxy" || word == "gateway");
        (!proxy).then_some((component, arguments))
    }
}

impl fmt::Display for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Component {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::named(name).ok_or_else(|| {
            Error::Invalid(spelling::unknown("component", name, &Self::ALL.map(Self::name)))
        })
    }
}
