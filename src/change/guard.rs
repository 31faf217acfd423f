//! The checks that refuse a change that risks a loss or an outage, unless accepted by name.

use std::fmt;

use clap::ValueEnum;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

// The names are stored in journals and in etcd, so none may be renamed or removed.
/// A check whose risk can be accepted.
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
    /// Clients that are rejected now would be authenticated.
    Authentication,
    /// Clients would gain permissions that they do not have now.
    Authorization,
    /// Client certificates that are valid now would be rejected.
    ClientCertificates,
    /// A request that worked through the apiserver before its restart fails afterwards.
    Clients,
    /// An etcd snapshot would leave too little free disk space.
    Disk,
    /// A drain would leave a pod to be deleted in violation of its disruption budget.
    DisruptionBudget,
    /// A drain would discard a pod's emptyDir data.
    EmptyDir,
    /// Stored objects could no longer be decrypted.
    Encryption,
    /// The cluster's endpoint does not route to this master again, or does not answer.
    Endpoint,
    /// The other etcd members could no longer reach this one.
    EtcdPeers,
    /// The new image may have a different minor version, or the kubelet may fail to pull it.
    Image,
    /// A master would keep something that a revert removes from the others.
    Kept,
    /// Two copies of a component could lead at once.
    LeaderElection,
    /// The OIDC provider cannot be reached, or reports a different issuer.
    Oidc,
    /// A path does not resolve to a file or directory on the host.
    Paths,
    /// Pods would be deleted that an unfinished Job still counts.
    PodGc,
    /// A new probe cannot be tested first, and the kubelet may kill the component if it fails.
    Probes,
    /// The new etcd quota may be below the database's size.
    Quota,
    /// An authentication method would be removed, and quorate has no credentials to test it.
    SignIn,
    /// Something to be removed does not exist, but a similarly spelled name does.
    Spelling,
    /// The apiserver would serve different data.
    Storage,
    /// Service-account tokens that are valid now would be rejected.
    Tokens,
    /// A drain would delete a pod that no controller recreates.
    UnmanagedPods,
}

impl fmt::Display for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&crate::word(self))
    }
}
