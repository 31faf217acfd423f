//! What a run records about the master before a restart, to compare with afterwards. These types
//! are part of the journal's format.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::change::Component;

/// Old pods, processes and logs, which must not be mistaken for the new ones.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct OldInstances {
    /// The uid of each component's old pod.
    pub pods: BTreeMap<Component, String>,
    pub processes: Vec<ProcessIdentity>,
    pub logs: Vec<PathBuf>,
}

/// A pid with its start time, since pids are reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessIdentity {
    pub pid: u32,
    pub started: u64,
}

/// The peers with which this etcd member has long-lived connections.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PeerConnections {
    /// The addresses that have connected to this member.
    pub inbound: BTreeSet<IpAddr>,
    pub outbound: BTreeSet<IpAddr>,
}

/// A shared apiserver address that answered before the run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Endpoint {
    pub url: String,
    /// It balanced across this master and others. A virtual IP points to only one master, and need
    /// not return to this one.
    #[serde(rename = "balancesHere")]
    pub is_load_balanced: bool,
}

/// Something that worked through the apiserver before the run, and must work afterwards.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "probe", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum Capability {
    /// The namespace `kube-system` has this uid, which no other cluster's has.
    SameData {
        uid: String,
    },
    SecretsDecrypt,
    /// A token issued before the restart is accepted. Its service account has no permissions.
    OldToken {
        token: String,
        expires: jiff::Timestamp,
    },
    /// A token that this apiserver issues is accepted here, and on these other masters.
    NewToken {
        peers: Vec<IpAddr>,
    },
    Kubelet {
        kubeconfig: PathBuf,
    },
    /// The holder of the token, or an anonymous client if there is none, may not list Secrets.
    Refused {
        token: Option<String>,
    },
    /// The apiserver proxies this request to an aggregated API or a kubelet.
    Proxies {
        path: String,
    },
    Webhooks(WebhookCheck),
    Listens {
        address: SocketAddr,
    },
    /// A client with no credentials may request this path, as a load balancer does.
    AnonymousHealth {
        path: String,
    },
}

/// Dry-run requests that trigger admission webhooks, and their results.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WebhookCheck {
    pub requests: Vec<DryRunRequest>,
    /// Webhooks that answered, and whose failure the apiserver would silently ignore.
    pub optional: BTreeSet<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DryRunRequest {
    pub path: String,
    pub object: Value,
    pub denied: bool,
}

pub const READINESS: &str = "readiness";
