//! The checks that refuse a loss or an outage, and that an operator who means it can accept by name.

use std::fmt;

use clap::ValueEnum;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

// The names are stored in journals and in etcd, so none may change or go.
/// A check that the change is meant to get past.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    JsonSchema,
    Hash,
    ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
pub enum Guard {
    /// The apiserver would no longer listen at an address that it has now.
    Addresses,
    /// A balancer's anonymous health check would fail.
    AnonymousHealth,
    /// Clients would be let in that are turned away now.
    Authentication,
    /// Clients would get rights that they lack now.
    Authorization,
    /// Client certificates that pass now would be turned away.
    ClientCertificates,
    /// Something that worked through the apiserver before its restart does not afterwards.
    Clients,
    /// A snapshot would leave too little room on its disk.
    Disk,
    /// A drain would leave a pod to be deleted against its disruption budget.
    DisruptionBudget,
    /// A drain would discard a pod's emptyDir data.
    EmptyDir,
    /// Stored objects could no longer be decrypted.
    Encryption,
    /// The cluster's endpoint does not lead to this master again, or does not answer.
    Endpoint,
    /// The other etcd members could no longer reach this one.
    EtcdPeers,
    /// The new image may be of another minor version, or the kubelet may fail to pull it.
    Image,
    /// A master would keep something that a revert takes from the others.
    Kept,
    /// Two copies of a component could lead at once.
    LeaderElection,
    /// The identity provider cannot be reached, or is another.
    Oidc,
    /// A path leads nowhere on the host.
    Paths,
    /// Pods would be deleted that an unfinished Job still counts.
    PodGc,
    /// A new probe cannot be tried, and the kubelet may kill the component for it.
    Probes,
    /// The new etcd quota may be below the database's size.
    Quota,
    /// A way of signing in would be gone, which quorate has no credentials to try.
    SignIn,
    /// What is to be removed is not there, and something spelt like it is.
    Spelling,
    /// The apiserver would serve other data.
    Storage,
    /// Service-account tokens that pass now would be turned away.
    Tokens,
    /// A drain would end a pod that no controller starts again.
    UnmanagedPods,
}

impl fmt::Display for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&crate::word(self))
    }
}
