//! The kinds of files that quorate edits, each with its restart. A new kind is a folder here that
//! implements [`Target`], and a line in [`TARGETS`].

pub mod kubelet;
pub mod rehearsal;
mod rendered_pod;
mod static_pod;
mod systemd_service;

use std::sync::Arc;

use async_trait::async_trait;

use crate::change::Component;
use crate::host::process::Process;
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::observe::proposal::running_version;
use crate::observe::reload;
use crate::observe::startup::Progress;
use crate::plan::{Facts, Intended};
use crate::profile::{self, Profile};
use crate::protocol::run::event::{Direction, Fault, Planned};
use rehearsal::Rehearsal;

pub use static_pod::unmet_setting;
pub use systemd_service::{UnitSource, effective_arguments};

/// Each component belongs to the first of these that handles it.
const TARGETS: [&dyn Target; 4] = [
    &kubelet::Kubelet,
    &systemd_service::EtcdService,
    &rendered_pod::RenderedPod,
    &static_pod::StaticPod,
];

#[async_trait(?Send)]
pub trait Target {
    /// `is_service` says whether systemd runs the component on this master.
    fn handles(&self, profile: &Profile, component: Component, is_service: bool) -> bool;

    /// Adds this target's files and processes to `facts`, if the master has any. The planner edits
    /// manifests itself, and a service through the `Definition` that is added here.
    async fn read(&self, master: &Master, node: &Node, facts: &mut Facts) -> Result<(), Fault>;

    /// Asks the component's own binary whether it would start. The error says why it was not asked.
    async fn rehearse(
        &self,
        node: &Node,
        component: Component,
        intended: &Intended,
    ) -> Result<Rehearsal, String>;

    fn restart<'a>(&self, profile: &'a Profile) -> Restart<'a>;

    /// Whether a new and healthy process has what the plan wants of it.
    async fn prove(&self, proof: &Proof<'_>) -> Progress;
}

/// What puts new files into effect.
#[derive(Clone, Copy)]
pub enum Restart<'a> {
    /// The kubelet replaces the pod, or starts its container again once that has been stopped.
    ByKubelet,
    Command(&'a profile::Restart),
    /// systemd stops and starts the unit that the plan names.
    Unit,
}

/// A restarted component, and what it has to show.
pub struct Proof<'a> {
    pub node: &'a Node,
    pub process: &'a Process,
    pub planned: &'a Planned,
    pub direction: Direction,
    /// Nothing but this restart has disturbed the node since the run was planned.
    pub is_first_try: bool,
    /// The run goes on without etcd, so the API may be down too.
    pub is_unlocked: bool,
}

pub fn of(profile: &Profile, component: Component, is_service: bool) -> &'static dyn Target {
    let mut targets = TARGETS.into_iter();
    targets.find(|it| it.handles(profile, component, is_service)).unwrap_or(&static_pod::StaticPod)
}

/// All that planning needs to know of this master.
pub async fn facts(master: &Master) -> Result<Facts, Fault> {
    let node = master.node().await;
    let mut facts =
        Facts::empty(Arc::new(master.side_file_folders()), running_version(&node).await);
    facts.node = master.node_values(&node);
    facts.unmanaged = master.profile().unmanaged.clone();
    // Pods first, since a component that has one is no service.
    for target in TARGETS.into_iter().rev() {
        target.read(master, &node, &mut facts).await?;
    }
    facts.reloaded = reload::reloaded_files(&node, &facts).await;
    Ok(facts)
}
