//! What a run notes about the master before a restart, to compare with afterwards. These types are
//! a part of the journal's format.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::change::Component;

/// Old pods, processes and logs, which must not pass for the new ones. It is part of the
/// journal's format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Retired {
    /// By uid.
    pub pods: BTreeMap<Component, String>,
    pub processes: Vec<Identity>,
    pub logs: Vec<PathBuf>,
}

/// A pid with its start time, since pids are reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub pid: u32,
    pub started: u64,
}

/// The peers that this member has lasting connections with. It is part of the journal's format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Links {
    /// The addresses from which it has been dialled.
    pub inbound: BTreeSet<IpAddr>,
    pub outbound: BTreeSet<IpAddr>,
}

/// One that answered before a run. It is part of the journal's format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Endpoint {
    pub url: String,
    /// It led to this master and to others. A virtual address leads to one, and need not come back.
    pub balances_here: bool,
}

/// One thing that worked. It is part of the journal's format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "probe", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum Ability {
    /// The namespace `kube-system` has this uid, which no other cluster's has.
    SameData {
        uid: String,
    },
    SecretsDecrypt,
    /// A token from before the restart passes. Its account has no rights.
    OldToken {
        token: String,
        expires: jiff::Timestamp,
    },
    /// A token that this apiserver issues passes here, and on these other masters.
    NewToken {
        peers: Vec<IpAddr>,
    },
    Kubelet {
        kubeconfig: PathBuf,
    },
    /// The holder of the token, or with none an anonymous client, may not list Secrets.
    Refused {
        token: Option<String>,
    },
    /// The apiserver passes this request on, to an aggregated API or a kubelet.
    Proxies {
        path: String,
    },
    Webhooks(Trial),
    Listens {
        address: SocketAddr,
    },
    /// A client with no credentials may ask this, as a balancer does.
    AnonymousHealth {
        path: String,
    },
}

/// Dry runs that webhooks are called for, and what came of them. It is part of the journal's format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trial {
    pub requests: Vec<Request>,
    /// Webhooks that answered, and whose failure the apiserver would pass over in silence.
    pub optional: BTreeSet<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub path: String,
    pub object: Value,
    pub denied: bool,
}

pub const READINESS: &str = "readiness";
