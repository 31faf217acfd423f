//! The name of every check. Scripts and the `gates` setting depend on how each is displayed.

use serde::{Serialize, Serializer};

use crate::change::{Component, Guard};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum CheckId {
    Agents,
    Certificates,
    Change,
    Clock,
    Configuration,
    ControllerManagerLeader,
    Cpu,
    Disk,
    Drain,
    Drift,
    Endpoint,
    EtcdAlarms,
    EtcdBackup,
    EtcdData,
    EtcdLag,
    EtcdLeader,
    EtcdQuorum,
    EtcdRecovery,
    EtcdRestore,
    EtcdSettings,
    EtcdSize,
    Failure,
    Files,
    Health,
    Host,
    Image,
    Journals,
    Kubeadm,
    Lock,
    Manifest,
    Manifests,
    Masters,
    Member,
    Node,
    Paths,
    Pinned,
    Pod,
    Pods,
    Probes,
    Quorum,
    Quota,
    Records,
    Rehearsal,
    Restart,
    Run,
    SchedulerLeader,
    SealingKey,
    Shadow,
    Workers,
    /// Whether the component works, or can safely be stopped.
    #[strum(transparent)]
    Component(Component),
    #[strum(transparent)]
    Guard(Guard),
}

impl From<Component> for CheckId {
    fn from(component: Component) -> Self {
        Self::Component(component)
    }
}

impl From<Guard> for CheckId {
    fn from(guard: Guard) -> Self {
        Self::Guard(guard)
    }
}

impl Serialize for CheckId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
